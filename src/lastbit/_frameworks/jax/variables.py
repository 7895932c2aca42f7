"""JAX arrays can be an optimizer's gradients, but not its variables."""

from typing import Any


def check_variable(x: Any, name: str) -> None:
    raise TypeError(f"{name} is a JAX array, which cannot be updated in place; pass numpy.array(it)")


def check_dense(x: Any, name: str) -> None:
    """Every JAX array is dense."""
