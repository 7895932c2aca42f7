"""The layers of a program of torch.export's. Its graph is flat, but each node remembers the modules that it ran in."""

import operator
from collections.abc import Callable, Iterator
from itertools import takewhile
from pathlib import Path
from types import MethodType
from typing import Any
from zipfile import is_zipfile

import torch
from torch import fx

from ..layers import Site
from ..scopes import Module, Result, sites_of

_STACK = "nn_module_stack"
_GUARDS = "_guards_fn"  # a module that checks the inputs
_RESULTS = (torch.Tensor, tuple, list)
_PLACE = ("dtype", "device")
_WRAPPER = "_orig_mod"  # where torch.compile keeps a module


def load(path: Path) -> torch.nn.Module:
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist; pass the path that torch.export.save wrote")
    if not is_zipfile(path):
        raise ValueError(f"{path} is empty, cut short, a Git LFS pointer or no exported program; save it again")
    try:
        return torch.export.load(path).module()
    except Exception as error:  # torch's readers share no other base
        raise ValueError(
            f"torch {torch.__version__} can't load {path} ({str(error).strip()}). If it is not cut short or damaged, "
            "import the library that defines its inputs and outputs, or export it again with this release"
        ) from error


def own_name(path: str) -> str:
    """A module's path as the user wrote it. An unflattened program has a copy of a module, `relu@1`, for each call."""
    return ".".join(word.partition("@")[0] for word in path.split(".") if word != _WRAPPER)


def positional_names(module: torch.nn.Module) -> tuple[str, ...]:
    """The arguments that a program was exported with by their places."""
    if isinstance(module, torch.export.UnflattenedModule):
        signature = module.module_call_graph[0].signature
        names, spec = (signature.forward_arg_names, signature.in_spec) if signature else (None, None)
    else:
        codegen = module.graph._codegen if isinstance(module, fx.GraphModule) else None
        names, spec, _ = getattr(codegen, "pytree_info", (None, None, None))
    return tuple(names[: spec.child(0).num_children]) if names and spec and spec.num_children == 2 else ()


def _modules(node: fx.Node) -> tuple[Module, ...]:
    """The modules that a node ran in, from the outermost."""
    if node.target is operator.getitem and isinstance(node.args[0], fx.Node):
        return _modules(node.args[0])
    # The nodes of a block remember their modules, and those of a branch do not.
    inner = [_modules(x) for graph in _subgraphs(node) for x in graph.graph.nodes if x.op == "call_function"]
    if any(inner):
        return tuple(same[0] for same in takewhile(lambda each: len(set(each)) == 1, zip(*inner, strict=False)))
    found = {}
    for call, (path, kind) in (node.meta.get(_STACK) or {}).items():
        if (name := own_name(path)) and not name.startswith("_empty_nn_module_stack"):
            found[name] = Module(name, getattr(kind, "__name__", kind).rpartition(".")[2], call)
    return tuple(found.values())


def _subgraphs(node: fx.Node) -> Iterator[fx.GraphModule]:
    """The branches of a `cond`, or the body of a block such as `no_grad`."""
    for x in node.all_input_nodes:
        if x.op == "get_attr" and isinstance(y := getattr(x.graph.owning_module, str(x.target), None), fx.GraphModule):
            yield y


def is_program(module: object) -> bool:
    """Whether this is a flat graph of operators, whose modules no hook would see."""
    if not isinstance(module, fx.GraphModule):
        return False
    return all(node.op != "call_module" or node.target == _GUARDS for node in module.graph.nodes)


def is_wrapper(module: torch.nn.Module) -> bool:
    """Whether torch made this module, to hold a compiled one or to check a program's inputs. It is no layer."""
    return _WRAPPER in module._modules or type(module).__name__ == "GuardsFn"


def is_made_by_export(module: torch.nn.Module) -> bool:
    """Such a module has its mode built in, whatever its `training` says."""
    return isinstance(module, fx.GraphModule) or type(module).__module__.startswith(("torch.export", "torch._export"))


def original_kinds(root: torch.nn.Module) -> dict[str, str]:
    """The class that each module of an unflattened program had, by name."""
    graphs = [getattr(x, "graph", None) for x in root.modules() if is_made_by_export(x)]
    nodes = (node for graph in graphs if isinstance(graph, fx.Graph) for node in graph.nodes)
    return {module.name: module.kind for node in nodes for module in _modules(node)}


def _passes_on(node: fx.Node) -> bool:
    """Whether this is a `.to` that returns its argument. The graph then goes on with it, even outside its module."""
    if getattr(node.target, "overloadpacket", None) is not torch.ops.aten.to:
        return False
    source = node.all_input_nodes[0]
    is_same = all(getattr(source.meta.get("val"), key, None) == getattr(node.meta["val"], key) for key in _PLACE)
    return is_same and (_modules(source) != _modules(node) or _passes_on(source))


def _sites(program: fx.GraphModule, around: tuple[Module, ...]) -> dict[str, list[Site]]:
    """Its outputs are used in the modules `around` it."""
    modules = {node: around if node.op == "output" else _modules(node) for node in program.graph.nodes}
    results = []
    for node in program.graph.nodes:
        if node.op == "call_function" and isinstance(node.meta.get("val"), torch.Tensor) and not _passes_on(node):
            # Reading a size, or checking a dtype, is no use of the values.
            users = [x for x in node.users if x.op == "output" or isinstance(x.meta.get("val"), _RESULTS)]
            results.append(Result(node.name, modules[node], [modules[user] for user in users], None))
    return sites_of(results)


class Watched:
    """A program's code again, with a call of `show` after each layer. It goes on with what `show` returns."""

    def __init__(self, program: fx.GraphModule, around: tuple[Module, ...] = ()) -> None:
        self._program, self._show = program, lambda site, x: x
        self._inner = [Watched(x, _modules(node)) for node in program.graph.nodes for x in _subgraphs(node)]
        sites, graph, copies = _sites(program, around), fx.Graph(), dict[fx.Node, fx.Node]()
        graph.set_codegen(program.graph._codegen)  # it packs the arguments and the results

        def show(name: str, x: torch.Tensor) -> torch.Tensor:
            for site in sites[name]:
                x = self._show(site, x)
            return x

        for node in program.graph.nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            if node.name in sites:
                copies[node] = graph.call_function(show, (node.name, copies[node]))
        self._forward = type(fx.GraphModule(program, graph)).forward

    def install(self, show: Callable[[Site, torch.Tensor], Any]) -> None:
        """The watcher puts each module's attributes back after the run."""
        self._show = show
        vars(self._program)["forward"] = MethodType(self._forward, self._program)
        for inner in self._inner:
            inner.install(show)
