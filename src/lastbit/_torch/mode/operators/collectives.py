"""torch.distributed's collectives. A sum or mean of floats is correctly rounded, before the call returns."""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ...._frameworks.torch import access
from ...._operations.reductions import Reduce
from ...distributed.all_reduce import reduce_across_ranks, reduce_stack, start_stacking
from ...distributed.link import Link, finished
from .. import compat
from ..table import NotCovered, exact, rounded
from .common import dtype_name, positive_zeros
from .narrowing import converting, of_out

# Those that only move values
exact(
    "c10d::broadcast_ c10d::allgather_ c10d::_allgather_base_ c10d::allgather_coalesced_ "
    "c10d::allgather_into_tensor_coalesced_ c10d::gather_ c10d::scatter_ c10d::alltoall_ c10d::alltoall_base_ "
    "c10d::send c10d::recv_ c10d::recv_any_source_ c10d::barrier c10d::monitored_barrier_ "
    "_c10d_functional::broadcast _c10d_functional::broadcast_ _c10d_functional::all_gather_into_tensor "
    "_c10d_functional::all_gather_into_tensor_out _c10d_functional::all_gather_into_tensor_coalesced "
    "_c10d_functional::all_to_all_single _c10d_functional::isend _c10d_functional::irecv "
    "_c10d_functional::batch_p2p_ops _c10d_functional::wait_tensor _c10d_functional::_wrap_tensor_autograd "
    "_dtensor::shard_dim_alltoall fsdp::all_gather_copy_in fsdp::_all_gather_copy_out_ fsdp::split_with_sizes_copy "
    "fsdp::copy_ fsdp::record_grad_output_stream"
)
converting("fsdp::chunk_cat fsdp::chunk_cat_mixed_dtype", of_out)
# The functional forms call the others.
rounded(
    "_c10d_functional::all_reduce _c10d_functional::all_reduce_ _c10d_functional::all_reduce_coalesced "
    "_c10d_functional::all_reduce_coalesced_ _c10d_functional::reduce_scatter_tensor "
    "_c10d_functional::reduce_scatter_tensor_out _c10d_functional::reduce_scatter_tensor_coalesced",
    in_mode=True,
    takes_operator=True,
    every_form=True,
    complex=True,
)(compat.run_composite)

_REDUCTIONS = {"SUM": "sum", "AVG": "mean", "MAX": "amax", "MIN": "amin"}


def _unbox(group: Any, op: Any) -> tuple[Any, str]:
    """The group and the name of the reduction, from the forms that they take in the dispatcher."""
    name = dist.ReduceOp.RedOpType(op.op()).name
    if name not in _REDUCTIONS:
        raise NotCovered(f"with ReduceOp.{name}")
    return dist.ProcessGroup.unbox(group), _REDUCTIONS[name]


def _finished(tensors: Sequence[Tensor]) -> Any:
    return compat.work_from_future(finished(list(tensors), tensors)).boxed()


def _combine(group: Any, name: str, parts: Sequence[Tensor], out: Tensor | None) -> None:
    """Send each rank its part, and reduce into `out` the parts that all have sent to this one."""
    link = Link(group, parts[0].device)
    own = parts[link.rank]
    if len(parts) != link.ranks or (out is not None and (out.numel(), out.dtype) != (own.numel(), own.dtype)):
        raise ValueError("the input must have a part for each rank, and the output must be like this rank's part")
    vectors = [access.readable(part).contiguous().view(-1) for part in parts]
    stack = start_stacking(link, vectors, own.new_empty(link.ranks * own.numel()))()
    if out is None or not out.numel():
        return
    if name in ("sum", "mean"):
        result = reduce_stack(Reduce(dtype_name(own.dtype), name, (-2,)), stack) if link.peers else stack
    else:
        result = positive_zeros(getattr(stack, name)(0))
    access.write(out, result.view(out.shape))


@rounded("c10d::allreduce_coalesced_")
def _all_reduce_each(tensors: list[Tensor], group: Any, op: Any, *_: Any, **__: Any) -> Any:
    group, name = _unbox(group, op)
    for x in tensors:
        if name not in ("sum", "mean"):
            _combine(group, name, [x] * group.size(), x)
        elif group.size() > 1 and x.numel():
            reduce_across_ranks(Link(group, x.device), Reduce(dtype_name(x.dtype), name, (-2,)), x)
    return _finished(tensors)


def _only(tensors: Sequence[Any]) -> Any:
    if len(tensors) != 1:
        raise NotCovered("on several tensors of one rank")
    return tensors[0]


@rounded("c10d::allreduce_")
def _all_reduce(tensors: list[Tensor], group: Any, op: Any, *_: Any, **__: Any) -> Any:
    return tensors, _all_reduce_each([_only(tensors)], group, op)


@rounded("c10d::reduce_")
def _reduce(tensors: list[Tensor], group: Any, op: Any, root: int, *_: Any, **__: Any) -> Any:
    group, name = _unbox(group, op)
    x = _only(tensors)
    if not 0 <= root < group.size():
        raise ValueError(f"the destination is {root}, in a group of {group.size()} ranks")
    parts = [x if rank == root else x.new_empty(0) for rank in range(group.size())]
    _combine(group, name, parts, x if group.rank() == root else None)
    return _finished(tensors)


@rounded("c10d::reduce_scatter_")
def _reduce_scatter(outs: list[Tensor], inputs: list[list[Tensor]], group: Any, op: Any, *_: Any, **__: Any) -> Any:
    _combine(*_unbox(group, op), _only(inputs), _only(outs))
    return outs, _finished(outs)


@rounded("c10d::reduce_scatter_tensor_coalesced_")
def _reduce_scatter_each(outs: list[Tensor], inputs: list[Tensor], group: Any, op: Any, *_: Any, **__: Any) -> Any:
    group, name = _unbox(group, op)
    for out, x in zip(outs, inputs, strict=True):
        _combine(group, name, x.reshape(group.size(), out.numel()).unbind(), out)
    return _finished(outs)


@rounded("c10d::_reduce_scatter_base_")
def _reduce_scatter_tensor(out: Tensor, x: Tensor, group: Any, op: Any, *_: Any, **__: Any) -> Any:
    return out, _reduce_scatter_each([out], [x], group, op)
