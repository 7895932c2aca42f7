"""The route on int8 tensor cores: one exact product of bytes for each modulus. `residues` has the method and its bound.

The host never learns the width. It launches programs for every modulus, and those beyond the width return at once.
"""

from collections.abc import Callable
from functools import partial

from ...._arithmetic.formats import Format
from ...._arithmetic.products import residues
from ...._arithmetic.products.estimates import Estimate
from ...._arithmetic.products.residues import MODULI, WIDTHS, Line
from ...._arithmetic.symbolic import Value
from ..compiler import kernel, with_records
from ..triton_ops import ALIGNMENT, F64, U64, TritonOps
from . import doubts, patterns
from .blocks import Access, Block, Carry, Lines, Results, Segments
from .packing import Headers, Packed, Strip, pack_both
from .route import Route, count_tiles, fullest_tile, round_up
from .schedule import Schedule
from .tiles import Corner, Tile, multiple, turns
from .widths import Sampler, Width, pick

SHAPES = [(128, 256), (64, 64)]
_FINISHED = (4, 128)
_STEPS = 128  # in one turn


class ResidueRoute(Route):
    padding = _STEPS
    passes = WIDTHS[0]
    longest = residues.LONGEST

    def __init__(self, schedule: Schedule, whole: Block) -> None:
        super().__init__(schedule, whole)
        items, rows, columns, _ = self.largest
        self._shape = fullest_tile(self.largest._replace(items=items * self.passes), SHAPES)
        matrices = items * self.most_segments.number
        line_bytes = len(MODULI) * self.most_segments.span
        self._copies = [Packed.allocate(schedule, matrices * n, line_bytes) for n in (rows, columns)]
        self._products = schedule.scratch(matrices * len(MODULI) * rows * round_up(columns, ALIGNMENT))
        self._sampler = Sampler(schedule)

    def tile(self) -> tuple[int, int]:
        return self._shape

    def prepare(self, block: Block) -> None:
        self._sampler.choose_width(block, self.most_segments.span)

    def estimate(self, block: Block, segments: Segments, carry: Carry) -> None:
        pack_both(self.schedule, pack_residues, block, segments, self._copies, self._sampler.width)
        words = *block.out, *segments, *self._copies[0], *self._copies[1], self._products, self._sampler.width
        programs = count_tiles(block.size, self._shape) * segments.number * len(MODULI)
        steps = steps_for(self.schedule.generation)
        self.schedule.launch(byte_products(self._shape, steps), programs, *words)
        self.schedule.launch(join_residues(block.target), count_tiles(block.size, _FINISHED), *words, *carry)

    def settle(self, block: Block) -> None:
        patterns.redo_patterns(self.schedule, block)
        doubts.redo_tiles(self.schedule, block)
        doubts.redo_singles(self.schedule, block)


def steps_for(generation: int) -> int:
    """Those in one `dot`. Only the H100's and B200's tensor cores read shared memory. For the others, Triton loads a
    loop's only `dot` into registers a turn early, with a register for each byte, and spills. So they get two."""
    return _STEPS if generation in (9, 10) else _STEPS // 2


@kernel
def pack_residues(access: Access) -> Callable[..., None]:
    """The copy has shape (items, segments, moduli, lines, span). A header has a `Line`."""

    @with_records
    def body(ops: TritonOps, lines: Lines, segments: Segments, copy: Packed, sign: Value, chosen: Value) -> None:
        strip = Strip(ops, access, lines, segments, sign)
        width = Width(ops, chosen)
        count = width.count()
        norm, unit = strip.measure()
        scale = residues.scale_for(ops, norm, width.limit())
        plane = lines.number * strip.span
        starts = strip.number * len(MODULI) * plane + strip.lines * strip.span

        def write(x: Value, steps: Value, present: Value, left_over: Value) -> list[Value]:
            code, rest = residues.cut(ops, x, scale)
            pieces = residues.pieces_of(ops, code)

            def write_plane(index: int) -> None:
                own = residues.residue(ops, pieces, MODULI[index])
                ops.store(ops.array(copy.address, "uint8", True), starts + steps + plane * index, own, present)

            for index in range(len(MODULI)):
                if index < WIDTHS[0]:
                    write_plane(index)
                else:
                    ops.branch(count > index, partial(write_plane, index))
            return [ops.fma(rest, rest, left_over)]

        [left_over] = strip.scan(write, ops.constant(0, F64, strip.shape))
        strip.write_headers(copy, Line.of(ops, norm, unit, scale, ops.row_sums(left_over)))

    return body


def _product_places(tile: Tile, plane: Value) -> Value:
    """The products have shape (items, segments, moduli, rows, columns), with each row padded to ALIGNMENT."""
    return (plane * tile.out.rows + tile.rows) * _pitch(tile.out) + tile.columns


def _pitch(out: Results) -> Value:
    return turns(out.columns, ALIGNMENT) * ALIGNMENT


def remainders(ops: TritonOps, sums: Value, modulus: Value) -> Value:
    """Of int32 sums up to 2**29 in size, by a modulus from 129 to 256.

    A multiple of the modulus makes them positive, and leaves them under 2**31. The reciprocal is too large by under
    2**-39, so a quotient is too large by under 1/256, and has the right whole part.
    """
    reciprocal = ops.resize((modulus + ((1 << 39) - 1)) / modulus, 32)
    modulus = ops.resize(modulus, 32)
    positive = ops.resize(sums, 32) + (modulus << 22)
    return positive - (ops.multiply_high(positive, reciprocal) >> 7) * modulus


@kernel
def byte_products(shape: tuple[int, int], steps: int) -> Callable[..., None]:
    @with_records
    def body(
        ops: TritonOps, out: Results, segments: Segments, x: Packed, y: Packed, products: Value, chosen: Value
    ) -> None:
        ops.warps = 8 if shape[0] > 64 else 4
        corner = Corner.of(ops, out.rows, out.columns, shape, together=16)
        index = corner.matrix - multiple(corner.matrix, len(MODULI))

        def multiply() -> None:
            rows, columns = ops.iota(*shape)
            tile = Tile(ops, out, corner.matrix, corner.top + rows, corner.left + columns)
            span = multiple(segments.span, _STEPS)
            down, across = ops.iota(steps, steps)
            x_places = (corner.matrix * out.rows + ops.minimum(tile.rows, out.rows - 1)) * span + across
            y_places = (corner.matrix * out.columns + ops.minimum(tile.columns, out.columns - 1)) * span + down

            def add(turn: Value, sums: Value) -> list[Value]:
                for first in range(0, _STEPS, steps):
                    a = ops.load(ops.array(x.address, "int8", True), x_places + (turn * _STEPS + first))
                    b = ops.load(ops.array(y.address, "int8", True), y_places + (turn * _STEPS + first))
                    sums = ops.dot(a, b, sums)
                return [sums]

            [sums] = ops.pipeline(span / _STEPS, add, ops.constant(0, "int32", shape))
            own = remainders(ops, sums, pick(ops, index, MODULI))
            present = (tile.rows < out.rows) & (tile.columns < _pitch(out))
            ops.store(ops.array(products, "uint8", True), _product_places(tile, corner.matrix), own, present)

        ops.branch(index < Width(ops, chosen).count(), multiply)

    return body


@kernel
def join_residues(target: Format) -> Callable[..., None]:
    @with_records
    def body(
        ops: TritonOps,
        out: Results,
        segments: Segments,
        x: Packed,
        y: Packed,
        products: Value,
        chosen: Value,
        carry: Carry,
    ) -> None:
        tile = Tile.of(ops, out, _FINISHED)
        width = Width(ops, chosen)
        count = width.count()

        def estimate(segment: Value) -> Estimate:
            weighted = ops.constant(0, U64, _FINISHED)
            for index in range(len(MODULI)):  # unrolled, so that all the loads are under way at once
                places = _product_places(tile, segment * len(MODULI) + index)
                own = ops.load(ops.array(products, "uint8"), places, tile.inside & (count > index))
                weighted = weighted + ops.resize(own, 64) * width.weight(index)
            rows, columns, some_positive = Headers.read(tile, x, y, segment, len(Line._fields))
            return residues.join(ops, weighted, width.step(), Line(*rows), Line(*columns)).signed(ops, some_positive)

        tile.finish(target, segments, carry, estimate)

    return body
