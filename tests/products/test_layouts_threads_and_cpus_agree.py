"""Shapes, strides, threads, floating-point modes, instruction sets and memory."""

import os
import pickle
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes
from oracles.bits import assert_same_bits
from products import samples
from products.routes import each_dtype
from products.samples import KINDS, LONG, by_vecdot, check_by_vecdot, operands

import lastbit as lb
from lastbit._engines.cpu.products.workspace import Workspace
from lastbit._operations.products import Product


def tying(shape, seed=0):
    """Whole numbers whose sums of products often tie in float32, and are exact in float64."""
    return np.random.default_rng(seed).integers(-5000, 5000, shape).astype(np.float32)


@st.composite
def laid_out(draw, x):
    """The same values with their axes in any order in memory, some reversed and some with gaps; read-only."""
    order = draw(st.permutations(range(x.ndim)))
    steps = [draw(st.sampled_from([1, 1, 1, -1, 2])) for _ in order]
    room = np.full([x.shape[axis] * abs(steps[axis]) + draw(st.integers(0, 1)) for axis in order], np.nan, x.dtype)
    view = room.transpose(np.argsort(order))[tuple(slice(None, None, step) for step in steps)]
    view = view[tuple(map(slice, x.shape))]
    view[...] = x
    view.flags.writeable = False
    return view


@each_dtype("float32")
@settings(max_examples=1000 if LONG else 50)
@given(shapes=mutually_broadcastable_shapes(signature=np.matmul.signature, max_dims=3, max_side=5), data=st.data())
def test_numpys_shapes_in_any_layout(dtype, shapes, data):
    longer = {3: data.draw(st.sampled_from([3, 0, 19, 33]))}
    x, y = (
        tying([longer.get(n, n) for n in shape], seed).astype(dtype) for seed, shape in enumerate(shapes.input_shapes)
    )
    if max(x.size, y.size) < 10**5:
        actual = lb.matmul(data.draw(laid_out(x)), data.draw(laid_out(y)))
        assert_same_bits(actual.astype(float) + 0, lb.cast(x.astype(float) @ y.astype(float), dtype).astype(float) + 0)


@each_dtype("float32", "float64")
def test_batches_whose_items_need_different_passes(dtype):
    for shape in ((9, 21, 26), (1, 40, 17)):
        x, y = map(np.stack, zip(*(operands(kind, *shape, dtype) for kind in KINDS * 3), strict=True))
        check_by_vecdot(x, y)
        check_by_vecdot(x.reshape(3, -1, *x.shape[1:])[:, :5], y[:5])
        check_by_vecdot(x[5], y)


@each_dtype("float32")
def test_broadcast_unaligned_and_byte_swapped_operands(dtype):
    x, y = operands(samples.near_ties, 9, 20, 30, dtype)
    check_by_vecdot(np.broadcast_to(x[:1], x.shape), np.broadcast_to(y[:, :1], y.shape))
    check_by_vecdot(np.broadcast_to(x[:, :1], x.shape), np.broadcast_to(y[:1], y.shape))
    check_by_vecdot(np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1).reshape(x.shape), y)
    check_by_vecdot(x.astype(">f4"), y)


def test_an_empty_sum_is_zero_and_two_vectors_give_a_scalar():
    assert_same_bits(lb.matmul(np.ones((2, 0), "f4"), np.ones((0, 3), "f4")), np.zeros((2, 3), "f4"))
    assert_same_bits(lb.matmul([1e300, 1, -1e300], [1e300, 2, 1e300]), np.float64(2))


@each_dtype("float32", "float64")
@pytest.mark.parametrize("shape", [(1, 3, 500, 700), (1, 150, 300, 170), (40, 30, 90, 50), (1, 1100, 9, 2100)])
def test_any_thread_count(shape, dtype, monkeypatch):
    pairs = [operands(KINDS[(i + 5) % len(KINDS)], *shape[1:], dtype, i) for i in range(shape[0])]
    x, y = map(np.stack, zip(*pairs, strict=True))
    expected = by_vecdot(x[:, ::7], y, dtype)
    results = []
    for threads in ("1", "2", "3", "7") if LONG else ("1", "3"):
        monkeypatch.setenv("LASTBIT_NUM_THREADS", threads)
        results.append(lb.matmul(x, y))
        assert_same_bits(results[-1][:, ::7], expected)
        assert_same_bits(results[-1], results[0])


@each_dtype("float32")
def test_calls_from_several_threads_at_once(dtype):
    pairs = [operands(kind, 60, 300, 70, dtype) for kind in KINDS]
    with ThreadPoolExecutor(4) as pool:
        for pair, actual in zip(pairs, pool.map(lb.matmul, *zip(*pairs, strict=True)), strict=True):
            assert_same_bits(actual, lb.matmul(*pair))


@each_dtype("float32", "float64")
def test_flush_to_zero_changes_nothing(dtype, monkeypatch):
    monkeypatch.setenv("LASTBIT_NUM_THREADS", "2")
    pairs = [operands(samples.subnormal, *shape, dtype) for shape in ((1, 40, 30), (9, 9, 9), (200, 200, 200))]
    expected = [check_by_vecdot(*pair) for pair in pairs]
    assert torch.set_flush_denormal(True)
    try:
        actual = [lb.matmul(*pair) for pair in pairs]
    finally:
        torch.set_flush_denormal(False)
    for pair in zip(actual, expected, strict=True):
        assert_same_bits(*pair)


def test_a_cpu_with_no_wide_vectors_and_no_fma(tmp_path):
    shapes = [(17, 270, 29, "float32"), (1, 70, 21, "float32"), (17, 270, 29, "bfloat16")] + [
        (17, 270, 29, "float64")
    ] * LONG
    pairs = [operands(kind, *shape) for shape in shapes for kind in KINDS]
    (tmp_path / "operands").write_bytes(pickle.dumps(pairs))
    code = """
import pathlib, pickle, lastbit as lb
from lastbit._engines.cpu.products.vectors import LANES
assert LANES == 4
pairs = pickle.loads(pathlib.Path("operands").read_bytes())
pathlib.Path("results").write_bytes(pickle.dumps([lb.matmul(*pair) for pair in pairs]))
"""
    subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, env=os.environ | {"NUMBA_CPU_NAME": "generic"}, check=True
    )
    for pair, actual in zip(pairs, pickle.loads((tmp_path / "results").read_bytes()), strict=True):
        assert_same_bits(actual, lb.matmul(*pair))


def repeated(shape, dtype="float32"):
    """A large operand that takes little memory, and no two of whose axes merge."""
    data = tying(sum(n * (2 * axis + 1) for axis, n in enumerate(shape[::-1]))).astype(dtype)
    strides = [(2 * axis + 1) * data.itemsize for axis in range(len(shape))][::-1]
    return np.lib.stride_tricks.as_strided(data, shape, strides, writeable=False)


@pytest.mark.parametrize(
    ("labels", "x", "y", "dtype"),
    [
        ("mk kn mn", (2100, 300), (300, 4200), "float32"),
        ("mk kn mn", (9, 10**6), (10**6, 24), "float32"),
        ("mk kn mn", (1, 300), (300, 10**5), "float32"),
        ("mk kn mn", (1, 20), (20, 10**6), "float64"),
        ("mk kn mn", (600, 20), (20, 4000), "float64"),
        ("bmk bkn bmn", (10**5, 5, 40), (10**5, 40, 6), "float32"),
        ("btm btn mn", (100, 4000, 40), (100, 4000, 24), "float32"),
        *[("mk kn mn", (1024, 17000), (17000, 2064), "float32")] * LONG,
    ],
)
def test_memory_beyond_the_result(labels, x, y, dtype, monkeypatch):
    monkeypatch.setenv("LASTBIT_NUM_THREADS", "1")
    product, x, y = Product(dtype, *labels.split()), repeated(x, dtype), repeated(y, dtype)
    product(*(z[(slice(40),) * z.ndim] for z in (x, y)))  # the compiler's memory does not count
    monkeypatch.setattr(Workspace, "_free", [])
    tracemalloc.start()
    try:
        size = product(x, y).nbytes
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert size <= peak <= size + 64e6


@pytest.mark.parametrize("length", [30_000, 100_000])
def test_memory_where_the_chains_give_up(length, monkeypatch):
    monkeypatch.setenv("LASTBIT_NUM_THREADS", "1")
    x, y = operands(samples.cancelling, 5, length, 8, "bfloat16")
    x, y = np.tile(x, (20, 1)), np.tile(y, (1, 7))
    lb.matmul(x, y)
    monkeypatch.setattr(Workspace, "_free", [])
    tracemalloc.start()
    try:
        assert lb.matmul(x, y).nbytes <= tracemalloc.get_traced_memory()[1] <= 64e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("x", "y", "words"),
    [
        ((2, 3), (4, 5), r"\(2, 3\) and \(4, 5\).*have 3 elements.*second 4"),
        ((3,), (4,), r"\(3,\) and \(4,\)"),
        ((2, 3, 4), (5, 4, 6), r"\(2, 3, 4\) and \(5, 4, 6\).*do not broadcast"),
        ((), (3,), r"\(\) and \(3,\); use \*"),
    ],
)
def test_errors_name_the_shapes(x, y, words, framework):
    with pytest.raises(ValueError, match=words):
        lb.matmul(*(framework.from_numpy(np.ones(shape, np.float32)) for shape in (x, y)))


def test_errors_name_the_dtypes():
    x = np.ones((2, 2), np.float32)
    with pytest.raises(TypeError, match=r"matmul.*complex64"):
        lb.matmul(x, x.astype(np.complex64))
    with pytest.raises(TypeError, match=r"matmul of float32.*int32"):
        lb.matmul(x, x, dtype="int32")
    with pytest.raises((TypeError, ValueError), match="float33"):
        lb.matmul(x, x, dtype="float33")
