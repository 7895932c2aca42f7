"""Factorisations, and what torch builds on them. `_engines/cpu/linalg/` states the formulas.

Each runs on the host, in float64 or complex128 whatever its input, and rounds its results once at the end. torch's own
derivative formulas give the backward passes.
"""

from . import determinants, factors, orthogonal, solutions, spectra  # noqa: F401
