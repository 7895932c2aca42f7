"""Exact matrix products, and their derivatives."""

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from itertools import count, product
from typing import TYPE_CHECKING, Any

import numpy as np

from .._arithmetic.formats import INTEGERS
from .._arithmetic.products.axes import Labels, kept_and_summed
from .._engines.cpu.float_mode import ieee_mode
from .._engines.cpu.memory import address, new_array
from .base import Fill, Layout, Math, Operation, Shape, is_inexact, kernel
from .reductions import Reduce, working_dtype
from .splitting import Split

if TYPE_CHECKING:
    from .._engines.cpu.partial_sums import PartialRows
    from .._engines.cpu.products.partial_products import PartialProducts
    from .._engines.cpu.products.plan import Plan
    from .._engines.gpu.compiler import Device, Tensor

# The most results that `vecdot` is asked for at once, which bounds its memory.
_DOTS = 1 << 17


@dataclass(frozen=True)
class Product(Operation, stored_name="matmul"):
    """Sums of products of two arrays, whose axes are labelled as in `einsum`: "bmk", "kn" and "bmn", say.

    Each label is in at least two of the three. So each gradient is a product too, with the labels in other places, and
    one whose operand was shared by a batch sums over that batch exactly.
    """

    x: str
    y: str
    out: str

    @property
    def labels(self) -> Labels:
        return Labels(self.x, self.y, self.out)

    def shapes(self, *inputs: Shape) -> Sequence[Shape]:
        pairs = list(zip(self.x + self.y, (*inputs[0], *inputs[1]), strict=True))
        known = {label: size for label, size in reversed(pairs) if size is not None}
        return [tuple(known.get(label) for label in self.out)]

    def over_batch(self, mapped: Sequence[bool]) -> "Product":
        label = next(label for label in map(chr, count(ord("A"))) if label not in self.x + self.y)
        return Product(self.dtype, label * mapped[0] + self.x, label * mapped[1] + self.y, label + self.out)

    # Kernels

    @kernel("cpu")
    def run(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        shape, dtype, multiplier = _prepare(self, Layout.of(x), Layout.of(y))
        out = new_array(shape, dtype)
        if multiplier:
            multiplier(address(x), address(y), address(out))
        else:
            self._fill_by_vecdot(x, y, out)
        return out

    def planned(self, *inputs: np.ndarray) -> Fill | None:
        return _prepare(self, *map(Layout.of, inputs))[2]

    @kernel("cuda")
    def run_on_gpu(self, device: "Device", x: "Tensor", y: "Tensor") -> "Tensor | None":
        from .._engines.gpu.products.multiply import multiply

        _check_shapes(self.labels, tuple(x.shape), tuple(y.shape))
        return multiply(device, self.labels, x, y, self.dtype)

    def _fill_by_vecdot(self, x: np.ndarray, y: np.ndarray, out: np.ndarray) -> None:
        views = self._broadcast(x, y)
        for part in _parts(out.shape):
            out[part] = self._dots.run(*(view[part] for view in views))

    @property
    def _dots(self) -> Reduce:
        return Reduce(self.dtype, "vecdot", tuple(range(-len(self.labels.summed), 0)))

    def _broadcast(self, x: np.ndarray, y: np.ndarray) -> Sequence[np.ndarray]:
        """The views of which `_dots` gives the same result."""
        order, views = self.out + self.labels.summed, []
        for array, own in ((x, self.x), (y, self.y)):
            array = array.transpose([own.index(label) for label in order if label in own])
            views.append(np.expand_dims(array, [axis for axis, label in enumerate(order) if label not in own]))
        return np.broadcast_arrays(*views)

    # Derivatives

    @property
    def bilinear(self) -> bool:
        return True

    def jvp(self, xp: Math, inputs: Sequence[Any], tangents: Sequence[Any]) -> Any:
        pairs = [
            pair for pair in ((tangents[0], inputs[1]), (inputs[0], tangents[1])) if all(x is not None for x in pair)
        ]
        if len(pairs) == 1:
            return xp.apply(self, *pairs[0])
        wide = Product(working_dtype(xp, self.dtype, inputs), *self.labels)
        return xp.astype(reduce(operator.add, (xp.apply(wide, *pair) for pair in pairs)), self.dtype)

    def vjp(self, xp: Math, inputs: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        return self.wanted_gradients(xp, inputs, cotangents, (True, True))

    def wanted_gradients(
        self, xp: Math, inputs: Sequence[Any], cotangents: Sequence[Any], wanted: Sequence[bool]
    ) -> list[Any]:
        (x, y), gradients = inputs, [None, None]
        if wanted[0] and is_inexact(xp.dtype(x)):
            gradients[0] = xp.apply(Product(xp.dtype(x).name, self.out, self.y, self.x), cotangents[0], y)
        if wanted[1] and is_inexact(xp.dtype(y)):
            gradients[1] = xp.apply(Product(xp.dtype(y).name, self.x, self.out, self.y), x, cotangents[0])
        return gradients

    # Shards and chunks

    def split(self, *ranks: int) -> Split:
        return Split([tuple(self.x), tuple(self.y)], [tuple(self.out)])

    def partial(self, *pieces: np.ndarray, rough: bool = False) -> "PartialProducts | PartialRows":
        """Which kind it is depends only on what all the pieces of a result share."""
        from .._engines.cpu.products.partial_products import PartialProducts, partial_products

        x, y = pieces
        shape = self.shapes(x.shape, y.shape)[0]
        lines = (
            math.prod(n for label, n in zip(self.out, shape, strict=True) if label not in own)
            for own in self.labels[:2]
        )
        if min(lines) <= 1 or _needs_integers(self.dtype, x.dtype, y.dtype):
            return self._dots.partial(*self._broadcast(x, y))
        if not x.size * y.size:
            return PartialProducts.of_nothing(shape)
        with ieee_mode():
            return partial_products(_plan(self.labels, Layout.of(x), Layout.of(y), np.dtype(float)), x, y, shape)

    def finish(self, partial: "PartialProducts | PartialRows") -> np.ndarray | None:
        from .._engines.cpu.partial_sums import PartialRows

        return self._dots.finish(partial) if isinstance(partial, PartialRows) else partial.round(np.dtype(self.dtype))


def _parts(shape: Sequence[int]) -> Iterator[tuple[Any, ...]]:
    """Indices that cut an array into parts of at most `_DOTS` elements."""
    sizes: list[int] = []
    room = _DOTS
    for length in reversed(shape):
        sizes.insert(0, max(1, min(length, room)))
        room //= sizes[0]
    spans = ([slice(i, i + size) for i in range(0, length, size)] for length, size in zip(shape, sizes, strict=True))
    return product(*spans, [...])


def _check_shapes(labels: Labels, x: Shape, y: Shape) -> None:
    """A compiled graph may have been traced with lengths that were unknown."""
    if len(set(zip(labels.x + labels.y, x + y, strict=True))) > len(set(labels.x + labels.y)):
        raise ValueError(f"matmul got shapes {x} and {y} when it ran, which do not match; check the inputs")


def _needs_integers(dtype: str, *sources: np.dtype) -> bool:
    """Whether float64 may not hold the elements or the results."""
    return dtype in INTEGERS or any(source.name in ("int64", "uint64") for source in sources)


def _plan(labels: Labels, x: Layout, y: Layout, dtype: np.dtype) -> "Plan":
    from .._engines.cpu.elements import Source
    from .._engines.cpu.products.plan import Plan

    kept, summed = kept_and_summed(labels, (x.shape, y.shape), (x.strides, y.strides), dtype.itemsize)
    return Plan(kept, summed, (Source.of(x.dtype), Source.of(y.dtype)), dtype)


@lru_cache(maxsize=1024)
def _prepare(operation: Product, x: Layout, y: Layout) -> tuple[Shape, np.dtype, Fill | None]:
    """The result's shape and dtype, and what fills it, unless each element must be a `vecdot`."""
    from .._engines.cpu.products.multiply import Multiplier

    labels, dtype = operation.labels, np.dtype(operation.dtype)
    _check_shapes(labels, x.shape, y.shape)
    shape = operation.shapes(x.shape, y.shape)[0]
    if _needs_integers(dtype.name, x.dtype, y.dtype) or 0 in x.shape + y.shape:
        return shape, dtype, None
    plan = _plan(labels, x, y, dtype)
    return shape, dtype, Multiplier(plan) if plan.suits_kernels else None
