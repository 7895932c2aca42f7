"""Operations under GradientTape and tf.function."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from ..._operations.base import Operation, as_tuple, from_tuple, is_inexact
from ..host_route import warn_of_callback, warn_of_copy
from . import compat, memory
from .lowering import can_convert
from .reduction_lowering import TensorFlowReductionOps


def _lowers(operation: Operation, tensors: Sequence[Any]) -> bool:
    dtypes = [*map(tf.as_dtype, operation.dtypes), *(x.dtype for x in tensors)]
    return operation.lowers(*(memory.numpy_dtype(x).name for x in tensors)) and all(map(can_convert, dtypes))


def _forward(operation: Operation, tensors: Sequence[Any]) -> Sequence[Any]:
    if tf.executing_eagerly():
        if not all(map(memory.is_on_host, tensors)):
            advice = "; in a tf.function it stays on the device" * _lowers(operation, tensors)
            warn_of_copy(operation.title, tensors[0].dtype.name, advice)
        return [memory.from_numpy(y, tensors[0].device) for y in as_tuple(operation(*map(memory.to_numpy, tensors)))]
    if _lowers(operation, tensors) and (lower := operation.kernel_for("array")):
        results = as_tuple(lower(TensorFlowReductionOps(sliced=True, grouped=True), *tensors))
    else:
        warn_of_callback(operation.title, tensors[0].dtype.name, "TensorFlow")
        dtypes = list(map(tf.as_dtype, operation.dtypes))

        def on_host(*arrays: Any) -> Any:
            return operation(*map(np.asarray, arrays))

        results = as_tuple(tf.numpy_function(on_host, tensors, dtypes, stateful=False, name="lastbit_on_the_host"))
    for result, shape in zip(results, operation.shapes(*(tuple(x.shape.as_list()) for x in tensors)), strict=True):
        result.set_shape(shape)
    return results


@tf.autograph.experimental.do_not_convert
def apply(operation: Operation, *arrays: Any) -> Any:
    tensors = tuple(map(tf.convert_to_tensor, arrays))
    inexact = [is_inexact(memory.numpy_dtype(x)) for x in tensors]
    if not (operation.differentiable and any(inexact)):
        return from_tuple(_forward(operation, [tf.stop_gradient(x) if x.dtype.is_floating else x for x in tensors]))

    def pull(inputs: Sequence[Any], *cotangents: Any) -> list[Any]:
        gradients = operation.vjp(_Math(), inputs, list(map(tf.convert_to_tensor, cotangents)))
        return [gradient if moves else None for gradient, moves in zip(gradients, inexact, strict=True)]

    @tf.custom_gradient
    def recorded(*inputs: Any) -> tuple[Any, Any]:
        return from_tuple(_forward(operation, inputs)), partial(pull, inputs)

    if tf.executing_eagerly():
        return recorded(*tensors)
    # In a graph, forward mode would ignore a custom gradient, and give zeros.
    with compat.stop_recording():
        results = recorded(*tensors)
    compat.record_operation("lastbit", list(as_tuple(results)), list(tensors), partial(pull, tensors))
    return results


def broadcast_to(x: Any, shape: Any, known: Any) -> Any:
    """`tf.ensure_shape` would do, but fails in forward mode."""
    result = tf.broadcast_to(x, shape)
    result.set_shape(known)
    return result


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
        return broadcast_to(x, tf.shape(like), like.shape)

    def flip(self, x: Any, axis: int) -> Any:
        return tf.reverse(x, [axis])

    def length(self, x: Any, axis: int, dtype: str) -> Any:
        return tf.cast(tf.shape(x)[axis], dtype) if x.shape[axis] is None else x.shape[axis]
