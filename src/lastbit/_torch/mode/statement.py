"""`with reproducible():` and its decorator, made safe from Ctrl-C. The mode itself loads at the first entry."""

import inspect
import threading
import weakref
from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import cache, partial, wraps
from types import ModuleType
from typing import Any

from ..._engines.cpu.interrupts import defer_signals
from ..._frameworks.torch.compat import get_eval_frame_callback
from .blocks import Block, Visit, stock_block


@dataclass(eq=False)
class _Entry:
    """One call of `__enter__` whose visit has not ended.

    Attributes:
        watch: Ends the visit if its `with` statement is left with no whole call of `__exit__`.
    """

    owner: object
    thread: int
    visit: Visit
    watch: object = None


class _Thread(threading.local):
    last_exit: Callable[[], "partial[None] | None"] = staticmethod(lambda: None)


_THREAD = _Thread()
_ENTRIES: list[_Entry] = []


@cache
def _scope() -> ModuleType:
    """Import the mode. This takes seconds, and neither it nor Dynamo can be imported again if it is cut short."""
    with defer_signals():
        from . import everywhere, reach, scope  # noqa: F401
    return scope


class Exit:
    """Stands for a context manager's `__exit__`, which Ctrl-C could stop before its first line.

    A `with` statement looks up `__exit__` just before it enters, and holds what it finds until it is over. So each
    look-up makes a new object, and the visit ends at the latest when that is dropped.
    """

    def __init__(self, method: Callable[..., None]) -> None:
        self._method = method

    def __get__(self, owner: object, _: type | None = None) -> Callable[..., None]:
        if owner is None:
            return self._method
        bound = partial(_exit, owner)
        _THREAD.last_exit = weakref.ref(bound)
        return bound


def _exit(owner: object, *_: object, entry: _Entry | None = None) -> None:
    if entry is None or entry not in _ENTRIES:
        leave_last(owner)
    else:
        _leave(entry)


def _tie_to_statement(entry: _Entry) -> None:
    bound = _THREAD.last_exit()
    if bound is not None and bound.args[0] is entry.owner and not bound.keywords:
        bound.keywords["entry"] = entry
        entry.watch = weakref.ref(bound, lambda _: _leave(entry))


def _scope_to_enter() -> ModuleType:
    if get_eval_frame_callback() not in (None, False):
        raise RuntimeError("reproducible() was entered inside a compiled function; enter it around the call instead")
    return _scope()


def set_process(strict: bool | None) -> None:
    """Put every thread in the mode, or with None take them out. An interrupt waits until that is done."""
    if strict is None and not _scope.cache_info().currsize:
        return
    _scope_to_enter()
    from . import everywhere

    with defer_signals():
        if strict is None:
            everywhere.disable()
        else:
            everywhere.enable(strict)


@dataclass(frozen=True)
class Request:
    """The arguments of one `reproducible()`."""

    strict: bool
    enabled: bool
    uncovered: dict[str, str]

    def new_block(self) -> Block:
        return Block(self.strict, self.uncovered) if self.enabled else stock_block()


def enter(owner: object, request: Request) -> None:
    scope = _scope_to_enter()
    entry = _Entry(owner, threading.get_ident(), Visit(request.new_block(), host=True, last=True))
    try:
        _tie_to_statement(entry)
        _ENTRIES.append(entry)
        scope.enter(entry.visit)
    except BaseException:
        _leave(entry)
        raise


def _leave(entry: _Entry) -> None:
    def leave() -> None:
        _scope().leave(entry.visit)
        if entry in _ENTRIES:
            _ENTRIES.remove(entry)
        entry.watch = None

    try:
        leave()
    except BaseException:
        leave()
        raise


def leave_last(owner: object) -> None:
    """End the last visit that an object began on this thread, or else on any."""
    entries = [entry for entry in _ENTRIES.copy() if entry.owner is owner]
    if not entries:
        raise RuntimeError("this reproducible() is not in force; call __exit__ once for each __enter__")
    _leave(([entry for entry in entries if entry.thread == threading.get_ident()] or entries)[-1])


def decorate(function: Callable[..., Any], request: Request) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        scope = _scope_to_enter()
        visit = Visit(request.new_block(), host=True, last=True)
        return scope.run_in([visit], partial(function, *args, **kwargs))

    def generate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        """One block lasts as long as the generator, so that a thread which it starts stays in between its items."""
        scope = _scope_to_enter()
        block = request.new_block()
        generator = function(*args, **kwargs)
        resume = partial(generator.send, None)
        try:
            while True:
                try:
                    item = scope.run_in([Visit(block, host=True)], resume)
                except StopIteration as stop:
                    return stop.value
                try:
                    resume = partial(generator.send, (yield item))
                except GeneratorExit:
                    scope.run_in([Visit(block, host=True)], generator.close)
                    raise
                except BaseException as error:
                    resume = partial(generator.throw, error)
        finally:
            scope.end(block)

    return wraps(function)(generate if inspect.isgeneratorfunction(function) else call)
