"""How a graph says that it is quantised."""

from collections.abc import Iterator
from math import prod
from typing import Literal

import numpy as np
import onnx
from onnx import helper

from ..layers import ROW, Scales
from .files import File, is_plain, subgraphs, tensors_in

# For each operator that takes quantised weights, their place among its inputs, and that of their scales or zero points.
_PLACES = {
    "DequantizeLinear": (0, 1),
    "MatMulInteger": (1, 3),
    "ConvInteger": (1, 3),
    "DynamicQuantizeMatMul": (1, 2),
    "MatMulIntegerToFloat": (1, 3),
    "QAttention": (1, 4),
    "DynamicQuantizeLSTM": (1, 8),
    "QLinearMatMul": (3, 4),
    "QLinearConv": (3, 4),
    "QGemm": (3, 4),
}


def _nodes_in(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for inner in subgraphs(node):
            yield from _nodes_in(inner)


def _format(tensor: onnx.TensorProto) -> str:
    return helper.tensor_dtype_to_np_dtype(tensor.data_type).name.removeprefix("u")


def scales_in(file: File) -> Iterator[Scales]:
    """Those of each node that takes quantised weights."""
    nodes = list(_nodes_in(file.model.graph))
    constants = {x.name: x for x in tensors_in(file.model.graph) if x.name}
    is_static = any(node.op_type == "QuantizeLinear" and node.input[0] not in constants for node in nodes)
    tables = {node.input[0] for node in nodes if node.op_type == "Gather"}
    for node in nodes:
        op, settings = node.op_type, {x.name: x.i for x in node.attribute}
        group = settings.get("block_size") or None
        inputs: Literal["rows", "tensor", "calibrated"] = "calibrated" if is_static else "tensor"
        if op in ("MatMulNBits", "MatMulBnb4", "GatherBlockQuantized"):
            # The runtime may round their inputs to int8 as well.
            yield Scales(f"int{settings.get('bits', 4)}", group, "rows", is_table=op.startswith("Gather"))
        elif op == "Gather" and (table := constants.get(node.input[0])) and _format(table) == "int8":
            yield Scales("int8", None, "float", _has_spare_bit(file, table), is_table=True)
        elif op == "QEmbedLayerNormalization":
            yield Scales("int8", None, "float", is_table=True)
        elif op in _PLACES and (weight := constants.get(node.input[_PLACES[op][0]])) and len(weight.dims) > 1:
            scales = constants.get("".join(node.input[_PLACES[op][1] :][:1]))
            group = group or (ROW if scales and prod(scales.dims) > 1 else None)
            inputs = "rows" if op == "DequantizeLinear" and not is_static else inputs
            is_table = node.output[0] in tables
            yield Scales(_format(weight), group, inputs, _has_spare_bit(file, weight), is_static, is_table)


def _has_spare_bit(file: File, weight: onnx.TensorProto) -> bool:
    if not is_plain(weight.data_type):
        return False
    codes = file.values_of(weight)
    return int(np.max(codes)) - int(np.min(codes)) <= 128
