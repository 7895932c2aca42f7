"""Which of NumPy's loops are replaced, and by what."""

from collections.abc import Iterator

import numpy as np

from .._arithmetic.products.axes import Labels
from .complex_functions import FORMULAS
from .complex_loops import ComplexLoop
from .elementwise import ElementwiseLoop
from .loops import Loop
from .products import ProductLoop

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
    "matmul": Labels("mk", "kn", "mn"),
    "vecdot": Labels("k", "k", ""),
    "matvec": Labels("mk", "k", "m"),
    "vecmat": Labels("k", "kn", "n"),
}


def _signatures(name: str, letters: str) -> Iterator[tuple[np.ufunc, str]]:
    """Those that this NumPy has: `matvec` came in 2.2, and `float_power` takes float64 alone."""
    if ufunc := getattr(np, name, None):
        for letter in letters:
            if f"{letter * ufunc.nin}->{letter}" in ufunc.types:
                yield ufunc, letter * ufunc.nargs


LOOPS: list[Loop] = [
    *(ElementwiseLoop(*found, rule) for name, rule in RULES.items() for found in _signatures(name, _REAL)),
    *(ElementwiseLoop(*found, name) for name in COMPLEX_ARITHMETIC for found in _signatures(name, _COMPLEX)),
    *(ElementwiseLoop(np.absolute, types, "hypot") for types in ("Ff", "Dd")),
    *(ComplexLoop(*found) for name in FORMULAS for found in _signatures(name, _COMPLEX)),
    *(
        ProductLoop(*found, labels)
        for name, labels in PRODUCTS.items()
        for found in _signatures(name, _REAL + _COMPLEX)
    ),
]
