"""Rounding from one format to another, and the random bits for it."""
