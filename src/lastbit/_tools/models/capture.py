"""`capture`: a model's activations, each with how far rounding moves it."""

import os
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..checkpoints.errors import brief
from ..wording import first_few
from . import constants, storage
from .calling import Caller, TapError
from .layer import Circumstances, Layer, is_16_bit
from .noise import amplitude, noise_of
from .precision import read_precision
from .quantising import Simulation
from .recording import Mover, Recorder
from .standins import StandIns
from .sums import Sums, sums

_DRIFT = 1000  # roundings, by which a model that sums in no fixed order may differ from itself
_REORDERED = 10  # roundings, by which fused code seldom changes the outputs
_SMALL = 32  # elements, below which one run says too little of a layer's noise
_RUNS_IF_SMALL = 3
_MOST_DRIFT = 0.05  # of the outputs' size, however many roundings that is
_SAMPLE = 2**17  # larger outputs are sampled, at an odd step
COMPILED = "the layers come from a run without compiled or fused code, and the outputs from an ordinary one"


@dataclass(frozen=True, repr=False, eq=False)
class Capture:
    """The activations of one model on one input. `compare_models` takes it, or its file, in place of the model."""

    _layers: list[Layer]
    _run: Circumstances
    _unoptimised: list[Layer] | None = None  # the outputs of the run that gave the layers, if they are others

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

    The model runs three to six times. It is left as it was, and so are its inputs, gradients and the random generators.

    Args:
        model: A torch module, a Keras model, a Flax module, or a function that calls them or `tap`.
        inputs: A tuple of its arguments, or a dict of its keyword arguments.
        precision: As for `compare_models`. Give a quantised format to the capture of the float original.

    >>> import lastbit as lb
    >>> taken = capture(lambda x: lb.tap("twice", 2 * x) + 1, (np.arange(3.0),))
    >>> taken.activations
    {'twice': array([0., 2., 4.]), 'output': array([1., 3., 5.])}
    >>> taken.save("run.safetensors")
    """
    floats, format = read_precision(precision)
    taken, measure_noise = take(model, inputs, floats, "the model", 3, for_16_bits=True)
    measure_noise()
    if format is None:
        return taken
    simulation = Simulation(Caller(model, inputs), taken._layers, format, taken._run.scales)
    return replace(taken, _layers=simulation.layers())


def load(path: Path) -> Capture:
    return Capture(*storage.load(path))


class Taken(NamedTuple):
    """The layers have no noise until `measure_noise` is called. That runs the model again, the first time only."""

    capture: Capture
    measure_noise: Callable[[], None] = lambda: None

    @property
    def in_16_bits(self) -> bool:
        return any(is_16_bit(layer.precision) for layer in self.capture._layers)


def take(model: Any, inputs: Any, precision: str, who: str, stacklevel: int, *, for_16_bits: bool) -> Taken:
    """`capture`. `who` names the model in errors and warnings, and `for_16_bits` says the other may be in those."""
    call, notes = Caller(model, inputs), []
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
    repeatable, unoptimised = True, None
    twins = _twins(outputs, watched or [])
    for output, twin in twins.items():
        output.ancestors = twin.ancestors
    if watched is not None:
        if not _alike(watched, outputs, 0):
            repeatable = _alike(watched, outputs, _DRIFT) or _alike(outputs, call(None, recorder.outputs), _DRIFT)
            notes.append(COMPILED if repeatable else "two runs on the same input gave different outputs")
            unoptimised = watched if repeatable else None
        if repeatable and not _alike(watched, outputs, _REORDERED):
            for watcher in call.watchers:
                watcher.confirm()
    if recorder.training:
        where = first_few(dict.fromkeys(filter(None, recorder.training))) if all(recorder.training) else ""
        notes.append("it ran in training mode" + (f" ({where})" if where else ""))
        warnings.warn(
            f"{who} is in training mode{f' ({where})' if where else ''}, where dropout and batch norm behave "
            "differently; call .eval(), or pass training=False, unless that is what you mean to compare",
            RuntimeWarning,
            stacklevel=stacklevel,
        )
    notes += _unread(recorder)

    @cache
    def measure_noise() -> None:
        if watched is not None:
            in_16_bits = for_16_bits or is_16_bit(recorder.precision)
            notes.extend(_measure_noise(call, precision, None, recorder.layers + watched, in_16_bits))
        for output, twin in twins.items():
            output.noise = twin.noise

    run = Circumstances(notes, repeatable, call.summary(), call.padded(), call.scales())
    return Taken(Capture(recorder.layers + outputs, run, unoptimised), measure_noise)


def _twins(outputs: list[Layer], watched: list[Layer]) -> dict[Layer, Layer]:
    """Each output of the ordinary run, with the same one of the run that gave the layers."""
    by_name = {layer.name: layer for layer in watched}
    return {x: twin for x in outputs if (twin := by_name.get(x.name)) and twin.values.shape == x.values.shape}


def _unread(recorder: Recorder) -> Iterator[str]:
    compiled_away = {"".join(key): "it stayed compiled" for key in recorder.deferred if key not in recorder.calls}
    unread = recorder.unread | compiled_away
    for reason in dict.fromkeys(unread.values()):
        yield f"could not read {first_few(name for name in unread if unread[name] == reason)} ({reason})"


def as_written(taken: Capture) -> Capture:
    """With the outputs that the model gives without its compiled or fused code."""
    if taken._unoptimised is None:
        return taken
    return Capture([*(layer for layer in taken._layers if not layer.is_output), *taken._unoptimised], taken._run)


class RerunError(Exception):
    """A model failed on values that it did not compute."""


def retake(call: Caller, precision: str, run: Circumstances, stand_ins: StandIns) -> Taken:
    """The model again, going on with `stand_ins`."""
    recorder = Recorder(call.watchers, precision, stand_ins)
    try:
        outputs = call(recorder, recorder.outputs)
    except MemoryError:
        raise
    except Exception as error:
        raise RerunError(brief(error)) from error
    layers, notes = recorder.layers + outputs, list(run.notes)

    @cache
    def measure_noise() -> None:
        troubles = _measure_noise(call, precision, stand_ins, layers, is_16_bit(recorder.precision))
        notes.extend(note for note in troubles if note not in run.notes)

    return Taken(Capture(layers, replace(run, notes=notes)), measure_noise)


def _alike(first: list[Layer], second: list[Layer], roundings: float) -> bool:
    """Whether two runs' outputs are within this many roundings of each other."""
    if [layer.values.shape for layer in first] != [layer.values.shape for layer in second]:
        return False
    for one, other in zip(first, second, strict=True):
        if one.values is not other.values:
            step = 1 + one.values.size // _SAMPLE * 2
            found = sums(one.values.reshape(-1)[::step], other.values.reshape(-1)[::step])
            if (
                found.unmatched
                or found.whole[0] > found.whole[2] * min(_MOST_DRIFT, roundings * amplitude(one.precision)) ** 2
            ):
                return False
    return True


def _measure_noise(
    call: Caller, precision: str, stand_ins: StandIns | None, layers: list[Layer], for_16_bits: bool
) -> Iterator[str]:
    """Gives each layer its noise, and yields a note on any trouble."""
    owners = {id(layer.values): layer for layer in reversed(layers)}
    distinct = [layer for layer in layers if owners[id(layer.values)] is layer]
    count = _RUNS_IF_SMALL if any(layer.values.size < _SMALL and layer.is_float for layer in layers) else 1
    movers = [Mover(call.watchers, precision, stand_ins, distinct, seed, constants=True) for seed in range(count)]
    try:
        for mover in movers:
            call(mover, mover.outputs)
    except Exception as error:
        yield f"it failed when its values were moved by a rounding ({brief(error)})"
        for_16_bits = False
    for layer in distinct:
        layer.noise = noise_of([mover.changes[layer.index] for mover in movers if layer.index in mover.changes])
    if for_16_bits and movers[0].moved_constants:
        without = Mover(call.watchers, precision, stand_ins, distinct, 0, constants=False)
        _bound_constants(call, distinct, movers[0].changes, without)
    for layer in layers:
        layer.noise = owners[id(layer.values)].noise


def _bound_constants(call: Caller, layers: list[Layer], changes: dict[int, Sums], without: Mover) -> None:
    """Where a layer's noise is beyond the bound, one more run shows how much of it the constants caused."""
    bounds = {
        layer: constants.bound(layer, changes[layer.index].whole[2]) for layer in layers if layer.index in changes
    }
    noisy = {layer: layer.noise for layer in bounds if layer.noise and layer.noise.square > bounds[layer]}
    if noisy:
        call(without, without.outputs)
    for layer, noise in noisy.items():
        if layer.index in without.changes:
            counted = (bounds[layer] + without.changes[layer.index].whole[0]) / noise.square
            layer.noise = replace(noise, counted=min(1.0, float(counted)))
