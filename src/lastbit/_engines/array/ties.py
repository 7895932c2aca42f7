"""Runs a stochastic rule on whole arrays, without keeping its intermediate values for the few elements that tie."""

from collections.abc import Callable, Sequence
from copy import copy
from typing import Any

import numpy as np

from ..._arithmetic.symbolic import Value
from .word_ops import ArrayOps

_TIED = -1


def settle_ties(ops: ArrayOps, rule: Callable[..., Value], *inputs: Value | None) -> Value:
    """The results of `rule(ops, *inputs)`, which may `repeat` a step on `(tied, up, *words)`.
    No result may be a word of all ones.

    XLA would store each array that the step reads, nine times the input in all. So the loop goes around the whole
    rule instead. Each turn tries one digit, and marks the results that still tie, which the next replaces.
    """

    def turn(inputs: Sequence[Value | None], k: Value | None = None, *carried: Value) -> tuple[Value, list[Value]]:
        state: list[Value] = []

        def once(step: Callable[..., tuple[Any, ...]], first: int, *initial: Value) -> list[Value]:
            state.extend(initial if k is None else step(k + first, k == k, k != k, *carried))
            return state

        vars(stepping := copy(ops))["repeat"] = once
        result = rule(stepping, *inputs)
        return ops.select(state[0], _TIED, result) if state else result, state

    def body(raws: tuple[Any, ...]) -> tuple[Any, ...]:
        k, result, *carried = (Value(ops, raw) for raw in raws)
        # Adding a zero that it cannot see through keeps XLA from moving work out of the loop, and storing that.
        varying = [None if x is None else x + ops.resize(k >> 31, ops.bits(x)) for x in inputs]
        again, state = turn(varying, k, *carried)
        return tuple(x.raw for x in (k + 1, ops.select(result == _TIED, again, result), *state[2:]))

    result, state = turn(inputs)
    if not state:
        return result
    start = ops.xp.asarray(np.uint32(0)), result.raw, *(x.raw for x in state[2:])
    return Value(ops, ops.while_loop(lambda raws: ops.xp.any((Value(ops, raws[1]) == _TIED).raw), body, start)[1])
