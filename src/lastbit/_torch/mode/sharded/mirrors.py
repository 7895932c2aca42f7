"""Keeps a view in step with its DTensor, where the view had to be taken of a gathered copy.

`weight[3].zero_()` takes such a view if the rows are cut. The copy is a mirror: a write to either side reaches
the other.
"""

from dataclasses import dataclass
from weakref import WeakKeyDictionary, ref

import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage

from ..compat import Mode
from .layouts import Layout
from .moves import moved


@dataclass(frozen=True, eq=False)
class _Mirror:
    """It holds its source, but does not keep the copy's memory alive."""

    source: Tensor
    source_layout: Layout
    layout: Layout
    memory: ref[UntypedStorage]
    strides: tuple[int, ...]

    def copy(self) -> Tensor:
        return self.source.new_empty(0).set_(self.memory(), 0, self.layout.local_shape, self.strides)  # type: ignore[arg-type]

    def refresh(self, mode: Mode) -> None:
        self.copy().copy_(moved(self.source, self.source_layout, self.layout, mode))


@dataclass
class _Copies:
    """The memory of each mirror that has been made of a source, on one mesh. Most have been freed."""

    layout: Layout
    memories: list[ref[UntypedStorage]]


_BY_COPY: WeakKeyDictionary[UntypedStorage, _Mirror] = WeakKeyDictionary()
_BY_SOURCE: WeakKeyDictionary[UntypedStorage, _Copies] = WeakKeyDictionary()
# A source that is never written forgets its freed mirrors when it has this many.
_MOST = 1 << 10


def note(copy: Tensor, layout: Layout, source: Tensor, source_layout: Layout) -> None:
    memory = ref(copy.untyped_storage())
    _BY_COPY[copy.untyped_storage()] = _Mirror(source, source_layout, layout, memory, copy.stride())
    copies = _BY_SOURCE.setdefault(source.untyped_storage(), _Copies(layout, []))
    copies.memories.append(memory)
    if len(copies.memories) % _MOST == 0:
        _alive(copies)


def before_write(part: Tensor, mode: Mode) -> None:
    """All of a mirror is written back, so it must first take in any write that went around the DTensor."""
    if _BY_COPY and (mirror := _BY_COPY.get(part.untyped_storage())):
        before_write(mirror.source, mode)
        mirror.refresh(mode)


def after_write(part: Tensor, mode: Mode) -> None:
    if not _BY_SOURCE:
        return
    if mirror := _BY_COPY.get(part.untyped_storage()):
        mirror.source.copy_(moved(mirror.copy(), mirror.layout, mirror.source_layout, mode))
        after_write(mirror.source, mode)
    else:
        _refresh_copies(part, mode)


def _refresh_copies(source: Tensor, mode: Mode) -> None:
    copies = _BY_SOURCE.get(source.untyped_storage())
    for memory in _alive(copies) if copies else ():
        mirror = _BY_COPY[memory]
        mirror.refresh(mode)
        _refresh_copies(mirror.copy(), mode)


def _alive(copies: _Copies) -> list[UntypedStorage]:
    """Those that every rank still has. Each rank's garbage collector has its own timing, so they ask each other."""
    if not copies.memories:
        return []
    held = [memory() for memory in copies.memories]
    mesh = copies.layout.mesh
    flags = torch.tensor([memory is not None for memory in held], dtype=torch.uint8, device=mesh.device_type)
    for dimension in range(mesh.ndim):
        dist.all_reduce(flags, dist.ReduceOp.MIN, mesh.get_group(dimension))
    alive = [memory for memory, flag in zip(held, flags.tolist(), strict=True) if flag and memory is not None]
    copies.memories = list(map(ref, alive))
    return alive
