"""One rule, stepping NumPy arrays of one dtype."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from .._arithmetic.formats import FLOATS
from .._arithmetic.optimizers.rule import Numbers, Options, Rule, Settings
from .._engines.array.float_ops import ArrayFloats, round_to_dtype
from .._engines.cpu.float_mode import ieee_mode
from .._frameworks import part

DTYPES = ("float16", "bfloat16", "float32", "float64")
State = dict[str, np.ndarray]


def is_real(dtype: np.dtype) -> bool:
    return dtype.kind in "iuf" or dtype.name in DTYPES


@contextmanager
def ieee() -> Iterator[None]:
    """IEEE 754's defaults: subnormals are kept, and overflow and NaN pass in silence."""
    with ieee_mode(), np.errstate(all="ignore"):
        yield


class Stepper:
    """Use it inside `ieee()`. Arrays have one axis."""

    def __init__(
        self, rule: Rule, settings: Settings, dtype: np.dtype, native: bool, engine: type[ArrayFloats] = ArrayFloats
    ) -> None:
        self.rule, self.settings, self.dtype = rule, settings, dtype
        self._format, self._options = FLOATS[dtype.name], dict[int, Options]()  # by size
        library: Any = part(rule.framework, "optimizers") if native and rule.framework else None
        self._power = getattr(library, "power", None)
        # No library estimates roots in 16 bits.
        self.ops = engine(
            dtype, flushes=rule.flushes, widens=rule.widens, native=library if dtype.itemsize > 2 else None
        )

    def initial_state(self, size: int) -> State:
        starts = self.rule.initial_state(self.settings)
        return {name: np.repeat(round_to_dtype(np.array([value]), self.dtype), size) for name, value in starts.items()}

    def coefficients(self, learning_rate: float, step: int, carried: Numbers) -> tuple[Numbers, Numbers]:
        return self.rule.coefficients(self.settings, learning_rate, step, carried, self._format, self._power)

    def update(
        self, values: np.ndarray, gradient: np.ndarray, state: State, coefficients: Mapping[str, float]
    ) -> tuple[np.ndarray, State]:
        ops = self.ops
        if values.size not in self._options:
            self._options[values.size] = self.rule.options(self.settings, values.size, self._format)
        new, new_state = self.rule.update(
            ops,
            self._options[values.size],
            ops.load(values),
            ops.load(gradient),
            {name: ops.load(array) for name, array in state.items()},
            {name: ops.constant(value) for name, value in coefficients.items()},
        )
        return ops.store(new), {name: ops.store(x) for name, x in new_state.items()}
