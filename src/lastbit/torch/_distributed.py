"""An all-reduce that is correctly rounded. Each rank collects one slice from all the others, and returns its sum."""

from typing import Any

import torch
import torch.distributed as dist

from .._arguments import choice
from .._frameworks import framework_named
from .._frameworks.torch import memory, operations
from .._operations.reductions import Reduce
from .._reduce import result_dtype

# Elements that a rank sums at a time. This bounds the buffers, and lets one slice travel while another is summed.
_SLICE = 1 << 19


@torch.compiler.disable
def all_reduce(tensor: Any, op: str = "sum", group: Any = None) -> Any:
    """Replace `tensor`, on every rank of `group`, by the correctly rounded sum or mean of them all, and return it.

    The result is `lastbit.sum` or `lastbit.mean` of the stacked tensors, in their own dtype, so the order of the ranks
    cannot change it. As in `torch.distributed.all_reduce`, all ranks must pass one shape and dtype, and autograd does
    not record it. Each rank sends under twice the tensor's size, as in a ring.

    Integers sum exactly, or raise `OverflowError` on every rank and stay as they were.
    """
    operation = _operation(tensor, choice("op", op, ("sum", "mean")))
    ranks = dist.get_world_size(group)
    if ranks < 0:
        raise ValueError("this rank is not in the group; call all_reduce only on the ranks that are")
    if ranks == 1 or not tensor.numel():
        return tensor
    own = tensor.detach()
    whole_numbers = not (own.is_floating_point() or own.is_complex())
    in_place = own.is_contiguous() and not (whole_numbers or own.is_conj() or own.is_neg())
    work = own if in_place else torch.empty(own.shape, dtype=own.dtype, device=own.device).copy_(own)
    flat = work.view(-1)
    even = len(flat) - len(flat) % ranks
    buckets = list(flat[:even].split(_SLICE * ranks)) if even else []
    if even < len(flat):
        buckets.append(torch.cat([flat[even:], flat.new_zeros(even + ranks - len(flat))]))
    overflowed = _exchange(operation, buckets, ranks, group)
    if whole_numbers:
        anywhere = torch.tensor(int(overflowed), device=own.device)
        dist.all_reduce(anywhere, dist.ReduceOp.MAX, group)
        if anywhere:
            raise OverflowError(f"an exact sum does not fit in {operation.dtype}; convert the tensor to a wider dtype")
    flat[even:] = buckets[-1][: len(flat) - even]
    if not in_place:
        own.copy_(work)
    return tensor


def _operation(tensor: Any, op: str) -> Reduce:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"all_reduce writes into a torch tensor, not a {type(tensor).__name__}")
    if memory.is_dtensor(tensor):
        raise TypeError("all_reduce takes each rank's own tensor; pass x.to_local(), or reduce x with lastbit.sum")
    framework = framework_named("torch")
    dtype = framework.dtype(framework.accept(tensor))
    if dtype.kind == "b" or (op == "mean" and dtype.kind in "iu"):
        raise TypeError(f"a {dtype} tensor cannot hold the {op}; convert it to a float dtype first")
    if any(stride == 0 and length > 1 for stride, length in zip(tensor.stride(), tensor.shape, strict=True)):
        raise ValueError("this tensor is expanded, so its elements share memory; pass its .clone()")
    return Reduce(result_dtype(framework, op, (dtype,), dtype), op, (-2,))


def _exchange(operation: Reduce, buckets: list[Any], ranks: int, group: Any) -> bool:
    """Reduce each bucket in place, and say whether this rank met an overflow. Bytes travel, so any dtype can."""

    def collect(bucket: Any) -> tuple[Any, Any]:
        slices = torch.empty_like(bucket)
        return slices, dist.all_to_all_single(_bytes(slices), _bytes(bucket), group=group, async_op=True)

    overflowed, returning, coming = False, None, collect(buckets[0])
    for index, bucket in enumerate(buckets):
        slices, arrival = coming
        arrival.wait()
        if index + 1 < len(buckets):
            coming = collect(buckets[index + 1])
        try:
            result = operations.run(operation, [slices.view(ranks, -1)])
        except OverflowError:  # the other ranks are waiting, so go on to the end
            overflowed, result = True, slices.view(ranks, -1)[0]
        if returning is not None:
            returning.wait()
        returning = dist.all_gather(list(_bytes(bucket).view(ranks, -1)), _bytes(result), group, async_op=True)
    assert returning is not None
    returning.wait()
    return overflowed


def _bytes(x: Any) -> Any:
    return x.view(torch.uint8)


def all_reduce_hook(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Give `DistributedDataParallel` the correctly rounded mean of the ranks' gradients, whatever its buckets.

    Register it with `model.register_comm_hook(group, all_reduce_hook)`, where a group of None means all ranks.
    """
    gradients = bucket.buffer()
    done = torch.futures.Future(devices=None if gradients.device.type == "cpu" else [gradients.device])
    done.set_result(all_reduce(gradients, "mean", group))
    return done
