"""What an operation does to the types of arrays on a mesh: their explicit shardings, and shard_map's varying axes."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec

from ..._operations.base import Operation
from ..._operations.reductions import Reduction


def of_result(operation: Operation, x: Any) -> Any:
    """Axes that keep their length keep their sharding, and the others are replicated."""
    spec = [*x.sharding.spec, *[None] * x.ndim][: x.ndim]
    if isinstance(operation, Reduction):
        reduced = operation.axes_of(0)
        spec = [
            None if i in reduced else s for i, s in enumerate(spec, -x.ndim) if operation.keeps_axes or i not in reduced
        ]
    elif (shape := operation.shape(x.shape)) != x.shape:
        spec = [s if m == n else None for s, m, n in zip(spec, shape, x.shape, strict=True)]
    else:
        return x.sharding
    return x.sharding.update(spec=PartitionSpec(*spec))


def left_to_compiler(function: Callable[..., Any], sharding: Any, arrays: Sequence[Any]) -> Any:
    """Call a function that knows nothing of shardings, and give its result this one."""
    if not sharding.mesh.explicit_axes:
        return function(*arrays)
    with jax.sharding.use_abstract_mesh(sharding.mesh):
        return jax.sharding.auto_axes(function, axes=sharding.mesh.explicit_axes, out_sharding=sharding)(*arrays)


def laid_out_like(x: Any, like: Any) -> Any:
    """`x` with the explicit sharding of an array, or of an array's type."""
    sharding = (like if isinstance(like, jax.core.ShapedArray) else jax.typeof(like)).sharding
    if not sharding.mesh.explicit_axes:
        return x
    with jax.sharding.use_abstract_mesh(sharding.mesh):
        return jax.sharding.reshard(x, sharding)


def varying_alike(arrays: Sequence[Any]) -> Sequence[Any]:
    """Inside shard_map, a result varies over each axis that any of its inputs does."""
    if len(arrays) == 1 or not jax.sharding.get_abstract_mesh().manual_axes:
        return arrays
    axes = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    union = frozenset().union(*axes)
    return [jax.lax.pcast(x, tuple(union - own), to="varying") for x, own in zip(arrays, axes, strict=True)]
