"""The fast pass of every reduction: sums of a short block of terms, with a rigorous error bound.

A cascade of depth d keeps d + 1 running sums. A term enters the first; each of the first d adds by `two_sum` and hands
its exact error on to the next. Only the last sum rounds. Let t be the numbers that enter it, and m the sum of |t|.

Proof of the bound. If no t passes through more than c additions, the last sum errs by at most cu/(1 - cu) * m,
whatever their order (Higham, Accuracy and Stability of Numerical Algorithms, section 4.2). A t that was itself computed
with up to three roundings adds 3u|t| more, to first order. A block has `steps` steps with at most `entries` numbers
entering in each, and merging lanes costs at most 12 more additions. So (steps * entries + 16) * u * m bounds the whole
error, the spare u covering all second-order terms, since c < 2**10. If that product underflows it still holds: the
errors of additions are multiples of the smallest float. Products that may have underflowed add `slack` to m.

At depth 0 this is a plain float64 sum, 29 bits better than float32 needs. At greater depths m is zero, and the result
known exactly, whenever the sums above the last one hold it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ..formats import FLOAT64, Format
from ..ops import Real, RealOps
from . import error_bounds
from .error_bounds import Ball, U, two_product, two_sum

# How many sums each kind of term feeds: "moments" are the deviations from a row's first element, and their squares.
SUMS = {"sum": 1, "square": 1, "product": 1, "moments": 2}
_SAFE_PRODUCT = 2.0**-969
# Ties are common in rows this short, and the shallowest pass cannot settle them.
SHORT = 64


def first_depth(wide: bool, target: Format) -> int:
    """The shallowest cascade that usually certifies a result. `wide` is as for `terms`."""
    return int(wide or target == FLOAT64)


def exact_depth(wide: bool, term: str = "sum") -> int:
    """The shallowest that usually holds the exact sum."""
    return 1 if term == "sum" and not wide else 2


class Term(NamedTuple):
    """One element's share of a sum."""

    leading: Real  # exact, except at depth 0
    trailing: Sequence[Real] = ()  # exact
    rounded: Sequence[Real] = ()
    slack: Real = None

    @property
    def entries(self) -> int:
        return 1 + len(self.trailing) + len(self.rounded)


def terms(ops: RealOps, kind: str, x: Real, y: Real, depth: int, wide: bool, scaled: bool = False) -> list[Term]:
    """The terms of one element. Inputs that are not `wide` have exact products in float64, and those
    that are `scaled` have none that underflows."""
    if kind == "sum":
        return [Term(x)]
    if kind != "moments":
        y = x if kind == "square" else y
        return [_product(ops, x, y, scaled) if wide else Term(x * y)]
    if depth == 0:
        deviation = x - y
        return [Term(deviation), Term(deviation * deviation)]
    high, low = two_sum(x, -y)
    square = _product(ops, high, high, scaled)
    slack = None if scaled else ops.select(low != 0, _SAFE_PRODUCT, square.slack)
    return [Term(high, [low]), square._replace(rounded=[low * (high + high + low)], slack=slack)]


def _product(ops: RealOps, x: Real, y: Real, scaled: bool) -> Term:
    product, error = two_product(ops, x, y)
    if scaled:
        return Term(product, [error])
    size = ops.abs(product)
    risky = (size < _SAFE_PRODUCT) & (x != 0) & (y != 0)
    return Term(product, [error], slack=ops.select(risky, size + _SAFE_PRODUCT, 0))


class Cascade(NamedTuple):
    sums: tuple[Real, ...]
    magnitude: Real

    def _enter(self, ops: RealOps, t: Real, level: int) -> "Cascade":
        sums = list(self.sums)
        sums[level:-1], t = error_bounds.hand_down(sums[level:-1], t)
        sums[-1] = sums[-1] + t
        return Cascade(tuple(sums), self.magnitude + ops.abs(t))

    def add(self, ops: RealOps, term: Term) -> "Cascade":
        last = len(self.sums) - 1
        state = self._enter(ops, term.leading, 0)
        for t in term.trailing:
            state = state._enter(ops, t, min(1, last))
        for t in term.rounded:
            state = state._enter(ops, t, last)
        return state if term.slack is None else state._replace(magnitude=state.magnitude + term.slack)

    def merge(self, ops: RealOps, other: "Cascade") -> "Cascade":
        state = Cascade((*self.sums[:-1], self.sums[-1] + other.sums[-1]), self.magnitude + other.magnitude)
        for level, t in enumerate(other.sums[:-1]):
            state = state._enter(ops, t, level)
        return state

    def add_to(self, ops: RealOps, ball: Ball, steps: Real, entries: int) -> Ball:
        radius = ball.radius + self.magnitude * ((steps * entries + 16) * U)
        ball = error_bounds.add(ops, ball._replace(radius=radius), self.sums[0])
        for t in self.sums[1:]:
            ball = error_bounds.add_small(ops, ball, t)
        return ball
