"""Tensors as NumPy arrays and back, sharing memory where TensorFlow allows it."""

from typing import Any

import numpy as np
import tensorflow as tf


def numpy_dtype(x: Any) -> np.dtype:
    return np.dtype(x.dtype.as_numpy_dtype)


def is_on_host(x: Any) -> bool:
    return "device:CPU" in x.device


def to_numpy(x: Any) -> np.ndarray:
    x = tf.convert_to_tensor(x)
    # np.asarray shares memory, but fails on some scalars.
    return np.asarray(x if x.shape.rank else x.numpy())


def from_numpy(array: np.ndarray, device: str | None = None) -> Any:
    dtype = tf.as_dtype(array.dtype.name)
    shareable = array.flags.c_contiguous and array.flags.writeable and array.ctypes.data % 64 == 0
    if (
        tf.executing_eagerly()
        and shareable
        and array.size > 4096
        and array.dtype.isnative
        and array.itemsize in (2, 4, 8)
    ):
        tensor = tf.bitcast(tf.experimental.dlpack.from_dlpack(array.view(f"i{array.itemsize}").__dlpack__()), dtype)
    else:
        tensor = tf.convert_to_tensor(array, dtype)
    if device and tensor.device != device:
        with tf.device(device):
            return tf.identity(tensor)
    return tensor
