"""Writes a log of the operators that torch runs. `session.py` starts and ends one."""
