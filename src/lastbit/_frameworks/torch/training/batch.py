"""Collects the updates of a step, and hands them to each device's engine."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import combinations
from typing import Any

import torch

from ...._arithmetic.optimizers.optimizer_step import Placement, Plan, TensorUpdate, placement
from ...strides import overlapping
from .. import access, compat
from ..access import span
from .engines import engine_for
from .local_parts import locate

FLOAT_NAMES = {getattr(torch, name): name for name in ("bfloat16", "float16", "float32", "float64")}
_NO_ELEMENTS = Placement(0, ((1, 1),), 0)


@cache
def _itemsizes(plan: Plan) -> list[int]:
    return [getattr(torch, slot.dtype).itemsize for slot in plan.operands]


class Batch:
    """In-place updates, with the result of running them in order. Every refusal comes before the first write.

    Updates are numbered from 0 as they are added.
    """

    def __init__(self) -> None:
        if compat.recording():
            raise RuntimeError("a trace cannot record lastbit's in-place updates; make this call outside the trace")
        self._updates: list[TensorUpdate] = []
        self._kinds: list[tuple[Plan, torch.device]] = []
        self._parameters: list[Any] = []
        self._ends: list[int] = []  # of every tensor's span
        self._first_ends: list[int] = []
        self._plan: Plan | None = None
        self._itemsizes: list[int] = []
        # For some updates, the strides that the kernel needs, and the operands that it must get as copies.
        self._copied: dict[int, tuple[tuple[int, ...], set[int]]] = {}
        self._alone: set[int] = set()

    def add(
        self, plan: Plan, tensors: Sequence[Any], coefficients: tuple[float, ...], key: tuple[int, int], name: object
    ) -> None:
        """The tensors have the dtypes of `plan.operands`, and any layout. `name` is for errors."""
        if plan is not self._plan:
            self._plan, self._itemsizes = plan, _itemsizes(plan)
        parameter, usual = tensors[1], access.spans_alike(tensors, self._itemsizes)
        if usual:
            ends, where = usual
        else:
            tensors, ends, where = self._prepare(plan, tensors, name)
        self._first_ends.append(len(self._ends))
        self._ends += ends
        self._updates.append(TensorUpdate(tensors, ends[::2], coefficients, key, where))
        self._kinds.append((plan, tensors[1].device))
        self._parameters.append(parameter)

    def _prepare(self, plan: Plan, tensors: Sequence[Any], name: object) -> tuple[list[Any], list[int], Placement]:
        """The local parts, spans and placement of tensors that are not all plain, dense and laid out alike."""
        own = f"parameter {name}" if isinstance(name, int) else str(name)
        names = [own if slot.name == "parameter" else f"the {slot.name} of {own}" for slot in plan.operands]
        located = [locate(x, tensors[1]) for x in tensors]
        parts = [access.without_subclass(part, each) for (part, _, _), each in zip(located, names, strict=True)]
        spans, (_, base, strides), parameter = list(map(span, parts)), located[1], parts[1]
        for part, found, each in zip(parts, spans, names, strict=True):
            if not found:
                access.check_storage(part, each)
        shape, device = parameter.shape, parameter.device
        if 0 in shape:
            return parts, [], _NO_ELEMENTS
        for part, each in zip(parts, names, strict=True):
            if part.shape != shape or part.device != device:
                raise ValueError(
                    f"{each} has shape {tuple(part.shape)} on {part.device}, but its parameter has {tuple(shape)} on "
                    f"{device}; create the optimizer after the model is in place"
                )
        if not spans[1] and not access.has_values(parameter):
            return parts, [], _NO_ELEMENTS

        layout = parameter.stride()
        where = placement(shape, layout, base, strides)
        if where is None:
            layout = torch.empty(shape, device="meta").stride()
            where = placement(shape, layout, base, strides)
            assert where is not None
        copied = set()
        for index, (part, found) in enumerate(zip(parts, spans, strict=True)):
            if not found or placement(shape, part.stride(), base, strides) != where:
                (access.check_replaceable if index else access.check_readable)(part, names[index])
                copied.add(index)
            if not found and not compat.is_zero_tensor(part):  # its memory could be anyone's
                self._alone.add(len(self._updates))
                copied.add(0)
        if copied:  # `run` takes the addresses anew, so it does no harm that a copied tensor may have no span
            self._copied[len(self._updates)] = layout, copied
        return parts, [end for found in spans if found for end in found], where

    def _separate_overlaps(self) -> None:
        """Make updates that share memory run alone, and copy any gradient that its own update would overwrite."""
        for number in {bisect_right(self._first_ends, 2 * index) - 1 for index in overlapping(self._ends)}:
            self._alone.add(number)
            tensors, operands = self._updates[number].tensors, self._kinds[number][0].operands
            for i, j in combinations([i for i, x in enumerate(tensors) if span(x)], 2):
                if not access.share_memory(tensors[i], tensors[j]):
                    continue
                if i:
                    raise ValueError(
                        f"a parameter's tensors {operands[i].name} and {operands[j].name} share memory; "
                        "give each tensor of its state its own, with .clone()"
                    )
                self._copied.setdefault(number, (tensors[1].stride(), set()))[1].add(0)

    def _launches(self) -> Iterator[list[int]]:
        """The numbers of the updates that run at once, in turn."""
        together: dict[tuple[Plan, torch.device], list[int]] = defaultdict(list)
        last, numbers = None, []
        for number, kind in enumerate(self._kinds):
            if number in self._alone:
                yield from together.values()
                yield [number]
                together.clear()
                last = None
                continue
            if kind != last:  # comparing a plan with itself is much quicker than hashing it
                last, numbers = kind, together[kind]
            numbers.append(number)
        yield from together.values()

    def run(self, finished: Callable[[list[int]], None] = lambda numbers: None) -> None:
        """Run the updates, and tell `finished` of each set of them as soon as it is written."""
        self._separate_overlaps()
        for numbers in self._launches():
            (plan, device), updates, copies = self._kinds[numbers[0]], [], []
            for number in numbers:
                update = self._updates[number]
                if number in self._copied:
                    layout, copied = self._copied[number]
                    tensors = [access.plain_copy(x, layout) if i in copied else x for i, x in enumerate(update.tensors)]
                    copies += [(update.tensors[i], tensors[i]) for i in sorted(copied) if i]
                    update = update._replace(tensors=tensors, addresses=[x.data_ptr() for x in tensors])
                if update.placement is not _NO_ELEMENTS:
                    updates.append(update)
            if updates:
                engine_for(device.type)(plan, updates)
            for original, copy in copies:
                access.write(original, copy)
            # So that autograd refuses a graph that saved the old weights.
            torch.autograd.graph.increment_version([self._parameters[number] for number in numbers])
            finished(numbers)
