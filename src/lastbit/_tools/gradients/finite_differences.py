"""Directional derivatives of every output, each from the step size that suits it, with error estimates."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from .flat_function import Direction, FlatFunction, norm, typical

_COLUMNS = 2048
"""Outputs analysed at once, so that the work stays in cache."""

# They differ, so that a second measurement meets other points.
_LARGEST_STEP = 0.5
_LARGEST_DEEP_STEP = 0.4375

_DEEPEST = 2.0**-16
"""Steps go below a typical input's ULP by this factor at most."""
_FINER = 8
"""How much smaller the step is at which a slope is checked again."""

# Slopes are compared from the first change of so many roundings, to that of a step with so many more bits.
_CLEAR_ROUNDINGS = 64
_SLOPE_BITS = 4

_SIGMAS = 3
"""Two steps contradict each other if their slopes differ by more error estimates than this."""

# A step below this part of an input is trusted if its error is so many times smaller than any valid one's.
_SMALL_STEP = 1 / 64
_FAR_BETTER = 32

_GROWING = 0.8
"""Rounding's error halves, at least, at each level. One that keeps this share is growing."""


@dataclass(frozen=True)
class Slopes:
    """Derivatives, the likely size of their errors (infinite if there is no derivative), and the steps used."""

    value: np.ndarray
    error: np.ndarray
    step: np.ndarray


class FiniteDifferences:
    """The outputs' changes at `x ± h·v`, for steps `h` in geometric progression from about one ULP up to a half.

    With `deep` the steps are others, which go down to an ULP of the smallest input and not of a typical one.

    Attributes:
        reach: The step that moves a typical input by its own size.
        moved: Which outputs changed at any step.
    """

    def __init__(self, function: FlatFunction, direction: Direction, deep: bool = False) -> None:
        self._function = function
        moving = direction.v != 0
        reaches = np.abs(function.x[direction.span][moving] / direction.v[moving])
        self.reach = typical(reaches, 0.0)
        bits = -np.log2(function.eps)
        top = _LARGEST_DEEP_STEP if deep else _LARGEST_STEP
        # More bits take wider spaces between steps, so that their number stays about the same.
        self._ratio = ratio = 2 if function.is_16_bit else 8 if function.is_float64 else 4
        bits += np.floor(-np.log2(np.clip(reaches.min() if deep else 2 * self.reach or 1, _DEEPEST, 1)))
        count = int((bits - 1) // np.log2(ratio)) + 1
        self._steps = top / float(ratio) ** np.arange(count - 1, -1, -1)
        self._ahead, self._behind = np.empty((2, count, function.y.size))
        for level, h in enumerate(self._steps):
            np.subtract(function.value(direction, h), function.y, out=self._ahead[level])
            np.subtract(function.value(direction, -h), function.y, out=self._behind[level])
        self.moved = np.logical_or(self._ahead.any(axis=0), self._behind.any(axis=0))

    def central(self, widest: float = np.inf) -> Slopes:
        """Five-point derivatives. At a kink, the error is about half the gap between the two sides' slopes.

        Stairs up to `widest`, as a part of the inputs' size, are taken for rounding and averaged over.
        """
        step, found = self._steps[-2], np.zeros((3, self.moved.size))
        found[1], found[2] = self._floor(np.abs(self._function.y)) / step, step
        moved = np.flatnonzero(self.moved)
        for start in range(0, moved.size, _COLUMNS):
            part = slice(start, start + _COLUMNS)
            columns = part if moved.size == self.moved.size else moved[part]
            found[:, columns] = self._select(*self._rate(0, columns, widest))
        return Slopes(*found)

    def one_sided(self, side: Literal[-1, 1], output: int) -> Slopes:
        """One output's derivative from the right (1) or from the left (−1)."""
        return Slopes(*self._select(*self._rate(side, [output], np.inf)))

    def levels(self, u: np.ndarray) -> Slopes:
        """For each step, the five-point derivative of `u·f` and a bound on its error."""
        used = np.flatnonzero(u)
        slope, error = self._rate(0, used, 0.0)
        return Slopes((slope * u[used]).sum(axis=1), (error * np.abs(u[used])).sum(axis=1), self._steps[:-1])

    def secants(self, u: np.ndarray, side: int) -> Slopes:
        """For each step, the plain slope of `u·f` to one side, and what the outputs' rounding alone adds to it."""
        used = np.flatnonzero(u)
        changes = (self._ahead[:, used] if side > 0 else -self._behind[:, used]) * u[used]
        floor = self._floor(np.abs(self._function.y[used] * u[used]).sum())
        return Slopes(changes.sum(axis=1) / self._steps, floor / self._steps, self._steps)

    def finer_ratio(self, u: np.ndarray, slopes: Slopes) -> float:
        """Over the outputs that `u` reads, the median ratio of the slope at a finer step to that at it."""
        used = np.flatnonzero(u * slopes.value)
        level = np.searchsorted(self._steps, slopes.step[used] / _FINER)
        finer = (self._ahead[level, used] - self._behind[level, used]) / (2 * self._steps[level])
        return float(np.median(finer / slopes.value[used])) if used.size > 2 else 1.0

    def swing(self, u: np.ndarray) -> float:
        """The most that `u·f` changed at any step."""
        used = np.flatnonzero(u)
        changes = np.abs([(side[:, used] * u[used]).sum(axis=1) for side in (self._ahead, self._behind)])
        return float(changes[np.isfinite(changes)].max(initial=0.0))

    def has_finite_slopes(self) -> bool:
        """Whether every output is defined on both sides, with slopes that don't grow as the step shrinks."""
        floor = _CLEAR_ROUNDINGS * self._function.eps * norm(self._function.y[self.moved])
        apart = math.ceil(_SLOPE_BITS / np.log2(self._ratio))
        for changes in (self._ahead, self._behind):
            sizes = np.array([norm(row) for row in changes])
            clear = np.flatnonzero(~(sizes <= floor))
            level = min(clear[0] if clear.size else 0, sizes.size - 1 - apart)
            slopes = sizes / self._steps
            if not slopes[level] <= 2 * slopes[level + apart] or not np.isfinite(slopes[: level + apart]).all():
                return False
        return True

    def _floor(self, size: np.ndarray) -> np.ndarray:
        return size * (self._function.eps / 3) + self._function.smallest

    def _rate(
        self, side: Literal[-1, 0, 1], columns: slice | np.ndarray | list[int], widest: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each level's slope and error, from its own step and the next, on one side or on both (0)."""
        ahead, behind = self._ahead[:, columns], self._behind[:, columns]
        r, h = self._ratio, self._steps[:-1, None]
        if side:
            changes = ahead if side > 0 else -behind
            second = changes[:-1] - changes[1:] / r
            change = changes[:-1] + second / (r - 1)
            extent, roughness = np.abs(change), 2 * np.abs(second)
            truncation = roughness / (2 * np.sqrt(r) - 2)
        else:
            odd, even = (ahead - behind) / 2, (ahead + behind) / 2
            third = odd[:-1] - odd[1:] / r
            change = odd[:-1] + third / (r**2 - 1)
            third, fourth = np.abs(third), np.abs(even[:-1] - even[1:] / r**2)
            extent, roughness = np.abs(change) + 2 * np.abs(even[:-1]), np.maximum(third, fourth)
            truncation = np.maximum(third / (r - 1), fourth)
        # Whatever roughness a finer step shows is there at the coarser ones too, even if they miss it by chance.
        noise = _accumulate(np.maximum, roughness)
        noise = np.maximum(truncation, np.concatenate([noise[1:2], noise[:-1]]))
        # Besides, outputs are rounded, and so is about any first operation on the inputs.
        floor = self._floor(np.abs(self._function.y[columns]) + extent * (1 + self.reach / h))
        narrow = max(2, int(np.count_nonzero(self._steps <= widest * (self.reach or 1.0))))
        return change / h, np.maximum(noise, floor + _grain(ahead[:narrow], behind[:narrow])) / h

    def _select(self, slope: np.ndarray, error: np.ndarray) -> np.ndarray:
        """The slope, error and step of each output's best level."""
        column, error = np.arange(error.shape[1]), np.fmin(error, np.inf)
        # At the finest steps one term of a sum may stand still while the others move, which gives a clean, wrong slope.
        # So a step that is small, yet does far better than those, is trusted whatever they say.
        best = error[: max(1, np.count_nonzero(self._steps[:-1] <= self.reach * _SMALL_STEP))].argmin(axis=0)
        least = error[best, column]
        # Otherwise a step is too coarse once it contradicts a finer one, however smooth it looks.
        valid = _accumulate(np.maximum, slope - _SIGMAS * error) <= _accumulate(np.minimum, slope + _SIGMAS * error)
        # Rounding noise doesn't grow with the step. Once roughness has, what lies beyond is shape and not noise.
        grows = error[1:] > _GROWING * error[:-1]
        valid[3:] &= ~_accumulate(np.logical_or, grows[:-2] & grows[1:-1])
        error[~valid] = np.inf
        level = error.argmin(axis=0)
        error = error[level, column]
        trusted = _FAR_BETTER * least < error
        level, error = np.where(trusted, best, level), np.where(trusted, least, error)
        return np.stack([np.where(np.isfinite(error), slope[level, column], 0.0), error, self._steps[level]])


def _accumulate(operation: np.ufunc, rows: np.ndarray) -> np.ndarray:
    """`operation.accumulate(rows)`, in place. NumPy's own goes a column at a time, which is several times slower."""
    for k in range(1, len(rows)):
        operation(rows[k - 1], rows[k], out=rows[k])
    return rows


def _grain(ahead: np.ndarray, behind: np.ndarray) -> np.ndarray:
    """Half the smallest change of each output that is flat at first and then moves on both sides.

    Such an output is a staircase: something inside the function was rounded more coarsely than the output is.
    """
    grain = np.zeros(ahead.shape[1])
    flat = np.flatnonzero((ahead[1] == 0) | (behind[1] == 0))
    if flat.size:
        least = [np.where(s > 0, s, np.inf).min(axis=0) for s in (np.abs(ahead[:, flat]), np.abs(behind[:, flat]))]
        grain[flat] = np.where(np.isfinite(least[0] + least[1]), np.minimum(*least) / 2, 0.0)
    return grain


def five_point(
    function: FlatFunction, u: np.ndarray, direction: Direction, h: float, start: Direction | None = None
) -> float:
    """The derivative of `u·f` at a step that is known to suit. `start` moves the centre, and spans all inputs."""

    def at(t: float) -> np.ndarray:
        if start is None:
            return function.value(direction, t)
        v = start.v.copy()
        v[direction.span] += t * direction.v
        return function.value(Direction(start.span, v))

    used = u != 0
    near, far = (at(h) - at(-h))[used], (at(2 * h) - at(-2 * h))[used]
    return float((u[used] * (8 * near - far)).sum() / (12 * h))
