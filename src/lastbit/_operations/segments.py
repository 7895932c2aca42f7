"""Segment sums, and the gather that is their transpose. Each is the other's gradient."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from .._arithmetic.formats import INTEGERS
from .._engines.array.reduction_ops import ReductionOps
from .._engines.cpu.float_mode import ieee_mode
from . import lowered_reductions
from .base import Math, Operation, Shape, kernel
from .reductions import in_integer_dtype
from .splitting import Split

if TYPE_CHECKING:
    from .._engines.cpu.partial_segments import PartialSegments
    from .._engines.gpu.compiler import Device, Tensor

# A batch is copied into one matrix, about this many elements at a time.
_BATCH_ELEMENTS = 1 << 20


@cache
def _engine() -> ModuleType:
    from .._engines.cpu import segment_sums

    return segment_sums


@dataclass(frozen=True)
class _ByIds(Operation):
    """A linear function of an array, whose rows are chosen by a vector of ids. Any other axes of the ids are a batch.

    Attributes:
        segments: The ids are less than this.
        axis: The axis of the rows.
    """

    segments: int
    axis: int

    faster_on_host = True

    @property
    def title(self) -> str:
        return "segment_sum"

    @property
    def linear(self) -> bool:
        return True

    @property
    def index_inputs(self) -> tuple[int, ...]:
        return (1,)

    def lowers(self, *dtypes: str) -> bool:
        return self.segments > 0 and lowered_reductions.takes(self.dtype, dtypes[:1])

    def check_indices(self, indices: np.ndarray) -> None:
        self._flat_ids(indices)

    def _with_rows(self, entries: Sequence[Any], rows: Any) -> tuple[Any, ...]:
        """A value for each axis, with that of the rows replaced."""
        return tuple(rows if axis == self.axis else entry for axis, entry in enumerate(entries, -len(entries)))

    def _labels(self, rank: int) -> tuple[Sequence[Any], Sequence[Any], Sequence[Any]]:
        """Of the members, of their ids, and of the segments."""
        labels = range(-rank, 0)
        return labels, range(-rank, self.axis + 1), self._with_rows(labels, None)

    def _flat_ids(self, ids: np.ndarray) -> np.ndarray:
        """The checked ids as contiguous int64s, with each item of a batch given segments of its own."""
        flat = np.ascontiguousarray(ids, np.int64)
        if flat.size and np.maximum.reduce(flat.view(np.uint64), None) >= self.segments:
            self._refuse(ids)
        if ids.ndim == 1:
            return flat
        items = math.prod(ids.shape[:-1])
        return (flat.reshape(items, ids.shape[-1]) + self.segments * np.arange(items)[:, None]).ravel()

    def _refuse(self, ids: np.ndarray) -> NoReturn:
        wrong = ids[(ids < 0) | (ids >= self.segments)]
        raise ValueError(
            f"segment_ids must be at least 0 and less than num_segments={self.segments}, but {wrong[0]} is among them"
            f"{f', with {len(wrong) - 1} more out of range' * (len(wrong) > 1)}; raise num_segments, or drop those rows"
        )

    def _as_matrix(self, x: np.ndarray) -> np.ndarray:
        rows = x.ndim + self.axis + 1
        return x.reshape(math.prod(x.shape[:rows]), math.prod(x.shape[rows:]))

    def jvp(self, xp: Math, inputs: Sequence[Any], tangents: Sequence[Any]) -> Any:
        return xp.apply(self, tangents[0], inputs[1])


@dataclass(frozen=True)
class SegmentSum(_ByIds, stored_name="segment_sum"):
    """For each id, the sum of the rows that have it."""

    def shapes(self, *inputs: Shape) -> Sequence[Shape]:
        return [self._with_rows(inputs[0], self.segments)]

    def _check_shapes(self, data: Shape, ids: Shape) -> None:
        """Some lengths are known only when a graph runs."""
        if data[: len(ids)] != ids:
            raise ValueError(mismatch(data[self.axis :], ids[-1:]))

    @kernel("cuda")
    def run_on_gpu(self, device: "Device", x: "Tensor", ids: "Tensor") -> "Tensor | None":
        from .._engines.gpu.segment_sums import sum_segments

        self._check_shapes(tuple(x.shape), tuple(ids.shape))
        shape = self.shapes(tuple(x.shape))[0]
        return sum_segments(device, x, ids, self.segments, self.dtype, shape, lambda: self._refuse(ids.cpu().numpy()))

    @kernel("array")
    def lower(self, ops: ReductionOps, x: Any, ids: Any) -> Any:
        return lowered_reductions.segment_sum(ops, x, ids, self.segments, self.axis, self.dtype)

    @kernel("cpu")
    def run(self, x: np.ndarray, ids: np.ndarray) -> np.ndarray:
        self._check_shapes(x.shape, ids.shape)
        if ids.ndim > 1 and x.size > _BATCH_ELEMENTS:
            out, step = np.empty(self.shapes(x.shape)[0], self.dtype), _BATCH_ELEMENTS * len(x) // x.size
            for start in range(0, len(x), max(step, 1)):
                items = slice(start, start + step) if step else start
                out[items] = self.run(x[items], ids[items])
            return out
        return self._sum(self._real_matrix(x), self._flat_ids(ids), self.shapes(x.shape)[0])

    def _real_matrix(self, x: np.ndarray) -> np.ndarray:
        matrix = self._as_matrix(x)
        return np.ascontiguousarray(matrix).view(x.real.dtype) if x.dtype.kind == "c" else matrix

    def _sum(self, x: np.ndarray, ids: np.ndarray, shape: Shape) -> np.ndarray:
        dtype, segments = np.dtype(self.dtype), math.prod(shape[: len(shape) + self.axis + 1])
        if self.dtype in INTEGERS:
            return in_integer_dtype(_whole_sums(x, ids, segments), self.dtype).reshape(shape)
        if dtype.kind == "c":
            return _engine().sum_segments(x, ids, segments, np.finfo(dtype).dtype).view(dtype).reshape(shape)
        return _engine().sum_segments(x, ids, segments, dtype).reshape(shape)

    def vjp(self, xp: Math, inputs: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        rows = xp.apply(Gather(self.dtype, self.segments, self.axis), xp.astype(cotangents[0], self.dtype), inputs[1])
        return [xp.broadcast(xp.astype(rows, xp.dtype(inputs[0]).name), inputs[0]), None]

    def split(self, *ranks: int) -> Split:
        members, ids, segments = self._labels(ranks[0])
        return Split([members, ids], [segments])

    def partial(self, *pieces: np.ndarray, rough: bool = False) -> "PartialSegments":
        from .._engines.cpu.partial_segments import PartialSegments

        x, ids = pieces
        self._check_shapes(x.shape, ids.shape)
        return PartialSegments.of(self._real_matrix(x), self._flat_ids(ids), self.shapes(x.shape)[0])

    def finish(self, partial: "PartialSegments") -> np.ndarray:
        with ieee_mode():
            return self._sum(partial.terms, partial.ids, partial.shape)


@dataclass(frozen=True)
class Gather(_ByIds, stored_name="gather"):
    """For each id, the row of that number. The rows have the operation's dtype already."""

    def shapes(self, *inputs: Shape) -> Sequence[Shape]:
        return [self._with_rows(inputs[0], inputs[1][-1])]

    @kernel("cuda")
    def run_on_gpu(self, device: "Device", x: "Tensor", ids: "Tensor") -> "Tensor":
        from .._engines.gpu.segment_sums import gather_rows

        return gather_rows(device, x, ids, self.segments).reshape(self.shapes(tuple(x.shape), tuple(ids.shape))[0])

    @kernel("array")
    def lower(self, ops: ReductionOps, x: Any, ids: Any) -> Any:
        return lowered_reductions.gather(ops, x, ids, self.segments, self.axis, self.dtype)

    @kernel("cpu")
    def run(self, x: np.ndarray, ids: np.ndarray) -> np.ndarray:
        rows, flat = self._as_matrix(np.asarray(x, self.dtype)), self._flat_ids(ids)
        taken = rows.take(flat, 0) if rows.flags.c_contiguous else np.ascontiguousarray(rows[flat])  # take would copy
        return taken.reshape(self.shapes(x.shape, ids.shape)[0])

    def jvp(self, xp: Math, inputs: Sequence[Any], tangents: Sequence[Any]) -> Any:
        return xp.apply(self, xp.astype(tangents[0], self.dtype), inputs[1])

    def vjp(self, xp: Math, inputs: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        sums = xp.apply(SegmentSum(self.dtype, self.segments, self.axis), cotangents[0], inputs[1])
        return [xp.broadcast(sums, inputs[0]), None]

    def split(self, *ranks: int) -> Split:
        members, ids, segments = self._labels(ranks[0])
        return Split([segments, ids], [members])


def mismatch(data: Shape, ids: Shape) -> str:
    return (
        f"segment_ids has shape {ids}, but data of shape {data} needs one id for each row, in shape {data[:1]}; "
        "flatten the ids, and the axes of data that they cover"
    )


def _whole_sums(x: np.ndarray, ids: np.ndarray, segments: int) -> np.ndarray:
    """The exact sums of integers, or of floats that are whole."""
    bound = max(-int(x.min()), int(x.max())) * len(x) if x.size else 0
    if bound < 1 << 53:
        return _engine().sum_segments(x, ids, segments, np.dtype(np.float64)).astype(np.int64)
    terms = x.astype(np.int64) if bound < 1 << 63 else np.frompyfunc(int, 1, 1)(x)
    sums = np.zeros((segments, x.shape[1]), terms.dtype)
    np.add.at(sums, ids, terms)
    return sums
