"""Messages between the ranks of a group. They go from rank to rank under their own tag, so on gloo another thread may
run the group's collectives meanwhile."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

# These keep our messages apart from any that the caller has under way, and a background thread's from the caller's.
_TAG = 0x1A57B17
_BACKGROUND_TAG = 0x1A57B18

T = TypeVar("T")
Messages = Mapping[int, Sequence[Tensor]]
"""For each peer, contiguous tensors."""


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RuntimeError(
            "a rank has died, or did not take part within the group's timeout; the sums are now "
            f"incomplete, so restart from a checkpoint without stepping. The backend said: {error}"
        ) from error


def finished(result: T, tensors: Sequence[Tensor]) -> Future[T]:
    """A future that already has its result, which holds these tensors."""
    future: Future[T] = Future(devices=list({x.device for x in tensors if not x.is_cpu}) or None)
    future.set_result(result)
    return future


class Link:
    """Every rank must start the same exchanges in the same order. Those of `background` links have their own order.

    Attributes:
        device: Where the messages for tensors of the given device must lie.
    """

    def __init__(self, group: "dist.ProcessGroup | None", device: torch.device, background: bool = False) -> None:
        self.group = group
        self.rank = dist.get_rank(group)
        self.ranks = dist.get_world_size(group)
        self.peers = [(self.rank + turn) % self.ranks for turn in range(1, self.ranks)]
        self._tag = _BACKGROUND_TAG if background else _TAG
        backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
        if backends.get(device.type) == "gloo":  # which sends from the host only
            device = torch.device("cpu")
        elif device.type not in backends:
            device = torch.empty(0, device=next(iter(backends))).device
        self.device = device
        self.is_gloo = backends[device.type] == "gloo"

    def _message(self, call: Callable[..., object], x: Tensor, peer: int) -> "dist.P2POp":
        """As bytes, any dtype travels."""
        return dist.P2POp(call, x.view(-1).view(torch.uint8), group=self.group, tag=self._tag, group_peer=peer)

    def start(self, outgoing: Messages, incoming: Messages) -> Callable[[], None]:
        """Start to send and receive, and return what waits for the end."""
        messages = []
        staged = []
        for peer in self.peers:
            for x in filter(Tensor.numel, incoming[peer]):
                received = x
                if x.device != self.device:
                    received = torch.empty_like(x, device=self.device)
                    staged.append((x, received))
                messages.append(self._message(dist.irecv, received, peer))
            for x in filter(Tensor.numel, outgoing[peer]):
                messages.append(self._message(dist.isend, x.to(self.device), peer))
        with _explained():
            requests = dist.batch_isend_irecv(messages) if messages else []

        def wait(held: object = messages) -> None:  # the tensors must outlive their requests
            with _explained():
                for request in requests:
                    request.wait()
            for x, received in staged:
                x.copy_(received)

        return wait

    def gather(self, words: Sequence[int]) -> list[list[int]]:
        """Each rank's 64-bit words. All bring as many."""
        table = torch.tensor([list(words)] * self.ranks, dtype=torch.int64, device=self.device)
        self._trade(dict.fromkeys(self.peers, table[self.rank]), {peer: table[peer] for peer in self.peers})
        return table.tolist()

    def swap(self, outgoing: Mapping[int, Tensor]) -> dict[int, Tensor]:
        """Send each peer a vector of any length, and return theirs."""
        own_lengths = {peer: torch.tensor([len(x)], device=self.device) for peer, x in outgoing.items()}
        lengths = {peer: torch.empty_like(x) for peer, x in own_lengths.items()}
        self._trade(own_lengths, lengths)
        incoming = {peer: x.new_empty(int(lengths[peer])) for peer, x in outgoing.items()}
        self._trade(outgoing, incoming)
        return incoming

    def _trade(self, outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor]) -> None:
        """One message to each peer, and one from each."""
        wait = self.start({peer: [x] for peer, x in outgoing.items()}, {peer: [x] for peer, x in incoming.items()})
        wait()
