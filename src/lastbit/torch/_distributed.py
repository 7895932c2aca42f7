"""An all-reduce that is correctly rounded. Each rank collects one slice from all the others, and returns its sum."""

from typing import Any

import torch
import torch.distributed as dist

from .._api.arguments import choice
from .._api.reductions import result_dtype
from .._frameworks import framework_named
from .._frameworks.torch import access, memory, operations
from .._operations.reductions import Reduce

# Elements that a rank sums at a time. This bounds the buffers, and lets one slice travel while another is summed.
_SLICE = 1 << 19
# Keeps these messages apart from any that the caller has under way.
_TAG = 0x1A57B17
# DistributedDataParallel checks a hook's annotations, and a torch that was built without it has no such class.
_Bucket: Any = getattr(dist, "GradBucket", Any)


@torch.compiler.disable
def all_reduce(tensor: Any, op: str = "sum", group: Any = None) -> Any:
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
    if ranks == 1 or not tensor.numel():
        return tensor
    own = access.without_subclass(tensor.detach(), "the tensor")
    whole_numbers = not (own.is_floating_point() or own.is_complex())
    device = torch.device("cpu") if dist.get_backend(group) == "gloo" else own.device  # gloo sends from the host only
    in_place = access.span(own) and own.is_contiguous() and not (whole_numbers or own.is_inference())
    work = own
    if not (in_place and own.device == device):
        work = torch.empty(own.shape, dtype=own.dtype, device=device).copy_(access.readable(own))
    flat = work.view(-1)
    even = len(flat) - len(flat) % ranks
    buckets = list(flat[:even].split(_SLICE * ranks)) if even else []
    if even < len(flat):
        buckets.append(torch.cat([flat[even:], flat.new_zeros(even + ranks - len(flat))]))
    overflowed = _exchange(operation, buckets, ranks, group)
    if whole_numbers:
        anywhere = torch.tensor(int(overflowed), device=device)
        dist.all_reduce(anywhere, dist.ReduceOp.MAX, group)
        if anywhere:
            raise OverflowError(f"an exact sum does not fit in {operation.dtype}; convert the tensor to a wider dtype")
    flat[even:] = buckets[-1][: len(flat) - even]
    if work is not own:
        access.write(own, work)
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
    access.check_replaceable(tensor, "the tensor")
    return Reduce(result_dtype(framework, op, (dtype,), dtype), op, (-2,))


def _exchange(operation: Reduce, buckets: list[Any], ranks: int, group: Any) -> bool:
    """Reduce each bucket in place, and say whether this rank met an overflow."""
    rank = dist.get_rank(group)
    peers = [(rank + turn) % ranks for turn in range(1, ranks)]
    buffers = [torch.empty_like(bucket) for bucket in buckets[:2]]

    def swap(outgoing: Any, incoming: Any) -> list[Any]:
        """Start to send each peer its row of one, and to receive its row of the other. As bytes, any dtype travels."""
        messages = [
            dist.P2POp(call, rows[peer].view(torch.uint8), group=group, tag=_TAG, group_peer=peer)
            for peer in peers
            for call, rows in ((dist.irecv, incoming), (dist.isend, outgoing))
        ]
        return dist.batch_isend_irecv(messages)

    def collect(index: int) -> tuple[Any, Any, list[Any]]:
        slices = buckets[index].view(ranks, -1)
        stack = buffers[index % 2][: slices.numel()].view(ranks, -1)
        stack[rank] = slices[rank]
        return slices, stack, swap(slices, stack)

    overflowed, coming = False, collect(0)
    returning: list[Any] = []
    for index in range(len(buckets)):
        slices, stack, arrivals = coming
        _wait(arrivals)
        if index + 1 < len(buckets):
            coming = collect(index + 1)
        try:
            slices[rank] = _reduced(operation, stack)
        except OverflowError:  # the other ranks are waiting, so go on to the end
            overflowed = True
        _wait(returning)
        returning = swap([slices[rank]] * ranks, slices)
    _wait(returning)
    return overflowed


def _wait(messages: list[Any]) -> None:
    for message in messages:
        message.wait()


def _reduced(operation: Reduce, stack: Any) -> Any:
    if stack.is_cpu and stack.is_floating_point() and stack.itemsize <= 4:
        from .._engines.cpu.column_sum import reduce_stack

        return memory.from_numpy(reduce_stack(operation.name, memory.to_numpy(stack)))
    return operations.run(operation, [stack])


def all_reduce_hook(group: Any, bucket: _Bucket) -> torch.futures.Future[torch.Tensor]:
    """Give `DistributedDataParallel` the correctly rounded mean of the ranks' gradients, whatever its buckets.

    Register it with `model.register_comm_hook(group, all_reduce_hook)`, where a group of None means all ranks.
    """
    gradients = bucket.buffer()
    done = torch.futures.Future(devices=None if gradients.device.type == "cpu" else [gradients.device])
    done.set_result(all_reduce(gradients, "mean", group))
    return done
