"""An interrupt at any point arrives, leaves torch as it was, and does not spoil the next block."""

import contextlib
import gc
import inspect
import itertools
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from reproducible.probes import X, inside, restored
from sampling import LONG

from lastbit._engines.cpu import threads
from lastbit._torch.team import TEAM
from lastbit.torch import reproducible

W = torch.ones(3, requires_grad=True)


def interrupted(program, hook, point):
    """Runs a program with a KeyboardInterrupt at one event of a tracer or a profiler, if it has that many.

    Returns the interrupt, whose traceback keeps the frames alive as a notebook's does.
    """
    events = itertools.count()
    sent = []

    def watch(frame, event, _):
        if frame.f_code is interrupted.__code__:
            return None
        # Python itself swallows what is raised as it drops a generator, where no real signal is handled.
        if frame.f_code.co_flags & inspect.CO_GENERATOR:
            return None
        if next(events) == point:
            sent.append(f"{frame.f_code.co_filename}:{frame.f_lineno}, {event}")
            raise KeyboardInterrupt(sent[0])
        return watch

    gc.disable()
    try:
        hook(watch)
        program()
    except KeyboardInterrupt as interrupt:
        return interrupt
    finally:
        hook(None)
        gc.enable()
    assert not sent, f"the interrupt at {sent[0]} was lost"
    return None


def each_interrupt(program, hook, step=1):
    program()
    for point in itertools.count(0, 1 if LONG else step):
        if (interrupt := interrupted(program, hook, point)) is None:
            assert point > 20
            return
        yield interrupt


def block():
    with reproducible():
        X.sum()


def nested_blocks():
    with reproducible(), reproducible(strict=False):
        pass


def stepping_out():
    with reproducible(enabled=False):
        X.sum()


@reproducible()
def decorated():
    F.dropout(X)


def failing():
    with contextlib.suppress(RuntimeError), reproducible():
        X.clone().div_(X[:2])


def inferring():
    with reproducible(), torch._C._InferenceMode(True):
        F.linear(X, X)


def backward_afterwards():
    with reproducible():
        y = W * 2
    y.neg().backward(X)


HOOKS = pytest.mark.parametrize("hook", [sys.setprofile, sys.settrace], ids=["calls", "lines"])


@HOOKS
@pytest.mark.parametrize(
    ("program", "step"),
    [
        (block, 1),
        (stepping_out, 3),
        (nested_blocks, 3),
        (decorated, 5),
        (failing, 3),
        (inferring, 5),
        (backward_afterwards, 3),
    ],
)
def test_torch_is_restored_and_the_next_block_is_whole(program, step, hook):
    start = threading.Thread.start
    with ThreadPoolExecutor(1) as other:
        for interrupt in each_interrupt(program, hook, step):
            assert restored() and threading.Thread.start is start and threads.borrowed() is None, interrupt
            with reproducible():
                assert X.sum() == 1 and torch._C._len_torch_dispatch_stack() == 1, interrupt
            other.submit(nested_blocks).result(60)  # no lock is left held


@HOOKS
@pytest.mark.parametrize("program", [nested_blocks, stepping_out, lambda: F.dropout(W), lambda: F.silu(W).backward(X)])
def test_a_block_that_catches_the_interrupt_stays_on(program, hook):
    with reproducible():
        for interrupt in each_interrupt(program, hook, 3):
            assert inside() and torch._C._len_torch_dispatch_stack() == 1, interrupt
    assert restored()


@pytest.fixture(params=[None, TEAM], ids=["own threads", "torch's threads"])
def two_threads(request, monkeypatch):
    monkeypatch.setenv("LASTBIT_NUM_THREADS", "2")
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    with threads.borrowing(request.param):
        yield
    torch.set_num_threads(before)


@HOOKS
def test_no_part_of_a_split_outlives_an_interrupt(two_threads, hook):
    running = set()

    def task(start, stop):
        if threading.current_thread() is not threading.main_thread():
            running.add(start)
        time.sleep(0.001 + 0.002 * start)
        running.discard(start)
        return start, stop

    for interrupt in each_interrupt(lambda: threads.split(task, 2, 2), hook):
        assert not running, interrupt
        assert threads.split(task, 2, 2) == [(0, 1), (1, 2)]


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="Windows has no such timer")
def test_each_real_signal_arrives(two_threads):
    x, sent = torch.ones(600_000), []

    def handler(*_):
        sent.append(True)
        raise KeyboardInterrupt

    before = signal.signal(signal.SIGALRM, handler)
    gc.disable()  # Python swallows what is raised in other libraries' finalizers
    try:
        with reproducible():
            x.sum()
        for delay in np.random.default_rng(0).uniform(1e-5, 1e-3, 2000 if LONG else 200):
            sent.clear()
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay)
                while not sent:
                    with reproducible():
                        x.sum()
            assert restored()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
        gc.enable()


SCRIPT = """
import signal, sys, threading, time, torch
from lastbit.torch import reproducible

def interrupt_the_import(event, arguments):
    if event == "import" and arguments[0].endswith(("operators.losses", "numba.core.types.misc", "numba.np.linalg")):
        signal.raise_signal(signal.SIGINT)

x = torch.tensor([1e8, 1, -1e8])
signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background starts with it ignored
sys.addaudithook(interrupt_the_import)
for _ in range(3):  # as the mode loads, as Numba does, and as the first kernel does
    try:
        with reproducible():
            print("whole", x.sum())
    except KeyboardInterrupt:
        print(x.sum().item())
reproducible().__enter__()
kept = reproducible()
kept.__enter__()
threading.Thread(target=time.sleep, args=[1000], daemon=True).start()
print(x.clone().requires_grad_().sum().item())
"""


def test_the_first_entry_may_be_interrupted_and_the_last_need_never_end():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert (done.stdout.split(), done.returncode) == (["0.0", "0.0", "0.0", "1.0"], 0), done.stderr
    assert "Error" not in done.stderr and "Exception" not in done.stderr


def test_numba_loads_only_with_the_first_kernel():
    """It takes 56 MB, which would add to the peak of loading a model."""
    script = (
        "import sys, torch, lastbit.torch\n"
        "with lastbit.torch.reproducible():\n"
        "    x = torch.ones(3).bfloat16().float()\n"
        "    print('numba' in sys.modules, x.sum().item(), 'numba' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["False", "3.0", "True"]


def test_entering_by_hand():
    mode = reproducible()
    mode.__enter__()
    assert hasattr(mode, "__exit__") and gc.collect() >= 0 and inside()
    with mode:
        assert inside()
    assert inside()
    mode.__exit__(None, None, None)
    assert restored()
    with contextlib.ExitStack() as stack:
        stack.enter_context(reproducible())
        assert inside()
    with pytest.raises(RuntimeError, match="not in force"):
        mode.__exit__(None, None, None)
    assert restored()
