"""One step of an optimizer: finds each parameter's state, count, plan and noise, and runs them as a `Batch`."""

from typing import Any

import torch

from ...._arithmetic.optimizers.optimizer_step import noise_key
from ...._arithmetic.optimizers.planner import Planner
from ..access import check_storage
from ..compat import add_to_each
from .batch import Batch
from .state import copies_first_gradient, initial_scalars, layout_of, scalar, state_dtypes, state_tensor


class Step:
    """One step of all the groups. A parameter's state and count change when its weights do, and not before."""

    def __init__(self, states: dict[Any, dict[str, Any]]) -> None:
        self._states, self._batch, self._number = states, Batch(), -1
        self.gradients: list[Any] = []
        # For each update: the count to advance, and for some, a state and what to put in it.
        self._counts: list[Any] = []
        self._changes: dict[int, tuple[dict[str, Any], dict[str, Any]]] = {}
        # A parameter that is listed twice steps twice. This holds its last update and step, by its state's id.
        self._earlier: dict[int, tuple[int, int]] = {}

    def add(self, planner: Planner, parameters: list[Any]) -> None:
        scalar_names, copies_first = list(planner.initial_carried), copies_first_gradient(planner)
        plans: dict[tuple[object, ...], tuple[Any, ...]] = {}
        for parameter in parameters:
            number = self._number = self._number + 1
            gradient = parameter.grad
            if gradient is None:
                continue
            if gradient.layout != torch.strided:
                if gradient.is_nested or gradient.is_mkldnn:
                    check_storage(gradient, f"the gradient of parameter {number}")
                raise TypeError(
                    f"parameter {number} has a sparse gradient; create its layer with sparse=False, "
                    "or give it to torch.optim.SparseAdam"
                )
            state = stored = self._states[parameter]
            count = state.get("step")
            if not isinstance(count, torch.Tensor):
                state.update(initial_scalars(planner, state))
                count = state["step"]
            update = len(self._counts)
            changes: dict[str, Any] = {}
            if id(stored) in self._earlier:
                earlier, step = self._earlier[id(stored)]
                changes = dict(self._changes.get(earlier, (stored, changes))[1])
                state, step = {**stored, **changes}, step + 1
            else:
                step = int(count.item()) + 1
            self._earlier[id(stored)] = update, step

            carried = tuple(float(state[name]) for name in scalar_names) if scalar_names else ()
            first = copies_first and state.get("momentum_buffer") is None
            kind = parameter.dtype, gradient.dtype, parameter.numel() == 1, 1 if first else step, carried
            if not (found := plans.get(kind)):
                layout = layout_of(planner, parameter, gradient.dtype)
                before = dict(zip(scalar_names, carried, strict=True))
                found = plans[kind] = *planner.plan(layout, kind[3], before), state_dtypes(layout).items()
            plan, coefficients, scalars, slots = found
            tensors = [gradient, parameter]
            for name, dtype in slots:
                x = state.get(name)
                if x is None or x.dtype != dtype:
                    x = changes[name] = state_tensor(planner, name, dtype, parameter, x)
                tensors.append(x)
            if step == 1 and not first:  # a count of 0 with no tensors would not load
                stored.update(changes)
            self._batch.add(plan, tensors, coefficients, noise_key(planner.seed, step, number), number)
            if carried:
                changes.update({name: scalar(x) for name, x in scalars.items()})
            if changes:
                self._changes[update] = stored, changes
            self._counts.append(count)
            self.gradients.append(gradient)

    def run(self) -> None:
        self._batch.run(self._finish)

    def _finish(self, updates: list[int]) -> None:
        for update in self._changes.keys() & updates:
            state, changes = self._changes[update]
            state.update(changes)
        with torch.inference_mode():  # in which any count may be written
            add_to_each([self._counts[update] for update in updates], scalar(1), alpha=1)
