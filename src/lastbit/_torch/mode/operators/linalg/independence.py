"""Proves that a matrix's columns are independent, by an elimination in integers modulo a prime, which rounds nothing.

A float is an integer times a power of two, so it has a residue. Columns whose residues are independent are so too. The
converse fails for about one matrix in two billion.
"""

from functools import cache

import numpy as np

_PRIME = 2_147_483_629  # so two products of residues fit an int64
_IMAGINARY_UNIT = pow(2, (_PRIME - 1) // 4, _PRIME)  # its square is −1
_SIGNIFICAND_BITS = 53
_EXPONENTS = range(-1073, 1025)  # as `frexp` gives them


@cache
def _powers_of_two() -> np.ndarray:
    return np.array([pow(2, exponent, _PRIME) for exponent in _EXPONENTS], np.int64)


def _residues(x: np.ndarray) -> np.ndarray:
    """Of finite numbers, each times 2**_SIGNIFICAND_BITS."""
    if x.dtype.kind == "c":
        return (_residues(x.real) + _residues(x.imag) * _IMAGINARY_UNIT) % _PRIME
    fractions, exponents = np.frexp(x)
    significands = np.ldexp(fractions, _SIGNIFICAND_BITS).astype(np.int64)
    return significands % _PRIME * _powers_of_two()[exponents - _EXPONENTS.start] % _PRIME


def are_independent(rows: np.ndarray) -> np.ndarray:
    """For each of a stack of finite matrices, none of them wide."""
    rest = _residues(rows)
    each = np.arange(len(rest))
    independent = np.ones(len(rest), bool)
    while rest.shape[2] and independent.any():
        chosen = (rest[:, :, 0] != 0).argmax(1)
        pivot_rows = rest[each, chosen][:, None]
        independent &= pivot_rows[:, 0, 0] != 0
        rest[each, chosen] = rest[:, 0]
        rest = (rest[:, 1:, 1:] * pivot_rows[:, :, :1] - rest[:, 1:, :1] * pivot_rows[:, :, 1:]) % _PRIME
    return independent
