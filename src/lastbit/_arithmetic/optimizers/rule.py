"""The shape of an update rule, and the operations that an engine supplies to it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple, Protocol, Self, TypeVar

from ..formats import FLOAT32, FLOAT64, Format
from .scalars import Power, Scalar, scalar_type

Named = SimpleNamespace
Numbers = dict[str, float]
X = TypeVar("X")


class Operand(Protocol):
    """An engine's elements. Each operator rounds once, and none takes a Python number."""

    def __add__(self, other: Self, /) -> Self: ...
    def __sub__(self, other: Self, /) -> Self: ...
    def __mul__(self, other: Self, /) -> Self: ...
    def __truediv__(self, other: Self, /) -> Self: ...
    def __neg__(self) -> Self: ...


class Ops(Protocol[X]):
    """The operations that rules need besides the operators."""

    def abs(self, x: X, /) -> X: ...
    def sqrt(self, x: X, /) -> X: ...

    def rsqrt(self, x: X, /) -> X:
        """1 / sqrt(x), with two roundings."""

    def fma(self, a: X, b: X, c: X, /) -> X:
        """a·b + c, with one rounding."""

    def maximum(self, a: X, b: X, /) -> X:
        """The larger value, or NaN if either is NaN."""

    def select_positive(self, test: X, a: X, b: X, /) -> X:
        """`a` where `test` > 0, else `b`."""

    def narrow(self, x: X, /) -> X:
        """Marks where a library that computes in float32 stores a 16-bit tensor. Fused engines leave it alone."""
        return x


class Settings:
    """A rule's hyper-parameters, as attributes. One that its dialect lacks reads as 0, which is off."""

    def __init__(self, **values: float) -> None:
        vars(self).update(values)

    def __getattr__(self, name: str) -> float:
        if name.startswith("_"):  # `copy` and `pickle` look for their hooks
            raise AttributeError(name)
        return 0.0


class Options(tuple[str, ...]):
    """The names of the switches that are on, which read as attributes. With the rule, this is a kernel's key."""

    @classmethod
    def of(cls, **switches: object) -> "Options":
        return cls(sorted(name for name, on in switches.items() if on))

    def __getattr__(self, name: str) -> bool:
        if name.startswith("_"):
            raise AttributeError(name)
        return name in self


class Range(NamedTuple):
    """The numbers from 0 to `highest`, and how an error describes them."""

    highest: float
    words: str


FINITE = Range(math.nextafter(math.inf, 0), "a finite number, 0 or more")
BELOW_ONE = Range(math.nextafter(1, 0), "at least 0 and below 1")
UP_TO_ONE = Range(1, "from 0 to 1")


class Rule(ABC):
    """One optimizer in one dialect, with its own settings and state. An engine runs it like this:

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
    learning_rate: ClassVar[float | None] = 0.001
    formula: ClassVar[Mapping[str, str]] = {}
    """Where the rule's mathematics departs from torch's, in the terms of `lastbit._tools.explain.formulas`."""

    # Each class adds its entries in these three to those of its bases.
    _defaults: ClassVar[dict[str, float | None]] = {}
    """The settings, with their defaults. A bool makes a switch, and None withdraws a setting."""
    _private: ClassVar[dict[str, float]] = {}
    """The same for settings that the rule takes, but `lastbit.optim` doesn't offer."""
    _ranges: ClassVar[Mapping[str, Range]] = {}
    """The range of each setting that is not `FINITE`."""
    # What they add up to:
    defaults: ClassVar[dict[str, float]]
    all_defaults: ClassVar[dict[str, float]]
    ranges: ClassVar[dict[str, Range]]

    def __init_subclass__(cls) -> None:
        def merge(table: str) -> dict[str, Any]:
            entries = {name: x for kind in reversed(cls.__mro__) for name, x in vars(kind).get(table, {}).items()}
            return {name: x for name, x in entries.items() if x is not None}

        cls.defaults, cls.ranges = merge("_defaults"), merge("_ranges")
        cls.all_defaults = cls.defaults | merge("_private")

    def check_setting(self, name: str, value: object) -> float:
        """One of this rule's hyper-parameters as a Python bool or float, if it is in range."""
        if isinstance(self.all_defaults[name], bool):
            if value not in (True, False):
                raise ValueError(f"{name} must be true or false, not {value!r}")
            return bool(value)
        number = float(value) if hasattr(value, "__float__") and not isinstance(value, bool) else math.nan
        highest, words = self.ranges.get(name, FINITE)
        if not 0 <= number <= highest:
            raise ValueError(f"{name} must be {words}, not {value!r}")
        return number

    def settings(self, **given: object) -> Settings:
        """Check hyper-parameters, and give those left out, or None, the dialect's defaults."""
        values = dict(self.all_defaults)
        for name, value in given.items():
            if value is not None and name in values:
                values[name] = self.check_setting(name, value)
            elif value not in (None, 0):
                raise ValueError(
                    f"{self.dialect}'s {self.optimizer} has no {name}; leave it out, or use another dialect"
                )
        return Settings(**values)

    def options(self, settings: Settings, size: int | None = None, format: Format = FLOAT32) -> Options:
        """All that `update` may branch on: whether each setting is other than 0, and the rule's own switches."""
        return Options.of(**vars(settings), **self._switches(settings, size, format))

    def initial_state(self, h: Settings) -> Numbers:
        """The name of each state tensor, with the value that fills it at first."""
        return {}

    def initial_carried(self, h: Settings) -> Numbers:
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
        named = self.unrounded_coefficients(T, settings, float(learning_rate), step, carried)
        return {k: float(store(v)) for k, v in named.items()}, {k: float(v) for k, v in carried.items()}

    def unrounded_coefficients(self, T: type[Scalar], h: Settings, lr: Any, t: Any, carried: Numbers) -> Numbers:
        """Advances `carried` in place. In torch's dialect, the last three may hold symbolic values."""
        named = self._coefficients(T, h, lr, t, carried)
        if h.weight_decay:
            named["decay"] = self._decay_coefficient(T, h, lr)
        return named

    def update(
        self, ops: Ops[X], o: Options, p: Any, g: Any, state: Mapping[str, X], coefficients: Mapping[str, X]
    ) -> tuple[X, dict[str, X]]:
        """The new parameter and state."""
        s, c = Named(**state), Named(**coefficients)
        g = -g if o.maximize else g
        if o.weight_decay:
            p, g = self._decay(ops, o, p, g, c)
        p = self._update(ops, o, p, g, s, c)
        return p, vars(s)

    @abstractmethod
    def _coefficients(self, T: type[Scalar], h: Settings, lr: float, t: int, carried: Numbers) -> Numbers:
        """Name the step's coefficients, and advance `carried` in place."""

    @abstractmethod
    def _update(self, ops: Ops, o: Options, p: Operand, g: Operand, s: Named, c: Named) -> Operand:
        """Assign the new state to `s`, and return the new parameter."""

    def _switches(self, h: Settings, size: int | None, format: Format) -> dict[str, bool]:
        """Options that no one setting decides. `size` and `format` are the variable's."""
        return {}

    def _decay_coefficient(self, T: type[Scalar], h: Settings, lr: float) -> float:
        return h.weight_decay

    def _decay(self, ops: Ops, o: Options, p: Operand, g: Operand, c: Named) -> tuple[Operand, Operand]:
        """The parameter and gradient after any weight decay that comes before the update."""
        return p, g

    def __repr__(self) -> str:
        """Compiled kernels are stored under this. Their key covers the source only of rules in this package."""
        return f"<{type(self).__module__}.{type(self).__qualname__}>"
