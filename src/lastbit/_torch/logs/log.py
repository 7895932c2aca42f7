"""One process's part of a log: its threads' streams, its count of steps, and when they go to disk."""

import multiprocessing
import os
import socket
import time
import zlib
from collections.abc import Callable, Sequence
from itertools import count
from pathlib import Path
from threading import get_ident
from types import FrameType
from typing import TypeVar
from uuid import uuid4

import torch
import torch.distributed as dist

from ..._logs.folder import SUFFIX
from ..._logs.format import About, Ending
from . import compat
from .calls import Call
from .stream import Stream
from .writer import Writer

T = TypeVar("T")
_MOST_ROWS = 1 << 14  # in a chunk, which also ends with each step
_OPTIMIZERS = f"{Path(torch.optim.__file__).parent}{os.sep}"
_SECONDS = 5  # for which a chunk may grow, so that a killed run with no optimizer leaves a log too


def rank_and_ranks() -> tuple[int, int] | None:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    rank, ranks = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(ranks)) if rank.isdecimal() and ranks.isdecimal() else None


def _process_name(pid: int) -> str:
    return f"{zlib.crc32(socket.gethostname().encode()):08x}-{pid}"


class Log:
    """It takes the operators of the thread that made it, and of those that join.

    Attributes:
        step: How many optimizer steps have finished.
        is_open: False once it has ended, or the disk has refused it.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.step = 0
        self.is_open = True
        self._attribute = f"_lastbit_log_{uuid4().hex}"
        self._rank = -1
        self.begin_process()

    def begin_process(self) -> None:
        """Also after a fork, when the streams so far are the parent's to write."""
        self._born = time.time_ns()
        self._thread_numbers = count(1)
        self._joined = {get_ident(): 0}
        self._streams: dict[int, Stream] = {}
        self._recording: Stream | None = None  # the last for which autograd made a node
        self._due = time.monotonic() + _SECONDS

    def next_thread(self) -> int:
        return next(self._thread_numbers)

    def join(self, number: int) -> None:
        self._joined[get_ident()] = number

    def leave(self) -> None:
        """At the end of a thread that joined."""
        self._joined.pop(get_ident(), None)
        if stream := self._streams.pop(get_ident(), None):
            self._flush(stream, Ending.FINISHED)

    def has_this_thread(self) -> bool:
        return get_ident() in self._joined

    def stream(self) -> Stream | None:
        """This thread's. One that has not joined is autograd's, or has another log's key switched on."""
        if not self.is_open:
            return None
        if stream := self._streams.get(get_ident()):
            return stream
        if not self.has_this_thread():
            return self._recording if compat.current_node() is not None else None
        process = multiprocessing.current_process()
        birth = [len(compat.process_birth()), *compat.process_birth(), self._born]
        name, parent = _process_name(os.getpid()), _process_name(os.getppid())
        about = About(name, parent, birth, self._joined[get_ident()], process.daemon, str(torch.__version__))
        if not self._streams and multiprocessing.parent_process():
            compat.at_process_end(self.end)
        path = self.folder / f"{name}-{about.thread}-{uuid4().hex[:8]}{SUFFIX}"
        stream = self._streams[get_ident()] = Stream(Writer(path, about), self._attribute)
        stream.step = self.step
        return stream

    def record(self, work: Callable[[], T], calls: Sequence[Call], caller: FrameType | None) -> T:
        """Do the work of some calls."""
        if (stream := self.stream()) is None:
            return work()
        with compat.without_torch_function(), stream.lock:
            place = stream.places.of(caller)
            is_torchs_update = caller is not None and caller.f_code.co_filename.startswith(_OPTIMIZERS)
            stream.calm = (stream.calm or object()) if is_torchs_update else None
            begun = list(map(stream.begin, calls))
        result = work()
        with compat.without_torch_function(), stream.lock:
            for call, pending in zip(calls, begun):  # noqa: B905  (a keyword slows each operator)
                stream.finish(call, pending, place, result)
            if stream.places.note_nodes(place):
                self._recording = stream
        if stream.writer.waiting_rows >= _MOST_ROWS or time.monotonic() > self._due:
            self._flush(stream)
        return result

    def note_memory(self, x: object, entered: bool, caller: FrameType | None) -> None:
        """For a tensor that has just `entered` from NumPy or a list, or else has been allocated."""
        if stream := self.stream():
            with compat.without_torch_function(), stream.lock:
                if entered:
                    stream.note_entry(x, stream.places.of(caller))
                else:
                    stream.note_blank(x)

    def has_missed(self, result: torch.Tensor, args: Sequence[object]) -> bool:
        if (stream := self.stream()) is None:
            return False
        with compat.without_torch_function(), stream.lock:
            return stream.is_unseen(result, args)

    def after_step(self) -> None:
        self.step += 1
        self.flush()

    def flush(self) -> None:
        for stream in self._streams.copy().values():
            self._flush(stream)

    def end(self, ending: Ending = Ending.FINISHED) -> None:
        try:
            for stream in self._streams.copy().values():
                self._flush(stream, ending)
        finally:
            self.is_open = False

    def _flush(self, stream: Stream, ending: Ending = Ending.NONE) -> None:
        if not self.is_open:
            return
        if found := rank_and_ranks():
            self._rank = found[0]
        self._due = time.monotonic() + _SECONDS
        try:
            with stream.lock, compat.untapped():
                stream.writer.flush(stream.step, self._rank, ending)
                stream.step = self.step
                stream.calm = None
        except OSError:
            self.is_open = False  # so that the program can still save its work
            raise
