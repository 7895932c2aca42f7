"""Works out a term as a few float64 tensors that add up to it exactly, with torch's own operators, on any device.

Values are cut into pieces whose elements are whole multiples of one unit, and so short that float64 holds any sum of
them, or of their products. Then no operator rounds, whatever its order.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .terms import Product, Step, addends, run_steps

_PRECISION = 53
_MOST_BITS = 50  # in a piece, or adding the offset that cuts it could change that offset's exponent
# Between these sizes, a product of two pieces neither overflows nor loses a bit to underflow.
_SMALLEST = 2.0**-450
_LARGEST = 2.0**450
_LARGEST_VALUE = 2.0**960


class OutOfRange(OverflowError):
    """Only float64 values can be."""


def pieces_of(source: Tensor | Product, steps: Sequence[Step]) -> Iterator[Tensor]:
    """There are none if it is zero."""
    if not all(x.numel() for x in (source if isinstance(source, Product) else [source])):
        return
    count = addends(steps)
    for values in _product(source) if isinstance(source, Product) else [source]:
        for piece in _summable(values, count) if count > 1 else [values.double()]:
            yield run_steps(steps, piece)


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
            raise OutOfRange
    yield from _cut(x, _bits_for(count), tuple(range(x.ndim)))


def _product(product: Product) -> Iterator[Tensor]:
    x, y = product
    if not _largest(x) + _largest(y) < _LARGEST:
        yield _other_part(x.double().mT @ y.double())
        x = _finite_part(x)
        y = _finite_part(y)
    for operand in (x, y):
        if operand.dtype is torch.float64 and not _is_in_range(operand):
            raise OutOfRange
    bits = _bits_for(x.shape[-2])
    columns = list(_cut(y, bits // 2, (-2,)))
    for rows in _cut(x, bits - bits // 2, (-2,)):
        for piece in columns:
            yield rows.mT @ piece


def _is_in_range(x: Tensor) -> bool:
    sizes = x.abs()
    return bool(((sizes < _LARGEST) & ((sizes > _SMALLEST) | (sizes == 0))).all())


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
