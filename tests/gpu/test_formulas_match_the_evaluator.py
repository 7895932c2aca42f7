"""The GPU's kernel for any graph gives the bits that its steps give one at a time on the CPU."""

import math
import random

import numpy as np
import pytest
import torch
from formulas.graphs import FUNCTIONS, awkward, random_call, random_formula
from formulas.test_kernels_match_the_evaluator import hard_rows, step_by_step
from functions import samples
from oracles.reductions import reduced
from sampling import LONG, one_in

from lastbit._arithmetic.formulas.walks import Axis
from lastbit._engines.gpu.formulas import launch, places, reducers
from lastbit._torch.mode.fusion import fused


def agrees(gpu, function, *arguments, over=()):
    """Returns the results, and how many launches they took."""
    expected = step_by_step(function, *arguments, over=over)
    moved = [gpu.move(x) if isinstance(x, torch.Tensor) else x for x in arguments]
    before = len(gpu.launches)
    with gpu.engine():
        actual = fused(function)(*moved, over=over)
    assert len(set(gpu.launches[before:])) == 1
    for own, other in zip(actual, expected, strict=True):
        gpu.same(own, other)
    return [x.cpu() for x in actual], len(gpu.launches) - before


@pytest.fixture
def shared_rows(monkeypatch):
    """Cut rows into three segments or so, even if they are short enough for the interpreter."""
    monkeypatch.setattr(launch, "_most_segments", lambda turns, length: min(turns, 3))


def layer_norm(x, weight, bias, epsilon):
    mean = x.mean()
    centred = x - mean
    scale = ((centred * centred).mean() + epsilon).rsqrt()
    return (centred * scale * weight + bias).to(x.dtype), mean, scale


def totals(x):
    return x.sum(), x.mean(), x.sum("bfloat16")


def small_calls(gpu, seed, reduces, count):
    """The interpreter takes a while for each tile, so it gets only calls with few."""
    calls = (random_call(seed, reduces, turn) for turn in range(10_000))
    for arguments, summed in calls:
        shape = torch.broadcast_shapes(*(x.shape for x in arguments[:-1]))
        rows = math.prod(shape) // math.prod(shape[axis] for axis in summed)
        if gpu.real or (8 < math.prod(shape) <= 700 and (rows <= 5 or not reduces)):
            yield arguments, summed
            if not (count := count - 1):
                return


@pytest.mark.parametrize("reduces", [False, True])
@pytest.mark.parametrize("seed", range(40 if LONG else 3))
def test_random_graphs(gpu, shared_rows, seed, reduces):
    for arguments, summed in small_calls(gpu, seed, reduces, gpu.size(6 if LONG else 2, 40)):
        agrees(gpu, random_formula(seed, reduces), *arguments, over=summed)


@pytest.mark.parametrize("name", one_in(3, FUNCTIONS))
def test_functions_settle_their_hardest_arguments(gpu, name):
    x = torch.from_numpy(np.concatenate([samples.near_ties(name, "float32"), samples.edges("float32")]))
    agrees(gpu, lambda x, number: (getattr(x, name)(), getattr(number.to("float32"), name)()), x, x[0].item())


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("across", [False, True])
def test_hard_sums_against_fractions(gpu, request, across, shared):
    if shared:
        request.getfixturevalue("shared_rows")
    torch.manual_seed(0)
    rows = hard_rows(gpu.size(40 if across else 130, 900)).roll(-1, 1)
    rows = rows if across or gpu.real or LONG else rows[[3, 6, 8]]
    found, launches = agrees(gpu, totals, rows.T.contiguous().T if across else rows, over=(-1,))
    assert launches == (3 if shared else 1)
    statistics = [("sum", "float32"), ("mean", "float32"), ("sum", "bfloat16")]
    for actual, (name, dtype) in zip(found, statistics, strict=True):
        assert actual.flatten().tolist() == np.asarray(reduced(name, rows.numpy(), dtype, -1), float).tolist()


def test_later_passes_use_the_exact_sums_of_earlier_ones(gpu, shared_rows):
    def twice(x, y):
        first = x.sum()
        second = (y * first).sum()
        return x * second, first, x.max()

    x = hard_rows(40)[[3, 5, 8]].roll(-1, 1).T.contiguous()
    y = torch.zeros(40, 1)
    y[[0, 20, 39], 0] = torch.tensor([2.0**60, 1, -(2.0**60)])
    assert agrees(gpu, twice, x, y, over=(-2,))[1] == 5


def test_a_long_row_is_shared_and_one_of_many_is_not(gpu, monkeypatch):
    def lone_sum(x):
        return (x.sum(),)

    torch.manual_seed(0)
    x = torch.randn(gpu.size(1100, 3_000_000), 2)
    assert agrees(gpu, lone_sum, x, over=(-2,))[1] == 3
    monkeypatch.setattr(launch, "PROGRAMS", 4)
    assert len(x) > reducers.RUN * reducers.ACROSS.lanes
    assert agrees(gpu, lone_sum, x, over=(-2,))[1] == 1


def test_segments_outnumber_the_lanes(gpu, monkeypatch):
    monkeypatch.setattr(launch, "_most_segments", lambda turns, length: turns)
    torch.manual_seed(0)
    agrees(gpu, lambda x: (x.sum(), x.max()), torch.randn(280, 2) - 9, over=(-2,))


@pytest.mark.parametrize("seed", range(40 if LONG else 4))
def test_many_axes_that_do_not_merge(gpu, seed):
    choose = random.Random(seed).choice
    torch.manual_seed(seed)
    shape = [2, 3, 2, 2, 2, 2, 2, 3]
    x = torch.randn(shape).permute(torch.randperm(8).tolist())
    y = awkward(choose, x.shape, torch.bfloat16)
    z = torch.randn(x.shape)
    agrees(gpu, lambda x, y, z: (x * y - z,), x, y, z)
    summed = tuple(sorted(random.Random(seed).sample(range(-8, 0), 6)))
    agrees(gpu, lambda x, y, z: (x - (y * z).max(),), x, y, z, over=summed)


def test_quotients_by_multiplication_are_right_up_to_2_to_the_63():
    choose = random.Random(0)
    for size in [2, 3, 7, 641, 2**31, 2**32 + 1, *(choose.randrange(2, 2**bits) for bits in range(2, 63))]:
        _, multiplier, shift, _ = places.Room(2, 1).fill([Axis(size, False, (1,)), Axis(2, False, (0,))])
        assert 0 < multiplier < 2**64
        last = 2**63 // size * size
        for number in (0, size - 1, size, last - 1, last - size, 2**63 - 1):
            assert ((number * multiplier >> 64) + number) >> shift == number // size


def test_a_new_shape_stride_or_number_compiles_nothing(gpu, monkeypatch):
    from lastbit._frameworks.torch import gpu_queue

    kernels = []
    with gpu.engine(), monkeypatch.context() as patch:
        patch.setattr(gpu_queue.Queue, "launch", lambda queue, kernel, *words: kernels.append(kernel))
        for shape, over in [((3, 8), (-1,)), ((1, 10**6), (-1,)), ((5, 4, 3, 33), (-3, -1)), ((7,), (-1,))]:
            x = torch.empty(shape, device=gpu.device)
            fused(layer_norm)(x[..., ::2], x[..., :1], x.flatten()[0], 1 / len(x), over=over)
    assert len(kernels) == 3 + 5
    assert len(set(kernels)) == 1


@pytest.mark.parametrize("over", [(-1,), (-2,)])
def test_a_graph_can_hold_a_layer_norm(gpu, shared_rows, over):
    torch.manual_seed(0)
    given = [torch.randn(shape).bfloat16() for shape in ((gpu.size(3, 300), 40), (40,), (40,))]
    if over == (-2,):
        given = [given[0].T.contiguous(), given[1][:, None], given[2][:, None]]
    moved = [gpu.move(x) for x in given]
    results = []
    with gpu.engine():
        norm = fused(layer_norm)
        if gpu.real:
            norm(*moved, 1e-5, over=over)
        replay = gpu.capture(lambda: results.extend(norm(*moved, 1e-5, over=over)))
        moved[0].copy_(given[0].normal_())
        replay()
    for actual, expected in zip(results, step_by_step(layer_norm, *given, 1e-5, over=over), strict=True):
        gpu.same(actual, expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a second kind of device")
def test_a_cpu_tensor_with_no_axes_does_not_make_the_host_wait(gpu):
    x, factor = torch.randn(100), torch.tensor(0.1)
    moved = gpu.move(x)
    with gpu.never_waiting():
        found = fused(lambda factor, x: factor * x)(factor, moved)
    gpu.same(found, factor * x)
