"""What lastbit assumes of other libraries' private names, checked against their public behaviour."""

import dataclasses

import autograd
import ml_dtypes
import numpy as np
import tensorflow as tf
import torch.utils._pytree as pytree

from lastbit._frameworks.numpy import compat
from lastbit._frameworks.tensorflow.compat import RandomState
from lastbit._tree import Field, node_of


def test_autograd_boxes_hold_their_values_at_any_depth():
    seen = []

    def cube(x):
        seen.append((compat.isbox(x), compat.getval(x)))
        return x**3

    assert autograd.grad(autograd.grad(cube))(2.0) == 12
    assert seen == [(True, 2.0)] and not compat.isbox(2.0)


def test_autograd_knows_narrow_scalars():
    assert compat.box_type_mappings[ml_dtypes.bfloat16] is compat.box_type_mappings[np.ndarray]
    assert autograd.grad(lambda x: x * x)(ml_dtypes.bfloat16(3)) == 6


def test_tensorflow_replays_and_restores_both_of_its_generators():
    def draw():
        return float(tf.random.uniform(())), float(tf.random.get_global_generator().uniform(()))

    def start():
        tf.random.set_seed(5)
        tf.random.get_global_generator().reset_from_seed(6)

    try:
        start()
        expected = draw()
        start()
        state = RandomState(1)
        first, second = draw(), draw()
        assert first[0] != second[0] and first[1] != second[1]
        for thorough in (False, True):
            state.replay(thorough)
            assert draw() == first
        state.restore()
        assert draw() == expected
    finally:
        tf.random.set_seed(None)


def test_torch_s_tree_registry_gives_keys_children_and_context():
    @dataclasses.dataclass
    class Registered:
        weight: int
        dropped: int = 0

    pytree.register_pytree_node(
        Registered,
        lambda x: ([x.weight], "context"),
        lambda values, _: Registered(*values),
        flatten_with_keys_fn=lambda x: ([(pytree.GetAttrKey("weight"), x.weight)], "context"),
    )
    node = node_of(Registered(1, 2))
    assert (node.items, node.static, node.rebuild([3])) == ([(Field("weight"), 1)], "context", Registered(3))


def test_tensorflow_s_extension_types_list_their_fields():
    class Pair(tf.experimental.ExtensionType):
        first: tf.Tensor
        second: tf.Tensor

    node = node_of(Pair(1.0, 2.0))
    assert [(key, float(x)) for key, x in node.items] == [(Field("first"), 1), (Field("second"), 2)]
    assert node.rebuild([tf.constant(3.0), tf.constant(4.0)]) == Pair(3.0, 4.0)


def test_autograd_s_collections_are_walked_on_the_tape():
    def total(tree):
        ((key, pair),) = node_of(tree).items
        (_, a), (_, b) = node_of(pair).items
        assert key == "pair"
        return a * b

    assert autograd.grad(total)({"pair": (2.0, 3.0)}) == {"pair": (3, 2)}
