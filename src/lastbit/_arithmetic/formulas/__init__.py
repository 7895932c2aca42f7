"""Formulas as small graphs, which each engine turns into one kernel."""
