"""What exact reductions need of JAX's own operations. They must be traced with 64-bit types on."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ..._arithmetic.symbolic import Value
from ..._engines.array.reduction_ops import ReductionOps
from .lowering import JaxOps


def _for_each_item(function: Callable[[Any, Any], Any], x: Value, ids: Any) -> Value:
    for _ in ids.shape[:-1]:
        function = jax.vmap(function)
    return Value(x.ops, function(x.raw, ids))


class JaxReductionOps(JaxOps, ReductionOps):
    def as_one_step(self, function: Callable[..., Value], arrays: Sequence[Any]) -> Value:
        return function(*lax.optimization_barrier(tuple(arrays)))

    def codes(self, raw: Any, step: Value | None = None) -> Value:
        """The barrier spares a copy of the array as integers."""
        return super().codes(raw if step is None else lax.optimization_barrier((raw, step.raw))[0], step)

    def in_slices(self, function: Callable[..., Value], arrays: Sequence[Any], axis: int, size: int) -> Value:
        length = arrays[0].shape[axis]

        def at(start: Any) -> Any:
            return function(*(lax.dynamic_slice_in_dim(x, start, size, x.ndim + axis) for x in arrays)).raw

        *whole, last = lax.map(at, jnp.arange(0, length, size))  # which moves the last slice back, to fit
        return Value(self, jnp.concatenate([*whole, lax.slice_in_dim(last, -length % size, size, axis=axis)], axis))

    def quotient(self, a: Value, b: Value) -> Value:
        return Value(self, lax.div(*jnp.broadcast_arrays(a.raw, b.raw)))

    def item(self, x: Value, index: Value) -> Value:
        return Value(self, lax.dynamic_index_in_dim(x.raw, index.raw, keepdims=False))

    def sum_segments(self, x: Value, ids: Any, segments: int) -> Value:
        return _for_each_item(lambda rows, ids: jax.ops.segment_sum(rows, ids, segments), x, ids)

    def largest_of_segments(self, x: Value, ids: Any, segments: int) -> Value:
        return _for_each_item(lambda rows, ids: jax.ops.segment_max(rows, ids, segments), x, ids)

    def gather(self, x: Value, ids: Any) -> Value:
        return _for_each_item(lambda rows, ids: rows[ids], x, ids)
