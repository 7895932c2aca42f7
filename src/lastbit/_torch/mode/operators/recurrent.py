"""Recurrent layers and their cells. A layer gives the bits of its cell in a loop, and so can run in chunks."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from ..table import route
from .common import widen

State = Sequence[Tensor]
Cell = Callable[[Tensor, Tensor, State], State]
"""Takes the projections of the input and of the hidden state, and the state, all in float32 or wider."""


def _lstm(inputs: Tensor, hidden: Tensor, state: State) -> State:
    enter, forget, candidate, leave = (inputs + hidden).chunk(4, -1)
    memory = forget.sigmoid() * state[1] + enter.sigmoid() * candidate.tanh()
    return leave.sigmoid() * memory.tanh(), memory


def _gru(inputs: Tensor, hidden: Tensor, state: State) -> State:
    size = state[0].shape[-1]
    reset, update = (inputs[..., :-size] + hidden[..., :-size]).sigmoid().chunk(2, -1)
    candidate = (inputs[..., -size:] + reset * hidden[..., -size:]).tanh()
    return [(state[0] - candidate) * update + candidate]


_CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda inputs, hidden, _: [(inputs + hidden).tanh()],
    "rnn_relu": lambda inputs, hidden, _: [(inputs + hidden).relu()],
}


def _step(cell: Cell, inputs: Tensor, state: State, weight: Tensor, bias: Tensor | None) -> list[Tensor]:
    new = cell(widen(inputs), widen(linear(state[0], weight, bias)), [widen(x) for x in state])
    return [x.to(old.dtype) for x, old in zip(new, state, strict=True)]


def _one_step(
    cell: Cell,
    x: Tensor,
    state: Any,
    input_weight: Tensor,
    hidden_weight: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> Any:
    single = isinstance(state, Tensor)
    if any(len(part) != len(x) for part in ([state] if single else state)):
        return NotImplemented
    new = _step(cell, linear(x, input_weight, input_bias), [state] if single else state, hidden_weight, hidden_bias)
    return new[0] if single else tuple(new)


def _one_direction(
    cell: Cell, x: Tensor, sizes: list[int], state: State, weights: Sequence[Tensor], biased: bool, backwards: bool
) -> tuple[Tensor, State]:
    """For a packed input. The sequences that have a step are the first ones, and the others keep their state."""
    input_bias, hidden_bias = weights[2:4] if biased else (None, None)
    steps, outputs = linear(x, weights[0], input_bias).split(sizes), []
    for inputs in reversed(steps) if backwards else steps:
        count = len(inputs)
        some = count < len(state[0])
        new = _step(cell, inputs, [part[:count] for part in state] if some else state, weights[1], hidden_bias)
        if len(weights) % 2:
            new[0] = linear(new[0], weights[-1]).to(new[0].dtype)
        outputs.append(new[0])
        state = [torch.cat([part, old[count:]]) for part, old in zip(new, state, strict=True)] if some else new
    return torch.cat(outputs[::-1] if backwards else outputs), state


def _packed(
    cell: Cell, x: Tensor, sizes: Any, state: Any, weights: Sequence[Tensor], *settings: Any
) -> tuple[Tensor, ...]:
    biased, layers, dropout, training, two_ways = settings
    first, directions = [state] if isinstance(state, Tensor) else state, 1 + two_ways
    sizes, each, last = sizes if isinstance(sizes, list) else sizes.tolist(), len(weights) // (layers * directions), []
    for layer in range(layers):
        x, outputs = torch.dropout(x, dropout, training and layer > 0), []
        for number in range(layer * directions, (layer + 1) * directions):
            own, start = weights[number * each : (number + 1) * each], [part[number] for part in first]
            output, end = _one_direction(cell, x, sizes, start, own, biased, number % directions == 1)
            outputs.append(output)
            last.append(end)
        x = torch.cat(outputs, -1)
    return x, *map(torch.stack, zip(*last, strict=True))


def _padded(cell: Cell, x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    batch_first = rest[-1]
    x = x.transpose(0, 1) if batch_first else x
    out, *state = _packed(cell, x.flatten(0, 1), [x.shape[1]] * len(x), *rest[:-1])
    out = out.unflatten(0, x.shape[:2])
    return out.transpose(0, 1) if batch_first else out, *state


for _name, _cell in _CELLS.items():
    route(f"{_name}_cell")(partial(_one_step, _cell))
    route(f"{_name}.input")(partial(_padded, _cell))
    route(f"{_name}.data")(partial(_packed, _cell))
