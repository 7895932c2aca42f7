"""Compares two logs of operators. It needs no torch. `compare.py` has the steps, in order."""
