"""A parameter's state: making it, and restoring it from a checkpoint."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ..._arithmetic.optimizers.block_state import ELEMENTS, has_blocks
from ..._arithmetic.optimizers.optimizer_step import Plan, Slot, noise_key
from ..._arithmetic.optimizers.planner import EIGHT_BITS, Planner
from ..._frameworks.torch import access
from ..tensors import FLOAT_NAMES
from . import eight_bits

State = dict[str, Any]
Kind = tuple[torch.dtype, torch.dtype, bool, bool]
"""All that a plan takes from a parameter: its dtype, its gradient's, whether it has one element, and `has_blocks`."""


def kind_of(parameter: Tensor, gradient: torch.dtype) -> Kind:
    return parameter.dtype, gradient, parameter.numel() == 1, not parameter.is_nested and has_blocks(parameter.shape)


def layout_of(planner: Planner, kind: Kind) -> Plan:
    dtype, gradient, single, blocks = kind
    if dtype not in FLOAT_NAMES:
        raise TypeError(f"a parameter has dtype {dtype}; convert it to one of {', '.join(FLOAT_NAMES.values())}")
    if gradient not in FLOAT_NAMES or (gradient == torch.float64) != (dtype == torch.float64):
        raise TypeError(f"a {dtype} parameter has a {gradient} gradient; give them one dtype")
    return planner.layout(FLOAT_NAMES[dtype], FLOAT_NAMES[gradient], 1 if single else None, blocks)


def _own_layout(planner: Planner, parameter: Tensor) -> Plan:
    return layout_of(planner, kind_of(parameter, parameter.dtype))


def state_dtypes(plan: Plan) -> dict[str, torch.dtype]:
    """The name and dtype of each tensor of a parameter's state."""
    return {slot.name: getattr(torch, slot.dtype) for slot in plan.operands[2:]}


def holds(state: State, name: str) -> bool:
    """Whether the state has this tensor, as floats or in 8 bits."""
    return state.get(name) is not None or state.get(Slot(name, "").codes.name) is not None


def copies_first_gradient(planner: Planner) -> bool:
    """torch's SGD starts its buffer as a copy of the gradient, at whichever step it first has momentum."""
    return (planner.rule.dialect, planner.rule.optimizer) == ("torch", "sgd") and bool(planner.settings.momentum)


def scalar(value: Any) -> Tensor:
    """In float32, a count would stop at 2**24 and repeat its noise from then on."""
    return torch.tensor(float(value), dtype=torch.float64, device="cpu")


def initial_scalars(planner: Planner, state: dict[str, Any]) -> dict[str, Any]:
    """The count and the other scalars, with the values that `state` has for any of them."""
    start = {"step": holds(state, "momentum_buffer"), **planner.initial_carried}  # torch's SGD keeps no count
    return {name: scalar(state.get(name, x)) for name, x in start.items()}


def is_scalar_on(device: torch.device, x: Any) -> bool:
    """Whether a kernel on the device may read and write `x` as one float64."""
    return bool(access.span(x)) and (x.device, x.dtype, x.shape) == (device, torch.float64, ())


def scalars_on(device: torch.device, state: State, names: Sequence[str]) -> State:
    """Replacements for those of these scalars that a kernel on the device could not use."""
    return {name: scalar(state[name]).to(device) for name in names if not is_scalar_on(device, state[name])}


def _fill(new: Tensor, old: Tensor, name: str) -> Tensor:
    if old.shape != new.shape:
        raise ValueError(
            f"{name} has shape {tuple(old.shape)}, but its parameter calls for {tuple(new.shape)}; "
            "give the optimizer its parameters in the order that they had when the state was saved"
        )
    access.check_storage(old, name)
    new.copy_(old)
    return new


def _copy_of_blocks(slot: Slot, parameter: Tensor, state: State) -> tuple[Tensor, Tensor]:
    names = slot.codes.name, slot.scales.name
    if any(getattr(state.get(name), "dtype", None) != torch.uint8 for name in names):
        raise ValueError(
            f"8-bit state needs both {' and '.join(names)}, as uint8 tensors; load it as it was saved, without casting"
        )
    codes, scales = eight_bits.zero_blocks(parameter)
    return _fill(codes, state[names[0]], names[0]), _fill(scales, state[names[1]], names[1])


def _new_tensors(planner: Planner, slot: Slot, parameter: Tensor, state: State) -> State:
    """Tensors for a slot, which hold the state's values if those mean the same in its dtype. None marks the entries
    that they replace."""
    old = state.get(slot.name)
    names = (slot.codes.name, slot.scales.name)
    in_blocks = old is None and any(state.get(name) is not None for name in names)
    if slot.dtype in ELEMENTS:
        if old is None:
            pair = _copy_of_blocks(slot, parameter, state) if in_blocks else eight_bits.zero_blocks(parameter)
        else:
            values = _fill(eight_bits.zeros_like(parameter, torch.float32), old, slot.name)
            pair = eight_bits.pack(slot.name, values, noise_key(planner.seed, 0, 0))
        return {
            slot.name: None,
            Slot(slot.name, "bfloat16").compensation.name: None,
            **dict(zip(names, pair, strict=True)),
        }
    if in_blocks:
        old = eight_bits.unpack(slot.name, parameter, *_copy_of_blocks(slot, parameter, state))
    new = eight_bits.zeros_like(parameter, getattr(torch, slot.dtype))
    start = planner.initial_state.get(slot.name)
    if old is not None and (start is not None or old.dtype == new.dtype):
        _fill(new, old, slot.name)
    elif start:
        new.fill_(start)
    return {slot.name: new, **dict.fromkeys(names)}


@lru_cache(maxsize=256)
def _slots(plan: Plan) -> list[tuple[Slot, dict[str, torch.dtype | None]]]:
    """Each slot of the state, with the dtypes of the entries that hold it, and None for those that must be absent."""
    compensations = plan.operands[1 + len(plan.stored) : len(plan.operands) - plan.scaled]
    return [
        (slot, {slot.name: None, slot.codes.name: torch.uint8, slot.scales.name: torch.uint8})
        if slot.dtype in ELEMENTS
        else (slot, {slot.name: getattr(torch, slot.dtype), slot.codes.name: None})
        for slot in (*plan.stored[1:], *compensations)
    ]


def changes_to_fit(planner: Planner, plan: Plan, parameter: Tensor, state: State) -> State:
    """What `apply_changes` must do to a state, for it to have the plan's tensors."""
    changes: State = {}
    for slot, entries in _slots(plan):
        for name, dtype in entries.items():
            x = state.get(name)
            if (None if x is None else x.dtype) != dtype:
                changes.update(_new_tensors(planner, slot, parameter, state))
                break
    return changes


def apply_changes(state: State, changes: State) -> None:
    for name, x in changes.items():
        if x is None:
            state.pop(name, None)
        else:
            state[name] = x


def has_codes(state: State) -> bool:
    """Whether any of it is in 8 bits."""
    return any(str(name).endswith("_codes") for name in state)


def convert_blocks(planner: Planner, states: Sequence[tuple[Tensor, State]]) -> None:
    """Convert parameters' states to or from 8 bits now, where their next step would."""
    for parameter, state in states:
        for slot in _own_layout(planner, parameter).stored[1:]:
            if state.get(slot.name if slot.dtype in ELEMENTS else slot.codes.name) is not None:
                apply_changes(state, _new_tensors(planner, slot, parameter, state))


def _state_arguments(planner: Planner) -> dict[str, object]:
    """The arguments that decide what the state holds, as a user writes them."""
    h = planner.settings
    dtype = planner.state_dtype
    return {
        "dialect": f'"{planner.rule.dialect}"',
        "rounding": '"kahan"' if planner.kahan else '"stochastic"',
        "state_dtype": {None: None, EIGHT_BITS: f'"{EIGHT_BITS}"'}.get(dtype, f"torch.{dtype}"),
        "amsgrad": bool(h.amsgrad),
        "centered": bool(h.centered),
        "momentum": h.momentum,
    }


def check_complete(
    planner: Planner, current: Planner, parameter: Tensor, saved: dict[str, Any], key: Any, torchs: bool
) -> None:
    """Raise if a saved state lacks what its own settings, in `planner`, call for. `current` has the optimizer's.

    torch.distributed.checkpoint reads all the settings, but only the tensors that the optimizer already has, and in
    their dtypes. `torchs` means that torch.optim saved it, in whatever dtypes it had.
    """
    saved = {name: x for name, x in saved.items() if x is not None}
    needed, own = (state_dtypes(_own_layout(each, parameter)) for each in (planner, current))
    held = {name: saved[name].dtype for name in own if name in saved}
    # Momentum may have been switched on since the last step.
    of_rule = *planner.initial_state, *planner.initial_carried
    missing = [name for name in of_rule if name != "momentum_buffer" and not holds(saved, name)]
    if held == own and not torchs:
        # `state_dict` saves a state in 8 bits if and only if its group says so.
        missing += [name for name in needed if name not in saved and f"{name}_codes" in saved]
        missing += [name for name in needed if name not in (*own, *of_rule, *saved)]
        missing += [
            f"float32 {name}" for name in held if name in needed and held[name].itemsize < needed[name].itemsize
        ]
    if not missing:
        return
    theirs = _state_arguments(planner)
    ours = _state_arguments(current)
    changed = ", ".join(f"{name}={x}" for name, x in theirs.items() if x != ours[name])
    advice = f"create the optimizer with {changed}, and load it again" if changed and held == own else None
    raise ValueError(
        f"the state of parameter {key} has no {', '.join(missing)}; "
        + (advice or "load it into the kind of optimizer, and the dialect, that saved it")
    )


def restore_state(planner: Planner, parameter: Tensor, saved: dict[str, Any] | None) -> dict[str, Any]:
    """A copy of a saved state that fits the parameter. With none saved, the state before the first step."""
    state = {name: x for name, x in (saved or {}).items() if x is not None}
    state.update(initial_scalars(planner, state))
    for slot, _ in _slots(_own_layout(planner, parameter)):
        if holds(state, slot.name) or not (copies_first_gradient(planner) and slot.name == "momentum_buffer"):
            apply_changes(state, _new_tensors(planner, slot, parameter, state))
    return state
