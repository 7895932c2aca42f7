from fractions import Fraction

import numpy as np
import pytest
import torch
from gpu.samples import DTYPES, cancelling, normal, scattered

import lastbit as lb

FUNCTIONS = [lb.sum, lb.mean, lb.norm]


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_ordinary_rows(gpu, function, dtype):
    for shape in gpu.size([(3, 40)], [(50_000, 8), (20_000, 40), (5000, 1001), (3, 100_000), (1, 2**24 + 1)]):
        gpu.agrees(lambda x: function(x, 1), normal(shape, dtype))


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_special_values(gpu, function, dtype):
    inf, nan, big, least = np.inf, np.nan, torch.finfo(dtype).max, torch.finfo(dtype).tiny * torch.finfo(dtype).eps
    rows = [
        [-0.0, -0.0, -0.0],
        [0.0, -0.0, -0.0],
        [1, -1, -0.0],
        [inf, 1, -big],
        [-inf, big, big],
        [inf, -inf, 0],
        [inf, nan, 1],
        [big, big, -big],
        [-big, -big, 0],
        [least, least, least],
        [-least, 0, 0],
        [big, least, -big],
    ]
    if (function, dtype) == (lb.norm, torch.float64) and not gpu.real:
        rows = rows[:7] + rows[9:11]  # with squares of every size, the exact pass takes long to interpret
    x = torch.tensor(rows, dtype=dtype)
    gpu.agrees(lambda x: function(x, 1), x)
    if gpu.real:
        gpu.agrees(lambda x: function(x, 1), torch.cat([x, torch.full((len(x), 50_000), -0.0, dtype=dtype)], 1))


def test_special_values_in_long_rows(gpu):
    x = torch.full((8200, 4), -0.0)
    x[5, 1:], x[-1, 2:] = np.inf, torch.tensor([-np.inf, 1])
    assert str(gpu.agrees(lambda x: lb.sum(x, 0), x).tolist()) == "[-0.0, inf, nan, inf]"


@pytest.mark.parametrize("function", [lb.sum, lb.mean])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_cancellation(gpu, function, dtype):
    x = cancelling(gpu.size(20, 3000), 14, dtype)
    actual = gpu.agrees(lambda x: function(x, 1, "float64"), x)
    for row, result in zip(x[:20].tolist(), actual.tolist(), strict=False):
        if np.isfinite(row).all():
            assert result == float(sum(map(Fraction, row)) / (len(row) if function is lb.mean else 1))
    if gpu.real:
        gpu.agrees(lambda x: function(x, 1), cancelling(3, 300_000, dtype))
        gpu.agrees(lambda x: function(x, 0), cancelling(70, 30_000, dtype).T.contiguous())


@pytest.mark.parametrize(("dtype", "digits"), [(torch.float32, 24), (torch.bfloat16, 8), (torch.float64, 53)])
def test_ties_and_near_ties(gpu, dtype, digits):
    half, speck = 2.0**-digits, 2.0**-125
    rows = [
        [s * (1 + 2 * odd * half), s * half, 8, tip, -8]
        for s in (1, -1)
        for odd in (0, 1)
        for tip in (0, speck, -speck)
    ]
    sums = gpu.agrees(lambda x: lb.sum(x, 1), torch.tensor(rows, dtype=dtype))
    assert sums[:6].tolist() == [1 + 2 * half * n for n in (0, 1, 0, 2, 2, 1)]


def test_roots_on_and_beside_a_tie(gpu):
    # 257 and 259 lie halfway between bfloat16 values.
    rows = [[*legs, tip] for legs in ((255, 32), (84, 245)) for tip in (0, 2.0**-100)]
    norms = gpu.agrees(lambda x: lb.norm(x, 1), torch.tensor(rows, dtype=torch.bfloat16))
    assert norms.tolist() == [256, 258, 260, 260]


@pytest.mark.usefixtures("all_in_doubt")
@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_exact_pass_alone(gpu, function, dtype):
    rows = gpu.size(32, 20_000)
    scales = scattered((rows, 1), dtype if gpu.real else torch.float32).to(dtype)
    gpu.agrees(lambda x: function(x, 1, "float64"), normal((rows, 27), dtype) * scales)
    if gpu.real:
        gpu.agrees(lambda x: function(x, 1), scattered((5, 100_001), dtype))


@pytest.mark.usefixtures("all_in_doubt")
def test_the_exact_pass_alone_in_segments(gpu):
    gpu.agrees(lambda x: lb.mean(x, 0), normal((gpu.size(4100, 10**6), 3)) - 1)
    gpu.agrees(lambda *xs: lb.global_norm(xs), normal(1001, torch.float64), normal(40, torch.bfloat16)[1:] / 2**20)


@pytest.mark.parametrize(
    ("shape", "view", "axis"),
    [
        ((2, 40, 24), lambda x: x, 1),
        ((70, 9), lambda x: x, 0),
        ((9, 70), lambda x: x.T, 1),
        ((4, 5, 6), lambda x: x, 1),
        ((4, 5, 6), lambda x: x, (0, 2)),
        ((4, 5, 6), lambda x: x.permute(2, 0, 1), 1),
        ((4, 5, 6), lambda x: x.permute(2, 0, 1), None),
        ((4, 5, 6), lambda x: x, ()),
        ((201,), lambda x: x[1:], None),
        ((6, 30), lambda x: x[:, ::2], -1),
        ((7,), lambda x: x.expand(5, 7), 0),
        ((), lambda x: x, None),
        ((3, 0), lambda x: x, 1),
        ((3, 0), lambda x: x, 0),
    ],
)
def test_layouts(gpu, shape, view, axis):
    gpu.agrees(lambda x: lb.mean(x, axis, keepdims=axis == 1), view(normal(shape)))


def test_long_rows(gpu):
    gpu.agrees(lb.sum, normal(gpu.size(17_000, 2**26)))
    gpu.agrees(lambda x: lb.sum(x, 0), normal(gpu.size((300, 40), (3000, 3000)), torch.bfloat16))


@pytest.mark.parametrize(
    ("source", "target"),
    [("float8_e4m3fnuz", None), ("float16", "float64"), ("float64", "bfloat16"), ("float32", "float8_e5m2")],
)
def test_other_dtypes(gpu, source, target):
    gpu.agrees(lambda x: lb.sum(x, 1, target), normal((4, 72), getattr(torch, source)))


def test_global_norm(gpu):
    sizes = gpu.size([1, 24, 0, 1027], [1, 24, 0, 1027, 2**22, 10**6 + 1])
    tensors = [normal(size, DTYPES[index % 2], index) for index, size in enumerate(sizes)]
    gpu.agrees(lambda *xs: lb.global_norm(xs), *tensors, normal((6, 8)).T, normal(50)[3:], normal(50)[::2])
    gpu.agrees(lambda *xs: lb.global_norm(list(xs)), *(normal(8, seed=n).to(torch.float8_e5m2) for n in range(9)))
    gpu.agrees(lambda *xs: lb.global_norm(xs), normal(8), torch.full((8,), -np.inf))
    gpu.agrees(lambda *xs: lb.global_norm(xs), normal(0), normal((2, 0)))


def test_launches_do_not_grow_with_the_tensors(gpu):
    gpu.agrees(lambda *xs: lb.global_norm(xs), *(normal(8 * n, seed=n) for n in range(1, gpu.size(8, 500))))
    assert len(gpu.launches) == 4


def test_a_small_sum_is_one_launch_whose_plan_follows_the_input(gpu):
    x = normal((2, 17, 16))
    views = [
        x[0, :16],
        x[1, :16],
        x[0, :16].T,
        x.view(-1)[1:257].view(16, 16),
        x.bfloat16()[0, :16],
        x[0, :1].expand(16, 16),
    ]
    for view in views + views[1::2]:
        gpu.agrees(lambda x: lb.sum(x, 1, "float32"), view)
    assert len(gpu.launches) == 9


def test_many_rows_take_turns_in_the_exact_pass(gpu, monkeypatch, no_kept_launches):
    monkeypatch.setattr("lastbit._engines.gpu.reduce.PROGRAMS", 2)
    x = normal((70, 31))
    x[::33] = cancelling(3, 14, torch.float32)
    gpu.agrees(lambda x: lb.sum(x, 1), x)
    assert len(gpu.launches) == 2


def test_negative_zeros_in_a_format_without_zero(gpu):
    x = torch.tensor([[-0.0, -0.0, -0.0], [1, 2.0**-60, 2.0**-120]])
    assert gpu.agrees(lambda x: lb.sum(x, 1, "float8_e8m0fnu"), x).float().isnan().tolist() == [True, False]
