"""A quantiser writes one product as several nodes, and drops the record of the module that it came from."""

import re
from typing import NamedTuple

from .graphs import Graph, Node

PRODUCTS = re.compile("MatMul|Gemm|Conv|Einsum|Attention|LSTM|GRU|RNN|MoE")


class Product(NamedTuple):
    """`steps` are the nodes that scale it and add its bias. The last gives its result."""

    main: Node
    steps: tuple[Node, ...]

    @property
    def nodes(self) -> tuple[Node, ...]:
        return self.main, *self.steps

    @property
    def last(self) -> Node:
        return self.nodes[-1]


def changes_grid(node: Node) -> bool:
    """Whether it only quantises a value, or undoes that."""
    return node.op.lower().endswith("quantizelinear")


def only_reader(node: Node, graph: Graph) -> Node | None:
    readers = graph.readers.get(node.writes[0], [])
    return readers[0] if len(readers) == 1 and node.writes[0] not in graph.outputs else None


def input_maker(product: Product, graph: Graph) -> Node | None:
    """The node that made its input, before that was quantised."""
    maker = graph.maker.get(product.main.reads[0])
    while maker and changes_grid(maker):
        maker = graph.maker.get(maker.reads[0])
    return maker


def product_at(main: Node, graph: Graph) -> Product:
    steps: list[Node] = []
    cast = only_reader(main, graph) if main.op.endswith("Integer") else None
    if cast and cast.op == "Cast" and (scaling := only_reader(cast, graph)) and scaling.op == "Mul":
        steps += [graph.maker[name] for name in scaling.reads if name in graph.maker]
        steps.append(scaling)
    after = only_reader(steps[-1] if steps else main, graph)
    if after and after.op == "Add" and any(_is_bias(name, graph) for name in after.reads):
        steps.append(after)
    return Product(main, tuple(steps))


def _is_bias(name: str, graph: Graph) -> bool:
    maker = graph.maker.get(name)
    stored = graph.constants.get(maker.reads[0] if maker and maker.op == "Reshape" else name)
    return stored is not None and len(stored.dims) == 1
