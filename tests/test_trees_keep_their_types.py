import collections
import dataclasses
import subprocess
import sys
import types
from collections.abc import Mapping, MutableMapping
from typing import ClassVar

import autograd
import jax
import numpy as np
import pytest
import tensorflow as tf
import torch
from torch.utils import _pytree

import lastbit as lb
from lastbit._tree import format_path, leaves, map_leaves, map_with_paths


@dataclasses.dataclass(frozen=True, slots=True)
class Plain:
    a: object
    b: object
    shared: ClassVar[float] = 7.0


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class ForJax:
    a: object
    b: object
    label: str = dataclasses.field(default="static", metadata={"static": True})


class Opaque:
    def __init__(self, a, b):
        self.a, self.b = a, b


@jax.tree_util.register_pytree_node_class
class JaxClass(Opaque):
    def tree_flatten(self):
        return (self.a, self.b), None

    @classmethod
    def tree_unflatten(cls, _, values):
        return cls(*values)


class TorchClass(Opaque):
    pass


_pytree.register_pytree_node(TorchClass, lambda x: ([x.a, x.b], None), lambda values, _: TorchClass(*values))


class TensorFlowClass(Opaque):
    def __tf_flatten__(self):
        return None, (self.a, self.b)

    @classmethod
    def __tf_unflatten__(cls, _, values):
        return cls(*values)


class Extension(tf.experimental.ExtensionType):
    a: tf.Tensor
    b: tf.Tensor


class Attributes(dict):
    def __init__(self, **entries):
        super().__init__(entries)
        self.__dict__ = self


class Frozen(Mapping):
    def __init__(self, label, entries):
        self.label, self._entries = label, entries

    def __getitem__(self, key):
        return self._entries[key]

    def __iter__(self):
        return iter(self._entries)

    def __len__(self):
        return len(self._entries)


class Store(Frozen, MutableMapping):
    def __setitem__(self, key, value):
        self._entries[key] = value

    def __delitem__(self, key):
        del self._entries[key]


class Items(list):
    pass


Pair = collections.namedtuple("Pair", "a b")
TREES = {
    "dataclass": Plain,
    "jax dataclass": ForJax,
    "jax class": JaxClass,
    "torch class": TorchClass,
    "tensorflow class": TensorFlowClass,
    "namedtuple": Pair,
    "namespace": lambda a, b: types.SimpleNamespace(a=a, b=b),
    "ordered": lambda a, b: collections.OrderedDict(a=a, b=b),
    "default": lambda a, b: collections.defaultdict(list, a=a, b=b),
    "user dict": lambda a, b: collections.UserDict(a=a, b=b),
    "proxy": lambda a, b: types.MappingProxyType({"a": a, "b": b}),
    "immutable": lambda a, b: torch.fx.immutable_collections.immutable_dict(a=a, b=b),
    "attributes": lambda a, b: Attributes(a=a, b=b),
    "frozen": lambda a, b: Frozen("label", {"a": a, "b": b}),
    "store": lambda a, b: Store("label", {"a": a, "b": b}),
    "list subclass": lambda a, b: Items([a, b]),
    "deque": lambda a, b: collections.deque([a, b]),
    "struct sequence": lambda a, b: torch.return_types.max((a, b)),
}


def values(tree):
    return [leaf for _, leaf in leaves(tree)]


@pytest.mark.parametrize("name", TREES)
def test_a_map_keeps_the_type_and_spares_the_original(name):
    tree = TREES[name](1.0, [2.0, None])
    mapped = map_leaves(lambda x: x and -x, tree)
    assert type(mapped) is type(tree)
    assert (values(mapped), values(tree)) == ([-1, -2, None], [1, 2, None])
    assert getattr(mapped, "a", -1) == -1 and getattr(mapped, "label", 0) == getattr(tree, "label", 0)
    assert values(map_with_paths(lambda path, _: format_path(path), tree)) == [format_path(p) for p, _ in leaves(tree)]


def test_a_state_dict_keeps_its_versions():
    state = torch.nn.BatchNorm1d(2).state_dict()
    assert map_leaves(torch.clone, state)._metadata == state._metadata


def test_paths_read_as_python_and_a_cycle_ends():
    tree = types.SimpleNamespace(layers={"w": [ForJax(1, 2)]})
    tree.parent = tree
    assert [format_path(path) for path, _ in leaves(tree)] == [".layers['w'][0].a", ".layers['w'][0].b", ".parent"]


@pytest.mark.parametrize("name", TREES)
def test_global_norm_reads_every_tree(name, framework):
    a, b = (framework.from_numpy(np.float32([x])) for x in (3, 4))
    assert float(lb.global_norm(TREES[name](a, {"b": b}))) == 5


@pytest.mark.parametrize("name", ["dataclass", "torch class", "namedtuple", "ordered"])
def test_global_norm_of_a_tree_compiles_whole(name):
    torch.compiler.reset()
    compiled = torch.compile(lambda tree: lb.global_norm(tree) * 2, fullgraph=True, backend="aot_eager")
    assert compiled(TREES[name](torch.tensor([3.0]), [Plain(torch.tensor([4.0]), None)])) == 10


def test_global_norm_of_a_tree_under_the_other_tracers():
    assert jax.jit(lb.global_norm)(ForJax(np.float32([3]), JaxClass(np.float32([4]), None))) == 5
    assert tf.function(lb.global_norm)(Extension([3.0], [4.0])) == 5
    assert tf.function(lambda a, b: lb.global_norm(Plain(a, b)))(tf.constant([3.0]), tf.constant([4.0])) == 5
    assert autograd.grad(lb.global_norm)({"a": (np.array([3.0]), np.array([4.0]))})["a"][1] == 0.8


def test_walking_loads_no_framework():
    code = """if 1:
        import dataclasses, sys, lastbit._tree as t
        assert len(list(t.leaves(dataclasses.make_dataclass("D", "ab")(1, object())))) == 2
        assert not {"torch", "jax", "tensorflow", "autograd"} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", code], check=True)
