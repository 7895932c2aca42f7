"""Sharded JAX arrays give the unsharded bits."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from oracles.bits import assert_same_bits
from sampling import one_in
from scale.samples import awkward

import lastbit as lb

X = awkward((8, 64), "float32", 1)
FUNCTIONS = {
    "sum": lb.sum,
    "mean": partial(lb.mean, axis=0),
    "std": partial(lb.std, axis=1, keepdims=True),
    "global_norm": lambda x: lb.global_norm([x, x]),
    "matmul": lambda x: lb.matmul(x, x.T),
    "cumsum": partial(lb.cumsum, axis=1),
    "segment_sum": partial(lb.segment_sum, segment_ids=[2, 0, 0, 1, 2, 2, 0, 1], num_segments=3),
    "cast": partial(lb.cast, dtype="float16"),
    "stochastic_cast": partial(lb.stochastic_cast, dtype="bfloat16", seed=3, offset=2**32 - 100),
    "ties": partial(lb.stochastic_cast, dtype="float16", seed=3, alg="threefry"),
    "blocks": partial(lb.quantize, format="mxfp4"),
}
SETTINGS = [
    pytest.param(AxisType.Auto, lambda f: f, id="auto-eager"),
    pytest.param(AxisType.Auto, jax.jit, id="auto-jit"),
    pytest.param(AxisType.Explicit, jax.jit, id="explicit-jit"),
    pytest.param(AxisType.Explicit, lambda f: f, id="explicit-eager"),
]


def everything(x):
    return {name: function(x) for name, function in FUNCTIONS.items()}


def mesh_of(kind):
    return jax.make_mesh((2, 2), ("a", "b"), (kind, kind))


@pytest.mark.parametrize(("kind", "mode"), SETTINGS)
def test_results(kind, mode):
    x = jax.device_put(X, NamedSharding(mesh_of(kind), P("a", "b")))
    results = mode(everything)(x)
    for name, expected in everything(X).items():
        assert_same_bits(results[name], expected)
        assert results[name].devices() == x.devices(), name
    assert results["stochastic_cast"].sharding.is_equivalent_to(x.sharding, 2)


@pytest.mark.parametrize(("kind", "mode"), one_in(2, SETTINGS))
def test_gradients_and_batches_under_a_set_mesh(kind, mode):
    def loss(x):
        rounded = lb.stochastic_cast(x, "bfloat16", 0).astype("float32")
        return lb.sum(lb.sum(rounded, 0)) + lb.mean(jax.vmap(lb.norm)(x))

    x = np.abs(awkward((8, 8), "float32", 0))
    expected = jax.value_and_grad(loss)(jnp.asarray(x))
    with jax.set_mesh(mesh_of(kind)):
        value, gradient = mode(jax.value_and_grad(loss))(jax.device_put(x, P("a", "b")))
    assert_same_bits(value, expected[0])
    np.testing.assert_allclose(gradient, expected[1], rtol=1e-6)


@pytest.mark.parametrize("mode", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_shard_map_sees_each_shard_as_an_array(mode):
    mesh = jax.make_mesh((4,), ("a",))

    @partial(jax.shard_map, mesh=mesh, in_specs=P("a"), out_specs=P("a"))
    def each(x):
        offset = jax.lax.axis_index("a") * x.size
        whole = jax.lax.all_gather(x, "a", tiled=True)
        return lb.stochastic_cast(x, "float16", 3, offset=offset), lb.norm(x, 1), lb.sum(whole)[None]

    rounded, norms, sums = mode(each)(jax.device_put(X, NamedSharding(mesh, P("a"))))
    assert_same_bits(rounded, lb.stochastic_cast(X, "float16", 3))
    assert_same_bits(norms, lb.norm(X, 1))
    assert_same_bits(sums, np.full(4, lb.sum(X)))


def test_shard_map_knows_that_noise_varies():
    mesh = jax.make_mesh((4,), ("a",))

    def each(x):
        return lb.stochastic_cast(x, "float16", jax.lax.axis_index("a"))

    with pytest.raises(ValueError, match="replicat"):
        jax.jit(jax.shard_map(each, mesh=mesh, in_specs=P(), out_specs=P()))(X)
    rounded = jax.jit(jax.shard_map(each, mesh=mesh, in_specs=P(), out_specs=P("a")))(X)
    assert_same_bits(rounded, np.concatenate([lb.stochastic_cast(X, "float16", seed) for seed in range(4)]))
