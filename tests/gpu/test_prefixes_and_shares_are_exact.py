"""`cumsum` and `normalize`, against the CPU and against fractions."""

from functools import cache

import numpy as np
import pytest
import torch
from gpu.samples import DTYPES, cancelling, normal, scattered
from oracles.bits import as_array
from oracles.grids import assert_same
from oracles.reductions import prefixes, shares_of
from sampling import one_in

import lastbit as lb

INF, NAN = np.inf, np.nan
LAYOUTS = [
    ((2, 40, 16), lambda x: x, 1),
    ((9, 70), lambda x: x.T, 1),
    ((4, 5, 6), lambda x: x, 1),
    ((4, 5, 6), lambda x: x.permute(2, 0, 1), 0),
    ((6, 31), lambda x: x[:, 1::2], -1),
    ((7,), lambda x: x.expand(5, 7), 0),
    ((), lambda x: x, 0),
    ((3, 0), lambda x: x, 0),
]


def check_prefixes(gpu, x, axis=-1, dtype=None):
    actual = as_array(gpu.agrees(lambda x: lb.cumsum(x, axis, dtype), x))
    if x.numel() < 20_000:
        assert_same(actual, prefixes(as_array(x), actual.dtype.name, axis))


def check_shares(gpu, x, axis=-1, dtype=None):
    actual = as_array(gpu.agrees(lambda x: lb.normalize(x, axis, dtype=dtype), x).movedim(axis, -1))
    if x.numel() < 20_000:
        assert_same(actual, np.array([shares_of(row, actual.dtype.name) for row in as_array(x.movedim(axis, -1))]))


@pytest.mark.parametrize("dtype", one_in(2, DTYPES))
def test_ordinary_prefixes(gpu, dtype):
    for shape in gpu.size([(3, 300)], [(50_000, 8), (20_000, 40), (5000, 1001), (3, 100_000), (1, 2**24 + 1)]):
        check_prefixes(gpu, normal(shape, dtype))


@pytest.mark.parametrize("dtype", one_in(3, DTYPES))
def test_special_prefixes(gpu, dtype):
    big, least = torch.finfo(dtype).max, torch.finfo(dtype).tiny * torch.finfo(dtype).eps
    rows = [[-0.0, -0.0, 0, -0.0], [-0.0, 1, -1, -0.0], [1, INF, 1, -INF], [-INF, 1, NAN, 1], [least, least, -least, 0]]
    check_prefixes(gpu, torch.tensor(rows, dtype=dtype))
    check_prefixes(gpu, torch.tensor([[big, big, -big, -big], [-0.0, big, big, -INF]], dtype=dtype))


@pytest.mark.parametrize(("dtype", "digits"), [(torch.float32, 24), (torch.bfloat16, 8), (torch.float64, 53)])
def test_prefixes_on_and_beside_a_tie(gpu, dtype, digits):
    half = 2.0**-digits
    rows = [
        [2.0**60, 1 + 2 * odd * half, half, tip, -(2.0**60)] for odd in (0, 1) for tip in (0, 2.0**-125, -(2.0**-125))
    ]
    last = gpu.agrees(lambda x: lb.cumsum(x, 1), torch.tensor(rows, dtype=dtype))[:, -1]
    assert last.tolist() == [1 + 2 * half * n for n in (0, 1, 0, 2, 2, 1)]


@pytest.mark.parametrize(
    ("source", "target"), one_in(2, [("float32", "float64"), ("float64", "float64"), ("float16", "float8_e4m3fn")])
)
def test_prefixes_that_cancel(gpu, source, target):
    check_prefixes(gpu, cancelling(gpu.size(4, 3000), 20, getattr(torch, source)), dtype=target)


@pytest.mark.usefixtures("short_segments")
def test_prefixes_in_segments(gpu):
    x = torch.cat([cancelling(3, gpu.size(260, 10**6), torch.float32), torch.full((1, gpu.size(523, 2_000_003)), -0.0)])
    x[0, 300], x[1, 400], x[2] = -INF, NAN, x[2].flip(0)
    check_prefixes(gpu, x.T.contiguous(), 0)
    check_prefixes(gpu, normal(gpu.size(1100, 2**24), torch.bfloat16), dtype="float64")


@pytest.mark.parametrize("dtype", one_in(3, DTYPES))
def test_ordinary_shares(gpu, dtype):
    for shape in gpu.size([(32, 11)], [(50_000, 8), (20_000, 40), (5000, 1001), (3, 100_000), (1, 2**22 + 1)]):
        x = normal(shape, dtype).abs()
        x[0], x[1:9, 1::2] = 0.3, 0
        check_shares(gpu, x)


@pytest.mark.parametrize("dtype", one_in(3, DTYPES))
def test_rows_with_no_shares(gpu, dtype):
    rows = [[1, -0.3], [0, -0.0], [INF, 1], [1, NAN], [-1, -2], [1, -1], [1, 3], [-0.0, 3]]
    shares = gpu.agrees(lb.normalize, torch.tensor(rows, dtype=dtype))
    assert_same(as_array(shares), np.array([[NAN] * 2] * 6 + [[0.25, 0.75], [-0.0, 1]]))


@pytest.mark.parametrize(("source", "target"), one_in(2, [(a, b) for a in DTYPES[:3] for b in DTYPES], 1)[::2])
def test_shares_of_every_size(gpu, source, target):
    check_shares(gpu, scattered((gpu.size(32, 20_000), 6), source).abs(), dtype=target)


@pytest.mark.parametrize("power", [-1070, 1020])
def test_shares_at_the_ends_of_float64(gpu, power):
    check_shares(gpu, (normal((4, 33), torch.float64).abs() + 1) * 2.0**power)


def test_tiny_shares_decide_whether_a_row_misses(gpu):
    """The shares of the first row add up to the tie under 1, but only with their very last bits."""
    chain = [126 * 2.0**-9, *(255 * 2.0**-power for power in range(17, 89, 8))]
    rows = [[0.5 + 3 * 2.0**-11, 0.25 + 2.0**-11, *chain, last] for last in (2.0**-81, 2.0**-82)]
    x = torch.tensor(rows, dtype=torch.float64)
    check_shares(gpu, x, dtype="bfloat16")
    assert lb.normalize(x, dtype="bfloat16")[:, 0].tolist() == [0.5, 0.5 + 2.0**-8]


def test_float16_shares_that_add_up_to_too_much(gpu):
    """The subnormal ones all round up, and so do the large ones, by nearly half a step."""
    large, small = [0.5 + 0.51 * 2.0**-11, 0.25 + 0.51 * 2.0**-12, 0.125 + 0.51 * 2.0**-13], [0.51 * 2.0**-24] * 4000
    x = torch.tensor([[*large, 1 - sum(large + small), *small]], dtype=torch.float64)
    check_shares(gpu, x, dtype="float16")
    assert lb.sum(lb.cast(x, "float16")) > 1


def test_many_moves_among_equal_and_close_elements(gpu):
    equal = [torch.ones(300).where(torch.arange(300) < count, 0) for count in (199, 299)]
    close = [1 + torch.arange(300).flip(0) % kinds * 2.0**-20 for kinds in (7, 300)]
    check_shares(gpu, torch.stack(equal + close), dtype="bfloat16")
    check_shares(gpu, torch.stack(equal + close)[:, :259] * 3, dtype="float16")


@pytest.fixture
def all_uncertain(monkeypatch):
    """Let the first kernel of `normalize` settle nothing but zeros."""
    from lastbit._engines.gpu import normalize

    divisor = normalize._divisor
    monkeypatch.setattr(
        normalize, "_divisor", lambda ops, ball, *rest: divisor(ops, ball._replace(radius=ball.high), *rest)
    )
    monkeypatch.setattr(normalize, "_divide", cache(normalize._divide.__wrapped__))


@pytest.mark.usefixtures("all_uncertain")
@pytest.mark.parametrize("target", one_in(4, DTYPES))
def test_exact_shares_alone(gpu, target):
    x = scattered((32, 5), torch.float32).abs()
    x[0], x[1] = torch.tensor([1, 3, 4, 0, 8]), torch.tensor([2.0**-149, 2, 0, 0, 0])
    check_shares(gpu, x, dtype=target)


@pytest.mark.usefixtures("short_segments")
@pytest.mark.parametrize("exact_alone", [False, True])
def test_shares_in_segments(gpu, request, exact_alone):
    if exact_alone:
        request.getfixturevalue("all_uncertain")
    x = normal((gpu.size(259, 10**6), 3)).abs()
    x[:, 0] = 1
    check_shares(gpu, x, 0)
    if not exact_alone:
        x[-1, 1] = -1
        assert gpu.agrees(lambda x: lb.normalize(x, 0), x)[:, 1].isnan().all()


@pytest.mark.parametrize(
    ("function", "shape", "view", "axis"),
    [(function, *case) for turn, function in enumerate([lb.cumsum, lb.normalize]) for case in one_in(2, LAYOUTS, turn)],
)
def test_layouts(gpu, function, shape, view, axis):
    assert gpu.agrees(lambda x: function(x, axis), view(normal(shape).abs())).is_contiguous()
