"""A parameter's state: making it, and restoring it from a checkpoint."""

from typing import Any

import torch

from ...._arithmetic.optimizers.optimizer_step import Plan
from ...._arithmetic.optimizers.planner import Planner
from .. import access
from ..memory import is_dtensor
from .batch import FLOAT_NAMES


def layout_of(planner: Planner, parameter: Any, gradient: torch.dtype) -> Plan:
    dtype = parameter.dtype
    if dtype not in FLOAT_NAMES:
        raise TypeError(f"a parameter has dtype {dtype}; convert it to one of {', '.join(FLOAT_NAMES.values())}")
    if gradient not in FLOAT_NAMES or (gradient == torch.float64) != (dtype == torch.float64):
        raise TypeError(f"a {dtype} parameter has a {gradient} gradient; give them one dtype")
    return planner.layout(FLOAT_NAMES[dtype], FLOAT_NAMES[gradient], parameter.numel())


def state_dtypes(plan: Plan) -> dict[str, torch.dtype]:
    """The name and dtype of each tensor of a parameter's state."""
    return {slot.name: getattr(torch, slot.dtype) for slot in plan.operands[2:]}


def copies_first_gradient(planner: Planner) -> bool:
    """torch's SGD starts its buffer as a copy of the gradient, at whichever step it first has momentum."""
    return (planner.rule.dialect, planner.rule.optimizer) == ("torch", "sgd") and bool(planner.settings.momentum)


def scalar(value: Any) -> Any:
    """In float32, a count would stop at 2**24 and repeat its noise from then on."""
    return torch.tensor(float(value), dtype=torch.float64, device="cpu")


def initial_scalars(planner: Planner, state: dict[str, Any]) -> dict[str, Any]:
    """The count and the other scalars, with the values that `state` has for any of them."""
    start = {"step": state.get("momentum_buffer") is not None, **planner.initial_carried}  # torch's SGD keeps no count
    return {name: scalar(state.get(name, x)) for name, x in start.items()}


def state_tensor(planner: Planner, name: str, dtype: Any, parameter: Any, old: Any) -> Any:
    """A tensor in the parameter's layout, which holds the old one's values if they mean the same in this dtype."""
    if parameter.layout != torch.strided or parameter.is_nested:
        access.check_storage(parameter, "a parameter")
    if access.is_wrapper(parameter) and not is_dtensor(parameter):
        new = torch.zeros(parameter.shape, dtype=dtype, device=parameter.device)
    else:
        new = torch.zeros_like(parameter, dtype=dtype)
    start = planner.initial_state.get(name)
    if old is None or (start is None and old.dtype != dtype):
        return new.fill_(start) if start else new
    if old.shape != parameter.shape:
        raise ValueError(
            f"{name} has shape {tuple(old.shape)}, but its parameter has {tuple(parameter.shape)}; "
            "give the optimizer its parameters in the order that they had when the state was saved"
        )
    access.check_storage(old, name)
    new.copy_(old)
    return new


def _state_arguments(planner: Planner) -> dict[str, object]:
    """The arguments that decide what the state holds, as a user writes them."""
    h = planner.settings
    return {
        "dialect": f'"{planner.rule.dialect}"',
        "rounding": '"kahan"' if planner.kahan else '"stochastic"',
        "state_dtype": planner.state_dtype and f"torch.{planner.state_dtype}",
        "amsgrad": bool(h.amsgrad),
        "centered": bool(h.centered),
        "momentum": h.momentum,
    }


def check_complete(planner: Planner, current: Planner, parameter: Any, saved: dict[str, Any], key: Any) -> None:
    """Raise if a saved state lacks what its own settings, in `planner`, call for. `current` has the optimizer's.

    torch.distributed.checkpoint reads all the settings, but only the tensors that the optimizer already has, and in
    their dtypes.
    """
    saved = {name: x for name, x in saved.items() if x is not None}
    needed, own = (state_dtypes(layout_of(each, parameter, parameter.dtype)) for each in (planner, current))
    held = {name: saved[name].dtype for name in own if name in saved}
    # Momentum may have been switched on since the last step.
    of_rule = *planner.initial_state, *planner.initial_carried
    missing = [name for name in of_rule if name not in (*saved, "momentum_buffer")]
    if held == own:
        missing += [name for name in needed if name not in (*own, *of_rule, *saved)]
        missing += [
            f"float32 {name}" for name in held if name in needed and held[name].itemsize < needed[name].itemsize
        ]
    if not missing:
        return
    theirs, ours = _state_arguments(planner), _state_arguments(current)
    changed = ", ".join(f"{name}={x}" for name, x in theirs.items() if x != ours[name])
    advice = f"create the optimizer with {changed}, and load it again" if changed and held == own else None
    raise ValueError(
        f"the state of parameter {key} has no {', '.join(missing)}; "
        + (advice or "load it into the kind of optimizer, and the dialect, that saved it")
    )


def restore_state(planner: Planner, parameter: Any, saved: dict[str, Any] | None) -> dict[str, Any]:
    """A copy of a saved state that fits the parameter. With none saved, the state before the first step."""
    state = {name: x for name, x in (saved or {}).items() if x is not None}
    state.update(initial_scalars(planner, state))
    for name, dtype in state_dtypes(layout_of(planner, parameter, parameter.dtype)).items():
        if name in state or not (copies_first_gradient(planner) and name == "momentum_buffer"):
            state[name] = state_tensor(planner, name, dtype, parameter, state.get(name))
    return state
