"""Writes out a rule's order of operations, by running it on text."""

from ..._arithmetic.optimizers.dialects import Ops
from .replay import Candidate

_NAMES = {
    "exp_avg": "m",
    "exp_avg_sq": "v",
    "max_exp_avg_sq": "v_max",
    "exp_inf": "u",
    "momentum_buffer": "b",
    "sum": "v",
    "square_avg": "v",
    "grad_avg": "m",
    "acc_delta": "d",
    "keep": "β",
    "fresh": "(1−β)",
    "keep1": "β₁",
    "fresh1": "(1−β₁)",
    "keep2": "β₂",
    "fresh2": "(1−β₂)",
    "epsilon": "ε",
    "one": "1",
    "zero": "0",
    "lerp": "w",
    "step": "(−rate)",
    "lr": "rate",
    "momentum": "μ",
}


class _Text:
    """An expression. `rank` is 0 for a sum, 1 for a product and 2 for what needs no brackets."""

    def __init__(self, text: str, rank: int = 2) -> None:
        self.text, self.rank = text, rank

    def _joined(self, sign: str, rank: int, other: "_Text") -> "_Text":
        left = self.text if self.rank >= rank else f"({self.text})"
        return _Text(left + sign + (other.text if other.rank > rank else f"({other.text})"), rank)

    def __add__(self, other: "_Text") -> "_Text":
        return self._joined(" + ", 0, other)

    def __sub__(self, other: "_Text") -> "_Text":
        return self._joined(" − ", 0, other)

    def __mul__(self, other: "_Text") -> "_Text":
        return self._joined("·", 1, other)

    def __truediv__(self, other: "_Text") -> "_Text":
        return self._joined("/", 1, other)

    def __neg__(self) -> "_Text":
        return _Text("")._joined("−", 1, self)


def _call(name: str, *arguments: _Text) -> _Text:
    return _Text(f"{name}({', '.join(x.text for x in arguments)})")


class _Writer(Ops):
    def sqrt(self, x: _Text) -> _Text:
        return _call("sqrt", x)

    def rsqrt(self, x: _Text) -> _Text:
        return _call("rsqrt", x)

    def fma(self, a: _Text, b: _Text, c: _Text) -> _Text:
        return _call("fma", a, b, c)

    def maximum(self, a: _Text, b: _Text) -> _Text:
        return _call("max", a, b)

    def abs(self, x: _Text) -> _Text:
        return _Text(f"|{x.text}|")

    def select_positive(self, test: _Text, a: _Text, b: _Text) -> _Text:
        return a


def expressions(candidate: Candidate) -> dict[str, str]:
    """How each state tensor, and then the parameter p, is computed."""
    rule, h = candidate.rule, candidate.settings
    coefficients, _ = rule.coefficients(h, 1.0, 1, rule.initial_carried(h))
    state, named = (
        {key: _Text(_NAMES.get(key, key)) for key in keys} for keys in (rule.initial_state(h), coefficients)
    )
    p, new = rule.update(_Writer(), rule.options(h), _Text("p"), _Text("g"), state, named)
    lines = {**{_NAMES[key]: x.text for key, x in new.items()}, "p": p.text}
    for name in sorted(lines, key=lambda name: -len(lines[name])):
        for other in lines.keys() - {name}:
            lines[other] = (
                lines[other]
                .replace(lines[name], name)
                .replace(f"({name})", name)
                .replace(f"sqrt{name}", f"sqrt({name})")
            )
    return lines
