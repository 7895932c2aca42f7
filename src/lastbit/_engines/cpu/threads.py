"""Spreads kernels, which release the GIL, over plain threads. Numba's own pools do not survive fork."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from typing import NamedTuple, TypeVar

from .float_mode import in_ieee_mode

T = TypeVar("T")

# Fewer elements than this take less time than waking a thread.
GRAIN = 1 << 18


class Team(NamedTuple):
    """Another library's threads.

    Attributes:
        size: How many to use, unless LASTBIT_NUM_THREADS is set.
        run: Calls a function on up to some number of them at once, and waits. With None, lastbit's own do the work.
    """

    size: Callable[[], int]
    run: Callable[[Callable[[], None], int], None] | None


class _Thread(threading.local):
    pooled = False
    team: Team | None = None


_THREAD = _Thread()


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def thread_count(work: int) -> int:
    """How many threads to use on `work` elements."""
    if work < 2 * GRAIN:
        return 1
    setting = os.environ.get("LASTBIT_NUM_THREADS", "").strip()
    if setting and not (setting.isdecimal() and int(setting) > 0):
        raise ValueError(f"LASTBIT_NUM_THREADS is {setting!r}; set it to a positive whole number, or unset it")
    return min(work // GRAIN, int(setting) if setting else _THREAD.team.size() if _THREAD.team else _cores())


@contextmanager
def borrowing(team: Team) -> Iterator[None]:
    """Within this context, the calling thread's work goes to another library's threads."""
    before, _THREAD.team = _THREAD.team, team
    try:
        yield
    finally:
        _THREAD.team = before


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(
        _cores(), thread_name_prefix="lastbit", initializer=setattr, initargs=(_THREAD, "pooled", True)
    )


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def _submit(task: Callable[[int, int], T], start: int, stop: int) -> "Future[T]":
    try:
        return _pool().submit(in_ieee_mode, task, start, stop)
    except RuntimeError:  # the interpreter is exiting, and starts no more threads
        done: Future[T] = Future()
        done.set_result(task(start, stop))
        return done


def _share(
    run: Callable[[Callable[[], None], int], None], task: Callable[[int, int], T], ranges: list[tuple[int, int]]
) -> list[T]:
    """Each of a team's threads takes ranges until none is left, since there may be fewer threads than were asked
    for."""
    waiting, results, errors = iter(ranges), dict[tuple[int, int], T](), list[BaseException]()

    def work() -> None:
        try:
            _THREAD.pooled = True
            for bounds in waiting:
                results[bounds] = in_ieee_mode(task, *bounds)
        except BaseException as error:  # it cannot pass through the other library's code
            errors.append(error)
        finally:
            _THREAD.pooled = False

    run(work, len(ranges))
    if errors:
        raise errors[0]
    return [results[bounds] for bounds in ranges]


def split(task: Callable[[int, int], T], size: int, parts: int) -> list[T]:
    """The results of `task(start, stop)` on up to `parts` ranges that cover `range(size)`, run at once."""
    parts = min(parts, size)
    if parts <= 1 or _THREAD.pooled:  # a worker that waited for other workers could wait for ever
        return [task(0, size)]
    first, *others = pairwise(size * part // parts for part in range(parts + 1))
    # OpenMP hangs after a fork, so torch gives a forked worker one thread.
    if _THREAD.team and _THREAD.team.run and parts <= _THREAD.team.size():
        return _share(_THREAD.team.run, task, [first, *others])
    futures = [_submit(task, *bounds) for bounds in others]
    try:
        return [task(*first), *(future.result() for future in futures)]
    finally:
        wait(futures)  # kernels hold bare addresses, so none may outlive the caller's arrays
