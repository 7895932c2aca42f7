"""A graph's nodes in the order of their work, with what each reads, and with its functions written out."""

from collections.abc import Callable, Iterator, MutableSequence
from dataclasses import dataclass

import onnx
from onnx import inliner

from .files import subgraphs


@dataclass(frozen=True, eq=False)
class Node:
    """`reads` includes the values that its subgraphs take from around them."""

    proto: onnx.NodeProto
    op: str
    reads: tuple[str, ...]
    writes: tuple[str, ...]


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    yield from filter(None, node.input)
    for graph in subgraphs(node):
        own = {x.name for x in (*graph.input, *graph.initializer)} | {x for inner in graph.node for x in inner.output}
        used = [*(name for inner in graph.node for name in _reads(inner)), *(x.name for x in graph.output)]
        yield from (name for name in used if name not in own)


def needed(names: tuple[str, ...], maker: dict[str, Node], done: set[Node]) -> list[Node]:
    """The nodes that must still run to make these values, in an order that works. They are added to `done`."""
    order: list[Node] = []
    stack: list[tuple[Node | None, Iterator[str]]] = [(None, iter(names))]
    while stack:
        node, reads = stack[-1]
        if earlier := next((maker[name] for name in reads if name in maker and maker[name] not in done), None):
            done.add(earlier)
            stack.append((earlier, iter(earlier.reads)))
        else:
            stack.pop()
            order += [node] if node else []
    return order


class Graph:
    """`nodes` has those that the outputs need, in the file's order as far as that works."""

    def __init__(self, proto: onnx.GraphProto) -> None:
        self.proto = proto
        self.outputs = tuple(x.name for x in proto.output)
        self.constants = {tensor.name: tensor for tensor in proto.initializer}
        nodes = []
        for node in proto.node:
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                self.constants[node.output[0]] = node.attribute[0].t
            else:
                nodes.append(Node(node, node.op_type, tuple(_reads(node)), tuple(filter(None, node.output))))
        self.maker = {name: node for node in nodes for name in node.writes}
        live = set(needed(self.outputs, self.maker, set()))
        self.nodes = needed(tuple(node.writes[0] for node in nodes if node in live), self.maker, set())
        self.readers: dict[str, list[Node]] = {}
        for each in self.nodes:
            for name in each.reads:
                self.readers.setdefault(name, []).append(each)


def attribute(node: Node, name: str) -> onnx.AttributeProto | None:
    return next((x for x in node.proto.attribute if x.name == name), None)


def without_functions(model: onnx.ModelProto, name_within: Callable[[onnx.NodeProto, str], str]) -> onnx.ModelProto:
    """The model with each call of its own functions written out. The new nodes are named after the call."""
    if not model.functions:
        return model
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    copies: list[onnx.FunctionProto] = []

    def give_own_copies(nodes: MutableSequence[onnx.NodeProto]) -> None:
        for node in nodes:
            for graph in subgraphs(node):
                give_own_copies(graph.node)
            if function := functions.get((node.domain, node.op_type, node.overload)):
                copies.append(copy := onnx.FunctionProto())
                copy.CopyFrom(function)
                copy.name = f"{function.name}.{len(copies)}"
                for inner in copy.node:
                    inner.name = name_within(node, inner.name or inner.op_type)
                    if node.metadata_props:
                        del inner.metadata_props[:]
                        inner.metadata_props.extend(node.metadata_props)
                node.op_type = copy.name
                give_own_copies(copy.node)

    give_own_copies(model.graph.node)
    del model.functions[:]
    model.functions.extend(copies)
    return inliner.inline_local_functions(model)
