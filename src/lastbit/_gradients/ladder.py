"""Directional derivatives of every output, each from the step size that suits it, with error estimates."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .subject import Direction, Subject, norm, typical

_COLUMNS = 4096
"""Outputs analysed at once, so that the work stays in cache."""


@dataclass(frozen=True)
class Slopes:
    """For each output: a derivative, the likely size of its error (infinite if there is none), and the step used."""

    value: np.ndarray
    error: np.ndarray
    step: np.ndarray


class Ladder:
    """The outputs' changes at `x ± h·v`, for steps `h` in geometric progression from about one ULP up to a half."""

    def __init__(self, subject: Subject, direction: Direction, deep: bool = False) -> None:
        """A `deep` ladder has other steps, which go down to an ULP of the smallest input and not of a typical one."""
        self._subject = subject
        moved = direction.v != 0
        reaches = np.abs(subject.x[direction.span][moved] / direction.v[moved])
        self.reach = typical(reaches, 0.0)
        bits, top = -np.log2(subject.eps), 0.4375 if deep else 0.5
        self._ratio = ratio = 2 if bits < 16 else 4 if bits < 32 else 8
        bits += np.floor(-np.log2(np.clip(reaches.min() if deep else 2 * self.reach or 1, 2.0**-16, 1)))
        count = int((bits - 1) // np.log2(ratio)) + 1
        self.steps = top / float(ratio) ** np.arange(count - 1, -1, -1)
        self.ahead, self.behind = np.empty((2, count, subject.y.size))
        for level, h in enumerate(self.steps):
            np.subtract(subject.value(direction, h), subject.y, out=self.ahead[level])
            np.subtract(subject.value(direction, -h), subject.y, out=self.behind[level])

    def levels(self, u: np.ndarray, side: int) -> Slopes:
        """For each step, the derivative of `u·f` from one side, or from both (0), and a bound on its error."""
        used = np.flatnonzero(u)
        slope, error = self._rate(*(self._sided(side, used) if side else self._central(used)), used)
        return Slopes((slope * u[used]).sum(axis=1), (error * np.abs(u[used])).sum(axis=1), self.steps[:-1])

    def moved(self) -> np.ndarray:
        """Which outputs changed at any step."""
        return np.logical_or(self.ahead.any(axis=0), self.behind.any(axis=0))

    def central(self) -> Slopes:
        """Five-point derivatives. At a kink, the error is about half the gap between the two sides' slopes."""
        parts = [slice(i, i + _COLUMNS) for i in range(0, self.ahead.shape[1], _COLUMNS)]
        blocks = [self._select(*self._rate(*self._central(part), part)) for part in parts]
        return Slopes(*np.concatenate(blocks, axis=1))

    def _central(self, columns: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        ahead, behind, r = self.ahead[:, columns], self.behind[:, columns], self._ratio
        odd, even = (ahead - behind) / 2, (ahead + behind) / 2
        third = odd[:-1] - odd[1:] / r
        fourth = np.abs(even[:-1] - even[1:] / r**2)
        change = odd[:-1] + third / (r**2 - 1)
        third = np.abs(third)
        return change, np.maximum(third / (r - 1), fourth), np.maximum(third, fourth)

    def one_sided(self, side: int, output: int) -> Slopes:
        """One output's derivative from the right (1) or from the left (−1)."""
        return Slopes(*self._select(*self._rate(*self._sided(side, [output]), [output])))

    def _sided(self, side: int, columns: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        r = self._ratio
        changes = self.ahead[:, columns] if side > 0 else -self.behind[:, columns]
        second = changes[:-1] - changes[1:] / r
        change, second = changes[:-1] + second / (r - 1), np.abs(second)
        return change, second / (np.sqrt(r) - 1), 2 * second

    def _rate(
        self, change: np.ndarray, truncation: np.ndarray, roughness: np.ndarray, columns: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each level's slope and error, given its `h·slope` and two measures of how far it is from smooth."""
        subject, h = self._subject, self.steps[:-1, None]
        # Whatever roughness a finer step shows is there at the coarser ones too, even if they miss it by chance.
        noise = np.maximum.accumulate(roughness, axis=0)
        noise = np.maximum(truncation, np.concatenate([noise[1:2], noise[:-1]]))
        # Besides, outputs are rounded, and so is about any first operation on the inputs.
        rounding = np.abs(subject.y[columns]) + np.abs(change) * (1 + self.reach / h)
        noise = np.maximum(noise, rounding * (subject.eps / 3) + (self._grain(columns) + subject.smallest))
        return change / h, noise / h

    def _select(self, slope: np.ndarray, error: np.ndarray) -> np.ndarray:
        """The slope, error and step of each output's best level."""
        # At the finest steps one term of a sum may stand still while the others move, which gives a clean, wrong slope.
        # So a step that is small, yet does far better than those, is trusted whatever they say.
        small = max(1, int(np.count_nonzero(self.steps[:-1] <= self.reach / 64)))
        column, best = np.arange(error.shape[1]), np.nan_to_num(error[:small], nan=np.inf, posinf=np.inf).argmin(axis=0)
        least = error[best, column]
        grows = error[1:] > 0.8 * error[:-1]
        # A step is too coarse once it contradicts a finer one, however smooth it looks.
        low = np.maximum.accumulate(slope - 3 * error, axis=0)
        high = np.minimum.accumulate(slope + 3 * error, axis=0)
        error[~(low <= high)] = np.inf
        # Rounding noise doesn't grow with the step. Once roughness has, what lies beyond is shape and not noise.
        error[3:][np.logical_or.accumulate(grows[:-2] & grows[1:-1], axis=0)] = np.inf
        level = error.argmin(axis=0)
        error = error[level, column]
        trusted = 32 * least < error
        level, error = np.where(trusted, best, level), np.where(trusted, least, error)
        slope = slope[level, column]
        return np.stack([np.where(np.isfinite(error), slope, 0.0), error, self.steps[level]])

    def _grain(self, columns: Any) -> np.ndarray:
        """Half the smallest change of each output that is flat at first and then moves on both sides.

        Such an output is a staircase: something inside the function was rounded more coarsely than the output is.
        """
        ahead, behind = self.ahead[:, columns], self.behind[:, columns]
        grain = np.zeros(ahead.shape[1])
        flat = np.flatnonzero((ahead[0] == 0) | (behind[0] == 0))
        if flat.size:
            least = [np.where(s > 0, s, np.inf).min(axis=0) for s in (np.abs(ahead[:, flat]), np.abs(behind[:, flat]))]
            grain[flat] = np.where(np.isfinite(least[0] + least[1]), np.minimum(*least) / 2, 0.0)
        return grain

    def has_finite_slopes(self) -> bool:
        """Whether every output is defined on both sides, with slopes that don't grow as the step shrinks."""
        floor = 64 * self._subject.eps * norm(self._subject.y[self.moved()])
        apart = round(4 / np.log2(self._ratio) + 0.4)
        for changes in (self.ahead, self.behind):
            sizes = np.array([norm(row) for row in changes])
            clear = np.flatnonzero(~(sizes <= floor))
            level = min(clear[0] if clear.size else 0, sizes.size - 1 - apart)
            slopes = sizes / self.steps
            if not slopes[level] <= 2 * slopes[level + apart] or not np.isfinite(slopes[: level + apart]).all():
                return False
        return True


def five_point(
    subject: Subject, u: np.ndarray, direction: Direction, h: float, start: Direction | None = None
) -> float:
    """The derivative of `u·f` at a step that is known to suit. `start` moves the centre, and spans all inputs."""

    def at(t: float) -> np.ndarray:
        if start is None:
            return subject.value(direction, t)
        v = start.v.copy()
        v[direction.span] += t * direction.v
        return subject.value(Direction(start.span, v))

    used = u != 0
    near, far = (at(h) - at(-h))[used], (at(2 * h) - at(-2 * h))[used]
    return float((u[used] * (8 * near - far)).sum() / (12 * h))
