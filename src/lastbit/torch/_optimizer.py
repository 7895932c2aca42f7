"""What the optimizers share: the step, and loading state."""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch

from .._arithmetic.optimizers.optimizer_step import noise_key
from .._engines.cpu.float_mode import ieee_mode
from .._frameworks.torch.access import check_storage
from ._batch import Batch
from ._group import Group
from ._signals import signals_deferred
from ._state import check_complete, initial_scalars, restored_state, scalar, state_tensor

# Covers the layout of the state and the mapping from seeds to noise.
_VERSION = 1


class Optimizer(torch.optim.Optimizer):
    """Everything that a step depends on lives in `param_groups` and `state`, so `state_dict()` holds it all."""

    _name: ClassVar[str]
    _arguments: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "_name" in vars(cls):  # wrappers add keys of their own to `defaults` and to the groups
            cls._arguments = tuple(inspect.signature(cls.__init__).parameters)

    def __init__(self, arguments: dict[str, Any], **fixed: Any) -> None:
        """`arguments` are the `locals()` of a subclass's constructor."""
        defaults = {name: x for name, x in arguments.items() if name not in ("self", "params", "__class__")}
        super().__init__(arguments["params"], {**defaults, **fixed, "lastbit_version": _VERSION})

    def _read(self, group: dict[str, Any], loss_scale: float | None = None) -> Group:
        return Group(self._name, self._arguments, {**self.defaults, **group}, loss_scale)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Tells `GradScaler` to leave the unscaling to the step. It refuses to unscale float16 gradients itself."""
        fused = (group["params"] for group in self.param_groups if group.get("fused"))
        return any(x.dtype == torch.float16 for parameters in fused for x in parameters)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        read = self._read(group)
        if not 0 <= read.lr < math.inf:
            raise ValueError(f"lr must be a finite number, 0 or more, not {group['lr']!r}")
        if read.settings.nesterov and (read.settings.momentum == 0 or read.settings.dampening != 0):
            raise ValueError("nesterov=True needs a momentum above 0 and no dampening")
        group.update(read.plain_values)
        self.param_groups.append(group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient. `closure` computes the gradients afresh and returns the loss."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._update()
        return loss

    @torch.compiler.disable
    def _update(self) -> None:
        # GradScaler sets these two attributes for the length of a step.
        if getattr(self, "found_inf", None):
            return
        scale = getattr(self, "grad_scale", None)
        with _updating():
            step = _Step(self.state)
            for group in self.param_groups:
                step.add(self._read(group, None if scale is None else float(scale)), group["params"])
            with signals_deferred():
                step.run()
                if scale is not None:
                    for gradient in step.gradients:
                        gradient.copy_(gradient.to(torch.promote_types(gradient.dtype, scale.dtype)) / float(scale))

    def _create_state(self) -> None:
        """Give each parameter the state that its first step would start from."""
        with _updating():
            for group in self.param_groups:
                read = self._read(group)
                for parameter in group["params"]:
                    if not self.state[parameter]:
                        self.state[parameter].update(restored_state(read, parameter, None))

    def state_dict(self) -> dict[str, Any]:
        for group in self.param_groups:  # they may have been replaced by another optimizer's
            if "lastbit_version" not in group:
                group.update({**self.defaults, **group, **self._read(group).plain_values})
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from this optimizer's `state_dict()`, or from that of its namesake in `torch.optim`.

        As in torch, the saved hyper-parameters replace this optimizer's. Those that were not saved stay as they are.
        """
        restored: dict[Any, Any] = {}

        # torch would cast all state to its parameter's dtype, so the state goes around it, inside the user's hooks.
        def take(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            if [len(group["params"]) for group in saved["param_groups"]] != [
                len(group["params"]) for group in self.param_groups
            ]:
                return saved  # for torch to refuse
            groups = []
            for own, theirs in zip(self.param_groups, saved["param_groups"], strict=True):
                groups.append(group := self._restored_group(own, theirs))
                read, current = self._read(group), self._read(own)
                for parameter, key in zip(own["params"], group["params"], strict=True):
                    if saved["state"].get(key):
                        check_complete(read, current, parameter, saved["state"][key], key)
                        restored[parameter] = restored_state(read, parameter, saved["state"][key])
            return {**saved, "param_groups": groups, "state": {}}

        with (
            _updating(),
            self.register_load_state_dict_pre_hook(take),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(restored), prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _restored_group(self, own: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
        if saved.get("lastbit_version", _VERSION) != _VERSION:
            raise ValueError(
                f"this state has version {saved['lastbit_version']!r}, not {_VERSION}; upgrade lastbit to load it"
            )
        kept = {name: own[name] for name in self.defaults if name in own}
        return {**kept, **saved, **{name: False for name in ("capturable", "differentiable") if name in saved}}


@contextmanager
def _updating() -> Iterator[None]:
    """State that was made in inference mode could not be written outside it."""
    with torch.inference_mode(False), torch.no_grad(), ieee_mode():
        yield


class _Step:
    """One step of all the groups. A parameter's state and count change when its weights do, and not before."""

    def __init__(self, states: dict[Any, dict[str, Any]]) -> None:
        self._states, self._batch, self._number = states, Batch(), -1
        self.gradients: list[Any] = []
        # For each job: the count to advance, and for some, a state and what to put in it.
        self._counts: list[Any] = []
        self._changes: dict[int, tuple[dict[str, Any], dict[str, Any]]] = {}
        # A parameter that is listed twice steps twice. This holds its last job and step, by its state's id.
        self._earlier: dict[int, tuple[int, int]] = {}

    def add(self, read: Group, parameters: list[Any]) -> None:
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
                state.update(initial_scalars(read, state))
                count = state["step"]
            job = len(self._counts)
            changes: dict[str, Any] = {}
            if id(stored) in self._earlier:
                earlier, step = self._earlier[id(stored)]
                changes = dict(self._changes.get(earlier, (stored, changes))[1])
                state, step = {**stored, **changes}, step + 1
            else:
                step = int(count.item()) + 1
            self._earlier[id(stored)] = job, step

            carried = [float(state[name]) for name in read.scalars] if read.scalars else ()
            first = read.copies_first and state.get("momentum_buffer") is None
            stage = read.stage(parameter.dtype, gradient.dtype, parameter.numel() == 1, 1 if first else step, *carried)
            tensors = [gradient, parameter]
            for name, dtype in stage.state:
                x = state.get(name)
                if x is None or x.dtype != dtype:
                    x = changes[name] = state_tensor(read, name, dtype, parameter, x)
                tensors.append(x)
            if step == 1 and not first:  # a count of 0 with no tensors would not load
                stored.update(changes)
            self._batch.add(stage.plan, tensors, stage.coefficients, noise_key(read.seed, step, number), number)
            if carried:
                changes.update({name: scalar(x) for name, x in stage.carried.items()})
            if changes:
                self._changes[job] = stored, changes
            self._counts.append(count)
            self.gradients.append(gradient)

    def run(self) -> None:
        self._batch.run(self._finish)

    def _finish(self, jobs: list[int]) -> None:
        for job in self._changes.keys() & jobs:
            state, changes = self._changes[job]
            state.update(changes)
        with torch.inference_mode():  # in which any count may be written
            torch._foreach_add_([self._counts[job] for job in jobs], scalar(1), alpha=1)
