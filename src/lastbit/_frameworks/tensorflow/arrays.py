"""TensorFlow tensors and variables."""

from typing import Any

import numpy as np
import tensorflow as tf

from ..base import Framework


class TensorFlow(Framework):
    name = "tensorflow"

    def to_numpy(self, x: Any) -> np.ndarray:
        return np.asarray(tf.convert_to_tensor(x).numpy())

    def from_numpy(self, array: np.ndarray, like: Any = None) -> Any:
        return tf.convert_to_tensor(array)

    def dtype(self, x: Any) -> np.dtype:
        return np.dtype(x.dtype.as_numpy_dtype)

    def has_dtype(self, dtype: np.dtype) -> bool:
        return hasattr(tf, dtype.name)


FRAMEWORK = TensorFlow()
