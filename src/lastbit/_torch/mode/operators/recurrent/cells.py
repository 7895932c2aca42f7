"""The arithmetic of each cell, in float32 or wider. It takes tensors, which autograd can follow, or a formula's terms.

Each `backward` gives the bits that autograd finds for its `forward`. So it takes autograd's steps, in autograd's order,
which decides how the gradients of a higher derivative are added up.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...fusion import Term, where
from ..activations import sigmoid_backward, tanh_backward

Value = Any
"""A tensor or a term."""


class Gates:
    """A term for each gate. It stands for the tensor that has those gates side by side."""

    def __init__(self, terms: Sequence[Term]) -> None:
        self.terms = terms

    def __add__(self, other: "Gates") -> "Gates":
        return Gates([x + y for x, y in zip(self.terms, other.terms, strict=True)])

    def sigmoid(self) -> "Gates":
        return Gates([x.sigmoid() for x in self.terms])

    def chunk(self, count: int, dim: int) -> Sequence[Term]:
        return self.terms


class Forward(NamedTuple):
    """The new state, and what `backward` needs."""

    state: Sequence[Value]
    kept: Sequence[Value]


class Backward(NamedTuple):
    """The gradients of each gate of the two projections, the second only if it differs, and of the carried state."""

    inputs: Sequence[Value]
    hidden: Sequence[Value] = ()
    carried: Value = None


class Cell(NamedTuple):
    """
    Attributes:
        forward: Takes the projections of the input and of the hidden state, and the part of the state that is carried.
        backward: Takes the new state's gradients, the kept values, and for each of those its own gradient or None.
            They have one only in a higher derivative.
        gates, parts, kept: How many gates it has, parts of its state, and kept values.
        carried: Which part of the old state it reads, other than through a projection.
    """

    forward: Callable[[Value, Value, Value], Forward]
    backward: Callable[[Sequence[Value], Sequence[Value], Sequence[Value]], Backward]
    gates: int
    parts: int
    kept: int
    carried: int | None


def _plus(earlier: Value, gradient: Value) -> Value:
    return gradient if earlier is None else earlier + gradient


def _through_sigmoid(gradient: Value, y: Value) -> Value:
    return torch.ops.aten.sigmoid_backward(gradient, y) if isinstance(y, Tensor) else sigmoid_backward(gradient, y)


def _through_tanh(gradient: Value, y: Value) -> Value:
    return torch.ops.aten.tanh_backward(gradient, y) if isinstance(y, Tensor) else tanh_backward(gradient, y)


def _through_relu(gradient: Value, y: Value) -> Value:
    return torch.ops.aten.threshold_backward(gradient, y, 0) if isinstance(y, Tensor) else where(y <= 0, 0, gradient)


def _relu(x: Value) -> Value:
    return x.relu() if isinstance(x, Tensor) else x.clamp(0)


def _first_gates(x: Value, size: int) -> Value:
    return x[..., :-size] if isinstance(x, Tensor) else Gates(x.terms[:-1])


def _last_gate(x: Value, size: int) -> Value:
    return x[..., -size:] if isinstance(x, Tensor) else x.terms[-1]


class _LstmKept(NamedTuple):
    enter: Value
    forget: Value
    candidate: Value
    leave: Value
    squashed: Value
    old_memory: Value


def _lstm(inputs: Value, hidden: Value, old_memory: Value) -> Forward:
    enter, forget, candidate, leave = (inputs + hidden).chunk(4, -1)
    forget = forget.sigmoid()
    remembered = forget * old_memory
    enter = enter.sigmoid()
    candidate = candidate.tanh()
    memory = remembered + enter * candidate
    leave = leave.sigmoid()
    squashed = memory.tanh()
    return Forward([leave * squashed, memory], _LstmKept(enter, forget, candidate, leave, squashed, old_memory))


def _lstm_backward(of_state: Sequence[Value], values: Sequence[Value], of_values: Sequence[Value]) -> Backward:
    of_hidden, of_memory = of_state
    kept, own = _LstmKept(*values), _LstmKept(*of_values)
    of_squashed = _plus(own.squashed, of_hidden * kept.leave)
    of_leave = _plus(own.leave, of_hidden * kept.squashed)
    of_memory = of_memory + _through_tanh(of_squashed, kept.squashed)
    of_leave = _through_sigmoid(of_leave, kept.leave)
    of_candidate = _plus(own.candidate, of_memory * kept.enter)
    of_enter = _plus(own.enter, of_memory * kept.candidate)
    of_candidate = _through_tanh(of_candidate, kept.candidate)
    of_enter = _through_sigmoid(of_enter, kept.enter)
    of_old_memory = _plus(own.old_memory, of_memory * kept.forget)
    of_forget = _through_sigmoid(_plus(own.forget, of_memory * kept.old_memory), kept.forget)
    return Backward([of_enter, of_forget, of_candidate, of_leave], carried=of_old_memory)


class _GruKept(NamedTuple):
    """Two gates are here twice, since autograd has one gradient for the sigmoid's result, and one for each chunk."""

    reset_sigmoid: Value
    update_sigmoid: Value
    reset: Value
    update: Value
    last_hidden: Value
    candidate: Value
    gap: Value


def _gru(inputs: Value, hidden: Value, old: Value) -> Forward:
    size = old.shape[-1] if isinstance(old, Tensor) else 1
    reset, update = (_first_gates(inputs, size) + _first_gates(hidden, size)).sigmoid().chunk(2, -1)
    last_input = _last_gate(inputs, size)
    last_hidden = _last_gate(hidden, size)
    candidate = (last_input + reset * last_hidden).tanh()
    gap = old - candidate
    return Forward([gap * update + candidate], _GruKept(reset, update, reset, update, last_hidden, candidate, gap))


def _gru_backward(of_state: Sequence[Value], values: Sequence[Value], of_values: Sequence[Value]) -> Backward:
    [of_new] = of_state
    kept, own = _GruKept(*values), _GruKept(*of_values)
    of_candidate = _plus(own.candidate, of_new)
    of_update = _plus(own.update, of_new * kept.gap)
    of_gap = _plus(own.gap, of_new * kept.update)
    of_candidate = _through_tanh(of_candidate + -of_gap, kept.candidate)
    of_last_hidden = _plus(own.last_hidden, of_candidate * kept.reset)
    of_reset = _plus(own.reset, of_candidate * kept.last_hidden)
    of_reset = _through_sigmoid(_plus(own.reset_sigmoid, of_reset), kept.reset_sigmoid)
    of_update = _through_sigmoid(_plus(own.update_sigmoid, of_update), kept.update_sigmoid)
    return Backward([of_reset, of_update, of_candidate], [of_reset, of_update, of_last_hidden], of_gap)


def _simple(function: Callable[[Value], Value], through: Callable[[Value, Value], Value]) -> Cell:
    def forward(inputs: Value, hidden: Value, _: None) -> Forward:
        total = inputs + hidden
        new = function(total if isinstance(total, Tensor) else total.terms[0])
        return Forward([new], [new])

    def backward(of_state: Sequence[Value], values: Sequence[Value], of_values: Sequence[Value]) -> Backward:
        return Backward([through(_plus(of_values[0], of_state[0]), values[0])])

    return Cell(forward, backward, gates=1, parts=1, kept=1, carried=None)


CELLS = {
    "lstm": Cell(_lstm, _lstm_backward, gates=4, parts=2, kept=len(_LstmKept._fields), carried=1),
    "gru": Cell(_gru, _gru_backward, gates=3, parts=1, kept=len(_GruKept._fields), carried=0),
    "rnn_tanh": _simple(lambda x: x.tanh(), _through_tanh),
    "rnn_relu": _simple(_relu, _through_relu),
}
