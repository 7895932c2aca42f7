"""Exact, unbiased and checkable arithmetic for model training, on NumPy, PyTorch, JAX and TensorFlow arrays."""

from . import optim, testing
from ._accumulator import Accumulator
from ._arithmetic.formats import Format
from ._cast import cast, stochastic_cast
from ._compare import compare, ulp_distance, ulp_error
from ._generator import Generator
from ._gradients.check import check_gradients
from ._gradients.report import GradientReport
from ._gradients.tools import gradient_of, numerical_gradient
from ._quantize import quantize
from ._reduce import cumsum, dot, global_norm, mean, norm, normalize, std, sum, var, vecdot

__version__ = "0.1.0"

__all__ = [
    "Accumulator",
    "Format",
    "Generator",
    "GradientReport",
    "cast",
    "check_gradients",
    "compare",
    "cumsum",
    "dot",
    "global_norm",
    "gradient_of",
    "mean",
    "norm",
    "normalize",
    "numerical_gradient",
    "optim",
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
