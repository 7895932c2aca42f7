"""Finds the line and the module that called an operator, and in a backward pass those that recorded it."""

import linecache
import os
import sys
import sysconfig
import zlib
from bisect import bisect_right
from collections.abc import Callable, Hashable
from functools import partial
from pathlib import Path
from threading import get_ident
from types import CodeType, FrameType
from typing import NamedTuple
from weakref import ref

import torch
from torch.nn import Module

from ..._logs.format import Phase, Place
from . import compat

_OURS = f"{Path(__file__).parents[2]}{os.sep}"
_TORCH = f"{Path(torch.__file__).parent}{os.sep}"
# These files of torch's only pass a call on.
_PLUMBING = tuple(str(Path(_TORCH, name)) for name in ("_ops.py", "_tensor.py", "_compile.py", "_dynamo", "autograd"))
_STANDARD = sysconfig.get_path("stdlib"), "<frozen"
_MOST_STACKS = 1 << 16
_MOST_NODES = 1 << 18
# The name of each module that is alive, by its id. A module need not be hashable.
_NAMES: dict[int, tuple[ref[Module], str]] = {}


class _Lines(NamedTuple):
    """What a stack of frames says."""

    line: str
    within: str | None
    site: int
    path: int
    in_optimizer: bool
    codes: list[CodeType]  # so that no other code can take their ids


class Places:
    """Numbers the places of one thread's operators."""

    def __init__(self, add: Callable[[Place], int]) -> None:
        self._add = add
        self._thread = get_ident()
        self._stacks: dict[tuple[int, ...], _Lines] = {}
        self._numbers: dict[Hashable, int] = {}
        self._places: dict[int, Place] = {}
        # The nodes below each limit, and from the one before it on, were recorded at the place beside it.
        self._limits = [compat.next_node_number()]
        self._recorders: list[int | None] = [None]

    def of(self, caller: FrameType | None) -> int:
        if get_ident() != self._thread:  # autograd's threads work for one that is waiting in `backward()`
            caller = sys._current_frames().get(self._thread)
        lines, module = self._walk(caller)
        node = compat.current_node()
        forward = None if node is None else self._recorder_of(compat.node_number(node))
        key = lines.line, lines.path, module, forward, node is None, torch.is_grad_enabled(), compat.is_in_mode()
        number = self._numbers.get(key)
        if number is None:
            place = self._place(lines, module, node is not None, forward)
            number = self._numbers[key] = self._add(place)
            self._places[number] = place
        return number

    def _place(self, lines: _Lines, module: str | None, backward: bool, forward: int | None) -> Place:
        phase: Phase = "backward" if backward else "optimizer" if lines.in_optimizer else "forward"
        site, path = lines.site, lines.path
        if forward is not None:
            recorder = self._places[forward]
            module = module or recorder.module
            site = zlib.crc32(b"%d" % recorder.site, site)
            path = zlib.crc32(b"%d" % recorder.path, path)
        state = torch.is_grad_enabled(), compat.is_in_mode()
        return Place(lines.line, lines.within, module, site, path, phase, forward, *state)

    def note_nodes(self, place: int) -> bool:
        """After an operator, give its place to the nodes that autograd has made since the last. Were there any?"""
        limit = compat.next_node_number()
        if limit == self._limits[-1] or get_ident() != self._thread:
            return False
        if len(self._limits) > _MOST_NODES:
            del self._limits[: _MOST_NODES // 2], self._recorders[: _MOST_NODES // 2]
            self._recorders[0] = None
        self._limits.append(limit)
        self._recorders.append(place)
        return True

    def _recorder_of(self, node: int) -> int | None:
        index = bisect_right(self._limits, node)
        return self._recorders[index] if index < len(self._recorders) else None

    def _walk(self, top: FrameType | None) -> tuple[_Lines, str | None]:
        key = []
        caller = None
        frame = top
        module_call = compat.MODULE_CALL
        while frame is not None:
            code = frame.f_code
            key.append(id(code))
            key.append(frame.f_lasti)
            if code is module_call and caller is None:
                caller = frame
            frame = frame.f_back
        stack = tuple(key)
        lines = self._stacks.get(stack)
        if lines is None:
            if len(self._stacks) >= _MOST_STACKS:
                self._stacks.clear()
            lines = self._stacks[stack] = _lines_of(frames_from(top))
        return lines, None if caller is None else _module_name(caller)


def frames_from(frame: FrameType | None) -> list[FrameType]:
    """It and its callers."""
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames


def is_called_by_loader() -> bool:
    """A DataLoader draws a seed for its workers even if it has none. Any other seed is drawn to be used."""
    files = (frame.f_code.co_filename for frame in frames_from(sys._getframe()))
    return next((file for file in files if not file.startswith(_OURS)), None) == torch.utils.data.dataloader.__file__


def _is_installed(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file


def _lines_of(frames: list[FrameType]) -> _Lines:
    def where(frame: FrameType) -> str:
        return f"{frame.f_code.co_filename}:{frame.f_lineno}"

    def text(frame: FrameType) -> str:
        return linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0).strip() or str(frame.f_lineno)

    def hashed(some: list[FrameType]) -> int:
        return zlib.crc32("\n".join(map(text, some)).encode(errors="replace"))

    callers, outside_torch, own = [], [], []
    for frame in frames:
        file = frame.f_code.co_filename
        if file.startswith((_OURS, *_PLUMBING)) or (file.startswith(_STANDARD) and not _is_installed(file)):
            continue
        callers.append(frame)
        if not file.startswith((_TORCH, "<eval_with_key>")):
            outside_torch.append(frame)
            if not _is_installed(file):
                own.append(frame)
    line = next(map(where, own or outside_torch or callers), "unknown:0")
    within = next((where(frame) for frame in outside_torch[:1] + callers[:1] if where(frame) != line), None)
    site = hashed(callers[:1] + outside_torch[:1] + own[:1])
    path = hashed(callers)
    return _Lines(line, within, site, path, _is_updating(frames), [frame.f_code for frame in frames])


def _is_updating(frames: list[FrameType]) -> bool:
    """Whether this is within an optimizer's step, but in no model that its closure calls."""
    for frame in frames:
        if frame.f_code is compat.OPTIMIZER_STEP or frame.f_code is compat.MODULE_CALL:
            return frame.f_code is compat.OPTIMIZER_STEP
    return False


def _module_name(frame: FrameType) -> str:
    """The name that `named_modules` gives it, in the outermost module that is running. That one has its class's."""
    module = frame.f_locals["self"]
    if id(module) not in _NAMES:
        methods = [each for each in frames_from(frame) if each.f_code.co_varnames[:1] == ("self",)]
        for root in reversed([each.f_locals.get("self") for each in methods]):
            if isinstance(root, Module) and id(module) not in _NAMES:
                _name_all(root)
    if name := _NAMES[id(module)][1]:
        return name
    # A module that is no child of its caller, as one that wraps a function may be, counts as that caller.
    caller = next((each for each in frames_from(frame.f_back) if each.f_code is compat.MODULE_CALL), None)
    return _module_name(caller) if caller else type(module).__name__


def _name_all(root: Module) -> None:
    known = _NAMES.get(id(root))
    for name, module in root.named_modules(prefix=known[1] if known else ""):
        _NAMES[id(module)] = ref(module, partial(_NAMES.pop, id(module))), name
