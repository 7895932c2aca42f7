"""Enters and leaves the mode on one thread.

Visits may end in any order, as those of generators and coroutines do. Ctrl-C may cut short either `enter` or `leave`,
and `leave` is right after any part of them.
"""

import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import torch
from torch import is_grad_enabled

from ..._engines.cpu import threads
from ..._engines.cpu.interrupts import followed_by
from ..team import TEAM
from . import compat, process
from .arguments import tensors_in
from .blocks import Block, Visit, Visits
from .builds import constructors
from .compat import Operator
from .dispatcher import Dispatcher
from .recorder import Recorder

T = TypeVar("T")


class ThreadMode(Dispatcher):
    """One thread's mode, which autograd's threads share. It stays until the thread's last visit ends.

    Only a thread itself can change its modes. So a guest's stays after the block has ended, and is then idle.
    """

    def __init__(self) -> None:
        super().__init__(Visits())
        self.last_block: Block | None = None  # a short cut to the innermost, while it has not ended
        self.recorder = Recorder()
        self.thread = threading.get_ident()
        self._routing_before = compat.is_routing()
        self._team_before = threads.borrowed()

    def __torch_dispatch__(self, operator: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.recorder.waiting:
            self.recorder.mark()
        block = self.last_block
        if block is None or block.ended:
            block = self.visits.innermost()
            if block is None:
                return operator(*args, **kwargs or {})
        result = Dispatcher.__torch_dispatch__(self, operator, types, args, kwargs)
        if is_grad_enabled():
            if result is NotImplemented and _records_subclass(args):  # whose result would not come back this way
                result = compat.call_in(self._for_formulas, operator, args, kwargs or {})
            self.recorder.waiting[threading.get_ident()] = result, block
        return result

    def ignore_compile_internals(self) -> bool:  # type: ignore[override]  # torch calls it on the instance
        """Otherwise `torch.compile` would stay off on a thread that outlives its block."""
        return self.visits.innermost() is None

    def note_last_block(self) -> None:
        """Only a plain visit has one block throughout."""
        last = self.visits[-1] if self.visits else None
        self.last_block = last.block if type(last) is Visit else None

    def switch_on(self) -> None:
        compat.push_mode(self)
        compat.set_routing(True)
        threads.borrow(TEAM)
        constructors.watch()

    def hide(self) -> None:
        compat.set_routing(self._routing_before)
        compat.set_modes([mode for mode in compat.modes() if mode is not self])

    def switch_off(self) -> None:
        self.hide()
        threads.borrow(self._team_before)
        constructors.stop_watching()


def _records_subclass(args: Sequence[Any]) -> bool:
    """Whether autograd may be recording, and a second call would go straight to the subclass's dispatch."""
    tensors = list(tensors_in(args))
    return any(x.requires_grad for x in tensors) and not torch.overrides.has_torch_function(tensors)


# Every visit in the process, and its thread's mode.
VISITS: dict[Visit, ThreadMode] = {}
_lock = threading.RLock()


def thread_mode() -> ThreadMode | None:
    return next((mode for mode in compat.modes() if isinstance(mode, ThreadMode)), None)


def _change_process() -> None:
    _lock.acquire()
    visits = VISITS.copy()
    process.FOR_GOOD.set(True)
    process.WHILE_ON.set(any(not visit.block.ended for visit in visits))
    process.WHILE_VISITED.set(bool(visits))


def _unlock() -> None:
    with suppress(RuntimeError):  # if this thread does not hold it
        _lock.release()


def enter(visit: Visit) -> None:
    """If this raises, call `leave`."""
    found = thread_mode()
    mode = VISITS[visit] = found or ThreadMode()
    followed_by(_change_process, _unlock)
    mode.recorder.catch_up(mode.visits.innermost())
    mode.visits.append(visit)
    mode.note_last_block()
    if found is None:
        mode.switch_on()


def leave(visit: Visit) -> None:
    if mode := VISITS.get(visit):
        if mode.thread == threading.get_ident():
            mode.recorder.catch_up(mode.visits.innermost())
        mode.recorder.mark_all()
        with suppress(ValueError):
            mode.visits.remove(visit)
        mode.note_last_block()
        if not mode.visits and mode.thread == threading.get_ident():
            mode.switch_off()
        del VISITS[visit]
    if visit.last:
        visit.block.ended = True
    followed_by(_change_process, _unlock)


def end(block: Block) -> None:
    """End a block that no thread is hosting."""
    leave(Visit(block, last=True))


def run_in(visits: Sequence[Visit], work: Callable[[], T]) -> T:
    def entered() -> T:
        for visit in visits:
            enter(visit)
        return work()

    return followed_by(entered, partial(_leave_all, visits))


def _leave_all(visits: Sequence[Visit]) -> None:
    for visit in reversed(visits):
        leave(visit)


def leave_ended_blocks() -> None:
    """Take away an idle mode. No operator may be running, as torch would then put it back."""
    if mode := thread_mode():
        _leave_all([visit for visit in mode.visits if visit.block.ended])


def own_blocks() -> list[Block]:
    """The blocks that this thread is in, from the outermost."""
    mode: compat.Mode | None = compat.current_mode()
    return [visit.block for visit in mode.visits.copy() if visit.in_force()] if mode else []


def open_blocks() -> list[Block]:
    """The blocks that any thread is hosting, and last those that this one is in."""
    own = own_blocks()
    return [visit.block for visit in VISITS.copy() if visit.host and visit.block not in own] + own


def mark_last_results() -> None:
    for mode in VISITS.copy().values():
        mode.recorder.mark_all()


def _after_fork() -> None:
    """Only the thread that forked lives on."""
    global _lock
    _lock = threading.RLock()
    for visit, mode in VISITS.copy().items():
        if mode.thread != threading.get_ident():
            del VISITS[visit]
    followed_by(_change_process, _unlock)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
