"""The table of cases has constant ids. These come as arrays, as a compiled function's arguments, or as a batch."""

import jax
import numpy as np
import pytest
import tensorflow as tf
import torch
from frameworks.cases import TANGENT, X
from oracles.bits import assert_same_bits

import lastbit as lb

DATA, WEIGHTS = X.T.copy(), TANGENT.T[:7].copy()
IDS = np.random.default_rng(0).integers(0, 7, (2, 40), np.int32)


def sums(x, ids):
    return lb.segment_sum(x, ids, 7)


def test_ids_of_any_framework(framework):
    expected = sums(DATA, IDS[0])
    for ids in (framework.from_numpy(IDS[0]), IDS[0].astype(np.int64), torch.from_numpy(IDS[0])):
        assert_same_bits(sums(framework.from_numpy(DATA), ids), expected)
    for wrong in (7, -1, 2**32):
        with pytest.raises(Exception, match=f"segment_ids.* {wrong}"):
            sums(framework.from_numpy(DATA[:1]), np.array([wrong]))


def test_compiled_functions_read_new_ids_and_check_them():
    signature = [tf.TensorSpec([None, 3]), tf.TensorSpec([None], tf.int32)]
    for compiled, convert in [
        (jax.jit(sums), np.asarray),
        (tf.function(sums, input_signature=signature, autograph=False), tf.constant),
        (torch.compile(sums, fullgraph=True, backend="aot_eager"), torch.from_numpy),
    ]:
        for ids in IDS:
            assert_same_bits(compiled(convert(DATA), convert(ids)), sums(DATA, ids))
        with pytest.raises(Exception, match="less than num_segments=7"):
            np.asarray(compiled(convert(DATA), convert(IDS[0] + 1)))


def test_a_batch_of_ids_and_its_gradients():
    expected = np.stack([sums(DATA, ids) for ids in IDS])
    for transforms, convert in ((jax, jax.numpy.asarray), (torch.func, torch.from_numpy)):
        x, ids, weights = map(convert, (DATA, IDS, WEIGHTS))
        assert_same_bits(transforms.vmap(sums, (None, 0))(x, ids), expected)
        gradient = transforms.grad(lambda x, ids, weights=weights: (sums(x, ids) * weights).sum())
        assert_same_bits(transforms.vmap(gradient, (None, 0))(x, ids), WEIGHTS[IDS])


def test_the_backward_pass_keeps_the_ids_but_not_the_data():
    leaf, ids = torch.tensor(DATA, requires_grad=True), torch.tensor(IDS[0])
    x = leaf * 1
    result = sums(x, ids)
    x.zero_()
    assert_same_bits(
        torch.autograd.grad(result, leaf, torch.from_numpy(WEIGHTS), retain_graph=True)[0], WEIGHTS[IDS[0]]
    )
    ids.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()
