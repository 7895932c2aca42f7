"""The CPU's kernel for any graph gives the bits that its steps give one at a time."""

from fractions import Fraction

import numpy as np
import pytest
import torch
from formulas.graphs import random_call, random_formula
from oracles.reductions import reduced
from sampling import LONG

import lastbit as lb
from lastbit._engines.cpu.formulas import loops
from lastbit._torch.mode.fusion import formula, fused, on_cpu


def step_by_step(function, *arguments, over=()):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(formula, "_engine", lambda *_: None)
        return fused(function)(*arguments, over=over)


@pytest.fixture
def evaluations(monkeypatch):
    """The shape of the first input, each time that a kernel's caller turns to the evaluator."""
    shapes, evaluate = [], on_cpu.evaluate

    def watched(graph, inputs, *rest):
        shapes.append(next(iter(inputs.values())).shape)
        return evaluate(graph, inputs, *rest)

    monkeypatch.setattr(on_cpu, "evaluate", watched)
    return shapes


@pytest.mark.parametrize("reduces", [False, True])
@pytest.mark.parametrize("seed", range(60 if LONG else 5))
def test_random_graphs(seed, reduces):
    function = random_formula(seed, reduces)
    compiled = fused(function)
    for turn in range(100 if LONG else 40):
        arguments, summed = random_call(seed, reduces, turn)
        actual, expected = compiled(*arguments, over=summed), step_by_step(function, *arguments, over=summed)
        assert list(map(lb.fingerprint, actual)) == list(map(lb.fingerprint, expected)), turn


_totals = fused(lambda x: (x.sum(), x.mean(), x.sum("bfloat16")))


def hard_rows(length):
    """Ties, sums just beside them, terms that cancel, and sums that overflow only on the way."""
    rows = torch.zeros(12, length)
    rows[:6, :3] = torch.tensor([[1, 2.0**-24, tiny] for tiny in (0, 2.0**-50, -(2.0**-50), 2.0**-90, 1e-45, -1e-45)])
    rows[6, :3] = torch.tensor([1, 2.0**-8, 2.0**-70])
    rows[7, :3] = torch.tensor([3e38, 3e38, -3e38])
    rows[8, :3] = torch.tensor([1e30, -1e-45, -1e30])
    rows[9] = torch.randint(2**22, 2**24, (length,))
    rows[10] = -0.0
    # Each small term is lost beside the first, and together they carry the sum over a tie.
    rows[11] = 2.0**-53 * 0.99
    rows[11, :3] = torch.tensor([1, 2.0**-24, -(length - 4) * 2.0**-53 * 0.99])
    return rows


@pytest.mark.parametrize("across", [False, True])
@pytest.mark.parametrize("length", [3, 5, 4096, 9000])
def test_sums_against_fractions(length, across):
    torch.manual_seed(0)
    rows = hard_rows(length)
    found = _totals(rows.T.contiguous().T if across else rows, over=(-1,))
    for actual, (name, dtype) in zip(
        found, [("sum", "float32"), ("mean", "float32"), ("sum", "bfloat16")], strict=True
    ):
        expected = np.asarray(reduced(name, rows.numpy(), dtype, -1), float)
        assert list(map(Fraction, actual.flatten().tolist())) == list(map(Fraction, expected.tolist()))
        assert not actual[10].signbit()


@pytest.mark.parametrize(("lines", "length"), [(1800, 5), (225, 40), (2, 8500)])
def test_rows_that_lie_in_several_lines(lines, length):
    """As a group of channels does in a channels-last image."""
    torch.manual_seed(0)
    rows = hard_rows(lines * length)
    scattered = rows.view(-1, lines, length).transpose(0, 1).contiguous()
    found = [x.view(-1, 1) for x in _totals(scattered, over=(-3, -1))]
    assert lb.fingerprint(found) == lb.fingerprint(list(step_by_step(_totals.function, rows, over=(-1,))))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_ties_zeros_and_nans_stay_in_the_kernel(dtype, evaluations):
    torch.manual_seed(0)
    x = torch.randn(300, 8).to(dtype)
    x[0], x[1, 2], x[2, 3] = 0, torch.nan, torch.inf
    for summed in ((-1,), (-2,)):
        _totals(x, over=summed)
    assert not evaluations


def test_a_hard_argument_is_redone_alone_and_many_all_at_once(evaluations):
    """e to the 2**-24 is within 2**-49 of a tie."""
    function = fused(lambda x: x.exp() * 2)
    for count in (3, loops.MOST_DOUBTS + 1):
        x = torch.zeros(100, 100)
        x.view(-1)[5 : 5 + count] = 2.0**-24
        assert torch.equal(function(x.T), torch.where(x.T == 0, 2, 2 + 2.0**-22))
    assert evaluations == [(3,), (100, 100)]


def test_threads_share_the_work(monkeypatch):
    monkeypatch.setenv("LASTBIT_NUM_THREADS", "3")
    torch.manual_seed(0)
    x = hard_rows(3000).repeat(100, 1)
    for summed in ((-1,), (-2,)):
        assert lb.fingerprint(_totals(x, over=summed)) == lb.fingerprint(step_by_step(_totals.function, x, over=summed))


def test_a_new_shape_number_or_broadcast_compiles_nothing():
    function = fused(lambda x, y, number: (x * number).tanh() + y)
    function(torch.ones(3, 4), torch.ones(4), 2)
    compiled = loops.formula.cache_info().currsize
    for x, y in [((1,), (1,)), ((5, 1), (7,)), ((2, 3, 2000), (3, 1))]:
        function(torch.ones(x), torch.ones(y), 0.5)
    assert loops.formula.cache_info().currsize == compiled


def test_tensors_whose_memory_is_not_their_values():
    function = fused(lambda x: x + 1)
    x = torch.tensor([1 + 2j]).conj().imag
    assert function(x).item() == -1
    freed = torch.ones(8)
    freed.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="needs 32 bytes"):
        function(freed)


@pytest.mark.parametrize(("groups", "channels"), [(2, 2), (32, 4), (7, 10), (33, 31), (40, 31), (3, 40)])
def test_groups_of_channels_last(groups, channels):
    def function(x, by_group, by_channel, within):
        centred = x * by_group - x.mean()
        return centred * by_channel + within, (centred * centred).sum(), x.max()

    torch.manual_seed(0)
    x = torch.randn(2, 37, groups, channels).permute(0, 2, 3, 1)
    x[0, 0, 1, 5], x[0, 1, 0, 9] = torch.inf, torch.nan
    x[1, -1] = hard_rows(channels * 37)[3].view(37, channels).T
    arguments = x, torch.randn(2, groups, 1, 1), torch.randn(groups, channels, 1), torch.randn(channels, 1)
    expected = step_by_step(function, *arguments, over=(-2, -1))
    assert lb.fingerprint(fused(function)(*arguments, over=(-2, -1))) == lb.fingerprint(expected)
