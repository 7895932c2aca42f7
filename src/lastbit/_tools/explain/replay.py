"""Runs the dialects' rules on a trace's inputs, to see which gives its bits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, product
from typing import Any

import numpy as np

from ..._arithmetic.optimizers.dialects import all_rules
from ..._arithmetic.optimizers.rule import Rule, Settings
from ..._arithmetic.symbolic import Value
from ..._engines.array.float_ops import ArrayFloats
from ..._frameworks import installed, part
from ..._optimizers.host_step import Stepper
from .formulas import SETTINGS, SWITCHES, Formula
from .trace import Trace


class _Unfused(ArrayFloats):
    def fma(self, a: Value, b: Value, c: Value) -> Value:
        return a * b + c


class _Reciprocal(ArrayFloats):
    def binary(self, symbol: str, a: Value, b: Value) -> Value:
        return a * super().binary("/", self.constant(1), b) if symbol == "/" else super().binary(symbol, a, b)


class _Subnormal(ArrayFloats):
    def __init__(self, dtype: np.dtype, *, flushes: bool, **others: Any) -> None:
        super().__init__(dtype, flushes=not flushes, **others)


class _Wide(ArrayFloats):
    def _result(self, x: np.ndarray) -> Value:
        return Value(self, x)

    def narrow(self, x: Value) -> Value:
        return x


# Single changes to a rule's arithmetic.
VARIANTS: dict[type[ArrayFloats], str] = {
    _Unfused: "multiplies and adds are not fused",
    _Reciprocal: "each division multiplies by a reciprocal",
    _Subnormal: "it treats subnormals the other way (kept or flushed to zero)",
    _Wide: "each step is computed in float32, and rounded to 16 bits once",
}


@dataclass(frozen=True, eq=False)
class Candidate:
    """A dialect's rule, with a trace's hyper-parameters, and the dialect's defaults for the rest."""

    rule: Rule
    settings: Settings
    rates: Sequence[float]
    complete: bool
    """Whether the dialect has every hyper-parameter that the trace states."""
    native: bool = False
    engine: type[ArrayFloats] = ArrayFloats

    @property
    def formula(self) -> Formula:
        h = self.settings
        switches = {name: next(iter(values)) for name, values in SWITCHES.items()}
        if self.rule.optimizer == "adadelta":
            switches["epsilon_place"] = "inside"
        switches.update(self.rule.formula)
        if switches["epsilon_place"] == "inside_with_momentum":
            switches["epsilon_place"] = "inside" if h.momentum else "outside"
        settings = {**SETTINGS, **vars(h)}
        if settings.pop("decoupled_weight_decay"):
            switches["decay"] = "before"
        return {**settings, **switches, "rate_factor": 1.0, "printed": 0}

    def run(self, trace: Trace, follow: bool = False) -> Iterator[np.ndarray]:
        """The values after each step. With `follow`, each step starts from the trace's values, where it has them."""
        stepper = Stepper(self.rule, self.settings, trace.dtype, self.native, self.engine)
        values, state = trace.start.ravel(), stepper.initial_state(trace.start.size)
        carried, gradients = self.rule.initial_carried(self.settings), trace._gradient_rows
        for t in range(trace.steps):
            coefficients, carried = stepper.coefficients(self.rates[t], t + 1, carried)
            values, state = stepper.update(values, gradients[t], state, coefficients)
            yield values
            if follow and trace._stepwise:
                values = trace._value_rows[t]

    def misses(self, trace: Trace, enough: float = np.inf) -> int:
        """How many of the trace's values this doesn't give. Counting stops at `enough`."""
        count = 0
        for t, values in enumerate(self.run(trace, follow=True)):
            if trace._stepwise or t == trace.steps - 1:
                count += int(np.count_nonzero(unequal(values, trace._value_rows[t if trace._stepwise else 0])))
            if count >= enough:
                break
        return count

    def with_own_root(self, trace: Trace) -> "Candidate | None":
        """This with its library's root, if the trace could have come from that and the library is installed."""
        if not (self.rule.estimates_root and trace.dtype.itemsize > 2 and self.rule.framework in installed()):
            return None
        # Importing a library takes seconds, so first see whether some nearby root gives each value of the first step.
        if trace._stepwise:
            shifts = product(range(-3, 4), repeat=2 if self.rule.optimizer == "adadelta" else 1)
            firsts = (next(replace(self, engine=_with_root_errors(ulps)).run(trace)) for ulps in shifts)
            if np.all([unequal(values, trace._value_rows[0]) for values in firsts], axis=0).mean() > 0.02:
                return None
        try:
            part(str(self.rule.framework), "optimizers")
        except Exception:  # A library that fails to import is as good as absent.
            return None
        return replace(self, native=True)


def _with_root_errors(ulps: Sequence[int]) -> type[ArrayFloats]:
    """An engine whose roots are off by each of `ulps` in turn."""
    errors = cycle(ulps)

    def shift(x: Value) -> Value:
        return Value(x.ops, (x.raw.view(f"i{x.raw.itemsize}") + next(errors)).view(x.raw.dtype))

    class Shifted(ArrayFloats):
        def sqrt(self, x: Value) -> Value:
            return shift(super().sqrt(x))

        def rsqrt(self, x: Value) -> Value:
            return shift(super().rsqrt(x))

    return Shifted


def unequal(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Where values differ. NaNs are alike, and so are zeros, whose sign text often loses."""
    return (a != b) & ((a == a) | (b == b))


def candidates(trace: Trace) -> list[Candidate]:
    """A candidate for each dialect that has the trace's optimizer."""
    stated = dict(trace.hyperparameters)
    rate = stated.pop("learning_rate", None)
    rules, found = [rule for rule in all_rules() if rule.optimizer == trace.optimizer], []
    # A name that this optimizer has in no dialect, such as Adam's `rho`, comes from a port's shared settings.
    stated = {name: x for name, x in stated.items() if any(name in rule.all_defaults for rule in rules)}
    for rule in rules:
        if rate is None and rule.learning_rate is None:
            continue
        taken = {name: x for name, x in stated.items() if name in rule.all_defaults}
        rest = {name: x for name, x in stated.items() if name not in taken and x != SETTINGS.get(name, 0)}
        rates = np.full(trace.steps, rule.learning_rate if rate is None else rate).tolist()
        found.append(Candidate(rule, Settings(**vars(rule.settings(**taken)), **rest), rates, complete=not rest))
    return found
