"""`compare_models`."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..checkpoints.errors import UserError
from .capture import Capture, check_precision, load, take, take_holding
from .judge import judge
from .layer import is_16_bit
from .pairing import pair_layers
from .recording import Held
from .report import ModelReport
from .ties import choices_to_hold


def compare_models(
    actual: Any,
    expected: Any,
    inputs: Any = None,
    *,
    pairs: Mapping[str, str] | None = None,
    precision: str | None = None,
) -> ModelReport:
    """Run two models on the same inputs, and name the first layer at which they differ by more than rounding.

    It needs no tolerance and no map: it measures how far rounding moves each layer, and pairs layers by their values
    and order. The models, their inputs and gradients, and the random generators are left as they were. A model in
    training mode gives a RuntimeWarning.

    Args:
        actual: The port. A torch module, a Keras model, a Flax NNX module or a bound linen one, or a function that
            calls such modules or `tap`. It may also be a result of `capture`, or the path of a saved one.
        expected: The original, in any of those forms.
        inputs: A tuple of arguments, or a dict of keyword arguments. A module gets each array in its own framework;
            a function gets them as they are.
        pairs: Names of `expected`'s layers, each with the name of the layer in `actual` that must agree with it.
        precision: The coarsest format that the models use inside, if their layers' results don't show it:
            "tf32", "bfloat16", "float16" or "float32".

    >>> import lastbit as lb
    >>> def model(x, scale=1.0):
    ...     return lb.tap("scaled", scale * lb.tap("sine", np.sin(x))).sum(-1)
    >>> x = np.linspace(0, 3, 60).reshape(6, 10)
    >>> report = compare_models(lambda x: model(x, 1.001), model, (x,))
    >>> report.verdict, report.first, report.pattern
    ('fail', 'scaled', 'factor')
    """
    return run(actual, expected, inputs, pairs, precision)


def run(actual: Any, expected: Any, inputs: Any, pairs: Mapping[str, str] | None, precision: Any) -> ModelReport:
    """`compare_models`, for a caller that the user called."""
    check_precision(precision)
    if pairs is not None and not isinstance(pairs, Mapping):
        raise TypeError(f"pairs must be a dict from expected's names to actual's, not a {type(pairs).__name__}")
    if precision is not None and all(isinstance(x, Capture | str | os.PathLike) for x in (actual, expected)):
        raise ValueError("precision= acts while a model runs; pass it to capture instead")
    of_actual = _stored(actual) or take(actual, inputs, precision, "actual", 4, for_16_bits=False)
    in_16_bits = any(is_16_bit(layer.precision) for layer in of_actual._layers)
    of_expected = _stored(expected) or take(expected, inputs, precision, "expected", 4, for_16_bits=in_16_bits)
    report = judge(of_actual, of_expected, pairs or {})
    if report or not callable(actual):
        return report
    rerun = partial(take_holding, actual, inputs, precision, of_actual)
    later = _past_ties(of_actual, of_expected, pairs or {}, rerun)
    return report if later is None else later


def _past_ties(
    actual: Capture, expected: Capture, given: Mapping[str, str], rerun: Callable[[Held], Capture | None]
) -> ModelReport | None:
    """A near tie changes all that follows it. So the port runs again on the original's choices, to be judged there."""
    report = None
    held: dict[str, np.ndarray] = {}
    while not report and (more := _choices(actual, expected, given, held)):
        held |= more
        again = rerun(held)
        actual = again or actual
        latest = judge(actual, expected, given, held=held.keys())
        if again is None and not latest:  # the model does not go on with the choices that it shows
            break
        report = latest
    return report


def _stored(model: Any) -> Capture | None:
    """The capture that stands for a model, if one does."""
    if not isinstance(model, str | os.PathLike):
        return model if isinstance(model, Capture) else None
    try:
        return load(Path(model))
    except UserError as error:
        raise ValueError(str(error)) from None


def _choices(actual: Capture, expected: Capture, given: Mapping[str, str], held: Held) -> dict[str, np.ndarray]:
    if all(layer.is_float or layer.is_output for layer in actual._layers):
        return {}
    return choices_to_hold(pair_layers(actual._layers, expected._layers, given).pairs, held)
