"""Operations under GradientTape and tf.function."""

from typing import Any

import numpy as np
import tensorflow as tf

from ..._operations.base import Operation, is_inexact
from . import memory
from .lowering import TensorFlowOps, can_convert


def _forward(operation: Operation, tensors: tuple[Any, ...]) -> Any:
    if tf.executing_eagerly():
        return memory.from_numpy(operation(*map(memory.to_numpy, tensors)), tensors[0].device)
    dtype = tf.as_dtype(operation.dtype)
    if operation.lowers and can_convert(dtype) and can_convert(tensors[0].dtype):
        result = operation.lower(TensorFlowOps(), *tensors)
    else:

        def on_host(*arrays: Any) -> np.ndarray:
            return operation(*map(np.asarray, arrays))

        result = tf.numpy_function(on_host, tensors, dtype, stateful=False, name="lastbit_on_the_host")
    result.set_shape(operation.shape(*(tuple(x.shape.as_list()) for x in tensors)))
    return result


@tf.autograph.experimental.do_not_convert
def apply(operation: Operation, *arrays: Any) -> Any:
    tensors = tuple(map(tf.convert_to_tensor, arrays))
    inexact = [is_inexact(memory.numpy_dtype(x)) for x in tensors]
    if not (operation.differentiable and any(inexact)):
        return _forward(operation, tuple(tf.stop_gradient(x) if x.dtype.is_floating else x for x in tensors))

    @tf.custom_gradient
    def recorded(*inputs: Any) -> tuple[Any, Any]:
        def pull(cotangent: Any) -> list[Any]:
            gradients = operation.vjp(_Math(), inputs, tf.convert_to_tensor(cotangent))
            return [gradient if moves else None for gradient, moves in zip(gradients, inexact, strict=True)]

        return _forward(operation, inputs), pull

    return recorded(*tensors)


class _Math:
    apply = staticmethod(apply)
    where = staticmethod(tf.where)

    def dtype(self, x: Any) -> np.dtype:
        return memory.numpy_dtype(x)

    def astype(self, x: Any, dtype: str) -> Any:
        return tf.cast(x, dtype)

    def expand(self, x: Any, axis: int) -> Any:
        return tf.expand_dims(x, axis)

    def broadcast(self, x: Any, like: Any) -> Any:
        return tf.ensure_shape(tf.broadcast_to(x, tf.shape(like)), like.shape)

    def flip(self, x: Any, axis: int) -> Any:
        return tf.reverse(x, [axis])

    def length(self, x: Any, axis: int, dtype: str) -> Any:
        return tf.cast(tf.shape(x)[axis], dtype) if x.shape[axis] is None else x.shape[axis]
