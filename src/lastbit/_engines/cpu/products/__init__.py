"""Correctly rounded matrix products on the CPU. `multiply.py` is the way in."""
