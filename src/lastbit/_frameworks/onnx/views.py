"""A graph may hold a layer's result in another form: as integer codes, or before the next node's bias or ReLU."""

from typing import NamedTuple

import numpy as np

from .graphs import Graph, Node

# Which input is the scale of each operator's result. The next one is its zero point.
_SCALE_AT = {"QLinearConcat": 0, "QGemm": 7, "QLinearWhere": 7}
_SCALE_AT |= {f"QLinear{op}": 6 for op in ("Conv", "MatMul", "Add", "Mul")}
_SCALE_AT |= {f"QLinear{op}": 3 for op in ("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool")}

# Which input of each fused operator is the bias of the product before it.
_BIAS_AT = {"BiasGelu": 1, "FastGelu": 1, "SkipLayerNormalization": 4, "SkipSimplifiedLayerNormalization": 3}


class Coded(NamedTuple):
    """The names of a scale and a zero point."""

    scale: str
    zero: str

    def shown(self, codes: np.ndarray, scale: np.ndarray, zero: np.ndarray) -> np.ndarray:
        return np.asarray((codes.astype(scale.dtype) - zero.astype(scale.dtype)) * scale)

    def held(self, x: np.ndarray, scale: np.ndarray, zero: np.ndarray) -> np.ndarray:
        limits = np.iinfo(zero.dtype)
        return np.asarray(np.clip(np.rint(np.nan_to_num(x / scale)) + zero, limits.min, limits.max), zero.dtype)


class Unbiased(NamedTuple):
    """The name of the bias."""

    bias: str

    def shown(self, x: np.ndarray, bias: np.ndarray) -> np.ndarray:
        return x + bias

    def held(self, x: np.ndarray, bias: np.ndarray) -> np.ndarray:
        return x - bias


class Unrectified(NamedTuple):
    """The name of a zero point. If that is the lowest code, a quantiser drops the ReLU before it."""

    zero: str

    def shown(self, x: np.ndarray, zero: np.ndarray) -> np.ndarray:
        return np.maximum(x, 0) if zero.dtype.kind in "iu" and (zero == np.iinfo(zero.dtype).min).all() else x

    def held(self, x: np.ndarray, zero: np.ndarray) -> np.ndarray:
        return x


View = Coded | Unbiased | Unrectified


def _inputs(node: Node, start: int | None, count: int) -> list[str]:
    """These inputs of a node, if it has them all."""
    names = [] if start is None else list(node.proto.input[start : start + count])
    return names if len(names) == count and all(names) else []


def gives_codes(node: Node) -> bool:
    return bool(_inputs(node, _SCALE_AT.get(node.op), 2))


def _ends_a_product(node: Node, graph: Graph) -> bool:
    """A product of integers is cast, and then scaled."""
    cast = graph.maker.get(node.reads[0]) if node.op == "Mul" else None
    main = graph.maker.get(cast.reads[0]) if cast and cast.op == "Cast" else node
    return main is not None and "MatMul" in main.op


def view_of(graph: Graph, name: str) -> View | None:
    """None if the value is the layer's result as it is."""
    node, readers = graph.maker[name], graph.readers.get(name, [])
    if gives_codes(node):
        return Coded(*_inputs(node, _SCALE_AT[node.op], 2))
    if (
        len(readers) == 1
        and _ends_a_product(node, graph)
        and (bias := _inputs(readers[0], _BIAS_AT.get(readers[0].op), 1))
    ):
        return Unbiased(*bias) if bias[0] in graph.constants else None
    if node.op == "Add" and [x.op for x in readers] == ["QuantizeLinear"] and (zero := _inputs(readers[0], 2, 1)):
        return Unrectified(*zero) if zero[0] in graph.constants else None
    return None
