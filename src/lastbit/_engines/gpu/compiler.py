"""Turns traced source into kernels. Triton compiles each at first use, and keeps it on disk for later processes."""

import linecache
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from hashlib import sha256
from itertools import islice
from typing import Any, Protocol, get_type_hints

import numpy as np
import triton.language as tl

from ..._arithmetic.symbolic import Value
from .triton_compat import Settings, compile_function
from .triton_ops import U64, TritonOps


class Kernel:
    """A function of 64-bit words, addresses included, so that one compilation serves every size."""

    def __init__(self, name: str, body: Callable[..., None]) -> None:
        ops = TritonOps()
        self.parameters = [f"a{index}" for index in range(getattr(body, "words", body.__code__.co_argcount - 1))]
        body(ops, *(ops.assign(f"{parameter}.to(tl.uint64)", U64) for parameter in self.parameters))
        source = ops.source(name, self.parameters)
        self._settings = Settings(ops.warps, ops.most_registers, ops.asserts)
        # Triton reads a function's source through `inspect`, which finds it in this cache.
        file = f"<lastbit {name} {sha256(source.encode()).hexdigest()[:16]}>"
        linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
        namespace = {"tl": tl, "__name__": __name__}
        exec(compile(source, file, "exec"), namespace)
        self.function: Any = namespace[name]

    def compile(self, target: Any = None) -> Any:
        """For the current GPU, or for another, which need not be present."""
        return compile_function(self.function, self.parameters, target, self._settings)


def with_words(body: Callable[..., None], count: int) -> Callable[..., None]:
    """Say how many words a body takes, where its signature does not."""
    vars(body)["words"] = count
    return body


def with_records(body: Callable[..., None]) -> Callable[..., None]:
    """Let a body take named tuples of words, as its annotations say. A launch passes their fields in order."""
    kinds = [kind for name, kind in get_type_hints(body).items() if name not in ("ops", "return")]

    def flat(ops: TritonOps, *words: Value) -> None:
        rest = iter(words)
        body(ops, *(next(rest) if kind is Value else kind(*islice(rest, len(kind._fields))) for kind in kinds))

    return with_words(flat, sum(1 if kind is Value else len(kind._fields) for kind in kinds))


def kernel(build: Callable[..., Callable[..., None]]) -> Callable[..., Kernel]:
    """Turn a function that builds a kernel's body, `body(ops, *words)`, into one that returns the kernel."""
    return cache(lambda *spec: Kernel(f"lastbit_{build.__name__.lstrip('_')}", build(*spec)))


Tensor = Any
"""A framework's array on a GPU, with the methods that torch's have for shapes, strides and addresses."""
OnHost = Callable[..., Any]
"""What gives, from NumPy arrays, the results that a GPU has left in doubt."""


class Device(Protocol):
    """One GPU's queue of work. Only `settle_on_host` and `time` wait for it. Memory lasts until the work is done."""

    device: Hashable  # which GPU it is

    def launch(self, kernel: Kernel, programs: int, *words: int) -> None: ...

    def empty(self, shape: Sequence[int], dtype: str) -> Tensor: ...

    def dtype(self, x: Tensor) -> str | None:
        """The name of a tensor's dtype, if it is on this GPU."""

    def hold(self, x: Tensor) -> int:
        """The address of a tensor, after any copy that it needs to be contiguous on this GPU."""

    def keep(self, tensors: Sequence[Tensor]) -> None:
        """As `hold`, for tensors that are on this GPU and need no copy."""

    def by_dtype(self, tensors: Sequence[Tensor]) -> dict[str | None, list[Tensor]]:
        """The tensors, grouped by what `dtype` says of each."""

    def scratch(self, size: int) -> int:
        """The address of `size` bytes, which hold anything."""

    def upload(self, words: Sequence[int] | np.ndarray) -> int:
        """The address of a copy of some 64-bit words."""

    def generation(self) -> int:
        """The first number of its compute capability."""

    def capturing(self) -> bool:
        """Whether launches are going into a CUDA graph."""

    def time(self, job: Callable[["Device"], None]) -> float:
        """How long some work takes once it is compiled, or infinity if it cannot run. It runs a few times."""

    def refuse_capture(self, reason: str) -> None:
        """Raise if a CUDA graph is being captured. The reason follows the words "this lastbit call"."""

    def settle_on_host(self, doubts: Tensor, out: Tensor, inputs: Sequence[Tensor], on_host: OnHost) -> None:
        """Where a vector of flags is set, replace that row of `out` by what the host makes of those of the inputs."""


def ceiling(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)
