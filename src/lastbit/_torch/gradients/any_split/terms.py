"""Parts of a gradient that have not been worked out: some values or a product, and the exact steps that follow."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...._operations import products
from ...tensors import FLOAT_NAMES

Shape = Sequence[int]


class Product(NamedTuple):
    """`x.mT @ y`. Both have the summed axis second to last, and the same axes ahead of it."""

    x: Tensor
    y: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.x.shape[:-2], self.x.shape[-1], self.y.shape[-1]

    def operation(self, dtype: torch.dtype) -> products.Product:
        labels = ("km", "kn", "mn") if self.x.ndim == 2 else ("bkm", "bkn", "bmn")
        return products.Product(FLOAT_NAMES[dtype], *labels)

    def transposed(self) -> "Product":
        return Product(self.y, self.x)


class Step(NamedTuple):
    """A linear map that only moves, drops, negates and adds up elements.

    Attributes:
        run: Takes floats of any dtype.
        back: If it puts each element in a place of its own, this gives those places as a view of its result.
        addends: The most elements that it adds into one.
        axes: For a plain sum, those that it sums and keeps.
        rows: For an embedding's scatter, the row of the result to which each row is added.
    """

    run: Callable[[Tensor], Tensor]
    back: Callable[[Tensor], Tensor] | None = None
    addends: int = 1
    axes: tuple[int, ...] = ()
    rows: Tensor | None = None


class Term(NamedTuple):
    """A source that a formula works out is a function, so that only one need be in memory at a time.

    Attributes:
        has_weights: Whether a frozen parameter is among the source's factors, where the examples should be.
    """

    source: Tensor | Product | Callable[[], Tensor | Product]
    steps: tuple[Step, ...] = ()
    has_weights: bool = False

    @property
    def values(self) -> Tensor | None:
        """The source, if it is a gradient that autograd would show for one example."""
        return self.source if isinstance(self.source, Tensor) else None

    @property
    def adds(self) -> bool:
        return addends(self.steps) > 1

    @property
    def adds_examples(self) -> bool:
        """Whether it starts with a sum along a first axis that is longer than one."""
        return self.values is not None and bool(self.steps) and 0 in self.steps[0].axes and len(self.values) > 1

    def then(self, *steps: Step) -> "Term":
        return self._replace(steps=self.steps + steps)

    def by_example(self, dtype: torch.dtype) -> "Term":
        """For a tensor that was gathered or expanded. Its `values` are rounded, as one example's would be."""
        if self.values is None:  # such a tensor holds the examples, so a frozen factor is just the next layer
            return self._replace(has_weights=False)
        return self._replace(source=self.values.to(dtype))


def addends(steps: Iterable[Step]) -> int:
    return math.prod(step.addends for step in steps)


def run_steps(steps: Iterable[Step], x: Tensor) -> Tensor:
    for step in steps:
        x = step.run(x)
    return x


def reshaping(old: Shape, new: Shape) -> Step:
    return Step(lambda x: x.reshape(new), lambda x: x.view(old))


def permuting(order: list[int]) -> Step:
    inverse = sorted(range(len(order)), key=order.__getitem__)
    return Step(lambda x: x.permute(order), lambda x: x.permute(inverse))


def placing(shape: Shape, part: Callable[[Tensor], Tensor]) -> Step:
    """Into a part of some zeros."""

    def run(x: Tensor) -> Tensor:
        out = x.new_zeros(shape)
        part(out).copy_(x)
        return out

    return Step(run, part)


def kept_shape(shape: Shape, axes: Sequence[int]) -> list[int]:
    """That of a sum over some axes."""
    return [1 if axis in axes else length for axis, length in enumerate(shape)]


def summing(shape: Shape, axes: Iterable[int]) -> Step:
    """It keeps the axes, with a length of one."""
    axes = tuple(sorted(axis % len(shape) for axis in axes))
    count = math.prod(shape[axis] for axis in axes)
    return Step(partial(torch.sum, dim=axes, keepdim=True) if axes else torch.clone, addends=max(count, 1), axes=axes)


def scattering(rows: Tensor, count: int) -> Step:
    """Of a matrix's rows, into one that has `count`."""

    def run(x: Tensor) -> Tensor:
        return x.new_zeros(count, x.shape[1]).index_add_(0, rows, x)

    return Step(run, addends=max(len(rows), 1), rows=rows)


def stacked_addends(values: Tensor, steps: Sequence[Step]) -> Tensor | None:
    """What the steps would give for each addend of the sum with which they start, along a new first axis. Or None."""
    stack = values.unsqueeze(0)
    if steps and (axes := steps[0].axes):
        kept = kept_shape(values.shape, axes)
        stack = values.movedim(axes, tuple(range(len(axes)))).reshape(steps[0].addends, *kept)
        steps = steps[1:]
    if addends(steps) > 1:
        return None
    return torch.stack([run_steps(steps, x) for x in stack]) if steps else stack
