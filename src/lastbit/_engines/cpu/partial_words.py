"""Partial results as vectors of int64s, in which form they travel between ranks.

The words hold only numbers and lengths. The receiver takes the types from its own partial of the same results.
"""

import math
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar

import numpy as np

from ..._arithmetic.summation.statistics import Total

T = TypeVar("T")


def _members(value: Any) -> list[Any]:
    return [getattr(value, field.name) for field in fields(value)] if is_dataclass(value) else list(value)


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % 8)


def _encode(value: object) -> Iterator[bytes]:
    if isinstance(value, np.ndarray | np.generic):
        yield np.array(value.shape, np.int64).tobytes() + _padded(value.tobytes())
    elif isinstance(value, int):  # the trailing zeros, which are most of an exact sum, are only counted
        zeros = max((value & -value).bit_length() - 1, 0)
        size = (value >> zeros).bit_length() // 64 + 1
        yield np.array([zeros, size], np.int64).tobytes() + (value >> zeros).to_bytes(8 * size, "little", signed=True)
    elif isinstance(value, dict):
        yield from _encode((len(value), *value.items()))
    else:
        for member in _members(value):
            yield from _encode(member)


def to_words(partial: object) -> np.ndarray:
    """Of arrays, integers and dicts of `Total`s by index, in any nesting of tuples and dataclasses."""
    return np.frombuffer(b"".join(_encode(partial)), np.int64)


def from_words(words: np.ndarray, like: T) -> T:
    """Any words after the partial's are ignored."""
    position = 0

    def take(count: int) -> np.ndarray:
        nonlocal position
        position += count
        return words[position - count : position]

    def decode(model: Any) -> Any:
        if isinstance(model, np.ndarray | np.generic):
            size = math.prod(shape := take(model.ndim).tolist())
            return take(-(-size * model.itemsize // 8)).view(model.dtype)[:size].reshape(shape)
        if isinstance(model, int):
            zeros, size = take(2).tolist()
            return type(model)(int.from_bytes(take(size).tobytes(), "little", signed=True) << zeros)
        if isinstance(model, dict):
            return dict(decode((0, Total())) for _ in range(decode(0)))
        members = map(decode, _members(model))
        return tuple(members) if type(model) is tuple else type(model)(*members)

    result: T = decode(like)
    return result
