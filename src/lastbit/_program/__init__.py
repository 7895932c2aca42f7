"""Puts whole programs in the reproducible mode: torch, NumPy and child processes. Importing this loads neither."""

import sys

# Under `lastbit run`, boot/sitecustomize.py has run startup.py already, and its state must not be made twice.
if "_lastbit_startup" in sys.modules:
    sys.modules[f"{__name__}.startup"] = sys.modules["_lastbit_startup"]
