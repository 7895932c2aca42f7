"""What JAX tells a lowering rule only through undocumented names."""

from typing import Any


def compiles_for_one_device(context: Any) -> bool:
    """Whether the code will run in this process, on arrays that are not sharded: so not for `jax.export`.

    Inside a `shard_map` over the whole mesh, each device has arrays of its own.
    """
    module = context.module_context
    if module.lowering_parameters.for_export:
        return False
    if (mesh := getattr(module.axis_context, "mesh", None)) is not None:
        return set(module.axis_context.manual_axes) >= set(mesh.axis_names)
    return module.axis_context.num_devices == 1
