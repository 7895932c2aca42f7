"""Operators that need not gather a cut axis, though they work across it. Each may return NotImplemented.

They run with the mode off, and take the dispatcher, the mesh, and the operator's arguments by name.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import Shard

from ...._frameworks.torch import dtensor_operations
from ...._frameworks.torch.dtensor_layout import with_axis
from ...._operations.base import Operation
from ...._operations.products import Product
from ...._operations.reductions import Reduce
from .. import compat as mode_compat
from ..arguments import is_ordinary_float
from ..compat import Mode
from ..operators import losses
from ..operators.common import axes_of, dtype_name, positive_zeros
from . import compat
from .axes import PRODUCTS
from .layouts import WHOLE, Layout, is_cut
from .moves import moved

Given = dict[str, Any]
SHORTCUTS: dict[str, Callable[[Mode, Any, Given], Any]] = {}
# What a rank sends each other one for an unrounded sum.
_SUM_BYTES = 24
# Merging sums takes as long to begin as sending this much does.
_START_BYTES = 1 << 19


def _cutting(x: Layout, axes: Sequence[int]) -> list[int]:
    """The dimensions of the mesh that cut these axes."""
    wanted = {axis % len(x.shape) for axis in axes}
    return [dimension for dimension, cut in enumerate(x.placements) if is_cut(cut) and cut.dim in wanted]


def _part(x: Tensor, target: Layout, mode: Mode) -> Tensor:
    return moved(compat.local(x), Layout.of(x, target.mesh), target, mode)


def _whole(x: Tensor, mesh: Any, mode: Mode) -> Tensor:
    return _part(x, Layout.of(x, mesh).whole(), mode)


def _dense(mesh: Any, placements: Sequence[Any], shape: Sequence[int]) -> Layout:
    return Layout.of(torch.empty(shape, device="meta"), mesh).placed(placements)


# Sums, where the ranks' unrounded sums are smaller than their terms


def _merged(operation: Operation, mesh: Any, tensors: list[Tensor], cutting: list[int], results: int) -> Any:
    layouts = [Layout.of(x, mesh) for x in tensors]
    ranks = math.prod(map(mesh.size, cutting))
    if ranks == 1 or _START_BYTES + _SUM_BYTES * results * ranks >= sum(x.nbytes for x in tensors):
        return NotImplemented
    if not all(map(is_ordinary_float, tensors)) or any(p.is_partial() for x in layouts for p in x.placements):
        return NotImplemented
    total = dtensor_operations.apply(operation, *map(Layout.wrap, layouts, map(compat.local, tensors)))
    return Layout.of(total, mesh).wrap(positive_zeros(compat.local(total)))


def _reduction(name: str, mode: Mode, mesh: Any, given: Given) -> Any:
    x = given["self"]
    dtype = given.get("dtype") or x.dtype
    widens = dtype is x.dtype or (dtype.is_floating_point and dtype.itemsize > x.itemsize)
    if not (widens and x.ndim and given.get("ord", 2) == 2):
        return NotImplemented
    axes = axes_of(x, given.get("dim"))
    operation = Reduce(dtype_name(dtype), name, axes, given.get("keepdim", False))
    results = math.prod(length for axis, length in enumerate(x.shape, -x.ndim) if axis not in axes)
    return _merged(operation, mesh, [x], _cutting(Layout.of(x, mesh), axes), results)


SHORTCUTS["sum"] = partial(_reduction, "sum")
SHORTCUTS["mean"] = partial(_reduction, "mean")
SHORTCUTS["linalg_vector_norm"] = partial(_reduction, "norm")


def _product(mode: Mode, mesh: Any, x: Tensor, y: Tensor) -> Any:
    """For few rows, as in generating text, this spares the weights a journey."""
    if (x.ndim, y.ndim) != (2, 2) or x.shape[1] != y.shape[0] or x.dtype is not y.dtype:
        return NotImplemented
    cutting = _cutting(Layout.of(x, mesh), [1])
    if cutting != _cutting(Layout.of(y, mesh), [0]):
        return NotImplemented
    return _merged(Product(dtype_name(x.dtype), *PRODUCTS["mm"]), mesh, [x, y], cutting, x.shape[0] * y.shape[1])


def _multiply(mode: Mode, mesh: Any, given: Given) -> Any:
    return NotImplemented if "out_dtype" in given else _product(mode, mesh, given["self"], given["mat2"])


def _linear(mode: Mode, mesh: Any, given: Given) -> Any:
    """The mode rounds the product before it adds the bias."""
    bias, x = given["self"], given["mat1"]
    if "out_dtype" in given or (given["alpha"], given["beta"]) != (1, 1) or bias.dtype is not x.dtype:
        return NotImplemented
    product = _product(mode, mesh, x, given["mat2"])
    return product if product is NotImplemented else mode_compat.call_in(mode, product.add_, (bias,), {})


SHORTCUTS["mm"] = _multiply
SHORTCUTS["addmm"] = _linear


# Choosing values along a cut axis


def _own_places(x: Layout, axis: int, indices: Tensor) -> Tensor:
    """Where each index lies in this rank's part, or −1. Every rank refuses one that is out of range."""
    own = x.indices(axis).to(indices.device)
    places = own.new_full([x.shape[axis]], -1)
    places[own] = torch.arange(len(own), device=own.device)
    return torch.embedding(places[:, None], indices)[..., 0]


def _from_their_owners(values: Tensor, mesh: Any, cutting: list[int]) -> Tensor:
    """One rank has each value, and the others have zero bits. So a sum of bytes only moves them."""
    for dimension in cutting if values.numel() else ():
        dist.all_reduce(values.view(-1).view(torch.uint8), group=mesh.get_group(dimension))
    return values


def _embedding(mode: Mode, mesh: Any, given: Given) -> Any:
    table, ids = Layout.of(given["weight"], mesh), Layout.of(given["indices"], mesh)
    if len(table.shape) != 2 or not (cutting := _cutting(table, [0])):
        return NotImplemented
    table = table.summed()
    rows = _part(given["weight"], table, mode)
    places = _own_places(table, 0, _whole(given["indices"], mesh, mode))
    values = rows.new_zeros(*places.shape, rows.shape[1])
    values[places >= 0] = rows[places[places >= 0]]

    by_features = _cutting(table, [1])
    found = [with_axis(cut, places.ndim) if i in by_features else WHOLE for i, cut in enumerate(table.placements)]
    wanted = [
        cut if is_cut(cut) and i not in cutting + by_features else found[i] for i, cut in enumerate(ids.placements)
    ]
    result = _dense(mesh, found, [*places.shape, table.shape[1]])
    final = result.placed(wanted)
    return final.wrap(moved(_from_their_owners(values, mesh, cutting), result, final, mode))


SHORTCUTS["embedding"] = _embedding


class _Targets:
    """Those of a negative log-likelihood, whole, and where they lie among this rank's part of the classes."""

    def __init__(self, mode: Mode, mesh: Any, given: Given) -> None:
        x, weight = given["self"], given["weight"]
        weight = None if weight is None else _whole(weight, mesh, mode)
        self.classes = losses.classes_of(x, _whole(given["target"], mesh, mode), weight, given["ignore_index"])
        self.axis = self.classes.axis
        layout = Layout.of(x, mesh)
        self.layout = layout.summed()
        self.cutting = _cutting(layout, [self.axis])
        # That of one value for each target.
        self.rows = _dense(
            mesh,
            [WHOLE if i in self.cutting else cut for i, cut in enumerate(self.layout.placements)],
            self.classes.indices.shape,
        )
        places = _own_places(self.layout, self.axis, self.classes.indices)
        self.places = moved(places, self.rows.whole(), self.rows, mode)


def _likelihood(mode: Mode, mesh: Any, given: Given) -> Any:
    targets = _Targets(mode, mesh, given)
    x = _part(given["self"], targets.layout, mode)
    chosen = x.new_zeros(targets.places.shape)
    if x.numel():
        chosen.copy_(x.gather(targets.axis, targets.places.clamp(min=0))).masked_fill_(targets.places < 0, 0)
    chosen = moved(_from_their_owners(chosen, mesh, targets.cutting), targets.rows, targets.rows.whole(), mode)
    loss, total = losses.likelihood(chosen, targets.classes, given["reduction"])

    whole = Layout.of(loss, mesh)
    rows = [
        Shard(cut.dim - (cut.dim > targets.axis)) if type(cut) is Shard else WHOLE for cut in targets.rows.placements
    ]
    final = whole.placed(rows) if loss.ndim else whole
    return final.wrap(moved(loss, whole, final, mode)), Layout.of(total, mesh).wrap(total)


def _likelihood_backward(mode: Mode, mesh: Any, given: Given) -> Any:
    targets = _Targets(mode, mesh, given)
    x = given["self"]
    gradient, total = (_whole(given[name], mesh, mode) for name in ("grad_output", "total_weight"))
    slopes = losses.likelihood_slopes(gradient, targets.classes, given["reduction"], total, x.dtype)
    slopes = moved(slopes, targets.rows.whole(), targets.rows, mode).masked_fill(targets.places < 0, 0)
    result = _dense(mesh, targets.layout.placements, x.shape)
    part = slopes.new_zeros(result.local_shape)
    return result.wrap(part.scatter_(targets.axis, targets.places.clamp(min=0), slopes) if part.numel() else part)


SHORTCUTS["nll_loss_forward"] = SHORTCUTS["nll_loss2d_forward"] = _likelihood
SHORTCUTS["nll_loss_backward"] = SHORTCUTS["nll_loss2d_backward"] = _likelihood_backward


def _pack(mode: Mode, mesh: Any, given: Given) -> tuple[Tensor, Tensor]:
    """The batch sizes stay a plain tensor, since torch reads their memory."""
    tensors = [_whole(given[name], mesh, mode) for name in ("input", "lengths")]
    values, sizes = torch.ops.aten._pack_padded_sequence(*tensors, given["batch_first"])
    return Layout.of(values, mesh).wrap(values), sizes


SHORTCUTS["_pack_padded_sequence"] = _pack
