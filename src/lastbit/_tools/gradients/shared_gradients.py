"""A few gradients of a subject that serve the searches of all its inputs."""

from functools import cached_property

import numpy as np

from .flat_function import Direction, Slot, Subject, norm


def random_weights(rng: np.random.Generator, count: int) -> np.ndarray:
    """Random signs times 1/2 to 1, so that nothing is left out and nothing cancels by design."""
    weights = rng.uniform(-0.5, 0.5, count)
    return weights + np.copysign(0.5, weights)


class Survey:
    """A random cotangent `u`, its gradient `g`, and how that responds to the slightest changes."""

    def __init__(self, subject: Subject, u: np.ndarray, rng: np.random.Generator) -> None:
        self._subject, self._rng = subject, rng
        self.u = subject.rounded(np.where(np.isfinite(subject.y), u, 0.0))
        self.g = subject.gradient(self.u)

    @cached_property
    def _rescaled(self) -> np.ndarray:
        return self._subject.gradient(self.u * 0.7) / 0.7

    @cached_property
    def _beside(self) -> tuple[np.ndarray, np.ndarray]:
        """The lesser and the greater of the gradients just to either side of the point."""
        subject = self._subject
        nudge = random_weights(self._rng, subject.x.size) * subject.sizes() * max(2 * subject.eps, 2.0**-44)
        a, b = (subject.gradient(self.u, Direction(subject.whole, v)) for v in (nudge, -nudge))
        return np.minimum(a, b), np.maximum(a, b)

    def strays(self, slot: Slot) -> np.ndarray:
        """How far each element of `g` lies outside its values to either side."""
        g, low, high = (a[slot.span] for a in (self.g, *self._beside))
        return np.nan_to_num(np.maximum(low - g, g - high), posinf=0.0)

    def jumps(self, slot: Slot) -> np.ndarray:
        """Which elements of `g` differ widely between the two sides."""
        low, high = (a[slot.span] for a in self._beside)
        return high - low > np.maximum(-low, high) / 3

    def noise(self, slot: Slot) -> float:
        """The relative rounding error that an input's gradient shows when the cotangent is rescaled."""
        g, rescaled = self.g[slot.span], self._rescaled[slot.span]
        finite = np.isfinite(g - rescaled)
        return norm((g - rescaled)[finite]) / (max(norm(g[finite]), norm(rescaled[finite])) or 1.0)
