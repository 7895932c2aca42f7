"""Reductions in JAX's and TensorFlow's own operations: their bits, their files, their shards and their memory."""

import re
import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from oracles.bits import assert_same_bits
from oracles.grids import random_codes
from reductions.samples import hard_rows
from sampling import one_in

import lastbit as lb
from lastbit._frameworks import host_route, to_numpy
from lastbit._frameworks.tensorflow import memory
from lastbit._operations import lowered_reductions

CALLS = {
    "sum": lambda x: lb.sum(x, -1),
    "mean": lambda x: lb.mean(x, -1, keepdims=True),
    "var": lambda x: lb.var(x, -1, correction=1),
    "std": lambda x: lb.std(x, -1, where=np.arange(x.shape[-1]) != 2),
    "norm": lambda x: lb.norm(x, -1),
    "vecdot": lambda x: lb.vecdot(x, x[::-1]),
    "global_norm": lambda x: lb.global_norm([x[18], x[20:22]]),
    "segment_sum": lambda x: lb.segment_sum(x, np.arange(x.shape[0]) // 2, 15),
}
X = np.random.default_rng(0).standard_normal((28, 36)).astype(np.float32)


def exported(call, *specs):
    """On one CPU, only an export takes the route that an accelerator does."""
    return jax.jit(jax.export.export(jax.jit(call))(*specs).call)


ROUTES = {
    "jax": lambda call, x: exported(call, x)(x),
    "jit_compile": lambda call, x: tf.function(call, autograph=False, jit_compile=True)(tf.constant(x)),
    "graph": lambda call, x: tf.function(call, autograph=False)(tf.constant(x)),
}


def check(results, expected):
    for result, right in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
        assert_same_bits(to_numpy(result), np.asarray(right))


@pytest.fixture(autouse=True)
def fresh_warnings():
    host_route.warn_of_callback.cache_clear()
    host_route.warn_of_copy.cache_clear()


pytestmark = pytest.mark.filterwarnings("error:.*lastbit.*host")
DTYPES = ["float32", "bfloat16", "float16"]


@pytest.mark.parametrize(
    ("route", "dtype", "name"), one_in(11, [(r, d, n) for r in ROUTES for d in DTYPES for n in CALLS])
)
def test_hard_rows(route, dtype, name):
    x = hard_rows(dtype, 37)
    check(ROUTES[route](CALLS[name], x), CALLS[name](x))


@pytest.mark.parametrize("route", one_in(2, ROUTES, 1))
def test_narrow_floats_integers_and_empty_axes(route):
    def call(x):
        whole = lb.cast(x, "int8")
        return lb.sum(x, 1, dtype=x.dtype), lb.mean(whole, 1, dtype="bfloat16"), lb.norm(x[:, :0], 1)

    x = random_codes("float8_e5m2", 600).reshape(-1, 2)
    check(ROUTES[route](call, x), call(x))


@pytest.mark.parametrize("route", one_in(2, ROUTES))
def test_many_short_rows_are_computed_in_slices(route, monkeypatch):
    def call(x):
        return lb.mean(x, 1, where=x != 1), lb.segment_sum(x, [1, 1, 0], 2)

    monkeypatch.setattr(lowered_reductions, "SLICED_FROM", 1)
    x = random_codes("bfloat16", 3 * 3 * 7777).reshape(3, 3, -1).copy()
    x[:, :, ::2] = (x[:, :, ::2].view(np.uint16) & 0x807F).view(x.dtype)  # subnormals, which XLA likes to flush
    check(ROUTES[route](call, x), call(x))


@pytest.mark.parametrize(("call", "shape"), [(lb.sum, (1 << 24,)), (lambda x: lb.std(x, 0), (2, 1 << 23))])
def test_memory_stays_near_the_inputs(call, shape):
    x = jax.ShapeDtypeStruct(shape, np.float32)
    assert exported(call, x).lower(x).compile().memory_analysis().temp_size_in_bytes < 1.5 * 4 * x.size


def loss(x):
    return lb.mean(lb.segment_sum(x[:3], [1, 0, 1], 2)) * lb.norm(x)


LOAD = {
    "jax": "import jax; from pathlib import Path; f = jax.export.deserialize(bytearray(Path('f').read_bytes())).call",
    "tensorflow": "import tensorflow as tf; f = lambda x: m(tf.constant(x))['y']"
    "; m = tf.saved_model.load('f').signatures['f']",
}


@pytest.mark.parametrize("library", LOAD)
def test_a_saved_function_runs_without_lastbit(library, tmp_path):
    def call(x):
        return lb.norm(lb.mean(x, 1))

    if library == "jax":
        spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 36"), np.float32)
        (tmp_path / "f").write_bytes(jax.export.export(jax.jit(call))(spec).serialize())
    else:  # traced before anything says that it will be saved
        traced = tf.function(lambda x: {"y": call(x)}, autograph=False).get_concrete_function(tf.TensorSpec([None, 36]))
        tf.saved_model.save(tf.Module(), tmp_path / "f", signatures={"f": traced})
    np.save(tmp_path / "x.npy", X)
    script = f"import sys; sys.modules['lastbit'] = None; import numpy as np; {LOAD[library]}; x = np.load('x.npy'); "
    subprocess.run([sys.executable, "-c", script + "np.save('y.npy', [f(x), f(x[:5])])"], cwd=tmp_path, check=True)
    check(np.load(tmp_path / "y.npy"), np.stack([call(X), call(X[:5])]))


def test_gradients_stay_in_the_graph_too():
    def slope(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = loss(x)
        return tape.gradient(y, x)

    expected = jax.grad(loss)(jnp.asarray(X))
    lb.testing.assert_close(exported(jax.grad(loss), X)(X), expected, rtol=1e-6, atol=1e-8)
    lb.testing.assert_close(ROUTES["jit_compile"](slope, X), np.asarray(expected), rtol=1e-6, atol=1e-8)


def test_a_length_that_the_data_decides():
    check(ROUTES["jit_compile"](lambda x: lb.mean(tf.boolean_mask(x, x[:, 0] > 0)), X), lb.mean(X[X[:, 0] > 0]))


def test_tensors_that_a_plain_graph_has_few_kernels_for():
    x = lb.cast(X[0], "float8_e4m3fn")
    for call, given in [(lb.sum, x), (lambda x: lb.cast(x, "float8_e5m2"), X[0])]:
        graph = tf.function(call, input_signature=[tf.TensorSpec([None], given.dtype.name)], autograph=False)
        check(graph(tf.constant(given)), call(given))
    check(ROUTES["graph"](lb.sum, np.ones((2,) * 9, np.float32)), np.float32(512))


def test_a_summed_axis_never_broadcasts():
    with pytest.raises(tf.errors.InvalidArgumentError, match="must match along axis -1"):
        tf.function(lambda x, y: lb.dot(x, y), input_signature=[tf.TensorSpec([None])] * 2)(X[0], X[0, :1])


def test_a_joint_norm_of_large_and_small_arrays(monkeypatch):
    def call(x):
        return lb.global_norm([x, x[0], x[1, 1], lb.cast(x[2] * 2.0**-130, "bfloat16"), x[:0]])

    monkeypatch.setattr(lowered_reductions, "JOINED_UP_TO", 100)
    for route in ("jax", "graph"):
        check(ROUTES[route](call, X), call(X))


def test_arrays_on_different_devices_meet_on_the_host():
    arrays = [jax.device_put(X, where) for where in (NamedSharding(jax.make_mesh((4,), "a"), P("a")), jax.devices()[1])]
    with pytest.warns(UserWarning, match="copies these float32 arrays"):
        check(lb.global_norm(arrays), lb.global_norm([X, X]))


def test_a_batch_of_ids_and_a_wrong_id():
    def sums(x, ids):
        return lb.segment_sum(x, ids, 3)

    ids = np.int32([np.arange(28) % 3, np.arange(28) % 4])
    batch = exported(jax.vmap(sums, (None, 0)), X, ids)(X, ids)
    check(batch[0], sums(X, ids[0]))
    assert np.isnan(batch[1]).all()
    assert np.isnan(ROUTES["jit_compile"](lambda x: sums(x, tf.constant(ids[1])), X)).all()
    with pytest.raises(ValueError, match="but 3 is among them"):
        sums(jax.device_put(X, NamedSharding(jax.make_mesh((4,), "a"), P("a"))), ids[1])


SHARDED = {
    "sum": lambda x, ids: lb.sum(x),
    "std": lambda x, ids: lb.std(x, 0),
    "vecdot": lambda x, ids: lb.vecdot(x, x),
    "global_norm": lambda x, ids: lb.global_norm([x, ids]),
    "segment_sum": lambda x, ids: lb.segment_sum(x, ids, 5),
}


@pytest.mark.parametrize(
    ("name", "kind", "spec"),
    one_in(5, [(n, k, s) for n in SHARDED for k in (AxisType.Auto, AxisType.Explicit) for s in ("ab", "ba")]),
)
def test_shards_are_never_gathered(name, kind, spec):
    mesh, x, ids = jax.make_mesh((2, 2), ("a", "b"), (kind,) * 2), np.tile(X, (9, 9))[:250], np.arange(250) % 5
    shards = [jax.device_put(a, NamedSharding(mesh, P(*spec[: a.ndim]))) for a in (x, ids.astype(np.int32))]
    compiled = jax.jit(SHARDED[name]).lower(*shards).compile()
    assert set(re.findall("all-[a-z]+|collective-permute|callback", compiled.as_text())) == {"all-reduce"}
    check(compiled(*shards), SHARDED[name](x, ids.astype(np.int32)))


def test_an_export_of_a_shard_map(monkeypatch):
    monkeypatch.setattr(lowered_reductions, "SLICED_FROM", 1)
    mesh = jax.make_mesh((4,), "a")
    x = jax.device_put(X[:, :5], NamedSharding(mesh, P("a")))
    call = jax.shard_map(lambda x: lb.var(x, 1), mesh=mesh, in_specs=P("a"), out_specs=P("a"))
    check(exported(call, x)(x), lb.var(X[:, :5], 1))


def test_eager_shards_under_jaxs_debugging_modes():
    x = jax.device_put(X, NamedSharding(jax.make_mesh((4,), "a"), P("a")))
    with jax.disable_jit(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        check(lb.mean(x), lb.mean(X))
    infinite = x * np.inf
    with jax.enable_x64(), jax.debug_nans(), pytest.raises(FloatingPointError):
        lb.mean(infinite)


def test_one_cpu_keeps_the_faster_route_in_silence():
    assert "callback" in jax.jit(lb.sum).lower(X).as_text()


def warnings_of(*calls):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for call in calls:
            call()
    return [str(warning.message) for warning in caught if "lastbit" in str(warning.message)]


def test_a_callback_warns_once():
    for library, wrap in [("JAX", jax.jit), ("TensorFlow", tf.function)]:
        (said,) = warnings_of(*(lambda n=n, wrap=wrap: wrap(lambda x: lb.cumsum(x))(X[:n]) for n in (1, 2)))
        assert f"cumsum of float32 in {library}'s own" in said
    (said,) = warnings_of(lambda: check(jax.jit(lambda x: lb.var(x, ddof=0.1))(X), lb.var(X, ddof=0.1)))
    assert "var of float32" in said


def test_an_eager_copy_warns_once(monkeypatch):
    shards = jax.device_put(X, NamedSharding(jax.make_mesh((4,), "a"), P("a")))
    assert not warnings_of(lambda: lb.cumsum(jnp.asarray(X)), lambda: lb.sum(shards), lambda: lb.sum(tf.constant(X)))
    (said,) = warnings_of(*[lambda: lb.cumsum(shards, 0)] * 2)
    assert "cumsum copies these float32 arrays to the host" in said
    monkeypatch.setattr(memory, "is_on_host", lambda x: False)
    (said,) = warnings_of(*[lambda: lb.sum(tf.constant(X))] * 2)
    assert "in a tf.function it stays on the device" in said
