"""A few gradients of a function that serve the searches of all its inputs."""

from functools import cached_property

import numpy as np

from .flat_function import Direction, FlatFunction, Slot, norm
from .thresholds import JUMP_SHARE, LEAST_NUDGE

_RESCALE = 0.7
"""No power of two, so it changes every rounding."""


def random_weights(rng: np.random.Generator, count: int) -> np.ndarray:
    """Random signs times 1/2 to 1, so that nothing is left out and nothing cancels by design."""
    weights = rng.uniform(-0.5, 0.5, count)
    return weights + np.copysign(0.5, weights)


class SharedGradients:
    """A random cotangent `u`, its gradient `g`, and how that responds to the slightest changes."""

    def __init__(self, function: FlatFunction, u: np.ndarray, rng: np.random.Generator) -> None:
        self.function = function
        self._rng = rng
        self.u = function.round_cotangent(np.where(np.isfinite(function.y), u, 0.0))
        self.g = function.gradient(self.u)

    @cached_property
    def _rescale(self) -> np.ndarray:
        return self.function.gradient(self.u * _RESCALE) / _RESCALE

    @cached_property
    def _beside(self) -> tuple[np.ndarray, np.ndarray]:
        """The lesser and the greater of the gradients just to either side of the point."""
        function = self.function
        nudge = random_weights(self._rng, function.x.size) * function.sizes() * max(2 * function.eps, LEAST_NUDGE)
        a, b = (function.gradient(self.u, Direction(function.whole, v)) for v in (nudge, -nudge))
        return np.minimum(a, b), np.maximum(a, b)

    def strays(self, slot: Slot) -> np.ndarray:
        """How far each element of `g` lies outside its values to either side."""
        g, low, high = (a[slot.span] for a in (self.g, *self._beside))
        return np.nan_to_num(np.maximum(low - g, g - high), posinf=0.0)

    def jumps(self, slot: Slot) -> np.ndarray:
        """Which elements of `g` differ widely between the two sides."""
        low, high = (a[slot.span] for a in self._beside)
        return high - low > JUMP_SHARE * np.maximum(-low, high)

    def noise(self, slot: Slot) -> float:
        """The relative rounding error that an input's gradient shows when the cotangent is rescaled."""
        g, rescaled = self.g[slot.span], self._rescale[slot.span]
        finite = np.isfinite(g - rescaled)
        return norm((g - rescaled)[finite]) / (max(norm(g[finite]), norm(rescaled[finite])) or 1.0)
