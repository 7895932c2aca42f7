import pytest
import torch
from torch import fft

from lastbit.torch import reproducible

CASES = [
    (lambda z: fft.fft(z, 24), torch.complex128),
    (lambda z: fft.ifft(z, 143, norm="ortho"), torch.complex64),
    (lambda z: fft.rfft(z.real, 34), torch.complex128),
    (lambda z: fft.irfft(z, 20), torch.complex128),
    (lambda z: fft.rfft2(z.real, (3, 7)), torch.complex64),
    (lambda z: fft.irfft2(z.mT, (4, 5)), torch.complex64),
    (lambda z: (z[0].mH @ z[1]).abs(), torch.complex64),
    (lambda z: (z / z.conj().sgn() * z).angle(), torch.complex64),
]


@pytest.mark.parametrize(("function", "dtype"), CASES)
def test_each_has_the_cpus_bits_and_never_makes_the_host_wait(gpu, function, dtype):
    z = torch.randn(2, 3, 6, dtype=dtype, generator=torch.Generator().manual_seed(0))
    z[1, 2, 0] = torch.inf
    moved = gpu.move(z)
    with reproducible():
        expected = function(z)
        with gpu.engine(), gpu.never_waiting():
            actual = function(moved)
    assert gpu.launches
    gpu.same(actual, expected)


def test_a_large_batch_goes_in_parts(gpu, monkeypatch):
    from lastbit._engines.gpu import fourier

    monkeypatch.setattr(fourier, "_AT_ONCE", 16)
    with reproducible():
        gpu.agrees(fft.fft2, torch.randn(3, 5, 4, dtype=torch.complex64))
