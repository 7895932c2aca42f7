"""A rule's coefficients in a form that a device can evaluate, for a step count and a learning rate that only it knows.

Whatever depends on the count alone, such as a bias correction, is computed on the host, for every step up to the one
from which it stays the same. The few float64 operations that involve the rate or the scalar state become formulas.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..formats import FLOAT32, FLOATS, Format
from ..ops import KernelOps, Real
from ..symbolic import Value
from .planner import Planner
from .powers import pow_double
from .scalars import scalar_type

Formula = tuple[Any, ...]
"""("input", name), ("column", number), or an operation followed by the formulas of its operands."""
Powers = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""The correctly rounded float64 power."""

RATE = "lr"
_LONGEST = 23
# Only so low a power can lie exactly between two float64 values, where the two ways of computing it may differ.
_LAST_TIE = 40
_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


class Formulas(NamedTuple):
    """For a step's coefficients, in the plan's order, and for the scalar state after it."""

    coefficients: tuple[Formula, ...]
    carried: tuple[tuple[str, Formula], ...]


class _Tracer:
    """Each `Value` holds a formula, or else an array with an element for each step."""

    def __init__(self, powers: Powers) -> None:
        self._powers, self.settled = powers, True
        self.columns: list[np.ndarray] = []

    def formula(self, x: Any) -> Formula:
        raw = _raw(x)
        if isinstance(raw, tuple):
            return raw
        column = np.array(raw, np.float64, ndmin=1)
        changes = np.flatnonzero(column.view(np.uint64) != column[-1:].view(np.uint64))
        self.columns.append(column[: changes[-1] + 2 if len(changes) else 1])
        self.settled &= len(column) == 1 or len(self.columns[-1]) < len(column)
        return "column", len(self.columns) - 1

    def binary(self, symbol: str, a: Any, b: Any) -> Value:
        if isinstance(_raw(a), tuple) or isinstance(_raw(b), tuple):
            return Value(self, (symbol, self.formula(a), self.formula(b)))
        return Value(self, _OPERATORS[symbol](_raw(a), _raw(b)))

    def unary(self, symbol: str, x: Value) -> Value:
        return x * -1.0

    def rounded(self, x: Value, format: Format) -> Value:
        if format != FLOAT32:
            return x
        return Value(self, ("float32", x.raw) if isinstance(x.raw, tuple) else np.float64(np.float32(x.raw)))

    def at_first_step(self, step: Value, first: float, later: float) -> Value:
        return Value(self, np.where(step.raw == 1, first, later))

    def power(self, base: Any, exponent: Any) -> Value:
        x, y = np.broadcast_arrays(_raw(base), _raw(exponent))
        result = self._powers(x, y)
        if isinstance(exponent, Value):
            result[:_LAST_TIE] = [pow_double(base, each) for each in y[:_LAST_TIE].tolist()]
            self.settled &= bool(result[0] < 2.0**-55 or not y[0])  # it is only ever taken from 1
        return Value(self, result)


def _raw(x: Any) -> Any:
    return x.raw if isinstance(x, Value) else float(x)


def tabulate(planner: Planner, working: str, powers: Powers) -> tuple[Formulas, list[np.ndarray]]:
    """The formulas, and their columns. A column has an element for each step from 1, and its last holds for ever."""
    T = scalar_type(FLOATS[working], planner.rule.flushes, None)

    def trace(steps: np.ndarray) -> tuple[Formulas, _Tracer]:
        tracer = _Tracer(powers)
        carried: dict[str, Any] = {name: Value(tracer, ("input", name)) for name in planner.initial_carried}
        rate, step = Value(tracer, ("input", RATE)), Value(tracer, steps)
        named = planner.rule.unrounded_coefficients(T, planner.settings, rate, step, carried)
        numbers = *named.values(), *([] if planner.loss_scale is None else [planner.loss_scale])
        after = tuple((name, tracer.formula(x)) for name, x in carried.items())
        return Formulas(tuple(map(tracer.formula, numbers)), after), tracer

    for last in (2.0**bits for bits in range(8, _LONGEST + 1, 3)):
        if trace(np.array([last - 1, last]))[1].settled:
            formulas, tracer = trace(np.arange(1, last + 1))
            return formulas, tracer.columns
    raise ValueError(
        f"with these settings the step's coefficients still change after 2**{_LONGEST} steps, too many for "
        "capturable=True to keep on the GPU; use betas up to 0.99999 and no slower decay, or leave capturable out"
    )


def evaluate(ops: KernelOps, formula: Formula, inputs: Mapping[str, Real], column: Callable[[int], Real]) -> Real:
    """A formula's float64 value."""
    kind, *operands = formula
    if kind in ("input", "column"):
        return inputs[operands[0]] if kind == "input" else column(operands[0])
    values: Sequence[Real] = [evaluate(ops, each, inputs, column) for each in operands]
    return ops.to_float64(ops.to_float32(values[0])) if kind == "float32" else _OPERATORS[kind](*values)
