"""The routes of the cells, and of the layers that run them over padded or packed sequences."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from ...table import route
from .cells import CELLS, Cell
from .steps import State, step_for


def _one_step(
    cell: Cell,
    x: Tensor,
    state: Tensor | State,
    input_weight: Tensor,
    hidden_weight: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> Any:
    parts = [state] if isinstance(state, Tensor) else state
    if any(len(part) != len(x) for part in parts):
        return NotImplemented
    inputs = linear(x, input_weight, input_bias)
    new = step_for(cell, inputs, parts, [hidden_weight], hidden_bias)(inputs, parts)
    return new[0] if isinstance(state, Tensor) else tuple(new)


def _one_direction(
    cell: Cell, x: Tensor, sizes: list[int], state: State, weights: Sequence[Tensor], biased: bool, backwards: bool
) -> tuple[Tensor, State]:
    """For a packed input. The sequences that have a step are the first ones, and the others keep their state."""
    input_bias, hidden_bias = weights[2:4] if biased else (None, None)
    projection = weights[-1:] if len(weights) % 2 else []
    all_inputs = linear(x, weights[0], input_bias)
    step = step_for(cell, all_inputs, state, [weights[1], *projection], hidden_bias)
    batch = len(state[0])
    steps = all_inputs.split(sizes)
    outputs = []
    for inputs in reversed(steps) if backwards else steps:
        count = inputs.shape[0]
        some = count < batch
        new = step(inputs, [part[:count] for part in state] if some else state)
        if projection:
            new[0] = linear(new[0], projection[0]).to(new[0].dtype)
        outputs.append(new[0])
        state = [torch.cat([part, old[count:]]) for part, old in zip(new, state, strict=True)] if some else new
    return torch.cat(outputs[::-1] if backwards else outputs), state


def _packed(
    cell: Cell, x: Tensor, sizes: Tensor | list[int], state: Tensor | State, weights: Sequence[Tensor], *settings: Any
) -> tuple[Tensor, ...]:
    biased, layers, dropout, training, two_ways = settings
    first = [state] if isinstance(state, Tensor) else state
    counts = sizes if isinstance(sizes, list) else sizes.tolist()
    directions = 1 + two_ways
    each = len(weights) // (layers * directions)
    last = []
    for layer in range(layers):
        x = torch.dropout(x, dropout, training and layer > 0)
        outputs = []
        for number in range(layer * directions, (layer + 1) * directions):
            own = weights[number * each : (number + 1) * each]
            start = [part[number] for part in first]
            output, end = _one_direction(cell, x, counts, start, own, biased, number % directions == 1)
            outputs.append(output)
            last.append(end)
        x = torch.cat(outputs, -1) if two_ways else outputs[0]
    return x, *map(torch.stack, zip(*last, strict=True))


def _padded(cell: Cell, x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    batch_first = rest[-1]
    x = x.transpose(0, 1) if batch_first else x
    out, *state = _packed(cell, x.flatten(0, 1), [x.shape[1]] * len(x), *rest[:-1])
    out = out.unflatten(0, x.shape[:2])
    return out.transpose(0, 1) if batch_first else out, *state


for _name, _cell in CELLS.items():
    route(f"{_name}_cell")(partial(_one_step, _cell))
    route(f"{_name}.input")(partial(_padded, _cell))
    route(f"{_name}.data")(partial(_packed, _cell))
