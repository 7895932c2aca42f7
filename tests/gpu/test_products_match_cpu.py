"""A test that asks for `route` runs on each of them, whichever the engine would have chosen."""

from functools import partial

import numpy as np
import pytest
import torch
from oracles.grids import assert_same
from oracles.reductions import reduced
from products import samples
from products.samples import KINDS, LONG, operands
from sampling import one_in

import lastbit as lb
from lastbit._engines.gpu.products import by_float64, by_residues, widths
from lastbit._frameworks import framework_named
from lastbit._frameworks.torch.memory import to_numpy
from lastbit.torch import reproducible

tensor = framework_named("torch").from_numpy
NARROW = ["float32", "bfloat16", "float16"]
ROUTE = "lastbit._engines.gpu.products.route"


def named(value):
    return getattr(value, "__name__", None)


def size(gpu, quick, long, real):
    return gpu.size(long if LONG else quick, real)


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize(
    ("kind", "dtype"), [(kind, dtype) for n, kind in enumerate(KINDS) for dtype in one_in(3, NARROW, n)], ids=named
)
def test_values_of_every_kind(gpu, route, kind, dtype):
    for shape in size(
        gpu, [(2, 7, 5)], [(1, 1, 2), (6, 21, 3), (4, 30, 9)], [(2, 7, 5), (9, 3000, 3), (1300, 700, 1400)]
    ):
        x, y = operands(kind, *shape, dtype)
        actual = gpu.agrees(lb.matmul, tensor(x), tensor(y))
        if actual.numel() < 100:
            rows, columns = np.broadcast_arrays(x[:, None], y.T[None])
            assert_same(to_numpy(actual), reduced("vecdot", rows, dtype, -1, columns))


@pytest.mark.parametrize("kind", KINDS, ids=named)
def test_float64_values_of_every_kind(gpu, kind):
    for shape in size(gpu, [(2, 7, 5)], [(1, 1, 2), (6, 21, 3)], [(2, 7, 5), (9, 3000, 3), (1300, 700, 1400)]):
        gpu.agrees(lb.matmul, *map(tensor, operands(kind, *shape, "float64")))


@pytest.mark.parametrize("kind", [samples.a_few_near_ties, samples.near_ties, samples.signed_zeros], ids=named)
def test_float64_results_redone_singly(gpu, kind):
    gpu.agrees(lb.matmul, *map(tensor, operands(kind, 2, size(gpu, 9, 530, 5000), 2, "float64")))


@pytest.mark.parametrize(
    "kind", [samples.a_few_near_ties, *[samples.near_ties, samples.signed_zeros] * LONG], ids=named
)
def test_sums_of_several_turns_and_results_redone_singly(gpu, route, kind):
    length = gpu.size(9 if route == "expansions" and not LONG else 530, 5000)
    gpu.agrees(lb.matmul, *map(tensor, operands(kind, 2, length, 2)))


def test_doubts_beyond_the_first_tile(gpu, route):
    gpu.agrees(lb.matmul, *map(tensor, operands(samples.sparse, 33 if route != "stream" else 5, 9, 35)))
    if LONG or gpu.real or route == "float64":
        gpu.agrees(lb.matmul, *(tensor(z[None].repeat(2, 0)) for z in operands(samples.a_few_near_ties, 1, 7, 515)))


def test_infinities_beyond_the_first_tile(gpu, route):
    x, y = normal(2, 35), normal(35, 66)
    x[0, 33], x[1, 33], y[33, 3], y[2, 65], y[34, 64] = torch.inf, 0, -torch.inf, -torch.inf, torch.nan
    gpu.agrees(lb.matmul, x, y)


@pytest.mark.parametrize("name", ["float64", *["int8", "stream"] * LONG])
def test_the_bound_allows_for_a_large_running_sum(gpu, take_route, monkeypatch, name):
    """No 16 later products can move the sum, which stays far under a tie. The true sum is over it."""
    take_route(name)
    monkeypatch.setattr(f"{ROUTE}.PROGRAMS", 1)
    x, y = torch.full((1, 17600), 2.0**-30), torch.full((17600, 2), 2.0**-27 - 2.0**-40)
    x[0, :3], y[:3, 0] = torch.tensor([1, 2.0**-12, 2.0**-27]), torch.tensor([1, 2.0**-12, -1060 * 2.0**-26])
    assert gpu.agrees(lb.matmul, x, y)[0, 0] == 1 + 2.0**-23


def test_the_streams_bound_allows_for_every_addition_in_a_lane(gpu, take_route, monkeypatch):
    """One lane has the large product, and drops each of its 255 small ones. The true sum is just over a tie."""
    take_route("stream")
    monkeypatch.setattr(f"{ROUTE}.PROGRAMS", 1)
    x, y = torch.zeros(1, 4096), torch.zeros(4096, 2)
    x[0, ::16], y[::16] = 2.0**-27, 2.0**-26 - 2.0**-40
    x[0, :3], y[:3, 0] = torch.tensor([1, 2.0**-12, 2.0**-27]), torch.tensor([1, 2.0**-12, -252 * 2.0**-26])
    assert gpu.agrees(lb.matmul, x, y)[0, 0] == 1 + 2.0**-23


@pytest.mark.parametrize(
    ("name", "module", "shape"),
    [("float64", by_float64, shape) for shape in by_float64.SHAPES]
    + [("int8", by_residues, shape) for shape in by_residues.SHAPES],
    ids=named,
)
def test_tiles_of_each_size(gpu, take_route, monkeypatch, name, module, shape):
    take_route(name)
    monkeypatch.setattr(module, "SHAPES", [shape])
    if not gpu.real:  # the other tests take the A100's steps
        monkeypatch.setattr(by_residues, "steps_for", lambda generation: 128)
    monkeypatch.setattr(widths, "RESULTS_EACH", gpu.size(10**6, 256))
    for rows, columns in size(gpu, [(shape[0] + 1, 9)], [(shape[0] + 1, shape[1] + 1)], [(2500, 900)]):
        gpu.agrees(lb.matmul, normal(rows, 20), normal(20, columns))


@pytest.mark.parametrize("rows", [1, 2, 5, *[3, 4, 8] * LONG])
def test_few_rows_by_a_weight_in_either_order(gpu, rows):
    length, columns = gpu.size((272, 8), (4096, 1000))
    x, weight = normal(rows, length).bfloat16(), normal(columns, length).bfloat16()
    pairs = [(x, weight.T), (x, weight.T.contiguous()), (weight, x.T), (x[:, 1:], weight.T[1:])]
    for pair in one_in(2, pairs, rows):
        gpu.launches.clear()
        gpu.agrees(lb.matmul, *pair)
        assert not [kernel for kernel in gpu.launches if "pack" in kernel.function.__name__]


@pytest.mark.parametrize(
    ("first", "second", "dtype"),
    [
        ("bfloat16", "bfloat16", "float32"),
        ("float16", "float8_e4m3fn", "float8_e5m2"),
        ("float32", "float16", "bfloat16"),
    ],
)
def test_dtypes(gpu, route, first, second, dtype):
    x, y = operands(samples.whole, 3, 9, 5, "float64", rounded_to="bfloat16")
    gpu.agrees(partial(lb.matmul, dtype=dtype), tensor(x.astype(first)), tensor(y.astype(second)))


def test_a_float64_result_of_narrow_operands(gpu):
    gpu.agrees(partial(lb.matmul, dtype="float64"), normal(3, 9).bfloat16(), normal(9, 5))


def test_batches_vectors_and_strides(gpu, route):
    x = normal(2, 3, 4, 4)
    pairs = [(x[0], x[1].mT), (x[0].mT, x[1, 0]), (x[0, 0], x[1]), (x[:, :1, ::2], x[0, :2]), (x[0, 0, 0], x[0, 1, 0])]
    pairs += [
        (x[0, 0, ::2, ::2], x[0, 1, :2, 1:]),
        (x[0, 0, :, :1], x[0, 1, :1]),
        (x[0, 0, 0, 0].expand(3, 4), x[0, 0]),
    ]
    for pair in [*pairs, (x[0, :, :, :0], x[0, 0, :0]), (x[0, :0], x[0, 0]), (x[0, 0, :1].expand(3, 4), x[0, 0, 1])]:
        gpu.agrees(lb.matmul, *pair)


@pytest.mark.parametrize("shape", [(3, 2, 5, 3), (1, 19, 5, 18), (1, 9, 70, 10)])
def test_products_that_take_several_blocks_and_rounds(gpu, route, monkeypatch, shape):
    monkeypatch.setattr(f"{ROUTE}.SIDE", 5 if shape[0] > 1 else 16)
    items, rows, length, columns = shape
    x, y = normal(items, rows, length), normal(items, length, columns)
    x[0, 1], x[0, 0, 1] = 0, torch.inf
    gpu.agrees(lb.matmul, x, y)


@pytest.mark.parametrize("rounds", [False, True])
@pytest.mark.parametrize("name", ["int8", "float64", "stream"])
def test_segments_are_joined_exactly(gpu, take_route, monkeypatch, name, rounds):
    """Each segment is exact, and a later one breaks a tie, cancels the first, or decides a special value."""
    take_route(name)
    monkeypatch.setattr(f"{ROUTE}.SHORTEST", 128)
    monkeypatch.setattr(f"{ROUTE}.SIDE", 32 if rounds else 4096)
    x, y = torch.zeros(6, 384), torch.ones(384, 2)
    x[0, 0], x[0, 1], x[0, 300] = 1, 2.0**-24, 2.0**-80
    x[1, 0], x[1, 130], x[1, 300] = 2.0**60, 3, -(2.0**60)
    x[2, 0], x[2, 300] = torch.inf, -torch.inf
    x[3, 0] = torch.inf
    x[4], x[5, :300] = -0.0, -0.0
    actual = gpu.agrees(lb.matmul, x, y)
    gpu.same(actual[:, 0], torch.tensor([1 + 2.0**-23, 3, torch.nan, torch.inf, -0.0, 0]))


@pytest.mark.parametrize("kind", [samples.normal, *KINDS[1:] * LONG], ids=named)
def test_a_long_sum_with_few_results(gpu, route, monkeypatch, kind):
    monkeypatch.setattr(f"{ROUTE}.SHORTEST", gpu.size(16, 512))
    x, y = operands(kind, 2, gpu.size(150, 300_000), 3, "bfloat16")
    gpu.agrees(lb.matmul, tensor(x)[None].repeat(2, 1, 1), torch.stack([tensor(y), tensor(y).flip(0)]))


def test_a_shared_weights_gradient(gpu, route):
    def gradient(x, weight):
        weight = weight.detach().requires_grad_()
        return torch.autograd.grad(lb.matmul(x[:, :2], weight), weight, x[:, 1:])[0]

    gpu.agrees(gradient, normal(3, 3, 4), torch.eye(4))


def test_a_layer_with_a_bias_never_waits(gpu, route):
    def both_ways(x, weight, bias):
        leaves = [z.detach().requires_grad_() for z in (x, weight, bias)]
        y = torch.nn.functional.linear(*leaves)
        return torch.cat([z.flatten() for z in (y.detach(), *torch.autograd.grad(y, leaves, y.detach()))])

    inputs = [z.bfloat16() for z in (normal(2, 2, 8), normal(3, 8), normal(3))]
    moved = [*map(gpu.move, inputs)]
    with reproducible():
        expected = both_ways(*inputs)
        with gpu.engine(), gpu.never_waiting():
            actual = both_ways(*moved)
    gpu.same(actual, expected)


def test_a_graph_replays_a_product_on_new_values(gpu, route):
    x, y, found = gpu.move(torch.ones(3, 16)), gpu.move(normal(16, 4)), []
    with gpu.engine():
        lb.matmul(x, y)
        replay = gpu.capture(lambda: found.append(lb.matmul(x, y)))
        x.copy_(normal(3, 16) * 2.0**40)
        replay()
    gpu.same(found[0], lb.matmul(x.cpu(), y.cpu()))


def test_whole_numbers_go_by_way_of_the_host(gpu):
    x = gpu.move(torch.arange(4).view(2, 2))
    with gpu.engine(warns="always"), pytest.warns(UserWarning, match="kernel for this matmul of torch.int64"):
        assert np.array_equal(lb.matmul(x, x).cpu(), [[2, 3], [6, 11]])
