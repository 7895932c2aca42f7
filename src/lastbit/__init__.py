"""Exact, unbiased and checkable arithmetic for model training, on NumPy, PyTorch, JAX and TensorFlow arrays."""

from ._arithmetic.formats import Format

__version__ = "0.1.0"

__all__ = [
    "Format",
]
