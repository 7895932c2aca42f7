"""Numerical rules, written once as straight-line code over operations that an engine supplies."""
