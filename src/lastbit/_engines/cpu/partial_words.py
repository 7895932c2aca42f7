"""Partial results as vectors of int64s, in which form they travel between ranks."""

from collections.abc import Sequence

import numpy as np

from ..._arithmetic.summation.statistics import Total


def pack(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Arrays of 64-bit elements as one, after their number and sizes."""
    flat = [np.ascontiguousarray(x).reshape(-1).view(np.int64) for x in arrays]
    return np.concatenate([np.array([len(flat), *map(len, flat)], np.int64), *flat])


def unpack(words: np.ndarray) -> list[np.ndarray]:
    """The vectors of int64s that `pack` joined. Any words after them are ignored."""
    start = 1 + int(words[0])
    return np.split(words[start:], words[1:start].cumsum())[:-1]


def pack_totals(totals: dict[int, Total]) -> np.ndarray:
    """Each is its key, its flags, how many of its last bits are zero, and the words of the rest."""
    records = []
    for key, (units, flags) in totals.items():
        zeros = max((units & -units).bit_length() - 1, 0)
        digits = (units >> zeros).to_bytes(8 * ((units >> zeros).bit_length() // 64 + 1), "little", signed=True)
        records.append(np.concatenate([np.array([key, flags, zeros], np.int64), np.frombuffer(digits, np.int64)]))
    return pack(records)


def unpack_totals(words: np.ndarray) -> dict[int, Total]:
    return {
        int(record[0]): Total(
            int.from_bytes(record[3:].tobytes(), "little", signed=True) << int(record[2]), int(record[1])
        )
        for record in unpack(words)
    }
