"""Runs the dialects' rules on a trace's inputs, to see which gives its bits."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import cycle, product
from typing import Any

import numpy as np

from ..._arithmetic.optimizers.dialects import DIALECTS, Rule, Settings
from ..._engines.array.float_ops import Elements, Floats
from ..._frameworks import installed, part
from ..._optimizers.host_step import Stepper
from .formulas import SWITCHES, Formula
from .trace import Trace


class _Unfused(Floats):
    def fma(self, a: Elements, b: Elements, c: Elements) -> Elements:
        return a * b + c


class _Reciprocal(Floats):
    def divide(self, a: Elements, b: Elements) -> Elements:
        return a * super().divide(self.constant(1), b)


class _Subnormal(Floats):
    def __init__(self, dtype: np.dtype, *, flushes: bool, widens: bool, native: Any = None) -> None:
        super().__init__(dtype, flushes=not flushes, widens=widens, native=native)


class _Wide(Floats):
    def __init__(self, dtype: np.dtype, *, flushes: bool, widens: bool, native: Any = None) -> None:
        super().__init__(dtype, flushes=flushes, widens=True, native=native)

    def narrow(self, x: Elements) -> Elements:
        return x


# Single changes to a rule's arithmetic.
VARIANTS: dict[type[Floats], str] = {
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
    engine: type[Floats] = Floats

    @property
    def formula(self) -> Formula:
        h = self.settings
        switches = {name: next(iter(values)) for name, values in SWITCHES.items()}
        if self.rule.optimizer == "adadelta":
            switches["epsilon_place"] = "inside"
        switches.update(self.rule.formula)
        if switches["epsilon_place"] == "inside_with_momentum":
            switches["epsilon_place"] = "inside" if h.momentum else "outside"
        settings = asdict(h)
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
            firsts = (next(replace(self, engine=_shifted(ulps)).run(trace)) for ulps in shifts)
            if np.all([unequal(values, trace._value_rows[0]) for values in firsts], axis=0).mean() > 0.02:
                return None
        try:
            part(str(self.rule.framework), "optimizers")
        except Exception:  # A library that fails to import is as good as absent.
            return None
        return replace(self, native=True)


def _shifted(ulps: Sequence[int]) -> type[Floats]:
    """An engine whose roots are off by each of `ulps` in turn."""
    errors = cycle(ulps)

    def shift(x: Elements) -> Elements:
        return Elements(x.ops, (x.array.view(f"i{x.array.itemsize}") + next(errors)).view(x.array.dtype))

    class Shifted(Floats):
        def sqrt(self, x: Elements) -> Elements:
            return shift(super().sqrt(x))

        def rsqrt(self, x: Elements) -> Elements:
            return shift(super().rsqrt(x))

    return Shifted


def unequal(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Where values differ. NaNs are alike, and so are zeros, whose sign text often loses."""
    return (a != b) & ((a == a) | (b == b))


def candidates(trace: Trace) -> list[Candidate]:
    """A candidate for each dialect that has the trace's optimizer."""
    stated = dict(trace.hyperparameters)
    rate = stated.pop("learning_rate", None)
    found = []
    for rules in DIALECTS.values():
        rule = rules.get(trace.optimizer)
        if rule is None or (rate is None and rule.learning_rate is None):
            continue
        taken = {name: value for name, value in stated.items() if name in rule.defaults or name in rule._private}
        # A name that this optimizer has in no dialect, such as Adam's `rho`, comes from a port's shared settings.
        shared = {
            name
            for others in DIALECTS.values()
            if trace.optimizer in others
            for name in others[trace.optimizer].defaults
        }
        rest = {
            name: value
            for name, value in stated.items()
            if name not in taken
            and value != getattr(Settings, name)
            and (name in shared or name in DIALECTS["torch"][trace.optimizer]._private)
        }
        rates = np.full(trace.steps, rule.learning_rate if rate is None else rate).tolist()
        found.append(Candidate(rule, replace(rule.settings(**taken), **rest), rates, complete=not rest))
    return found
