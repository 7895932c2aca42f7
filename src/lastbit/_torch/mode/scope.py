"""Enters and leaves the mode on one thread.

Visits may end in any order, as those of generators and coroutines do. Ctrl-C may cut short either `enter` or `leave`,
and `leave` is right after any part of them.
"""

import inspect
import os
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, TypeVar

import torch
from torch import is_grad_enabled

from ... import _numpy
from ..._engines.cpu import threads
from ..._engines.cpu.interrupts import followed_by
from ..._frameworks.torch.compat import is_view
from ..team import TEAM
from . import compat, process, reach_compat, sharing, summons
from .arguments import tensors_in
from .blocks import STOCK, THREAD, Block, Visit, Visits
from .builds import constructors
from .compat import Operator
from .dispatcher import Dispatcher
from .recorder import Recorder
from .sharing import FOLLOWING

T = TypeVar("T")


class ThreadMode(Dispatcher):
    """One thread's mode, which autograd's threads share. It stays until the thread's last visit ends.

    Only a thread itself can change its modes. So a guest's stays after the block has ended, and is then idle.
    Even an idle mode changes some of torch's formulas, so a thread that steps out hides its mode.
    """

    def __init__(self) -> None:
        super().__init__(Visits())
        self.last_block: Block | None = None  # a short cut to the innermost, while it has not ended
        self.recorder = Recorder()
        self.thread = threading.get_ident()
        self._routing_before = compat.is_routing()
        self._team_before = threads.borrowed()
        self._depth = 0  # among torch's dispatch modes, when it was hidden
        self._function_depth: int | None = None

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
            if not (types and _is_written_view(result, args)):
                self.recorder.waiting[threading.get_ident()] = result, block
        if FOLLOWING.is_on:
            sharing.follow(operator, args, kwargs or {}, result)
        return result

    def ignore_compile_internals(self) -> bool:  # type: ignore[override]  # torch calls it on the instance
        """Otherwise `torch.compile` would stay off on a thread that outlives its block."""
        return self.visits.innermost() is None

    def catch_up(self) -> None:
        """Give the nodes that this thread has made since the last mark to the side that it is on."""
        self.recorder.catch_up(STOCK if THREAD.hidden_mode is self else self.visits.innermost())

    def note_last_block(self) -> None:
        """Only a plain visit has one block throughout."""
        last = self.visits[-1] if self.visits else None
        self.last_block = last.block if type(last) is Visit and last.block.enabled else None

    def switch_on(self, depth: int | None = None, function_depth: int | None = None) -> None:
        """Go above that many of torch's dispatch and function modes, or by default above all."""
        modes = compat.modes()
        if self not in modes:
            modes.insert(len(modes) if depth is None else depth, self)
            compat.set_modes(modes)
        compat.set_routing(True)
        threads.borrow(TEAM)
        constructors.watch(function_depth)

    def hide(self) -> None:
        compat.set_routing(self._routing_before)
        compat.set_modes([mode for mode in compat.modes() if mode is not self])

    def switch_off(self) -> None:
        self.hide()
        threads.borrow(self._team_before)
        constructors.stop_watching()

    def change_sides(self) -> None:
        """Step out or back in, if the innermost block asks for that."""
        block = self.visits.governing()
        if block and not block.enabled:
            if self in (modes := compat.modes()):
                self._depth = modes.index(self)
                self._function_depth = constructors.depth()
                THREAD.hidden_mode = self
                self.switch_off()
                _numpy.step_out(True)
        elif THREAD.hidden_mode is self:
            if self.visits:
                self.switch_on(self._depth, self._function_depth)
            _numpy.step_out(False)
            THREAD.hidden_mode = None


def _is_written_view(result: Any, args: Sequence[Any]) -> bool:
    """Autograd locks such a view of a subclass while it takes the view again. To ask for its node then would hang."""
    return isinstance(result, torch.Tensor) and result is args[0] and is_view(result)


def _records_subclass(args: Sequence[Any]) -> bool:
    """Whether autograd may be recording, and a second call would go straight to the subclass's dispatch."""
    tensors = list(tensors_in(args))
    return any(x.requires_grad for x in tensors) and not torch.overrides.has_torch_function(tensors)


@dataclass
class _Process:
    block: Block | None = None  # that of `enable()`


PROCESS = _Process()
# Every visit in the process, and its thread's mode.
VISITS: dict[Visit, ThreadMode] = {}
_lock = threading.RLock()


def thread_mode() -> ThreadMode | None:
    return next((mode for mode in compat.modes() if isinstance(mode, ThreadMode)), THREAD.hidden_mode)


def _change_process() -> None:
    _lock.acquire()
    visits = VISITS.copy()
    process.FOR_GOOD.set(True)
    blocks = [PROCESS.block, *(visit.block for visit in visits)]
    sides = {block.enabled for block in blocks if block and not block.ended}
    mixed = sides == {True, False}
    if not mixed:
        process.WHILE_MIXED.set(False)
    process.WHILE_ON.set(True in sides)
    process.WHILE_MIXED.set(mixed)
    process.WHILE_VISITED.set(bool(visits))


def _unlock() -> None:
    with suppress(RuntimeError):  # if this thread does not hold it
        _lock.release()


def enter(visit: Visit) -> None:
    """If this raises, call `leave`."""
    found = thread_mode()
    mode = VISITS[visit] = found or ThreadMode()
    followed_by(_change_process, _unlock)
    mode.catch_up()
    mode.visits.insert(0 if visit.outermost else len(mode.visits), visit)
    mode.note_last_block()
    if found is None:
        mode.switch_on(0 if visit.outermost else None)
    mode.change_sides()


def leave(visit: Visit) -> None:
    if mode := VISITS.get(visit):
        if mode.thread == threading.get_ident() or mode is THREAD.hidden_mode:
            mode.catch_up()
        mode.recorder.mark_all()
        with suppress(ValueError):
            mode.visits.remove(visit)
        mode.note_last_block()
        mode.change_sides()
        if not mode.visits and mode.thread == threading.get_ident():
            mode.switch_off()
        del VISITS[visit]
    if visit.last:
        visit.block.ended = True
        if not visit.block.enabled and any(guest.block is visit.block for guest in VISITS.copy()):
            on_other_threads(leave_ended_blocks)  # or they would stay outside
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


def _is_free() -> bool:
    """Whether this thread's modes may change now. After an operator or a backward pass, torch puts back the old."""
    codes = [frame.f_code for frame, _ in traceback.walk_stack(inspect.currentframe())]
    if any(code.co_name == "__torch_dispatch__" or code in (enter.__code__, leave.__code__) for code in codes):
        return False
    has_mode = any(mode.thread == threading.get_ident() for mode in VISITS.copy().values())
    set_aside = has_mode and thread_mode() is None
    return not (set_aside or reach_compat.is_in_backward_pass())


@cache
def _when_free(change: Callable[[], None]) -> summons.Errand:
    def errand() -> bool:
        if free := _is_free():
            change()
        return free

    return errand


def on_other_threads(change: Callable[[], None]) -> None:
    """Have every other thread change its modes, before its next operator."""
    summons.summon(_when_free(change))


def own_blocks() -> list[Block]:
    """The blocks that this thread is in, from the outermost."""
    mode: compat.Mode | None = compat.current_mode() or THREAD.hidden_mode
    return [visit.block for visit in mode.visits.copy() if visit.in_force()] if mode else []


def governing_block() -> Block | None:
    """This thread's innermost block, even one that steps out."""
    return STOCK if THREAD.hidden_mode else compat.current_block()


def open_blocks() -> list[Block]:
    """The blocks of the process and of other hosts, and last those that this thread is in. Only these may step out."""
    own = own_blocks()
    hosted = dict.fromkeys([PROCESS.block, *(visit.block for visit in VISITS.copy() if visit.host)])
    return [block for block in hosted if block and block.enabled and block not in own] + own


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
