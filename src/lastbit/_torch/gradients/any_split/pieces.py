"""Works out a term as a few float64 tensors that add up to it exactly, on its own device.

Values are cut into pieces whose elements are whole multiples of one unit, and so short that float64 holds any sum of
them, or of their products. Then no operator rounds, whatever its order. The CPU has quicker kernels for a first sum.
"""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ...._engines.cpu.float_mode import ieee_mode
from ...._frameworks.torch import gpu_queue, memory
from .terms import Product, Shape, Step, addends, kept_shape, run_steps

if TYPE_CHECKING:
    from ...._engines.cpu.exact_sums import ExactSums

_PRECISION = 53
_MOST_BITS = 50  # in a piece, or adding the offset that cuts it could change that offset's exponent
# Between these sizes, a product of two pieces neither overflows nor loses a bit to underflow.
_SMALLEST = 2.0**-450
_LARGEST = 2.0**450
_LARGEST_VALUE = 2.0**960
_OUT_OF_RANGE = (
    'with split="any", a gradient has float64 factors above 1e135 or below 1e-135, which its exact sum cannot hold; '
    'scale the loss, or use split="fixed"'
)


def pieces_of(source: Tensor | Product, steps: Sequence[Step]) -> Iterator[Tensor]:
    """There are none if it is zero.

    Raises:
        OverflowError: For float64 values so large or small that the pieces would leave float64's range.
    """
    operands = source if isinstance(source, Product) else [source]
    if not all(x.numel() for x in operands):
        return
    has_kernels = _has_kernels(operands[0])
    if isinstance(source, Product):
        _check_range(source)
        first = _product_by_kernels(source) if has_kernels else _product(source)
    elif has_kernels and steps and steps[0].axes:
        first = _sum_by_kernels(source, steps[0].axes)
        steps = steps[1:]
    else:
        first = iter([source])
    count = addends(steps)
    for values in first:
        for piece in _summable(values, count) if count > 1 else [values.double()]:
            yield run_steps(steps, piece)


def _has_kernels(x: Tensor) -> bool:
    return x.is_cpu and not gpu_queue.available("cpu")


def _check_range(product: Product) -> None:
    for x in product:
        if x.dtype is torch.float64:
            sizes = _finite_part(x).abs()
            if ((sizes > _LARGEST) | ((sizes < _SMALLEST) & (sizes > 0))).any():
                raise OverflowError(_OUT_OF_RANGE)


def _product_by_kernels(product: Product) -> Iterator[Tensor]:
    from ...._engines.cpu.partial_sums import PartialRows

    partial = product.operation(torch.float64).partial(*map(memory.to_numpy, product))
    return _as_tensors(partial.sums[0] if isinstance(partial, PartialRows) else partial.sums, product.shape)


def _sum_by_kernels(x: Tensor, axes: tuple[int, ...]) -> Iterator[Tensor]:
    from ...._engines.cpu.partial_sums import exact_sums

    with ieee_mode():
        sums = exact_sums("sum", [memory.to_numpy(x)], tuple(axis - x.ndim for axis in axes))
    return _as_tensors(sums, kept_shape(x.shape, axes))


def _as_tensors(sums: "ExactSums", shape: Shape) -> Iterator[Tensor]:
    return (torch.from_numpy(plane).view(shape) for plane in sums.as_floats())


def _bits_for(count: int) -> int:
    """How many are left for each addend of a sum."""
    return _PRECISION - (count - 1).bit_length()


def _largest(x: Tensor) -> float:
    least, most = x.aminmax()
    return float(torch.maximum(-least, most))


def _finite_part(x: Tensor) -> Tensor:
    return x.nan_to_num(0, 0, 0)


def _other_part(x: Tensor) -> Tensor:
    return x.double().masked_fill(x.isfinite(), 0)


def _summable(x: Tensor, count: int) -> Iterator[Tensor]:
    if not _largest(x) < _LARGEST_VALUE:
        yield _other_part(x)
        x = _finite_part(x)
        if _largest(x) >= _LARGEST_VALUE:
            raise OverflowError(_OUT_OF_RANGE)
    yield from _cut(x, _bits_for(count), tuple(range(x.ndim)))


def _product(product: Product) -> Iterator[Tensor]:
    x, y = product
    if not math.isfinite(_largest(x) + _largest(y)):
        yield _other_part(x.double().mT @ y.double())
        x = _finite_part(x)
        y = _finite_part(y)
    bits = _bits_for(x.shape[-2])
    columns = list(_cut(y, bits // 2, (-2,)))
    for rows in _cut(x, bits - bits // 2, (-2,)):
        for piece in columns:
            yield rows.mT @ piece


def _cut(x: Tensor, bits: int, axes: tuple[int, ...]) -> Iterator[Tensor]:
    """Finite values as pieces that are at most 2**bits units in size. Elements share a unit along the axes."""
    bits = min(bits, _MOST_BITS)
    rest = x.to(torch.float64, copy=True)
    while (largest := rest.abs().amax(axes, keepdim=True)).any():
        exponents = largest.view(torch.int64) >> 52
        # This is 1.5 times a power of two, and its last place is the unit.
        offset = ((exponents + (_PRECISION - bits)) << 52 | 1 << 51).view(torch.float64)
        piece = (rest + offset).sub_(offset)
        rest.sub_(piece)
        yield piece
