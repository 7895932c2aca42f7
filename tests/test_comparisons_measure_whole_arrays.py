"""Relative L2 error and cosine, the table of leaves, and the suggestions of `compare`."""

import math
import pickle
from decimal import Decimal, localcontext
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lastbit as lb

RNG = np.random.default_rng(0)


def exact_figures(actual, expected):
    a, e = ([Fraction(x) for x in side] for side in (actual, expected))
    error, first, second = (sum(x * x for x in side) for side in ([x - y for x, y in zip(a, e, strict=True)], a, e))
    product = sum(x * y for x, y in zip(a, e, strict=True))

    def root(x):
        with localcontext(prec=40):
            return float((Decimal(x.numerator) / x.denominator).sqrt())

    if not error:
        return 0, 1
    cosine = root(product**2 / (first * second)) * (-1 if product < 0 else 1) if first and second else None
    return max(root(error / second), 5e-324) if second else math.inf, cosine


FINITE = st.floats(allow_nan=False, allow_infinity=False)


@given(st.lists(st.tuples(FINITE, FINITE, st.booleans()), min_size=1, max_size=6))
def test_figures_match_fractions_over_the_whole_range(triples):
    actual, expected = [a for a, _, _ in triples], [a if same else e for a, e, same in triples]
    report, (error, cosine) = lb.compare(actual, expected), exact_figures(actual, expected)
    assert report.relative_l2 == pytest.approx(error, rel=1e-14, abs=1e-323)
    assert report.cosine == (None if cosine is None else pytest.approx(cosine, abs=1e-14))


@pytest.mark.parametrize(
    ("actual", "expected", "error", "cosine"),
    [
        ([1.5e308, -1.5e308], [-1.5e308, 1.5e308], 2, -1),
        ([3e-320, 0], [0, 3e-320], 2**0.5, 0),
        (np.float16([6e4, 6e4]), np.float16([6e4, 0]), 1, 0.5**0.5),
        (np.int64([2**62 + 1]), np.int64([2**62]), 2**-62, 1),
        (np.uint64([2**64 - 1]), np.int64([-(2**63)]), 3, -1),
        (np.array([True, True]), np.array([True, False]), 1, 0.5**0.5),
        (np.complex64([1j]), np.float32([1]), 2**0.5, 0),
        (np.float32([2, 0]).astype(">f4"), np.float16([1, 0]).astype(">f2"), 1, 1),
        ([np.nan, -np.inf, 2], [np.nan, -np.inf, 1], 1, 1),
        ([np.nan, 1], [1, 1.0], math.inf, None),
        ([np.inf, 1], [-np.inf, 1], math.inf, None),
        ([1.0], [0.0], math.inf, None),
        ([0.0], [1.0], 1, None),
        ([0.0], [-0.0], 0, 1),
        (np.empty((0, 2)), np.empty((0, 2)), 0, 1),
    ],
)
def test_edges(actual, expected, error, cosine):
    report = lb.compare(actual, expected)
    assert report.relative_l2 == pytest.approx(error, rel=1e-15, abs=0)
    assert report.cosine == pytest.approx(cosine, abs=1e-15)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2fnuz", "float4_e2m1fn"])
def test_what_rounding_lost_is_measured(dtype):
    wide = RNG.standard_normal(50).astype(np.float32)
    narrow = wide.astype(dtype)
    report = lb.compare(narrow, wide, max_ulps=0)
    assert report and report.max_ulps == 0
    assert (report.relative_l2, report.cosine) == pytest.approx(exact_figures(narrow.tolist(), wide.tolist()))


def test_equal_pieces_count_and_layout_does_not():
    expected = RNG.standard_normal((500, 400))
    actual = expected.copy()
    actual[250, 3] += 1
    report, other = lb.compare(actual, expected), lb.compare(np.asfortranarray(actual), expected[::-1].copy()[::-1])
    assert report.relative_l2 == pytest.approx(1 / np.linalg.norm(expected), rel=1e-14)
    assert report.leaves == other.leaves


def test_a_tree_has_a_row_for_each_leaf_in_order():
    expected = {name: np.ones(4, np.float32) for name in "zyxw"}
    actual = {"z": expected["z"], "y": expected["y"] * 1.5, "x": np.ones(3), "w": expected["w"] * -3}
    report = lb.compare(actual, expected)
    assert [(leaf.path, leaf.count, leaf.relative_l2) for leaf in report.leaves] == [
        (("z",), 0, 0),
        (("y",), 4, 0.5),
        (("x",), None, None),
        (("w",), 4, 4),
    ]
    assert (report.first.path, report.worst.path, report.relative_l2, report.cosine) == (("y",), ("w",), 4, -1)
    lines = str(report).splitlines()
    assert [line[:5] for line in lines[-4:]] == ["['z']", "['y']", "['x']", "['w']"]
    assert lines[-2].endswith("shapes differ")
    assert "largest relative L2 error: ['w'] (4.00e+00), ['y'] (5.00e-01)" in lines
    assert pickle.loads(pickle.dumps(report)) == report and report.to_string() == str(report)


def test_a_long_table_keeps_the_first_to_differ_and_the_worst():
    expected = [np.ones(2)] * 300
    report = lb.compare([x + (i >= 100) * (1 + 9 * (i == 250)) for i, x in enumerate(expected)], expected)
    lines = str(report).splitlines()
    rows = [line.split()[0] for line in lines if line.startswith("[")]
    assert len(rows) == 40 and rows[:2] == ["[99]", "[100]"] and rows[-1] == "[250]"
    assert "... 99 more, of which 0 failed" in lines and "... 49 more, of which 49 failed" in lines
    assert "to_string()" in lines[-1] and sum(x.startswith("[") for x in report.to_string().splitlines()) == 300


def test_a_prefix_is_suggested_and_applied():
    expected = {f"h.{i}.weight": np.full(2, i) for i in range(100)}
    actual = {f"module._orig_mod.{name}": x for name, x in expected.items()}
    report = lb.compare(actual, expected)
    assert report.suggestions == ["compare(..., strip_prefix='module._orig_mod.') would pair 100 more of the keys"]
    assert len(str(report)) < 1200 and "h.99.weight" in report.to_string()
    for prefixes in ("module._orig_mod.", ["_orig_mod", "module."]):
        assert lb.compare({"model": actual}, {"model": expected}, strip_prefix=prefixes).size == 200
    assert not lb.compare({"a.weight": 1}, {"b.weight": 1}).suggestions
    assert not lb.compare({"w": 1, "m.w": 1, "m.v": 1}, {"w": 1, "v": 1}).suggestions
    with pytest.raises(ValueError, match=r"gives 'w' and 'm\.w' one name"):
        lb.compare({"w": 1, "m.w": 2}, {"w": 1}, strip_prefix="m.")
    with pytest.raises(TypeError, match="transpose takes a string, such as"):
        lb.compare(1, 1, transpose=True)


def test_a_transposition_is_suggested_and_applied(framework):
    shapes = {"wide": (3, 5), "square": (4, 4), "stack": (2, 4, 3), "kept": (4, 4), "embed": (5, 3)}
    expected = {name: {"kernel": RNG.standard_normal(shape, np.float32)} for name, shape in shapes.items()}
    actual = {
        name: {"kernel": framework.from_numpy(x["kernel"] if name in ("kept", "embed") else x["kernel"].mT.copy())}
        for name, x in expected.items()
    }
    patterns = ["wide.kernel", "square.kernel", "stack.kernel"]
    for given_patterns in ((), "*"):
        report = lb.compare(actual, expected, transpose=given_patterns)
        assert not report and report.suggestions[0].endswith(f"transpose={patterns})")
    report = lb.compare(actual, expected, transpose=patterns)
    assert report and not report.suggestions and report.notes[0].startswith("actual was transposed at ['wide']")


def test_other_differences_are_not_called_transpositions():
    x = RNG.standard_normal((6, 6))
    assert lb.compare(x.T, x).suggestions == ["the two sides look transposed; try compare(..., transpose='*')"]
    for a, b in ((x[::-1], x), (-x, x), (0 * x, x), (x + x.T + 1, x + x.T), (x.reshape(4, 9), x.reshape(9, 4))):
        assert not lb.compare(a, b).suggestions
    assert not lb.compare(np.full((2, 3), "a"), np.full((3, 2), "a")).suggestions
