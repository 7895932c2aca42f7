"""Operations under JAX's transformations: one primitive.

Its first `batch` axes are those of `vmap`. An operand that is not mapped has length one there, and is not copied.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla
from jax.sharding import NamedSharding, PartitionSpec

from ..._operations.base import Operation, Shape, as_tuple, from_tuple
from ..._operations.rounding import Cast
from ..host_route import warn_of_callback, warn_of_copy
from . import callbacks, compat, shardings
from .reduction_lowering import JaxReductionOps

_PRIMITIVE = Primitive("lastbit")
_PRIMITIVE.multiple_results = True


def _bind(operation: Operation, batch: int, arrays: Sequence[Any]) -> Sequence[Any]:
    return list(_PRIMITIVE.bind(*shardings.varying_alike(arrays), operation=operation, batch=batch))


def apply(operation: Operation, *arrays: Any) -> Any:
    return from_tuple(_bind(operation, 0, arrays))


def place_like(array: np.ndarray, like: Any) -> Any:
    """`array` on the devices of `like`: sharded in the same way if it has the same shape, and else replicated."""
    if like is None or isinstance(like, jax.core.Tracer) or not getattr(like, "committed", False):
        return jax.device_put(array)
    if isinstance(like.sharding, NamedSharding) and array.shape != like.shape:
        return jax.device_put(array, NamedSharding(like.sharding.mesh, PartitionSpec()))
    return jax.device_put(array, like.sharding)


def _with_jax_dtype(x: Any) -> Any:
    """Transformations pass on Python numbers and 64-bit NumPy arrays as they are, though JAX's type may be narrower."""
    return x if isinstance(x, jax.Array) else np.asarray(x, jax.typeof(x).dtype)


def _batch_shapes(arrays: Sequence[Any], batch: int) -> list[Shape]:
    """The operands' shapes, with the batch's full lengths."""
    lead = jnp.broadcast_shapes(*(x.shape[:batch] for x in arrays)) if batch else ()
    return [(*lead, *x.shape[batch:]) for x in arrays]


def _lowers(operation: Operation, arrays: Sequence[Any], batch: int) -> bool:
    size = math.prod(_batch_shapes(arrays, batch)[0])  # a cast's positions are 32-bit words
    fits = not isinstance(operation, Cast) or jax.export.is_symbolic_dim(size) or size < 1 << 32
    return fits and operation.lowers(*(x.dtype.name for x in arrays))


def _written_out(ops: JaxReductionOps, operation: Operation, batch: int, *arrays: Any) -> list[Any]:
    lower = operation.kernel_for("array")
    assert lower is not None
    with jax.numpy_rank_promotion("allow"), jax.enable_x64(True):
        return list(as_tuple(lower(ops, *map(jnp.broadcast_to, arrays, _batch_shapes(arrays, batch)))))


def _called_back(call_host: Any, operation: Operation, batch: int, *arrays: Any) -> list[Any]:
    shapes = operation.shapes(*_batch_shapes(arrays, batch))
    results = list(map(jax.ShapeDtypeStruct, shapes, map(np.dtype, operation.dtypes)))
    return list(call_host(partial(_on_host, operation, batch), results, *arrays))


def _lower(context: Any, *operands: Any, operation: Operation, batch: int, cpu: bool = False) -> Any:
    """Compile the primitive: as JAX's own operations, or as a call back to the host."""
    unsharded = compat.is_unsharded(context)
    host_is_better = cpu and unsharded and operation.faster_on_host and not compat.is_for_export(context)
    if not (lowers := _lowers(operation, context.avals_in, batch)):
        warn_of_callback(operation.title, context.avals_in[0].dtype.name, "JAX")
    if lowers and not host_is_better:
        body = partial(_written_out, JaxReductionOps(sliced=unsharded, grouped=unsharded and cpu), operation, batch)
    else:
        body = partial(_called_back, callbacks.in_place if cpu else callbacks.by_copy, operation, batch)

    def placed(*arrays: Any) -> Sequence[Any]:
        results = _abstract(*map(jax.typeof, arrays), operation=operation, batch=batch)
        return shardings.left_to_compiler(body, [result.sharding for result in results], arrays)

    return mlir.lower_fun(placed, multiple_results=True)(context, *operands)


def _on_host(operation: Operation, batch: int, *arrays: Any) -> tuple[np.ndarray, ...]:
    views = list(map(np.asarray, arrays))
    return as_tuple(operation(*(map(np.broadcast_to, views, _batch_shapes(views, batch)) if batch else views)))


@_PRIMITIVE.def_impl
def _eager(*operands: Any, operation: Operation, batch: int) -> Sequence[Any]:
    x = shardings.leader(arrays := list(map(_with_jax_dtype, operands)))
    local = not isinstance(x, jax.Array) or (len(x.devices()) == 1 and next(iter(x.devices())).platform == "cpu")
    if not local and shardings.share_devices(arrays) and _lowers(operation, arrays, batch):
        for indices in (arrays[number] for number in operation.index_inputs if arrays[number].size):
            for extreme in (indices.min(), indices.max()):
                operation.check_indices(np.asarray(extreme)[None])
        return list(xla.apply_primitive(_PRIMITIVE, *arrays, operation=operation, batch=batch))
    if not local:
        warn_of_copy(operation.title, arrays[0].dtype.name)
    results = _on_host(operation, batch, *arrays)
    if isinstance(getattr(x, "sharding", None), NamedSharding):
        return list(map(jax.device_put, results, shardings.of_results(operation, arrays, [y.shape for y in results])))
    return [place_like(result, x) for result in results]


@_PRIMITIVE.def_abstract_eval
def _abstract(*arrays: Any, operation: Operation, batch: int) -> list[Any]:
    shapes = operation.shapes(*_batch_shapes(arrays, batch))
    fields = zip(shapes, operation.dtypes, shardings.of_results(operation, arrays, shapes), strict=True)
    return [arrays[0].update(shape=s, dtype=np.dtype(d), weak_type=False, sharding=where) for s, d, where in fields]


class _Math:
    where = staticmethod(jnp.where)

    def __init__(self, batch: int) -> None:
        self.batch = batch

    def apply(self, operation: Operation, *arrays: Any) -> Any:
        return from_tuple(_bind(operation, self.batch, arrays))

    def dtype(self, x: Any) -> np.dtype:
        return x.dtype

    def astype(self, x: Any, dtype: str) -> Any:
        return jnp.asarray(x).astype(dtype)

    def expand(self, x: Any, axis: int) -> Any:
        return jnp.expand_dims(x, axis)

    def broadcast(self, x: Any, like: Any) -> Any:
        return shardings.laid_out_like(jnp.broadcast_to(x, jnp.broadcast_shapes(x.shape, like.shape)), like)

    def flip(self, x: Any, axis: int) -> Any:
        return jnp.flip(x, axis)

    def length(self, x: Any, axis: int, dtype: str) -> Any:
        return x.shape[axis]


def _jvp(inputs: Sequence[Any], tangents: Sequence[Any], *, operation: Operation, batch: int) -> tuple[Any, Any]:
    inputs = [_with_jax_dtype(x) for x in inputs]
    results, xp = _bind(operation, batch, inputs), _Math(batch)
    changes = [None if isinstance(tangent, ad.Zero) else _with_jax_dtype(tangent) for tangent in tangents]
    if not operation.differentiable or not operation.moved_by(changes):
        return results, [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
    pairs = zip(as_tuple(operation.jvp(xp, inputs, changes)), results, strict=True)
    return results, [change if change.shape == y.shape else xp.broadcast(change, y) for change, y in pairs]


def _transpose(cotangents: Sequence[Any], *inputs: Any, operation: Operation, batch: int) -> list[Any]:
    """Tangents pass only through linear operations, and through one input of a bilinear one."""
    wanted = list(map(ad.is_undefined_primal, inputs))
    if not (operation.linear or (operation.bilinear and sum(wanted) == 1)):
        raise NotImplementedError(f"{operation.title} is not linear, so it has no transpose; use jax.vjp")
    types = [x.aval if ad.is_undefined_primal(x) else jax.typeof(x) for x in inputs]
    whole = [x.update(shape=shape) for x, shape in zip(types, _batch_shapes(types, batch), strict=True)]
    if operation.bilinear:
        whole = [kind if linear else _with_jax_dtype(x) for x, kind, linear in zip(inputs, whole, wanted, strict=True)]
    for number in operation.index_inputs:
        whole[number] = _with_jax_dtype(inputs[number])
    cotangents = [_with_jax_dtype(ad.instantiate_zeros(u)) for u in cotangents]
    gradients = operation.wanted_gradients(_Math(batch), whole, cotangents, wanted)
    for index, x in enumerate(types):
        if not wanted[index]:
            gradients[index] = None
        elif operation.bilinear:
            gradients[index] = shardings.laid_out_like(gradients[index], x)
        elif shared := tuple(axis for axis in range(batch) if x.shape[axis] != whole[index].shape[axis]):
            gradients[index] = gradients[index].sum(shared, keepdims=True)
    return gradients


def _batch(arrays: Sequence[Any], axes: Sequence[int | None], *, operation: Operation, batch: int) -> tuple[Any, Any]:
    moved = [x if i is None else jnp.moveaxis(x, i, 0) for x, i in zip(arrays, axes, strict=True)]
    if batched := operation.over_batch([i is not None for i in axes]):
        results = _bind(batched, 0, moved)
    else:
        moved = [jnp.expand_dims(x, 0) if i is None else x for x, i in zip(moved, axes, strict=True)]
        results = _bind(operation, batch + 1, moved)
    return results, [0] * len(results)


mlir.register_lowering(_PRIMITIVE, _lower)
mlir.register_lowering(_PRIMITIVE, partial(_lower, cpu=True), "cpu")
ad.primitive_jvps[_PRIMITIVE] = _jvp
ad.primitive_transposes[_PRIMITIVE] = _transpose
batching.primitive_batchers[_PRIMITIVE] = _batch
