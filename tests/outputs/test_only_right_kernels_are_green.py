"""Kernels whose values look right at first sight, beside their right twins. All are model-labelled."""

import copy
from functools import partial

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
import torch
import torch.nn.functional as F

import lastbit as lb
from lastbit._frameworks import part, to_numpy

BFLOAT16 = ml_dtypes.bfloat16


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def randn(*shape, seed=0):
    return torch.from_numpy(normal(*shape, seed=seed))


def outcome(fn, inputs, reference, **options):
    """The verdict, with the pattern of any failure."""
    report = lb.check_outputs(fn, inputs, reference=reference, **options)
    print(report)
    return f"fail: {report.failures[0].pattern}" if report.failures else report.verdict


def softmax(x):
    return x.softmax(-1)


# Dtypes


@pytest.mark.parametrize(
    ("kernel", "reference", "expected"),
    [
        (lambda x: torch.zeros_like(x, dtype=torch.long), softmax, "fail: dtype"),
        (lambda x: (x * 9).int(), lambda x: x * 9, "fail: dtype"),
        (lambda x: (x * 9).round().int(), lambda x: x * 9, "fail: dtype"),
        (lambda x: x.sigmoid() > 0.5, torch.sigmoid, "fail: dtype"),
        (lambda x: x.tanh().to(torch.float8_e5m2), torch.tanh, "fail: dtype"),
        (lambda x: x.tanh().half(), torch.tanh, "fail: dtype"),
        (lambda x: x.bfloat16() @ x.bfloat16().T, lambda x: x @ x.T, "fail: dtype"),
        (lambda x: x.bfloat16() @ x.bfloat16().T, lambda x: (x @ x.T).bfloat16(), "fail"),
        (lambda x: x.flatten().argsort(stable=True).bfloat16(), lambda x: x.flatten().argsort(stable=True), "fail"),
        (lambda x: (x * 9).round().int(), lambda x: (x * 9).round(), "pass"),
        (lambda x: x.double().tanh(), torch.tanh, "pass"),
        (lambda x: x.tanh().half(), lambda x: x.tanh().half(), "pass"),
        (lambda x: x.clamp(-448, 448).to(torch.float8_e4m3fn), lambda x: x.to(torch.float8_e4m3fn), "pass"),
    ],
)
def test_a_narrow_output_widens_no_allowance(kernel, reference, expected):
    assert outcome(kernel, randn(16, 40), reference).startswith(expected)


def test_a_narrow_output_fails_in_each_framework(framework):
    tanh, x = part(framework.name, "autodiff").MATH.tanh, framework.from_numpy(normal(60))

    def kernel(x):
        return framework.from_numpy(to_numpy(tanh(x)).astype(BFLOAT16))

    assert outcome(kernel, x, tanh) == "fail: dtype"
    assert outcome(kernel, x, tanh, precision=kernel(x).dtype) == "pass"


def test_a_narrow_input_excuses_only_what_comes_from_it():
    inputs = randn(30).bfloat16(), randn(30, seed=1)
    assert outcome(lambda x, s: (x + s).bfloat16(), inputs, torch.add) == "pass"
    assert outcome(lambda x, s: (3 * x, s.exp().bfloat16()), inputs, lambda x, s: (3 * x, s.exp())) == "fail: dtype"


def test_float16_has_too_little_range_for_bfloat16_inputs():
    x = (4 * randn(200) + 4).bfloat16()
    assert outcome(lambda x: x.float().exp().half(), x, torch.exp).startswith("fail")


def test_without_floating_inputs_the_output_must_be_float32():
    positions = torch.arange(50)
    assert outcome(lambda n: n.float().sqrt(), positions, lambda n: n.double().sqrt()) == "pass"
    assert outcome(lambda n: n.sqrt().bfloat16(), positions, torch.sqrt) == "fail: dtype"


def test_eight_bit_inputs_allow_a_sixteen_bit_output():
    def reference(a, scale):
        return a.float() @ a.float().T * scale

    inputs = randn(12, 64).to(torch.float8_e4m3fn), torch.tensor(0.3)
    assert outcome(lambda *x: reference(*x).bfloat16(), inputs, reference) == "pass"
    assert outcome(lambda *x: reference(*x).to(torch.float8_e4m3fn), inputs, reference) == "fail: dtype"


@pytest.mark.parametrize(
    ("precision", "too_fine"),
    [("tf32", "float32"), ("float16", "float32"), ("bfloat16", "float16"), ("float8_e4m3fn", "bfloat16")],
)
def test_precision_allows_a_format_and_no_more(precision, too_fine):
    def kernel(a, b, terms=256):
        return lb.quantize(a[:, :terms], precision) @ lb.quantize(b[:terms], precision)

    inputs = normal(24, 256), normal(256, 24)
    assert outcome(kernel, inputs, np.matmul, precision=precision) == "pass"
    assert outcome(kernel, inputs, np.matmul, precision=too_fine) != "pass"
    assert outcome(partial(kernel, terms=192), inputs, np.matmul, precision=precision).startswith("fail")


def test_precision_allows_an_eight_bit_output():
    options = {"inputs": randn(300), "reference": torch.tanh, "precision": torch.float8_e5m2}
    assert outcome(lambda x: x.tanh().to(torch.float8_e5m2), **options) == "pass"
    assert outcome(lambda x: x.to(torch.float8_e5m2), **options).startswith("fail")


def test_precision_may_demand_more_than_the_inputs_have():
    options = {"inputs": randn(8, 64).bfloat16(), "reference": softmax, "precision": "float32"}
    assert outcome(softmax, **options) == "pass"
    assert outcome(lambda x: (x - x.logsumexp(-1, True)).exp(), **options) != "pass"


# Inputs that hide a fault


def pinv(a, b):
    return torch.linalg.pinv(a @ b.mT)


def add_product(x, w):
    x += x @ w


def adapter(x, w, down, up, scale=2):
    return x @ w + scale * (x @ down @ up)


def rotate(x, positions):
    return x * positions.cos() + x.flip(-1) * positions.sin()


X, ZEROS, ONES = randn(6, 8), torch.zeros(8, 8), torch.ones(8)


@pytest.mark.parametrize(
    ("kernel", "inputs", "reference", "reason"),
    [
        (lambda a, b: torch.zeros(50, 3), (randn(3, 1), randn(50, 1)), pinv, "rounding could be as large"),
        (lambda x, w: torch.zeros_like(x), (X, ZEROS), torch.matmul, "than zeros in w"),
        (lambda x, w: x, (X, ZEROS), lambda x, w: x + x @ w, "copy of x"),
        (lambda x, w: None, (X, ZEROS), add_product, "copy of x"),
        (lambda x: x, X, lambda x: x + x @ ZEROS, "zeros in ZEROS"),
        (lambda x: x, X.abs(), torch.relu, "copy of x"),
        (lambda x: x, X, lambda x: x.clamp(-100, 100), "copy of x"),
        (lambda x, n: x, (X, torch.zeros(6, 1, dtype=torch.long)), rotate, "copy of x"),
        (lambda p, g: p, ((X.abs() + 1).bfloat16(), X.bfloat16()), lambda p, g: p - 1e-4 * g, "copy of p"),
        (lambda x, w: x.tanh(), (X, ONES), lambda x, w: x.tanh() * w, "ones in w may hide"),
        (lambda x, b: x.tanh(), (X, 0 * ONES), lambda x, b: x.tanh() + b, "ones in b may hide"),
        (lambda x, b: x.tanh() - b, (X, 0 * ONES), lambda x, b: x.tanh() + b, "ones in b may hide"),
        (lambda x, out: out.copy_(x * x), (X, 0 * X), lambda x, out: out.add_(x * x), "ones in out may hide"),
        (lambda x, m: x.exp(), (X, ONES.bool()), lambda x, m: x.exp() * m, "ones in m may hide"),
        (lambda a, b: a @ b.T, (1 + ZEROS, 1 + ZEROS), torch.matmul, "ones in a, b may hide"),
        (lambda x, s: x.tanh(), (X, torch.tensor(1.0)), lambda x, s: x.tanh() / s, "ones in s may hide"),
        (partial(adapter, scale=1), (X, randn(8, 8), randn(8, 2), ZEROS[:2]), adapter, "ones in up may hide"),
        (lambda x: torch.zeros_like(x, dtype=bool), X - 9, lambda x: x > 0, "result is zero"),
        (lambda x: x.exp(), (X + 30).half(), lambda x: (2 * x).exp(), "beyond the range of float16"),
        (lambda x: x.sqrt(), X - X.max() + 0.01, torch.sqrt, "nearly all NaN"),
    ],
)
def test_inputs_that_measure_nothing_are_inconclusive(kernel, inputs, reference, reason):
    report = lb.check_outputs(kernel, inputs, reference=reference)
    assert report.verdict == "inconclusive" and reason in str(report), report


def test_zero_weights_are_inconclusive_in_each_framework(framework):
    x, w = map(framework.from_numpy, (normal(6, 8), np.zeros((8, 8), np.float32)))
    assert outcome(lambda x, w: x, (x, w), lambda x, w: x + x @ w) == "inconclusive"
    assert outcome(lambda x, w: x * 0, (x, w), lambda x, w: x @ w) == "inconclusive"
    assert outcome(lambda x, b: x * x + b, (x, w[0]), lambda x, b: b + x**2) == "pass"


@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        (torch.clone, X),
        (torch.zeros_like, X),
        (lambda x: (x - x.mean(-1, True)).sum(-1), X),
        (lambda x, residual: (x.tanh() + residual, x), (X, 0 * X)),
        (lambda x, w, b: F.layer_norm(x, (8,), w, b), (X, ONES, 0 * ONES)),
        (lambda x, w, out: torch.mm(x, w, out=out), (X, randn(8, 8), 0 * X)),
        (adapter, (X, randn(8, 8), randn(8, 2), ZEROS[:2])),
        (lambda x: x.argmax(), torch.tensor([3.0, 1, 2])),
        (lambda x: torch.where(x > 0, 0.0, -torch.inf), X),
    ],
)
def test_copies_zeros_and_fresh_weights_that_hide_nothing_pass(function, inputs):
    assert outcome(function, inputs, function) == "pass"


def test_a_kernel_may_rely_on_a_mask_being_one_and_on_a_zeroed_buffer():
    assert outcome(lambda x, m: x.exp() * m.bool(), (X, ONES), lambda x, m: x.exp() * m) == "pass"
    hides = {"inputs": (X, 0 * ONES), "reference": lambda x, m: softmax(x + m)}
    assert outcome(lambda x, m: softmax(x.masked_fill(m < 0, -torch.inf)), **hides) == "pass"
    assert outcome(lambda x, out: out.add_(x * x), (X, 0 * X), lambda x, out: out.copy_(x * x)) == "pass"


def test_a_mask_times_a_huge_number_widens_no_allowance():
    options = {"inputs": (X, (randn(8) > 0).float()), "reference": lambda x, m: softmax(x + (1 - m) * -1e9)}
    assert outcome(lambda x, m: softmax(x.masked_fill(m == 0, -torch.inf)), **options) == "pass"
    assert outcome(lambda x, m: softmax(1.001 * x.masked_fill(m == 0, -torch.inf)), **options).startswith("fail")


def test_one_unmeasured_matrix_in_a_batch_is_no_pass():
    def reference(a):
        return torch.linalg.pinv(a @ a.mT)

    batch = torch.stack([torch.eye(3) + randn(3, 3) / 9, randn(3, 1) * torch.tensor([9.0, 0, 0])])
    assert outcome(lambda a: reference(a) * torch.tensor([1, 0]).view(2, 1, 1), batch, reference) == "inconclusive"


def test_a_fresh_module_hides_a_weight_that_is_ignored():
    reference = torch.nn.LayerNorm(8)
    kernel = copy.deepcopy(reference)
    assert outcome(kernel, X, reference) == "pass"
    kernel.forward = lambda x: F.layer_norm(x, (8,), bias=kernel.bias)
    assert "fn.weight, fn.bias may hide" in str(lb.check_outputs(kernel, X, reference=reference))
    assert (kernel.weight == 1).all() and (reference.weight == 1).all()


# Side effects


def attend(q, k, cache, slot=3):
    if slot is not None:
        cache[slot] = k
    return q @ k


def zero_after(x):
    y = x * x
    x[...] = 0
    return y


@pytest.mark.parametrize("make", [normal, randn])
def test_writes_to_inputs_must_be_the_references(make):
    inputs = make(5, 8), make(8), make(6, 8)
    assert outcome(attend, inputs, attend) == "pass"
    assert outcome(partial(attend, slot=None), inputs, attend) == "fail: unwritten"
    assert outcome(partial(attend, slot=2), inputs, attend).startswith("fail")
    assert outcome(attend, inputs, partial(attend, slot=None)) == "fail: overwrites"
    assert outcome(zero_after, inputs[0], lambda x: x * x) == "fail: overwrites"


def test_a_kernel_that_works_in_place_may_not_spoil_another_input():
    assert outcome(lambda a, b: b.mul_(a.exp_()), (X, X + 1), lambda a, b: a.exp() * b) == "pass"
    assert outcome(lambda a, b: b.add_(zero_after(a)), (X, X + 1), lambda a, b: a * a + b) == "fail: overwrites"
    assert outcome(lambda a, b: a.exp_() * b, (X, X + 1), lambda a, b: a.exp() * b) == "fail: overwrites"

    def into(x, out):
        out[...] = zero_after(x)

    assert outcome(into, (X, 0 * X), lambda x, out: x * x) == "fail: overwrites"


def test_variables_dicts_and_buffers_are_written_too():
    def accumulate(total, x):
        total.assign_add(x)
        return x * x

    inputs = tf.Variable(normal(9)), tf.constant(normal(9, seed=1))
    assert outcome(accumulate, inputs, accumulate) == "pass"
    assert outcome(lambda total, x: x * x, inputs, accumulate) == "fail: unwritten"

    def step(state, x):
        state["h"] = (state["h"] + x).tanh()
        return x * x

    assert outcome(step, ({"h": X}, X), step) == "pass"
    assert outcome(lambda state, x: x * x, ({"h": X}, X), step) == "fail: unwritten"
    reference = torch.nn.BatchNorm1d(8)
    assert outcome(torch.nn.BatchNorm1d(8), X, reference) == "pass"
    assert outcome(torch.nn.BatchNorm1d(8, momentum=0.2), X, reference).startswith("fail")


def test_what_only_one_side_gives_is_no_pass():
    inputs = normal(5, 8), normal(8), normal(6, 8)
    assert outcome(lambda q, k, cache: q @ k, tuple(map(jnp.asarray, inputs)), attend) == "inconclusive"

    def store(k, v, keys, values):
        keys[0], values[0] = k, v

    def store_and_score(k, v, keys, values):
        store(k, v, keys, values)
        return k @ v

    assert outcome(store, (X[0], X[1], X + 1, X + 2), store_and_score) == "inconclusive"


# Layouts, and other calls


def as_if_contiguous(x):
    """What a kernel sees that takes a pointer and a shape."""
    if isinstance(x, np.ndarray):
        return x.ravel("K").reshape(x.shape)
    return x.as_strided(x.shape, torch.empty(x.shape).stride())


@pytest.mark.parametrize("make", [normal, randn])
def test_a_kernel_must_heed_strides_or_refuse_them(make):
    def checks_one(a, b):
        assert (as_if_contiguous(a) == a).all()
        return as_if_contiguous(a) @ as_if_contiguous(b)

    inputs, reference = (make(5, 8), make(8, 8)), lambda a, b: a @ b
    assert outcome(checks_one, inputs, reference) == "fail: layout"
    assert outcome(checks_one, inputs, reference, strided=False) == "pass"
    assert outcome(lambda a, b: checks_one(a, b) if checks_one(b, b).any() else None, inputs, reference) == "pass"


def test_a_unit_stride_in_the_last_axis_is_not_enough():
    def kernel(x):
        assert x.stride(-1) == 1
        return softmax(as_if_contiguous(x))

    assert outcome(kernel, randn(3, 4, 8), softmax) == "fail: layout"
    assert outcome(kernel, randn(4, 8), softmax) == "pass"


def test_a_kernel_must_keep_to_its_view():
    def triple(x, out, tile=1):
        whole_tiles = (len(x) + -len(x) % tile,)
        if out.untyped_storage().nbytes() > out.nbytes:
            out = out.as_strided(whole_tiles, (1,))
        out[...] = F.pad(3 * x, (0, len(out) - len(x)))

    x = randn(50)
    for out in (randn(50, seed=1), randn(99)[:50]):
        assert outcome(triple, (x, out), lambda x, out: 3 * x) == "pass"
        assert outcome(partial(triple, tile=16), (x, out), lambda x, out: 3 * x) == "fail: overwrites"
    assert outcome(lambda x: x.as_strided(x.shape, x.stride(), 0).exp(), x, torch.exp) == "fail: layout"


def test_outputs_pair_by_name_wherever_they_can():
    assert outcome(lambda x: {"a": x.sin(), "c": x.cos()}, X, lambda x: {"b": x.cos(), "a": x.sin()}) == "pass"


def test_dropout_is_not_taken_for_a_fault_of_layout():
    assert outcome(F.dropout, X, F.dropout) == "pass"


def test_other_layouts_spend_no_compilations():
    graphs = []
    compiled = torch.compile(lambda x: x.exp() * 3, backend=lambda graph, _: graphs.append(graph) or graph)
    assert outcome(compiled, randn(3, 4, 5), lambda x: 3 * x.exp()) == "pass"
    assert len(graphs) == 1


def test_a_buffer_that_is_not_reset_fails():
    total = torch.zeros(8)
    assert outcome(lambda x: total.add_(x.sum(0)), X, lambda x: x.sum(0)) == "fail: state"


# Indices


def top_by_sorting(x, k=4):
    """It breaks ties toward the last."""
    return x.shape[-1] - 1 - np.argsort(-x[:, ::-1], stable=True)[:, :k]


TIED = np.round(normal(12, 60) * 3)
TOP = {
    "torch": lambda x: x.topk(4).indices,
    "numpy": lambda x: np.argsort(-x)[:, :4],
    "jax": lambda x: jax.lax.top_k(x, 4)[1],
    "tensorflow": lambda x: tf.math.top_k(x, 4).indices,
}


@pytest.mark.parametrize("name", TOP)
def test_an_index_at_a_tie_must_be_one_of_the_tied(name):
    values = np.take_along_axis(TIED, top_by_sorting(TIED), -1)
    row, column = np.argwhere(values[:, 1:] == values[:, :-1])[0]

    def spoiled(index):
        def kernel(x):
            top = top_by_sorting(x)
            top[row, column] = index
            return top

        return outcome(kernel, TIED, TOP[name])

    assert outcome(top_by_sorting, TIED, TOP[name]) == "pass"
    chosen_twice = top_by_sorting(TIED)[row, column + 1]
    for index in (-7, 60, TIED[row].argmin(), chosen_twice):
        assert spoiled(index).startswith("fail")


def test_an_index_among_many_ties_must_be_in_range():
    x = torch.tensor([[1.0] * 40 + [0.0] * 20] * 3)
    assert outcome(lambda x: torch.full((3, 4), -7), x, TOP["torch"]).startswith("fail")
    assert outcome(lambda x: torch.arange(57, 61).expand(3, 4), x, TOP["torch"]).startswith("fail")
    assert outcome(lambda x: torch.arange(50, 54).expand(3, 4), x, TOP["torch"]) == "inconclusive"


def test_a_near_tie_may_go_either_way_and_no_other():
    def reference(x):
        return (x / 3).argmax()

    x = torch.tensor([1.0, 0.2, 1.0000001, 0.5])
    outcomes = [outcome(lambda x, i=i: torch.tensor(i), x, reference).partition(":")[0] for i in range(4)]
    assert outcomes == ["pass", "fail", "pass", "fail"]


def test_a_saturated_result_measures_nothing():
    x = randn(5, 8)
    assert outcome(torch.ones_like, x + 30, torch.sigmoid) == "inconclusive"
    assert outcome(lambda x: torch.ones_like(x).bool(), x.abs(), lambda x: x > 0) == "inconclusive"
    assert outcome(torch.ones_like, x, torch.ones_like) == "pass"
    assert outcome(torch.isfinite, x, torch.isfinite) == "pass"


def test_the_arrays_in_a_transformers_cache_are_checked():
    from transformers import DynamicCache

    def with_cache(x, factor=2):
        cache = DynamicCache()
        cache.update(x.sin(), factor * x, 0)
        return {"logits": x.tanh(), "cache": cache}

    x = randn(1, 2, 3, 4)
    wrong = partial(with_cache, factor=3)
    assert outcome(with_cache, x, with_cache) == "pass"
    (failure,) = lb.check_outputs(wrong, x, reference=with_cache).failures
    assert failure.name == "output['cache']['value_cache'][0]"
    lb.testing.assert_gradients(with_cache, x)
    assert lb.check_gradients(wrong, x, reference=with_cache).verdict == "fail"
    lb.testing.assert_close(with_cache(x), with_cache(x))
    assert lb.compare(wrong(x), with_cache(x)).count == x.numel()
