"""The optimizers as mathematics, with a switch for each known disagreement and a bound on what rounding can explain.

A dialect's rule says whether a trace has a library's bits. A formula says whether the trace is the same algorithm in
any order of operations. Many formulas run at once, one to a row.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from .trace import Trace

Formula = Mapping[str, Any]
"""A value for each switch, each of `SETTINGS`, `rate_factor` and `printed`."""

# The settings that the formulas read, with their values for a rule that lacks them.
SETTINGS: dict[str, float] = {
    "momentum": 0.0, "nesterov": False, "rho": 0.0, "centered": False, "beta1": 0.0, "beta2": 0.0, "epsilon": 0.0,
    "amsgrad": False, "weight_decay": 0.0, "initial_accumulator": 0.0, "decoupled_weight_decay": False,
    "dampening": 0.0, "maximize": False, "lr_decay": 0.0, "momentum_decay": 0.004,
}  # fmt: skip
# Each switch, with its values in words. The first value is torch's.
SWITCHES: dict[str, dict[str, str]] = {
    "epsilon_place": {
        "outside": "epsilon is added to the finished divisor, outside any root and after any bias correction",
        "inside": "epsilon is added inside the root",
        "uncorrected": "epsilon is added to the root before the bias correction",
        "inside_uncorrected": "epsilon is added inside the root, before the bias correction",
        "in_maximum": "epsilon is added to |g| inside the running maximum",
    },
    "bias": {
        "both": "the moments get their bias correction",
        "none": "there is no bias correction",
        "first": "only the first moment gets its bias correction",
        "second": "only the second moment gets its bias correction",
        "late": "the bias correction counts steps from 2",
        "frozen": "the bias correction stays at that of step 1",
        "unrooted": "the second moment's bias correction is applied outside the root",
        "beta1": "the second moment's bias correction uses beta1 in place of beta2",
        "swapped": "each moment's bias correction uses the other moment's beta",
    },
    "moment": {
        "fresh": "the step uses the first moment that includes its own gradient",
        "stale": "the step uses a stale first moment, from before its own gradient",
        "stale_corrected": "the step uses a stale first moment, with the bias correction of the step before",
    },
    "peak": {
        "raw": "AMSGrad takes its maximum before the bias correction",
        "corrected": "AMSGrad takes its maximum after the bias correction",
    },
    "decay": {
        "coupled": "weight decay is added to the gradient (L2)",
        "before": "weight decay is decoupled, and scaled by the learning rate",
        "after": "weight decay is decoupled, and applied after the step",
        "unscaled": "weight decay is decoupled, and not scaled by the learning rate",
        "after_unscaled": "weight decay is decoupled, applied after the step, and not scaled by the learning rate",
    },
    "buffer": {
        "gradients": "the learning rate multiplies the momentum buffer",
        "steps": "the learning rate is inside the momentum buffer",
        "average": "the momentum buffer is an average, which weighs the gradient by 1 - momentum",
    },
    "schedule": {
        "slow": "Nadam's momentum schedule is beta1*(1 - 0.96^(0.004*t)/2)",
        "fast": "Nadam's momentum schedule is beta1*(1 - 0.96^t/2)",
        "constant": "Nadam's momentum is beta1, with no schedule",
    },
}
_HYPERPARAMETER_ERROR = 2.0**-24  # Libraries keep them in float32, whatever the variable's dtype.


class _Ball:
    """float64 values, each with a first-order bound on the error of computing it in the trace's dtype."""

    __slots__ = ("error", "grid", "value")

    def __init__(self, value: Any, error: Any, grid: tuple[float, float]) -> None:
        self.value, self.error, self.grid = value, error, grid

    def result(self, value: Any, error: Any, roundings: int = 1) -> "_Ball":
        """A value with the error that it inherits, and that of its own roundings."""
        unit, tiny = self.grid
        return _Ball(value, error + (abs(value) * (unit * roundings) + tiny), self.grid)

    def __add__(self, other: "_Ball") -> "_Ball":
        return self.result(self.value + other.value, self.error + other.error)

    def __sub__(self, other: "_Ball") -> "_Ball":
        return self.result(self.value - other.value, self.error + other.error)

    def __mul__(self, other: "_Ball") -> "_Ball":
        return self.result(self.value * other.value, abs(self.value) * other.error + abs(other.value) * self.error)

    def __truediv__(self, other: "_Ball") -> "_Ball":
        value = self.value / other.value
        return self.result(value, (self.error + abs(value) * other.error) / abs(other.value), 2)

    def sqrt(self) -> "_Ball":
        """With room for a root that starts from the CPU's estimate."""
        root = np.sqrt(np.maximum(self.value, 0))
        return self.result(root, self.error / np.maximum(root + root, np.sqrt(self.error) + 1e-300), 4)

    def maximum(self, other: "_Ball") -> "_Ball":
        return _Ball(np.maximum(self.value, other.value), np.maximum(self.error, other.error), self.grid)


class _Run:
    """The state of several formulas of one optimizer."""

    def __init__(self, optimizer: str, formulas: Sequence[Formula], dtype: np.dtype) -> None:
        info = ml_dtypes.finfo(dtype)
        self.grid = float(info.eps) / 2, float(info.smallest_subnormal if dtype == np.float16 else info.tiny)
        method = "_adam" if optimizer in ("adamw", "adamax", "nadam") else f"_{optimizer}"
        if not hasattr(self, method):
            raise ValueError(f"no rule gives this run's bits, and explain has no formula for {optimizer} to say why")
        self.optimizer, self.direction = optimizer, getattr(self, method)
        columns = {key: [formula[key] for formula in formulas] for key in formulas[0]}
        self.choices = {key: list(dict.fromkeys(column)) for key, column in columns.items()}
        self.columns: dict[str, Any] = {
            key: np.array(column)[:, None] if len(self.choices[key]) > 1 else np.array(column[0])[()]
            for key, column in columns.items()
        }
        self.masks: dict[tuple[str, Any], Any] = {}
        self.one, self.zero = self.exact(np.float64(1)), self.exact(np.float64(0))
        self.epsilon, self.weight_decay = self.setting("epsilon"), self.setting("weight_decay")
        self.first = self.peak = self.buffer = self.deltas = self.zero
        self.second = self.setting("initial_accumulator")
        self.product = self.one
        self.t = 0

    def exact(self, value: Any) -> _Ball:
        return _Ball(value, 0.0, self.grid)

    def setting(self, name: str) -> _Ball:
        return self.hyperparameter(self.columns[name])

    def hyperparameter(self, value: Any) -> _Ball:
        return _Ball(value, abs(value) * _HYPERPARAMETER_ERROR, self.grid)

    def pick(self, key: str, otherwise: Callable[[], _Ball], cases: Mapping[Any, Callable[[], _Ball]]) -> _Ball:
        """For each formula, the case that its value of `key` names."""
        choices = self.choices[key]
        if len(choices) == 1:
            return cases.get(choices[0], otherwise)()
        result = otherwise()
        for choice in choices:
            if choice in cases:
                if (key, choice) not in self.masks:
                    self.masks[key, choice] = self.columns[key] == choice
                mask, case = self.masks[key, choice], cases[choice]()
                value, error = np.where(mask, case.value, result.value), np.where(mask, case.error, result.error)
                result = _Ball(value, error, self.grid)
        return result

    def average(self, mean: _Ball, x: _Ball, name: str) -> _Ball:
        """One bound for both of the usual forms, β·mean + (1 − β)·x and mean + (1 − β)·(x − mean)."""
        keep = self.columns[name]
        fresh, old, new = 1 - keep, abs(mean.value), abs(x.value)
        weights = (2 * self.grid[0] * fresh + _HYPERPARAMETER_ERROR) * (old + new) + self.grid[0] * old
        return mean.result(keep * mean.value + fresh * x.value, keep * mean.error + fresh * x.error + weights)

    def correction(self, name: str, moment: str, step: int) -> _Ball:
        def at(t: int, beta: str = name) -> _Ball:
            power = self.columns[beta] ** t
            return self.one.result(1 - power, power * (2 * t + 1) * _HYPERPARAMETER_ERROR)

        other = "second" if moment == "first" else "first"
        cases = {
            "none": lambda: self.one,
            other: lambda: self.one,
            "late": lambda: at(step + 1),
            "frozen": lambda: at(1),
            "swapped": lambda: at(step, "beta2" if moment == "first" else "beta1"),
        }
        if moment == "second":
            cases["unrooted"] = lambda: at(step) * at(step)
            cases["beta1"] = lambda: at(step, "beta1")
        return self.pick("bias", lambda: at(step), cases)

    def root(self, x: _Ball, correction: _Ball | None = None, usual: str = "outside") -> _Ball:
        corrected = x if correction is None else x / correction
        cases = {
            "outside": lambda: corrected.sqrt() + self.epsilon,
            "inside": lambda: (corrected + self.epsilon).sqrt(),
        }
        if correction is not None:
            cases["uncorrected"] = lambda: (x.sqrt() + self.epsilon) / correction.sqrt()
            cases["inside_uncorrected"] = lambda: ((x + self.epsilon) / correction).sqrt()
        return self.pick("epsilon_place", cases.pop(usual), cases)

    def step(self, p: _Ball, gradient: np.ndarray, rate: float) -> _Ball:
        self.t += 1
        sign = 1 - 2.0 * self.columns["maximize"]
        lr = self.hyperparameter(rate * self.columns["rate_factor"] / (1 + (self.t - 1) * self.columns["lr_decay"]))
        plain = self.exact(gradient * sign)
        if self.choices["weight_decay"] == [0]:
            return self.descend(p, self.direction(plain), lr)
        decay, shrink = self.weight_decay, lr * self.weight_decay
        g = self.pick("decay", lambda: plain, {"coupled": lambda: plain + decay * p})
        cases = {"before": lambda: p * (self.one - shrink), "unscaled": lambda: p * (self.one - decay)}
        new = self.descend(self.pick("decay", lambda: p, cases), self.direction(g), lr)
        cases = {"after": lambda: new * (self.one - shrink), "after_unscaled": lambda: new * (self.one - decay)}
        return self.pick("decay", lambda: new, cases)

    def descend(self, p: _Ball, direction: _Ball, lr: _Ball) -> _Ball:
        if self.choices["momentum"] == [0]:
            new = p - lr * direction
            return new.result(new.value, new.error) if self.optimizer == "nadam" else new  # It may add two terms.
        momentum, one = self.setting("momentum"), self.one
        weight = self.pick("buffer", lambda: one, {"steps": lambda: lr, "average": lambda: one - momentum})
        term = weight * direction
        damped = term if self.t == 1 or self.choices["dampening"] == [0] else term * (one - self.setting("dampening"))
        buffer = self.buffer = momentum * self.buffer + damped
        ahead = self.pick("nesterov", lambda: buffer, {True: lambda: term + momentum * buffer})
        new = p - self.pick("buffer", lambda: lr, {"steps": lambda: one}) * ahead
        # XLA adds Nesterov's two terms to the parameter one at a time.
        return self.pick("nesterov", lambda: new, {True: lambda: new.result(new.value, new.error)})

    def _sgd(self, g: _Ball) -> _Ball:
        return g

    def _adagrad(self, g: _Ball) -> _Ball:
        self.second = self.second + g * g
        return g / self.root(self.second)

    def _rmsprop(self, g: _Ball) -> _Ball:
        square = self.second = self.average(self.second, g * g, "rho")
        if True in self.choices["centered"]:
            self.first = self.average(self.first, g, "rho")
        return g / self.root(self.pick("centered", lambda: square, {True: lambda: square - self.first * self.first}))

    def _adadelta(self, g: _Ball) -> _Ball:
        self.second = self.average(self.second, g * g, "rho")
        delta = self.root(self.deltas, usual="inside") / self.root(self.second, usual="inside") * g
        self.deltas = self.average(self.deltas, delta * delta, "rho")
        return delta

    def _adam(self, g: _Ball) -> _Ball:
        old, self.first = self.first, self.average(self.first, g, "beta1")
        first = self.pick("moment", lambda: old, {"fresh": lambda: self.first})
        if self.optimizer == "nadam":
            numerator = self._look_ahead(g, first)
        else:
            earlier = {"stale_corrected": lambda: self.correction("beta1", "first", max(self.t - 1, 1))}
            numerator = first / self.pick("moment", lambda: self.correction("beta1", "first", self.t), earlier)
        if self.optimizer == "adamax":
            size = _Ball(abs(g.value), g.error, self.grid)
            floor = self.pick("epsilon_place", lambda: size, {"in_maximum": lambda: size + self.epsilon})
            norm = self.second = (self.setting("beta2") * self.second).maximum(floor)
            return numerator / self.pick("epsilon_place", lambda: norm + self.epsilon, {"in_maximum": lambda: norm})
        square = self.second = self.average(self.second, g * g, "beta2")
        correction = self.correction("beta2", "second", self.t)
        if True in self.choices["amsgrad"]:
            peak = self.peak = self.peak.maximum(
                self.pick("peak", lambda: square, {"corrected": lambda: square / correction})
            )
            raw = self.pick("peak", lambda: peak, {"corrected": lambda: peak * correction})
            square = self.pick("amsgrad", lambda: self.second, {True: lambda: raw})
        return numerator / self.root(square, correction)

    def _look_ahead(self, g: _Ball, first: _Ball) -> _Ball:
        def momentum(t: int) -> _Ball:
            schedule, beta1 = self.columns["schedule"], self.columns["beta1"]
            rising = beta1 * (1 - 0.5 * 0.96 ** (t * np.where(schedule == "fast", 1, self.columns["momentum_decay"])))
            mu = self.hyperparameter(np.where(schedule == "constant", beta1, rising))
            return mu.result(mu.value, mu.error, 4)

        mu, following, one = momentum(self.t), momentum(self.t + 1), self.one
        self.product = self.product * mu
        return following * first / (one - self.product * following) + (one - mu) * g / (one - self.product)


def predictions(
    trace: Trace, formulas: Sequence[Formula], rates: Sequence[float], elements: Any = slice(None)
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """For each known row of values: that row, each formula's prediction of it, and how far off rounding could put it.

    Where every step is known, each starts from the trace's own values, so that errors don't pile up.
    """
    run = _Run(trace.optimizer, formulas, trace.dtype)
    rows = trace._value_rows[:, elements].astype(np.float64)
    shape, printed = (len(formulas), rows.shape[1]), run.columns["printed"]
    p = run.exact(trace.start.ravel()[elements].astype(np.float64))
    for t, rate in enumerate(rates):
        p = run.step(p, trace._gradient_rows[t, elements].astype(np.float64), rate)
        if trace._stepwise or t == trace.steps - 1:
            row = rows[t if trace._stepwise else 0]
            slack = p.error if run.choices["printed"] == [0] else p.error + 2 * printing_error(row, printed)
            yield row, np.broadcast_to(p.value, shape), np.broadcast_to(slack, shape)
            p = run.exact(row)


def printing_error(values: np.ndarray, printed: Any) -> np.ndarray:
    """Half the last printed place. `printed` counts decimals, or significant digits if negative; 0 is for all."""
    leading = np.floor(np.log10(np.maximum(abs(values), 1e-300))) + 1
    return np.where(printed == 0, 0, 0.5 * 10.0 ** np.where(printed > 0, -printed, leading + printed))


def misfits(trace: Trace, formulas: Sequence[Formula], rates: Sequence[float], elements: Any = slice(None)) -> Any:
    """A score for each formula and element: 0 if rounding explains every step, and larger the worse they are missed."""
    total: Any = 0.0
    info = ml_dtypes.finfo(trace.dtype)
    alive = np.isfinite(trace.start.ravel()[elements].astype(np.float64))
    for row, value, slack in predictions(trace, formulas, rates, elements):
        ratio = abs(row - value) / slack
        if not np.isfinite(ratio).all():
            # A NaN or an infinity is explained if the formula has one too, or if its result is mostly error.
            lost = ~(abs(value) <= float(info.max)) | ~(slack < 0.25 * abs(value))
            excused = np.where(np.isfinite(row), np.isfinite(value), lost) | ~alive
            ratio = np.where(np.isfinite(ratio), ratio, np.where(excused, 0, 1e9))
            alive &= np.isfinite(row)
        # A miss is sized in one unit for all formulas, or those with the widest bounds would seem the nearest.
        size = np.fmin(abs(row - value) / (abs(row) * float(info.eps) + float(info.tiny)), 1e9)
        total = total + np.where(ratio > 1, np.log1p(size), 0)
    return total
