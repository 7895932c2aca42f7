"""Measures the installed frameworks against exact results."""

from .run import run_section
from .section import Audit

__all__ = ["Audit", "run_section"]
