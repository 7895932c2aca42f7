"""Messages between the ranks of a group. They go from rank to rank under their own tag, so on gloo another thread may
run the group's collectives meanwhile."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_TAG = 0x1A57B18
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


class Link:
    """Every rank must start the same exchanges in the same order."""

    def __init__(self, group: Any, device: torch.device) -> None:
        self.group, self.rank, self.ranks = group, dist.get_rank(group), dist.get_world_size(group)
        self.peers = [(self.rank + turn) % self.ranks for turn in range(1, self.ranks)]
        backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
        if backends.get(device.type) == "gloo":  # which sends from the host only
            device = torch.device("cpu")
        elif device.type not in backends:
            device = torch.empty(0, device=next(iter(backends))).device
        self.device, self.is_gloo = device, backends[device.type] == "gloo"

    def start(self, outgoing: Messages, incoming: Messages) -> Callable[[], None]:
        """Start to send and receive, and return what waits for the end."""
        messages, staged = [], []
        for peer in self.peers:
            for call, tensors in ((dist.irecv, incoming[peer]), (dist.isend, outgoing[peer])):
                for x in filter(Tensor.numel, tensors):
                    sent = x.to(self.device) if call is dist.isend else x
                    if sent.device != self.device:
                        staged.append((x, sent := torch.empty_like(x, device=self.device)))
                    data = sent.view(-1).view(torch.uint8)
                    messages.append(dist.P2POp(call, data, group=self.group, tag=_TAG, group_peer=peer))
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
        self.start({peer: [table[self.rank]] for peer in self.peers}, {peer: [table[peer]] for peer in self.peers})()
        return table.tolist()

    def swap(self, outgoing: Mapping[int, Tensor]) -> dict[int, Tensor]:
        """Send each peer a vector of any length, and return theirs."""
        lengths = {peer: torch.tensor([[len(x)], [0]], device=self.device) for peer, x in outgoing.items()}
        self.start({peer: [x[0]] for peer, x in lengths.items()}, {peer: [x[1]] for peer, x in lengths.items()})()
        incoming = {peer: x.new_empty(int(lengths[peer][1])) for peer, x in outgoing.items()}
        self.start({peer: [x] for peer, x in outgoing.items()}, {peer: [x] for peer, x in incoming.items()})()
        return incoming
