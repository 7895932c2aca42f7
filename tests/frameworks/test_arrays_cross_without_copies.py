import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
import torch
from oracles.grids import assert_same

import lastbit as lb
from lastbit._engines.cpu.memory import new_array

X = np.random.default_rng(0).standard_normal((100, 90)).astype(np.float32)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2fnuz", "int8"])
def test_input_is_shared_and_results_are_numpys(framework, dtype):
    x = lb.cast(framework.from_numpy(X), dtype)
    assert framework.dtype(x) == dtype
    assert np.shares_memory(framework.to_numpy(x), framework.to_numpy(x))
    assert_same(framework.to_numpy(x), lb.cast(X, dtype))
    assert_same(framework.to_numpy(lb.sum(x, dtype="float32")), lb.sum(lb.cast(X, dtype), dtype="float32"))
    assert framework.to_numpy(lb.cast(framework.from_numpy(X[0, 0, ...]), dtype)).shape == ()


def test_large_results_are_adopted(framework):
    out = new_array(X.shape, np.dtype("bfloat16"))
    assert np.shares_memory(framework.to_numpy(framework.from_numpy(out)), out)


@pytest.mark.parametrize("dtype", ["bfloat16", "bf16", torch.bfloat16, jnp.bfloat16, tf.bfloat16, np.dtype("bfloat16")])
def test_any_frameworks_dtype_names_a_target(dtype):
    assert lb.cast(X, dtype).dtype == "bfloat16"
    assert_same(lb.quantize(X, dtype), X.astype("bfloat16").astype(np.float32))


def test_torch_views_and_parameters():
    x = torch.nn.Parameter(torch.from_numpy(X).bfloat16())
    assert_same(lb.sum(x.T[::2], 1).detach().float(), lb.sum(X.astype("bfloat16").T[::2], 1).astype(np.float32))
    assert lb.sum(torch.tensor([1 + 2j]).conj()) == 1 - 2j
    assert lb.mean(torch.empty(4, 5, device="meta"), 0).shape == (5,)
    assert lb.global_norm(p for p in [x, x]) == lb.norm(torch.cat([x, x]))


def test_a_sum_lets_its_input_be_overwritten_before_backward():
    x = torch.ones(3, requires_grad=True)
    y = x * 2
    total = lb.sum(y)
    y.zero_()
    total.backward()
    assert x.grad.tolist() == [2, 2, 2]


def test_jax_without_x64_gives_its_widest_types():
    x = jnp.array([2**30, 2**30 - 1])
    assert (lb.sum(x).dtype, lb.mean(x).dtype, lb.ulp_distance(x, x).dtype) == ("int32", "float32", "float32")
    with pytest.raises(OverflowError):
        lb.sum(x + 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lb.cast(torch.ones(1), "float4_e2m1fn"), "quantize"),
        (lambda: lb.cast(torch.ones(1), "int4"), "quantize"),
        (lambda: lb.cast(jnp.ones(1), "float6_e2m3fn"), "quantize"),
        (lambda: lb.cast(tf.ones(1), "float8_e3m4"), "quantize"),
        (lambda: lb.cast(jnp.ones(1), "float64"), "jax_enable_x64"),
        (lambda: lb.sum(torch.eye(2).to_sparse()), "to_dense"),
        (lambda: lb.sum(tf.sparse.eye(2)), "dense"),
        (lambda: lb.dot(torch.ones(1), jnp.ones(1)), "one framework"),
        (lambda: lb.global_norm([torch.ones(1), np.ones(1)]), "one framework"),
    ],
)
def test_what_cannot_be_done_is_refused(call, message):
    with pytest.raises(TypeError, match=message):
        call()
