"""Reads an optax chain's stages and settings, which optax keeps nowhere but in its closures."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from ..recording import shortest_decimal

_OPTIMIZERS = {
    "scale_by_rss": ("adagrad", {}),
    "scale_by_rms": ("rmsprop", {"centered": False}),
    "scale_by_stddev": ("rmsprop", {"centered": True}),
    "scale_by_adadelta": ("adadelta", {}),
    "scale_by_adam": ("adam", {}),
    "scale_by_amsgrad": ("adam", {"amsgrad": True}),
    "scale_by_adamax": ("adamax", {}),
}
RENAMED = {
    "b1": "beta1",
    "b2": "beta2",
    "eps": "epsilon",
    "rho": "rho",
    "decay": "rho",
    "initial_scale": "initial_accumulator",
    "initial_accumulator_value": "initial_accumulator",
}
_RATES = ("scale", "scale_by_schedule")
# Besides its rate, gradient descent may hold only what these modules define: momentum, decay, clipping and wrappers.
_MODIFIERS = ("optax.transforms.", "optax.schedules.", "optax._src.base")
_HIDE_THEIR_STAGES = ("partition", "MultiSteps")


class _Closure(NamedTuple):
    factory: str  # the function that made it
    function: Any
    variables: dict[str, Any]

    @property
    def updates(self) -> bool:
        """Whether it is a stage's `update`. An `init`, a mask and a schedule each take one argument."""
        return len(inspect.signature(self.function).parameters) > 1


def _closures(function: Any, seen: set[int]) -> Iterator[_Closure]:
    function = inspect.unwrap(function) if callable(function) else function
    if id(function) in seen:
        return
    seen.add(id(function))
    if isinstance(function, tuple):
        for item in function:
            yield from _closures(item, seen)
    elif inspect.isfunction(function) or inspect.ismethod(function):
        variables = dict(inspect.getclosurevars(function).nonlocals)
        if "numeric_hps" in variables:  # inject_hyperparams builds the chain anew at each step
            injected = {**variables["other_hps"], **variables["numeric_hps"], **variables["sched_hps"]}
            variables = {"chain": variables["inner_factory"](**injected)}
        yield _Closure(function.__qualname__.partition(".")[0], function, variables)
        for key, value in variables.items():
            if key not in ("step_size_fn", "inner_factory"):
                yield from _closures(value, seen)


def is_optaxs(definition: object) -> bool:
    """Whether optax defines this function or class."""
    return str(getattr(definition, "__module__", "")).partition(".")[0] == "optax"


def own_stages(transformation: Any) -> set[str]:
    """The names of optax's functions that made its stages. Other code may use any state, so is not entered."""
    found: set[str] = set()
    seen: dict[int, object] = {}
    waiting = [transformation]
    while waiting:
        x = waiting.pop()
        if id(x) in seen:
            continue
        seen[id(x)] = x  # so that the id stays its own
        if isinstance(x, tuple | list | dict):
            waiting += x.values() if isinstance(x, dict) else x
        elif inspect.ismethod(x) and is_optaxs(type(x.__self__)):  # as of MultiSteps
            waiting += vars(x.__self__).values()
        elif inspect.isfunction(x) and is_optaxs(x):
            variables = inspect.getclosurevars(x).nonlocals
            closure = _Closure(x.__qualname__.partition(".")[0], x, dict(variables))
            found |= {closure.factory} if closure.updates else set()
            waiting += [_injected(variables)] if "numeric_hps" in variables else variables.values()
    return found


def _injected(variables: Mapping[str, Any]) -> Any:
    """The chain that `inject_hyperparams` builds for the first step."""
    scheduled = {name: schedule(schedule.init()) for name, schedule in variables["sched_hps"].items()}
    return variables["inner_factory"](**variables["other_hps"], **variables["numeric_hps"], **scheduled)


def describe(optimizer: Any) -> tuple[str, dict[str, Any]]:
    name, found = "sgd", dict[str, Any]()
    closures = list(_closures(optimizer, set()))
    for factory, _, variables in closures:
        if factory in _OPTIMIZERS:
            kind, implied = _OPTIMIZERS[factory]
            name = "nadam" if variables.get("nesterov") or name == "nadam" else kind
            found.update(implied, **{RENAMED[key]: value for key, value in variables.items() if key in RENAMED})
            if variables.get("eps_root") and not variables["eps"]:
                found["epsilon"] = variables["eps_root"]
    stages = [closure for closure in closures if closure.updates or closure.factory in _HIDE_THEIR_STAGES]
    for factory, function, variables in stages:
        plain = function.__module__.startswith(_MODIFIERS) and factory not in _HIDE_THEIR_STAGES
        if factory == "trace":
            found.update(momentum=variables["decay"], nesterov=variables["nesterov"])
        elif factory == "add_decayed_weights" and not callable(variables["weight_decay"]):
            found["weight_decay"] = variables["weight_decay"]
        elif factory in _OPTIMIZERS:
            arguments = inspect.signature(function.__globals__[factory]).parameters
            if lost := [key for key in arguments if key in RENAMED and RENAMED[key] not in found]:
                raise RuntimeError(f"lastbit cannot find where this optax keeps {', '.join(lost)}; upgrade lastbit")
        elif factory not in _RATES and (factory.startswith("scale_by_") or (name == "sgd" and not plain)):
            raise ValueError(f"lastbit has no rules for optax's {factory}; see lastbit.optim for those that it knows")
    if not any(stage.factory in _RATES for stage in stages):
        raise ValueError("lastbit finds no learning rate in this optax chain; run it yourself and build a Trace")
    # Decay that is chained before the moments joins the gradient, as in torch's Adam.
    order = [stage.factory for stage in stages if stage.factory in (*_OPTIMIZERS, "add_decayed_weights")]
    return "adamw" if name == "adam" and "weight_decay" in found and order[0] in _OPTIMIZERS else name, found


def rate_schedule(optimizer: Any) -> Callable[[Any], float]:
    """The learning rate, as a function of the number of steps taken."""
    stages = [x for x in _closures(optimizer, set()) if x.factory in _RATES and x.updates]
    return lambda count: (
        -math.prod(
            float(x["step_size"]) if factory == "scale" else shortest_decimal(x["step_size_fn"](count))
            for factory, _, x in stages
        )
    )
