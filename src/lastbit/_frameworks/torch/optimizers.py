"""Runs torch's optimizers, and lends its primitives. See ../recording.py."""

import copy
import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from ..._arithmetic.optimizers.dialects import rule_for
from ..recording import Steps, name_of
from .arrays import FRAMEWORK

_RENAMED = {"alpha": "rho", "eps": "epsilon", "initial_accumulator_value": "initial_accumulator"}


def sqrt(x: np.ndarray) -> np.ndarray:
    return torch.sqrt(FRAMEWORK.from_numpy(x)).numpy()


def fma(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """Fused only if torch's kernels for this CPU are."""
    return torch.addcmul(*(FRAMEWORK.from_numpy(np.asarray(x)) for x in (c, a, b))).numpy()


def power(x: float, y: float, double: bool) -> float:
    """torch leaves powers of scalars to Python."""
    return x**y


def _group(optimizer: Any) -> dict[str, Any]:
    first, *others = (
        {key: value for key, value in group.items() if key in optimizer.defaults} for group in optimizer.param_groups
    )
    if any(other != first for other in others):
        raise ValueError("the optimizer's parameter groups have different settings; record an optimizer with one group")
    return first


def settings_of(optimizer: str, group: Mapping[str, Any]) -> dict[str, Any]:
    """A group's hyper-parameters in lastbit's names. Those that no other library has are stated only if in use."""
    rule, found = rule_for("torch", optimizer), {_RENAMED.get(key, key): x for key, x in group.items()}
    if "betas" in group:
        if len(group["betas"]) != 2:
            raise ValueError(f"betas must be two numbers, not {group['betas']!r}")
        found["beta1"], found["beta2"] = group["betas"]
    taken = rule.all_defaults
    return {name: x for name, x in found.items() if name in rule.defaults or (name in taken and x != taken[name])}


def describe(optimizer: Any) -> tuple[str, dict[str, Any]]:
    name = name_of(optimizer)
    found = settings_of(name, _group(optimizer))
    if name in ("adam", "adamw") and found.pop("decoupled_weight_decay", False):
        name = "adamw"
    return name, found


def run(optimizer: Any, start: np.ndarray, gradients: Iterable[np.ndarray], compile: bool) -> Steps:
    parameter = torch.nn.Parameter(FRAMEWORK.from_numpy(start.copy(), like=optimizer.param_groups[0]["params"][0]))
    group = copy.deepcopy(_group(optimizer))
    accepted = inspect.signature(type(optimizer)).parameters
    fresh = type(optimizer)([parameter], **{key: value for key, value in group.items() if key in accepted})
    fresh.param_groups[0].update(group)
    step = torch.compile(fresh.step) if compile else fresh.step
    for gradient in gradients:
        parameter.grad = FRAMEWORK.from_numpy(gradient.copy(), like=parameter)
        step()
        yield FRAMEWORK.to_numpy(parameter).copy(), float(group["lr"])


def build(name: str, learning_rate: float, **settings: Any) -> Any:
    """torch's optimizer of this name, from hyper-parameters in lastbit's names."""
    names = {ours: theirs for theirs, ours in _RENAMED.items() if name == "rmsprop" or ours != "rho"}
    kind = next(x for key, x in vars(torch.optim).items() if key.lower() == name and isinstance(x, type))
    return kind([torch.zeros(1)], learning_rate, **{names.get(key, key): value for key, value in settings.items()})
