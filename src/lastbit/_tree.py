"""The one walker of nested collections: mappings, sequences, dataclasses, and the types that frameworks register.

A framework's registry is read only if the user has imported that framework. `leaves` runs under `torch.compile`.
"""

import copy
import dataclasses
import sys
from array import array
from collections import UserString
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

Path = tuple[Any, ...]

_ATOMS = (np.ndarray, np.generic, int, float, complex, str, bytes, bytearray, memoryview, range, array, UserString)


@dataclasses.dataclass(frozen=True)
class Field:
    """A key that names an attribute."""

    name: str

    def __str__(self) -> str:
        return self.name


class Node(NamedTuple):
    """One level of a container.

    Attributes:
        items: Its keys and children.
        rebuild: Makes a container of the same type from a list of new children.
        static: What a framework's registry keeps beside the children.
    """

    items: list[tuple[Any, Any]]
    rebuild: Callable[[list[Any]], Any]
    static: Any = None


def node_of(x: Any) -> Node | None:
    """The top level of a container, or None for a leaf."""
    if isinstance(x, (list, tuple)):
        return Node(list(enumerate(x)), partial(_rebuild_sequence, x))
    torch = sys.modules.get("torch")
    if x is None or isinstance(x, _ATOMS) or (torch is not None and isinstance(x, (torch.Tensor, torch.nn.Module))):
        return None
    if isinstance(x, Mapping):
        return Node(list(x.items()), partial(_rebuild_mapping, x))
    if hasattr(type(x), "todense"):  # a sparse array is one value, though JAX registers its parts
        return None
    node = _torch_node(x)
    if node is None and not (torch is not None and torch.compiler.is_compiling()):
        node = _jax_node(x) or _tensorflow_node(x) or _autograd_node(x)
    if node is not None:
        return node
    if dataclasses.is_dataclass(type(x)):
        return _attribute_node(x, [field.name for field in dataclasses.fields(x)])
    if hasattr(type(x), "__attrs_attrs__"):
        return _attribute_node(x, [field.name for field in x.__attrs_attrs__])
    if isinstance(x, SimpleNamespace):
        return _attribute_node(x, list(vars(x)))
    return Node(list(enumerate(x)), partial(_rebuild_sequence, x)) if isinstance(x, Sequence) else None


def descend(x: Any, parents: tuple[Any, ...]) -> tuple[Node | None, tuple[Any, ...]]:
    """`node_of(x)`, and the parents of its children. An object that is its own ancestor is a leaf there."""
    node = node_of(x)
    if node is None or isinstance(x, (dict, list, tuple)):
        return node, parents
    return (None if any(x is parent for parent in parents) else node), (*parents, x)


def leaves(tree: Any, path: Path = (), parents: tuple[Any, ...] = ()) -> Iterator[tuple[Path, Any]]:
    """Each leaf with the keys that lead to it, in the containers' own order."""
    node, parents = descend(tree, parents)
    if node is None:
        yield path, tree
        return
    for key, child in node.items:
        yield from leaves(child, (*path, key), parents)


def map_with_paths(
    function: Callable[[Path, Any], Any], tree: Any, path: Path = (), parents: tuple[Any, ...] = ()
) -> Any:
    """A tree of the same types holding `function(path, leaf)`, called in the order of `leaves`.

    `tree` is never changed. Any part of it but a plain dict or list is shared with the result if its leaves all are.
    """
    node, parents = descend(tree, parents)
    if node is None:
        return function(path, tree)
    mapped = [map_with_paths(function, child, (*path, key), parents) for key, child in node.items]
    same = type(tree) not in (dict, list) and all(new is old for new, (_, old) in zip(mapped, node.items, strict=True))
    return tree if same else node.rebuild(mapped)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """`map_with_paths`, for a function of the leaf alone."""
    return map_with_paths(lambda _, leaf: function(leaf), tree)


def replace_leaves(tree: Any, chosen: Callable[[Any], bool], values: Iterable[Any]) -> Any:
    """A tree of the same types, with these values in place of the chosen leaves."""
    remaining = iter(values)
    return map_with_paths(lambda _, leaf: next(remaining) if chosen(leaf) else leaf, tree)


def refill(tree: Any, values: Iterable[Any]) -> Any:
    """A tree of the same types with these leaves."""
    return replace_leaves(tree, lambda _: True, values)


def format_path(path: Path) -> str:
    """A path as Python would index it, such as `['layer'][0].weight`."""
    return "".join(f".{key}" if isinstance(key, Field) else f"[{key!r}]" for key in path)


def _rebuild_mapping(old: Mapping[Any, Any], values: list[Any]) -> Any:
    """A mapping that can be neither copied nor constructed, such as an open file, becomes a dict."""
    entries = dict(zip(old.keys(), values, strict=True))
    if type(old) is dict:
        return entries
    for build in (_copy_mapping, lambda old, entries: type(old)(entries), lambda old, entries: type(old)(**entries)):
        with suppress(Exception):
            new = build(old, entries)
            if new is not None and list(new.keys()) == list(entries):
                return new
    return entries


def _copy_mapping(old: Any, entries: dict[Any, Any]) -> Any:
    """A copy with its attributes. Only a dict is assigned to: another's copy may write through to the original."""
    state = getattr(old, "__dict__", {})
    if isinstance(old, dict):
        new = copy.copy(old)
        for key, value in entries.items():
            new[key] = value
            if key in state and state[key] is old[key]:  # the entries are attributes too
                vars(new)[key] = value
        return new
    stores = [name for name, value in state.items() if isinstance(value, dict) and value.keys() == entries.keys()]
    stores = [name for name in stores if len(stores) == 1 or all(state[name][key] is old[key] for key in entries)]
    if not stores:
        return None
    new = copy.copy(old)
    vars(new).update({name: _rebuild_mapping(state[name], [entries[key] for key in state[name]]) for name in stores})
    return new


def _rebuild_sequence(old: Any, values: list[Any]) -> Any:
    """A sequence that refuses the new values, as `torch.Size` may, becomes a tuple or a list."""
    if type(old) in (list, tuple):
        return type(old)(values)
    if isinstance(old, list):
        new: Any = copy.copy(old)
        list.__setitem__(new, slice(None), values)
        return new
    with suppress(TypeError):  # unless it is a tuple whose class is written in Python
        new = tuple.__new__(type(old), values)
        getattr(new, "__dict__", {}).update(getattr(old, "__dict__", {}))
        return new
    with suppress(TypeError):
        return type(old)(values)
    return tuple(values) if isinstance(old, tuple) else values


def _attribute_node(x: Any, names: list[str], blank: Callable[[Any], Any] = copy.copy) -> Node:
    """The constructor is not run again, since it may convert or validate the fields."""
    present = [name for name in names if hasattr(x, name)]

    def rebuild(values: list[Any]) -> Any:
        new = blank(x)
        for name, value in zip(present, values, strict=True):
            object.__setattr__(new, name, value)
        return new

    return Node([(Field(name), getattr(x, name)) for name in present], rebuild)


def _plain_key(key: Any) -> Any:
    """A key of JAX's or torch's as one of ours."""
    return Field(key.name) if hasattr(key, "name") else key.idx if hasattr(key, "idx") else getattr(key, "key", key)


def _torch_node(x: Any) -> Node | None:
    pytree = sys.modules.get("torch.utils._pytree")
    if pytree is None or type(x) not in pytree.SUPPORTED_NODES:
        return None
    rules = pytree.SUPPORTED_NODES[type(x)]
    if rules.flatten_with_keys_fn is None:
        values, context = rules.flatten_fn(x)
        items = list(enumerate(values))
    else:
        pairs, context = rules.flatten_with_keys_fn(x)
        items = [(_plain_key(key), value) for key, value in pairs]
    return Node(items, lambda values: rules.unflatten_fn(values, context), context)


def _jax_node(x: Any) -> Node | None:
    trees = sys.modules.get("jax.tree_util")
    if trees is None or trees.all_leaves([x]):
        return None
    pairs, structure = trees.tree_flatten_with_path(x, is_leaf=lambda child: child is not x)
    return Node([(_plain_key(path[0]), child) for path, child in pairs], structure.unflatten, structure.node_data()[1])


def _tensorflow_node(x: Any) -> Node | None:
    kind = type(x)
    if hasattr(kind, "__tf_flatten__") and hasattr(kind, "__tf_unflatten__"):
        static, parts = x.__tf_flatten__()
        return Node(list(enumerate(parts)), lambda values: kind.__tf_unflatten__(static, tuple(values)), static)
    if hasattr(kind, "_tf_extension_type_fields"):  # a copy would keep the cached dtypes of its tensors
        return _attribute_node(x, [f.name for f in kind._tf_extension_type_fields()], lambda _: object.__new__(kind))
    return None


def _autograd_node(x: Any) -> Node | None:
    """A collection on autograd's tape is rebuilt as a plain one, whose items are on the tape."""
    boxes = sys.modules.get("autograd.builtins")
    if boxes is None or not isinstance(x, (boxes.DictBox, boxes.SequenceBox)):
        return None
    plain = sys.modules["autograd.tracer"].getval(x)
    node = node_of(plain)
    return node and Node([(key, x[key]) for key, _ in node.items], node.rebuild)
