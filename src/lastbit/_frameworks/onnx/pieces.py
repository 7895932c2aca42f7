"""Runs a graph in pieces that end at its layers, so that each layer's result can be seen and replaced.

Weights go in as inputs, straight from the mapped file. So no piece holds a copy, and like pieces share a session.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, partial, reduce
from itertools import count
from math import prod
from operator import or_

import numpy as np
import onnx
import onnxruntime as ort
from onnx import TensorProto, helper

from ..layers import Site
from .files import File, is_plain, subgraphs
from .graphs import Graph, Node, attribute, needed, without_functions
from .names import SHAPE_ONLY, layers_of, name_within
from .products import PRODUCTS
from .runtime import Part, type_of
from .traced import Operand, Show, Traced
from .views import View, view_of

_LONGEST_SETTING = 16  # integers, such as a shape or axes, which some operators need to know when they are built


def _has_products(node: onnx.NodeProto) -> bool:
    inner = (x for graph in subgraphs(node) for x in graph.node)
    return bool(PRODUCTS.search(node.op_type)) or any(map(_has_products, inner))


def _is_opened(node: Node) -> bool:
    """Whether this is a branch or a loop with layers inside. One that only counts or slices runs whole."""
    return node.op in ("If", "Loop") and _has_products(node.proto)


def _is_fed(tensor: TensorProto) -> bool:
    is_setting = tensor.data_type in (TensorProto.INT64, TensorProto.BOOL) and prod(tensor.dims) <= _LONGEST_SETTING
    return is_plain(tensor.data_type) and not is_setting


@dataclass(eq=False)
class _Piece:
    """`last_uses` are the values that no later piece reads. `form` is its graph, whose inputs have no types yet."""

    nodes: list[Node]
    reads: list[str] = field(default_factory=list)
    writes: list[str] = field(default_factory=list)
    last_uses: list[str] = field(default_factory=list)
    form: bytes = b""
    operands: tuple[str, str] | None = None
    inner: dict[str, "_Plan"] = field(default_factory=dict)


def _form(piece: _Piece, settings: dict[str, TensorProto]) -> bytes:
    """Its values are numbered, so that like pieces are equal. A subgraph refers to them by their own names."""
    keeps_names = any(True for node in piece.nodes for _ in subgraphs(node.proto))
    numbers: dict[str, str] = {"": ""}

    def name(old: str) -> str:
        return old if keeps_names else numbers.setdefault(old, str(len(numbers)))

    graph = onnx.GraphProto(name="piece")
    for old in piece.reads:
        graph.input.add(name=name(old))
    for old, tensor in settings.items():
        graph.initializer.append(tensor)
        graph.initializer[-1].name = name(old)
        graph.initializer[-1].ClearField("metadata_props")
    for node in piece.nodes:
        old_node = node.proto
        graph.node.add(
            op_type=node.op,
            domain=old_node.domain,
            input=map(name, old_node.input),
            output=map(name, old_node.output),
            attribute=old_node.attribute,
        )
    for old in piece.writes:
        graph.output.add(name=name(old))
    return graph.SerializeToString()


def _operands(node: Node, graph: Graph) -> tuple[str, str] | None:
    """The input and the weights of a product or a lookup, if it has weights."""
    if len(node.reads) < 2 or not (node.op == "Gather" or PRODUCTS.search(node.op)):
        return None
    x, weight = node.reads[1::-1] if node.op == "Gather" else node.reads[:2]
    maker = graph.maker.get(weight)
    stored = graph.constants.get(maker.reads[0] if maker and maker.op in ("Transpose", "Cast") else weight)
    return (x, weight) if stored and len(stored.dims) > 1 and _is_fed(stored) else None


def _cut(graph: Graph, layers: Mapping[str, object], at_products: bool) -> Iterator[list[Node]]:
    """Each node runs only when a layer needs it, so that a weight is not unpacked long before its use."""
    done: set[Node] = set()
    for node in graph.nodes:
        is_alone = _is_opened(node) or (at_products and _operands(node, graph))
        if is_alone:
            yield needed(node.reads, graph.maker, done)
        if is_alone or any(name in layers for name in node.writes):
            yield needed(node.writes, graph.maker, done)
    yield needed(graph.outputs, graph.maker, done)


class _Plan:
    """The pieces of a graph or a subgraph. With `at_products`, each product with weights is one by itself."""

    def __init__(self, proto: onnx.GraphProto, file: File, around: dict[str, TensorProto], at_products: bool) -> None:
        graph = Graph(proto)
        self.inputs, self.outputs = [x.name for x in proto.input], graph.outputs
        self.layers = layers_of(graph)
        self.pieces = [_Piece(nodes) for nodes in _cut(graph, self.layers, at_products) if nodes]
        constants = {name: x for name, x in (around | graph.constants).items() if name not in self.inputs}
        fed = {name: x for name, x in graph.constants.items() if is_plain(x.data_type)}
        self.weights = {name: Traced(file.values_of(tensor)) for name, tensor in fed.items()}
        self.views = {name: view for name in self.layers if (view := view_of(graph, name))}
        later = {*graph.outputs, *(name for view in self.views.values() for name in view)}
        for piece in reversed(self.pieces):
            made = [name for node in piece.nodes for name in node.writes]
            read = dict.fromkeys(name for node in piece.nodes for name in node.reads if name not in made)
            settings = {name: constants[name] for name in read if name in constants and not _is_fed(constants[name])}
            piece.reads = [name for name in read if name not in settings]
            piece.writes = [name for name in made if name in later or name in self.layers]
            piece.last_uses = [name for name in (*piece.reads, *piece.writes) if name not in later]
            later.update(read)
            if _is_opened(node := piece.nodes[0]):
                graphs = (x for x in node.proto.attribute if x.type == onnx.AttributeProto.GRAPH)
                piece.inner = {x.name: _Plan(x.g, file, constants, at_products) for x in graphs}
            else:
                piece.form = _form(piece, settings)
                piece.operands = _operands(node, graph) if at_products else None


def _shown(own: Traced, sites: list[Site], view: View | None, values: dict[str, Traced], show: Show) -> Traced:
    """What the graph goes on with, after each of these layers has been shown to return this value."""
    settings = [values[name].value for name in view or ()]
    first = layer = Traced(view.shown(own.value, *settings), own.bits) if view else own
    for site in sites:
        layer = show(site, layer)
    if view is None:
        return layer
    return Traced(own.value if layer.value is first.value else view.held(layer.value, *settings), layer.bits)


class Pieces:
    """The model of a session, cut at its layers."""

    def __init__(self, file: File, whole: ort.InferenceSession) -> None:
        self._file, self._whole = file, whole
        file.model = without_functions(file.model, name_within)
        self._plan = cache(partial(_Plan, file.model.graph, file, {}))
        self._operand: Operand | None = None
        self._parts: dict[tuple[object, ...], Part] = {}

    def run(self, feeds: dict[str, Traced], show: Show, operand: Operand | None) -> dict[str, Traced]:
        """The outputs by name. It goes on with whatever `show` returns for a layer."""
        plan, self._operand = self._plan(operand is not None), operand
        return dict(zip(plan.outputs, self._run(plan, {}, feeds, show), strict=True))

    def _run(self, plan: _Plan, around: dict[str, Traced], feeds: dict[str, Traced], show: Show) -> list[Traced]:
        values = around | plan.weights | feeds
        for piece in plan.pieces:
            node = piece.nodes[0]
            if not piece.inner:
                values |= self._compute(piece, values)
            elif node.op == "If":
                branch = piece.inner["then_branch" if values[node.reads[0]].value else "else_branch"]
                values.update(zip(node.proto.output, self._run(branch, values, {}, show), strict=True))
            else:
                values.update(zip(node.proto.output, self._loop(node, piece.inner["body"], values, show), strict=True))
            for name in piece.writes:
                if name in plan.layers:
                    values[name] = _shown(values[name], plan.layers[name], plan.views.get(name), values, show)
            for name in piece.last_uses:
                del values[name]
        return [values[name] for name in plan.outputs]

    def _compute(self, piece: _Piece, values: dict[str, Traced]) -> dict[str, Traced]:
        arguments = [values[name].value for name in piece.reads]
        if self._operand and piece.operands and piece.operands[0] in piece.reads:
            arguments[piece.reads.index(piece.operands[0])] = self._operand(*(values[x].value for x in piece.operands))
        types = [type_of(x) for x in arguments]
        if (key := (piece.form, *types)) not in self._parts:
            graph = onnx.GraphProto.FromString(piece.form)
            for argument, (element, is_sequence) in zip(graph.input, types, strict=True):
                kind = helper.make_tensor_type_proto(element, None)
                argument.type.CopyFrom(helper.make_sequence_type_proto(kind) if is_sequence else kind)
            has_products = any(_has_products(node.proto) for node in piece.nodes)
            self._parts[key] = Part(graph, self._file, self._whole, has_products)
        bits = {name: values[name].bits for name in piece.reads}
        for node in piece.nodes:
            union = 0 if node.op in SHAPE_ONLY else reduce(or_, (bits.get(name, 0) for name in node.reads), 0)
            bits |= dict.fromkeys(node.writes, union)
        results = self._parts[key](arguments)
        return {name: Traced(x, bits[name]) for name, x in zip(piece.writes, results, strict=True)}

    def _loop(self, node: Node, body: _Plan, values: dict[str, Traced], show: Show) -> list[Traced]:
        """The carried values after the last round, and then each of the body's other results, stacked."""
        rounds, condition, *first = node.proto.input
        goes_on = values[condition] if condition else Traced(np.array(True))
        carried, history = [values[name] for name in first], []
        for index in range(values[rounds].value.item()) if rounds else count():
            if not goes_on.value:
                break
            feeds = dict(zip(body.inputs, [Traced(np.array(index, np.int64)), goes_on, *carried], strict=True))
            goes_on, *results = self._run(body, values, feeds, show)
            carried = results[: len(first)]
            history.append(results[len(first) :])
        if not history:
            kinds = attribute(node, "body").g.output[1 + len(first) :]  # type: ignore[union-attr]
            dtypes = (helper.tensor_dtype_to_np_dtype(x.type.tensor_type.elem_type or TensorProto.FLOAT) for x in kinds)
            return carried + [Traced(np.empty(0, dtype)) for dtype in dtypes]
        stacks = zip(*history, strict=True)
        return carried + [Traced(np.stack([x.value for x in each]), each[-1].bits) for each in stacks]
