"""TensorFlow tensors and variables."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ..._operations.base import Operation, Shape
from ..base import Framework
from . import memory, operations


class TensorFlow(Framework):
    name = "tensorflow"

    def accept(self, x: Any) -> Any:
        if isinstance(x, tf.SparseTensor | tf.RaggedTensor | tf.IndexedSlices):
            raise TypeError(
                f"{type(x).__name__} is not supported; make it dense first, with tf.sparse.to_dense, "
                "x.to_tensor() or tf.convert_to_tensor"
            )
        return tf.convert_to_tensor(x)

    def to_numpy(self, x: Any) -> np.ndarray:
        return memory.to_numpy(x if isinstance(x, tf.IndexedSlices) else self.accept(x))

    def from_numpy(self, array: np.ndarray, like: Any = None) -> Any:
        return memory.from_numpy(array, like.device if like is not None and tf.executing_eagerly() else None)

    def dtype(self, x: Any) -> np.dtype:
        return memory.numpy_dtype(x)

    def has_dtype(self, dtype: np.dtype) -> bool:
        return hasattr(tf, dtype.name) or hasattr(tf.dtypes.experimental, dtype.name)

    def apply(self, operation: Operation, *arrays: Any) -> Any:
        return operations.apply(operation, *arrays)

    def shape(self, x: Any) -> Shape:
        if x.shape.rank is None:
            raise ValueError("lastbit needs to know a tensor's rank; declare it with tf.ensure_shape(x, [None, ...])")
        return tuple(x.shape.as_list())

    def flatten(self, x: Any) -> Any:
        return tf.reshape(x, [-1])

    def broadcast_arrays(self, x: Any, y: Any) -> Sequence[Any]:
        known = tf.broadcast_static_shape(x.shape, y.shape)
        shape = tf.broadcast_dynamic_shape(tf.shape(x), tf.shape(y))
        return [operations.broadcast_to(a, shape, known) for a in (x, y)]

    def with_length_of(self, x: Any, other: Any, axis: int) -> Any:
        if None not in (x.shape[axis], other.shape[axis]):
            return x
        lengths = tf.shape(x)[axis], tf.shape(other)[axis]
        with tf.control_dependencies([tf.debugging.assert_equal(*lengths, f"shapes must match along axis {axis}")]):
            return tf.identity(x)

    def compiling(self) -> bool:
        return not tf.executing_eagerly()

    def is_symbolic(self, x: Any) -> bool:
        return self.compiling()

    def split_words(self, x: Any) -> tuple[Any, Any]:
        x = tf.cast(x, tf.int64)
        return tf.cast(x, tf.uint32), tf.cast(tf.bitwise.right_shift(x, 32), tf.uint32)

    def pack_words(self, words: Sequence[Any]) -> Any:
        return tf.stack([tf.convert_to_tensor(word, tf.uint32) for word in words])


FRAMEWORK = TensorFlow()
