"""Receives the operators that have a DTensor among their arguments."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from ...._frameworks.torch import compat as torch_compat
from .. import compat as mode_compat
from ..arguments import map_tensors, tensors_in
from ..compat import Mode, Operator
from ..table import Entry
from ..variants import COMPOSITE
from . import compat, transformers_compat
from .calls import Runner
from .layouts import mesh_of
from .shortcuts import SHORTCUTS

# These do no arithmetic and move no values, or are collectives. They are left to DTensor.
_OF_TORCH = {"is_same_size", "is_pinned", "record_stream"}
_NAMESPACES_OF_TORCH = {"prim", "fsdp", "c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor"}
# The entries of these only call other operators, for one tensor of their lists at a time.
_FOR_EACH = "_foreach_", "_fused_adam", "_fused_adagrad", "_fused_sgd"
_CHANGING_VIEWS = {"squeeze", "unsqueeze", "t", "transpose", "as_strided"}
_RUNNERS: dict[int, Runner] = {}


def _runner(operator: Operator) -> Runner:
    if id(operator) not in _RUNNERS:
        _RUNNERS[id(operator)] = Runner(operator)
    return _RUNNERS[id(operator)]


def takes_apart(operator: Operator, entry: Entry) -> bool:
    """Whether its entry only calls operators that may be given DTensors in turn."""
    return entry is COMPOSITE or (entry.run is not None and _runner(operator).name.startswith(_FOR_EACH))


def run(mode: Mode, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    """With NotImplemented, torch's own dispatch runs."""
    tensors = tensors_in([*args, *kwargs.values()])
    sharded = [x for x in tensors if isinstance(x, DTensor)]
    if not sharded:
        return _after_collectives(mode, operator, args, kwargs)
    transformers_compat.adapt()
    runner = _runner(operator)
    if runner.name in _OF_TORCH or operator.namespace in _NAMESPACES_OF_TORCH:
        return NotImplemented
    if any(x.is_meta for x in tensors) or sharded[0].device_mesh.get_coordinate() is None:
        return NotImplemented

    if runner.name == "_amp_foreach_non_finite_check_and_unscale":
        return _unscale(operator, sharded, *args)
    if torch.Tag.inplace_view in operator.tags and not runner.name.startswith("resize"):
        return _change_view(mode, runner, args, kwargs)
    if len(sharded) < len(tensors):
        _check_plain(runner, tensors, sharded)
    if runner.name == "as_strided" and torch_compat.is_view(args[0]):
        raise RuntimeError("as_strided cannot take a view of a DTensor, whose memory no rank holds; clone it first")
    mesh = mesh_of(operator, sharded)
    if not runner.writes and (shortcut := SHORTCUTS.get(runner.name)):
        result = shortcut(mode, mesh, runner.named(args, kwargs))
        if result is not NotImplemented:
            return result
    return runner.run(mode, mesh, tensors, args, kwargs)


def _after_collectives(mode: Mode, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    """A view of a tensor that is still arriving is plain, so that the routes take it as they take any other."""
    if not operator.is_view:
        return NotImplemented
    return mode_compat.call_in(mode, operator, map_tensors(compat.local, args), kwargs)


def _check_plain(runner: Runner, tensors: Sequence[Tensor], sharded: Sequence[DTensor]) -> None:
    """A plain tensor counts as replicated. As in torch, the program must say so, since it may be one rank's own."""
    if all(isinstance(x, DTensor) or x.numel() == 1 for x in tensors):
        return
    if runner.writes and all(x.numel() == 1 for x in sharded):  # as when a gradient is clipped
        return
    if compat.in_backward_pass() or compat.replicates_implicitly() or compat.is_loss_parallel(runner.operator):
        return
    raise RuntimeError(
        f"{runner.operator}: got mixed torch.Tensor and DTensor; convert the plain tensors with distribute_tensor or "
        "DTensor.from_local first"
    )


def _change_view(mode: Mode, runner: Runner, args: Any, kwargs: dict[str, Any]) -> Any:
    """Such as `squeeze_`."""
    if runner.name not in _CHANGING_VIEWS:
        return NotImplemented
    overload = "int" if runner.name == "transpose" else runner.schema.overload_name or "default"
    plain = getattr(getattr(torch.ops.aten, runner.name), overload)
    compat.become(args[0], run(mode, plain, args, kwargs))
    return args[0]


def _unscale(
    operator: Operator, sharded: Sequence[DTensor], gradients: list[Tensor], flag: Tensor, scale: Tensor
) -> None:
    """A gradient scaler's check, whose flag all the ranks must share."""
    operator(list(map(compat.local, gradients)), compat.local(flag), compat.local(scale))
    for mesh in dict.fromkeys(x.device_mesh for x in sharded):
        for group in mesh.get_all_groups():
            dist.all_reduce(compat.local(flag), dist.ReduceOp.MAX, group)
