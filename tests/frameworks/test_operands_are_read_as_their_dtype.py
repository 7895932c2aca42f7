"""Transformations pass on Python numbers and 64-bit NumPy arrays under a narrower type."""

import autograd
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from frameworks.cases import CASES, SMOOTH, X
from sampling import one_in

import lastbit as lb
from lastbit._operations.rounding import Cast

OF_A_NUMBER = {
    "quantize": (lambda s: lb.quantize(s, "bfloat16") ** 2, 2.25, 3),
    "stochastic_cast": (lambda s: lb.stochastic_cast(s, "float16", 0) ** 2, 2.25, 3),
    "sum": (lambda s: lb.sum(s) ** 2, 2.25, 3),
    "mean": (lambda s: lb.mean(s), 1.5, 1),
    "var": (lambda s: lb.var(s), 0, 0),
    "norm": (lambda s: lb.norm(s), 1.5, 1),
    "cumsum": (lambda s: lb.cumsum(s)[0], 1.5, 1),
    "global_norm": (lambda s: lb.global_norm([s]), 1.5, 1),
}
KINDS = [float, np.float64, np.float32, np.array]


@pytest.mark.parametrize(
    ("name", "kind"), [(name, kind) for turn, name in enumerate(OF_A_NUMBER) for kind in one_in(2, KINDS, turn)]
)
def test_a_number_has_its_value_and_gradient(name, kind):
    function, *expected = OF_A_NUMBER[name]
    s = kind(1.5)
    assert list(jax.value_and_grad(function)(s)) == expected
    assert list(jax.jvp(function, [s], [kind(1.0)])) == expected
    assert list(autograd.value_and_grad(function)(s)) == expected
    assert list(autograd.make_jvp(function)(s)(kind(1.0))) == expected
    assert jax.jit(function)(s) == tf.function(function, autograph=False)(s) == expected[0]


@pytest.mark.parametrize("name", CASES)
def test_jax_reads_float64_as_the_float32_that_it_stands_for(name):
    call, wide = CASES[name].call, X.astype("float64") * (1 + 2**-26)
    np.testing.assert_array_equal(jax.vmap(call)(wide[None])[0], call(X))
    if name in SMOOTH:
        for actual, expected in zip(*(jax.jvp(call, [x], [x]) for x in (wide, jnp.asarray(X))), strict=True):
            assert actual.dtype == expected.dtype
            np.testing.assert_array_equal(actual, expected)


def test_jax_reads_integers_and_booleans():
    assert jax.vmap(lambda n: lb.cast(n, "float16"))(np.arange(-1, 3)).tolist() == [-1, 0, 1, 2]
    for n in (3, True, np.int64(3)):
        assert jax.jit(lambda n: lb.cast(n, "float16"))(n) == n
        with jax.disable_jit():
            assert jax.checkpoint(lambda n: lb.cast(n, "float16"))(n) == n
        traced = jax.make_jaxpr(lambda n: lb.cast(n, "float16"))(n)
        assert jax.extend.core.jaxpr_as_fun(traced)(n) == [n]


def test_noise_does_not_wrap_on_its_way_into_jax():
    def rounded(noise):
        return lb.quantize(jnp.full(2, 1.5), "int8", rounding="stochastic", random_bits=32, noise=noise).tolist()

    assert rounded([1, 2**32 - 1]) == [1, 2]
    with pytest.raises(ValueError, match="noise runs from"):
        rounded(2**32 + 1)


def test_host_code_refuses_another_dtype_but_takes_either_byte_order():
    with pytest.raises(TypeError, match="claimed to be float32 holds float64"):
        Cast("float16", "float32")(np.ones(2))
    assert Cast("float16", "float32")(np.ones(2, ">f4")).tolist() == [1, 1]
