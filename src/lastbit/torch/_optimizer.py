"""What the optimizers share: the step, and loading state."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import torch

from .._arithmetic.fused import noise_key
from .._engines.cpu.float_mode import ieee_mode
from ._batch import Batch
from ._group import Group

# Covers the layout of the state and the mapping from seeds to noise.
_VERSION = 1


class Optimizer(torch.optim.Optimizer):
    """Everything that a step depends on lives in `param_groups` and `state`, so `state_dict()` holds it all."""

    _name: ClassVar[str]

    def __init__(self, arguments: dict[str, Any], **fixed: Any) -> None:
        """`arguments` are the `locals()` of a subclass's constructor."""
        defaults = {name: x for name, x in arguments.items() if name not in ("self", "params", "__class__")}
        super().__init__(arguments["params"], {**defaults, **fixed, "lastbit_version": _VERSION})

    def _read(self, group: dict[str, Any]) -> Group:
        return Group(self._name, tuple(self.defaults), group)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        read = self._read(group)
        if not 0 <= read.lr < math.inf:
            raise ValueError(f"lr must be a finite number, 0 or more, not {group['lr']!r}")
        if group.get("nesterov") and (read.settings.momentum == 0 or read.settings.dampening != 0):
            raise ValueError("nesterov=True needs a momentum above 0 and no dampening")
        if len(set(group["params"])) != len(group["params"]):
            raise ValueError("a parameter is in this group twice; list each one once")
        # Plain values, which any checkpoint format can hold.
        group.update(seed=read.seed[0] | read.seed[1] << 32, state_dtype=read.state_dtype)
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
        batch, counts, scalars, number = Batch(), [], [], -1
        with torch.no_grad(), ieee_mode():
            for group in self.param_groups:
                read = self._read(group)
                for parameter in group["params"]:
                    number += 1
                    gradient = parameter.grad
                    if gradient is None:
                        continue
                    if gradient.layout != torch.strided:
                        raise TypeError(
                            f"parameter {number} has a sparse gradient; create its layer with sparse=False, "
                            "or give it to torch.optim.SparseAdam"
                        )
                    state = self.state[parameter]
                    if "step" not in state:
                        state.update({name: _scalar(x) for name, x in {"step": 0, **read.scalars}.items()})
                    step = int(state["step"].item()) + 1
                    carried = [state[name].item() for name in read.scalars]
                    stage = read.stage(parameter.dtype, gradient.dtype, parameter.numel() == 1, step, *carried)
                    tensors = [gradient, parameter]
                    for name, dtype in stage.state:
                        x = state.get(name)
                        if x is None or x.dtype != dtype:
                            x = state[name] = _state_tensor(read, name, dtype, parameter, x)
                        tensors.append(x)
                    batch.add(stage.plan, tensors, stage.coefficients, noise_key(read.seed, step, number))
                    counts.append(state["step"])
                    if carried:
                        scalars += [(state[name], x) for name, x in stage.carried.items()]
            batch.run()
            if counts:
                torch._foreach_add_(counts, _scalar(1), alpha=1)
            for scalar, x in scalars:
                scalar.fill_(x)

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
                read = self._read(group)
                for parameter, key in zip(own["params"], group["params"], strict=True):
                    if saved["state"].get(key):
                        restored[parameter] = _restored_state(read, parameter, saved["state"][key], key)
            return {**saved, "param_groups": groups, "state": {}}

        with (
            torch.no_grad(),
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


def _scalar(value: Any) -> Any:
    """In float32, a count would stop at 2**24 and repeat its noise from then on."""
    return torch.tensor(float(value), dtype=torch.float64, device="cpu")


def _state_tensor(read: Group, name: str, dtype: Any, parameter: Any, old: Any) -> Any:
    """A tensor in the parameter's layout, which holds the old one's values if they mean the same in this dtype."""
    if old is None or (name not in read.filling and old.dtype != dtype):
        return torch.full_like(parameter, read.filling.get(name, 0), dtype=dtype)
    if old.shape != parameter.shape:
        raise ValueError(
            f"{name} has shape {tuple(old.shape)}, but its parameter has {tuple(parameter.shape)}; "
            "give the optimizer its parameters in the order that they had when the state was saved"
        )
    return torch.empty_like(parameter, dtype=dtype).copy_(old)


def _restored_state(read: Group, parameter: Any, saved: dict[str, Any], key: Any) -> dict[str, Any]:
    state = {name: x for name, x in saved.items() if x is not None}
    state.setdefault("step", 1)  # torch's SGD keeps no count
    missing = [name for name in (*read.filling, *read.scalars) if name not in state and name != "momentum_buffer"]
    if missing:
        raise ValueError(
            f"the state of parameter {key} has no {', '.join(missing)}; "
            "load it into the kind of optimizer, and the dialect, that saved it"
        )
    for name in ("step", *read.scalars):
        state[name] = _scalar(state[name])
    stage = read.stage(parameter.dtype, parameter.dtype, False, 1, *read.scalars.values())
    for name, dtype in stage.state:
        state[name] = _state_tensor(read, name, dtype, parameter, state.get(name))
    return state
