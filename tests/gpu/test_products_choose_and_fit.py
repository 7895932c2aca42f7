"""The choice of a product's route, its trial on the card, and the limits on its memory and launches."""

import math
from types import SimpleNamespace

import pytest
import torch

import lastbit as lb
from lastbit._arithmetic.formats import BFLOAT16, FLOAT32
from lastbit._arithmetic.products import residues
from lastbit._engines.gpu.products import trial
from lastbit._engines.gpu.products.blocks import Block, Lines, Operand, Results, Size
from lastbit._engines.gpu.products.by_expansions import ExpansionRoute
from lastbit._engines.gpu.products.by_float64 import Float64Route
from lastbit._engines.gpu.products.by_residues import ResidueRoute
from lastbit._engines.gpu.products.by_streaming import StreamRoute
from lastbit._engines.gpu.products.schedule import Schedule
from lastbit._frameworks.torch import gpu_queue

SMALL, LARGE = Size(1, 9, 9, 4), Size(1, 10, 12, 8)


class Card:
    """A stand-in for a GPU's clock, on which int8 is the quicker from the size LARGE on."""

    def __init__(self, gpu, monkeypatch):
        self.gpu = gpu
        self.timed = []
        monkeypatch.setattr(trial, "_verdicts", {})
        monkeypatch.setattr(trial, "TIMED", [SMALL, LARGE])
        monkeypatch.setattr(trial, "AWKWARD", Size(1, 2, 3, 5))
        monkeypatch.setattr(gpu_queue.Queue, "time", lambda queue, job: self.time(queue, job))

    def time(self, queue, job):
        self.timed.append(self.uses_int8(lambda: job(queue)))
        return 2 if not self.timed[-1] else 1 if len(self.timed) > 4 else 3

    def uses_int8(self, work):
        self.gpu.launches.clear()
        work()
        return any("byte_products" in kernel.function.__name__ for kernel in self.gpu.launches[-6:])

    def multiply(self, size):
        x, y = (torch.randn(n, size.length, generator=torch.Generator().manual_seed(n)) for n in size[1:3])
        return self.uses_int8(lambda: self.gpu.agrees(lb.matmul, x, y.T))


@pytest.fixture
def card(gpu, monkeypatch):
    return Card(gpu, monkeypatch)


def test_one_trial_decides_for_each_size(card):
    state = torch.get_rng_state()
    assert not card.multiply(Size(1, 9, 9, 3))
    assert not card.timed
    assert not card.multiply(SMALL)
    assert card.timed == [False, True] * 3
    assert card.multiply(LARGE)
    assert not card.multiply(Size(1, 9, 30, 8))
    assert not card.multiply(Size(1, 20, 20, 7))
    assert len(card.timed) == 6
    assert torch.equal(torch.get_rng_state(), state)


def test_no_trial_is_held_during_a_capture(gpu, card, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(gpu_queue.Queue, "capturing", lambda queue: True)
        assert not card.multiply(LARGE)
    assert not card.timed
    assert not trial._verdicts


def test_even_the_codes_of_nan_agree_so_a_trial_raises_no_false_alarm(gpu, card):
    x = torch.tensor([[[math.inf, 1], [math.inf, -math.inf], [0, -1], [-math.nan, 2]]]).bfloat16()
    x = gpu.move(x)
    with gpu.engine():
        queue = gpu_queue.Queue(x.device)
        first, *others = (trial._run(queue, r, x, x, BFLOAT16) for r in (Float64Route, ResidueRoute, ExpansionRoute))
    assert first.out.view(torch.bfloat16).isnan().any()
    assert all(map(first.agrees_with, others))


def spoil(monkeypatch, route):
    """It leaves out the last step."""
    estimate = route.estimate

    def short(self, block, segments, carry):
        estimate(self, block, segments._replace(length=segments.length - 1), carry)

    monkeypatch.setattr(route, "estimate", short)


def test_a_card_whose_int8_products_are_wrong_keeps_to_float64(card, monkeypatch):
    spoil(monkeypatch, ResidueRoute)
    with pytest.warns(UserWarning, match="different bits in a trial.*will use float64"):
        assert not card.multiply(LARGE)


def test_a_card_whose_float64_products_are_wrong_leaves_them_to_the_host(gpu, card, monkeypatch):
    spoil(monkeypatch, Float64Route)
    x = torch.randn(12, 12)
    expected = lb.matmul(x, x)
    with gpu.engine(warns="ignore"), pytest.warns(UserWarning, match="different bits in a trial.*will use the CPU"):
        gpu.same(lb.matmul(gpu.move(x), gpu.move(x)), expected)


def test_a_card_that_cannot_run_int8_keeps_to_float64(card, monkeypatch):
    monkeypatch.setattr(gpu_queue.Queue, "time", lambda queue, job: math.inf)
    assert not card.multiply(LARGE)


def test_an_old_card_holds_no_trial():
    assert trial._hold_trial(SimpleNamespace(generation=lambda: 7), None) == []


def test_the_clock_leaves_out_the_first_run_and_survives_a_failure(monkeypatch):
    durations, now = [100, 7, 5, 6], [0]

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self, stream):
            self.at = now[0]

        def synchronize(self):
            assert not durations

        def elapsed_time(self, end):
            return end.at - self.at

    def work(queue):
        now[0] += durations.pop(0)

    def fail(queue):
        raise gpu_queue.CompileError

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
    queue = gpu_queue.Queue(torch.device("cuda", 0))
    assert queue.time(work) == 5
    assert queue.time(fail) == math.inf


@pytest.mark.parametrize("source", [BFLOAT16, FLOAT32], ids=str)
def test_the_trials_values_are_varied(gpu, source):
    with gpu.engine():
        queue = gpu_queue.Queue(torch.device(gpu.device, 0) if gpu.real else torch.device("cpu"))
        usual, awkward = (trial._operand(queue, source, (1, 8, 1024), False, odd, 0).float() for odd in (False, True))
    assert abs(usual.mean()) < 0.02
    assert 0.3 < usual.std() < 0.37
    assert 0.1 < (awkward == 0).float().mean() < 0.15
    assert awkward.abs().max() > 8


def planned(route, size):
    x, y = (Operand(BFLOAT16, Lines(0, n, n * size.length, size.length, 1)) for n in (size.rows, size.columns))
    out = Results(0, 0, size.rows, size.columns, size.rows * size.columns, size.columns)
    return route(Schedule(generation=9), Block(x, y, out, BFLOAT16, size))


HUGE = [
    Size(1, 4096, 4096, 4096),
    Size(1, 16384, 28672, 8192),
    Size(1, 4097, 4097, 4097),
    Size(1, 16, 2**22, 65),
    Size(1, 2**23, 17, 64),
    Size(1, 64, 576, 2**21),
    Size(2**17, 17, 17, 64),
    Size(512, 2048, 2048, 128),
]


@pytest.mark.parametrize("size", HUGE, ids=str)
@pytest.mark.parametrize(("route", "megabytes"), [(ResidueRoute, 1000), (Float64Route, 750), (StreamRoute, 17)])
def test_memory_and_launches_are_bounded(route, megabytes, size):
    taken = planned(route, size)
    taken.plan()
    assert taken.schedule.workspace_bytes < megabytes * 10**6
    for kernel, programs, words in taken.schedule.launches:
        assert 0 < programs < 2**31
        assert len(words) == len(kernel.parameters)
        assert min(words) >= 0


def test_memory_is_bounded_for_float64_values():
    taken = planned(ExpansionRoute, Size(3, 20000, 20000, 20000))
    taken.plan()
    assert taken.schedule.workspace_bytes < 300 * 10**6


@pytest.mark.parametrize("route", [ResidueRoute, Float64Route, StreamRoute])
def test_a_long_sum_with_few_results_is_shared_out(route):
    assert planned(route, Size(1, 4, 8, 2**20)).most_segments.number >= 32


@pytest.mark.parametrize("size", [Size(64, 2, 2, 2**17), Size(1, 16, 16, 2**28), Size(1, 500, 500, 2**15 + 1)], ids=str)
def test_no_sum_of_bytes_can_overflow(size):
    assert planned(ResidueRoute, size).most_segments.span <= residues.LONGEST


def test_the_real_trial_finds_equal_bits(gpu, monkeypatch, recwarn):
    if not gpu.real:
        pytest.skip("timing needs a real CUDA GPU")
    monkeypatch.setattr(trial, "_verdicts", {})
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        x = torch.randn(2048, 2048).to(dtype)
        gpu.agrees(lb.matmul, x, x)
        moved = gpu.move(x)
        with gpu.never_waiting():
            lb.matmul(moved, moved.T)
    assert len(trial._verdicts) == 3
    assert not [warning for warning in recwarn if "trial" in str(warning.message) or "Triton" in str(warning.message)]
