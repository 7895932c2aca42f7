"""Which of NumPy's loops are replaced, and by what."""

from collections.abc import Iterator

import numpy as np

from .compiled import CompiledLoop
from .complex_functions import FORMULAS
from .complex_loops import ComplexLoop
from .loops import Loop
from .products import Axes, ProductLoop

_REAL, _COMPLEX = "efd", "FD"

# Each ufunc, and its rule.
RULES = {
    **{name: name for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "logaddexp", "logaddexp2")},
    **{name: name for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "cbrt", "hypot")},
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    "power": "pow",
    "float_power": "pow",
}
COMPLEX_ARITHMETIC = "multiply", "square", "divide", "reciprocal"
PRODUCTS = {
    "matmul": Axes("mk", "kn", "mn"),
    "vecdot": Axes("k", "k", "", conjugates=True),
    "matvec": Axes("mk", "k", "m"),
    "vecmat": Axes("k", "kn", "n", conjugates=True),
}


def _signatures(name: str, letters: str) -> Iterator[tuple[np.ufunc, str]]:
    """Those that this NumPy has: `matvec` came in 2.2, and `float_power` takes float64 alone."""
    if ufunc := getattr(np, name, None):
        for letter in letters:
            if f"{letter * ufunc.nin}->{letter}" in ufunc.types:
                yield ufunc, letter * ufunc.nargs


LOOPS: list[Loop] = [
    *(CompiledLoop(*found, rule) for name, rule in RULES.items() for found in _signatures(name, _REAL)),
    *(CompiledLoop(*found, name) for name in COMPLEX_ARITHMETIC for found in _signatures(name, _COMPLEX)),
    *(CompiledLoop(np.absolute, types, "hypot") for types in ("Ff", "Dd")),
    *(ComplexLoop(*found) for name in FORMULAS for found in _signatures(name, _COMPLEX)),
    *(ProductLoop(*found, axes) for name, axes in PRODUCTS.items() for found in _signatures(name, _REAL + _COMPLEX)),
]
