"""A parameter's state: making it, and restoring it from a checkpoint."""

from typing import Any

import torch

from .._frameworks.torch import access
from .._frameworks.torch.memory import is_dtensor
from ._group import Group


def scalar(value: Any) -> Any:
    """In float32, a count would stop at 2**24 and repeat its noise from then on."""
    return torch.tensor(float(value), dtype=torch.float64, device="cpu")


def initial_scalars(read: Group, state: dict[str, Any]) -> dict[str, Any]:
    """The count and the other scalars, with the values that `state` has for any of them."""
    start = {"step": state.get("momentum_buffer") is not None, **read.scalars}  # torch's SGD keeps no count
    return {name: scalar(state.get(name, x)) for name, x in start.items()}


def state_tensor(read: Group, name: str, dtype: Any, parameter: Any, old: Any) -> Any:
    """A tensor in the parameter's layout, which holds the old one's values if they mean the same in this dtype."""
    if parameter.layout != torch.strided or parameter.is_nested:
        access.check_storage(parameter, "a parameter")
    if access.is_wrapper(parameter) and not is_dtensor(parameter):
        new = torch.zeros(parameter.shape, dtype=dtype, device=parameter.device)
    else:
        new = torch.zeros_like(parameter, dtype=dtype)
    if old is None or (name not in read.filling and old.dtype != dtype):
        return new.fill_(read.filling[name]) if read.filling.get(name) else new
    if old.shape != parameter.shape:
        raise ValueError(
            f"{name} has shape {tuple(old.shape)}, but its parameter has {tuple(parameter.shape)}; "
            "give the optimizer its parameters in the order that they had when the state was saved"
        )
    access.check_storage(old, name)
    new.copy_(old)
    return new


def check_complete(read: Group, current: Group, parameter: Any, saved: dict[str, Any], key: Any) -> None:
    """Raise if a saved state lacks what its own settings, `read`, call for. `current` has the optimizer's settings.

    torch.distributed.checkpoint reads all the settings, but only the tensors that the optimizer already has, and in
    their dtypes.
    """
    saved = {name: x for name, x in saved.items() if x is not None}
    needed, own = read.state_dtypes(parameter), current.state_dtypes(parameter)
    held = {name: saved[name].dtype for name in own if name in saved}
    # Momentum may have been switched on since the last step.
    missing = [name for name in (*read.filling, *read.scalars) if name not in (*saved, "momentum_buffer")]
    if held == own:
        missing += [name for name in needed if name not in (*own, *read.filling, *saved)]
        missing += [
            f"float32 {name}" for name in held if name in needed and held[name].itemsize < needed[name].itemsize
        ]
    if not missing:
        return
    changed = ", ".join(f"{name}={x}" for name, x in read.state_options.items() if x != current.state_options[name])
    advice = f"create the optimizer with {changed}, and load it again" if changed and held == own else None
    raise ValueError(
        f"the state of parameter {key} has no {', '.join(missing)}; "
        + (advice or "load it into the kind of optimizer, and the dialect, that saved it")
    )


def restored_state(read: Group, parameter: Any, saved: dict[str, Any] | None) -> dict[str, Any]:
    """A copy of a saved state that fits the parameter. With none saved, the state before the first step."""
    state = {name: x for name, x in (saved or {}).items() if x is not None}
    state.update(initial_scalars(read, state))
    for name, dtype in read.state_dtypes(parameter).items():
        if name in state or not (read.copies_first and name == "momentum_buffer"):
            state[name] = state_tensor(read, name, dtype, parameter, state.get(name))
    return state
