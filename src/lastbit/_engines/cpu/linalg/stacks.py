"""Makes and checks stacks of matrices."""

import numpy as np


def identities(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    count, number, length = shape
    stack = np.zeros(shape, dtype)
    stack.reshape(count, number * length)[:, : min(number, length) * (length + 1) : length + 1] = 1
    return stack


def transposed(stack: np.ndarray) -> np.ndarray:
    """A copy, with rows for columns."""
    return stack.transpose(0, 2, 1).copy()


def require_square(stack: np.ndarray) -> None:
    if stack.shape[1] != stack.shape[2]:
        raise ValueError(f"a matrix of {stack.shape[1]} by {stack.shape[2]} is not square")
