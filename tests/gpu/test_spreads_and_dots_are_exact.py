"""`var`, `std`, `vecdot` and `where=`, against the CPU and against fractions."""

import numpy as np
import pytest
import torch
from gpu.samples import DTYPES, cancelling, normal, scattered
from oracles.bits import as_array
from oracles.grids import assert_same
from oracles.reductions import reduced
from sampling import LONG, one_in

import lastbit as lb

INF, NAN = np.inf, np.nan


def check(gpu, name, x, y=None, axis=-1, dtype=None, **options):
    tensors = [x] if y is None else [x, y]
    actual = as_array(gpu.agrees(lambda *xs: getattr(lb, name)(*xs, axis=axis, dtype=dtype, **options), *tensors))
    if x.numel() < 20_000:
        x, y = map(as_array, torch.broadcast_tensors(x, tensors[-1]))
        assert_same(actual, reduced(name, x, actual.dtype.name, axis, y, **options))


@pytest.mark.parametrize(
    ("name", "dtype"), [(name, x) for turn, name in enumerate(["var", "std"]) for x in one_in(4, DTYPES, turn)]
)
def test_ordinary_spreads(gpu, name, dtype):
    for shape in gpu.size([(3, 70)], [(50_000, 8), (20_000, 40), (5000, 1001), (3, 100_000), (1, 2**24 + 1)]):
        check(gpu, name, normal(shape, dtype) + 100, correction=1)


@pytest.mark.parametrize("dtype", one_in(4, DTYPES, 3))
def test_special_spreads(gpu, dtype):
    big = min(torch.finfo(dtype).max, 2.0**130)
    rows = [[-0.0] * 3, [3, 3, 3], [INF, 1, 2], [1, INF, INF], [1, 2, NAN], [big, -big, 0], [big] * 3]
    for correction in (0, 3, 3.5):
        check(gpu, "std", torch.tensor(rows, dtype=dtype), correction=correction)


@pytest.mark.parametrize(("name", "power"), one_in(2, [("var", -535), ("std", -1070), ("std", 1021), ("var", 511)]))
def test_spreads_at_the_ends_of_float64(gpu, name, power):
    check(gpu, name, (normal((4, 40), torch.float64).clamp(-3, 3) * 2.0 ** (power // 2)) * 2.0 ** (power - power // 2))


@pytest.mark.parametrize("exact_alone", one_in(2, [False, True], 1))
def test_spreads_on_and_beside_a_tie(gpu, request, exact_alone):
    """Each deviation is half the distance between two values, which has one bit too many for float32."""
    if exact_alone:
        request.getfixturevalue("all_in_doubt")
    rows = [[1 + odd * 2.0**-23, -(2.0**-24) - tip] * 20 for odd in (0, 1) for tip in (0, 2.0**-76, -(2.0**-76))]
    x = torch.tensor(rows, dtype=torch.float64)
    result = gpu.agrees(lambda x: lb.std(x, 1, "float32"), x)
    assert result.tolist() == [0.5 + n * 2.0**-24 for n in (0, 1, 0, 2, 2, 1)]


@pytest.mark.parametrize(("correction", "expected"), one_in(2, [(5e-324, 258), (-5e-324, 256)]))
def test_the_least_correction_breaks_a_tie(gpu, correction, expected):
    x = torch.tensor([257.0, -257.0] * 20)
    assert gpu.agrees(lambda x: lb.std(x, dtype="bfloat16", correction=correction), x) == expected


@pytest.mark.usefixtures("all_in_doubt")
@pytest.mark.parametrize("seed", one_in(13, range(24), 1))
def test_exact_spreads_alone(gpu, seed):
    rng = np.random.default_rng(seed)
    dtype, correction = DTYPES[seed % 4], [0, 1, 0.1, -1e300, 32.999][seed % 5]
    shape = gpu.size((4, 33), (3000, 33))
    x = scattered(shape, dtype, seed) if dtype != torch.float64 else normal(shape, dtype, seed) * 1e-9 - rng.random()
    check(gpu, ["var", "std"][int(rng.integers(2))], x, dtype="float64", correction=correction)


@pytest.mark.usefixtures("short_segments")
@pytest.mark.parametrize("exact_alone", one_in(2, [False, True], 1))
def test_rows_in_segments(gpu, request, exact_alone):
    if exact_alone:
        request.getfixturevalue("all_in_doubt")
    x, y = normal((gpu.size(300, 10**6), 3)) - 5, normal((gpu.size(300, 10**6), 3), seed=1)
    if LONG:
        check(gpu, "var", x, axis=0, correction=1)
    check(gpu, "vecdot", x, y, axis=0)
    gpu.agrees(lambda x, mask: lb.std(x, 0, where=mask), x, y > torch.tensor([0, 9, -1]))


@pytest.mark.usefixtures("all_in_doubt")
def test_programs_take_turns_with_their_cells(gpu, monkeypatch):
    monkeypatch.setattr("lastbit._engines.gpu.tiling._OWN_CELLS", 600)
    check(gpu, "var", normal((5, 64), torch.float16))
    assert len(gpu.launches) == 2


@pytest.mark.parametrize(("first", "second"), one_in(6, [(a, b) for a in DTYPES for b in DTYPES]))
def test_dots_of_any_dtypes(gpu, first, second):
    for shape in gpu.size([(3, 70)], [(50_000, 8), (5000, 1001), (1, 2**24 + 1)]):
        check(gpu, "vecdot", normal(shape, first), normal(shape, second, 1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_special_dots(gpu, dtype):
    big, least = torch.finfo(dtype).max, torch.finfo(dtype).tiny * torch.finfo(dtype).eps
    large = [([big, big, big], [big, -big, 0]), ([big, INF, 1], [-big, least, 1]), ([big, big, 0], [big, -2, 0])]
    small = [([-0.0, 0, -1], [1, -1, 0]), ([0.0, 0, 0], [1, -1, 0]), ([least, 0, 0], [-least, 1, 1])]
    special = [([INF, 1, 1], [0, 1, 1]), ([INF, 1, 1], [1, -INF, 1]), ([1, 1, 1], [NAN, 1, 1])]
    for pairs in [large[1:] + special, small, *([large[:1]] if LONG or dtype == torch.float32 else [])]:
        check(gpu, "vecdot", *(torch.tensor(rows, dtype=dtype) for rows in zip(*pairs, strict=True)))


def test_dots_that_cancel_or_nearly_tie(gpu):
    x = cancelling(gpu.size(8, 3000), 14, torch.float32)
    y = scattered((len(x), 14), torch.bfloat16, 5)
    check(gpu, "vecdot", x, torch.cat([y, y[:, :3] * 0 + 1, y.flip(1)], 1), dtype="float64")
    x = torch.tensor([[1, 2.0**-12, tip * 2.0**-100] for tip in (0, 1, -1)])
    assert gpu.agrees(lb.vecdot, x, x.abs()).tolist() == [1, 1 + 2.0**-23, 1]


@pytest.mark.parametrize(
    ("views", "axis"),
    [
        (lambda x, y: (x, y[0]), -1),
        (lambda x, y: (x[0], y), -1),
        (lambda x, y: (x, y[:, :1]), -2),
        (lambda x, y: (x.T.contiguous().T, y), -1),
        (lambda x, y: (x[:3, None, ::2], y[None, :2, 1::2]), -1),
        (lambda x, y: (x.view(-1)[1:80], y.view(-1)[:79].to(torch.float8_e5m2)), -1),
        (lambda x, y: (x[:, :0], y[:, :0]), -1),
    ],
)
def test_dots_of_any_layouts(gpu, views, axis):
    check(gpu, "vecdot", *views(normal((24, 24)), normal((24, 24), seed=1)), axis=axis)


def test_a_broadcast_vector_is_not_copied(gpu, monkeypatch):
    from lastbit._frameworks.torch.gpu_queue import Queue

    held, hold = [], Queue.hold
    monkeypatch.setattr(Queue, "hold", lambda queue, x: held.append(x.is_contiguous()) or hold(queue, x))
    gpu.agrees(lb.vecdot, normal(8), normal((5, 8)))
    assert all(held)


@pytest.mark.parametrize(("index", "name"), one_in(2, enumerate(["sum", "norm", "mean", "var", "std"])))
def test_where(gpu, request, index, name):
    if index in (1, 2, 3):
        request.getfixturevalue("all_in_doubt")
    x, mask = normal((4, 40), DTYPES[index % 4]), normal((4, 40), seed=1) > 0
    x[1], mask[2], mask[3, 0], mask[0, 0] = -0.0, False, True, False
    x[~mask] = NAN
    actual = as_array(gpu.agrees(lambda x, mask: getattr(lb, name)(x, 1, where=mask), x, mask))
    rows = [reduced(name, as_array(row[chosen]), actual.dtype.name) for row, chosen in zip(x, mask, strict=True)]
    assert_same(actual, np.array(rows))
    gpu.agrees(lambda x, mask: getattr(lb, name)(x, 1, where=mask), normal((2, 9)), mask[0, :9])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: lb.std(x, 1, correction=1),
        lambda x: lb.var(x, 1, where=x > 0.2),
        lambda x: lb.vecdot(x, x.flip(0)),
        lambda x: lb.cumsum(x, 0),
        lb.normalize,
    ],
)
def test_gradients_stay_on_the_device(gpu, function):
    def gradient(x):
        y = function(x := x.detach().requires_grad_())
        return torch.autograd.grad(y, x, y.detach())[0]

    gpu.agrees(gradient, normal((2, 5)).abs())


def test_the_mode_uses_the_kernels(gpu):
    from lastbit.torch import reproducible

    gpu.agrees(reproducible()(lambda x: torch.stack([x.var(1), x.std(1), x.cumsum(1)[:, 3]])), normal((2, 5)))
