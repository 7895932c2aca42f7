"""The options of `diff` that would pair more tensors, or set them the right way round.

A transposition is suggested where the shapes call for it, unless the values show a reshape. For a square matrix it is
suggested if a corner of B is much nearer to A once transposed, so it is found after a cast or some training too.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from ..._arithmetic.formats import FORMATS
from ..compare.matching import (
    NEAR,
    Shape,
    looks_transposed,
    patterns_for,
    suggest_prefixes,
    transposable,
)
from .distances import comparable
from .tensor import Tensor


class Pair(NamedTuple):
    """A's and B's tensors of one name.

    Attributes:
        key: The name, less the label of its set of weights.
        stored_names: What each side calls it, prefix and all.
        transposed: `b` is the stored tensor with its last two axes swapped.
    """

    name: str
    key: str
    a: Tensor | None
    b: Tensor | None
    files: list[str | None]
    stored_names: list[str | None]
    transposed: bool = False


@dataclass(frozen=True)
class Suggestion:
    """An option, all the values to give it in place of the present ones, and how many tensors that would help."""

    option: Literal["--strip-prefix", "--transpose"]
    values: list[str]
    tensors: int


def suggest(pairs: Sequence[Pair], errors: Sequence[float | None], prefixes: Sequence[str]) -> list[Suggestion]:
    """`errors` has the relative L2 error of each pair that is different, and zero for the others."""
    return [*_prefixes(pairs, prefixes), *_transpositions(pairs, errors)]


def _prefixes(pairs: Sequence[Pair], given: Sequence[str]) -> list[Suggestion]:
    sets: dict[tuple[str | None, ...], list[dict[str, Shape]]] = {}
    for pair in pairs:
        for side, tensor in zip(sets.setdefault(tuple(pair.files), [{}, {}]), (pair.a, pair.b), strict=True):
            if tensor:
                side[pair.key] = tensor.shape
    found = [suggest_prefixes(a, b) for a, b in sets.values()]
    values = list(dict.fromkeys([*given, *(prefix for prefixes, _ in found for prefix in prefixes)]))
    gain = sum(count for _, count in found)
    return [Suggestion("--strip-prefix", values, gain)] if gain else []


def _transpositions(pairs: Sequence[Pair], errors: Sequence[float | None]) -> list[Suggestion]:
    """It reads only the first piece of each tensor in doubt."""
    wanted: dict[bool, list[str]] = {True: [], False: []}
    count = 0
    for pair, error in zip(pairs, errors, strict=True):
        a, b = pair.a, pair.b
        if not (a and b):
            continue
        wrong = False
        if possible := transposable(b.shape, a.shape):
            numeric = comparable(a.dtype, b.dtype) and (a.dtype.kind == "c" or a.dtype.name in FORMATS)
            if numeric and (a.shape != b.shape or (error or 0) > NEAR):
                wrong = looks_transposed(_head(b), _head(a), a.shape)
        if possible or pair.transposed:
            wanted[wrong != pair.transposed].append(pair.name)
        count += wrong
    values = patterns_for(wanted[True], wanted[False]) if wanted[True] else []
    return [Suggestion("--transpose", values, count)] if count else []


def _head(tensor: Tensor) -> np.ndarray:
    return next(tensor.pieces(), np.empty(0, tensor.dtype))
