"""References of every framework and habit are run operation by operation, and give a tight allowance."""

import copy
import threading

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import scipy.special
import tensorflow as tf
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import lastbit as lb
from lastbit._frameworks import framework_named, part, to_numpy

BFLOAT16 = ml_dtypes.bfloat16


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def assert_tells_apart(fn, inputs, reference, error=0.03, opaque=False, **options):
    """`fn` passes, and fails once it is a little too large."""
    report = lb.check_outputs(fn, inputs, reference=reference, **options)
    assert report.verdict == "pass", report
    assert ("one by one" in str(report)) == opaque, report
    assert report.calls <= 34
    assert lb.check_outputs(lambda *x: fn(*x) * (1 + error), inputs, reference=reference, **options).verdict == "fail"


def numpy_softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


REFERENCES = {
    "numpy": lambda a, b: numpy_softmax(np.asarray(a, np.float32) @ np.asarray(b, np.float32)),
    "torch": lambda a, b: F.softmax(torch.mm(a, b).float(), dim=-1),
    "jax": jax.jit(lambda a, b: jax.nn.softmax(jnp.dot(a, b))),
    "tensorflow": tf.function(lambda a, b: tf.nn.softmax(tf.matmul(a, b)), autograph=False),
}


@pytest.mark.parametrize("name", REFERENCES)
def test_the_reference_may_be_in_any_framework(framework, name):
    dtype = np.dtype((np.float32, BFLOAT16, np.float16)[(len(name) + len(framework.name)) % 3])

    def kernel(a, b, terms=64):
        assert to_numpy(a).dtype == dtype
        a, b = (to_numpy(x).astype(np.float32) for x in (a, b))
        return framework.from_numpy(numpy_softmax(a[:, :terms] @ b[:terms]).astype(dtype))

    inputs = tuple(framework.from_numpy((x / 3).astype(dtype)) for x in (normal(8, 64), normal(64, 8, seed=1)))
    report = lb.check_outputs(kernel, inputs, reference=REFERENCES[name])
    assert report.verdict == "pass" and "one by one" not in str(report), report
    assert lb.check_outputs(lambda a, b: kernel(a, b, 63), inputs, reference=REFERENCES[name]).verdict == "fail"


def test_float64_is_held_to_float64(framework):
    math = part(framework.name, "autodiff")
    with math.allow_float64():
        x = framework.from_numpy(normal(50, dtype=np.float64))
        assert_tells_apart(lambda x: math.MATH.exp(x / 2) ** 2, x, lambda x: math.MATH.exp(x), error=1e-12)


@given(st.integers(0, 2**32), st.integers(2, 2000), st.sampled_from([np.float32, np.float16, BFLOAT16]), st.booleans())
@settings(max_examples=30)
def test_any_order_of_a_sum_passes_and_a_lost_term_fails(seed, count, dtype, positive):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((20, count)) * 10 ** rng.uniform(-2, 0, (20, 1))
    x, order = (np.abs(x) if positive else x).astype(dtype), rng.permutation(count)

    def total(x):
        return np.cumsum(x.astype(np.float32), 1)[:, -1].astype(dtype)

    assert lb.check_outputs(lambda x: total(x[:, order]), x, reference=lambda x: x.sum(1), seed=seed).verdict == "pass"
    lost = 1 if dtype == np.float32 else count // 16 + 1
    assert lb.check_outputs(lambda x: total(x[:, lost:]), x, reference=lambda x: x.sum(1), seed=seed).verdict == "fail"


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
def test_a_module_may_hold_weights_of_any_dtype_and_is_left_alone(weights):
    torch.manual_seed(0)
    layers = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True), torch.nn.BatchNorm1d(6)
    reference = torch.nn.Sequential(*layers).to(weights)
    kernel, before = copy.deepcopy(reference).bfloat16(), lb.fingerprint(reference)
    x = torch.randn(8, 6, 16).bfloat16()
    assert lb.check_outputs(kernel, x, reference=reference).verdict == "pass"
    assert lb.fingerprint(reference) == before and kernel[1].num_batches_tracked == 0
    kernel[0].activation = F.gelu
    assert lb.check_outputs(kernel, x, reference=reference).verdict == "fail"


def test_a_model_of_token_ids_is_judged_in_its_weights_dtype():
    torch.manual_seed(0)
    reference = torch.nn.Sequential(torch.nn.Embedding(50, 32), torch.nn.RMSNorm(32), torch.nn.Linear(32, 50))
    assert_tells_apart(copy.deepcopy(reference).bfloat16(), torch.randint(50, (12,)), reference)


def test_autocast_passes_at_its_stated_precision():
    def kernel(a, b):
        with torch.autocast("cpu", torch.bfloat16):
            return a @ b

    inputs = torch.tensor(normal(8, 64)), torch.tensor(normal(64, 8))
    assert_tells_apart(kernel, inputs, torch.matmul, precision=torch.bfloat16)


def test_inference_mode_and_recurrent_modules_are_seen_through():
    torch.manual_seed(0)
    cell, x = torch.nn.GRU(8, 8), torch.tensor(normal(2, 8))
    reference = torch.inference_mode()(lambda x: cell(x.float())[0].softmax(-1))
    assert_tells_apart(reference, x, reference, error=1e-5)


def test_compiled_torch_functions_serve_on_either_side():
    compiled = torch.compile(lambda x: F.layer_norm(x, (64,)).sigmoid(), backend="aot_eager")
    assert_tells_apart(compiled, torch.tensor(normal(8, 64)), compiled, error=1e-5)


def test_a_table_that_the_reference_caches_keeps_its_dtype():
    cache = {}

    def reference(x):
        return x * cache.setdefault("table", torch.arange(8).cos())

    assert lb.check_outputs(lambda x: x * torch.arange(8).cos(), torch.ones(8), reference=reference)
    assert torch.equal(cache["table"], torch.arange(8).cos())


def rope_by_complex(x):
    angles = torch.outer(torch.arange(3000, 3016), 1 / 500 ** (torch.arange(4) / 4))
    pairs = torch.view_as_complex(x.float().reshape(16, 4, 2))
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(1).type_as(x)


def numpy_rope(x):
    angles = np.arange(3000, 3016)[:, None] * 500.0 ** (-np.arange(4) / 4)
    a, b = x[:, ::2], x[:, 1::2]
    out = np.empty(x.shape)
    out[:, ::2], out[:, 1::2] = a * np.cos(angles) - b * np.sin(angles), b * np.cos(angles) + a * np.sin(angles)
    return out


def test_constants_get_the_roundings_of_float32():
    x = torch.tensor(normal(16, 8))
    assert_tells_apart(rope_by_complex, x, numpy_rope, error=1e-3)
    assert_tells_apart(lambda x: torch.tensor(numpy_rope(x.float().numpy())).bfloat16(), x.bfloat16(), rope_by_complex)


def into_buffer(x):
    out = torch.empty(x.shape, dtype=torch.float32)
    for i, row in enumerate(x):
        torch.mul(row, row, out=out[i])
    torch._foreach_mul_([out], 3.0)
    return out.sqrt_()


def tensorflow_loop(x):
    return tf.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, tf.cond(i > 0, lambda: y * x, lambda: y)), (0, x))[1]


def jax_loops(x):
    squares = jax.lax.scan(lambda carry, row: (carry, jax.checkpoint(jnp.square)(row)), 0, x, reverse=True)[1]
    return jax.lax.while_loop(lambda s: s[0] < 1, lambda s: (s[0] + 1, s[1] * x), (0, squares))[1]


@pytest.mark.parametrize(
    ("kernel", "reference", "opaque"),
    [
        (lambda x: abs(x) * np.float32(3**0.5), into_buffer, False),
        (lambda x: x**3, tensorflow_loop, False),
        (lambda x: x**3, jax_loops, False),
        (numpy_softmax, lambda x: scipy.special.softmax(x, -1), False),
        (lambda x: x.var(1), lambda x: tf.nn.moments(x, 1)[1], False),
        (lambda x: x.cumsum(1), lambda x: jnp.cumsum(x, 1) if x[0, 0] < 9 else x, True),
        (lambda x: x.sum(), lambda x: sum(x.ravel().tolist()), True),
    ],
)
def test_loops_buffers_and_other_libraries(kernel, reference, opaque):
    assert_tells_apart(kernel, normal(4, 8) + 1, reference, error=1e-4, opaque=opaque)


def test_a_keras_layer_may_be_the_reference():
    import keras

    layer = keras.layers.Dense(6, activation="silu")
    layer.build((None, 16))
    w = torch.tensor(np.asarray(layer.kernel))
    assert_tells_apart(lambda x: F.silu(x @ w.bfloat16()), torch.tensor(normal(20, 16)).bfloat16(), layer)


def test_a_reference_may_accept_one_dtype_only():
    def locked(a, b):
        assert a.dtype == torch.bfloat16
        return a @ b

    inputs = torch.tensor(normal(16, 64)).bfloat16(), torch.tensor(normal(64, 16)).bfloat16()
    assert_tells_apart(lambda a, b: (a[:, :, None] * b).sum(1), inputs, locked, opaque=True)
    assert "not float64" in str(lb.check_outputs(locked, inputs, reference=locked))


def test_dropout_is_replayed_and_the_generators_are_left_alone():
    x = torch.tensor(normal(200))
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    for dropout in (lambda x: F.dropout(x, 0.3), lambda x: x * (torch.rand_like(x) > 0.3)):
        assert_tells_apart(dropout, x, dropout, error=1e-4)
    assert torch.equal(before[0], torch.get_rng_state()) and (before[1] == np.random.get_state()[1]).all()


def test_a_random_reference_is_inconclusive():
    rng = np.random.default_rng(0)
    report = lb.check_outputs(lambda x: x, normal(9), reference=lambda x: x + rng.random(9))
    assert report.verdict == "inconclusive" and "non-deterministic" in str(report)


def test_numpy_is_unchanged_for_other_threads_and_afterwards():
    originals, seen = dict(vars(np)), set()

    def reference(x):
        thread = threading.Thread(target=lambda: seen.add((type(made := np.zeros(2, np.float32)), made.dtype.name)))
        thread.start()
        thread.join()
        return x + np.zeros(3, np.float32)

    assert lb.check_outputs(lambda x: x, normal(3), reference=reference)
    assert seen == {(np.ndarray, "float32")} and all(vars(np)[name] is value for name, value in originals.items())


def test_jax_keys_pass_through_and_donated_inputs_survive():
    x, key = framework_named("jax").from_numpy(normal(30)), jax.random.key(3)

    def reference(x, key):
        return x * jax.random.bernoulli(key, 0.5, x.shape)

    assert lb.check_outputs(jax.jit(reference, donate_argnums=0), (x, key), reference=reference).verdict == "pass"
    assert not x.is_deleted()
