"""Tells cheaply whether tensors still pass the checks that a `Batch` made of some earlier ones.

Those checks ask only about types, layouts, storage and addresses. So no tensor is remembered, and new gradients pass.
Each question is put to all the tensors at once, at about 50 ns for each.
"""

from collections.abc import Sequence
from operator import attrgetter

import numpy as np
from torch import SymInt, Tensor, UntypedStorage

from ..._frameworks.strides import overlapping
from ..._frameworks.torch import access, compat
from ..._frameworks.torch.memory import is_dtensor
from ..tensors import own_part

_SHARDING = attrgetter("placements", "device_mesh", "shape", "dtype")
_NESTED = attrgetter("is_nested")


class Signature:
    """All that the checks depend on, of tensors that have passed them and share no memory."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._types = list(map(type, tensors))
        self._sharded = [index for index, x in enumerate(tensors) if type(x) not in access.PLAIN and is_dtensor(x)]
        self._sharding = self._shardings(tensors)
        parts = self._local_parts(tensors)
        self.usable = set(map(type, parts)) <= set(access.PLAIN)
        if self.usable:
            self._have_layouts = compat.layout_check(parts)
            self._storage = _storage(parts)
            extents = [x.nbytes if x.is_contiguous() else access.extent(x) for x in parts]
            self._extents = np.array(extents, np.uint64)
            self._offsets = np.array([x.storage_offset() * x.itemsize for x in parts], np.uint64)
            self._addresses: list[int] | None = None

    def _shardings(self, tensors: Sequence[Tensor]) -> list[object]:
        return list(map(_SHARDING, map(tensors.__getitem__, self._sharded)))

    def _local_parts(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        if not self._sharded:
            return tensors
        parts = list(tensors)
        for index in self._sharded:
            parts[index] = own_part(parts[index])
        return parts

    def match(self, tensors: Sequence[Tensor]) -> tuple[Sequence[Tensor], np.ndarray] | None:
        """This rank's parts of the tensors and their addresses, if they would pass."""
        if self._sharded and (list(map(type, tensors)) != self._types or self._shardings(tensors) != self._sharding):
            return None
        parts = self._local_parts(tensors)
        try:
            if any(map(_NESTED, parts)) or not self._have_layouts(*parts) or _storage(parts) != self._storage:
                return None
        except AttributeError:  # it is no tensor
            return None
        addresses = list(map(Tensor.data_ptr, parts))
        if addresses != self._addresses:
            starts = np.array(addresses, np.uint64)
            if not self._are_separate(starts):
                return None
            self._addresses, self._starts = addresses, starts
        return parts, self._starts

    def _are_separate(self, starts: np.ndarray) -> bool:
        """Whether each tensor that has elements has memory, and has it to itself."""
        held = self._extents > 0
        ends = np.column_stack([starts, starts + self._extents])[held]
        return bool((starts > self._offsets)[held].all()) and not overlapping(ends.tobytes())


def _storage(tensors: Sequence[Tensor]) -> tuple[list[int], list[int | SymInt]]:
    sizes = map(UntypedStorage.nbytes, map(Tensor.untyped_storage, tensors))
    return list(sizes), list(map(Tensor.storage_offset, tensors))
