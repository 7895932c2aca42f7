"""Layouts, methods and scalars; and threads, failures and switching off."""

import _thread
import operator
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from functools import partial
from itertools import accumulate

import numpy as np
import pytest
from numpy_loops.stock import errors_of, stock
from oracles import functions as oracle
from oracles.bits import assert_same_bits

from lastbit import _numpy
from lastbit._engines.cpu.float_mode import _exchange
from lastbit._numpy.elementwise import ElementwiseLoop
from lastbit._numpy.products import ProductLoop

X = np.random.default_rng(0).uniform(0.5, 2, 20_000).astype("float32")
CANCELLING = np.float32([[2**40, 1, -(2**40)]]), np.ones((3, 2), "float32")


def is_ours():
    return (CANCELLING[0] @ CANCELLING[1]).tolist() == [[1, 1]]


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64"])
def test_layouts(dtype):
    x = X[:301].astype(dtype)
    wanted = np.power(x, x[::-1].copy())
    assert_same_bits(np.power(x, x[::-1]), wanted)
    assert_same_bits(np.power(x[::3], x[::-3]), wanted[::3])
    assert_same_bits(np.power(x.astype(x.dtype.newbyteorder()), x[::-1]), wanted)
    assert_same_bits(np.power.outer(x[:70], x[::-1][:70]).diagonal(), wanted[:70])
    spaced = np.zeros(2 * len(x), dtype)
    np.power(x, x[::-1], out=spaced[::2], where=x.real > 1)
    assert_same_bits(spaced, np.stack([np.where(x.real > 1, wanted, 0), x * 0], 1).ravel())
    for source, target in ((slice(1, None), slice(-1)), (slice(-1), slice(1, None))):
        shared = x.copy()
        assert_same_bits(np.exp(shared[source], out=shared[target]), np.exp(x[source]))


@pytest.mark.parametrize("name", ["hypot", "logaddexp", "power", "arctan2"])
def test_methods_go_one_step_at_a_time(name):
    ufunc, x = getattr(np, name), np.float32([4097, 2, 0.25, *X[:97] / 2])  # the first power is a tie
    steps = np.array(list(accumulate(x, ufunc)))
    assert_same_bits(ufunc.accumulate(x), steps)
    assert_same_bits(ufunc.reduce(x), steps[-1])
    assert_same_bits(ufunc.reduce(np.stack([x] * 70, 1)), np.full(70, steps[-1]))
    assert_same_bits(ufunc.reduceat(x, [0, 50])[0], steps[49])
    total = x[:1].copy()
    ufunc.at(total, np.zeros(99, int), x[1:])
    assert_same_bits(total[0], steps[-1])


def test_an_error_in_an_early_buffer_is_not_forgotten():
    assert errors_of(np.log, np.arange(30_000, dtype="int32")) == {"divide by zero"}
    assert errors_of(np.log, np.arange(30_000, dtype="int32"), dtype=complex) == {"divide by zero"}
    with pytest.warns(RuntimeWarning, match="overflow encountered in exp"):
        np.exp(1000.0)


def test_a_thread_that_flushes_subnormals():
    x = np.float32([-100, 1000])
    wanted = np.float32(oracle.function("exp", x))
    before = _exchange()(-1)
    _exchange()(before | (0x8040 if before & 0x1F80 else 1 << 24))  # x86's bits, or ARM's
    try:
        with np.errstate(all="ignore"):
            found = np.exp(x)
        errors = errors_of(np.exp, x)
    finally:
        _exchange()(before)
    assert_same_bits(found, wanted)
    assert errors == {"underflow", "overflow"}


def test_powers_of_scalars():
    tie = np.float64(94906267)  # its square has 54 bits
    bases = [tie, *(X[:200].astype(float) * 1e5)]
    for exponent in (2, 1.5, np.float32(0.3), np.int8(3)):
        wanted = oracle.power(np.array(bases), np.full(len(bases), float(exponent)), "float64")
        assert [base**exponent for base in bases] == wanted
    assert np.float64(9) ** 17 == 9 ** np.float64(17) == np.int64(9) ** 17.0 == float(9**17)
    assert np.float32(4097) ** 2 == 16785408


@pytest.mark.parametrize(
    "pair",
    [
        (np.float64(-np.inf), 0.5),
        (np.float64(-0.0), 0.5),
        (np.float32(2), 3.0),
        (2, np.float16(3)),
        (np.float32(4), np.float64(0.5)),
        (np.float64(4), Fraction(1, 2)),
        (np.float64(2), [1, 2]),
        (np.float64(2), -1074),
        (np.float32(2), 1000),
    ],
    ids=repr,
)
def test_scalars_keep_their_types_and_special_values(pair):
    with np.errstate(all="ignore"):
        assert repr(operator.pow(*pair)) == repr(stock(operator.pow, *pair))
    assert errors_of(operator.pow, *pair) == stock(errors_of, operator.pow, *pair)


def test_one_thread_steps_out():
    with ThreadPoolExecutor(4) as pool:
        assert not stock(is_ours)
        assert stock(lambda: pool.submit(is_ours).result())
        for found in pool.map(np.sinh, [X] * 8):
            assert_same_bits(found, np.sinh(X))


def test_uninstalling_restores_everything():
    def results():
        return np.concatenate([np.exp(X), np.log(X * 1j).real, X[:9] @ X[:90].reshape(9, 10), [np.float64(9) ** 17]])

    ours, theirs = results(), stock(results)
    assert (ours != theirs).any()
    for switch, wanted in ((_numpy.uninstall, theirs), (_numpy.install, ours), (_numpy.uninstall, theirs)):
        switch()
        switch()
        assert_same_bits(results(), wanted)
    assert type(np.float64.__pow__) is type(float.__pow__)


def fail(*_):
    raise MemoryError("no room")


def test_a_failure_reaches_the_caller_and_leaves_no_garbage(monkeypatch):
    x, out = np.ones((3, 4, 2, 2), "complex64")[:, :3], np.zeros((3, 3, 2, 2), "complex64")
    with monkeypatch.context() as patch, pytest.raises(MemoryError, match="no room"):
        patch.setattr(ProductLoop, "run", fail)
        np.matmul(x, x, out=out)
    assert np.isnan(out).all()
    assert is_ours()
    assert sys.gettrace() is None


def test_a_failure_while_settling_doubts(monkeypatch):
    np.sin(X)
    monkeypatch.setattr("lastbit._engines.cpu.functions.evaluate", fail)
    out = np.zeros(2, "float32")
    with pytest.raises(MemoryError, match="no room"):
        np.sin(np.float32([0, 1e30]), out=out)
    assert_same_bits(out, np.float32([0, np.nan]))


def test_a_failure_to_load_is_tried_again(monkeypatch):
    _numpy.uninstall()
    loop = ElementwiseLoop(np.exp, "ff", "exp")
    loop.install()
    try:
        with monkeypatch.context() as patch, pytest.raises(MemoryError):
            patch.setattr(ElementwiseLoop, "load", fail)
            np.exp(X)
        assert np.exp(X[:50]).tolist() == oracle.function("exp", X[:50])
    finally:
        loop.uninstall()


def test_ctrl_c_just_before_a_loop_starts():
    """`map` makes both calls from C, so the signal is still waiting when NumPy calls back."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            list(map(operator.call, [_thread.interrupt_main, partial(np.vecdot, X, X)]))
    finally:
        signal.signal(signal.SIGINT, previous)
    assert is_ours()
