"""Operations under JAX's transformations: one primitive."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding, PartitionSpec

from ..._operations.base import Operation
from . import callbacks, shardings
from .lowering import JaxOps

_PRIMITIVE = Primitive("lastbit")


def apply(operation: Operation, *arrays: Any) -> Any:
    return _PRIMITIVE.bind(*shardings.varying_alike(arrays), operation=operation)


def placed(array: np.ndarray, like: Any) -> Any:
    """`array` on the devices of `like`: sharded in the same way if it has the same shape, and else replicated."""
    if like is None or isinstance(like, jax.core.Tracer) or not getattr(like, "committed", False):
        return jax.device_put(array)
    if isinstance(like.sharding, NamedSharding) and array.shape != like.shape:
        return jax.device_put(array, NamedSharding(like.sharding.mesh, PartitionSpec()))
    return jax.device_put(array, like.sharding)


def _lowers(operation: Operation, x: Any) -> bool:
    return operation.lowers and (jax.export.is_symbolic_dim(x.size) or x.size < 1 << 32)


def _typed(x: Any) -> Any:
    """Transformations pass on Python numbers and 64-bit NumPy arrays as they are, though JAX's type may be narrower."""
    return x if isinstance(x, jax.Array) else np.asarray(x, jax.typeof(x).dtype)


def _staged(*arrays: Any, operation: Operation, call_host: Any = callbacks.by_copy) -> Any:
    result = _abstract(*map(jax.typeof, arrays), operation=operation)
    return shardings.left_to_compiler(partial(_written_out, operation, call_host), result.sharding, arrays)


def _written_out(operation: Operation, call_host: Any, *arrays: Any) -> Any:
    if _lowers(operation, arrays[0]):
        with jax.numpy_rank_promotion("allow"):
            return operation.lower(JaxOps(), *arrays)
    return call_host(operation, *arrays)


_compiled = jax.jit(_staged, static_argnames="operation")


@_PRIMITIVE.def_impl
def _eager(*arrays: Any, operation: Operation) -> Any:
    x = arrays[0]
    local = not isinstance(x, jax.Array) or (len(x.devices()) == 1 and next(iter(x.devices())).platform == "cpu")
    if not local and _lowers(operation, x):
        return _compiled(*arrays, operation=operation)
    result = operation(*(np.asarray(_typed(array)) for array in arrays))
    if isinstance(getattr(x, "sharding", None), NamedSharding):
        return jax.device_put(result, shardings.of_result(operation, x))
    return placed(result, x)


@_PRIMITIVE.def_abstract_eval
def _abstract(*arrays: Any, operation: Operation) -> Any:
    x, shape = arrays[0], operation.shape(*(x.shape for x in arrays))
    sharding = shardings.of_result(operation, x)
    return x.update(shape=shape, dtype=np.dtype(operation.dtype), weak_type=False, sharding=sharding)


class _Math:
    apply = staticmethod(apply)
    where = staticmethod(jnp.where)

    def dtype(self, x: Any) -> np.dtype:
        return x.dtype

    def astype(self, x: Any, dtype: str) -> Any:
        return jnp.asarray(x).astype(dtype)

    def expand(self, x: Any, axis: int) -> Any:
        return jnp.expand_dims(x, axis)

    def broadcast(self, x: Any, like: Any) -> Any:
        return shardings.laid_out_like(jnp.broadcast_to(x, like.shape), like)

    def flip(self, x: Any, axis: int) -> Any:
        return jnp.flip(x, axis)

    def length(self, x: Any, axis: int, dtype: str) -> Any:
        return x.shape[axis]


def _jvp(inputs: Sequence[Any], tangents: Sequence[Any], *, operation: Operation) -> tuple[Any, Any]:
    inputs = [_typed(x) for x in inputs]
    result = apply(operation, *inputs)
    changes = [None if isinstance(tangent, ad.Zero) else _typed(tangent) for tangent in tangents]
    if not operation.differentiable or not operation.moved_by(changes):
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    return result, operation.jvp(_Math(), inputs, changes)


def _transpose(cotangent: Any, x: Any, *, operation: Operation) -> list[Any]:
    """Tangents pass only through sums and prefix sums, which are linear."""
    if operation.reads_inputs:
        raise NotImplementedError(f"{operation} is not linear, so it has no transpose; use jax.vjp")
    return [None] if isinstance(cotangent, ad.Zero) else operation.vjp(_Math(), [x.aval], _typed(cotangent))


def _batch(arrays: Sequence[Any], axes: Sequence[int | None], *, operation: Operation) -> tuple[Any, int]:
    size = next(x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None)
    batched = [
        jnp.broadcast_to(x, (size, *jnp.shape(x))) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(arrays, axes, strict=True)
    ]
    return apply(operation, *batched), 0


mlir.register_lowering(_PRIMITIVE, mlir.lower_fun(_staged, multiple_results=False))
mlir.register_lowering(_PRIMITIVE, mlir.lower_fun(partial(_staged, call_host=callbacks.in_place), False), "cpu")
ad.primitive_jvps[_PRIMITIVE] = _jvp
ad.primitive_transposes[_PRIMITIVE] = _transpose
batching.primitive_batchers[_PRIMITIVE] = _batch
