"""Uniform and normal numbers, from one key and each number's position."""

import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor

from ...._frameworks.torch.dispatch import run
from ...._operations.random_words import RandomWords
from .. import compat


class Part(NamedTuple):
    """One rank's part of a tensor: the whole's shape, and the indices that it holds along each axis, in order."""

    shape: Sequence[int]
    indices: Sequence[Tensor]


class Sharing(NamedTuple):
    """For an operator on DTensors: what turns this rank's key into that of all, and the part that it fills."""

    agree: Callable[[int], int]
    part: Part | None


SHARING: ContextVar[Sharing | None] = ContextVar("sharing", default=None)


def draw_key(generator: torch.Generator | None = None) -> int:
    """One 64-bit draw from torch's CPU generator, or from the one given."""
    with compat.without_modes():
        key = torch.empty((), dtype=torch.int64, device="cpu" if generator is None else generator.device)
        own = int(key.random_(-(2**63), None, generator=generator)) % 2**64
        sharing = SHARING.get()
        return sharing.agree(own) if sharing else own


def rows_of_words(key: int, starts: Tensor, length: int) -> Tensor:
    """int32s. Each stands for the fraction (word + 2**31) / 2**32."""
    with compat.without_modes():
        return run(RandomWords("int32", key, length), [starts])


def below(words: Tensor, share: float) -> Tensor:
    """True for this share of all words, to within 2**-33."""
    count = round(share * 2**32)
    return words <= count - 1 - 2**31 if count else torch.zeros_like(words, dtype=torch.bool)


class Draws:
    """The numbers of `count` elements from position `start` on, which is even. Call one method."""

    def __init__(self, key: int, start: int, count: int, device: torch.device) -> None:
        self._key, self._start, self._count, self._device = key, start, count, device

    def moved(self, distance: int) -> "Draws":
        """Other numbers for the same elements."""
        return Draws(self._key, self._start + distance, self._count, self._device)

    def _words(self, each: int, extra: int = 0) -> Tensor:
        starts = torch.full((1,), self._start * each, dtype=torch.int64, device=self._device)
        return rows_of_words(self._key, starts, (self._count + extra) * each)[0]

    def words(self) -> Tensor:
        return self._words(1)

    def integers(self) -> Tensor:
        """Any int64, from two words."""
        return self._integers()

    def _integers(self, extra: int = 0) -> Tensor:
        words = self._words(2, extra)
        return words.view(torch.int64) if self._count else words.long()  # torch cannot view an empty one

    def uniform(self, dtype: torch.dtype) -> Tensor:
        """Multiples of 2**-24 or of 2**-53, from 0 up to but not including 1."""
        if dtype is torch.float64:
            return (self.integers() >> 11).double().mul_(2.0**-53).add_(0.5)
        return (self.words() >> 8).float().mul_(2.0**-24).add_(0.5)

    def open_uniform(self) -> Tensor:
        """float64s that are neither 0 nor 1."""
        return _inside(self.integers())

    def normal(self, dtype: torch.dtype) -> Tensor:
        """Box and Muller's method: each pair of positions gives a radius and an angle, and gets the two coordinates."""
        if dtype is torch.float64:
            first, turn = _inside(self._integers(self._count % 2)).view(-1, 2).unbind(1)
        else:
            words = self._words(1, self._count % 2).view(-1, 2)
            first, turn = (
                (words[:, 0] & 0x7FFFFFFF).float().add_(0.5).mul_(2.0**-31),
                words[:, 1].float().mul_(2.0**-32),
            )
        radius, angle = first.log().mul_(-2).sqrt(), turn * math.tau
        return torch.stack([angle.cos().mul_(radius), angle.sin().mul_(radius)], 1).view(-1)[: self._count]


def _inside(integers: Tensor) -> Tensor:
    return (integers >> 12).double().add_(0.5).mul_(2.0**-52).add_(0.5)
