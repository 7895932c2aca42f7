"""Chooses the placements under which each rank can run an operator on its own parts."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from torch.distributed.tensor import Shard

from ...._frameworks.torch.dtensor_layout import with_axis
from . import compat
from .axes import Axes, Labels
from .layouts import WHOLE, Layout, groups_of, is_cut


class Plan(NamedTuple):
    """How a call runs.

    Attributes:
        inputs: Those to which the tensor arguments are moved.
        results: Those in which the results then come. With None, all the tensors are whole.
        finals: Those to which they are moved in turn.
    """

    inputs: list[Layout]
    results: list[Layout] | None = None
    finals: list[Layout] | None = None


class _Cut(NamedTuple):
    """What one dimension of the mesh cuts, and how."""

    label: Hashable
    placement: Any

    def of(self, labels: Labels) -> Any:
        """The placement of a tensor with these labels."""
        return with_axis(self.placement, labels.index(self.label)) if self.label in labels else WHOLE


def on_whole_tensors(inputs: Sequence[Layout]) -> Plan:
    return Plan([x.whole() for x in inputs])


def _kept_labels(axes: Axes, layouts: Sequence[Layout]) -> dict[Hashable, int]:
    """Those that every result has, and that stand for one length; and that length."""
    lengths: dict[Hashable, set[int]] = {}
    for labels, layout in zip([*axes.inputs, *axes.results], layouts, strict=True):
        for label, length in zip(labels, layout.shape, strict=True):
            lengths.setdefault(label, set()).add(length)
    kept = [label for label in axes.results[0] if label is not None and all(label in own for own in axes.results)]
    return {label: min(lengths[label]) for label in kept if len(lengths[label]) == 1}


def _traffic(cut: _Cut, axes: Axes, inputs: Sequence[Layout], dimension: int) -> float:
    """In proportion to the elements that each rank would receive."""
    total = 0.0
    for labels, x in zip(axes.inputs, inputs, strict=True):
        old, new = x.placements[dimension], cut.of(labels)
        if is_cut(old) and old != new:
            total += math.prod(x.shape) / (x.mesh.size(dimension) if is_cut(new) else 1)
    return total


def by_axes(
    axes: Axes, inputs: Sequence[Layout], results: Sequence[Layout], written: int | None, spreads: bool
) -> Plan:
    """Each dimension of the mesh keeps the cut that costs least, or that of the tensor which is written.

    Args:
        axes: The labels of the inputs and the results.
        inputs: How the inputs lie now.
        results: Their shapes and strides.
        written: The place of an input that the operator writes.
        spreads: Whether it is worth sharing out the work where no cut can stay, and gathering the results.
    """
    kept = _kept_labels(axes, [*inputs, *results])
    working: list[_Cut | None] = []
    staying: list[_Cut | None] = []
    for dimension in range(inputs[0].mesh.ndim):
        found = [
            _Cut(labels[x.placements[dimension].dim], x.placements[dimension])
            for place, (labels, x) in enumerate(zip(axes.inputs, inputs, strict=True))
            if is_cut(x.placements[dimension]) and written in (None, place)
        ]
        choices = [cut for cut in found if cut.label in kept]
        stays = bool(choices)
        if found and spreads and not stays:
            choices = [_Cut(label, Shard(0)) for label in sorted(kept, key=kept.__getitem__, reverse=True)]
        working.append(min(choices, key=lambda cut: _traffic(cut, axes, inputs, dimension), default=None))
        staying.append(working[-1] if stays else None)

    def placed(layouts: Sequence[Layout], each: Sequence[Labels], cuts: Sequence[_Cut | None]) -> list[Layout]:
        pairs = zip(layouts, each, strict=True)
        return [x.placed([cut.of(labels) if cut else WHOLE for cut in cuts]) for x, labels in pairs]

    finals = None if staying == working else placed(results, axes.results, staying)
    return Plan(placed(inputs, axes.inputs, working), placed(results, axes.results, working), finals)


def for_reshaping(x: Layout, result: Layout) -> Plan:
    """A cut stays if the same elements form a cut of the new shape."""
    old_shape, new_shape = list(x.shape), list(result.shape)
    before, after = [], []
    for dimension, cut in enumerate(x.placements):
        new = None
        if is_cut(cut) and 0 not in x.shape:
            if (axis := _same_axis(x.shape, result.shape, cut.dim)) is not None:
                new = with_axis(cut, axis)
            elif new := _even_cut(old_shape, new_shape, cut, x.mesh.size(dimension)):
                old_shape[cut.dim] //= x.mesh.size(dimension)
                new_shape[new.dim] //= x.mesh.size(dimension)
        before.append(cut if new else WHOLE)
        after.append(new or WHOLE)
    return Plan([x.placed(before)], [result.placed(after)])


def _same_axis(old: Sequence[int], new: Sequence[int], axis: int) -> int | None:
    outer = math.prod(old[:axis])
    alike = [other for other, length in enumerate(new) if length == old[axis] and math.prod(new[:other]) == outer]
    return min(alike, key=lambda other: abs(other - axis), default=None)


def _even_cut(old: Sequence[int], new: Sequence[int], cut: Any, ranks: int) -> Any:
    """An even cut deals the flat tensor out in rounds, a run for each rank. Find an axis that does the same."""
    if old[cut.dim] % (groups_of(cut) * ranks):
        return None
    rounds = math.prod(old[: cut.dim]) * groups_of(cut)
    for axis, length in enumerate(new):
        groups, rest = divmod(rounds, math.prod(new[:axis]))
        if groups and not rest and length % (groups * ranks) == 0:
            return Shard(axis) if groups == 1 else compat.StridedShard(axis, split_factor=groups)
    return None


def keeping_partials(plan: Plan, x: Layout) -> Plan:
    """For a view or a copy of one tensor, which may leave its sum for later."""

    def restored(layout: Layout) -> Layout:
        pairs = zip(x.placements, layout.placements, strict=True)
        return layout.placed([own if own.is_partial() else new for own, new in pairs])

    assert plan.results is not None
    stays = plan.inputs[0].placements == x.summed().placements
    return Plan([x], list(map(restored, plan.results))) if stays else plan
