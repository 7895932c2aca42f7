"""Launches the GPU engine's kernels. Work goes on the current stream, and the host seldom waits for it."""

import math
import sys
import warnings
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from itertools import groupby, pairwise
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from . import memory

if TYPE_CHECKING:
    from ..._engines.gpu.compiler import Kernel

_TIMED_RUNS = 3


@cache
def available(device_type: str) -> bool:
    """Whether the GPU engine can serve this type of device. torch calls AMD's GPUs "cuda" too."""
    if device_type != "cuda" or torch.version.hip or find_spec("triton") is None:
        return False
    try:
        import_module("lastbit._engines.gpu.compiler")
    except Exception as error:  # a Triton that does not fit this torch or machine can fail in any way
        _warn_of_triton(repr(error))
        return False
    return True


@cache
def _warn_of_triton(cause: str) -> None:
    warnings.warn(
        f"Triton cannot build lastbit's GPU kernels here, so tensors are copied to the host and back, which is slower "
        f"but gives the same bits; it needs a C compiler, and the version that torch asks for. It said: {cause}",
        stacklevel=2,
    )


@cache
def warn_of_host(name: str, dtype: Any, device_type: str) -> None:
    remedy = "`pip install triton`" if sys.platform == "linux" else "Triton, which is made for Linux alone"
    advice = f"; the kernels for NVIDIA GPUs need {remedy}" * (find_spec("triton") is None)
    warnings.warn(
        f"lastbit has no {device_type} kernel for this {name} of {dtype}, so each call copies its tensors to the host "
        f"and back, which is slower but gives the same bits{advice}",
        stacklevel=2,
    )


class CompileError(Exception):
    """Triton could not build a kernel."""


@cache
def _load_kernel(kernel: "Kernel", index: int) -> Any:
    """The kernel loaded on one GPU, or else a string that says why not."""
    try:
        compiled = kernel.compile()
        compiled[1, 1, 1]  # builds its launcher, with the C compiler, and loads it
    except Exception as error:  # Triton passes on whatever its tools raise
        return repr(error)
    return compiled


@cache
def _generation(index: int) -> int:
    return torch.cuda.get_device_capability(index)[0]


def can_compile(device: Any) -> bool:
    """Whether Triton builds a small kernel for this device."""
    if not available(device.type):
        return False
    from ..._engines.gpu.tables import write_words

    try:
        write_words(Queue(device), [0])
    except CompileError:
        return False
    return True


class Queue:
    """The engine's `Device`. torch reuses freed memory in the stream's order, so it need last only until launch."""

    def __init__(self, device: Any, deferred: bool = False, on_trial: bool = False) -> None:
        """If `deferred`, launches wait for `flush`, so that none has written if another fails to compile.
        If `on_trial`, such a failure gives no warning, as there is another way."""
        self.device = device
        self._deferred = deferred
        self._on_trial = on_trial
        self._held: list[Any] = []
        self._waiting: list[Callable[[], None]] = []

    def launch(self, kernel: "Kernel", programs: int, *words: int) -> None:
        with torch.cuda.device(self.device.index):
            compiled = _load_kernel(kernel, self.device.index)
            if isinstance(compiled, str):
                if not self._on_trial:
                    _warn_of_triton(compiled)
                raise CompileError
            if self._deferred:
                self._waiting.append(partial(compiled[programs, 1, 1], *words))
            else:
                compiled[programs, 1, 1](*words)

    def flush(self) -> None:
        while self._waiting:
            with torch.cuda.device(self.device.index):
                self._waiting.pop(0)()

    def hold(self, x: Any) -> int:
        if x.device != self.device or not x.is_contiguous():
            x = x.detach().to(self.device).contiguous()
        self._held.append(x)
        return x.data_ptr()

    def empty(self, shape: Sequence[int], dtype: str) -> Any:
        return torch.empty(shape, dtype=getattr(torch, dtype), device=self.device)

    def dtype(self, x: Any) -> str | None:
        return str(x.dtype).removeprefix("torch.") if x.device == self.device else None

    def keep(self, tensors: Sequence[Any]) -> None:
        self._held += tensors

    def by_dtype(self, tensors: Sequence[Any]) -> dict[str | None, list[Any]]:
        groups: dict[str | None, list[Any]] = defaultdict(list)
        for _, run in groupby(tensors, attrgetter("dtype", "device")):
            alike = list(run)
            groups[self.dtype(alike[0])] += alike
        return groups

    def scratch(self, size: int) -> int:
        return self.hold(torch.empty(size, dtype=torch.uint8, device=self.device))

    def generation(self) -> int:
        return _generation(self.device.index)

    def capturing(self) -> bool:
        """Whether launches are going into a CUDA graph."""
        if self.device.type != "cuda" or not torch.cuda.is_initialized():
            return False
        with torch.cuda.device(self.device.index):
            return bool(torch.cuda.is_current_stream_capturing())

    def time(self, job: Callable[["Queue"], None]) -> float:
        """In milliseconds. Each run has its own queue, so that its workspace is freed at once."""
        stream = torch.cuda.current_stream(self.device)
        events = [torch.cuda.Event(enable_timing=True) for _ in range(1 + _TIMED_RUNS)]
        try:
            for event in events:
                job(Queue(self.device, on_trial=True))
                event.record(stream)
        except (CompileError, torch.OutOfMemoryError):
            return math.inf
        events[-1].synchronize()
        return min(start.elapsed_time(end) for start, end in pairwise(events))

    def refuse_capture(self, reason: str, advice: str = "call it outside the graph") -> None:
        if self.capturing():
            raise RuntimeError(f"this lastbit call {reason}, so a CUDA graph cannot capture it; {advice}")

    def settle_on_host(self, doubts: Any, out: Any, inputs: Sequence[Any], on_host: Callable[..., Any]) -> None:
        self.refuse_capture("asks the GPU whether any result is in doubt, as logsumexp and pow do")
        if len(places := doubts.nonzero()[:, 0]):
            found = memory.from_numpy(on_host(*(memory.to_numpy(x[places]) for x in inputs)), self.device)
            out.view(len(doubts), -1).view(torch.uint8)[places] = found.view(len(places), -1).view(torch.uint8)

    def upload(self, words: Sequence[int] | np.ndarray) -> int:
        if self.capturing():  # a copy in the graph would read the host's memory again at each replay
            from ..._engines.gpu.tables import write_words

            return write_words(self, words.tolist() if isinstance(words, np.ndarray) else words)
        data = words if isinstance(words, np.ndarray) else array("Q", words)
        return self.hold(self._copy_in(torch.frombuffer(data, dtype=torch.uint8)))

    def _copy_in(self, table: Any) -> Any:
        from ..._engines.gpu.tables import writer

        with torch.cuda.device(self.device.index):  # now, in the warm-up: a capture may forbid loading a kernel
            _load_kernel(writer(), self.device.index)
        return table.pin_memory().to(self.device, non_blocking=True)
