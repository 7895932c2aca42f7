"""Writes out a rule's order of operations, by running it on text."""

from functools import partialmethod

from ..._arithmetic.optimizers.rule import Ops
from ..._arithmetic.symbolic import Value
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
    "keep": "beta",
    "fresh": "(1-beta)",
    "keep1": "beta1",
    "fresh1": "(1-beta1)",
    "keep2": "beta2",
    "fresh2": "(1-beta2)",
    "epsilon": "eps",
    "one": "1",
    "zero": "0",
    "lerp": "w",
    "step": "(-rate)",
    "lr": "rate",
    "momentum": "momentum",
}
# How each operator is written, and its rank. An operand of a lower rank needs brackets.
_SIGNS = {"+": (" + ", 0), "-": (" - ", 0), "*": ("*", 1), "/": ("/", 1)}


class _Writer(Ops[Value]):
    """Each `Value` holds an expression's text and rank."""

    def atom(self, text: str) -> Value:
        return Value(self, (text, 2))

    def _join(self, sign: str, rank: int, a: Value, b: Value) -> Value:
        (left, left_rank), (right, right_rank) = a.raw, b.raw
        left, right = left if left_rank >= rank else f"({left})", right if right_rank > rank else f"({right})"
        return Value(self, (left + sign + right, rank))

    def _call(self, name: str, *arguments: Value) -> Value:
        return self.atom(f"{name}({', '.join(x.raw[0] for x in arguments)})")

    def binary(self, symbol: str, a: Value, b: Value) -> Value:
        return self._join(*_SIGNS[symbol], a, b)

    def unary(self, symbol: str, x: Value) -> Value:
        return self._join("-", 1, self.atom(""), x)

    sqrt, rsqrt = partialmethod(_call, "sqrt"), partialmethod(_call, "rsqrt")
    fma, maximum = partialmethod(_call, "fma"), partialmethod(_call, "max")

    def abs(self, x: Value) -> Value:
        return self.atom(f"|{x.raw[0]}|")

    def select_positive(self, test: Value, a: Value, b: Value) -> Value:
        return a


def expressions(candidate: Candidate) -> dict[str, str]:
    """How each state tensor, and then the parameter p, is computed."""
    rule, h, ops = candidate.rule, candidate.settings, _Writer()
    coefficients, _ = rule.coefficients(h, 1.0, 1, rule.initial_carried(h))
    state, named = (
        {key: ops.atom(_NAMES.get(key, key)) for key in keys} for keys in (rule.initial_state(h), coefficients)
    )
    p, new = rule.update(ops, rule.options(h), ops.atom("p"), ops.atom("g"), state, named)
    lines = {**{_NAMES.get(key, key): x.raw[0] for key, x in new.items()}, "p": p.raw[0]}
    for name in sorted(lines, key=lambda name: -len(lines[name])):
        for other in lines.keys() - {name}:
            lines[other] = (
                lines[other]
                .replace(lines[name], name)
                .replace(f"({name})", name)
                .replace(f"sqrt{name}", f"sqrt({name})")
            )
    return lines
