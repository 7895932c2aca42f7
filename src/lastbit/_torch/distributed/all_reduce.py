"""Correctly rounded sums of the ranks' tensors. A rank stacks the slices that it collects, and reduces the stack."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from ..._frameworks.torch import access, dispatch, memory
from ..._operations.reductions import Reduce
from .link import Link
from .rounds import cut, one_ahead, share

# Elements that a rank sums at a time.
_SLICE = 1 << 19


def reduce_across_ranks(link: Link, operation: Reduce, tensor: Tensor) -> None:
    """In place, for a tensor that is not empty and a group of two ranks or more."""
    own = access.without_subclass(tensor.detach(), "the tensor")
    whole_numbers = not (own.is_floating_point() or own.is_complex())
    in_place = access.span(own) and own.is_contiguous() and not (whole_numbers or own.is_inference())
    work = own
    if not (in_place and own.device == link.device):
        work = torch.empty(own.shape, dtype=own.dtype, device=link.device).copy_(access.readable(own))
    overflowed = _reduce_in_place(link, operation, work.view(-1))
    if whole_numbers and any(flag for [flag] in link.gather([overflowed])):
        raise OverflowError(f"an exact sum does not fit in {operation.dtype}; convert the tensor to a wider dtype")
    if work is not own:
        access.write(own, work)


def _reduce_in_place(link: Link, operation: Reduce, vector: Tensor) -> bool:
    """Returns whether this rank met an overflow."""
    vectors = {0: vector}
    rounds = cut(vectors, link.ranks, _SLICE * link.ranks)
    longest = -(-vector.numel() // (len(rounds) * link.ranks))
    buffers = [vector.new_empty(link.ranks * longest) for _ in rounds[:2]]
    overflowed = False

    def arrivals() -> Iterator[Callable[[], Tensor]]:
        for index, slices in enumerate(rounds):
            parts = [piece.of(vectors) for [piece] in slices]
            yield start_stacking(link, parts, buffers[index % 2])

    def reduce(stack: Tensor) -> Tensor:
        nonlocal overflowed
        try:
            return reduce_stack(operation, stack) if stack.numel() else stack[0]
        except OverflowError:  # the other ranks are waiting, so go on to the end
            overflowed = True
            return torch.zeros_like(stack[0])

    share(link, rounds, map(reduce, one_ahead(arrivals())), vectors)
    return overflowed


def start_stacking(link: Link, parts: Sequence[Tensor], buffer: Tensor) -> Callable[[], Tensor]:
    """Start to send each rank its part, a contiguous vector. The function that is returned waits for the parts that all
    have sent to this rank, and gives them as the rows of a matrix in `buffer`."""
    own = parts[link.rank]
    stack = buffer[: link.ranks * own.numel()].view(link.ranks, own.numel())
    stack[link.rank] = own
    wait = link.start({peer: [parts[peer]] for peer in link.peers}, {peer: [stack[peer]] for peer in link.peers})

    def arrived() -> Tensor:
        wait()
        return stack

    return arrived


def reduce_stack(operation: Reduce, stack: Tensor) -> Tensor:
    """Down the rows of a contiguous matrix, of which there are at least two."""
    if stack.is_cpu and stack.is_floating_point() and stack.itemsize <= 4:
        from ..._engines.cpu import column_sum

        return memory.from_numpy(column_sum.reduce_stack(operation.name, memory.to_numpy(stack)))
    return dispatch.run(operation, [stack])
