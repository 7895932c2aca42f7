"""The collectives by which the ranks that share a DTensor's rows exchange partial results. Only tensors travel.

Floats on NVIDIA GPUs:
- A reduction gathers 32 to 64 bytes for each result. Two all-reduces of integers then settle any result in doubt: about
  100 bytes for each float32 sum, and up to 1.7 kB for a float64 variance. The host reads nothing back.
- `matmul` and `segment_sum` redistribute their elements instead, so that each rank sums whole rows for a part of the
  result. So does a reduction with 4,096 results or more, if its rows are smaller than those messages. Each rank then
  holds one operand of a `matmul` whole, along the mesh dimension that cut the summed axis.
- In their first reduction the ranks ask each other whether all have a working Triton. If one has not, all go by way of
  the host, with a warning.

On CPUs, and for integers and complex numbers:
- A reduction or a `matmul` gathers 24 bytes for each result, twice that for `var` and `std`, and more for a sum that
  two float64s cannot hold.
- `segment_sum` gathers a few float64 rows for each id that a rank holds.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from ..._engines.cpu.partial_words import from_words, to_words
from ..._operations.splitting import Partial
from . import gpu_queue


def merge_all(partials: Iterable[Partial]) -> Partial:
    return reduce(lambda a, b: a.merge(b), partials)


class Ranks(NamedTuple):
    """Those that differ from this one only along some dimensions of a mesh. It is the GPU engine's `Ranks`."""

    mesh: Any
    dimensions: tuple[int, ...]

    @property
    def size(self) -> int:
        return int(np.prod([self.mesh.size(dimension) for dimension in self.dimensions]))

    def gather(self, own: Any, out: Any) -> None:
        out[0] = own
        count = 1
        for dimension in self.dimensions:
            rows = out[: count * self.mesh.size(dimension)]
            dist.all_gather(list(rows.split(count)), out[:count].clone(), self.mesh.get_group(dimension))
            count = len(rows)

    def _reduce(self, x: Any, how: Any) -> None:
        for dimension in self.dimensions:
            dist.all_reduce(x, how, self.mesh.get_group(dimension))

    def add(self, x: Any) -> None:
        self._reduce(x, dist.ReduceOp.SUM)

    def maximize(self, x: Any) -> None:
        self._reduce(x, dist.ReduceOp.MAX)

    def pool(self, share: Callable[[], Partial], device: Any) -> Partial:
        """The merger of partials that are found on the host.

        Every rank merges the same sums in the same order, so all agree on whether rough ones are enough. If one refuses
        its values, as for an id out of range, all raise its error rather than wait for it.
        """
        try:
            own = share()
            refusal = b""
        except ValueError as error:
            own = None
            refusal = str(error).encode()
        if own is not None and not self.dimensions:
            return own
        words = np.frombuffer(refusal, np.uint8).astype(np.int64) if own is None else to_words(own)
        sizes = self._gather_words(np.array([len(words), own is None], np.int64), device)
        gathered = self._gather_words(np.pad(words, (0, sizes[:, 0].max() - len(words))), device)
        for (size, refused), row in zip(sizes, gathered, strict=True):
            if refused:
                raise ValueError(row[:size].astype(np.uint8).tobytes().decode())
        assert own is not None
        return merge_all(from_words(row, own) for row in gathered)

    def _gather_words(self, words: np.ndarray, device: Any) -> np.ndarray:
        out = torch.empty((self.size, len(words)), dtype=torch.int64, device=device)
        self.gather(torch.from_numpy(words), out)
        return out.numpy(force=True)


def all_have_kernels(groups: tuple[Ranks, ...], device: Any) -> bool:
    """Whether every rank can run the GPU engine. They must take one route, so they ask each other, once."""
    return (device.type == "cuda" or gpu_queue.available(device.type)) and _agree_on_kernels(groups, device)


@lru_cache(maxsize=256)
def _agree_on_kernels(groups: tuple[Ranks, ...], device: Any) -> bool:
    failed = torch.tensor([not gpu_queue.can_compile(device)], dtype=torch.uint8, device=device)
    for ranks in groups:
        ranks.maximize(failed)
    return not failed.item()
