"""TensorFlow variables as an optimizer's variables. The functions are those of ../numpy/variables.py."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import tensorflow as tf

_DENSE = {tf.IndexedSlices: "tf.convert_to_tensor(it)", tf.SparseTensor: "tf.sparse.to_dense(it)"}


def check_variable(x: Any, name: str) -> None:
    if not isinstance(x, tf.Variable):
        raise TypeError(f"{name} is a TensorFlow tensor, which cannot be updated in place; wrap it in tf.Variable")
    check_dense(x, name)


def check_dense(x: Any, name: str) -> None:
    if not isinstance(x, tf.Tensor | tf.Variable):
        raise TypeError(
            f"{name} is not a dense tensor but {type(x).__name__}; pass {_DENSE.get(type(x), 'a dense copy')}"
        )
    if not tf.executing_eagerly():
        raise RuntimeError("lastbit.optim computes on the host and cannot be traced; call it outside tf.function")


def location(x: Any) -> Hashable:
    return id(x)


def assign(x: Any, values: np.ndarray) -> None:
    x.assign(values)


def is_traced(x: Any) -> bool:
    return tf.is_tensor(x)
