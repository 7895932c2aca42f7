import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from frameworks.cases import CASES, X
from sampling import one_in

import lastbit as lb

HALVES = np.full(64, 0.5, np.float32)
OF_ONE_SHAPE = ("masked_sum", "masked_std", "segment_sum")  # by their masks or ids


@pytest.mark.parametrize("name", one_in(3, [name for name, case in CASES.items() if case.on_device]))
def test_an_export_with_symbolic_shapes_serves_each_shape(name):
    call = CASES[name].call
    export = partial(jax.export.export(jax.jit(call)), jax.ShapeDtypeStruct(jax.export.symbolic_shape("m, n"), X.dtype))
    if name in OF_ONE_SHAPE:
        with pytest.raises(ValueError, match=r"shape \(m, n\)"):
            export()
        return
    loaded = jax.export.deserialize(export().serialize())
    for x in (X, X.T[:32]):
        np.testing.assert_array_equal(loaded.call(x), call(x), strict=True)


def test_an_export_takes_a_symbolic_batch_of_seeds():
    def call(x, seed):
        return lb.stochastic_cast(x, "bfloat16", seed)

    shapes = jax.export.symbolic_args_specs((X, np.arange(3, dtype="int32")), ("b, n", "b"))
    actual = jax.export.export(jax.jit(jax.vmap(call)))(*shapes).call(X, jnp.arange(3))
    np.testing.assert_array_equal(actual, [call(x, seed) for seed, x in enumerate(X)])


@pytest.mark.parametrize("kind", one_in(3, ["rbg", "unsafe_rbg", "threefry4x32", "philox2x32"]))
def test_each_kind_of_key_is_a_seed(kind):
    def rounded(seed, x=HALVES):
        return lb.stochastic_cast(x, "int8", seed)

    first = jax.random.key(3, impl=kind)
    keys = [first, jax.random.key(4, impl=kind), jax.random.fold_in(first, 7), *jax.random.split(first)]
    expected = [rounded([*jax.random.key_data(key).tolist(), 0][:2]).tolist() for key in keys]
    assert len(set(map(tuple, expected))) == len(keys)
    assert [rounded(key).tolist() for key in keys] == expected
    assert jax.jit(jax.vmap(rounded, (0, None)))(jnp.stack(keys), HALVES).tolist() == expected
    with pytest.raises(TypeError, match="seed must be"):
        rounded(jnp.stack(keys[:2]))


def test_a_raw_rbg_key_is_a_seed():
    actual = lb.stochastic_cast(HALVES, "int8", jax.random.PRNGKey(3, impl="rbg"))
    np.testing.assert_array_equal(actual, lb.stochastic_cast(HALVES, "int8", (0, 3)))


def test_a_generator_sees_jit_without_starting_the_backend():
    code = """
import jax, pytest, lastbit as lb
def draw():
    return lb.Generator(0).stochastic_cast([0.5], "int8")
draw()
with pytest.raises(RuntimeError, match="compiled function"):
    jax.make_jaxpr(draw)()
jax.config.update("jax_num_cpu_devices", 3)  # refused once the backend has started
assert jax.device_count() == 3
assert jax.grad(lambda x: x * (draw()[0] < 2))(1.0) == 1
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
