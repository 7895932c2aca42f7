"""Segment sums of some of the rows, which merge with those of the others and are rounded only at the end."""

from dataclasses import dataclass

import numpy as np

from .float_mode import ieee_mode
from .segment_sums import sum_segments

_FLOAT64 = np.dtype(np.float64)
# Condensing leaves two or three rows for each segment, so it pays only where there are more than this.
_CROWDED = 4
# No sum of smaller elements overflows.
_HUGE = 2.0**960


@dataclass(frozen=True)
class PartialSegments:
    """A few rows whose segments have exactly the sums of the many rows that they stand for."""

    terms: np.ndarray  # a float64 matrix
    ids: np.ndarray
    shape: tuple[int, ...]  # of the result

    @classmethod
    def of(cls, x: np.ndarray, ids: np.ndarray, shape: tuple[int, ...]) -> "PartialSegments":
        if x.dtype.kind in "iu" and x.itemsize == 8:  # float64 holds each half
            x = np.concatenate([x >> 32 << 32, x & 0xFFFFFFFF])
            ids = np.tile(ids, 2)
        with ieee_mode(), np.errstate(invalid="ignore"):
            return cls(*_condense(x.astype(np.float64, order="C"), ids.copy()), shape)

    def __sizeof__(self) -> int:
        return self.terms.nbytes + self.ids.nbytes

    def merge(self, other: "PartialSegments") -> "PartialSegments":
        return self.of(np.concatenate([self.terms, other.terms]), np.concatenate([self.ids, other.ids]), self.shape)


def _condense(x: np.ndarray, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each segment becomes its rounded sum, then the rounded sum of what that left, and so on until nothing is left."""
    present, places = np.unique(ids, return_inverse=True)
    if len(ids) <= _CROWDED * len(present):
        return x, ids
    huge = ((np.abs(x) > _HUGE) & np.isfinite(x)).any(axis=1)
    terms = [x[huge]]
    owners = [ids[huge]]
    x[huge] = -0.0
    rest = sum_segments(x, places, len(present), _FLOAT64)
    left = np.arange(len(present))
    finite = np.isfinite(rest)
    while len(left):
        terms.append(rest[left])
        owners.append(present[left])
        x = np.concatenate([x, -rest[left]])
        places = np.concatenate([places, left])
        rest = sum_segments(x, places, len(present), _FLOAT64)
        rest[(rest == 0) | ~finite] = -0.0  # which leaves the sign of a zero alone
        left = np.flatnonzero(rest.any(axis=1))
    return np.concatenate(terms), np.concatenate(owners)
