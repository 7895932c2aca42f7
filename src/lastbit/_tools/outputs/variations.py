"""Runs a reference at other inputs than the user's, to tell what is in the formula from what is in those values."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace

import numpy as np

from ..._frameworks.interception import Value, holds_floats, widen
from ..checks.blanks import Arrays, is_blank
from .reference import Reference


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

    @contextmanager
    def at(self, changes: Arrays) -> Iterator[None]:
        """Within this, the reference has these values, and the true results that go with them."""
        reference = self.reference
        values = reference.values
        attempt = reference.attempt
        reference.values = [
            Value(changes[name].astype(value.data.dtype), value.precision) if name in changes else value
            for name, value in zip(self._input_names, values, strict=True)
        ]
        try:
            with self._holding(changes):
                truth = reference.run(reference.arithmetic(), reference.values)
                reference.attempt = replace(attempt, truth=truth, native=None)
                yield
        finally:
            reference.values = values
            reference.attempt = attempt

    def run(self, changes: Arrays) -> list[np.ndarray] | None:
        """The exact results, or None if the reference refuses these values."""
        try:
            with self.at(changes):
                results = [y.data for y in self.reference.attempt.truth]
        except Exception:
            return None
        return results if len(results) == len(self.reference.attempt.truth) else None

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
