"""Factorisations, for the reproducible mode. Each module's docstring states its formulas, whose bits are promised.

They work in place on stacks: float64 or complex128 arrays of shape (matrices, lines, length). A line is a row or a
column, as each function says, and its numbers are adjacent. In the formulas:

- ⟦...⟧ is an exact sum of products, rounded once (sums.py). It has no order, so no loop or thread can change it.
- Any other step is one IEEE operation, or one of scalars.py or vectors.py.
"""

from .determinants import Determinants, multiply_diagonals
from .elimination import cholesky, lu
from .exponential import matrix_exp
from .least_squares import fit, pseudo_inverse
from .products import inner_products
from .reflections import Reflections, product_of, qr, reflect
from .spectra import Spectrum, eigh, svd
from .stacks import identities, transposed
from .substitution import invert_from_lu, solve_from_lu, substitute

__all__ = [
    "Determinants",
    "Reflections",
    "Spectrum",
    "cholesky",
    "eigh",
    "fit",
    "identities",
    "inner_products",
    "invert_from_lu",
    "lu",
    "matrix_exp",
    "multiply_diagonals",
    "product_of",
    "pseudo_inverse",
    "qr",
    "reflect",
    "solve_from_lu",
    "substitute",
    "svd",
    "transposed",
]
