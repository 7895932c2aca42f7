"""Makes a copy of any torch optimizer, with its settings but none of its history, for one new parameter."""

import copy
import inspect
from collections.abc import Callable, Mapping
from enum import Enum
from numbers import Number
from typing import Any

import torch
from torch.optim import Optimizer

from ..._tree import leaves

_PARAMETERS = ("params", "param_names")
_BOOKKEEPING = ("defaults", "param_groups", "state", "step")  # A scheduler sets `step` on the instance.
Step = Callable[[Optimizer, torch.nn.Parameter], object]


def fresh_copy(optimizer: Optimizer, group: Mapping[str, Any], parameter: torch.nn.Parameter, step: Step) -> Optimizer:
    """An optimizer of the same class for `parameter`, with the settings of `group`. `step` steps such a copy.

    A class may keep a setting anywhere in its group or attributes, beside running values such as a count of steps.
    Where the constructor does not restore them all, a trial step on another copy shows which are the running ones.
    """
    fresh, constructed = _construct(optimizer, group, parameter, step)
    wanted = _plain_values(optimizer, group)
    found = _plain_values(fresh, fresh.param_groups[0])
    missing = {place: value for place, value in wanted.items() if not _same(found.get(place, ...), value)}

    def running(assigned: Mapping[tuple[str, str], Any]) -> set[tuple[str, str]]:
        scratch = torch.nn.Parameter(parameter.detach().clone())
        trial, _ = _construct(optimizer, group, scratch, step)
        _assign(trial, assigned)
        step(trial, scratch)
        before = {**found, **assigned}
        after = _plain_values(trial, trial.param_groups[0])
        return {place for place in missing if not _same(after.get(place, ...), before.get(place, ...))}

    if missing and constructed:
        changed = running({})
        missing = {place: value for place, value in missing.items() if place not in changed}
    elif missing and optimizer.state and (changed := running(missing)):
        raise ValueError(f"its {min(changed)[1]!r} has changed with each step; pass one that has taken no step")
    _assign(fresh, missing)
    return fresh


def _construct(
    optimizer: Optimizer, group: Mapping[str, Any], parameter: torch.nn.Parameter, step: Step
) -> tuple[Optimizer, bool]:
    """A new instance, and whether its own constructor made it."""
    kind = type(optimizer)
    inner = {name: x for name, x in vars(optimizer).items() if isinstance(x, Optimizer)}
    try:
        first, *others = inspect.signature(kind).parameters.values()
        subject: Any = [parameter]
        if len(inner) == 1 and not first.name.startswith("param"):  # It wraps another optimizer.
            (wrapped,) = inner.values()
            index = [id(other) for other in optimizer.param_groups].index(id(group))
            subject = fresh_copy(wrapped, wrapped.param_groups[index], parameter, step)
        return kind(subject, **_arguments(optimizer, group, others, inner)), True
    except (TypeError, AttributeError, KeyError):
        # Its arguments go by other names than its settings. It can do without them if it holds nothing else.
        held = [name for name, x in vars(optimizer).items() if _holds_tensors(x) and name not in _BOOKKEEPING]
        tied = [x for name, x in vars(optimizer).items() if inspect.isfunction(x) and name not in _BOOKKEEPING]
        if held or inner or not all(map(_is_function, tied)):
            raise
    fresh = object.__new__(kind)
    Optimizer.__init__(fresh, [parameter], copy.deepcopy(optimizer.defaults))
    for name, value in vars(optimizer).items():
        if name not in vars(fresh) and name not in _BOOKKEEPING and not _is_plain(value):
            setattr(fresh, name, copy.deepcopy(value, {id(optimizer): fresh}))
    return fresh, False


def _arguments(
    optimizer: Optimizer, group: Mapping[str, Any], parameters: list[inspect.Parameter], inner: Mapping[str, Any]
) -> dict[str, Any]:
    """The constructor's arguments, as far as the group or the attributes have them by name."""
    known = {name.lstrip("_"): x for name, x in vars(optimizer).items() if _is_plain(x) or _is_function(x)}
    known |= {key: value for key, value in group.items() if key not in _PARAMETERS}
    found = {p.name: copy.deepcopy(known[p.name]) for p in parameters if p.name in known}
    found |= {p.name: type(inner[p.name]) for p in parameters if p.name in inner}  # It builds the inner one itself.
    if "lr" in group and any(p.kind is p.VAR_KEYWORD for p in parameters) and not found.keys() & {"learning_rate"}:
        found.setdefault("lr", copy.deepcopy(group["lr"]))
    return found


def _plain_values(optimizer: Optimizer, group: Mapping[str, Any]) -> dict[tuple[str, str], Any]:
    """Whatever could be a setting, by where it is kept."""
    attributes = {name: x for name, x in vars(optimizer).items() if name not in _BOOKKEEPING}
    return {
        **{("attribute", name): x for name, x in attributes.items() if _is_plain(x) or _is_function(x)},
        **{("group", key): x for key, x in group.items() if key not in _PARAMETERS and not _holds_tensors(x)},
    }


def _assign(optimizer: Optimizer, values: Mapping[tuple[str, str], Any]) -> None:
    for (where, name), value in values.items():
        (optimizer.param_groups[0] if where == "group" else vars(optimizer))[name] = copy.deepcopy(value)


def _is_plain(tree: object) -> bool:
    return all(x is None or isinstance(x, Number | str | Enum | torch.dtype) for _, x in leaves(tree))


def _is_function(x: Any) -> bool:
    """One that is tied to an optimizer or to tensors is no setting, and a copy must not call it."""
    if not (inspect.isfunction(x) or inspect.isbuiltin(x)):
        return False
    tied = [getattr(x, "__self__", None), *(cell.cell_contents for cell in getattr(x, "__closure__", None) or ())]
    return not (_holds_tensors(tied) or any(isinstance(item, Optimizer) for item in tied))


def _holds_tensors(tree: object) -> bool:
    """A tensor of no dimensions, as a learning rate may be, does not count."""
    return any(
        isinstance(x, torch.nn.Module | torch.nn.Parameter) or (isinstance(x, torch.Tensor) and x.ndim > 0)
        for _, x in leaves(tree)
    )


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and bool(a == b))
