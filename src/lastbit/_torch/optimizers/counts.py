"""Each update's key and coefficients, which follow from its step count: on the host, or on a GPU for CUDA graphs."""

from collections.abc import Sequence
from operator import attrgetter, itemgetter, methodcaller
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._arithmetic.optimizers.optimizer_step import Plan, noise_key, pack_scalars
from ..._arithmetic.optimizers.planner import Planner
from ..._arithmetic.optimizers.step_tables import Formulas, tabulate
from ..._frameworks.torch import access
from ..._frameworks.torch.compat import add_to_each
from ..._frameworks.torch.gpu_queue import Queue
from ..._operations.functions import Power
from .state import State, is_scalar_on, scalar

COUNT = itemgetter("step")
_DTYPE = attrgetter("dtype")
_CPU = torch.device("cpu")
# Fewer counts than this do not repay loading a kernel, which a model on a GPU would need for nothing else.
_MANY = 16


class Group(NamedTuple):
    """A parameter group, checked. If it is capturable, a learning rate on a GPU is left there, as `rate`."""

    planner: Planner
    parameters: list[Tensor]
    capturable: bool = False
    rate: Tensor | None = None


class Part(NamedTuple):
    """Those updates of a launch that belong to one group.

    Attributes:
        group: Its position.
        first: Whether they take the coefficients of step 1, whatever their counts.
        numbers: The parameters' positions across all groups.
        updates: Their positions in the launch.
    """

    group: int
    first: bool
    numbers: np.ndarray
    updates: slice


class CountAddresses:
    """Lets a kernel read and advance the counts of a kept launch. torch would take a microsecond for each."""

    def __init__(self) -> None:
        self._answers: object = None
        self._addresses: np.ndarray | None = None

    def of(self, counts: list[Tensor]) -> np.ndarray | None:
        """None unless each is a float64 of its own, in the host's memory."""
        if set(map(type, counts)) != {Tensor}:
            return None
        try:
            addresses = list(map(Tensor.data_ptr, counts))
        except RuntimeError:  # a sparse tensor, or a transform's wrapper
            return None
        if (answers := (addresses, list(map(_DTYPE, counts)))) != self._answers:
            usable = all(is_scalar_on(_CPU, x) for x in counts) and len(set(addresses)) == len(addresses)
            self._answers, self._addresses = answers, np.array(addresses, np.uint64) if usable else None
        return self._addresses


class HostCounts:
    """Reads the counts of one launch, and advances them when it has run."""

    def __init__(
        self,
        plan: Plan,
        parts: Sequence[Part],
        groups: Sequence[Group],
        states: Sequence[State],
        kept: CountAddresses | None,
    ) -> None:
        self._counts = list(map(COUNT, states))
        self._changes: list[tuple[State, dict[str, float]]] = []
        self._addresses = kept.of(self._counts) if kept and len(states) >= _MANY else None
        steps = list(map(methodcaller("item"), self._counts)) if self._addresses is None else self._add(0).tolist()
        rows = [self._rows(plan, part, groups[part.group], states[part.updates], steps[part.updates]) for part in parts]
        self.scalars = np.concatenate(rows) if len(rows) > 1 else rows[0]

    def _add(self, amount: int) -> np.ndarray:
        from ..._engines.cpu.optimizer_step import add_to_counts

        assert self._addresses is not None
        return add_to_counts(self._addresses, amount)

    def _rows(self, plan: Plan, part: Part, group: Group, states: Sequence[State], done: list[float]) -> np.ndarray:
        planner = group.planner if group.rate is None else group.planner._replace(lr=float(group.rate))
        names = list(planner.initial_carried)
        columns = [done, *(list(map(float, map(itemgetter(name), states))) for name in names)]
        distinct: Any
        if all(column.count(column[0]) == len(column) for column in columns):
            distinct = [tuple(column[0] for column in columns)]
            indices = np.zeros(len(done), np.intp)
        else:
            distinct, indices = np.unique(np.transpose(columns), axis=0, return_inverse=True)
        rows = []
        after = []
        for count, *carried in distinct:
            step = int(count) + 1
            before = dict(zip(names, map(float, carried), strict=True))
            _, coefficients, scalars = planner.plan(plan, 1 if part.first else step, before)
            rows.append((noise_key(planner.seed, step, 0), coefficients))
            after.append(scalars)
        if names:
            self._changes += zip(states, map(after.__getitem__, indices), strict=True)
        packed = pack_scalars(plan, rows).take(indices, 0)
        packed[:, 0] = (packed[:, 0] + part.numbers) & 0xFFFFFFFF
        return packed

    def advance(self) -> None:
        for state, scalars in self._changes:
            state.update({name: scalar(x) for name, x in scalars.items()})
        if self._addresses is not None:
            self._add(1)
            return
        with torch.inference_mode():  # in which any count may be written
            add_to_each(self._counts, scalar(1), alpha=1)


class _Table(NamedTuple):
    formulas: Formulas
    address: int
    holder: Queue


class DeviceCounts:
    """An optimizer's tables of coefficients, and the launches that advance its counts on a GPU."""

    def __init__(self) -> None:
        self._tables: dict[object, _Table] = {}
        self._earlier: dict[object, _Table] = {}
        self._captured: dict[object, _Table] = {}  # a graph may read these for as long as the optimizer lives

    def begin_step(self) -> None:
        """Forget the tables that the last step did not use."""
        self._earlier, self._tables = self._tables, {}

    def table(self, device: torch.device, planner: Planner, working: str) -> _Table:
        from ..._engines.gpu.step_counts import column_words

        key = device, planner.rule, tuple(vars(planner.settings).items()), planner.loss_scale, working
        queue = Queue(device)
        if not (table := self._tables.get(key) or self._earlier.get(key) or self._captured.get(key)):
            queue.refuse_capture("is the first step with these settings", "take a step before capturing")
            formulas, columns = tabulate(planner, working, Power("float64"))
            table = _Table(formulas, queue.upload(column_words(columns)), queue)
        self._tables[key] = table
        if queue.capturing():
            self._captured[key] = table
        return table

    def advance(
        self, queue: Queue, plan: Plan, parts: Sequence[Part], groups: Sequence[Group], states: Sequence[State]
    ) -> int:
        """Queue the work, and return the address at which it leaves the launch's scalars."""
        from ..._engines.gpu.step_counts import advance

        row_size = 8 * (2 + len(plan.coefficients))
        out = queue.scratch(row_size * len(states))
        for part in parts:
            group = groups[part.group]
            planner = group.planner
            formulas, columns, _ = self.table(queue.device, planner, plan.working)
            names = ["step", *planner.initial_carried]
            own = states[part.updates]
            addresses = [list(map(Tensor.data_ptr, map(itemgetter(name), own))) for name in names]
            updates = np.vstack([part.numbers, np.array(addresses, np.uint64)])
            rate = planner.lr if group.rate is None else access.readable(group.rate.detach(), "lr").to(queue.device)
            key = noise_key(planner.seed, 0, 0)
            place = out + row_size * part.updates.start
            advance(queue, formulas, columns, plan.working, updates, key, rate, part.first, place)
        return out
