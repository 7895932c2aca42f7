"""`compare_models`."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..._frameworks.opening import opened
from ..checkpoints.errors import UserError
from .calling import Caller
from .capture import Capture, Taken, as_written, load, take
from .isolation import Isolation
from .judge import judge
from .judged import Judged, with_noise
from .pairing import pair_layers
from .precision import read_precision
from .quantising import Simulation
from .report import ModelReport


def compare_models(
    actual: Any,
    expected: Any,
    inputs: Any = None,
    *,
    pairs: Mapping[str, str] | None = None,
    precision: str | None = None,
    isolate: bool | None = None,
) -> ModelReport:
    """Run two models on the same inputs, and name the first layer at which they differ by more than rounding.

    It needs no tolerance and no map: it measures how far rounding moves each layer, and pairs layers by their values
    and order. The models, their inputs and gradients, and the random generators are left as they were. A model in
    training mode gives a RuntimeWarning.

    Args:
        actual: The port. A torch module, a Keras model, a Flax NNX module or a bound linen one, or a function that
            calls such modules or `tap`. An ONNX model: its path, a ModelProto or an ONNX Runtime session. A
            program of `torch.export`, or its .pt2 file. Or a result of `capture`, or the path of a saved one.
        expected: The original, in any of those forms.
        inputs: A tuple of arguments, or a dict of keyword arguments. A module gets each array in its own framework;
            a function gets them as they are.
        pairs: Names of `expected`'s layers, each with the name of the layer in `actual` that must agree with it.
        precision: The coarsest format that the models use inside, if their layers' results don't show it:
            "tf32", "bfloat16", "float16" or "float32". Or the format that `actual` is quantised to: "int8", "int4", a
            float8 dtype, or a block format of `quantize`, such as "mxfp4" or "nvfp4".
        isolate: With True, `actual` runs again and goes on with `expected`'s values after each paired layer. One
            difference then neither hides nor causes the next, and `.differing` lists each layer that is itself wrong.
            By default that is done in 16 bits or fewer, and wherever the verdict would else be "inconclusive".

    >>> import lastbit as lb
    >>> def model(x, scale=1.0):
    ...     return lb.tap("scaled", scale * lb.tap("sine", np.sin(x))).sum(-1)
    >>> x = np.linspace(0, 3, 60).reshape(6, 10)
    >>> report = compare_models(lambda x: model(x, 1.001), model, (x,))
    >>> report.verdict, report.first, report.pattern
    ('fail', 'scaled', 'factor')
    """
    return run(actual, expected, inputs, pairs, precision, isolate)


def run(
    actual: Any, expected: Any, inputs: Any, pairs: Mapping[str, str] | None, precision: Any, isolate: bool | None
) -> ModelReport:
    """`compare_models`, for a caller that the user called."""
    floats, format = read_precision(precision)
    if pairs is not None and not isinstance(pairs, Mapping):
        raise TypeError(f"pairs must be a dict from expected's names to actual's, not a {type(pairs).__name__}")
    actual, expected = opened(actual), opened(expected)
    if precision is not None and all(isinstance(x, Capture | str | os.PathLike) for x in (actual, expected)):
        raise ValueError("precision= acts while a model runs; pass it to capture instead")
    if isolate not in (None, True, False):
        raise TypeError(f"isolate must be True, False or None, not {isolate!r}")
    stored = _stored(actual)
    if stored and isolate:
        raise ValueError(
            "isolate=True runs actual again on expected's values, but actual is a capture, which cannot run; "
            "pass the model itself as actual, with its inputs. A capture serves as expected"
        )
    port = Taken(stored) if stored else take(actual, inputs, floats, "actual", 4, for_16_bits=False)
    saved = _stored(expected)
    original = Taken(saved) if saved else take(expected, inputs, floats, "expected", 4, for_16_bits=port.in_16_bits)
    of_actual, of_expected, quantised = port.capture, original.capture, None
    if format and saved is None:
        quantised = Simulation(Caller(expected, inputs), of_expected._layers, format, of_actual._run.scales)
        of_expected = replace(of_expected, _layers=quantised.layers())
        original = original._replace(capture=of_expected)
    elif format and not any(layer.quantised == format for layer in of_expected._layers):
        raise ValueError(
            f"what {format} explains is measured on expected while it runs, but that is a capture; "
            f"take it with capture(..., precision={format!r}), or pass the model itself"
        )
    judge_it = partial(_judged, of_actual, of_expected, pairs or {})
    ordinary = with_noise(judge_it, port, original, is_quantised=bool(quantised))
    blamed = _optimised_alone(ordinary, of_expected, pairs or {})
    report = ordinary.report if blamed is None else blamed
    if isolate is None:
        is_coarse = report.precision not in ("float32", "float64")
        isolate = not stored and (report.verdict in ("inconclusive", "imprecise") or is_coarse)
    has_layers = any(not (pair.actual.is_output or pair.expected.is_output) for pair in ordinary.pairing.pairs)
    if not (isolate and has_layers and of_actual._run.repeatable and of_expected._run.repeatable):
        return report
    isolation = Isolation(Caller(actual, inputs), floats, original, pairs or {}, quantised)
    isolated = isolation.report(ordinary._replace(report=report))
    return blamed if blamed is not None and isolated.first == blamed.first else isolated


def _judged(actual: Capture, expected: Capture, pairs: Mapping[str, str]) -> Judged:
    pairing = pair_layers(actual._layers, expected._layers, pairs)
    return Judged(actual, pairing, judge(actual, expected, pairing))


def _optimised_alone(judged: Judged, expected: Capture, pairs: Mapping[str, str]) -> ModelReport | None:
    """A report that says so, if the models would agree without the compiled or fused code of one."""
    actual, pairing, report = judged
    differing = [pair for pair, row in zip(pairing.pairs, report.layers, strict=True) if row.status == "differs"]
    if not report.differing or not all(pair.actual.is_output for pair in differing):
        return None
    trials = {"actual": (as_written(actual), expected), "expected": (actual, as_written(expected))}
    for who, (one, other) in trials.items():
        if one is actual and other is expected:
            continue
        if plain := _judged(one, other, pairs).report:
            cause = (
                f"Only {who}'s optimised graph is wrong: its layers and outputs agree when it runs as it is written. "
                "Turn off the runtime's or the compiler's optimisations, a level at a time, to find the cause."
            )
            return replace(report, notes=(cause, *(note for note in report.notes if note in plain.notes)))
    return None


def _stored(model: Any) -> Capture | None:
    """The capture that stands for a model, if one does."""
    if not isinstance(model, str | os.PathLike):
        return model if isinstance(model, Capture) else None
    try:
        return load(Path(model))
    except UserError as error:
        raise ValueError(str(error)) from None
