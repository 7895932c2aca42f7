"""Runs torch's optimizers, and lends its primitives. See ../recording.py."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from ..._arithmetic.optimizers.dialects import all_rules, rule_for
from ..recording import OTHER, Steps, known_name
from .arrays import FRAMEWORK
from .fresh_optimizer import fresh_copy

_RENAMED = {"alpha": "rho", "eps": "epsilon", "initial_accumulator_value": "initial_accumulator"}
# The rate is stated apart, and the others choose an implementation and not an algorithm.
_MODES = ("lr", "foreach", "fused", "capturable", "differentiable")


def sqrt(x: np.ndarray) -> np.ndarray:
    return torch.sqrt(FRAMEWORK.from_numpy(x)).numpy()


def fma(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """Fused only if torch's kernels for this CPU are."""
    return torch.addcmul(*(FRAMEWORK.from_numpy(np.asarray(x)) for x in (c, a, b))).numpy()


def power(x: float, y: float, double: bool) -> float:
    """torch leaves powers of scalars to Python."""
    return x**y


def _group(optimizer: Any, index: int | None) -> dict[str, Any]:
    groups = optimizer.param_groups
    if index is not None:
        if isinstance(index, bool) or index not in range(len(groups)):
            raise ValueError(f"group must be a whole number from 0 to {len(groups) - 1}, not {index!r:.60}")
        return groups[int(index)]
    first, *others = (_settings(optimizer, group) for group in groups)
    if any(other != first for other in others):
        raise ValueError("the optimizer's parameter groups have different settings; choose one, as with group=0")
    return groups[0]


def _settings(optimizer: Any, group: Mapping[str, Any]) -> dict[str, Any]:
    names = getattr(optimizer, "defaults", None) or group.keys() - {"params", "param_names"}
    return {key: value for key, value in group.items() if key in names}


def settings_of(optimizer: str, group: Mapping[str, Any]) -> dict[str, Any]:
    """A group's hyper-parameters in lastbit's names. Those that no other library has are stated only if in use."""
    rule = rule_for("torch", optimizer)
    found = {_RENAMED.get(key, key): x for key, x in group.items()}
    if "betas" in group:
        if len(group["betas"]) != 2:
            raise ValueError(f"betas must be two numbers, not {group['betas']!r}")
        found["beta1"], found["beta2"] = group["betas"]
    taken = rule.all_defaults
    return {name: x for name, x in found.items() if name in rule.defaults or (name in taken and x != taken[name])}


def describe(optimizer: Any, group: int | None = None) -> tuple[str, dict[str, Any]]:
    settings = _settings(optimizer, _group(optimizer, group))
    if (name := known_name(optimizer)) is None:
        return OTHER + type(optimizer).__name__, _other_settings(settings)
    found = settings_of(name, settings)
    if name in ("adam", "adamw") and found.pop("decoupled_weight_decay", False):
        name = "adamw"
    return name, found


def _other_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those that some rule has, in lastbit's names, and the rest as text."""
    owners = {name: rule for rule in all_rules() for name in rule.all_defaults}
    # Only where it is RMSprop's is `alpha` a rate of decay.
    names = _RENAMED if "eps" in settings and "betas" not in settings else {**_RENAMED, "alpha": "alpha"}
    found: dict[str, Any] = {}
    for key, value in settings.items():
        try:
            parts = zip(("beta1", "beta2"), value, strict=True) if key == "betas" else [(names.get(key, key), value)]
            found |= {name: owners[name].check_setting(name, x) for name, x in parts}
        except (KeyError, TypeError, ValueError):
            if key not in _MODES and not callable(value):
                found.setdefault("other", {})[str(key)] = repr(value)
    return found


def run(
    optimizer: Any, start: np.ndarray, gradients: Iterable[np.ndarray], compile: bool, group: int | None = None
) -> Steps:
    chosen = _group(optimizer, group)
    parameter = torch.nn.Parameter(FRAMEWORK.from_numpy(start.copy(), like=next(iter(chosen["params"]), None)))
    try:
        fresh = fresh_copy(
            optimizer, chosen, parameter, lambda trial, x: _step(trial, trial.step, x, np.ones_like(start))
        )
        step = torch.compile(fresh.step) if compile else fresh.step
        for gradient in gradients:
            rate = fresh.param_groups[0].get("lr")
            rate = None if rate is None else float(rate)
            _step(fresh, step, parameter, gradient)
            yield FRAMEWORK.to_numpy(parameter).copy(), rate
    except Exception as error:
        raise ValueError(
            f"a fresh {type(optimizer).__name__} could not run on a start of shape {start.shape} "
            f"({type(error).__name__}: {error}); if that can't be mended, run it yourself and build a Trace"
        ) from error


def _step(optimizer: Any, step: Callable[..., object], parameter: torch.nn.Parameter, gradient: np.ndarray) -> None:
    """An optimizer that needs a closure, as L-BFGS does, gets the linear loss that has this gradient."""
    dense = FRAMEWORK.from_numpy(np.array(gradient), like=parameter)

    def closure() -> torch.Tensor:
        parameter.grad = dense.to_sparse() if isinstance(optimizer, torch.optim.SparseAdam) else dense.clone()
        return (dense * parameter.detach()).sum()

    closure()
    argument = inspect.signature(optimizer.step).parameters.get("closure")
    step(*[closure] * (argument is not None and argument.default is argument.empty))


def build(name: str, learning_rate: float, **settings: Any) -> Any:
    """torch's optimizer of this name, from hyper-parameters in lastbit's names."""
    names = {ours: theirs for theirs, ours in _RENAMED.items() if name == "rmsprop" or ours != "rho"}
    kind = next(x for key, x in vars(torch.optim).items() if key.lower() == name and isinstance(x, type))
    return kind([torch.zeros(1)], learning_rate, **{names.get(key, key): value for key, value in settings.items()})
