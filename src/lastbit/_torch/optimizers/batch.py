"""Collects the updates of a step, and hands them to each device's engine."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache, partial
from itertools import chain, combinations
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._arithmetic.optimizers.block_state import block_axis, scales_shape
from ..._arithmetic.optimizers.optimizer_step import Placement, Plan, Updates, in_rows, pack_scalars, placement
from ..._frameworks.strides import overlapping
from ..._frameworks.torch import access, compat, unseen
from ..._frameworks.torch.access import span
from ..._frameworks.torch.gpu_queue import Queue
from .engines import engine_for, queue_on_gpu
from .local_parts import locate, locate_scales

Strides = tuple[int, ...]
_Kind = tuple[Plan, torch.device, bool, Hashable]
"""What updates that run at once have in common: a plan, a device, whether they have no elements, and a tag."""


@cache
def _itemsizes(plan: Plan) -> list[int] | None:
    """None if there are scales, which are not laid out like the rest."""
    return None if plan.scaled else [getattr(torch, slot.dtype).itemsize for slot in plan.operands]


def _c_order(shape: Sequence[int]) -> Strides:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def refuse_recording() -> None:
    if compat.recording():
        raise RuntimeError("a trace cannot record lastbit's in-place updates; make this call outside the trace")


class Launch(NamedTuple):
    """Updates that run at once. It holds none of their tensors, so it can run again on others that are like them.

    Attributes:
        updates: Their numbers in the batch.
        placements: One for each, or none if they have no elements.
        copied: The tensors that the kernel must get as copies, by position, with the strides that it needs.
    """

    plan: Plan
    device: torch.device
    updates: list[int]
    placements: list[Placement]
    copied: dict[int, Strides]
    tables: dict[object, Any]

    def run(
        self,
        tensors: Sequence[Tensor],
        scalars: np.ndarray | Callable[[Queue], int],
        addresses: np.ndarray | None = None,
    ) -> None:
        """The tensors are all the gradients, then all the parameters, and so on. `scalars` are as for an engine, or as
        for `queue_on_gpu`."""
        given = list(tensors) if self.placements else []
        for index, strides in self.copied.items():
            given[index] = access.plain_copy(tensors[index], strides)
        if addresses is None or self.copied:
            addresses = np.array(list(map(Tensor.data_ptr, given)), np.uint64)
        updates = Updates(self.placements, addresses.reshape(-1, len(self.updates)), self.tables)
        if callable(scalars):
            queue_on_gpu(self.plan, self.device, updates, scalars)
        elif given:
            engine_for(self.device.type)(self.plan, given, updates, scalars)
        for index in self.copied:
            if index >= len(self.updates):
                access.write(tensors[index], given[index])


class Batch:
    """In-place updates, with the result of running them in order. Every refusal comes before the first write.

    Updates are numbered from 0 as they are added. Use `add` and `run`, or else `place` and `launches`.
    """

    def __init__(self) -> None:
        refuse_recording()
        self._tensors: list[Sequence[Tensor]] = []
        self._placements: list[Placement | None] = []
        self._kinds: list[_Kind] = []
        self._parameters: list[Tensor] = []
        self._scalars: list[tuple[tuple[int, int], tuple[float, ...]]] = []
        self._ends: list[int] = []  # of every tensor's span
        self._first_ends: list[int] = []
        self._plan: Plan | None = None
        self._itemsizes: list[int] | None = None
        # For some updates, the operands that the kernel must get as copies, with the strides that it needs.
        self._copied: dict[int, dict[int, Strides]] = defaultdict(dict)
        self._alone: set[int] = set()
        self._all_in_memory = True

    @property
    def reusable(self) -> bool:
        """After `launches`: whether they suit any tensors that have the `Signature` of these."""
        return self._all_in_memory and not self._alone

    def add(
        self, plan: Plan, tensors: Sequence[Tensor], coefficients: tuple[float, ...], key: tuple[int, int], name: object
    ) -> None:
        """As `place`, with the update's scalars."""
        self.place(plan, tensors, name)
        self._scalars.append((key, coefficients))

    def place(self, plan: Plan, tensors: Sequence[Tensor], name: object, tag: Hashable = None) -> None:
        """The tensors have the dtypes of `plan.operands`, and any layout. `name` is for errors. Updates run together
        only if they have the same `tag`."""
        if plan is not self._plan:
            self._plan = plan
            self._itemsizes = _itemsizes(plan)
        parameter = tensors[1]
        usual = self._itemsizes and access.spans_alike(tensors, self._itemsizes)
        where: Placement | None
        if usual:
            ends, where = usual
        else:
            tensors, ends, where = self._prepare(plan, tensors, name)
        self._first_ends.append(len(self._ends))
        self._ends += ends
        self._tensors.append(tensors)
        self._placements.append(where)
        self._kinds.append((plan, tensors[1].device, where is None, tag))
        self._parameters.append(parameter)

    def _prepare(
        self, plan: Plan, tensors: Sequence[Tensor], name: object
    ) -> tuple[list[Tensor], list[int], Placement | None]:
        """The local parts, spans and placement of tensors that are not all plain, dense and laid out alike."""
        own = f"parameter {name}" if isinstance(name, int) else str(name)
        names = [own if slot.name == "parameter" else f"the {slot.name} of {own}" for slot in plan.operands]
        alike = len(tensors) - plan.scaled
        number = len(self._tensors)
        located = [locate(x, tensors[1]) for x in tensors[:alike]]
        held = [*(part for part, _, _ in located), *(locate_scales(x, tensors[1]) for x in tensors[alike:])]
        parts = [access.without_subclass(part, each) for part, each in zip(held, names, strict=True)]
        spans = list(map(span, parts))
        _, base, strides = located[1]
        parameter = parts[1]
        for part, found, each in zip(parts, spans, names, strict=True):
            if not found:
                access.check_storage(part, each)
        shape = parameter.shape
        device = parameter.device
        if 0 in shape:
            return parts, [], None
        self._all_in_memory &= all(spans)
        shapes: list[Sequence[int]] = [shape] * alike
        if plan.scaled:
            shapes += [scales_shape(shape, block_axis(tensors[1].shape))] * plan.scaled
        for part, wanted, each in zip(parts, shapes, names, strict=True):
            if part.shape != wanted or part.device != device:
                raise ValueError(
                    f"{each} has shape {tuple(part.shape)} on {part.device}, but its parameter "
                    f"{'has' if wanted is shape else 'calls for'} {tuple(wanted)} on {device}; "
                    "create the optimizer after the model is in place"
                )
        if not spans[1] and not access.has_values(parameter):
            return parts, [], None

        layout = parameter.stride()
        if plan.scaled or placement(shape, layout, base, strides) is None:  # blocks run in C order
            layout = _c_order(shape)
        where = placement(shape, layout, base, strides)
        assert where is not None
        for index, (part, found) in enumerate(zip(parts, spans, strict=True)):
            fits = placement(shape, part.stride(), base, strides) == where if index < alike else part.is_contiguous()
            if not (found and fits):
                (access.check_replaceable if index else access.check_readable)(part, names[index])
                self._copied[number][index] = layout if index < alike else _c_order(part.shape)
            if not found and not compat.is_zero_tensor(part):  # its memory could be anyone's
                self._alone.add(number)
                self._copied[number][0] = layout
        ends = [end for found in spans if found for end in found]
        return parts, ends, in_rows(where, math.prod(shape[1:])) if plan.scaled else where

    def _separate_overlaps(self) -> None:
        """Make updates that share memory run alone, and copy any gradient that its own update would overwrite."""
        for number in {bisect_right(self._first_ends, 2 * index) - 1 for index in overlapping(self._ends)}:
            self._alone.add(number)
            tensors = self._tensors[number]
            operands = self._kinds[number][0].operands
            for i, j in combinations([i for i, x in enumerate(tensors) if span(x)], 2):
                if not access.share_memory(tensors[i], tensors[j]):
                    continue
                if i:
                    raise ValueError(
                        f"a parameter's tensors {operands[i].name} and {operands[j].name} share memory; "
                        "give each tensor of its state its own, with .clone()"
                    )
                self._copied[number].setdefault(0, tensors[0].stride())

    def _turns(self) -> Iterator[list[int]]:
        """The numbers of the updates that run at once, in turn."""
        together: dict[object, list[int]] = defaultdict(list)
        last = None
        numbers = []
        for number, kind in enumerate(self._kinds):
            if number in self._alone:
                yield from together.values()
                yield [number]
                together.clear()
                last = None
                continue
            if kind != last:  # comparing a plan with itself is much quicker than hashing it
                last = kind
                numbers = together[kind]
            numbers.append(number)
        yield from together.values()

    def run_alone(self) -> None:
        """Have the last update run by itself, after those before it."""
        self._alone.add(len(self._tensors) - 1)

    def launches(self) -> Iterator[tuple[Launch, list[Tensor]]]:
        """Each launch in turn, with its tensors."""
        self._separate_overlaps()
        for numbers in self._turns():
            plan, device, _, _ = self._kinds[numbers[0]]
            placements = [where for number in numbers if (where := self._placements[number])]
            copied = {
                operand * len(numbers) + column: strides
                for column, number in enumerate(numbers if self._copied else ())
                for operand, strides in self._copied.get(number, {}).items()
            }
            tensors = list(chain.from_iterable(zip(*map(self._tensors.__getitem__, numbers), strict=True)))
            yield Launch(plan, device, numbers, placements, copied, {}), tensors

    def run(self, finished: Callable[[list[int]], None] = lambda numbers: None) -> None:
        """Run the updates, and tell `finished` of each set of them as soon as it is written."""
        unseen.as_operators(partial(self._run, finished), lambda: map(self._call, range(len(self._tensors))))

    def _call(self, number: int) -> unseen.Call:
        """An update, as a log of operators shows it. Its first tensor is the gradient."""
        tensors = self._tensors[number]
        key, coefficients = self._scalars[number]
        return unseen.Call("lastbit.update", tensors, {"key": key, "coefficients": coefficients}, lambda _: tensors[1:])

    def _run(self, finished: Callable[[list[int]], None]) -> None:
        for launch, tensors in self.launches():
            launch.run(tensors, pack_scalars(launch.plan, [self._scalars[number] for number in launch.updates]))
            # So that autograd refuses a graph that saved the old weights.
            torch.autograd.graph.increment_version([self._parameters[number] for number in launch.updates])
            finished(launch.updates)
