"""Hashes a tensor's values, on its own device."""

import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache

import torch
from torch import Tensor

from ..._arithmetic.digests import FLOATS, SIZE, axes_of
from ..._engines.cpu.interrupts import defer_signals
from ..._engines.cpu.threads import GRAIN, borrowing
from ..._frameworks.torch import access, gpu_queue
from ..team import TEAM
from . import compat

Digest = bytes | Tensor
"""The bytes of the sums of `_arithmetic/digests.py`, or a tensor on a GPU that will hold them."""
BLANK = bytes(SIZE)


class Layout:
    """Hashes the tensors of one dtype, shape and strides."""

    def __init__(self, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]) -> None:
        name = str(dtype).removeprefix("torch.")
        self.axes = axes_of(shape, strides)
        self.itemsize = dtype.itemsize
        self.bytes = dtype.itemsize * math.prod(shape)
        self.extent = self.bytes and dtype.itemsize * (1 + sum((x.length - 1) * x.stride for x in self.axes))
        self._is_large = self.bytes >= GRAIN
        self._is_float = name in FLOATS
        self._needs_copy = dtype.is_complex or name.startswith("float8")
        self._dtype = name if self._is_float else f"uint{8 * dtype.itemsize}"
        self._hashers: dict[bool, Callable[[int], bytes]] = {}

    def digest(self, x: Tensor, sized: bool) -> Digest:
        """For a plain tensor, whose storage holds all of it. With `sized`, floats get all of a `Digest`'s fields."""
        if self._needs_copy or x.is_neg():
            return _digest_of_copy(x, sized)
        if x.is_cpu:
            return self.on_cpu(x, sized)
        return self.on_gpu(x, sized) if gpu_queue.available(x.device.type) else self._by_way_of_host(x, sized)

    def on_cpu(self, x: Tensor, sized: bool) -> bytes:
        hasher = self._hashers.get(sized) or self._new_hasher(sized)
        if not self._is_large:
            return hasher(x.data_ptr())
        with borrowing(TEAM):
            return hasher(x.data_ptr())

    def _new_hasher(self, sized: bool) -> Callable[[int], bytes]:
        hasher = self._hashers[sized] = _hasher_class()(self._dtype, self.axes, sized and self._is_float)
        return hasher

    def on_gpu(self, x: Tensor, sized: bool) -> Digest:
        from ..._engines.gpu.digests import digest

        try:
            with compat.without_modes(), compat.without_functorch():
                return digest(gpu_queue.Queue(x.device), x, self._dtype, self.axes, sized and self._is_float)
        except gpu_queue.CompileError:
            return self._by_way_of_host(x, sized)

    def _by_way_of_host(self, x: Tensor, sized: bool) -> bytes:
        gpu_queue.warn_of_host("hash", x.dtype, x.device.type)
        with compat.without_modes(), compat.without_functorch():
            copy = x.detach().cpu()
        return layout_of(copy.dtype, copy.shape, copy.stride()).on_cpu(copy, sized)


@cache
def _hasher_class() -> Callable[..., Callable[[int], bytes]]:
    """A launcher that only imports torch need not load Numba, which cannot be imported again if it is cut short."""
    with defer_signals():
        from ..._engines.cpu.digests import Hasher
    return Hasher


layout_of = lru_cache(1 << 14)(Layout)


def _digest_of_copy(x: Tensor, sized: bool) -> Digest:
    """Complex numbers count as pairs of floats, and 8-bit floats as float32s."""
    with compat.without_modes(), compat.without_functorch():
        x = x.detach().resolve_conj().resolve_neg()
        x = torch.view_as_real(x) if x.is_complex() else x.float() if x.itemsize == 1 and x.is_floating_point() else x
    return layout_of(x.dtype, x.shape, x.stride()).digest(x, sized)


def plain_parts(x: Tensor) -> list[Tensor]:
    """The dense tensors that hold the values of `x`, such as a DTensor's shard, or a sparse tensor's indices."""
    if access.is_wrapper(x):
        if hasattr(x, "trigger_wait"):  # the result of a collective, which may still be on its way
            return plain_parts(x.trigger_wait())
        names = x.__tensor_flatten__()[0] if hasattr(x, "__tensor_flatten__") else ()
        return [part for name in names if isinstance(inner := getattr(x, name), Tensor) for part in plain_parts(inner)]
    if x.layout is torch.strided and not (x.is_nested or x.is_quantized):
        return [x]
    with compat.without_modes(), compat.without_functorch():
        return [part for inner in _unpacked(x.detach()) for part in plain_parts(inner)]


def _unpacked(x: Tensor) -> Sequence[Tensor]:
    if x.is_quantized:
        return [x.dequantize()]
    if x.is_nested:
        return x.unbind()
    if x.is_mkldnn:
        return [x.to_dense()]
    x = x.to_sparse_coo().coalesce()
    return x.indices(), x.values()


def fetch(digests: list[Digest]) -> bytes:
    """All their bytes. This waits once for each GPU."""
    waiting: dict[torch.device, dict[int, Tensor]] = {}
    for index, digest in enumerate(digests):
        if not isinstance(digest, bytes):
            waiting.setdefault(digest.device, {})[index] = digest
    for device, some in waiting.items():
        if device.type == "cuda":
            torch.cuda.synchronize(device)  # they may be on any of its streams
        with compat.without_modes(), compat.without_functorch():
            rows = torch.stack(list(some.values())).cpu().numpy()
        for index, row in zip(some, rows, strict=True):
            digests[index] = row.tobytes()
    return b"".join(digests)  # type: ignore[arg-type]  # none is a tensor now
