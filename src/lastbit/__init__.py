"""Exact, unbiased and checkable arithmetic for model training, on NumPy, PyTorch, JAX and TensorFlow arrays."""

import importlib as _importlib
import typing as _typing

from . import _moved  # noqa: F401

__version__ = "0.2.0"
# Without this word, pytest warns of a plugin's package that was imported before it started.
__doc__ = f"{__doc__}\n\nPYTEST_DONT_REWRITE"

if _typing.TYPE_CHECKING:
    from . import math, optim, testing
    from ._api.accumulator import Accumulator
    from ._api.casts import cast, stochastic_cast
    from ._api.generator import Generator
    from ._api.products import matmul
    from ._api.quantize import quantize
    from ._api.reductions import cumsum, dot, global_norm, mean, norm, normalize, std, sum, var, vecdot
    from ._api.segments import segment_sum
    from ._api.softmax import log_softmax, logsumexp, softmax
    from ._arithmetic.formats import Format
    from ._tools.compare import compare, ulp_distance, ulp_error
    from ._tools.fingerprint import fingerprint
    from ._tools.gradients.check import check_gradients
    from ._tools.gradients.gradient_of import gradient_of
    from ._tools.gradients.numerical import numerical_gradient
    from ._tools.gradients.report import GradientReport
    from ._tools.models.capture import Capture, capture
    from ._tools.models.compare import compare_models
    from ._tools.models.report import ModelReport
    from ._tools.models.tap import tap
    from ._tools.outputs.check import check_outputs
    from ._tools.outputs.report import OutputReport

__all__ = [
    "Accumulator",
    "Capture",
    "Format",
    "Generator",
    "GradientReport",
    "ModelReport",
    "OutputReport",
    "capture",
    "cast",
    "check_gradients",
    "check_outputs",
    "compare",
    "compare_models",
    "cumsum",
    "dot",
    "fingerprint",
    "global_norm",
    "gradient_of",
    "log_softmax",
    "logsumexp",
    "math",
    "matmul",
    "mean",
    "norm",
    "normalize",
    "numerical_gradient",
    "optim",
    "quantize",
    "segment_sum",
    "softmax",
    "std",
    "stochastic_cast",
    "sum",
    "tap",
    "testing",
    "ulp_distance",
    "ulp_error",
    "var",
    "vecdot",
]

# Each name loads at first use, since ml_dtypes alone can take a second to import.
_HOMES = {
    "._api.accumulator": ("Accumulator",),
    "._arithmetic.formats": ("Format",),
    "._api.casts": ("cast", "stochastic_cast"),
    "._tools.compare": ("compare", "ulp_distance", "ulp_error"),
    "._tools.fingerprint": ("fingerprint",),
    "._api.generator": ("Generator",),
    "._tools.gradients.check": ("check_gradients",),
    "._tools.gradients.report": ("GradientReport",),
    "._tools.gradients.gradient_of": ("gradient_of",),
    "._tools.gradients.numerical": ("numerical_gradient",),
    "._tools.models.capture": ("Capture", "capture"),
    "._tools.models.compare": ("compare_models",),
    "._tools.models.report": ("ModelReport",),
    "._tools.models.tap": ("tap",),
    "._tools.outputs.check": ("check_outputs",),
    "._tools.outputs.report": ("OutputReport",),
    "._api.products": ("matmul",),
    "._api.softmax": ("log_softmax", "logsumexp", "softmax"),
    "._api.quantize": ("quantize",),
    "._api.reductions": ("cumsum", "dot", "global_norm", "mean", "norm", "normalize", "std", "sum", "var", "vecdot"),
    "._api.segments": ("segment_sum",),
}


def _load(name: str) -> _typing.Any:
    if name in ("math", "optim", "testing"):
        return _importlib.import_module(f".{name}", __name__)
    for home, names in _HOMES.items():
        if name in names:
            return globals().setdefault(name, getattr(_importlib.import_module(home, __name__), name))
    hint = f"; import lastbit.{name} first" if name in ("torch", "jax", "keras") else ""
    raise AttributeError(f"module 'lastbit' has no attribute {name!r}{hint}")


if not _typing.TYPE_CHECKING:
    __getattr__ = _load


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
