"""Collates a micro-batch's examples, and remembers which they were, so that each can be collated alone too."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from ..._tree import leaves
from .seeds import Generators, refusal_of_draws

T = TypeVar("T")

CPU = torch.device("cpu")
# A transform that is applied half the time gives one result twice by chance. This often in a row, it hardly does.
_REPEATED_CALLS = 16


class Place(NamedTuple):
    """It seeds an example. A sampler may visit an index several times in an epoch."""

    seed: int
    epoch: int
    index: Any
    visit: int


class Example(NamedTuple):
    place: Place
    value: Any


def fresh(value: Any) -> Any:
    """A copy of an example, which a collator may change."""
    if type(value) is dict:
        return {key: x.clone() if isinstance(x, Tensor) else x for key, x in value.items()}
    return copy(value)


@dataclass
class Repeats:
    """Makes its first calls twice, to find a generator that no global seed reaches."""

    who: str
    calls: int = 0

    def checked(self, work: Callable[[], T]) -> T:
        self.calls += 1
        if self.calls > _REPEATED_CALLS:
            return work()
        before = _values(work())
        result = work()
        if _values(result) != before:
            raise ValueError(
                f"{self.who} gives other values when it is called again, so they would depend on the split; draw from "
                "the global generators of torch, NumPy or Python, or seed its own from one of them on each call"
            )
        return result


def _values(tree: object) -> list[object]:
    return [_value(leaf) for _, leaf in leaves(tree)]


def _value(x: Any) -> object:
    """Objects of unknown types are left out."""
    if isinstance(x, Tensor) and x.layout is torch.strided:
        return x.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()
    if hasattr(x, "tobytes") and getattr(x, "dtype", None) != np.object_:  # NumPy's arrays and PIL's images
        return x.tobytes()
    return repr(x) if isinstance(x, str | int | float) else None


@dataclass
class Sources:
    """Where a micro-batch came from. Neither accelerate nor torch looks inside this class.

    Attributes:
        examples: Only their places, if they can be read again.
    """

    examples: list[Example]
    sizes: list[int]


class Collated(NamedTuple):
    batch: Any
    sources: Sources


@dataclass
class Collator:
    """
    Attributes:
        read: Reads examples again, unless they came from a stream.
        names_sources: Whether it returns a `Collated`, in the place of the batch that all other callers expect.
    """

    collate: Callable[[list[Any]], Any]
    may_draw: bool
    read: Callable[[list[Place]], list[Example]] | None
    names_sources: bool = False
    _repeats: Repeats = field(default_factory=partial(Repeats, "the data collator"))

    def __call__(self, examples: Sequence[Example]) -> Any:
        batch = self._repeats.checked(partial(self._batch_of, examples))
        if not self.names_sources:
            return batch
        kept = [Example(example.place, None) if self.read else example for example in examples]
        return Collated(batch, Sources(kept, [_size(example.value) for example in examples]))

    def _batch_of(self, examples: Sequence[Example]) -> Any:
        values = [copy(example.value) for example in examples]
        with Generators(CPU, [example.place for example in examples]) as generators:
            batch = self.collate(values)
        if generators.have_drawn and not self.may_draw:
            raise refusal_of_draws("the data collator")
        return batch

    def alone(self, example: Example) -> Any:
        """A micro-batch of one of the `Sources`."""
        return self._batch_of(self.read([example.place]) if self.read else [example])

    def has_padded(self, sources: Sources) -> bool:
        """Whether the smallest example would have had another shape alone than beside the largest."""
        sizes = sources.sizes
        if min(sizes) == max(sizes):
            return False
        smallest, largest = (self.alone(sources.examples[sizes.index(size)]) for size in (min(sizes), max(sizes)))
        return _shapes(smallest) != _shapes(largest)


def _size(x: object) -> int:
    """Its tokens, samples or letters. The elements of a list are not visited, for speed."""
    if isinstance(x, Mapping | tuple):
        return sum(map(_size, x.values() if isinstance(x, Mapping) else x))
    if isinstance(x, Tensor | np.ndarray):
        return int(np.prod(x.shape))
    return len(x) if isinstance(x, list | str) else 0


def _shapes(batch: object) -> list[torch.Size]:
    return [leaf.shape for _, leaf in leaves(batch) if isinstance(leaf, Tensor)]
