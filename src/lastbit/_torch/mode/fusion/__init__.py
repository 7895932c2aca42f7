"""Runs a formula on tensors, as one kernel."""

from ...._arithmetic.formulas.terms import Operand, Term, where
from .formula import Formula, fused

__all__ = ["Formula", "Operand", "Term", "fused", "where"]
