"""The private names of torch's DTensor that the mode needs."""

from typing import Any

import torch
from torch import Tensor

from ..compat import Operator

try:
    from torch.distributed._functional_collectives import AsyncCollectiveTensor as Arriving
    from torch.distributed.tensor import DTensor, _api
    from torch.distributed.tensor._dtensor_spec import DTensorSpec as Spec
    from torch.distributed.tensor._dtensor_spec import TensorMeta
    from torch.distributed.tensor._redistribute import Redistribute
    from torch.distributed.tensor.parallel.loss import customized_loss_ops as _OF_LOSSES
    from torch.distributed.tensor.placement_types import _StridedShard as StridedShard  # noqa: F401

    _DISPATCHER = DTensor._op_dispatcher
    _HANDLERS = _DISPATCHER._custom_op_handlers
    mark_as_alias = torch._functionalize_unsafe_set
    _graph_task = torch._C._current_graph_task_id
    # The classes of the nodes that autograd records for `from_local`, `to_local` and `redistribute`.
    _FUNCTIONS: list[Any] = [_api._FromTorchTensor, _api._ToTorchTensor, Redistribute]
    _CONVERSIONS = tuple(function._backward_cls for function in _FUNCTIONS)
    TO_LOCAL = _api._ToTorchTensor._backward_cls
    _api._dtensor_init_helper  # noqa: B018
except (AttributeError, ImportError) as error:
    raise ImportError(
        f"torch {torch.__version__} lacks a name that lastbit needs ({error}); upgrade lastbit, or use torch 2.13"
    ) from error

# An object, and the name of its attribute. It makes the results of `torch.distributed.tensor.rand` and the like.
FACTORY = _api, "_dtensor_init_helper"


def local(x: Tensor) -> Tensor:
    """This rank's part, once any collective has filled it. A plain tensor is its own part."""
    part = x._local_tensor if isinstance(x, DTensor) else x
    return part.trigger_wait() if type(part) is Arriving else part


def spec(mesh: Any, placements: tuple[Any, ...], shape: torch.Size, strides: Any, dtype: torch.dtype) -> Spec:
    return Spec(mesh, placements, TensorMeta(shape, strides, dtype))


def wrap(part: Tensor, described: Spec) -> DTensor:
    return DTensor(part, described, requires_grad=False)


def become(x: DTensor, other: DTensor) -> None:
    """Give a DTensor another's shape, placements and memory."""
    x.data = other
    x._spec = other._spec
    x._local_tensor = other._local_tensor


def is_conversion(node: Any) -> bool:
    """Whether it only hands gradients on. FSDP2 puts such a node on the inputs of each module that it wraps."""
    return isinstance(node, _CONVERSIONS) or type(node).__name__ == "RegisterPostBackwardFunctionBackward"


def converted(node: Any, gradient: Tensor) -> Tensor:
    """What such a node makes of one gradient."""
    return node.apply(gradient)[0] if isinstance(node, _CONVERSIONS) else gradient


def is_of_a_shard(node: Any) -> bool:
    """For the node of a `to_local`: whether it gave the ranks different tensors."""
    described = node.dtensor_spec
    return any(
        not cut.is_replicate() and size > 1
        for cut, size in zip(described.placements, described.mesh.shape, strict=True)
    )


def in_backward_pass() -> bool:
    return _graph_task() != -1


def replicates_implicitly() -> bool:
    return _DISPATCHER._allow_implicit_replication


def is_loss_parallel(operator: Operator) -> bool:
    """Whether it is one of the operators that `loss_parallel()` changes, inside such a block."""
    return operator in _HANDLERS and operator in _OF_LOSSES
