"""What exact reductions need of TensorFlow's own operations."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ..._arithmetic.symbolic import Value
from ..._engines.array.reduction_ops import ReductionOps
from .lowering import TensorFlowOps


class TensorFlowReductionOps(TensorFlowOps, ReductionOps):
    """Operations have no batch here, so ids are always a vector."""

    def length(self, raw: Any, axis: int) -> Value:
        return Value(self, tf.cast(tf.shape(raw, tf.int64)[axis], tf.uint64))

    def quotient(self, a: Value, b: Value) -> Value:
        return Value(self, tf.truncatediv(a.raw, b.raw))

    def groups(self, raw: Any, axis: int, size: int) -> tuple[Any, Any]:
        shape = [tf.shape(raw)[i] if length is None else length for i, length in enumerate(raw.shape.as_list())]
        axis, count = len(shape) + axis, shape[axis] // size
        whole, rest = tf.split(raw, [count * size, shape[axis] % size], axis)
        return tf.reshape(whole, [*shape[:axis], count, size, *shape[axis + 1 :]]), rest

    def sum(self, x: Value, axes: Sequence[int]) -> Value:
        return Value(self, tf.reduce_sum(x.raw, tf.constant(list(axes), tf.int32)))

    def largest(self, x: Value, axes: Sequence[int]) -> Value:
        return Value(self, tf.reduce_max(x.raw, tf.constant(list(axes), tf.int32)))

    def expand(self, x: Value, axis: int) -> Value:
        return Value(self, tf.expand_dims(x.raw, axis))

    def squeeze(self, x: Value, axes: Sequence[int]) -> Value:
        return Value(self, tf.squeeze(x.raw, axes))

    def in_slices(self, function: Callable[..., Value], arrays: Sequence[Any], axis: int, size: int) -> Value:
        shape, after = arrays[0].shape.as_list(), (slice(None),) * (-1 - axis)
        length, shape[axis] = shape[axis], size
        corners = np.zeros((math.ceil(length / size), len(shape)), np.int64)
        corners[:, axis] = np.arange(0, length, size).clip(max=length - size)

        def at(corner: Any) -> Any:
            return function(*(tf.slice(x, corner, tf.constant(shape, tf.int64)) for x in arrays)).raw

        *whole, last = tf.unstack(tf.map_fn(at, corners, fn_output_signature=tf.uint32, parallel_iterations=1))
        return Value(self, tf.concat([*whole, last[(..., slice(-length % size, None), *after)]], axis))

    def joined(self, arrays: Sequence[Any]) -> Any:
        return tf.concat([tf.reshape(raw, [-1]) for raw in arrays], 0)

    def item(self, x: Value, index: Value) -> Value:
        return Value(self, tf.gather(x.raw, tf.cast(index.raw, tf.int32)))

    def sum_segments(self, x: Value, ids: Any, segments: int) -> Value:
        return Value(self, tf.math.unsorted_segment_sum(x.raw, ids, segments))

    def largest_of_segments(self, x: Value, ids: Any, segments: int) -> Value:
        return Value(self, tf.math.unsorted_segment_max(x.raw, ids, segments))

    def gather(self, x: Value, ids: Any) -> Value:
        return Value(self, tf.gather(x.raw, ids))

    def require(self, condition: Value, message: str) -> Value:
        """XLA drops the assertion."""
        with tf.control_dependencies([tf.debugging.Assert(condition.raw, [message])]):
            return Value(self, tf.identity(condition.raw))
