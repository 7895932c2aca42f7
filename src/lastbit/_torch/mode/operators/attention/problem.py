"""The operands of attention, and how they are cut into blocks."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from ..random import below, rows_of_words


class Block(NamedTuple):
    """Some queries and some keys."""

    rows: slice
    columns: slice


class Part(NamedTuple):
    """Some heads, and their places among all the queries and all the keys."""

    problem: "Problem"
    of_queries: tuple[slice, ...]
    of_keys: tuple[slice, ...]


def cuts(length: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


@dataclass(slots=True)
class Problem:
    """The keys and values have the queries' leading axes, except that a group of heads of queries may share one of
    theirs.

    Attributes:
        draw: Dropout's key, or its whole mask.
        first_head: How many heads of queries come before these, if this is a part.
    """

    queries: Tensor
    keys: Tensor
    values: Tensor
    mask: Tensor | None
    causal: bool
    scale: float
    dropout: float
    draw: int | Tensor
    first_head: int = 0

    @property
    def rows(self) -> int:
        return self.queries.shape[-2]

    @property
    def columns(self) -> int:
        return self.keys.shape[-2]

    @property
    def heads(self) -> int:
        """Of queries, in the whole batch."""
        return math.prod(self.queries.shape[:-2])

    @property
    def group(self) -> int:
        return self.queries.shape[-3] // self.keys.shape[-3] if self.keys.ndim > 2 else 1

    def block_of(self, rows: slice) -> Block:
        """With the keys that any of these queries may see."""
        return Block(rows, slice(0, min(rows.stop, self.columns) if self.causal else self.columns))

    def mask_of(self, block: Block) -> Tensor | None:
        if self.mask is None:
            return None
        return self.mask.expand(*self.mask.shape[:-2], self.rows, self.columns)[..., block.rows, block.columns]

    def kept(self, block: Block) -> Tensor | None:
        """The part of the mask that dropout would draw for all the weights."""
        if not self.dropout:
            return None
        rows, columns = block
        if isinstance(self.draw, Tensor):
            return self.draw[..., rows, columns]
        device = self.queries.device
        heads = torch.arange(self.first_head, self.first_head + self.heads, device=device)
        lines = heads[:, None] * self.rows + torch.arange(rows.start, rows.stop, device=device)
        starts = lines * self.columns + columns.start
        words = rows_of_words(self.draw, starts.view(-1), columns.stop - columns.start)
        return below(words, 1 - self.dropout).view(*self.queries.shape[:-2], rows.stop - rows.start, -1)

    def parts(self, groups: int) -> Iterator[Part]:
        """Each has at most this many heads of keys, which follow one another."""
        spans: list[list[slice]] = []
        for length in reversed(self.keys.shape[:-2]):
            spans.insert(0, cuts(length, max(groups, 1)))
            groups //= length
        mask = self.mask
        if mask is not None:
            mask = mask.expand(*self.queries.shape[:-2], *mask.shape[-2:])
        first_head = 0
        for of_keys in product(*spans):
            last = [slice(each.start * self.group, each.stop * self.group) for each in of_keys[-1:]]
            of_queries = *of_keys[:-1], *last
            problem = replace(
                self,
                queries=self.queries[of_queries],
                keys=self.keys[of_keys],
                values=self.values[of_keys],
                mask=None if mask is None else mask[of_queries],
                first_head=first_head,
            )
            yield Part(problem, of_queries, of_keys)
            first_head += problem.heads
