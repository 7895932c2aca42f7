"""`capture`: a model's activations, each with how far rounding moves it."""

import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..checkpoints.errors import brief
from ..wording import first_few
from . import storage
from .calling import Caller, TapError
from .layer import Circumstances, Layer
from .noise import amplitude, noise_of
from .recording import Mover, Recorder
from .sums import sums

_PRECISIONS = ("float64", "float32", "tf32", "float16", "bfloat16")
_DRIFT = 1000  # roundings, by which a model that sums in no fixed order may differ from itself
_SMALL = 32  # elements, below which one run says too little of a layer's noise


@dataclass(frozen=True, repr=False, eq=False)
class Capture:
    """The activations of one model on one input. `compare_models` takes it, or its file, in place of the model."""

    _layers: list[Layer]
    _run: Circumstances

    @property
    def activations(self) -> dict[str, np.ndarray]:
        """Each layer's result by name, in the order of the calls, and then the outputs, as read-only NumPy arrays."""
        found = {label: layer.values.view() for layer in self._layers for label in (layer.label, *layer.aliases)}
        for values in found.values():
            values.flags.writeable = False
        return found

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file, for `lastbit diff` or `compare_models`. It appears whole or not at all."""
        storage.save(Path(path), self._layers, self._run)

    def __repr__(self) -> str:
        outputs = sum(layer.is_output for layer in self._layers)
        size = sum({id(layer.values): layer.values.nbytes for layer in self._layers}.values())
        return f"<Capture: {len(self._layers) - outputs:,} layers, {outputs:,} outputs, {size / 1e6:,.1f} MB>"


Capture.__module__ = "lastbit"


def capture(model: Any, inputs: Any, *, precision: str | None = None) -> Capture:
    """Record a model's activations, to compare them with another's later, or on another machine.

    The model runs three times, or five if a layer has fewer than 32 elements. It is left as it was, and so are its
    inputs, gradients and the random generators.

    Args:
        model: A torch module, a Keras model, a Flax module, or a function that calls them or `tap`.
        inputs: A tuple of its arguments, or a dict of its keyword arguments.
        precision: As for `compare_models`.

    >>> import lastbit as lb
    >>> taken = capture(lambda x: lb.tap("twice", 2 * x) + 1, (np.arange(3.0),))
    >>> taken.activations
    {'twice': array([0., 2., 4.]), 'output': array([1., 3., 5.])}
    >>> taken.save("run.safetensors")
    """
    return take(model, inputs, precision, "the model", 3)


def load(path: Path) -> Capture:
    return Capture(*storage.load(path))


def check_precision(precision: Any) -> str:
    name = "float64" if precision is None else getattr(precision, "__name__", str(precision)).removeprefix("torch.")
    if name not in _PRECISIONS:
        raise ValueError(f"precision must be one of {', '.join(_PRECISIONS)}, not {precision!r}")
    return name


def take(model: Any, inputs: Any, precision: Any, who: str, stacklevel: int) -> Capture:
    """`capture`. `who` names the model in errors and warnings."""
    precision, call, notes = check_precision(precision), Caller(model, inputs), []
    recorder, watched = Recorder(call.watchers, precision), None
    try:
        watched = call(recorder, recorder.outputs)
    except (TapError, MemoryError):
        raise
    except Exception as error:  # if the model fails by itself, the next call says so
        notes.append(f"no layers were seen, since it failed when run with hooks and uncompiled ({brief(error)})")
        recorder = Recorder(call.watchers, recorder.precision)
    # Hooks switch off compilers and fused paths, so the outputs come from a run without them.
    outputs = call(None, recorder.outputs)
    if not outputs:
        reasons = "".join(f" ({reason})" for reason in list(recorder.unread.values())[-1:])
        raise ValueError(f"{who} returned no array to compare{reasons}; make it return its result")
    repeatable = True
    if watched is not None:
        _measure_noise(call, precision, recorder.layers + watched, notes)
        if not _alike(watched, outputs, 0):
            repeatable = _alike(watched, outputs, _DRIFT) or _alike(outputs, call(None, recorder.outputs), _DRIFT)
            compiled = "the layers come from a run without compiled or fused code, and the outputs from an ordinary one"
            notes.append(compiled if repeatable else "two runs on the same input gave different outputs")
        by_name = {layer.name: layer for layer in watched}
        for layer in outputs:
            if (twin := by_name.get(layer.name)) and twin.values.shape == layer.values.shape:
                layer.noise, layer.ancestors = twin.noise, twin.ancestors
    if recorder.training:
        where = first_few(dict.fromkeys(filter(None, recorder.training))) if all(recorder.training) else ""
        notes.append("it ran in training mode" + (f" ({where})" if where else ""))
        warnings.warn(
            f"{who} is in training mode{f' ({where})' if where else ''}, where dropout and batch norm behave "
            "differently; call .eval(), or pass training=False, unless that is what you mean to compare",
            RuntimeWarning,
            stacklevel=stacklevel,
        )
    compiled_away = {"".join(key): "it stayed compiled" for key in recorder.deferred if key not in recorder.calls}
    unread = recorder.unread | compiled_away
    for reason in dict.fromkeys(unread.values()):
        notes.append(f"could not read {first_few(name for name in unread if unread[name] == reason)} ({reason})")
    return Capture(recorder.layers + outputs, Circumstances(notes, repeatable, call.summary(), call.padded()))


def _alike(first: list[Layer], second: list[Layer], roundings: float) -> bool:
    """Whether two runs' outputs are within this many roundings, or 5%, of each other."""
    if [layer.values.shape for layer in first] != [layer.values.shape for layer in second]:
        return False
    for one, other in zip(first, second, strict=True):
        if one.values is not other.values:
            step = 1 + one.values.size // 2**17 * 2
            found = sums(one.values.reshape(-1)[::step], other.values.reshape(-1)[::step])
            if (
                found.unmatched
                or found.whole[0] > found.whole[2] * min(0.05, roundings * amplitude(one.precision)) ** 2
            ):
                return False
    return True


def _measure_noise(call: Caller, precision: str, layers: list[Layer], notes: list[str]) -> None:
    runs, owners = [], {id(layer.values): layer for layer in reversed(layers)}
    distinct = [layer for layer in layers if owners[id(layer.values)] is layer]
    for seed in range(3 if any(layer.values.size < _SMALL and layer.is_float for layer in layers) else 1):
        mover = Mover(call.watchers, precision, distinct, seed)
        runs.append(mover.changes)
        try:
            call(mover, mover.outputs)
        except Exception as error:
            notes.append(f"it failed when its values were moved by a rounding ({brief(error)})")
            break
    for layer in layers:
        index = owners[id(layer.values)].index
        layer.noise = noise_of([run[index] for run in runs if index in run])
