"""Random numbers for DTensors. They are those that the mesh's first rank would draw for the whole tensor."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import compat as mode_compat
from ..operators.random import SHARING, Part, Sharing
from ..settings import Patch
from . import compat
from .layouts import Layout, is_cut


def _first_ranks_key(mesh: Any, key: int) -> int:
    """Each rank has drawn one, so that generators which were in step stay so."""
    word = torch.tensor([key - 2**63], device=mesh.device_type)
    for dimension in range(mesh.ndim):
        dist.broadcast(word, group=mesh.get_group(dimension), group_src=0)
    return int(word) + 2**63


class Shared:
    """In its block, the ranks of a mesh draw with one key. Given a layout, a fill is that of this rank's part."""

    def __init__(self, mesh: Any, layout: Layout | None = None) -> None:
        part = None
        if layout and any(map(is_cut, layout.placements)):
            part = Part(layout.shape, [layout.indices(axis) for axis in range(len(layout.shape))])
        self._sharing = Sharing(partial(_first_ranks_key, mesh), part)

    def __enter__(self) -> None:
        self._token = SHARING.set(self._sharing)

    def __exit__(self, *_: object) -> None:
        SHARING.reset(self._token)


_FILLS: dict[Callable[..., Tensor], Callable[[Tensor], Tensor]] = {
    torch.rand: Tensor.uniform_,
    torch.randn: Tensor.normal_,
}


def _making(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """torch would call its factory for each part alone."""

    @wraps(make)
    def make_as_a_whole(factory: Callable[..., Tensor], size: torch.Size, **options: Any) -> Tensor:
        if mode_compat.current_block() is None or factory not in (*_FILLS, torch.linspace, torch.logspace):
            return make(factory, size, **options)
        ends = {name: options.pop(name) for name in ("start", "end", "base") if name in options}
        x = make(torch.empty, size, **options)
        with torch.no_grad():
            if factory in _FILLS:
                return _FILLS[factory](x)
            values = factory(**ends, steps=size[0], dtype=x.dtype, device=x.device)
            return x.copy_(Layout.of(values, x.device_mesh).wrap(values))  # type: ignore[attr-defined]

    return make_as_a_whole


WHILE_ON = [Patch(*compat.FACTORY, _making)]
