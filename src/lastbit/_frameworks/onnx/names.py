"""Which of a graph's values are layers, and what the user calls them.

An exporter records the module that each node came from. A value that leaves a module is that module's result, as a
forward hook would see it. A node of no module is a layer by itself, unless it only moves values about.
"""

import re
from ast import literal_eval
from collections import defaultdict
from collections.abc import Container, Iterator
from functools import lru_cache

import onnx
from onnx import TensorProto

from ..layers import Site
from ..scopes import Module, Result, sites_of
from .graphs import Graph, Node, attribute
from .products import PRODUCTS, Product, changes_grid, input_maker, only_reader, product_at
from .views import gives_codes

Within = tuple[Module, ...]
"""The modules that a node lies in, from the outermost."""

_CHOICES = ("TopK", "ArgMax", "ArgMin")

SHAPE_ONLY = {"Shape", "Size"}
_NO_FLOATS = SHAPE_ONLY | {
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf", "NonZero", "NonMaxSuppression"),
    *("ArgMax", "ArgMin", "QuantizeLinear", "DynamicQuantizeLinear", "MatMulInteger", "ConvInteger"),
}
_BLOCKED = "com.microsoft.nchwc"  # its operators keep channels in blocks of the processor's width, as no model does
_FLOAT_FIRST = {"TopK", "MaxPool", "Dropout", "Unique"}  # their later results are indices or masks
_CONVERSIONS = {"QuantizeLinear", "DequantizeLinear", "Cast", "Identity"}
_MOVES = _CONVERSIONS | {
    *("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Expand", "Tile", "Slice", "Split", "Concat"),
    *("Constant", "ConstantOfShape", "CastLike", "Range", "Where", "Trilu", "Dropout"),
}
_INTEGERS = {number for name, number in TensorProto.DataType.items() if re.search("INT|BOOL|STRING", name)}

# The class of a module that the exporter does not record, by the first of these that it holds.
_KINDS = {
    "Attention": "Attention",
    "Conv": "Conv",
    "MatMul|Gemm": "Linear",
    "Norm|Sqrt": "LayerNorm",
    "Gelu|Erf": "GELU",
    "Gather": "Embedding",
}
_AUTOMATIC = re.compile(r"(node_.*|[A-Z][A-Za-z]*_\d+(_.*)?|n\d+)?")  # names that tools give to nodes
_AUTOMATIC_VALUE = re.compile(r"\d+|onnx::.*|val_\d+|input(\.\d+)?")


@lru_cache(4096)
def _recorded(scopes: str, classes: str) -> Within:
    """The modules in the metadata of torch's dynamo exporter. Each list starts at the model, and ends at the node."""
    names, kinds = literal_eval(scopes)[:-1], literal_eval(classes)[:-1]
    names = [".".join(word for word in name.split(".") if word != "_orig_mod") for name in names]
    return tuple(Module(name, kind.rpartition(".")[2]) for name, kind in zip(names, kinds, strict=False) if name)


@lru_cache(4096)
def _on_path(path: str) -> Within:
    """The modules of a path such as `/layer1/layer1.0/conv1`. An item of a Sequential repeats its owner's name."""
    modules: list[Module] = []
    name = last = ""
    for step in filter(None, path.split("/")):
        own = step.removeprefix(f"{last}.") if step.removeprefix(f"{last}.")[:1].isdigit() else step
        name, last = f"{name}.{own}" if name else own, step
        modules.append(Module(name, "", call=step))  # a later call has another step, such as relu_1
    return tuple(modules)


def _modules(node: Node) -> Within:
    """A fused node keeps the name of the value that it makes."""
    facts = {entry.key: entry.value for entry in node.proto.metadata_props}
    if scopes := facts.get("pkg.torch.onnx.name_scopes"):
        return _recorded(scopes, facts.get("pkg.torch.onnx.class_hierarchy", "[]"))
    name = next((name for name in (node.proto.name, node.writes[0]) if name.startswith("/")), "")
    return _on_path(name.rpartition("/")[0])


def name_within(call: onnx.NodeProto, name: str) -> str:
    """The name of a function's node, at one call of that function."""
    owner = call.name or call.output[0]
    return f"{owner.rpartition('/')[0] if owner.count('/') > 1 else '/' + owner.strip('/')}/{name.rpartition('/')[2]}"


def _own_name(node: Node) -> str:
    name, value = node.proto.name, node.writes[0]
    if _AUTOMATIC.fullmatch(name) and not (name and _AUTOMATIC_VALUE.fullmatch(value)):
        return value
    return name


def _kind(ops: list[str]) -> str:
    distinct = set(ops)
    return next((kind for pattern, kind in _KINDS.items() if any(re.search(pattern, x) for x in distinct)), ops[-1])


def _floats(node: Node, others: set[str]) -> tuple[str, ...]:
    """The node's results that are real numbers, if the `others` are none. ONNX infers no types for fused operators."""
    if node.proto.domain == _BLOCKED:
        holds = node.op == "ReorderOutput"
    elif node.op == "Cast":
        holds = (to := attribute(node, "to")) is not None and to.i not in _INTEGERS
    elif node.op == "ConstantOfShape":
        holds = (value := attribute(node, "value")) is None or value.t.data_type not in _INTEGERS
    else:
        holds = node.op not in _NO_FLOATS and not others.issuperset(node.reads)
    return () if not holds else node.writes[:1] if node.op in _FLOAT_FIRST else node.writes


def _fixed(graph: Graph, ops: Container[str] | None = None) -> set[str]:
    """The values that come from the weights alone, by these operators or by any."""
    fixed = set(graph.constants)
    for node in graph.nodes:
        if fixed.issuperset(node.reads) and (ops is None or node.op in ops):
            fixed.update(node.writes)
    return fixed


def _candidates(graph: Graph) -> Iterator[tuple[Node, str]]:
    """Each value that holds real numbers or choices, and is more than a weight in another form."""
    others = {name for name, tensor in graph.constants.items() if tensor.data_type in _INTEGERS}
    others |= {x.name for x in graph.proto.input if x.type.tensor_type.elem_type in _INTEGERS}
    weights = _fixed(graph, _MOVES)
    for node in graph.nodes:
        floats = _floats(node, others)
        others.update(name for name in node.writes if name not in floats or gives_codes(node))
        if node.writes[0] not in weights:
            yield from ((node, name) for name in (node.writes if node.op in _CHOICES else floats))


def _modules_of(graph: Graph) -> dict[Node, Within]:
    """Tools that quantise a graph, or narrow it, name each conversion after whatever is near. It joins its input."""
    modules = {node: _modules(node) for node in graph.nodes}
    for node in graph.nodes:
        if node.op in _CONVERSIONS and len(node.reads) and (maker := graph.maker.get(node.reads[0])):
            # A tracer gives a module's idle cast of its input to all who read that input later.
            is_inside = {modules[reader] == modules[node] for reader in graph.readers.get(node.writes[0], ())}
            if node.op != "Cast" or not modules[node] or is_inside == {True, False}:
                modules[node] = modules[maker]
    return modules


def _home(product: Product, graph: Graph, modules: dict[Node, Within]) -> Within:
    """The module that adds the product's bias, or that reshapes both its input and its result."""
    before, after = input_maker(product, graph), only_reader(product.last, graph)
    if before and after and before.op == after.op == "Reshape" and modules[before] == modules[after]:
        return modules[after]
    return modules[product.last]


def _place_products(graph: Graph, modules: dict[Node, Within]) -> list[Product]:
    """Puts each product that has lost its module back in it. Returns those whose module can't be told."""
    lost = []
    for node in graph.nodes:
        if PRODUCTS.search(node.op) and not (modules[node] or node.proto.metadata_props):
            product = product_at(node, graph)
            if home := _home(product, graph, modules):
                modules.update(dict.fromkeys(product.nodes, home))
            else:
                lost.append(product)
    return lost


def _readers(name: str, graph: Graph) -> Iterator[Node | None]:
    """The nodes that use a value's numbers, quantised or not. None stands for the graph's outputs."""
    if name in graph.outputs:
        yield None
    for reader in graph.readers.get(name, ()):
        if changes_grid(reader):
            yield from _readers(reader.writes[0], graph)
        elif reader.op not in SHAPE_ONLY:
            yield reader


def layers_of(graph: Graph) -> dict[str, list[Site]]:
    """The values that are layers' results, in the order of their making, each with the layers that return it."""
    modules = _modules_of(graph)
    lost = _place_products(graph, modules)
    mains = {product.last: product.main for product in lost}
    unfinished = {node for product in lost for node in product.nodes[:-1]}
    homeless = set(mains.values())
    ops = defaultdict(list)
    for node in graph.nodes:
        ops[modules[node]].append(node.op)

    def with_kinds(within: Within) -> Within:
        kinds = (_kind(ops[within]) if within[: k + 1] not in owners else "Module" for k in range(len(within)))
        return tuple(module._replace(kind=module.kind or kind) for module, kind in zip(within, kinds, strict=True))

    def may_be_inner(node: Node, name: str) -> bool:
        """Whether it only feeds a product that may be its module's last step."""
        is_read_there = homeless.issuperset(_readers(name, graph))
        return bool(modules[node]) and is_read_there and (node.op in _MOVES or modules[node] in owners)

    owners = {within[:k] for within in ops for k in range(len(within))}
    known = {within: with_kinds(within) for within in ops}
    results, fixed = [], _fixed(graph)
    for node, name in _candidates(graph):
        maker = graph.maker.get(node.reads[0]) if node.op == "DequantizeLinear" else None
        if maker and (maker.op == "QuantizeLinear" or gives_codes(maker)):
            continue  # it repeats a value
        if node in unfinished or may_be_inner(node, name):
            continue
        place = node.writes.index(name)
        alone = Site(_own_name(node), _kind([mains.get(node, node).op]), f"[{place}]" if place else "")
        stands_alone = node.op not in _MOVES and name not in fixed
        uses = [known[modules[reader]] if reader else () for reader in _readers(name, graph)]
        results.append(Result(name, known[modules[node]], uses, alone if stands_alone else None))
    return sites_of(results)
