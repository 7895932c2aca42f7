"""Finds where in a parameter's memory each term belongs, so that no step need be taken that only moves it there."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ...._frameworks.torch.memory import is_dtensor
from ..tensors import local, memory_order, plain_work
from . import shards
from .terms import Product, Step, Term

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


class Region(NamedTuple):
    """A view of a vector that holds a parameter's elements in the order of its memory."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @staticmethod
    def like(view: Tensor) -> "Region":
        strides = tuple(stride * (length > 1) for length, stride in zip(view.shape, view.stride(), strict=True))
        return Region(tuple(view.shape), strides, int(view.storage_offset()))

    @property
    def end(self) -> int:
        return self.offset + 1 + sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))

    def of(self, vector: Tensor) -> Tensor:
        return vector.as_strided(self.shape, self.strides, int(vector.storage_offset()) + self.offset)

    def view(self) -> Tensor:
        """With no values."""
        return self.of(torch.empty(max(self.end, 0), device="meta"))

    def places(self, device: torch.device, rows: Tensor | None = None) -> slice | Tensor:
        """The positions of its elements in C order, or of those in some rows."""
        if rows is None and self.view().is_contiguous():
            return slice(self.offset, self.end)
        places = torch.tensor(self.offset, device=device)
        for axis, (length, stride) in enumerate(zip(self.shape, self.strides, strict=True)):
            indices = torch.arange(length, device=device) if axis or rows is None else rows
            places = places.unsqueeze(-1) + indices * stride
        return places.view(-1)


class Part(NamedTuple):
    """A term of plain tensors. After its steps it is added to a region, or with `rows` to those rows of one."""

    source: Tensor | Product
    steps: Sequence[Step]
    region: Region
    rows: Tensor | None = None

    @property
    def product(self) -> Product | None:
        """The source, if the part is no more than a product."""
        plain = not self.steps and self.rows is None
        return self.source if plain and isinstance(self.source, Product) else None


def _layout(x: Tensor) -> Tensor:
    """A tensor with no values, whose axes lie in the same order in memory, with no gaps."""
    return torch.empty_permuted(x.shape, memory_order(x) or tuple(range(x.ndim)), device="meta")


def _follow_back(steps: Sequence[Step], view: Tensor) -> tuple[Sequence[Step], Tensor]:
    """Leave out the last steps, as long as they amount to a view."""
    while steps and (back := steps[-1].back):
        try:
            view = back(view)
        except RuntimeError:  # the strides allow no such view
            break
        steps = steps[:-1]
    return steps, view


def _part(source: Tensor | Product, steps: Sequence[Step], layout: Tensor) -> Part:
    steps, view = _follow_back(steps, layout)
    if steps and (rows := steps[-1].rows) is not None:
        return Part(source, steps[:-1], Region.like(view), rows)
    if isinstance(source, Product) and not steps and view.stride(-2) < view.stride(-1):
        return Part(source.transposed(), (), Region.like(view.mT))
    return Part(source, steps, Region.like(view))


def part_of(term: Term, parameter: Tensor) -> Part:
    """This rank's part of a term of a parameter's gradient."""
    source = term.source() if callable(term.source) else term.source
    if is_dtensor(parameter):
        return _part_of_shard(source, term.steps, parameter)
    source = _whole(source)
    with plain_work():
        return _part(source, term.steps, _layout(parameter))


def _whole(source: Tensor | Product) -> Tensor | Product:
    return Product(*map(shards.whole, source)) if isinstance(source, Product) else shards.whole(source)


def _part_of_shard(source: Tensor | Product, steps: Sequence[Step], parameter: "DTensor") -> Part:
    with plain_work():
        layout = torch.empty(parameter.shape, device="meta")
        own_layout = _layout(local(parameter))
        part = _part(source, steps, layout)
    if parameter.ndim == 2 and part.region == Region.like(layout):
        if part.product and (own := shards.own_product(part.product, parameter)):
            return Part(own, (), Region.like(own_layout))
        if part.rows is not None and (found := shards.own_rows(part.rows, parameter)):
            taking, rows = found
            return Part(_whole(source), [*part.steps, taking], Region.like(own_layout), rows)
    return Part(_whole(source), [*steps, shards.own_part(parameter)], Region.like(own_layout))
