"""NVFP4 and the options of block formats, as JAX's and TensorFlow's own operations, and in pieces."""

import math
import re
import subprocess
import sys

import dask.array as da
import jax
import numpy as np
import pytest
import tensorflow as tf
import torch
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from oracles import blocks
from oracles.bits import assert_same_bits
from sampling import one_in

import lastbit as lb

X = np.random.default_rng(0).standard_normal((36, 200)).astype(np.float32)
X[30, 150] = 99


def training(x, seed=3):
    return lb.quantize(x, "nvfp4", rounding="stochastic", seed=seed, scale="up", tensor_scale="auto", block=(4, 16))


def parts(x):
    return lb.quantize(x, "nvfp4", tensor_scale="auto", axis=0, return_parts=True)


def given_scale(x):
    return lb.quantize(x, "nvfp4", rounding="stochastic", seed=1, tensor_scale=1.1e-41, block=24, scale="standard")


def check(actual, expected):
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert_same_bits(a, e)


def exported(function, *arguments):
    return jax.export.export(jax.jit(function))(*arguments)


@pytest.mark.parametrize(
    ("function", "dtype"), one_in(3, [(given_scale, "float32"), (training, "float16"), (parts, "bfloat16")], 2)
)
def test_xla_keeps_the_bits_of_extreme_values(function, dtype):
    x = blocks.sample(dtype, (14, 40))
    check(exported(function, x).call(x), function(x))
    check(tf.function(function, jit_compile=True, autograph=False)(tf.constant(x)), function(x))


def test_a_large_tensor_in_a_plain_tf_function_keeps_its_bits_and_gradient():
    @tf.function(autograph=False)
    def function(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = lb.quantize(lb.cast(x, "bfloat16"), "nvfp4", tensor_scale="auto")
        return y, tape.gradient(y, x)

    x = np.tile(X, (10, 1))
    check(function(x), [lb.quantize(lb.cast(x, "bfloat16"), "nvfp4", tensor_scale="auto"), np.ones_like(x)])


def test_exports_load_without_lastbit(tmp_path):
    shapes = jax.ShapeDtypeStruct(jax.export.symbolic_shape("m, n"), X.dtype)
    (tmp_path / "jax").write_bytes(exported(training, shapes).serialize())
    module = tf.Module()
    module.call = tf.function(training, input_signature=[tf.TensorSpec([35, 37])], autograph=False)
    tf.saved_model.save(module, tmp_path / "tf")
    np.save(tmp_path / "x.npy", X[:35, :37])
    code = """
import sys
sys.modules["lastbit"] = None
import jax, numpy as np, tensorflow as tf
x = np.load("x.npy")
np.save("y.npy", [jax.export.deserialize(open("jax", "rb").read()).call(x), tf.saved_model.load("tf").call(x)])
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    check(list(np.load(tmp_path / "y.npy")), [training(X[:35, :37])] * 2)


def test_a_bad_tensor_scale_is_refused_if_it_is_known_and_else_gives_nan():
    def rounded(x, scale):
        return lb.quantize(x, "nvfp4", tensor_scale=scale)

    with pytest.raises(ValueError, match="positive and finite"):
        exported(lambda x: rounded(x, 0.0), X)
    call = exported(rounded, X, np.float32(1)).call
    assert all(np.isnan(call(X, np.float32(scale))).all() for scale in (0, -1, np.inf, np.nan))


@pytest.mark.parametrize(("function", "kind"), one_in(2, [(training, AxisType.Auto), (parts, AxisType.Explicit)]))
def test_shards_that_cut_blocks_are_not_gathered(function, kind):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (kind, kind))
    x = jax.device_put(X, NamedSharding(mesh, P("a", "b")))
    compiled = jax.jit(function).lower(x).compile()
    check(compiled(x), function(X))
    for shape in re.findall(r"\[([\d,]*)\]\S* all-(?:gather|to-all)", compiled.as_text()):
        assert math.prod(map(int, shape.split(","))) < X.size / 8, "only the scales that are returned may be gathered"
    assert "all-reduce" in compiled.as_text()


@pytest.mark.parametrize("function", [training, parts])
def test_chunks_that_cut_blocks_share_one_tensor_scale(function):
    check(da.compute(function(da.from_array(X, (13, 70))))[0], function(X))


def test_each_member_of_a_batch_has_its_own_tensor_scale():
    batch, seeds = np.stack([X, X * 1e-5, X * 0]), np.arange(3)
    expected = np.stack(list(map(training, batch, seeds)))
    check(jax.jit(jax.vmap(training))(batch, seeds), expected)
    check(torch.func.vmap(training)(torch.from_numpy(batch), torch.from_numpy(seeds)), expected)


def test_torch_exports_the_options():
    class Model(torch.nn.Module):
        def forward(self, x):
            return training(x), parts(x)

    x = torch.from_numpy(X)
    program = torch.export.export(Model(), (x,), dynamic_shapes=[{0: torch.export.Dim.AUTO}])
    check(program.module()(x[:31]), Model()(X[:31]))
