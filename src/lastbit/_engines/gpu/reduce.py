"""Correctly rounded reductions: queues the passes, and between them any exchanges with other ranks."""

import math
import struct
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from ..._arithmetic.casts.conversion import CastSpec
from ..._arithmetic.formats import FLOAT32, FLOAT64, FLOATS
from ..._arithmetic.summation.compensated_sum import SHORT, first_depth
from ..._arithmetic.summation.statistics import STATISTICS, Total, finish
from . import passes
from .balls import partial_fields
from .compiler import Device, Kernel, Tensor, ceiling
from .elementwise import convert_tensor
from .limbs import Layout
from .passes import Result
from .reading import Walk
from .tiling import PROGRAMS, TILE, Part, one_row_of_squares, readable_dtypes, rows_of
from .triton_ops import ALIGNMENT

# So few programs run all at once on a large GPU, however many registers they take.
FEW_PROGRAMS = 128


class Reduction(NamedTuple):
    name: str  # a key of STATISTICS
    dtype: str
    correction: float = 0

    @property
    def result(self) -> Result:
        return Result(STATISTICS[self.name], FLOATS[self.dtype])

    @property
    def correction_code(self) -> int:
        return int(struct.unpack("Q", struct.pack("d", self.correction))[0]) if self.correction else 0

    def depth(self, walk: Walk, length: int) -> int:
        """A GPU has no second fast pass, so it goes deeper at once where ties or cancellation are common."""
        cancels = walk.term in ("sum", "product") and length > 4096 and self.dtype == "float32"
        deeper = cancels or (walk.term != "square" and length <= SHORT)
        return first_depth(walk.widest == FLOAT64, FLOATS[self.dtype]) + deeper


def of_nothing(device: Device, name: str, shape: Sequence[int], dtype: str) -> Tensor:
    values = device.empty(shape, "float32").fill_(math.nan if finish(STATISTICS[name], [Total()], 0).nan else 0.0)
    return convert_tensor(device, CastSpec(FLOAT32, FLOATS[dtype]), values, dtype)


class Reducer:
    """A statistic over some axes of inputs of one shape, with a result of another."""

    def __init__(self, reduction: Reduction, axes: tuple[int, ...], shape: Sequence[int]) -> None:
        self._reduction, self._axes, self._shape = reduction, axes, shape
        # Planning would take longer than a small sum. So for each kind of input that needs just a launch, keep that.
        self._launches: dict[Hashable, tuple[Kernel, int, tuple[int, ...]]] = {}

    def __call__(self, device: Device, tensors: Sequence[Tensor]) -> Tensor | None:
        """The result, or None if there is no kernel for it. A second tensor is the other factor, or else a mask."""
        reduction, x = self._reduction, tensors[0]
        address = x.data_ptr()
        kind = x.dtype, x.stride(), address % ALIGNMENT, len(tensors)
        if known := self._launches.get(kind):
            out = device.empty(self._shape, reduction.dtype)
            device.launch(known[0], known[1], out.data_ptr(), 0, 0, address, *known[2])
            return out
        term = STATISTICS[reduction.name].term
        dtypes = readable_dtypes(device, term, tensors)
        if dtypes is None or reduction.dtype not in FLOATS or x.shape != tensors[-1].shape:
            return None
        if not x.numel():
            return of_nothing(device, reduction.name, self._shape, reduction.dtype)
        out, part = device.empty(self._shape, reduction.dtype), rows_of(device, term, tensors, dtypes, self._axes)
        only = run_passes(device, reduction, part, out.numel(), out.data_ptr())
        if only and len(tensors) == 1 and term != "moments" and part.words[0] == address:
            self._launches[kind] = only, part.programs, part.words[1:]
        return out


def run_passes(device: Device, reduction: Reduction, part: Part, rows: int, out: int) -> Kernel | None:
    """Queue all the passes over one input. If one kernel does them all, return it."""
    (walk, programs, segments, words), correction = part, reduction.correction_code
    if segments > 1:
        _in_segments(device, reduction, [part], rows, words[2], out)
        return None
    result, depth = reduction.result, reduction.depth(walk, words[2])
    scratch, _, launched = part.own_cells(device) if walk.term == "moments" else (0, programs, min(programs, PROGRAMS))
    if launched == programs <= FEW_PROGRAMS:
        device.launch(only := passes.both(walk, depth, result), programs, out, correction, scratch, *words)
        return only
    places = out, correction, device.scratch(rows)
    device.launch(passes.fast(walk, depth, result), programs, *places, *words)
    device.launch(passes.exact(walk, result), launched, *places, scratch, programs, launched, *words)
    return None


def joint_norm(device: Device, tensors: Sequence[Tensor], dtype: str) -> Tensor | None:
    """One norm over all the tensors; or None unless all are floats on this device."""
    if (found := one_row_of_squares(device, tensors)) is None:
        return None
    parts, _, count = found
    if not count:
        return of_nothing(device, "norm", (), dtype)
    out = device.empty((), dtype)
    _in_segments(device, Reduction("norm", dtype), parts, 1, count, out.data_ptr())
    return out


def queue_partial_sums(device: Device, part: Part, rows: int, depth: int) -> int:
    """The address of the partial sums of each row's segments, if there are several."""
    if part.segments == 1:
        return 0
    partials = device.scratch(8 * partial_fields("sum", False) * part.segments * rows)
    device.launch(passes.partial_sums(part.walk, depth, True), part.programs, partials, rows, *part.words)
    return partials


class InSegments(NamedTuple):
    """The steps of a reduction whose rows lie in several segments. Each row has `length` elements in all."""

    device: Device
    reduction: Reduction
    layout: Layout
    rows: int
    length: int

    @property
    def partial_words(self) -> int:
        """For one segment of all the rows."""
        return self.rows * partial_fields(self.reduction.result.statistic.term, self.layout.masked)

    def _over_rows(self) -> tuple[tuple[int, int], int]:
        height = 1 if self.rows <= 1024 else 32
        return (height, TILE // height), ceiling(self.rows, height)

    def add_up(self, parts: Sequence[Part], partials: int, centred: bool = True) -> None:
        for walk, programs, segments, words in parts:
            kernel = passes.partial_sums(walk, self.reduction.depth(walk, self.length), centred)
            self.device.launch(kernel, programs, partials, self.rows, *words)
            partials += 8 * segments * self.partial_words

    def condense(self, partials: int, segments: int, out: int) -> None:
        shape, programs = self._over_rows()
        kernel = passes.condense(self.reduction.result.statistic.term, self.layout.masked, shape)
        self.device.launch(kernel, programs, partials, segments, self.rows, out)

    def merge(self, partials: int, segments: int, out: int, doubts: int, cells: int) -> None:
        (shape, programs), words = self._over_rows(), (self.rows, self.length, self.reduction.correction_code)
        kernel = passes.merge(self.reduction.result, self.layout, shape)
        self.device.launch(kernel, programs, partials, segments, *words, out, doubts, cells)

    def add_up_exactly(self, parts: Sequence[Part], doubts: int, cells: int) -> None:
        for walk, programs, _, words in parts:
            self.device.launch(passes.exact_sums(walk, self.layout), programs, cells, doubts, *words)

    def finish(self, out: int, doubts: int, cells: int) -> None:
        (shape, programs), words = self._over_rows(), (self.rows, self.length, self.reduction.correction_code)
        self.device.launch(
            passes.finish(self.reduction.result, self.layout, shape), programs, *words, out, doubts, cells
        )


def _in_segments(device: Device, reduction: Reduction, parts: Sequence[Part], rows: int, count: int, out: int) -> None:
    walk, segments = parts[0].walk, sum(part.segments for part in parts)
    layout = Layout.of(walk.term, *(part.walk.widest for part in parts), masked=walk.masked)
    steps = InSegments(device, reduction, layout, rows, count)
    partial_bytes, cell_bytes = 8 * segments * steps.partial_words, 8 * layout.size * rows
    partials = device.scratch(partial_bytes + cell_bytes + rows)
    cells, doubts = partials + partial_bytes, partials + partial_bytes + cell_bytes
    steps.add_up(parts, partials)
    steps.merge(partials, segments, out, doubts, cells)
    steps.add_up_exactly(parts, doubts, cells)
    steps.finish(out, doubts, cells)
