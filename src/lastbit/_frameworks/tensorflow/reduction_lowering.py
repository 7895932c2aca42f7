"""What exact reductions need of TensorFlow's own operations."""

from collections.abc import Sequence
from typing import Any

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

    def sum(self, x: Value, axes: Sequence[int]) -> Value:
        return Value(self, tf.reduce_sum(x.raw, tf.constant(list(axes), tf.int32)))

    def largest(self, x: Value, axes: Sequence[int]) -> Value:
        return Value(self, tf.reduce_max(x.raw, tf.constant(list(axes), tf.int32)))

    def expand(self, x: Value, axis: int) -> Value:
        return Value(self, tf.expand_dims(x.raw, axis))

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
