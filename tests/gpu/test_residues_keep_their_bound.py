"""The int8 route's own arithmetic, at the edges of its proof."""

import math
from typing import NamedTuple

import pytest
import torch
from sampling import one_in

import lastbit as lb
from lastbit._arithmetic.products import residues
from lastbit._arithmetic.products.residues import MODULI, WIDTHS
from lastbit._engines.gpu.compiler import Kernel
from lastbit._engines.gpu.products import by_residues, doubts, widths
from lastbit._engines.gpu.products.schedule import WORKSPACE, Schedule
from lastbit._frameworks.torch.gpu_queue import Queue


@pytest.fixture
def at_width(take_route, monkeypatch):
    def fix(width):
        def write_table(ops, address):
            for place, word in enumerate(widths.table_of(width)):
                ops.store(ops.array(address, "uint64"), place, ops.constant(word, "uint64"), address == address)

        def choose_width(sampler, block, span):
            sampler._schedule.launch(Kernel("write_table", write_table), 1, sampler.width)

        take_route("int8")
        monkeypatch.setattr(widths.Sampler, "choose_width", choose_width)

    return fix


class Seen(NamedTuple):
    width: int
    marks: torch.Tensor


@pytest.fixture
def with_no_slow_pass(take_route, monkeypatch):
    """Leave out the passes in float64. Gives the width of each product, and the marks that were left."""
    places, seen = {}, []
    settle, run = by_residues.ResidueRoute.settle, Schedule.run

    def note_places(route, block):
        places[route.schedule] = route._sampler.width - WORKSPACE, block.out.marks - WORKSPACE, block.size.results
        settle(route, block)

    def note_values(schedule, queue, *bases):
        run(schedule, queue, *bases)
        workspace = queue._held[-1].cpu()
        width, marks, count = places[schedule]
        seen.append(Seen(int(workspace[width]), workspace[marks : marks + count]))

    take_route("int8")
    monkeypatch.setattr(by_residues.ResidueRoute, "settle", note_places)
    monkeypatch.setattr(Schedule, "run", note_values)
    for name in ("redo_tiles", "redo_singles"):
        monkeypatch.setattr(doubts, name, lambda *_: None)
    return seen


def on_each(gpu, rule, values):
    """A rule's words for each modulus and each of 256 values."""

    def body(ops, source, out):
        lanes = ops.iota(1, 256)[1]
        x = ops.load(ops.array(source, str(values.dtype).removeprefix("torch.")), lanes)
        for index, modulus in enumerate(MODULI):
            ops.store(ops.array(out, "uint32"), lanes + 256 * index, rule(ops, x, modulus), lanes == lanes)

    moved, out = gpu.move(values), gpu.move(torch.empty(len(MODULI), 256, dtype=torch.int32))
    with gpu.engine():
        Queue(out.device).launch(Kernel("rule", body), 1, moved.data_ptr(), out.data_ptr())
    return out.tolist()


def test_the_moduli_are_coprime_and_the_widest_numbers_fit():
    assert math.lcm(*MODULI) == math.prod(MODULI)
    assert residues.limit(WIDTHS[-1]) + 1 < 2**51


def test_residues_of_whole_numbers_of_any_size(gpu):
    def rule(ops, x, modulus):
        return residues.residue(ops, residues.pieces_of(ops, residues.cut(ops, x, 1.0)[0]), modulus)

    numbers = torch.randint(-(2**51), 2**51, (256,), generator=torch.Generator().manual_seed(0))
    numbers[:9] = torch.tensor([0, 1, -1, 127, 128, -128, -129, 2**51 - 1, -(2**51)])
    numbers[9:128] |= 2**36 - 1  # the largest pieces, which err the most
    for modulus, found in zip(MODULI, on_each(gpu, rule, numbers.double()), strict=True):
        assert found == [(number + 128) % modulus - 128 for number in numbers.tolist()]


def test_remainders_of_the_largest_sums(gpu):
    def rule(ops, x, modulus):
        return by_residues.remainders(ops, x, ops.constant(modulus, "uint64"))

    for first in (-(2**29), -128, residues.LONGEST * 128**2 - 255):
        sums = torch.arange(first, first + 256, dtype=torch.int32)
        assert on_each(gpu, rule, sums) == [(sums % modulus).tolist() for modulus in MODULI]


@pytest.mark.parametrize("width", one_in(3, WIDTHS))
@pytest.mark.parametrize("swapped", [False, True])
def test_what_is_cut_off_lines_up_with_the_other_line(gpu, at_width, width, swapped):
    """So Cauchy and Schwarz's bound is met to 1%. The whole numbers' sum is 97% of it under a tie, and the true sum
    is over."""
    at_width(width)
    spacing = 2.0 ** -math.floor(math.log2(residues.limit(width) / (1 + 2.0**-8)))
    x, y = torch.full((2, 258), spacing * 0.499), torch.ones(258, 2)
    x[:, 0], x[:, 1] = 1 + 2.0**-8, -124 * spacing
    x[1] *= -1
    actual = gpu.agrees(lambda *pair: lb.matmul(*pair, dtype="bfloat16"), *((y.T, x.T) if swapped else (x, y)))
    assert (actual.abs() == 1 + 2.0**-7).all()


@pytest.mark.parametrize("width", one_in(3, WIDTHS, 1))
def test_the_largest_sums_do_not_wrap_around(gpu, at_width, with_no_slow_pass, width):
    """A line times itself, with a norm just under the limit, and one just over it."""
    at_width(width)
    x = torch.tensor([[1 - 2.0**-20], [-1 + 2.0**-20], [1 + 2.0**-8]]).expand(3, 16) * (residues.limit(width) / 4)
    gpu.agrees(lambda x: lb.matmul(x, x.T, dtype="bfloat16"), x.contiguous())
    assert not with_no_slow_pass[0].marks.any()


@pytest.mark.parametrize("width", one_in(5, WIDTHS[2:]))
def test_a_tie_that_the_joining_would_miss(gpu, at_width, width):
    """Nothing is cut off, and each sum is a tie or beside one, after terms that cancel."""
    at_width(width)
    x = torch.tensor([[2.0**power, -(2.0**power), 2**12, 1, last] for power in (12, 20, 26, 29) for last in (-1, 0, 1)])
    y = torch.tensor([[2.0**29, 2.0**29, 2**14, 4, 1], [3 * 2.0**27, 3 * 2.0**27, 2**14, 12, 1]])
    gpu.agrees(lb.matmul, x, y.T)


def test_the_width_follows_the_dtype_and_how_far_the_sums_cancel(gpu, with_no_slow_pass):
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randn(2, gpu.size(32, 512), 64, generator=generator)
    large = torch.cat([x[:, :1] * 2**14, x[:, :1] * -(2**14), x], 1).bfloat16()
    pairs = [(x.bfloat16(), y.bfloat16()), (large, torch.cat([y[:, :1], y[:, :1], y], 1).bfloat16()), (x, y)]
    with gpu.engine():
        for a, b in pairs:
            lb.matmul(gpu.move(a), gpu.move(b).T)
    plain, cancelling, single = (width for width, _ in with_no_slow_pass)
    assert plain == WIDTHS[0]
    assert plain < min(cancelling, single) < WIDTHS[-1]
    assert all(marks.float().mean() < 0.01 for _, marks in with_no_slow_pass)


def test_ties_zeros_and_special_values_need_no_slow_pass(gpu, with_no_slow_pass):
    x, y = torch.randint(-20, 21, (2, 12, 40), generator=torch.Generator().manual_seed(0)).bfloat16()
    x[0], x[1, 3], x[2, 5], y[3, 7] = 0, torch.nan, torch.inf, -torch.inf
    x[4] *= 2.0**-130
    x[5] *= 2.0**120
    gpu.agrees(lb.matmul, x, y.T)


def test_the_zeros_of_triangular_operands_need_no_slow_pass(gpu, at_width, with_no_slow_pass):
    at_width(WIDTHS[0])
    x, y = torch.randn(2, 9, 70, generator=torch.Generator().manual_seed(0))
    x[:, :35], y[:, 35:] = 0, 0
    x[0, 34] = y[0, 69] = 2.0**-100
    with gpu.engine():
        actual = lb.matmul(gpu.move(x), gpu.move(y).T)
    gpu.same(actual[1:, 1:], lb.matmul(x, y.T)[1:, 1:])
    assert with_no_slow_pass[0].marks.view(9, 9).tolist() == [[1] * 9] + [[1] + [0] * 8] * 8
