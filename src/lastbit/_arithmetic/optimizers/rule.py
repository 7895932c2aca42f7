"""What the dialects share: settings, the operations that an engine supplies, and the shape of a rule."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

from ..formats import FLOAT32, FLOAT64, Format
from .scalars import Power, Scalar, scalar_type

Value = Any
"""An engine's elements. They overload + - * / and unary -, each with one rounding, and never meet a Python number."""
Named = SimpleNamespace
Numbers = dict[str, float]


class Ops(ABC):
    """The operations that rules need besides the operators."""

    @abstractmethod
    def sqrt(self, x: Value) -> Value:
        """The square root."""

    @abstractmethod
    def rsqrt(self, x: Value) -> Value:
        """1 / sqrt(x), with two roundings."""

    @abstractmethod
    def fma(self, a: Value, b: Value, c: Value) -> Value:
        """a·b + c, with one rounding."""

    @abstractmethod
    def maximum(self, a: Value, b: Value) -> Value:
        """The larger value, or NaN if either is NaN."""

    @abstractmethod
    def abs(self, x: Value) -> Value:
        """The magnitude."""

    @abstractmethod
    def select_positive(self, test: Value, a: Value, b: Value) -> Value:
        """`a` where `test` > 0, else `b`."""

    def narrow(self, x: Value) -> Value:
        """Marks where a library that computes in float32 stores a 16-bit tensor. Fused engines leave it alone."""
        return x


@dataclass(frozen=True)
class Settings:
    """Hyper-parameters, as `Rule.settings` completes them. The last five are torch's alone."""

    momentum: float = 0.0
    nesterov: bool = False
    rho: float = 0.0
    centered: bool = False
    beta1: float = 0.0
    beta2: float = 0.0
    epsilon: float = 0.0
    amsgrad: bool = False
    weight_decay: float = 0.0
    initial_accumulator: float = 0.0
    decoupled_weight_decay: bool = False
    dampening: float = 0.0
    maximize: bool = False
    lr_decay: float = 0.0
    momentum_decay: float = 0.004


class Options(NamedTuple):
    """All that a rule's Python branches depend on. With the rule, this is the key of a compiled kernel."""

    momentum: bool
    nesterov: bool
    centered: bool
    amsgrad: bool
    decay: bool
    decoupled: bool
    maximize: bool
    lerp_from_end: bool = False
    divides: bool = False


_BETAS = {"beta1": 0.9, "beta2": 0.999}
_COMMON_DEFAULTS: dict[str, dict[str, Any]] = {
    "sgd": {"momentum": 0.0, "nesterov": False},
    "adagrad": {"initial_accumulator": 0.1},
    "rmsprop": {"rho": 0.9, "momentum": 0.0, "centered": False, "initial_accumulator": 0.0},
    "adadelta": {},
    "adam": {**_BETAS, "amsgrad": False},
    "adamw": {**_BETAS, "amsgrad": False},
    "adamax": _BETAS,
    "nadam": _BETAS,
}
# State tensors have torch's names in every dialect. Each is kept always, or when the option beside it is on.
_ADAM_SLOTS = {"exp_avg": "", "exp_avg_sq": "", "max_exp_avg_sq": "amsgrad"}
_SLOTS = {
    "sgd": {"momentum_buffer": "momentum"},
    "adagrad": {"sum": ""},
    "rmsprop": {"square_avg": "", "momentum_buffer": "momentum", "grad_avg": "centered"},
    "adadelta": {"square_avg": "", "acc_delta": ""},
    "adam": _ADAM_SLOTS,
    "adamw": _ADAM_SLOTS,
    "adamax": {"exp_avg": "", "exp_inf": ""},
    "nadam": {"exp_avg": "", "exp_avg_sq": ""},
}
_BELOW_ONE = ("beta1", "beta2")


class Rule(ABC):
    """One optimizer in one dialect. An engine runs it like this:

        settings = rule.settings(beta1=0.8)
        options = rule.options(settings)
        state = {name: full(value) for name, value in rule.initial_state(settings).items()}
        carried = rule.initial_carried(settings)
        for step in 1, 2, ...:
            coefficients, carried = rule.coefficients(settings, learning_rate, step, carried)
            parameter, state = rule.update(ops, options, parameter, gradient, state, broadcast(coefficients))

    `coefficients` runs on the host. `update` is straight-line code, so it can be traced.

    In the dialects, p is the parameter, g the gradient, s the state, c the coefficients, o the options, h the
    settings, t the step, and T the type of scalars in the parameter's format.
    """

    dialect: ClassVar[str]
    optimizer: ClassVar[str]
    framework: ClassVar[str | None]
    """Whose primitives `native=True` borrows."""
    flushes: ClassVar[bool] = True
    """Whether the library takes subnormal inputs and results to zero."""
    widens: ClassVar[bool] = False
    """Whether 16-bit values are computed in float32 up to each `ops.narrow`, and not rounded at every operation."""
    counts_each_variable: ClassVar[bool] = False
    """Whether a variable's step count stands still while it has no gradient."""
    estimates_root: ClassVar[bool] = False
    """Whether the library's float32 root depends on the CPU."""

    _extra: ClassVar[Mapping[str, Any]] = {}
    """Settings that every optimizer of the dialect takes, with their defaults."""
    _private: ClassVar[tuple[str, ...]] = ()
    """Settings that the rule takes, but `lastbit.optim` doesn't offer."""
    _defaults: ClassVar[Mapping[str, Any]] = {}
    """Defaults beyond the common ones. None withdraws a setting."""
    learning_rate: ClassVar[float | None] = 0.001
    formula: ClassVar[Mapping[str, str]] = {}
    """Where the rule's mathematics departs from torch's, in the terms of `lastbit._tools.explain.formulas`."""

    @property
    def defaults(self) -> dict[str, Any]:
        """The public settings that this rule takes, with their defaults."""
        merged = {**_COMMON_DEFAULTS[self.optimizer], **self._extra, **self._defaults}
        return {name: value for name, value in merged.items() if value is not None}

    def settings(self, **given: Any) -> Settings:
        """Check hyper-parameters, and give those left out, or None, the dialect's defaults."""
        values = self.defaults
        for name, value in given.items():
            if value is None:
                continue
            value = checked_setting(name, value)
            if name in values or name in self._private:
                values[name] = value
            elif value:
                raise ValueError(
                    f"{self.dialect}'s {self.optimizer} has no {name}; leave it out, or use another dialect"
                )
        return Settings(**values)

    def options(self, settings: Settings, size: int | None = None, format: Format = FLOAT32) -> Options:
        """The static options. Only optax's arithmetic depends on the variable's size and format."""
        h = settings
        moving, decay = h.momentum != 0, h.weight_decay != 0
        return Options(
            moving, moving and h.nesterov, h.centered, h.amsgrad, decay, h.decoupled_weight_decay, h.maximize
        )

    def initial_state(self, settings: Settings) -> Numbers:
        """The name of each state tensor, with the value that fills it at first."""
        slots = _SLOTS[self.optimizer]
        return {
            name: settings.initial_accumulator if name in ("sum", "square_avg") else 0.0
            for name, option in slots.items()
            if not option or getattr(settings, option)
        }

    def initial_carried(self, settings: Settings) -> Numbers:
        """The scalar state before the first step."""
        return {}

    def coefficients(
        self,
        settings: Settings,
        learning_rate: float,
        step: int,
        carried: Mapping[str, float],
        format: Format = FLOAT32,
        power: Power | None = None,
    ) -> tuple[Numbers, Numbers]:
        """The coefficients of a step, counted from 1, and the scalar state after it.

        Their names depend only on the options. Their values are exact in `format`, or in float32 if the rule widens.
        """
        T = scalar_type(format, self.flushes, power)
        store = T.of(FLOAT32) if self.widens and format != FLOAT64 else T
        carried = dict(carried)
        named = self._coefficients(T, settings, float(learning_rate), step, carried)
        if settings.weight_decay:
            named["decay"] = self._decay_coefficient(T, settings, float(learning_rate))
        return {k: float(store(v)) for k, v in named.items()}, {k: float(v) for k, v in carried.items()}

    def update(
        self,
        ops: Ops,
        options: Options,
        parameter: Value,
        gradient: Value,
        state: Mapping[str, Value],
        coefficients: Mapping[str, Value],
    ) -> tuple[Value, dict[str, Value]]:
        """The new parameter and state."""
        s, c = Named(**state), Named(**coefficients)
        p, g = parameter, -gradient if options.maximize else gradient
        if options.decay:
            p, g = self._decay(ops, options, p, g, c)
        return self._update(ops, options, p, g, s, c), vars(s)

    @abstractmethod
    def _coefficients(self, T: type[Scalar], h: Settings, lr: float, t: int, carried: Numbers) -> Numbers:
        """Name the step's coefficients, and advance `carried` in place."""

    @abstractmethod
    def _update(self, ops: Ops, o: Options, p: Value, g: Value, s: Named, c: Named) -> Value:
        """Assign the new state to `s`, and return the new parameter."""

    def _decay_coefficient(self, T: type[Scalar], h: Settings, lr: float) -> float:
        return h.weight_decay

    def _decay(self, ops: Ops, o: Options, p: Value, g: Value, c: Named) -> tuple[Value, Value]:
        """The parameter and gradient after any weight decay that comes before the update."""
        return p, g

    def __repr__(self) -> str:
        return f"<{self.dialect} {self.optimizer}>"


def checked_setting(name: str, value: Any) -> Any:
    """A hyper-parameter as a Python bool or float, if it is in range."""
    if isinstance(getattr(Settings, name), bool):
        if value not in (True, False):
            raise ValueError(f"{name} must be true or false, not {value!r}")
        return bool(value)
    number = float(value) if hasattr(value, "__float__") and not isinstance(value, bool) else math.nan
    if name in _BELOW_ONE and not 0 <= number < 1:
        raise ValueError(f"{name} must be at least 0 and below 1, not {value!r}")
    if name == "rho" and not 0 <= number <= 1:
        raise ValueError(f"rho must be from 0 to 1, not {value!r}")
    if not 0 <= number < math.inf:
        raise ValueError(f"{name} must be a finite number, 0 or more, not {value!r}")
    return number
