"""Fourier transforms. torch builds all of `torch.fft`, `stft` and `istft`, and their gradients, on these three.

Each line along an axis is transformed alone, in float64, by steps that depend only on its length. Each step is one IEEE
operation, and each root of unity is correctly rounded. `_arithmetic/fourier/` has them:

- A length with no prime factor above 13 takes Stockham's passes, by decimation in frequency: of radix 8 while that
  divides it, then 4 or 2, then 3, 5, 7, 11 and 13. The first butterfly of a pass is not multiplied by its roots of 1.
- Any other length n is Bluestein's convolution, over the first length from 2n − 2 on that is 1, 3 or 5 times a power
  of two.
- An even count of real numbers is transformed as half as many complex ones. An odd count gets imaginary parts of zero.
  The imaginary parts that a real signal's spectrum cannot have are +0 in a result, and are ignored in an input.
- An inverse transform is the conjugate of the forward transform of the conjugate.

The result is multiplied by 1, 1 / n or 1 / √n, a zero is made +0, and it is rounded to float32, unless it is to be
float64. So a float32 result is the nearest, or else is off by about 2⁻⁵² of its line's norm. Several axes are taken in
turn, from the last to the first, except that a real axis is transformed while it is real. Each rounds its result.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from ...._arithmetic.fourier.plans import Job, Lines
from ...._engines.cpu.float_mode import ieee_mode
from ...._frameworks.torch import access, gpu_queue
from ..table import formula
from .common import dtype_name

_SINGLE = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.complex32: torch.complex64}
# torch's codes for a transform's factor
_OVER_ROOT, _OVER_LENGTH = 1, 2


class _Axis(NamedTuple):
    """One of a batch's, with the source's stride and the target's."""

    length: int
    source: int
    target: int


@lru_cache(1024)
def _batch(shape: Sequence[int], source: Sequence[int], target: Sequence[int], dim: int) -> list[_Axis]:
    """The other axes, from the outermost in the target, merged where they can be. There are at least two."""
    axes = [_Axis(*each) for axis, each in enumerate(zip(shape, source, target, strict=True)) if axis != dim]
    merged: list[_Axis] = []
    for axis in sorted((axis for axis in axes if axis.length > 1), key=lambda axis: -axis.target):
        if merged and merged[-1][1:] == (axis.source * axis.length, axis.target * axis.length):
            axis = axis._replace(length=merged.pop().length * axis.length)
        merged.append(axis)
    return [_Axis(1, 0, 0)] * (2 - len(merged)) + merged


def _lines(x: Tensor, dim: int, outer: int, inner: int) -> Lines:
    size = x.itemsize
    length = x.shape[dim]
    step = x.stride(dim) * size
    batch = x.data_ptr(), outer * size, inner * size
    if x.is_complex():
        return Lines(*batch, length, step, parts=2, gap=size // 2)
    if length % 2:
        return Lines(*batch, length, step, parts=1, gap=0)
    return Lines(*batch, length // 2, 2 * step, parts=2, gap=step)


def _job(x: Tensor, out: Tensor, dim: int, inverse: bool, normalization: int) -> Job:
    from ...._engines.cpu.fourier.transforms import plan_for

    length = (x if out.is_complex() else out).shape[dim]
    outer, inner = _batch(x.shape, x.stride(), out.stride(), dim)
    return Job(
        plan=plan_for(length, x.dtype is not out.dtype),
        inverse=inverse,
        dtype=dtype_name(x.dtype.to_real()),
        batch=(outer.length, inner.length),
        source=_lines(x, dim, outer.source, inner.source),
        target=_lines(out, dim, outer.target, inner.target),
        scale=1 / {_OVER_ROOT: math.sqrt(length), _OVER_LENGTH: length}.get(normalization, 1),
    )


def _ran_on_gpu(job: Job, device: torch.device) -> bool:
    from ...._engines.gpu.fourier import transform

    queue = gpu_queue.Queue(device, deferred=True)
    try:
        transform(queue, job)
    except gpu_queue.CompileError:
        return False
    queue.flush()
    return True


def _along(x: Tensor, out: Tensor, dim: int, inverse: bool, normalization: int) -> Tensor:
    """Transform one axis. `out` is dense, and may be `x` itself."""
    from ...._engines.cpu.fourier.transforms import transform

    if not out.numel():
        return out
    x = access.readable(x)
    if len(_batch(x.shape, x.stride(), out.stride(), dim)) > 2:
        order = sorted(range(x.ndim), key=out.stride, reverse=True)
        x = torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)
    with ieee_mode():
        if gpu_queue.available(x.device.type) and _ran_on_gpu(_job(x, out, dim, inverse, normalization), x.device):
            return out
        if x.is_cpu:
            transform(_job(x, out, dim, inverse, normalization))
            return out
    gpu_queue.warn_of_host("Fourier transform", x.dtype, x.device.type)
    return out.copy_(_along(x.cpu(), torch.empty_like(out, device="cpu"), dim, inverse, normalization))


def _result(x: Tensor, dims: list[int], dtype: torch.dtype, last_length: int | None = None) -> Tensor:
    """Room for it, laid out as torch would: with the transformed axes innermost. `last_length` is that of a real
    axis, or of its spectrum."""
    shape = list(x.shape)
    innermost = []
    if last_length is not None:
        shape[dims[-1]] = last_length
        innermost = [dims[-1]]
    order = sorted(range(x.ndim), key=lambda axis: (axis in innermost, axis in dims, -x.stride()[axis]))
    return torch.empty_permuted(shape, order, dtype=dtype, device=x.device)


def _along_each(x: Tensor, out: Tensor, dims: list[int], inverse: bool, normalization: int) -> Tensor:
    for dim in sorted(dims, reverse=True):
        x = _along(x, out, dim, inverse, normalization)
    return x


def _checked(x: Tensor, dims: list[int]) -> Tensor:
    """In float32 at least."""
    if len({*dims} & {*range(x.ndim)}) < len(dims) or any(not x.shape[dim] for dim in dims):
        raise ValueError(f"the dimensions {list(dims)} of {x.shape} repeat, are out of range, or are empty")
    return x.to(_SINGLE[x.dtype]) if x.dtype in _SINGLE else x


@formula("_fft_c2c", in_mode=False, complex=True)
def _complex_to_complex(x: Tensor, dims: list[int], normalization: int, forward: bool) -> Tensor:
    if not dims:
        return x.clone()
    wide = _checked(x, dims)
    return _along_each(wide, _result(wide, dims, wide.dtype), dims, not forward, normalization).to(x.dtype)


@formula("_fft_r2c", in_mode=False)
def _real_to_complex(x: Tensor, dims: list[int], normalization: int, onesided: bool) -> Tensor:
    wide = _checked(x, dims)
    *others, last = dims
    length = x.shape[last]
    out = _along(wide, _result(wide, dims, wide.dtype.to_complex(), length // 2 + 1), last, False, normalization)
    _along_each(out, out, others, False, normalization)
    if not onesided:
        mirrored = out.narrow(last, 1, (length - 1) // 2).flip(dims)
        mirrored = mirrored.roll([1] * len(others), others) if others else mirrored
        mirrored.imag.neg_().add_(0)
        out = torch.cat([out, mirrored], last, out=_result(wide, dims, out.dtype, length))
    return out.to(x.dtype.to_complex())


@formula("_fft_c2r", in_mode=False, complex=True)
def _complex_to_real(x: Tensor, dims: list[int], normalization: int, length: int) -> Tensor:
    *others, last = dims
    wide = _checked(x, dims).narrow(last, 0, length // 2 + 1)
    if others:
        wide = _along_each(wide, torch.empty_like(wide), others, True, normalization)
    out = _along(wide, _result(wide, dims, wide.dtype.to_real(), length), last, True, normalization)
    return out.to(x.dtype.to_real())
