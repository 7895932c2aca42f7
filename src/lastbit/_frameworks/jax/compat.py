"""What JAX tells a lowering rule only through undocumented names."""

from typing import Any


def is_for_export(context: Any) -> bool:
    return context.module_context.lowering_parameters.for_export


def is_unsharded(context: Any) -> bool:
    """Whether the code is for one device, or inside a `shard_map` over the whole mesh."""
    axes = context.module_context.axis_context
    return axes.manual_axes >= set(axes.mesh.axis_names) if hasattr(axes, "mesh") else axes.num_devices == 1
