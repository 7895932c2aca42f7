"""Exact, unbiased and checkable arithmetic for model training, on NumPy, PyTorch, JAX and TensorFlow arrays."""

from . import testing
from ._accumulator import Accumulator
from ._arithmetic.formats import Format
from ._cast import cast, stochastic_cast
from ._compare import compare, ulp_distance, ulp_error
from ._generator import Generator
from ._quantize import quantize
from ._reduce import cumsum, dot, global_norm, mean, norm, normalize, std, sum, var, vecdot

__version__ = "0.1.0"

__all__ = [
    "Accumulator",
    "Format",
    "Generator",
    "cast",
    "compare",
    "cumsum",
    "dot",
    "global_norm",
    "mean",
    "norm",
    "normalize",
    "quantize",
    "std",
    "stochastic_cast",
    "sum",
    "testing",
    "ulp_distance",
    "ulp_error",
    "var",
    "vecdot",
]
