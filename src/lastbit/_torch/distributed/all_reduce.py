"""The messages of `all_reduce`. Each rank collects one slice from all the others, and returns its sum."""

from typing import Any

import torch
import torch.distributed as dist

from ..._frameworks.torch import access, dispatch, memory
from ..._operations.reductions import Reduce

# Elements that a rank sums at a time. This bounds the buffers, and lets one slice travel while another is summed.
_SLICE = 1 << 19
# Keeps these messages apart from any that the caller has under way.
_TAG = 0x1A57B17


def reduce_across_ranks(operation: Reduce, tensor: Any, ranks: int, group: Any) -> None:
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
            slices[rank] = reduce_stack(operation, stack)
        except OverflowError:  # the other ranks are waiting, so go on to the end
            overflowed = True
        _wait(returning)
        returning = swap([slices[rank]] * ranks, slices)
    _wait(returning)
    return overflowed


def _wait(messages: list[Any]) -> None:
    for message in messages:
        message.wait()


def reduce_stack(operation: Reduce, stack: Any) -> Any:
    """Down the rows of a contiguous matrix, of which there are at least two."""
    if stack.is_cpu and stack.is_floating_point() and stack.itemsize <= 4:
        from ..._engines.cpu import column_sum

        return memory.from_numpy(column_sum.reduce_stack(operation.name, memory.to_numpy(stack)))
    return dispatch.run(operation, [stack])
