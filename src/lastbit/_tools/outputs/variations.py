"""Runs a reference at other inputs than the user's, to tell what is in the formula from what is in those values."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from ..._frameworks.interception import Value, holds_floats, widen
from .reference import Reference

Arrays = Mapping[str, np.ndarray]

_ASSORTED = (-1.0, 0.0, 1.0, 2.0)


class Variations:
    """Runs the reference with other values in its inputs and weights.

    Attributes:
        arrays: Those inputs and weights, by name.
    """

    def __init__(
        self,
        reference: Reference,
        inputs: Arrays,
        rng: np.random.Generator,
        weights: Arrays | None = None,
        holding: Callable[[Arrays], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        """`inputs` are in the reference's order. Within `holding(values)`, its weights have those values."""
        self.reference = reference
        self.arrays = {name: x for name, x in {**inputs, **(weights or {})}.items() if x.size}
        self._input_names = list(inputs)
        self._holding = holding
        self._rng = rng
        self._random_inputs: dict[float, Arrays] = {}
        self._random_results: dict[float, list[np.ndarray] | None] = {}

    def run(self, changes: Arrays) -> list[np.ndarray] | None:
        """The exact results, or None if the reference refuses these values."""
        reference = self.reference
        values = [
            Value(changes[name].astype(value.data.dtype), value.precision) if name in changes else value
            for name, value in zip(self._input_names, reference.values, strict=True)
        ]
        try:
            with self._holding(changes):
                results = [y.data for y in reference.run(reference.arithmetic(), values)]
        except Exception:
            return None
        return results if len(results) == len(reference.attempt.truth) else None

    def random_inputs(self, scale: float = 1.0) -> Arrays:
        """New values for every float, and for integers that are all 0 or all 1, such as positions or a mask."""
        if scale not in self._random_inputs:
            self._random_inputs[scale] = {
                name: self._normal(x, scale) if holds_floats(x) else self._some_flipped(x)
                for name, x in self.arrays.items()
                if holds_floats(x) or is_blank(x)
            }
        return self._random_inputs[scale]

    def random_results(self, scale: float = 1.0) -> list[np.ndarray] | None:
        if scale not in self._random_results:
            self._random_results[scale] = self.run(self.random_inputs(scale))
        return self._random_results[scale]

    def assorted(self, x: np.ndarray) -> np.ndarray:
        """Values that change a result whether `x` is a weight, a bias or a mask."""
        values = self._rng.choice(_ASSORTED, x.size)
        values[0] = _ASSORTED[0]
        return values.reshape(x.shape)

    def zero_arrays(self) -> list[str]:
        return [name for name, x in self.arrays.items() if holds_floats(x) and not x.any()]

    def _normal(self, x: np.ndarray, scale: float) -> np.ndarray:
        """Values that the dtype holds, so that a weight gets them exactly."""
        values = np.asarray(self._rng.standard_normal(x.shape))
        if x.dtype.kind == "c":
            values = values + 1j * self._rng.standard_normal(x.shape)
        return np.asarray(widen(values.astype(x.dtype)) * scale)

    def _some_flipped(self, x: np.ndarray) -> np.ndarray:
        flips = self._rng.random(x.size) < 1 / 2
        flips[0] = True
        return np.asarray((x != 0) ^ flips.reshape(x.shape)).astype(x.dtype)


def is_blank(x: np.ndarray) -> bool:
    """Whether it is all zeros or all ones, as a fresh layer's bias and weight are."""
    return not x.any() or bool((x == 1).all())
