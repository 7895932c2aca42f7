"""What an operation does to the types of arrays on a mesh: their explicit shardings, and shard_map's varying axes."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec

from ..._operations.base import Operation, Shape


def of_results(operation: Operation, arrays: Sequence[Any], shapes: Sequence[Shape]) -> list[Any]:
    """An axis that has the label and the length of one of the first input is sharded as that is; the rest are not."""
    x, split = arrays[0], operation.split(*(array.ndim for array in arrays))
    if split is None:
        return [x.sharding.update(spec=PartitionSpec(*[None] * len(shape))) for shape in shapes]
    axes = list(zip(split.inputs[0], x.shape, strict=True))
    specs, found = dict(zip(axes, x.sharding.spec, strict=False)), []
    for labels, shape in zip(split.results, shapes, strict=True):
        own = list(zip(labels, shape, strict=True))
        found.append(x.sharding if own == axes else x.sharding.update(spec=PartitionSpec(*map(specs.get, own))))
    return found


def left_to_compiler(function: Callable[..., list[Any]], shardings: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
    """Call a function that knows nothing of shardings, and give its results these."""
    if not (mesh := shardings[0].mesh).explicit_axes:
        return function(*arrays)
    with jax.sharding.use_abstract_mesh(mesh):
        return list(jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=shardings)(*arrays))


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
