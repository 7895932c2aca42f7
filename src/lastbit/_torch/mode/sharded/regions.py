"""Where DTensors meet plain tensors, above autograd: the routes (routes.py), and what follows a `to_local`."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from .. import compat as mode_compat
from ..arguments import map_tensors, tensors_in
from ..compat import Operator
from ..rehearsal import written_arguments
from ..variants import name_of
from . import axes, compat, draws, plans
from .layouts import Layout, is_cut, mesh_of

# These routes only call a few operators, which may as well be given DTensors. So do dropout and any that write.
_OF_OPERATORS = {"einsum", "tensordot", "linalg_vecdot", "linalg_multi_dot", "_fused_rms_norm", "_weight_norm"}
_ATTENTION = "scaled_dot_product_attention"
# What may have made a tensor whole again, by the name of its node.
_JOINING = re.compile("all_?(reduce|gather)", re.IGNORECASE)
_IS_WHOLE = "_lastbit_is_whole"


def run_route(operator: Operator, route: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Give a route plain tensors, so that it takes the steps that it takes on one rank, forward and backward."""
    name = name_of(operator)
    if name in _OF_OPERATORS or "dropout" in name or written_arguments(operator):
        return route(*args, **kwargs)
    tensors = tensors_in(args)
    mesh = mesh_of(operator, [x for x in tensors if isinstance(x, DTensor)])
    layouts = [Layout.of(x, mesh) for x in tensors]
    plan = _for_attention(layouts, *args) if name == _ATTENTION else plans.on_whole_tensors(layouts)
    parts = iter(map(_to_local, tensors, plan.inputs))
    with draws.Shared(mesh):
        results = operator(*map_tensors(lambda _: next(parts), args), **kwargs)

    def from_local(part: Tensor) -> DTensor:
        if plan.results is None:
            return DTensor.from_local(part, mesh, plan.inputs[0].placements)
        shape = torch.Size([*tensors[0].shape[:-1], part.shape[-1]])
        strides = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(part, mesh, plan.results[0].placements, shape=shape, stride=strides)

    return tuple(map_tensors(from_local, results)) if isinstance(results, tuple) else from_local(results)


def _to_local(x: Tensor, layout: Layout) -> Tensor:
    if isinstance(x, DTensor) and x.device_mesh != layout.mesh:
        x = x.to_local()
    if not isinstance(x, DTensor):
        if not any(map(is_cut, layout.placements)):
            return x
        x = DTensor.from_local(x, layout.mesh)
    return (x if x.placements == layout.placements else x.redistribute(placements=layout.placements)).to_local()


def _for_attention(
    layouts: list[Layout],
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0,
    *_: Any,
) -> plans.Plan:
    """The batch and the heads may stay cut. So may heads that share keys, if each rank gets whole groups."""
    cuts = [cut for x in layouts for cut in x.placements if is_cut(cut)]
    alike = queries.ndim == keys.ndim == values.ndim > 2 and all(type(cut) is Shard for cut in cuts)
    if dropout or not alike or (mask is not None and (mask.requires_grad or mask.ndim > queries.ndim)):
        return plans.on_whole_tensors(layouts)
    labels = *range(queries.ndim - 2), None, None
    each = [labels] * 3 + [axes.broadcast(x.shape, queries.shape, labels) for x in layouts[3:]]
    if keys.shape[-3] % layouts[0].mesh.size() == 0 and queries.shape[-3] % max(keys.shape[-3], 1) == 0:
        layouts = [x.resized(-3, keys.shape[-3]) if x.shape[-3:-2] == queries.shape[-3:-2] else x for x in layouts]
    return plans.by_axes(axes.Axes(each, [labels]), layouts, layouts[:1], None, False)


def check_draws(operator: Operator, args: Sequence[Any]) -> None:
    """Dropout on a plain tensor cannot know which part of the whole that is."""
    if name_of(operator) == _ATTENTION:
        draws_any = bool(args[4:] and args[4])
    else:
        draws_any = "dropout" in name_of(operator) and bool(args[1] and args[2])
    if draws_any and _comes_from_a_shard(args[0]):
        mode_compat.current_mode().visits.report(
            f"random dropout in {operator} on one rank's shard, after to_local()",
            "keep the tensor a DTensor with use_local_output=False, set the dropout to 0",
        )


def _comes_from_a_shard(x: Tensor) -> bool:
    seen = set()
    waiting = [x.grad_fn]
    while waiting:
        node: Any = waiting.pop()
        if node is None or node in seen or _IS_WHOLE in node.metadata:
            continue
        seen.add(node)
        if isinstance(node, compat.TO_LOCAL):
            if compat.is_of_a_shard(node):
                return True
        elif not _JOINING.search(node.name()):
            waiting += [parent for parent, _ in node.next_functions]
    for node in seen:
        node.metadata[_IS_WHOLE] = True
    return False
