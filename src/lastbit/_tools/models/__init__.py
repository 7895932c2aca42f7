"""Compares two models layer by layer, and names the first that differs by more than rounding."""
