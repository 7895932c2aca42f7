"""One step of an optimizer. The first is planned parameter by parameter, and later ones reuse the plan if it holds.

A later step compares the groups' settings and each tensor's type, dtype, device, shape, strides, storage and sharding
with what the plan assumed. If any address has changed, it checks again that no tensors overlap. The plan holds no
gradient and no state, and is not saved.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, groupby
from operator import attrgetter, is_, itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._arithmetic.optimizers.optimizer_step import Plan
from ..._frameworks.torch import access, gpu_queue
from ..._frameworks.torch.compat import is_zero_tensor
from .batch import Batch, Launch, refuse_recording
from .counts import COUNT, CountAddresses, DeviceCounts, Group, HostCounts, Part
from .signature import Signature
from .state import (
    Kind,
    State,
    apply_changes,
    changes_to_fit,
    copies_first_gradient,
    holds,
    initial_scalars,
    kind_of,
    layout_of,
    scalars_on,
)

States = dict[Tensor, State]
_GRADIENT = attrgetter("grad")


class _Work(NamedTuple):
    """A launch, and where in the optimizer its tensors are found."""

    launch: Launch
    numbers: list[int]  # of its parameters, across all groups
    parts: list[Part]
    scalar_names: tuple[str, ...]  # of the scalar state, if that is kept on the GPU


class _Job(NamedTuple):
    """A launch, with this step's tensors."""

    work: _Work
    parameters: list[Tensor]
    states: list[State]
    tensors: Sequence[Tensor]
    addresses: np.ndarray | None = None
    changes: Sequence[tuple[State, State]] = ()
    counts: CountAddresses | None = None


class Stepper:
    """Steps one optimizer: `prepare`, which makes every refusal, and then `run`.

    A parameter's state and count change when its weights do, and not before.
    """

    def __init__(self) -> None:
        self._kept: _KeptPlan | None = None
        self._last_gradient_types: list[type] | None = None
        self._device_counts = DeviceCounts()

    def prepare(self, states: States, groups: list[Group]) -> "Step":
        refuse_recording()
        parameters = list(chain.from_iterable(group.parameters for group in groups))
        gradients = list(map(_GRADIENT, parameters))
        self._device_counts.begin_step()
        if self._kept and (jobs := self._kept.jobs(states, groups, parameters, gradients)) is not None:
            return Step(jobs, groups, gradients, self._device_counts)
        self._kept = None
        planning = _Planning(states)
        for group in groups:
            planning.add(group)
        jobs = list(planning.jobs())
        step = Step(jobs, groups, gradients, self._device_counts, planning.repeats)
        # If other parameters have gradients at each step, as a model's experts may, no plan would be used again.
        before = self._last_gradient_types
        self._last_gradient_types = list(map(type, gradients))
        if planning.batch.reusable and before in (None, self._last_gradient_types):
            self._kept = _KeptPlan(jobs, planning.layouts, groups, parameters, gradients)
        return step


class Step:
    """With `repeats`, some parameter is listed twice, so a count is read only when its turn comes."""

    def __init__(
        self,
        jobs: list[_Job],
        groups: list[Group],
        gradients: list[Tensor | None],
        counts: DeviceCounts,
        repeats: bool = False,
    ) -> None:
        self._jobs = jobs
        self._groups = groups
        self._gradients = gradients
        self._device_counts = counts
        self._counts = [None if repeats or job.work.scalar_names else self._read_counts(job) for job in jobs]
        for job in jobs:
            launch = job.work.launch
            if job.work.scalar_names:  # a table may be refused, so it is made before anything is written
                for part in job.work.parts:
                    counts.table(launch.device, groups[part.group].planner, launch.plan.working)

    @property
    def gradients(self) -> list[Tensor]:
        """Those that were used, and can be written."""
        return [x for x in self._gradients if x is not None and not is_zero_tensor(x)]

    def _read_counts(self, job: _Job) -> HostCounts:
        return HostCounts(job.work.launch.plan, job.work.parts, self._groups, job.states, job.counts)

    def _ran_with_device_counts(self, job: _Job) -> bool:
        launch, _, parts, on_device = job.work
        if not on_device:
            return False
        advance = partial(
            self._device_counts.advance, plan=launch.plan, parts=parts, groups=self._groups, states=job.states
        )
        try:
            launch.run(job.tensors, advance, job.addresses)
        except gpu_queue.CompileError:  # nothing has been written
            return False
        return True

    def run(self) -> None:
        for job, counts in zip(self._jobs, self._counts, strict=True):
            if not self._ran_with_device_counts(job):
                counts = counts or self._read_counts(job)
                job.work.launch.run(job.tensors, counts.scalars, job.addresses)
                counts.advance()
            for state, changes in job.changes:
                apply_changes(state, changes)
            # So that autograd refuses a graph that saved the old weights.
            torch.autograd.graph.increment_version(job.parameters)


class _Update(NamedTuple):
    number: int
    group: int
    first: bool
    scalar_names: tuple[str, ...]
    parameter: Tensor
    state: State
    changes: State


class _Planning:
    """Finds or makes each parameter's state, and has a `Batch` check it."""

    def __init__(self, states: States) -> None:
        self.batch = Batch()
        self.repeats = False
        self.layouts: list[dict[Kind, Plan]] = []  # for each group
        self._states = states
        self._number = -1
        self._updates: list[_Update] = []
        self._changes: dict[int, State] = {}  # by the id of the state that they are for

    def add(self, group: Group) -> None:
        planner = group.planner
        plans = dict[Kind, Plan]()
        copies_first = copies_first_gradient(planner)
        layouts = dict[Kind, Plan]()
        self.layouts.append(layouts)
        for parameter in group.parameters:
            self._number += 1
            number = self._number
            if (gradient := parameter.grad) is None:
                continue
            _check_dense(gradient, number)
            if (kind := kind_of(parameter, gradient.dtype)) not in plans:
                layouts[kind] = layout_of(planner, kind)
                plans[kind] = planner.plan(layouts[kind], 1, planner.initial_carried)[0]
            plan = plans[kind]
            stored = self._states[parameter]
            fresh = not stored
            state = stored
            if not isinstance(stored.get("step"), Tensor):
                _refuse_capture(parameter)
                stored.update(initial_scalars(planner, stored))
            scalar_names = self._move_scalars(group, parameter, stored)
            if earlier := self._changes.get(id(stored)):
                state = dict(stored)
                apply_changes(state, earlier)
            self.repeats |= earlier is not None

            if changes := changes_to_fit(planner, plan, parameter, state):
                _refuse_capture(parameter)
            first = copies_first and not holds(state, "momentum_buffer")
            if fresh and not first:  # a count of 0 with no tensors would not load
                apply_changes(stored, changes)
            state = {**state, **changes} if changes else state
            tensors = [gradient, parameter, *(state[slot.name] for slot in plan.operands[2:])]
            self.batch.place(plan, tensors, number, scalar_names)
            if earlier is not None:
                self.batch.run_alone()
            self._changes[id(stored)] = {**earlier, **changes} if earlier else changes
            self._updates.append(
                _Update(number, len(self.layouts) - 1, first, scalar_names, parameter, stored, changes)
            )

    @staticmethod
    def _move_scalars(group: Group, parameter: Tensor, state: State) -> tuple[str, ...]:
        """Put the scalar state on the parameter's GPU, if it belongs there, and return its names if so."""
        if not (group.capturable and gpu_queue.available(parameter.device.type) and access.has_values(parameter)):
            return ()
        names = "step", *group.planner.initial_carried
        if moved := scalars_on(parameter.device, state, names):
            _refuse_capture(parameter)
            state.update(moved)
        return names

    def jobs(self) -> Iterator[_Job]:
        for launch, tensors in self.batch.launches():
            updates = [self._updates[index] for index in launch.updates]
            work = _Work(launch, [update.number for update in updates], _parts_of(updates), updates[0].scalar_names)
            yield _Job(
                work,
                parameters=[update.parameter for update in updates],
                states=[update.state for update in updates],
                tensors=tensors,
                changes=[(update.state, update.changes) for update in updates if update.changes],
            )


def _parts_of(updates: list[_Update]) -> list[Part]:
    parts = []
    start = 0
    for (group, first), members in groupby(updates, attrgetter("group", "first")):
        numbers = np.array([update.number for update in members], np.uint64)
        parts.append(Part(group, first, numbers, slice(start, start + len(numbers))))
        start += len(numbers)
    return parts


def _check_dense(gradient: Tensor, number: int) -> None:
    if gradient.layout == torch.strided:
        return
    if gradient.is_nested or gradient.is_mkldnn:
        access.check_storage(gradient, f"the gradient of parameter {number}")
    raise TypeError(
        f"parameter {number} has a sparse gradient; create its layer with sparse=False, "
        "or give it to torch.optim.SparseAdam"
    )


def _refuse_capture(parameter: Tensor) -> None:
    """Each replay would make the state anew."""
    gpu_queue.Queue(parameter.device).refuse_capture("makes or moves optimizer state", "take a step before capturing")


class _KeptPlan:
    """A step's launches, and all that they assume. It holds no gradient and no state."""

    def __init__(
        self,
        jobs: list[_Job],
        layouts: list[dict[Kind, Plan]],
        groups: list[Group],
        parameters: list[Tensor],
        gradients: list[Tensor | None],
    ) -> None:
        self._works = [job.work._replace(parts=[part._replace(first=False) for part in job.work.parts]) for job in jobs]
        self._counts = [CountAddresses() for _ in jobs]
        self._layouts = layouts
        self._outline = _outline(groups)
        self._parameters = parameters
        self._gradient_types = list(map(type, gradients))
        states = []  # as they will be after this step
        for job in jobs:
            changed = {id(state): changes for state, changes in job.changes}
            states.append([dict(state) for state in job.states])
            for state, copy in zip(job.states, states[-1], strict=True):
                apply_changes(copy, changed.get(id(state), {}))
        self._lengths = [list(map(len, each)) for each in states]
        self._signature = Signature(self._tensors(gradients, states))

    def _tensors(self, gradients: list[Tensor | None], states: list[list[State]]) -> list[Any]:
        """What is now where the launches' tensors were. The signature finds whether these are tensors."""
        tensors: list[Any] = []
        for (launch, numbers, _, scalar_names), own in zip(self._works, states, strict=True):
            tensors += map(gradients.__getitem__, numbers)
            tensors += map(self._parameters.__getitem__, numbers)
            for name in (*(slot.name for slot in launch.plan.operands[2:]), *scalar_names):
                tensors += map(itemgetter(name), own)
        return tensors

    def jobs(
        self, states: States, groups: list[Group], parameters: list[Tensor], gradients: list[Tensor | None]
    ) -> list[_Job] | None:
        """This step's, or None if it must be planned anew."""
        if not (
            self._signature.usable
            and _outline(groups) == self._outline
            and all(map(is_, parameters, self._parameters))
            and list(map(type, gradients)) == self._gradient_types
            and all(
                layout_of(group.planner, kind) == layout
                for group, layouts in zip(groups, self._layouts, strict=True)
                for kind, layout in layouts.items()
            )
        ):
            return None
        weights = [list(map(parameters.__getitem__, work.numbers)) for work in self._works]
        by_id = dict(zip(map(id, states), states.values(), strict=True))  # a tensor's own hash runs in Python
        try:
            found = [list(map(by_id.__getitem__, map(id, own))) for own in weights]
            if [list(map(len, own)) for own in found] != self._lengths:
                return None
            if not all(issubclass(kind, Tensor) for own in found for kind in set(map(type, map(COUNT, own)))):
                return None
            matched = self._signature.match(self._tensors(gradients, found))
        except KeyError:
            return None
        if matched is None:
            return None
        tensors, addresses = matched
        jobs = []
        start = 0
        for work, own_weights, own_states, counts in zip(self._works, weights, found, self._counts, strict=True):
            stop = start + len(own_weights) * len(work.launch.plan.operands)
            jobs.append(_Job(work, own_weights, own_states, tensors[start:stop], addresses[start:stop], (), counts))
            start = stop + len(own_weights) * len(work.scalar_names)
        return jobs


def _outline(groups: list[Group]) -> list[object]:
    return [(len(group.parameters), group.capturable, group.planner.loss_scale is None) for group in groups]
