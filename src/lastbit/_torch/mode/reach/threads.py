"""Threads that start while a block is open, and tasks that it hands to a pool, are in the mode until the block ends."""

import _thread
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial, wraps
from multiprocessing.pool import ThreadPool
from threading import Thread
from typing import Any, TypeVar

from .. import scope
from ..blocks import Block, Visit
from ..settings import Patch
from . import batching

T = TypeVar("T")
_POOL_METHODS = "apply_async", "map", "map_async", "starmap", "starmap_async", "imap", "imap_unordered"
_POOL_FUNCTIONS = "func", "callback", "error_callback"


def _as_guest(blocks: list[Block], function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    visits = [Visit(block) for block in blocks if not block.ended]
    return scope.run_in(visits, partial(function, *args, **kwargs))


def _starting_thread(start: Callable[[Thread], None]) -> Callable[[Thread], None]:
    @wraps(start)
    def start_in_mode(thread: Thread) -> None:
        blocks = scope.open_blocks()
        if blocks and thread.ident is None:
            batching.prepare()
            run = thread.run
            own = "run" in vars(thread)

            def run_in_mode() -> None:
                vars(thread).pop("run", None)  # which would keep the thread alive
                if own:
                    vars(thread)["run"] = run
                _as_guest(blocks, run)

            vars(thread)["run"] = run_in_mode
        return start(thread)

    return start_in_mode


def _starting_bare_thread(start: Callable[..., int]) -> Callable[..., int]:
    @wraps(start)
    def start_in_mode(function: Callable[..., object], /, *arguments: Any) -> int:
        blocks = scope.open_blocks()
        return start(partial(_as_guest, blocks, function) if blocks and callable(function) else function, *arguments)

    return start_in_mode


def _run_task(blocks: list[Block], function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    scope.leave_ended_blocks()
    return _as_guest(blocks, function, *args, **kwargs)


def _submitting(submit: Callable[..., T]) -> Callable[..., T]:
    """A pool's threads may be older than the block, or outlive it."""

    @wraps(submit)
    def submit_in_mode(pool: object, /, *args: Any, **kwargs: Any) -> T:
        blocks = scope.own_blocks()
        if args:
            args = partial(_run_task, blocks, args[0]), *args[1:]
        if isinstance(pool, ThreadPool):  # an executor's keywords are the task's own
            kwargs |= {name: partial(_run_task, blocks, kwargs[name]) for name in _POOL_FUNCTIONS if kwargs.get(name)}
        return submit(pool, *args, **kwargs)

    return submit_in_mode


def _adding_callback(add: Callable[[Future[T], Callable[..., object]], None]) -> Callable[..., None]:
    """A callback runs on the pool's thread, and may submit the next task."""

    @wraps(add)
    def add_in_mode(future: Future[T], fn: Callable[..., object]) -> None:
        blocks = scope.own_blocks()
        add(future, partial(_as_guest, blocks, fn) if blocks else fn)

    return add_in_mode


WHILE_ON = [
    Patch(Thread, "start", _starting_thread),
    Patch(_thread, "start_new_thread", _starting_bare_thread),
    Patch(Future, "add_done_callback", _adding_callback),
]
WHILE_VISITED = [
    Patch(ThreadPoolExecutor, "submit", _submitting),
    *(Patch(ThreadPool, name, _submitting) for name in _POOL_METHODS),
]
