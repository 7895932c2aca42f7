"""Runs optax's optimizers, and lends XLA's primitives. See ../recording.py."""

import inspect
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from ..recording import Step, Steps, as_typed

_OPTIMIZERS = {
    "scale_by_rss": ("adagrad", {}),
    "scale_by_rms": ("rmsprop", {"centered": False}),
    "scale_by_stddev": ("rmsprop", {"centered": True}),
    "scale_by_adadelta": ("adadelta", {}),
    "scale_by_adam": ("adam", {}),
    "scale_by_amsgrad": ("adam", {"amsgrad": True}),
    "scale_by_adamax": ("adamax", {}),
}
_RENAMED = {
    "b1": "beta1",
    "b2": "beta2",
    "eps": "epsilon",
    "rho": "rho",
    "decay": "rho",
    "initial_scale": "initial_accumulator",
    "initial_accumulator_value": "initial_accumulator",
}


def rsqrt(x: np.ndarray) -> np.ndarray:
    with jax.enable_x64(x.dtype == np.float64), jax.default_device("cpu"):
        return np.asarray(jax.lax.rsqrt(x))


def power(x: float, y: float, double: bool) -> float:
    kind = np.float64 if double else np.float32
    with jax.enable_x64(double), jax.default_device("cpu"):
        return float(jax.lax.pow(kind(x), kind(y)))


def _parts(function: Any, seen: set[int]) -> Iterator[tuple[str, dict[str, Any]]]:
    """The name and settings of each transformation in a chain. optax keeps them nowhere but in closures."""
    function = inspect.unwrap(function) if callable(function) else function
    if id(function) in seen:
        return
    seen.add(id(function))
    if isinstance(function, tuple):
        for item in function:
            yield from _parts(item, seen)
    elif inspect.isfunction(function):
        settings = dict(inspect.getclosurevars(function).nonlocals)
        if "numeric_hps" in settings:  # inject_hyperparams builds the chain anew at each step
            injected = {**settings["other_hps"], **settings["numeric_hps"], **settings["sched_hps"]}
            settings = {"chain": settings["inner_factory"](**injected).update}
        yield function.__qualname__.partition(".")[0], settings
        for key, value in settings.items():
            if key != "step_size_fn":
                yield from _parts(value, seen)


def describe(optimizer: Any) -> tuple[str, dict[str, Any]]:
    name, found = "sgd", dict[str, Any]()
    for part, settings in _parts(optimizer, set()):
        if part in _OPTIMIZERS:
            kind, implied = _OPTIMIZERS[part]
            name = "nadam" if settings.get("nesterov") or name == "nadam" else kind
            found.update(implied, **{_RENAMED[key]: value for key, value in settings.items() if key in _RENAMED})
            if settings.get("eps_root") and not settings["eps"]:
                found["epsilon"] = settings["eps_root"]
        elif part == "trace" and "decay" in settings:
            found.update(momentum=settings["decay"], nesterov=settings["nesterov"])
        elif part == "add_decayed_weights" and not callable(settings["weight_decay"]):
            found["weight_decay"] = settings["weight_decay"]
        elif part.startswith("scale_by_") and part not in ("scale_by_schedule", "scale_by_learning_rate"):
            raise ValueError(f"lastbit has no rules for optax's {part}; see lastbit.optim for the optimizers it knows")
    return "adamw" if name == "adam" and "weight_decay" in found and _decays_last(optimizer) else name, found


def _decays_last(optimizer: Any) -> bool:
    """Decay that is chained before the moments joins the gradient, as in torch's Adam."""
    parts = _parts((optimizer.update, optimizer.init), set())
    names = [name for name, _ in parts if name in (*_OPTIMIZERS, "add_decayed_weights")]
    return names[0] in _OPTIMIZERS


def run(optimizer: Any, start: np.ndarray, gradients: Iterable[np.ndarray], compile: bool) -> Steps:
    import optax

    if jax.dtypes.canonicalize_dtype(start.dtype) != start.dtype:
        raise ValueError("JAX would take float64 down to float32; pass float32, or switch on jax_enable_x64")
    parts = [settings for name, settings in _parts(optimizer, set()) if name in ("scale", "scale_by_schedule")]

    def apply(values: Any, state: Any, gradient: Any) -> tuple[Any, Any]:
        updates, state = optimizer.update(gradient, state, values)
        return optax.apply_updates(values, updates), state

    step = jax.jit(apply) if compile else apply
    values = jax.numpy.array(start)
    state = optimizer.init(values)
    for count, gradient in enumerate(gradients):
        rate = -1.0
        for settings in parts:
            factor = settings["step_size_fn"](jax.numpy.int32(count)) if "step_size_fn" in settings else None
            rate *= float(settings.get("step_size", 1)) if factor is None else as_typed(factor)
        values, state = step(values, state, jax.numpy.array(gradient))
        yield Step(np.array(values), rate, [np.array(x) for x in jax.tree.leaves(state)])


def build(name: str, **settings: Any) -> Any:
    """optax's optimizer of this name, from hyper-parameters in lastbit's names."""
    import optax

    factory = getattr(optax, name)
    names = {ours: theirs for theirs, ours in _RENAMED.items() if theirs in inspect.signature(factory).parameters}
    return factory(**{names.get(key, key): value for key, value in settings.items()})
