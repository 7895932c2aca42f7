import math
import random

import mpmath
import numpy as np
import pytest
import torch
from oracles.bits import assert_same_bits
from sampling import one_in
from torch import fft

import lastbit as lb
from lastbit._arithmetic.fourier.roots import roots_of_unity
from lastbit.torch import reproducible

# Each radix first, last and alone, and each size of chirp, for a whole length and for its half.
LENGTHS = [1, 2, 3, 4, 5, 7, 8, 11, 13, 16, 17, 19, 23, 24, 34, 35, 41, 64, 77, 90, 143, 169, 257]
FLOATS = [torch.float32, torch.float64]
FORMS = {
    "fft": fft.fft,
    "ifft": fft.ifft,
    "rfft": lambda z, **options: fft.rfft(z.real, **options),
    "irfft": lambda z, dim=-1: fft.irfft(z, z.shape[dim], dim),
}


def noise(*shape, dtype=torch.float64):
    """Complex numbers that are the same on any machine."""
    parts = np.random.default_rng(math.prod(shape)).integers(-(2**50), 2**50, (*shape, 2)) / 2**50
    return torch.view_as_complex(torch.tensor(parts, dtype=dtype))


def by_definition(name, z):
    line = [mpmath.mpc(x) for x in z.tolist()]
    n = len(line)
    if name == "rfft":
        line = [x.real for x in line]
    if name == "irfft":
        line = [line[k] if 2 * k <= n else line[n - k].conjugate() for k in range(n)]
    sign, scale = (1, n) if name.startswith("i") else (-1, 1)
    roots = [mpmath.expjpi(mpmath.mpf(2 * sign * k) / n) for k in range(n)]
    sums = [mpmath.fdot(line, [roots[j * k % n] for j in range(n)]) / scale for k in range(n)]
    return [x.real for x in sums] if name == "irfft" else sums[: n // 2 + 1 if name == "rfft" else n]


@pytest.mark.parametrize("order", [1, 2, 3, 8, 12, 400, 1009, 2**20, 3 * 10**6 + 1])
def test_roots_of_unity_are_correctly_rounded(order):
    powers = [*range(min(order, 400)), *(order * k // 24 for k in range(24))]
    powers += random.Random(0).choices(range(4 * order), k=200)
    with mpmath.workprec(200):
        expected = [complex(mpmath.expjpi(mpmath.mpf(-2 * k) / order)) for k in powers]
    assert roots_of_unity(np.array(powers), order).tolist() == expected


@pytest.mark.parametrize("name", FORMS)
def test_float32_is_rounded_once_and_float64_is_off_by_a_few_roundings(mode, name):
    for length in LENGTHS:
        z = noise(length, dtype=torch.float32)
        narrow, wide = (FORMS[name](x) for x in (z, z.to(torch.complex128)))
        with mpmath.workprec(100):
            truth = by_definition(name, z)
            error = mpmath.norm([x - y for x, y in zip(wide.tolist(), truth, strict=True)]) / mpmath.norm(truth)
        assert error < 2.5 * 2.0**-52, length
        assert_same_bits(narrow, wide.to(narrow.dtype))


@pytest.mark.parametrize("length", [30030, 2**17, 100003, 2 * 65537])
def test_long_lines_are_as_accurate_as_torchs(length):
    z = noise(length)
    precise = z.numpy().astype(np.clongdouble)
    for name, transform in FORMS.items():
        truth = getattr(np.fft, name)(precise.real if name == "rfft" else precise, length)
        ours, theirs = (np.linalg.norm(f(z).numpy() - truth) for f in (reproducible()(transform), transform))
        assert ours < 1.5 * theirs, name


def test_the_formula_keeps_its_bits(mode):
    """Never edit this fingerprint. float32 would hide most changes to the formula."""
    lengths = [*LENGTHS, 400, 1009, 4096, 30030, 40001, 2**16]
    results = [transform(noise(length)) for length in lengths for transform in FORMS.values()]
    z = noise(5, 6, 17)
    results += (
        fft.fftn(z, norm="ortho"),
        fft.rfftn(z.real, dim=(2, 0, 1)),
        fft.hfftn(z, norm="forward"),
        fft.fft(z.real),
    )
    assert lb.fingerprint(results) == "b3f002f138ebbbbf"


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", FORMS)
def test_a_line_is_the_same_in_any_batch_and_layout(mode, name, dtype):
    transform = FORMS[name]
    for length in one_in(2, LENGTHS, len(name)):
        z = noise(19, length, dtype=dtype)
        z[4, 0] = math.nan
        z[9, -1] = math.inf
        alone = torch.stack([transform(line) for line in z])
        assert alone[[*range(4), *range(10, 19)]].isfinite().all()
        for count in (2, 3, 7, 8, 11, 19):
            assert_same_bits(transform(z[:count]), alone[:count])
        assert_same_bits(transform(z.T.contiguous(), dim=0).T, alone)
        assert_same_bits(transform(z.conj().resolve_conj().conj()), alone)
        assert_same_bits(transform(z.expand(2, 19, -1))[1], alone)
        gapped = z.new_zeros(3, 4, 4, 2 * length)[::2, :3, 1:, ::2].copy_(z[:18].view(2, 3, 3, -1))
        assert_same_bits(transform(gapped).flatten(0, 2), alone[:18])


def test_threads_change_nothing(mode, monkeypatch):
    z = noise(3, 101, 1024, dtype=torch.float32)
    results = []
    for threads in "13":
        monkeypatch.setenv("LASTBIT_NUM_THREADS", threads)
        results.append(fft.fft2(z))
    assert_same_bits(*results)


def test_several_axes_are_taken_from_the_last_in_whatever_order_they_are_named(mode):
    z = noise(3, 6, 2, 17, dtype=torch.float32)
    expected = fft.fft(fft.fft(fft.fft(z, dim=3), dim=1), dim=0)
    for dims in ((0, 1, 3), (3, 0, 1)):
        assert_same_bits(fft.fftn(z, dim=dims), expected)
        assert_same_bits(fft.fftn(z.permute(3, 1, 0, 2).contiguous().permute(2, 1, 3, 0), dim=dims), expected)


@pytest.mark.parametrize("length", [8, 17, 34, 45])
def test_a_real_signal_has_no_imaginary_part_at_either_end_of_its_spectrum(mode, length):
    ends = [0] if length % 2 else [0, -1]
    spectrum = fft.rfft(noise(length).real)
    assert_same_bits(spectrum.imag[ends], torch.zeros(len(ends), dtype=torch.float64))
    spoilt = spectrum.clone()
    spoilt.imag[ends] = math.nan
    assert_same_bits(fft.irfft(spoilt, length), fft.irfft(spectrum, length))


def test_silence_has_no_phase_and_float32_does_not_overflow_on_the_way(mode):
    assert_same_bits(fft.fft(-torch.zeros(34)).angle(), torch.zeros(34))
    assert fft.ifft(torch.full((16,), 2.0**127)).real.tolist() == [2.0**127] + [0] * 15


def test_out_gets_the_same_bits(mode):
    x = noise(4, 6).real
    for transform in (fft.ihfft2, fft.ihfft, fft.rfft2):
        assert_same_bits(transform(x, out=torch.empty(0, dtype=torch.complex128)), transform(x))


def test_an_empty_batch_gives_an_empty_result(mode):
    x = torch.zeros(0, 3, 8, requires_grad=True)
    y = fft.irfft2(fft.fft(fft.rfft2(x)))
    assert y.shape == torch.autograd.grad(y.sum(), x)[0].shape == x.shape
    assert fft.rfft(x.detach(), out=torch.empty(0, dtype=torch.complex64)).shape == (0, 3, 5)


@pytest.mark.parametrize(
    "call",
    [
        lambda: fft.fft(torch.ones(2, 0)),
        lambda: fft.rfft(torch.ones(4) + 0j),
        lambda: fft.fftn(torch.ones(2, 2), dim=(0, 0)),
        lambda: fft.fft(torch.ones(4), norm="other"),
        lambda: fft.rfft(torch.ones(4), out=torch.empty(3)),
        lambda: torch.istft(torch.ones(5, 3) + 0j, 8, window=torch.zeros(8)),
    ],
)
def test_wrong_arguments_get_torchs_errors(call):
    with pytest.raises((RuntimeError, TypeError)) as theirs:
        call()
    with pytest.raises(theirs.type) as ours, reproducible():
        call()
    assert str(ours.value) == str(theirs.value)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_half_precision_is_rounded_from_float32():
    """Only CUDA accepts it, so this calls the entries themselves."""
    from lastbit._torch.mode.table import TABLE

    x = noise(3, 16).real.half()
    spectrum = TABLE["_fft_r2c"].run(x, [0, 1], 1, True)
    back = TABLE["_fft_c2r"].run(spectrum, [0, 1], 1, 16)
    with reproducible():
        wide = torch.view_as_real(fft.rfft2(x.float(), norm="ortho"))
        assert_same_bits(torch.view_as_real(spectrum), wide.half())
        assert_same_bits(back, fft.irfft2(spectrum.to(torch.complex64), norm="ortho").half())


def spectrogram_loss(x, w):
    window = torch.kaiser_window(20, dtype=x.dtype)
    frames = torch.stft(x.flatten(1), 20, 6, window=window, return_complex=True)
    changed = torch.polar((frames.abs() + 1).log(), frames.angle() * 2) * w[0, 0, 0].sigmoid()
    return torch.istft(changed, 20, 6, window=window)


def fourier_operator(x, w):
    modes = x.new_zeros(len(x), 4, 10, dtype=w.dtype)
    modes[..., :5] = torch.einsum("bix,iox->box", fft.rfft(x)[..., :5], w)
    return fft.irfft(modes, 18)


def state_space(x, w):
    poles = torch.complex(-w.real[0].exp(), w.imag[0])
    powers = (poles.unsqueeze(-1) * torch.arange(18)).exp()
    kernel = torch.einsum("hn,hnl->hl", w[1] * poles.expm1() / poles, powers).real
    return fft.irfft(fft.rfft(x, 36) * fft.rfft(kernel, 36))[..., :18]


def low_frequencies(x, w):
    spectrum = fft.fftshift(fft.fftn(x, dim=(-2, -1)), (-2, -1))
    mask = torch.ones_like(x)
    mask[..., 1:3, 8:10] = w.norm()
    return fft.ifftn(fft.ifftshift(spectrum * mask, (-2, -1)), dim=(-2, -1)).real


def rotary(x, w):
    turns = torch.polar(x.new_ones(4, 9), torch.outer(w.real[0, :, 0], torch.arange(9).to(x)))
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * turns).flatten(2)


@pytest.mark.parametrize("layer", [spectrogram_loss, fourier_operator, state_space, low_frequencies, rotary])
def test_spectral_layers_are_accurate_both_ways_and_keep_examples_apart(layer):
    def both_ways(x, w):
        x, w = x.clone().requires_grad_(), w.clone().requires_grad_()
        y = layer(x, w)
        return y.detach(), *torch.autograd.grad(y.square().sum(), (x, w))

    x = noise(3, 4, 18, dtype=torch.float32).real.contiguous()
    w = noise(4, 4, 5, dtype=torch.float32)
    with reproducible():
        ours = both_ways(x, w)
        alone = both_ways(x[1:2], w)
        with torch.inference_mode():
            assert_same_bits(layer(x, w), ours[0])
    for own, theirs, truth in zip(ours, both_ways(x, w), both_ways(x.double(), w.cdouble()), strict=True):
        assert (own - truth).norm() < 2 * (theirs - truth).norm() + 2e-7 * truth.norm()
    assert_same_bits(alone[0], ours[0][1:2])
    assert_same_bits(alone[1], ours[1][1:2])
