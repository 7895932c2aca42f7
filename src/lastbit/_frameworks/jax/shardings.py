"""What an operation does to the types of arrays on a mesh: their explicit shardings, and shard_map's varying axes."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec

from ..._operations.base import Operation, Shape


def _mesh(x: Any) -> Any:
    """The mesh of an array or of its type, if it lies on one."""
    mesh = getattr(getattr(x, "sharding", None), "mesh", None)
    return None if mesh is None or mesh.empty else mesh


def leader(arrays: Sequence[Any]) -> Any:
    """The input whose devices the results go to."""
    return next((x for x in arrays if _mesh(x) is not None), arrays[0])


def share_devices(arrays: Sequence[Any]) -> bool:
    """Whether one compiled function can take all these arrays where they lie."""
    placed = [x for x in arrays if getattr(x, "committed", False)]
    return len({frozenset(x.devices()) for x in placed}) <= 1 and len({_mesh(x) for x in placed} - {None}) <= 1


def _axis_names(entry: Any) -> set[Any]:
    return set(entry) if isinstance(entry, tuple) else {entry} - {None}


def of_results(operation: Operation, arrays: Sequence[Any], shapes: Sequence[Shape]) -> list[Any]:
    """An axis that has the label and the length of one of an input is sharded as that is, unless an earlier input has
    taken that part of the mesh. The rest are not."""
    x, split = leader(arrays), operation.split(*(array.ndim for array in arrays))
    if split is None:
        return [x.sharding.update(spec=PartitionSpec(*[None] * len(shape))) for shape in shapes]
    inputs = [
        (list(zip(labels, array.shape, strict=True)), array.sharding)
        for labels, array in zip(split.inputs, arrays, strict=True)
        if array is x or (_mesh(x) is not None and _mesh(array) == _mesh(x))
    ]

    def of_result(labels: Sequence[Any], shape: Shape) -> Any:
        own = list(zip(labels, shape, strict=True))
        if own == inputs[0][0]:
            return x.sharding
        specs: dict[Any, Any] = {}
        for axes, sharding in inputs:
            for axis, entry in zip(axes, sharding.spec, strict=False):
                if axis in own and not any(_axis_names(entry) & _axis_names(taken) for taken in specs.values()):
                    specs.setdefault(axis, entry)
        return x.sharding.update(spec=PartitionSpec(*map(specs.get, own)))

    return list(map(of_result, split.results, shapes))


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
