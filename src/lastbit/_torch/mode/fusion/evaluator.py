"""Runs a graph one step at a time. This defines its results, and serves what no kernel takes or could settle.

It runs outside the mode, so it uses only those of torch's operators that are one IEEE operation on any device.
"""

import operator
from collections.abc import Mapping, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from ...._arithmetic.formulas.graph import ARITHMETIC, COMPARISONS, LOGIC, NARROW, Graph, Node, working
from ...._arithmetic.formulas.walks import Layout, broadcast_shape
from ...._frameworks.torch.dispatch import run_in_layout
from ...._operations.functions import Function
from ...._operations.reductions import Reduce

_function = lru_cache(Function)
_reduction = lru_cache(512)(Reduce)


def _held(x: Tensor, dtype: str) -> Tensor:
    """A value of this dtype, as steps take it."""
    return x.to(getattr(torch, dtype)).float() if dtype in NARROW else x.to(getattr(torch, dtype))


def _reduce(node: Node, x: Tensor, summed: tuple[int, ...]) -> Tensor:
    if node.step == "max":
        return (x.amax(summed, keepdim=True) if summed else x) + 0
    return _held(run_in_layout(_reduction(node.dtype, node.step, summed, True), [x]), node.dtype) + 0


def _step(node: Node, operands: list[Tensor]) -> Tensor:
    if node.step in ARITHMETIC | COMPARISONS | LOGIC or node.step in ("neg", "abs"):
        return getattr(operator, node.step)(*operands)
    if node.step == "function":
        return run_in_layout(_function(working(node.dtype), node.detail), operands)
    if node.step == "convert":
        return _held(operands[0], node.dtype)
    condition, chosen, other = operands
    return torch.where(condition, chosen, other)


def evaluate(
    graph: Graph, inputs: Mapping[int, Tensor], numbers: Sequence[float], summed: tuple[int, ...]
) -> list[Tensor]:
    """The outputs. Inputs are by number, are on one device, and may lack any that the graph does not read."""
    shape = broadcast_shape([Layout(x.shape, ()) for x in inputs.values()])
    rows = [1 if axis in summed else length for axis, length in enumerate(shape, -len(shape))]
    like = next(iter(inputs.values()))
    last_use = {operand: number for number, node in enumerate(graph.nodes) for operand in node.operands}
    values: dict[int, Tensor] = {}
    for number, node in enumerate(graph.nodes):
        if node.step == "input":
            assert isinstance(node.detail, int)
            values[number] = _held(inputs[node.detail], node.dtype)
        elif not node.operands:
            # On the device, since CUDA would divide by a Python number through its reciprocal.
            value = numbers[node.detail] if isinstance(node.detail, int) else float.fromhex(str(node.detail))
            values[number] = like.new_full((), value, dtype=torch.float64)
        elif node.step in ("sum", "mean", "max"):
            values[number] = _reduce(node, values[node.operands[0]].expand(shape), summed)
        else:
            values[number] = _step(node, [values[n] for n in node.operands])
        for operand in set(node.operands) - set(graph.outputs):
            if last_use[operand] == number:
                del values[operand]

    by_element = graph.by_element()
    outputs: list[Tensor] = []
    for number in graph.outputs:
        x = values[number].to(getattr(torch, graph.nodes[number].dtype))
        whole = tuple(shape if by_element[number] else rows)
        is_new = x.shape == whole and not any(x is other for other in (*inputs.values(), *outputs))
        outputs.append(x if is_new else x.expand(whole).clone())
    return outputs
