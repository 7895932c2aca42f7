"""`lastbit diff` ranks by relative L2 error, keeps its report short, and sees through prefixes and transpositions."""

import shlex

import numpy as np
import pytest

import lastbit as lb
from lastbit._tools.checkpoints import layout
from lastbit._tools.checkpoints.tensor import PIECE, Tensor

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


@pytest.fixture
def diff(lastbit, save):
    return lambda a, b, *options: lastbit("diff", save("a.safetensors", a), save("b.safetensors", b), *options)


def tried(outcome):
    """The options that the report suggests, as a shell would read them."""
    (line,) = [line for line in outcome.out.splitlines() if line.startswith("  Try ")]
    return shlex.split(line)[1:]


def test_ranking_ignores_the_ulps_of_values_near_zero(diff):
    a = {"noise": np.float32([1, 1e-20]), "moved": np.float32([1, 1]), "zeros": np.float32([0]), "nan": np.float32([1])}
    b = {"noise": np.float32([1, -1e-20]), "moved": np.float32([1, 1.5]), "zeros": np.float32([1])}
    entries = diff(a, b | {"nan": np.float32([np.nan])}, "--json").json["tensors"]
    assert [e["name"] for e in entries] == ["nan", "zeros", "moved", "noise"]
    assert [(e["relative_l2"], e["cosine"]) for e in entries[:2]] == [("Infinity", None)] * 2
    assert entries[3]["max_ulps"] > entries[2]["max_ulps"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "complex64", "int64"])
def test_diff_and_compare_give_the_same_bits(dtype, diff):
    a = (100 * normal(3 * PIECE + 5)).astype(dtype)
    b = a.copy()
    b[PIECE + 9 : PIECE + 99] = 7
    (entry,), report = diff({"w": a}, {"w": b}, "--json").json["tensors"], lb.compare(b, a)
    assert (entry["relative_l2"], entry["cosine"]) == (report.relative_l2, report.cosine)
    x, y = a.astype(complex).real, b.astype(complex).real
    assert entry["relative_l2"] == pytest.approx(np.linalg.norm(y - x) / np.linalg.norm(x), rel=1e-12)


def test_what_is_equal_once_rounded_has_figures(diff):
    a = {"w": np.float32([3, 4.125, 2**-12, 0]), "exact": np.float32([1])}
    b = {name: x.astype("float8_e4m3fn") for name, x in a.items()}
    outcome = diff(a, b)
    assert outcome.status == 1 and diff(a, b, "--max-ulps", 0).status == 0
    assert outcome.out.startswith("No match: 1 equal once rounded, 1 equal in value but not in bits. Largest relative")
    assert "w 2.45e-02 0.999892 0.12 1" in " ".join(outcome.out.split()) and "made 1 value zero" in outcome.out
    entry = diff(a, b, "--json").json["tensors"][0]
    assert [entry[key] for key in ("status", "max_abs", "max_abs_unrounded", "zeroed")] == ["equal", 0, 0.125, 1]


def test_a_float16_copy_of_bfloat16_is_recognized(diff):
    a = np.array([1, 2**-24 * 1.25, 1e-9], "bfloat16")
    b = a.astype(np.float32).astype(np.float16)
    for sides in ((a, b), (b, a)):
        outcome = diff(*({"w": x} for x in sides))
        assert outcome.status == 1 and "more digits but less range" in outcome.out
    assert "less range" not in diff({"w": a}, {"w": b + np.float16([2**-10, 0, 0])}).out


def test_long_reports_are_cut_short(diff):
    a = {f"w{i}.": np.float32([1]) for i in range(50)} | {"nans": np.float32([np.nan])}
    b = {name: x + int(name[1:-1]) + 1 if name != "nans" else x for name, x in a.items()}
    a |= {f"gone{i}": [1] for i in range(30)}
    short, whole = diff(a, b).out, diff(a, b, "--all").out
    assert len(short.splitlines()) < 40 and "w30." in short and "w29." not in short
    assert "leaves out 31 more tensors, with a relative L2 error of at most 3.00e+01" in short
    assert "NaN or infinity: nans" in short and "And 25 more only in A" in short
    assert all(name in whole for name in a) and "--all" not in whole
    assert len(diff(a, b, "--json").json["tensors"]) == 81


@pytest.mark.parametrize(
    ("first", "second", "prefixes"),
    [
        ("", "_orig_mod.", ["_orig_mod."]),
        ("state_dict.model.", "", ["state_dict.model."]),
        ("model.", "model.model.", ["model."]),
        ("transformer.", "params/", ["transformer.", "params/"]),
        ("", "it's a b.", ["it's a b."]),
    ],
)
def test_a_prefix_is_suggested_and_applied(first, second, prefixes, diff, weights):
    a, b = ({prefix + name: x for name, x in weights.items()} | {"head": [1]} for prefix in (first, second))
    suggestion = {"option": "--strip-prefix", "values": prefixes, "tensors": 6}
    assert diff(a, b, "--json").json["suggestions"] == [suggestion]
    options = tried(diff(a, b))
    outcome = diff(a, b, *options)
    assert (outcome.status, outcome.out.strip()) == (0, "Match: 7 identical. Prefix stripped: 6.")
    (entry,) = diff(a, b, *options, "--json", "--include", "mask").json["tensors"]
    assert (entry["name"], entry["stored_names"]) == ("mask", [first + "mask", second + "mask"])


def test_a_prefix_never_hides_a_tensor(diff):
    a, b = {"w": [1]}, {"w": [2], "ema.w": [1]}
    assert "gives 'ema.w' and 'w' one name" in diff(a, b, "--strip-prefix", "ema.").refusal()
    assert diff(a, b, "--strip-prefix", "ema.", "--exclude", "ema.*").status == 1
    assert diff(a, a, "--strip-prefix", "", "--strip-prefix", "w").status == 0


def test_a_prefix_in_a_subfolder(lastbit, save, weights):
    for folder, prefix in (("a", ""), ("b", "module.")):
        save(f"{folder}/model.safetensors", weights)
        save(f"{folder}/vae/model.safetensors", {prefix + name: x for name, x in weights.items()})
    assert lastbit("diff", "a", "b", *tried(lastbit("diff", "a", "b"))).status == 0


def test_a_transposition_is_suggested_and_applied(diff):
    shapes = {"fc.weight": (6, 9), "proj.weight": (6, 6), "experts.weight": (2, 3, 5), "q.weight": (6, 6)}
    a = {f"h.{i}.{name}": normal(*shape) for i in range(2) for name, shape in shapes.items()} | {"e": normal(9, 6)}
    b = {name: x if "q." in name or name == "e" else x.mT for name, x in a.items()}
    options = tried(diff(a, b))
    assert sorted(options[1::2]) == ["*.experts.weight", "*.fc.weight", "*.proj.weight"]
    assert diff(a, b, *options).out.strip() == "Match: 9 identical. Transposed in B: 6."
    assert tried(diff(a, b, "--transpose", "*")) == options
    trained = {name: (x + 0.02 * normal(*x.shape)).astype("bfloat16") for name, x in b.items()}
    assert tried(diff(a, trained)) == options
    assert "suggestions" not in diff(a, trained, *options, "--json").json
    assert "Try without --transpose" in diff(a, a, "--transpose", "*").out


def test_large_matrices_are_judged_by_a_corner(diff):
    a = {"square": normal(600, 600), "long": normal(2, PIECE + 1), "other": normal(600, 600), "none": normal(0, 3)}
    b = {name: x[::-1] if name == "other" else x.T for name, x in a.items()}
    assert sorted(tried(diff(a, b))[1::2]) == ["long", "none", "square"]
    assert diff(a, b, "--transpose", "*", "--exclude", "other").status == 0


@pytest.mark.parametrize("shape", [(3, 4), (5, 2, 3), (2, 7, 9), (2, 2, 20, 3), (0, 3), (0, 7, 9), (1, 30)])
def test_axes_are_swapped_piece_by_piece(shape, monkeypatch):
    for target, size in (("layout.PIECE", 16), ("tensor.PIECE", 16), ("layout.BLOCK_BYTES", 244)):
        monkeypatch.setattr(f"lastbit._tools.checkpoints.{target}", size)
    x = normal(*shape)
    assert np.array_equal(layout.swap_last_axes(Tensor(x.dtype, shape, lambda: layout.pieces_of([x]))).read(), x.mT)
