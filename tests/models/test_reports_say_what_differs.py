import pickle

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
import torch
from flax import linen
from hypothesis import given, settings
from hypothesis import strategies as st
from models.case import copy_in, seeded
from torch import nn

import lastbit as lb

RNG = np.random.default_rng(0)
X = RNG.normal(size=(2, 6, 12, 12)).astype(np.float32)
W = (RNG.normal(size=(4, 12, 12)) / 3).astype(np.float32)
ROWS = X.reshape(-1, 12)


def chain(change=lambda x: x, names="abc"):
    """Three layers, of which the second may be changed."""

    def model(x):
        x = lb.tap(names[0], x @ W[0])
        return lb.tap(names[2], lb.tap(names[1], change(x @ W[1])) @ W[2]) @ W[3]

    return model


def written(index, value):
    def change(x):
        x[index] = value
        return x

    return change


@pytest.mark.parametrize(
    ("pattern", "change", "words"),
    [
        ("factor", lambda x: x * 1.00002, "1.00002"),
        ("factor", lambda x: -x, "-1 times"),
        ("zero", lambda x: 0 * x, "zeros"),
        ("offset", lambda x: x + W[0, 0], "axis 3"),
        ("scales", lambda x: x * W[0, 0, :6, None, None], "axis 1"),
        ("rows", lambda x: x / x.std(-1, keepdims=True), "row"),
        ("function", lambda x: np.tanh(x), "activation"),
        ("shift", lambda x: np.roll(x, 1, 2), "later along axis 2"),
        ("permutation", lambda x: x[..., [3, 0, 7, 1, 9, 2, 11, 4, 5, 10, 6, 8]], "another order"),
        ("transposed", lambda x: x.swapaxes(2, 3), "axes 2 and 3"),
        ("edges", written(np.s_[..., [0, -1], :], 0), "axes 2 and 3"),
        ("slices", written(np.s_[:, 2:4], 0), "indices 2 to 3 of axis 1"),
        ("elements", written(np.s_[1, 2, 3, 4], 9), "[1, 2, 3, 4]"),
        ("nan", written(np.s_[1, 2, 3, 4], np.nan), "[1, 2, 3, 4]"),
        ("shape", lambda x: x[:, :5], "(2, 5, 12, 12)"),
        ("precision", lambda x: x.astype(ml_dtypes.bfloat16).astype(np.float32), "precision='bfloat16'"),
    ],
)
def test_each_form_of_fault_is_named(pattern, change, words):
    report = lb.compare_models(chain(change), chain(), (X,))
    assert (report.first, report.pattern) == ("b", pattern), report
    assert report.verdict == ("imprecise" if pattern == "precision" else "fail") and not report
    assert words in report.hint and report.hint in str(report)
    assert [row.status for row in report.layers[:2]] == ["agrees", "differs"]


def test_the_figures_are_relative_root_mean_squares():
    report = lb.compare_models(chain(lambda x: x + np.float32(0.25), "xyz"), chain(), (X,))
    expected = X.astype(np.float64) @ W[0] @ W[1]
    assert [(row.expected, row.actual) for row in report.layers] == [*zip("abc", "xyz", strict=True), ("output",) * 2]
    assert report.layers[1].difference == pytest.approx(0.25 / np.sqrt((expected**2).mean()), rel=1e-4)
    true_rounding = np.linalg.norm(X @ W[0] @ W[1] - expected) / np.linalg.norm(expected)
    assert true_rounding < report.layers[1].rounding < 20 * true_rounding
    assert pickle.loads(pickle.dumps(report)) == report


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_an_error_of_the_stated_resolution_is_seen(dtype):
    def model(x, size=0.0):
        y = chain()(x.astype(dtype)).astype(np.float64)
        return (y + size * y.std() * np.random.default_rng(1).normal(size=y.shape)).astype(dtype)

    report = lb.compare_models(model, lambda x: model(x), (X,))
    assert report and report.precision == dtype.replace("64", "32")
    assert ("float32 too" in str(report)) == dtype.endswith("16")
    assert lb.compare_models(lambda x: model(x, 1.05 * report.resolution), model, (X,)).verdict == "fail"


@settings(max_examples=25)
@given(st.permutations(range(4)), st.integers(2, 3), st.booleans(), st.sampled_from([1.0, 1.001, -3.0]))
def test_any_layout_pairs_and_hides_nothing(order, merged, swap, factor):
    def port(x):
        def tap(name, x):
            y = x.transpose(order)
            shape = y.shape
            y = lb.tap(name, y.reshape(*shape[:merged], -1))
            return y.reshape(shape).transpose(np.argsort(order))

        return tap("3", tap("2", tap("1", x @ W[0]) @ W[1] * np.float32(factor)) @ W[2]) @ W[3]

    report = lb.compare_models(*((chain(), port) if swap else (port, chain())), (X,))
    assert report.first == (None if factor == 1 else "2" if swap else "b"), report
    assert len(report.layers) == 4


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("wrong", [None, "q", "k", "v"])
def test_a_fused_layer_is_cut_into_its_parts(interleaved, wrong):
    def separate(x):
        q, k, v = (lb.tap(name, x @ w) for name, w in zip("qkv", W, strict=False))
        return q * k + v

    def fused(x):
        parts = [(w.T if name == wrong else w).reshape(12, 3 if interleaved else 1, 1, -1) for name, w in zip("qkv", W)]  # noqa: B905
        y = lb.tap("qkv", x @ np.concatenate(parts, 2).reshape(12, 36)).reshape(len(x), len(parts[0][0]), 3, -1)
        return (y[:, :, 0] * y[:, :, 1] + y[:, :, 2]).reshape(x.shape)

    report = lb.compare_models(fused, separate, (ROWS,))
    assert report.first == wrong and len(report.layers) == 4, report
    assert lb.compare_models(separate, fused, (ROWS,)).first == (wrong and "qkv")


def test_a_map_decides_where_values_would_not():
    def port(x):
        return lb.tap("z", lb.tap("y", lb.tap("x", x @ W[0]) @ W[1] * 2) @ W[2] / 2) @ W[3]

    report = lb.compare_models(port, chain(), (X,))
    assert report and report.layers[1].status == "undone" and "other forms" in str(report)
    report = lb.compare_models(port, chain(), (X,), pairs={"b": "y"})
    assert (report.first, report.layers[1].paired_by) == ("b", "map")
    with pytest.raises(ValueError, match="'d', which is no layer of expected; it has 'a'"):
        lb.compare_models(port, chain(), (X,), pairs={"d": "y"})


def test_what_was_not_compared_is_named():
    def port(x):
        lb.tap("sparse", torch.eye(3).to_sparse())
        return {"y": chain()(x), "extra": lb.tap("doubled", 2 * x[0]) + 1}

    report = lb.compare_models(port, chain(), (X,))
    assert report and report.unpaired_actual == ("doubled", "output.extra") and not report.unpaired_expected
    assert "Not paired, in actual: doubled, output.extra" in str(report) and "could not read sparse" in str(report)
    assert "Only the outputs" in str(lb.compare_models(np.exp, np.exp, (X,)))


def test_outputs_are_held_to_their_places():
    assert lb.compare_models(lambda x: (x + 1, 2 * x), lambda x: (2 * x, x + 1), (X,)).first == "output[0]"
    assert lb.compare_models(lambda x: (x @ W[0]).T, lambda x: x @ W[0], (W[1],)).first == "output"
    assert not lb.compare_models(lambda x: x.reshape(2, 12, 12, 6), lambda x: x, (X,))
    report = lb.compare_models(lambda x: x.transpose(0, 2, 3, 1), lambda x: x, (X,))
    assert report and "axes in another order" in str(report)
    assert lb.compare_models(lambda x: x[:1], lambda x: x, (X,)).verdict == "fail"
    assert (
        lb.compare_models(lambda x: {"y": x[:1], "z": -x}, lambda x: {"y": x, "z": -x, "w": 0}, X).first == "output.y"
    )
    report = lb.compare_models(lambda x: [x[:1]], lambda x: x, (X,))
    assert report.verdict == "inconclusive" and "No outputs could be paired" in str(report)
    with pytest.raises(AssertionError, match="No outputs"):
        lb.testing.assert_same_model(lambda x: [x[:1]], lambda x: x, (X,))


@pytest.mark.parametrize(
    "odd",
    [
        lambda x: x.sum(),
        lambda x: float(x.sum()),
        lambda x: x[::-1, ::2, 1:],
        lambda x: np.broadcast_to(x[0, 0, 0], (5, 12)),
        lambda x: x * 1e30,
        lambda x: x * np.float32(1e-30),
        lambda x: np.fft.fft(x),
        lambda x: np.where(x > 1, np.inf, x),
        lambda x: (x * 9).astype(np.int64),
        lambda x: x.astype(ml_dtypes.float8_e4m3fn),
        lambda x: x.astype(">f4"),
        lambda x: {"none": None, "text": "words", "empty": x[:0], "deep": [(x.reshape(2, 2, 3, 2, 2, 6, 6),)]},
    ],
)
def test_odd_arrays(odd):
    def model(x):
        return lb.tap("odd", odd(lb.tap("first", x @ W[0])))

    assert lb.compare_models(model, model, (X,))
    report = lb.compare_models(lambda x: lb.tap("odd", odd(1.5 * lb.tap("first", x @ W[0]))), model, (X,))
    assert (report.verdict, report.first[:3]) in (("fail", "odd"), ("fail", "out")), report


def test_masks_may_use_any_large_number():
    def model(low):
        def attend(x):
            weights = np.exp(lb.tap("scores", np.where(np.tri(12), x @ W[0], np.float32(low))))
            return weights / weights.sum(-1, keepdims=True)

        return attend

    for low in (-1e4, np.finfo(np.float32).min):
        report = lb.compare_models(model(low), model(-np.inf), (X,))
        assert [row.status for row in report.layers] == ["agrees"] * 2


def test_whole_numbers_are_never_moved():
    def model(ids):
        return lb.tap("rows", W[0][ids.astype(int)]) @ W[1]

    assert lb.compare_models(model, model, (np.arange(12.0),)).resolution < 1e-4


def test_verdicts_that_are_no_pass():
    nans = lb.compare_models(lambda x: x * np.nan, lambda x: x * np.nan, (X,))
    assert nans.verdict == "inconclusive" and "NaN in both" in str(nans)

    def noisy(x):
        return x + np.random.default_rng().normal(size=x.shape)

    assert lb.compare_models(noisy, noisy, (X,)).verdict == "inconclusive"
    with pytest.warns(RuntimeWarning, match="does not repeat"):
        lb.testing.assert_same_model(noisy, noisy, (X,), strict=False)
    with pytest.raises(AssertionError, match="inconclusive"):
        lb.testing.assert_same_model(noisy, noisy, (X,))
    with pytest.raises(AssertionError, match="fail at b"):
        lb.testing.assert_same_model(chain(np.tanh), chain(), (X,), strict=False)

    def chaotic(x):
        return np.sin(lb.tap("large", x * np.float32(1e7) + np.float32(0.5)) * 100)

    assert lb.compare_models(lambda x: 0 * chaotic(x), chaotic, (X / 1e3 + 0.1,)).verdict == "inconclusive"


def test_a_cancellation_is_imprecise():
    def variance(x, naive):
        x = lb.tap("shifted", x @ W[0])
        return lb.tap("variance", ((x + 300) ** 2).mean(-1) - (x + 300).mean(-1) ** 2 if naive else x.var(-1))

    report = lb.compare_models(lambda x: variance(x, True), lambda x: variance(x, False), (X,))
    assert (report.verdict, report.first) == ("imprecise", "variance")


def test_a_near_tie_is_inconclusive_unless_the_layers_are_isolated():
    def choice(x, nudge):
        x = x @ W[0]
        x[0, :2] = 9, 9
        return lb.tap("scores", x * (1 + nudge * np.eye(12, dtype=np.float32)[1])).argmax(-1)

    for isolate, verdict in ((False, "inconclusive"), (None, "pass")):
        report = lb.compare_models(
            lambda x: choice(x, np.float32(2e-7)), lambda x: choice(x, 0), (ROWS,), isolate=isolate
        )
        assert report.verdict == verdict and "near tie" in str(report)


def test_a_hidden_precision_can_be_declared():
    def port(x):
        return (x.astype(np.float16) @ W[0].astype(np.float16)).astype(np.float32) @ W[1]

    report = lb.compare_models(port, lambda x: x @ W[0] @ W[1], (X,))
    assert not report and "precision=" in str(report)
    for precision in ("tf32", "float16", torch.float16, np.float16):
        assert lb.compare_models(port, lambda x: x @ W[0] @ W[1], (X,), precision=precision)


def test_the_users_own_hooks_count():
    model = seeded(lambda: nn.Sequential(nn.Linear(12, 12), nn.Tanh(), nn.Linear(12, 12)))
    changed = copy_in(model, "float32")
    changed[1].register_forward_hook(lambda module, args, y: y * 1.01)
    assert lb.compare_models(changed, model, ROWS.astype(np.float64)).first == "1"


def test_a_fault_that_only_the_compiled_code_has():
    model = seeded(lambda: nn.Sequential(nn.Linear(12, 12), nn.Tanh()))
    broken = torch.compile(model, backend=lambda graph, _: lambda *args: [y * 1.01 for y in graph(*args)])
    report = lb.compare_models(broken, model, (ROWS,))
    assert [(row.actual, row.status) for row in report.layers] == [
        ("0", "agrees"),
        ("1", "agrees"),
        ("output", "differs"),
    ]


@pytest.mark.parametrize("scale", [1, 2])
def test_taps_under_transformations(scale):
    def row(x):
        return lb.tap("z", lb.tap("y", scale * lb.tap("x", x @ W[0]) @ W[1]) @ W[2]) @ W[3]

    for port in (jax.jit(jax.vmap(row)), jax.jit(jax.checkpoint(row)), tf.function(row)):
        report = lb.compare_models(port, chain(), (ROWS,))
        assert len(report.layers) == 4 and report.first == (None if scale == 1 else "b"), report
    gradient = jax.grad(lambda x: jnp.sum(row(x)))
    assert list(lb.capture(gradient, (ROWS,)).activations) == ["x", "y", "z", "output"]


def test_a_long_table_is_cut_around_the_first_difference():
    def model(x, wrong=None):
        for step in range(100):
            x = lb.tap("step\x1b[31m", np.roll(x, 1, 0) @ np.linalg.qr(W[0])[0] + (step == wrong))
        return x

    report = lb.compare_models(lambda x: model(x, 50), model, (ROWS,))
    assert report.first == "step\x1b[31m#51" and "\x1b" not in report.table()
    assert len(str(report).splitlines()) < 35 < 100 < len(report.table().splitlines())
    assert "DIFFERS FIRST" in next(line for line in str(report).splitlines()[1:] if "#51" in line)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: lb.compare_models(3, np.exp, (X,)), TypeError, "module or a function"),
        (lambda: lb.compare_models(np.exp, np.exp), TypeError, "needs inputs"),
        (lambda: lb.compare_models(np.exp, np.exp, X, pairs=["a"]), TypeError, "must be a dict"),
        (lambda: lb.compare_models(np.exp, np.exp, X, precision="int3"), ValueError, "one of float64"),
        (lambda: lb.capture(lambda x: None, (X,)), ValueError, "returned no array"),
        (lambda: lb.capture(lambda x: lb.tap(x, "name"), (X,)), TypeError, "a name and then a value"),
        (lambda: lb.capture(linen.Dense(3), (X,)), TypeError, r"model.bind\(variables\)"),
        (lambda: lb.capture(nn.LazyLinear(3), (X,)), ValueError, "no weights yet"),
    ],
)
def test_bad_input_names_the_next_step(call, error, words):
    with pytest.raises(error, match=words):
        call()
