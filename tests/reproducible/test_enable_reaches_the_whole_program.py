"""`enable()` puts every thread and later child in the mode, and `disable()` leaves no trace."""

import asyncio
import contextlib
import multiprocessing
import os
import queue
import subprocess
import sys
import threading
import time

import pytest
import torch
from reproducible.probes import X, bare, inside, restored
from torch.utils.flop_counter import FlopCounterMode

from lastbit._torch.mode import scope
from lastbit.torch import disable, enable, reproducible

ONES = torch.ones(3)


@pytest.fixture(autouse=True)
def left_as_found():
    def state():
        environment = {name: value for name, value in os.environ.items() if name.startswith(("LASTBIT", "PYTHON"))}
        return environment, threading.Thread.start, subprocess.Popen.__init__, sys.meta_path.copy(), sys.gettrace()

    reproducible()(inside)()  # loading the mode imports much
    before = state()
    yield
    disable()
    assert restored() and state() == before


@contextlib.contextmanager
def older_thread(around=contextlib.nullcontext):
    """A thread that waits in C, and then goes straight on to a product, with no call and no new line."""
    requests, answers = queue.SimpleQueue(), queue.SimpleQueue()

    def serve():
        with around():
            answers.put(None)
            answers.put((requests.get() @ ONES).item())
        while probe := requests.get():
            answers.put(probe())

    def ask(request):
        requests.put(request)
        return answers.get(timeout=60)

    thread = threading.Thread(target=serve, daemon=True)
    thread.start()
    answers.get()
    yield ask
    requests.put(None)
    thread.join()


def test_it_may_be_repeated_and_blocks_nest_in_it():
    disable()
    enable()
    enable()
    with reproducible():
        assert inside()
    assert inside() and torch._C._len_torch_dispatch_stack() == 1
    with reproducible():
        disable()
        assert inside()
    assert restored()


def test_a_block_that_is_open_already_stays_innermost():
    with reproducible(enabled=False):
        enable()
        assert bare()
    assert inside()
    disable()
    with FlopCounterMode(display=False), torch.inference_mode():
        enable()
    assert inside()


def test_strictness():
    enable()
    with pytest.raises(NotImplementedError, match=r"bessel_j0.*enabled=False"):
        torch.special.bessel_j0(X)
    enable(strict=False)
    with pytest.warns(RuntimeWarning, match="bessel_j0"):
        torch.special.bessel_j0(X)
    with pytest.raises(TypeError, match="strict is 'no'"):
        enable("no")


@pytest.mark.parametrize(
    "around", [contextlib.nullcontext, torch.inference_mode, reproducible, lambda: FlopCounterMode(display=False)]
)
def test_a_running_thread_joins_and_leaves(around):
    with older_thread(around) as ask:
        enable()
        assert ask(X) == 1 and ask(inside)
        disable()
        assert ask(bare) and ask(sys.gettrace) is None
        enable()
        assert ask(inside)
    assert {mode.thread for mode in scope.VISITS.values()} <= {thread.ident for thread in threading.enumerate()}


def test_a_thread_joins_once_its_backward_pass_is_over():
    in_hook, proceed, answers = threading.Event(), threading.Event(), []

    def wait(_):
        in_hook.set()
        proceed.wait()

    def train():
        y = torch.ones(1, requires_grad=True) * 2
        y.register_hook(wait)
        y.backward()
        answers.append(inside())

    thread = threading.Thread(target=train)
    thread.start()
    in_hook.wait()
    enable()
    proceed.set()
    thread.join()
    assert answers == [True]


def test_a_tracer_is_left_alone():
    def trace(*_):
        return None

    before = threading.gettrace()
    threading.settrace(trace)
    try:
        with older_thread() as ask:
            ask(X)
            enable()
            assert ask(inside) and ask(sys.gettrace) is trace
    finally:
        threading.settrace(before)


def test_it_outlives_the_thread_or_task_that_called_it():
    async def cell():
        enable()

    thread = threading.Thread(target=lambda: asyncio.run(cell()))
    thread.start()
    thread.join()
    assert inside() and asyncio.run(asyncio.to_thread(inside))
    thread = threading.Thread(target=disable)
    thread.start()
    thread.join()
    assert restored()


def test_busy_threads_follow_each_change():
    stop = threading.Event()
    seen = queue.SimpleQueue()
    state = [(0, False)]

    def compute():
        while not stop.is_set():
            before = state[0]
            total = bool(X.sum())
            if before is not None and state[0] is before:
                seen.put((before, total))

    threads = [threading.Thread(target=compute) for _ in range(3)]
    for thread in threads:
        thread.start()
    try:
        for turn in range(1, 12):
            state[0] = None
            enable() if turn % 2 else disable()
            state[0] = turn, bool(turn % 2)
            time.sleep(0.01)
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    results = [seen.get() for _ in range(seen.qsize())]
    assert results and all(wanted == total for (_, wanted), total in results)


def test_what_it_recorded_is_differentiated_in_it_afterwards():
    w = torch.ones(1, requires_grad=True)
    enable()
    y = w * X
    disable()
    y.backward(ONES)
    assert w.grad == 1


def test_children_are_told(tmp_path):
    """tests/programs has them compute."""

    def told(method):
        with multiprocessing.get_context(method).Pool(1) as pool:
            return pool.apply(os.getenv, ["LASTBIT_MODE"])

    assert told("forkserver") is None
    enable(strict=False)
    assert told("forkserver") == "no-strict"
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(inside)
    disable()
    assert told("forkserver") is None
