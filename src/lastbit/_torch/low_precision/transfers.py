"""Copies tensors to float32, and rounds them back. On the CPU, those of one size go through a kernel together."""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._engines.cpu.memory import address, new_array
from ..._frameworks.torch import access, operations, unseen
from ..._operations.rounding import Cast

NARROW = {torch.bfloat16: "bfloat16", torch.float16: "float16"}
# A smaller tensor is widened by torch, in less time than a call of the kernel takes.
_LEAST = 1 << 15

Noise = tuple[int, int, int]
"""A key's two words, and the index of a tensor's first element."""


def is_simple(x: Tensor) -> bool:
    return type(x) in access.PLAIN and x.is_cpu and x.layout is torch.strided and x.is_contiguous()


class _Pair(NamedTuple):
    """A 16-bit tensor and a float32 one, which are held until a kernel has used their addresses."""

    narrow: Tensor
    wide: Tensor
    narrow_address: int
    wide_address: int


class Transfers:
    """A result holds its values only after `finish`.

    Copies of up to `largest` elements reuse memory, since fresh memory costs more in page faults than filling it does.
    """

    def __init__(self, largest: int) -> None:
        self._largest = largest  # pages that are never touched take no memory
        self._buffers: list[np.ndarray] = []
        self._users: list[weakref.ref[np.ndarray]] = []  # each dies with the last tensor on its buffer
        self._waiting: dict[tuple[int, Noise | None], list[_Pair]] = defaultdict(list)

    def widen(self, x: Tensor) -> Tensor:
        """A float32 copy."""
        size = x.numel()
        if not (size >= _LEAST and x.dtype in NARROW and is_simple(x) and (found := access.span(x))):
            return x.to(torch.float32, copy=True)
        array = self._room(size, tuple(x.shape))
        wide = torch.from_numpy(array)
        self._waiting[size, None].append(_Pair(x, wide, found[0], address(array)))
        return wide

    def _room(self, size: int, shape: tuple[int, ...]) -> np.ndarray:
        if size > self._largest:
            return new_array(shape, np.dtype(np.float32))
        index = next((index for index, user in enumerate(self._users) if user() is None), len(self._users))
        if index == len(self._buffers):
            self._buffers.append(new_array((self._largest,), np.dtype(np.float32)))
        array = self._buffers[index][:size].reshape(shape)
        self._users[index : index + 1] = [weakref.ref(array)]
        return array

    def round_into(self, target: Tensor, x: Tensor, noise: Noise) -> Tensor:
        """Write what `stochastic_cast` gives for a float32 tensor of the same shape."""
        if is_simple(target) and (found := access.spans_alike([target, x], (2, 4))):
            (target_start, _, start, _), _ = found
            self._waiting[x.numel(), noise].append(_Pair(target, x, target_start, start))
            torch.autograd.graph.increment_version(target)
        else:
            cast = Cast(NARROW[target.dtype], "float32", "stochastic", False, "philox")
            *key, offset = noise
            words = torch.tensor([*key, offset & 0xFFFFFFFF, offset >> 32], device="cpu")
            access.write(target, operations.apply(cast, x.detach(), words))
        return target

    def finish(self) -> None:
        unseen.as_operators(self._move_all, self._calls)

    def _calls(self) -> Iterator[unseen.Call]:
        """The waiting copies, as a log of operators shows them."""
        for (_, noise), pairs in self._waiting.items():
            for pair in pairs:
                source, target = (pair.narrow, pair.wide) if noise is None else (pair.wide, pair.narrow)
                yield unseen.Call("lastbit.cast", [source], {"noise": noise}, partial(lambda x, _: x, target))

    def _move_all(self) -> None:
        while self._waiting:
            from ..._engines.cpu import copies

            (size, noise), pairs = self._waiting.popitem()
            for start in range(0, len(pairs), copies.MOST):
                some = pairs[start : start + copies.MOST]
                dtypes = tuple(NARROW[pair.narrow.dtype] for pair in some)
                addresses = [place for pair in some for place in (pair.narrow_address, pair.wide_address)]
                copies.move(dtypes, addresses, size, noise)
