"""Spreads kernels, which release the GIL, over plain threads. Numba's own pools do not survive fork."""

import os
import threading
from _thread import start_new_thread
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from queue import SimpleQueue
from typing import Generic, NamedTuple, TypeVar

from .float_mode import in_ieee_mode
from .interrupts import followed_by

T = TypeVar("T")

# Fewer elements than this take less time than waking a thread.
GRAIN = 1 << 18


class Team(NamedTuple):
    """Another library's threads.

    Attributes:
        size: How many to use, unless LASTBIT_NUM_THREADS is set.
        run: Calls a function on up to some number of them at once, the caller among them, and waits. With None,
            lastbit's own do the work.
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


def borrowed() -> Team | None:
    return _THREAD.team


def borrow(team: Team | None) -> None:
    """From now on, the calling thread's work goes to another library's threads, or with None to lastbit's own."""
    _THREAD.team = team


@contextmanager
def borrowing(team: Team) -> Iterator[None]:
    before = borrowed()
    try:
        borrow(team)
        yield
    finally:
        borrow(before)


class _Pool:
    """lastbit's own threads. Ctrl-C can leave a lock of `concurrent.futures` held, so this uses none written in
    Python."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._calls: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._size = 0

    def _serve(self) -> None:
        while True:
            self._calls.get()()

    def run(self, work: Callable[[], None], count: int) -> None:
        """Returns when the caller's own call does. A thread that is slow to wake may make its call later."""
        with suppress(RuntimeError):  # the interpreter is exiting, and starts no more threads
            while self._size < min(count - 1, _cores()):
                start_new_thread(self._serve, ())
                self._size += 1
        for _ in range(min(count - 1, self._size)):
            self._calls.put(work)
        work()


_POOL = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_POOL.forget)


class _Job(Generic[T]):
    """Each thread takes parts until none is left, since there may be fewer threads than were asked for."""

    def __init__(self, task: Callable[[int, int], T], size: int, parts: int) -> None:
        self._task: Callable[[int, int], T] | None = task
        self._bounds = [size * part // parts for part in range(parts + 1)]
        self._waiting = deque(range(parts))  # which threads may share with no GIL, as they may not an iterator
        self._busy: deque[threading.RLock] = deque()  # each other thread holds one while it takes parts
        self._caller = threading.get_ident()
        self.results: dict[int, T] = {}
        self.errors: list[BaseException] = []

    def _take_parts(self) -> None:
        _THREAD.pooled = True
        while True:
            try:
                part = self._waiting.popleft()
            except IndexError:
                return
            assert self._task is not None
            self.results[part] = in_ieee_mode(self._task, self._bounds[part], self._bounds[part + 1])

    def work(self) -> None:
        if threading.get_ident() == self._caller:
            self._take_parts()
            return
        with (busy := threading.RLock()):
            self._busy.append(busy)
            try:
                self._take_parts()
            except BaseException as error:  # it is the caller's to raise
                self.errors.append(error)

    def finish(self) -> None:
        """Kernels hold bare addresses, so none may outlive the caller's arrays."""
        _THREAD.pooled = False
        self._waiting.clear()
        while self._busy:
            self._busy[0].acquire()
            self._busy.popleft()
        self._task = None


def split(task: Callable[[int, int], T], size: int, parts: int) -> list[T]:
    """The results of `task(start, stop)` on up to `parts` ranges that cover `range(size)`, run at once."""
    parts = min(parts, size)
    if parts <= 1 or _THREAD.pooled:  # the other threads are busy with the rest of this task's own split
        return [task(0, size)]
    team = _THREAD.team
    # OpenMP hangs after a fork, so torch gives a forked worker one thread.
    run = team.run if team and team.run and parts <= team.size() else _POOL.run
    job = _Job(task, size, parts)
    followed_by(partial(run, job.work, parts), job.finish)
    if job.errors:
        raise job.errors.pop(0)
    return [job.results.pop(part) for part in range(parts)]
