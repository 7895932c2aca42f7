"""Loops that run the rules of `_arithmetic`."""
