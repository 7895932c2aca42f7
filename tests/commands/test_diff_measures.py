"""`lastbit diff` finds each difference, and no other."""

import contextlib
import os
import re
import statistics
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lastbit as lb
from lastbit._tools.checkpoints.distances import measure
from lastbit._tools.checkpoints.layout import pieces_of
from lastbit._tools.checkpoints.tensor import PIECE, Tensor


def stepped(x, steps):
    """Positive values moved by whole ULPs."""
    return (x.view(f"i{x.itemsize}") + np.asarray(steps, f"i{x.itemsize}")).view(x.dtype)


def tensor(x):
    return Tensor(x.dtype, x.shape, lambda: pieces_of([x]))


@pytest.fixture
def diff(lastbit, save):
    def run(a, b, *options):
        return lastbit("diff", save("a.safetensors", a), save("b.safetensors", b), *options)

    return run


@given(
    st.sampled_from(["float64", "float32", "float16", "bfloat16", "int16"]),
    st.lists(st.integers(-100, 100), min_size=1, max_size=20),
    st.sampled_from([0, 100]),
)
def test_figures_match_the_steps_taken(dtype, steps, unchanged):
    steps = [0] * unchanged + steps
    a = np.full(len(steps), 3, dtype)
    b = stepped(a, steps)
    found = measure(tensor(a), tensor(b), {"max_ulps": 50}, lambda _: None)
    moved = [abs(step) for step in steps if step]
    assert (found.identical, found.differing, found.beyond) == (not moved, len(moved), sum(m > 50 for m in moved))
    assert (found.max_ulps, found.median_ulps) == (max(moved, default=0), statistics.median_low(moved or [0]))
    assert found.bias_ulps == sum(steps) / len(steps)
    assert found.max_abs == np.abs(b.astype(float) - 3).max()
    assert sum(found.by_doublings().values()) == len(steps)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"])
def test_each_nan_and_infinity_is_counted(dtype):
    every = np.arange(256 ** np.dtype(dtype).itemsize).astype(f"u{np.dtype(dtype).itemsize}").view(dtype)
    for x in np.array_split(every, 256):
        found = measure(tensor(x), tensor(x), {}, lambda _: None)
        with np.errstate(invalid="ignore"):
            wide = x.astype(np.float64)
        assert (found.nans, found.infinities) == ([np.isnan(wide).sum()] * 2, [np.isinf(wide).sum()] * 2)


@pytest.mark.parametrize("dtype", ["float16", "float8_e4m3fn", "float4_e2m1fn"])
@pytest.mark.parametrize("odd", [0.0, 1e3, np.inf, np.nan])
def test_mixed_dtypes_agree_with_the_library(dtype, odd):
    a = np.append(np.linspace(-3, 3, 99), odd).astype(np.float32)
    b = lb.stochastic_cast(a, dtype, seed=0)
    distances = lb.ulp_distance(a, b)
    for tolerance in ({"max_ulps": 0}, {"atol": 1e-4}, {"max_ulps": 0, "rtol": 0.1}):
        found = measure(tensor(a), tensor(b), tolerance, lambda _: None)
        assert (found.differing, found.max_ulps) == (np.count_nonzero(distances), distances.max())
        assert found.beyond == lb.compare(b, a, **tolerance).count


@pytest.mark.parametrize(
    "options", [[], ["--max-ulps", 0], ["--max-ulps", 9], ["--rtol", 1], ["--max-ulps", 0, "--atol", "inf"]]
)
@pytest.mark.parametrize(("large", "narrow"), [(1e5, "float16"), (-1e300, "float32"), (1e5, "float8_e5m2")])
def test_an_overflow_is_a_difference(large, narrow, options, diff):
    wide = {"x": np.float64([1, large, np.inf, 2])}
    rounded = {"x": np.array([1, large * np.inf, np.inf, 2], narrow)}
    for a, b in ((wide, rounded), (rounded, wide)):
        outcome = diff(a, b, "--json", *options)
        (entry,) = outcome.json["tensors"]
        assert (outcome.status, entry["status"], entry["differing"]) == (1, "different", 1)
        assert (entry["max_ulps"], entry["worst"]["index"]) == ("Infinity", [1])
        assert entry["beyond_tolerance"] == (1 if options else None)


def test_json_report(diff):
    a = np.ones((3, PIECE), np.float32)
    b = a.copy()
    b[0, 1], b[2, 5] = 1 - 2**-24, 1 + 5 * 2**-23
    outcome = diff({"w": a}, {"w": b}, "--json")
    assert outcome.status == 1
    report = outcome.json
    assert report.pop("a").endswith("a.safetensors") and report.pop("b").endswith("b.safetensors")
    entry = {
        "name": "w",
        "status": "different",
        "dtypes": ["float32", "float32"],
        "shapes": [[3, PIECE], [3, PIECE]],
        "size": a.size,
        "differing": 2,
        "beyond_tolerance": None,
        "max_ulps": 5,
        "median_ulps": 1,
        "bias_ulps": 4 / a.size,
        "max_abs": 5 * 2**-23,
        "relative_l2": pytest.approx((101 / a.size) ** 0.5 * 2**-24, rel=1e-15, abs=0),
        "cosine": pytest.approx(1, abs=1e-15),
        "max_abs_unrounded": 5 * 2**-23,
        "zeroed": 0,
        "nans": [0, 0],
        "infinities": [0, 0],
        "worst": {"index": [2, 5], "a": 1, "b": 1 + 5 * 2**-23},
        "histogram": [[0, a.size - 2], [1, 1], [4, 1]],
    }
    assert report == {"version": 1, "match": False, "counts": {"different": 1}, "tensors": [entry]}


def test_worst_tensors_come_first_and_mismatches_are_named(diff):
    one = np.ones(6, np.float32)
    a = {"same": one, "near": one, "far": one, "nan": one, "gone": one, "shape": one.reshape(2, 3), "type": one}
    b = {"same": one, "near": stepped(one, 1), "far": stepped(one, -1000), "nan": one * np.nan, "new": one}
    b |= {"shape": one.reshape(3, 2), "type": one.astype(np.int32)}
    entries = diff(a, b, "--json").json["tensors"]
    assert [e["name"] for e in entries] == ["nan", "far", "near", "shape", "type", "gone", "new", "same"]
    assert (entries[0]["max_ulps"], entries[0]["nans"], entries[0]["worst"]["b"]) == ("Infinity", [0, 6], "NaN")
    text = diff(a, b).out
    assert "shape: float32[2, 3] in A, float32[3, 2] in B" in text and "gone: float32[6] in A, missing from B" in text
    assert diff(a, b, "--include", "same", "--include", "ne?r", "--max-ulps", 1).status == 0
    assert diff(a, b, "--include", "same", "--include", "gone", "--atol", "inf").status == 1
    assert "--include" in diff(a, b, "--include", "typo").refusal()


@pytest.mark.parametrize(
    ("a", "b", "options", "status"),
    [
        (np.float32([np.nan, 1]), np.float32([np.nan, 1]), [], 0),
        (np.float32([0.0]), np.float32([-0.0]), [], 1),
        (np.float32([0.0]), np.float32([-0.0]), ["--max-ulps", 0], 0),
        (np.float32([1.001]), np.array([1], "bfloat16"), [], 1),
        (np.float32([1.001]), np.array([1], "bfloat16"), ["--max-ulps", 0], 0),
        (np.float32([1.007]), np.array([1], "bfloat16"), ["--max-ulps", 0], 1),
        (np.float32([1.007]), np.array([1], "bfloat16"), ["--max-ulps", 1], 0),
        (np.float32([np.finfo("f4").max]), np.float32([np.inf]), ["--max-ulps", 1], 1),
        (np.float32([100]), np.float32([101]), ["--rtol", 0.011], 0),
        (np.float32([100]), np.float32([101]), ["--rtol", 0.009], 1),
        (np.float32([100]), np.float32([101]), ["--atol", 1], 0),
        (np.float32([100]), np.float32([101]), ["--atol", 0.9], 1),
        (np.int64([2**62]), np.int64([2**62 + 1]), ["--max-ulps", 0], 1),
        (np.int64([7]), np.int32([7]), ["--max-ulps", 0], 0),
        (np.array([True]), np.array([False]), [], 1),
        (np.complex64([1 + 2j]), np.complex64([1 + 3j]), ["--atol", 0.5], 1),
        (np.float32([1]), np.float32([1]), ["--rtol", "nan"], 2),
        (np.float32([1]), np.float32([1]), ["--max-ulps", -1], 2),
    ],
)
def test_exit_status(a, b, options, status, diff):
    assert diff({"x": a}, {"x": b}, *options).status == status


def test_arrays_that_are_no_numbers_are_compared_for_equality(lastbit):
    np.savez("a.npz", labels=["cat", "dog"])
    np.savez("b.npz", labels=["cat", "cow"])
    assert lastbit("diff", "a.npz", "a.npz").status == 0
    assert lastbit("diff", "a.npz", "b.npz", "--json").json["tensors"][0]["differing"] == 1


def test_names_stay_text_and_piped_output_is_plain(diff):
    name = "[red]\x1b[2J:smile:\n" + "long." * 40
    out = diff({name: np.float32([1])}, {name: np.float32([2])}).out
    assert r"[red]\x1b[2J:smile:\n" + "long." * 40 in out
    assert out.isascii() and "\x1b" not in out


def test_a_narrow_terminal_gets_progress_and_whole_names(save):
    pty = pytest.importorskip("pty")
    name = "encoder.layer.0.attention.output.LayerNorm.weight"
    paths = [save(f"{value}.safetensors", {name: np.float32([value])}) for value in (1, 2)]
    screen, terminal = pty.openpty()
    environment = os.environ | {"COLUMNS": "70", "TERM": "xterm"}
    command = [sys.executable, "-m", "lastbit", "diff", *paths]
    done = subprocess.run(command, stdout=terminal, stderr=terminal, env=environment, timeout=120)
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError), open(screen, "rb", buffering=0) as stream:
        while data := stream.read(4096):
            shown += data
    lines = re.sub(r"\x1b\[[\d;?]*\w", "", shown.decode()).splitlines()
    assert done.returncode == 1 and name in lines and any("100%" in line for line in lines)
    assert lines[lines.index(name) + 1].split()[:7] == ["1.00e+00", "1.000000", "1", "1", "of", "1", "8.4e+06"]
