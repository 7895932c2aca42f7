"""An all-reduce that is correctly rounded, and its hook for DistributedDataParallel."""

from functools import partial
from typing import Any, Literal

import torch
import torch.distributed as dist

from .._api.arguments import choice
from .._api.reductions import result_dtype
from .._frameworks import framework_named
from .._frameworks.torch import access, memory, unseen
from .._operations.reductions import Reduce
from .._torch.distributed.all_reduce import reduce_across_ranks
from .._torch.distributed.link import Link, finished

# DistributedDataParallel checks a hook's annotations, and a torch that was built without it has no such class.
_Bucket: Any = getattr(dist, "GradBucket", Any)


@torch.compiler.disable
def all_reduce(tensor: torch.Tensor, op: Literal["sum", "mean"] = "sum", group: Any = None) -> torch.Tensor:
    """Replace `tensor`, on every rank of `group`, by the correctly rounded sum or mean of them all, and return it.

    The result is `lastbit.sum` or `lastbit.mean` of the stacked tensors, in their own dtype, so the order of the ranks
    cannot change it. As in `torch.distributed.all_reduce`, all ranks must pass one shape and dtype, and autograd does
    not record it. Each rank sends under twice the tensor's size, as in a ring.

    Integers sum exactly, or raise `OverflowError` on every rank and stay as they were.
    """
    operation = _operation(tensor, choice("op", op, ("sum", "mean")))
    if not dist.is_available():
        raise RuntimeError("this torch was built without torch.distributed; install a build that has it")
    ranks = dist.get_world_size(group)
    if ranks < 0:
        raise ValueError("this rank is not in the group; call all_reduce only on the ranks that are")
    if ranks > 1 and tensor.numel():
        work = partial(reduce_across_ranks, Link(group, tensor.device), operation, tensor)
        call = unseen.Call("lastbit.all_reduce", [tensor], {"op": op}, lambda _: tensor, kind="sharded")
        unseen.as_operators(work, lambda: [call])
    return tensor


def _operation(tensor: object, op: str) -> Reduce:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"all_reduce writes into a torch tensor, not a {type(tensor).__name__}")
    if memory.is_dtensor(tensor):
        raise TypeError("all_reduce takes each rank's own tensor; pass x.to_local(), or reduce x with lastbit.sum")
    framework = framework_named("torch")
    dtype = framework.dtype(framework.accept(tensor))
    if dtype.kind == "b" or (op == "mean" and dtype.kind in "iu"):
        raise TypeError(f"a {dtype} tensor cannot hold the {op}; convert it to a float dtype first")
    access.check_replaceable(tensor, "the tensor")
    return Reduce(result_dtype(framework, op, (dtype,), dtype), op, (-2,))


def all_reduce_hook(group: Any, bucket: _Bucket) -> torch.futures.Future[torch.Tensor]:
    """Give `DistributedDataParallel` the correctly rounded mean of the ranks' gradients, whatever its buckets.

    Register it with `model.register_comm_hook(group, all_reduce_hook)`, where a group of None means all ranks.
    """
    gradients = bucket.buffer()
    return finished(all_reduce(gradients, "mean", group), [gradients])
