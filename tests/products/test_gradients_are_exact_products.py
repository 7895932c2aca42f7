"""Whole numbers make torch's float64 derivatives exact, so rounding those once gives the right bits."""

import jax
import numpy as np
import pytest
import tensorflow as tf
import torch
from oracles.bits import assert_same_bits
from products.samples import KINDS, by_vecdot, operands

import lastbit as lb
from lastbit._operations.products import Product

SHAPES = [
    ((9, 20), (20, 11)),
    ((20,), (20, 11)),
    ((3, 9, 20), (20,)),
    ((20,), (20,)),
    ((3, 9, 20), (20, 11)),
    ((9, 20), (3, 20, 11)),
    ((2, 1, 9, 20), (1, 3, 20, 11)),
]


def by_torch(multiply, x, y, cotangent):
    x, y = (torch.tensor(z, requires_grad=True) for z in (x, y))
    return torch.autograd.grad(multiply(x, y), (x, y), torch.tensor(cotangent))


def by_jax(multiply, x, y, cotangent):
    return jax.vjp(multiply, x, y)[1](cotangent)


def by_tensorflow(multiply, x, y, cotangent):
    x, y = tf.Variable(x), tf.Variable(y)
    with tf.GradientTape() as tape:
        out = multiply(x, y)
    return tape.gradient(out, (x, y), tf.constant(cotangent))


@pytest.mark.parametrize("gradients", [by_torch, by_jax, by_tensorflow])
@pytest.mark.parametrize(("first", "second"), SHAPES)
def test_each_gradient_is_rounded_once(gradients, first, second):
    random, result = np.random.default_rng(0), np.matmul(np.ones(first), np.ones(second)).shape
    arrays = [np.asarray(random.integers(1, 2**16, shape), float) for shape in (first, second, result)]
    actual = gradients(lb.matmul, *(z.astype(np.float32) for z in arrays))
    for own, exact in zip(actual, by_torch(torch.matmul, *arrays), strict=True):
        assert_same_bits(own, exact.float())


def test_a_gradient_has_its_operands_dtype():
    x, y = torch.tensor([[1.0], [1], [1]]), torch.ones(1, 1, dtype=torch.bfloat16, requires_grad=True)
    lb.matmul(x, y).backward(torch.tensor([[1], [2.0**-8], [2.0**-60]]))
    assert_same_bits(y.grad, torch.tensor([[1 + 2.0**-7]], dtype=torch.bfloat16))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", [(9, 3, 300, 26), (1, 5, 40, 30), (6, 70, 3, 7)])
def test_summed_axes_that_do_not_merge(dtype, shape):
    """As in the gradient of a weight that a sliced batch shares."""
    m, batch, length, n = shape
    for kind in KINDS:
        x, y = operands(kind, m, batch * length, n, dtype)
        first, second = (np.pad(z.reshape(batch, length, -1), [(0, 0), (0, 1), (0, 0)])[:, :-1] for z in (x.T, y))
        assert_same_bits(Product(dtype, "btm", "btn", "mn")(first, second), by_vecdot(x, y, dtype))
