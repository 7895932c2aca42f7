"""The loops around the rules of block formats. One kernel finds each block's scale, and another rounds the elements."""

import math
from collections.abc import Callable, Sequence
from typing import Literal

from ..._arithmetic.casts import blocks
from ..._arithmetic.casts.blocks import BlockSpec
from ..._arithmetic.casts.division import float64_quotient_in_floats
from ..._arithmetic.casts.tiling import Tiling
from ..._arithmetic.formats import FLOAT32
from ..._arithmetic.symbolic import Value
from .compiler import Device, Tensor, ceiling, kernel, with_words
from .elementwise import GROUP, Tile, grouped_part, key_words, tile_size
from .triton_ops import U32, TritonOps

_TILE = 1024
_MOST_BLOCKS = 128
# How many elements share a program in the search for a tensor's largest.
_SPAN = 16 * _TILE

Wanted = Literal["block scale", "tensor scale", "largest"]


def _blocks_in_tile(lanes: int) -> int:
    return min(_TILE // lanes, _MOST_BLOCKS)


@kernel
def _block_scales(spec: BlockSpec, wanted: Wanted, lanes: int) -> Callable[..., None]:
    """Each row of a tile walks over one block, `lanes` elements at a time."""

    def body(
        ops: TritonOps, x: Value, out: Value, count: Value, outers: Value, per_outer: Value, *layout: Value
    ) -> None:
        rows, columns, height, width, bands, across = layout
        tile_rows, lane = ops.iota(_blocks_in_tile(lanes), lanes)
        block = ops.program() * _blocks_in_tile(lanes) + tile_rows
        band, inside = block / across, block < count
        matrix = band / bands
        top, left = (band - matrix * bands) * height, (block - band * across) * width
        corner, elements = (matrix * rows + top) * columns + left, ops.array(x, f"uint{spec.source.bits}")

        def row(i: Value, largest: Value) -> list[Value]:
            def step(turn: Value, largest: Value) -> list[Value]:
                j = turn * lanes + lane
                present = inside & (top + i < rows) & (j < width) & (left + j < columns)
                code = ops.resize(ops.load(elements, corner + i * columns + j, present), spec.width)
                if wanted == "tensor scale":
                    return [ops.maximum(largest, blocks.finite_magnitude(ops, spec.source, code))]
                return [ops.maximum(largest, blocks.magnitude(spec.source, code))]

            return ops.count(0, (width + (lanes - 1)) / lanes, step, largest)

        zeros = ops.constant(0, f"uint{spec.width}", (_blocks_in_tile(lanes), lanes))
        result = ops.row_maxima(ops.count(0, height, row, zeros)[0])
        if wanted == "block scale":
            result = blocks.block_scale(ops, spec, result, _outer(ops, spec, outers, block / per_outer, inside))
        elif wanted == "tensor scale":
            result = blocks.tensor_scale(ops, spec, result)
        ops.store(ops.array(out, "uint8" if wanted == "block scale" else U32), block, result, inside)

    return with_words(body, 11)


def _outer(ops: TritonOps, spec: BlockSpec, outers: Value, index: Value, inside: Value) -> Value | None:
    if not spec.format.two_levels:
        return None
    return ops.resize(ops.load(ops.array(outers, U32), index, inside, 1), spec.width)


@kernel
def _quantize(spec: BlockSpec, mode: str, grouped: bool, own_scales: bool, stored_keys: bool) -> Callable[..., None]:
    """A group lies in one row of one block; or with `own_scales`, in as many blocks as it has elements."""

    def body(ops: TritonOps, *words: Value) -> None:
        x, out, size, scales, outers, per_outer, key0, key1, offset, rows, columns, height, width, bands, across = words
        tile, stream = Tile(ops, grouped, ops.program(), size), None
        inside, row = tile.starts < size, tile.starts / columns
        matrix = row / rows
        block = (matrix * bands + (row - matrix * rows) / height) * across + (tile.starts - row * columns) / width
        if own_scales:
            block = block + ops.iota(*tile.shape)[1]
        scale = ops.resize(ops.load(ops.array(scales, "uint8"), block, inside), spec.width)
        outer = _outer(ops, spec, outers, tile.starts / per_outer, inside)
        if stored_keys:
            key0, key1, offset = tile.stored_key(key0, key1)
        if spec.alg:
            stream = tile.stream(spec.alg, (key0, key1), offset + tile.starts)
        codes, target = tile.load(x, spec.source.bits, spec.width), blocks.element_constants(spec, mode)
        result = blocks.quantize(ops, spec, target, codes, scale, outer, stream, None, float64_quotient_in_floats)
        tile.store(out, spec.result.bits, result)

    return with_words(body, 15)


def _find(
    device: Device,
    spec: BlockSpec,
    wanted: Wanted,
    x: int,
    tiling: Tiling,
    out: Tensor,
    outers: int = 0,
    count: int = 1,
) -> None:
    """Fill `out` with a result for each block. The float32 at `outers` are `count` tensors' scales."""
    # Few widths of tile keep the kernels few.
    lanes = next((lanes for lanes in (1, 16, 32) if tiling.width <= lanes), 32 if tiling.width < _TILE else _TILE)
    words = x, device.hold(out), out.numel(), outers, out.numel() // count, *tiling, tiling.bands, tiling.across
    device.launch(_block_scales(spec.for_scales, wanted, lanes), ceiling(out.numel(), _blocks_in_tile(lanes)), *words)


def tensor_scales(device: Device, spec: BlockSpec, x: Tensor, shape: Sequence[int]) -> Tensor:
    """The float32 scales, in this shape, of tensors that are equal runs of `x`. Each is the largest of its spans'."""
    out = device.empty(shape, "float32")
    if not (count := math.prod(shape)):
        return out
    # An empty tensor has the scale of a zero.
    source, length = (device.hold(x), x.numel() // count) if x.numel() else (device.upload([0] * count), 1)
    tiling = Tiling(1, length, 1, min(length, _SPAN))
    spans = out if tiling.across == 1 else device.empty((count, tiling.across), "float32")
    _find(device, spec, "tensor scale", source, tiling, spans)
    if spans is out:
        return out
    whole = Tiling(1, tiling.across, 1, tiling.across)
    _find(device, spec._replace(source=FLOAT32), "largest", spans.data_ptr(), whole, out)
    return out


def quantize_tensor(
    device: Device, spec: BlockSpec, mode: str, x: Tensor, tiling: Tiling, keys: Tensor | None, outer: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The codes of the scales, as a vector, and the results. Each key of four words, and each float32 of `outer`,
    serves an equal run of the elements."""
    size, source = x.numel(), device.hold(x)
    out, scales = device.empty(x.shape, spec.result.name), device.empty((tiling.count(size),), "uint8")
    outers, count = (0, 1) if outer is None else (device.hold(outer), outer.numel())
    _find(device, spec, "block scale", source, tiling, scales, outers, count)

    key, stored = key_words(device, keys, size)
    lengths = tiling.columns, size // count, key[2], 0 if tiling.width == 1 else tiling.width
    in_line = not stored and math.gcd(*lengths) % GROUP == 0
    grouped = grouped_part(size, (source, out.data_ptr()), in_line) == size
    run = _quantize(spec, mode, grouped, grouped and tiling.width == 1, stored)
    places = source, out.data_ptr(), size, scales.data_ptr(), outers, size // count
    device.launch(run, ceiling(size, tile_size(grouped)), *places, *key, *tiling, tiling.bands, tiling.across)
    return scales, out
