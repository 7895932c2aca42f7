"""The CPU's kernels for depthwise convolution, pooling and resampling, beside fractions and beside the formulas that
other devices run."""

import random
from fractions import Fraction
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from lastbit._torch.mode.operators import taps
from lastbit.torch import reproducible

INF = float("inf")
KINDS = ("normal", "sparse", "coarse", "wide", "ties", "tiny", "huge", "special")


def values(kind, shape, generator):
    x = torch.randn(shape, generator=generator)

    def drawn(*choices):
        return torch.tensor(choices)[torch.randint(len(choices), shape, generator=generator)]

    if kind == "special":
        return torch.where(x.abs() > 2.3, drawn(float("nan"), INF, -INF, -0.0, 1e-44), x)
    return {
        "normal": x,
        "sparse": (x - 1).relu(),
        "coarse": (x * 3).round() / 4,
        "wide": x * drawn(*(2.0**power for power in range(-40, 41, 8))),
        "ties": x.sign() * drawn(1, 1, 2.0**-8, 2.0**-24, 2.0**-60),
        "tiny": x * 1e-40,
        "huge": x * 8e37,
    }[kind]


def nearest_float32(exact):
    near = np.float32(float(exact))
    candidates = [np.nextafter(near, np.float32(-INF)), near, np.nextafter(near, np.float32(INF))]
    return float(min(candidates, key=lambda x: (abs(Fraction(float(x)) - exact), int(x.view(np.uint32)) % 2)))


def rounded_dot(a, b):
    return nearest_float32(sum(Fraction(x) * Fraction(y) for x, y in zip(a, b, strict=True)))


@pytest.fixture
def settled(monkeypatch):
    """Whether each call of a kernel for windows gave a result."""
    found = []

    def watched(function, *args, **kwargs):
        out = function(*args, **kwargs)
        found.append(out is not None)
        return out

    for name in ("window_sums", "weight_gradient"):
        monkeypatch.setattr(taps, name, partial(watched, getattr(taps, name)))
    return found


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["normal", "sparse", "coarse", "wide", "ties", "tiny"])
def test_depthwise_sums_are_correctly_rounded_in_the_kernels(kind, dtype, settled):
    generator = torch.Generator().manual_seed(0)
    channels, length, size = 3, 300, 5
    x = values(kind, (1, channels, length), generator).to(dtype)
    other_kind = "coarse" if kind == "ties" else "normal"
    weight = values(other_kind, (channels, 1, size), generator).to(dtype).requires_grad_()
    gradient = values(other_kind, (1, channels, length - size + 1), generator).to(dtype)
    with reproducible():
        out = F.conv1d(x, weight, groups=channels)
        out.backward(gradient)

    assert settled == [True, True]
    for channel in range(channels):
        windows = x[0, channel].unfold(0, size, 1)
        sums = [rounded_dot(window, weight[channel, 0].tolist()) for window in windows.tolist()]
        assert torch.equal(out[0, channel], torch.tensor(sums).to(dtype))
        sums = [rounded_dot(place, gradient[0, channel].tolist()) for place in windows.T.tolist()]
        assert torch.equal(weight.grad[channel, 0], torch.tensor(sums).to(dtype))


@pytest.mark.parametrize("count", [4, 7, 8, 33])
def test_a_last_bit_breaks_a_tie_on_either_side_of_what_float64_holds(count):
    """Each sum is a tie, but for the last place of its two smallest terms. Those are ever further down."""
    rows = []
    for gap in range(20, 36):
        large = [2 - 2.0**-23] * (count - 3)
        total = nearest_float32(Fraction(2 * count - 4) - Fraction(2) ** -10)
        half_step = float(np.spacing(np.float32(total))) / 2
        small = 2.0**-gap
        for tie in (total + half_step, total - half_step):
            nearly = float(np.float32(tie - sum(large)))
            rows += [[*large, nearly, sign * small * (1 + 2.0**-23), -sign * small] for sign in (1, -1)]
    terms = torch.tensor(rows)
    expected = [rounded_dot(row, [1] * count) for row in terms.tolist()]

    for row, wanted in zip(terms.view(-1, 1, 1, count), expected, strict=True):
        x = torch.zeros(1, 1, 1, requires_grad=True)
        with reproducible():
            F.interpolate(x, count).backward(row)
            assert F.conv1d(row, torch.ones_like(row)).item() == wanted
        assert x.grad.item() == wanted


def test_a_sum_that_the_kernel_cannot_settle_is_still_right(settled):
    terms = [2.0**120, 2.0**60, 1, -(2.0**120), -(2.0**60), 2.0**-24, 2.0**-60]
    with reproducible():
        out = F.conv1d(torch.tensor([[terms]]), torch.ones(1, 1, len(terms)))
    assert settled == [False]
    assert out.item() == 1 + 2.0**-23


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", KINDS)
def test_a_whole_plane_is_averaged_as_any_other_window(kind, dtype):
    x = values(kind, (2, 20, 5, 5), torch.Generator().manual_seed(0)).to(dtype).requires_grad_()
    pool = partial(F.avg_pool2d, kernel_size=5)
    alone = results_of(pool, [x], kind)
    with_a_spare_column = results_of(lambda x: pool(F.pad(x, (0, 1))), [x], kind)
    for ours, theirs in zip(alone, with_a_spare_column, strict=True):
        assert torch.equal(codes(ours), codes(theirs))


def some_convolution(choose, rank, channels):
    kernel, stride, dilation = (
        [choose.choice(options) for _ in range(rank)] for options in [(1, 2, 3), *[(1, 1, 2)] * 2]
    )
    padding = [choose.randint(2, 3) for _ in range(rank)]
    multiplier = choose.choice((1, 1, 2))
    if choose.random() < 0.3:
        layer = partial(getattr(F, f"conv_transpose{rank}d"), stride=stride, dilation=dilation, groups=channels)
        return layer, [(channels, multiplier, *kernel), (channels * multiplier,)]
    layer = partial(getattr(F, f"conv{rank}d"), stride=stride, padding=padding, dilation=dilation, groups=channels)
    return layer, [(channels * multiplier, 1, *kernel), (channels * multiplier,)]


def some_pooling(choose, rank, channels):
    windows = {"kernel_size": choose.randint(2, 3), "stride": choose.randint(1, 3), "padding": choose.randint(0, 1)}
    windows["ceil_mode"] = choose.random() < 0.5
    layers = [
        partial(getattr(F, f"avg_pool{rank}d"), **windows, count_include_pad=choose.random() < 0.5),
        partial(getattr(F, f"max_pool{rank}d"), **windows),
        partial(getattr(F, f"adaptive_avg_pool{rank}d"), output_size=choose.randint(2, 9)),
    ]
    return choose.choice(layers), []


def some_resampling(choose, rank, channels):
    mode = choose.choice(["nearest", *{1: ["linear"], 2: ["bilinear", "bicubic"], 3: ["trilinear"]}[rank]])
    antialias = mode.startswith("bi") and choose.random() < 0.3
    resize = partial(F.interpolate, scale_factor=choose.choice((0.4, 1, 1.7, 2)), mode=mode, antialias=antialias)
    return choose.choice([resize] * 3 + [partial(F.pad, pad=(2, 1) * rank, mode="reflect")]), []


def results_of(layer, inputs, kind):
    with reproducible():
        out = layer(*inputs)
    gradient = values(kind, out.shape, torch.Generator().manual_seed(0)).to(out.dtype)
    with reproducible():
        return out.detach(), *torch.autograd.grad(out, inputs, gradient)


def codes(x):
    return torch.where(x.isnan(), torch.nan, x.double()).view(torch.int64)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", [some_convolution, some_pooling, some_resampling])
def test_kernels_give_the_bits_and_strides_of_the_formulas(family, dtype, monkeypatch):
    for seed in range(40):
        choose = random.Random(f"{dtype} {seed}")
        generator = torch.Generator().manual_seed(seed)
        rank = choose.choice((1, 2, 2, 3))
        lengths = [choose.randint(3, {1: 400, 2: 60, 3: 14}[rank]) for _ in range(rank)]
        channels = choose.choice((1, 3, 16, 18))
        layer, shapes = family(choose, rank, channels)
        inputs = [
            values(choose.choice(KINDS), shape, generator).to(dtype) for shape in [(2, channels, *lengths), *shapes]
        ]
        if choose.random() < 0.4:
            inputs[0] = inputs[0].movedim(1, -1).contiguous().movedim(-1, 1)
        if rank == 3 and family is some_pooling:
            inputs[0] = inputs[0].float()  # torch has no 16-bit kernel for some of these
        run = partial(results_of, layer, [x.requires_grad_() for x in inputs], choose.choice(KINDS))

        found = run()
        with monkeypatch.context() as patch:
            patch.setattr(taps, "takes", lambda *_: False)
            expected = run()
        for ours, theirs in zip(found, expected, strict=True):
            assert ours.stride() == theirs.stride(), (seed, layer)
            assert torch.equal(codes(ours), codes(theirs)), (seed, layer)
