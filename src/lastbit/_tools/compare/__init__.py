"""Comparisons in units in the last place, across frameworks and nested collections."""

from .functions import compare, ulp_distance, ulp_error

__all__ = ["compare", "ulp_distance", "ulp_error"]
