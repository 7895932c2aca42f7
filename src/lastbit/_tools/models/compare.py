"""`compare_models`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..checkpoints.errors import UserError
from .capture import Capture, check_precision, load, take
from .judge import judge
from .report import ModelReport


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
    captures = []
    for who, model in (("expected", expected), ("actual", actual)):
        if isinstance(model, str | os.PathLike):
            try:
                model = load(Path(model))
            except UserError as error:
                raise ValueError(str(error)) from None
        captures.append(model if isinstance(model, Capture) else take(model, inputs, precision, who, 4))
    return judge(captures[1], captures[0], pairs or {})
