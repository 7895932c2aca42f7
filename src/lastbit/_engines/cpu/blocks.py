"""The loops around the rules of block formats. One pass finds each block's scale, and another rounds the elements."""

from collections.abc import Callable
from functools import cache, reduce

import numpy as np

from ..._arithmetic.casts import blocks, blocks_in_floats
from ..._arithmetic.casts.blocks import BlockSpec
from ..._arithmetic.casts.division import float64_quotient_in_floats
from ..._arithmetic.casts.tiling import Tiling
from ..._arithmetic.symbolic import Value
from .compiler import kernel
from .convert import CHUNK, chunk_noise
from .geometry import integers_at
from .llvm_ops import U8, U64, LlvmOps, traced, word_type
from .memory import address, new_array
from .threads import split, thread_count
from .transpose import copy_into

_LANES = 8
_MAXIMUM_LANES = 16
# Scales are copied this many at a time, so their arrays need as many bytes to spare.
_COPY = 32
# How many elements share a turn in the search for a tensor's largest.
_SPAN = 1 << 12
_THRESHOLDS = "even", "odd", "negative_even", "negative_odd"


def _divide(ops: LlvmOps, a: Value, b: Value) -> Value:
    return Value(ops, ops.builder.udiv(a.raw, b.raw))


def _each_row(ops: LlvmOps, start: Value, stop: Value, length: Value, body: Callable[..., None]) -> None:
    """Do `body(row, first, last)` for the columns of each row that lie between two flat positions."""

    def one(row_start: Value, row: Value) -> list[Value]:
        body(row, ops.maximum(start, row_start) - row_start, ops.minimum(stop - row_start, length))
        return [row + 1]

    row = _divide(ops, start, length)
    ops.loop(row * length, stop, length, one, row)


def _find_maxima(
    ops: LlvmOps, spec: BlockSpec, finite: bool, x: Value, layout: list[Value], start: Value, stop: Value, out: Value
) -> None:
    """Write the largest magnitudes of some consecutive blocks."""
    rows, columns, height, width, bands, across = layout
    word, size = word_type(spec.source.bits), spec.source.bits // 8
    zeros = ops.constant(0, word, _MAXIMUM_LANES)

    def magnitudes(codes: Value) -> Value:
        return blocks.finite_magnitude(ops, spec.source, codes) if finite else blocks.magnitude(spec.source, codes)

    def raised(largest: Value, place: Value, count: Value) -> list[Value]:
        return [ops.maximum(largest, magnitudes(ops.load_padded(place, word, _MAXIMUM_LANES, count)))]

    def band(number: Value, first: Value, last: Value) -> None:
        matrix = _divide(ops, number, bands)
        top, stride = (number - matrix * bands) * height, columns * size
        upper = x + (matrix * rows + top) * stride
        lower, results = upper + ops.minimum(height, rows - top) * stride, out + (number * across - start) * size

        def narrow_blocks(column: Value) -> None:
            """A lane for each."""

            def row(at: Value, largest: Value) -> list[Value]:
                ops.prefetch(at + column * size + 128)
                return raised(largest, at + column * size, last - column)

            ops.store(results + column * size, ops.loop(upper, lower, stride, row, zeros)[0])

        def whole_blocks(block: Value) -> None:
            """A vector for each of `_LANES`, which are then folded together."""

            def step(at: Value, *largest: Value) -> list[Value]:
                places = [at + (block + i) * width * size for i in range(_LANES)]
                for place in places:
                    ops.prefetch(place + CHUNK * size)
                codes = (magnitudes(ops.load(place, word, _LANES)) for place in places)
                return list(map(ops.maximum, largest, codes))

            def row(at: Value, *largest: Value) -> list[Value]:
                return ops.loop(at, at + width * size, _LANES * size, step, *largest)

            maxima = ops.loop(upper, lower, stride, row, *[ops.constant(0, word, _LANES)] * _LANES)
            ops.store(results + block * size, reduce(ops.maximum, ops.transpose(maxima)))

        def any_block(block: Value) -> None:
            begin, end = block * width, ops.minimum((block + 1) * width, columns)

            def row(at: Value, largest: Value) -> list[Value]:
                return ops.loop(begin, end, _MAXIMUM_LANES, lambda i, m: raised(m, at + i * size, end - i), largest)

            ops.store(results + block * size, ops.fold(ops.loop(upper, lower, stride, row, zeros)[0], ops.maximum))

        def wide_blocks() -> None:
            whole = ops.select((width & (_LANES - 1)) == 0, ops.minimum(last, _divide(ops, columns, width)), first)
            middle = first + ((whole - first) & -_LANES)
            ops.loop(first, middle, _LANES, whole_blocks)
            ops.loop(middle, last, 1, any_block)

        ops.branch(width == 1, lambda: ops.loop(first, last, _MAXIMUM_LANES, narrow_blocks), wide_blocks)

    _each_row(ops, start, stop, across, band)


@kernel
def _scale_finder(spec: BlockSpec, of_tensor: bool) -> Callable[..., None]:
    word, size = word_type(spec.source.bits), spec.source.bits // 8

    @traced
    def chunk(ops: LlvmOps, x: Value, out: Value, layout: Value, outer: Value, start: Value, stop: Value) -> None:
        maxima = ops.scratch((CHUNK + _MAXIMUM_LANES) * size)
        _find_maxima(ops, spec, of_tensor, x, _read_layout(ops, layout), start, stop, maxima)

        def step(i: Value) -> None:
            largest = ops.resize(ops.load(maxima + (i - start) * size, word, _LANES, count=stop - i), spec.width)
            if of_tensor:
                ops.store(out + i * 4, ops.resize(blocks.tensor_scale(ops, spec, largest), 32), count=stop - i)
            else:
                scale = blocks.block_scale(ops, spec, largest, ops.resize(outer, spec.width))
                ops.store(out + i, ops.resize(scale, 8), count=stop - i)

        ops.loop(start, stop, _LANES, step)

    def run(x: int, out: int, layout: int, outers: int, per_outer: int, start: int, stop: int) -> None:
        while start < stop:
            which = start // per_outer
            end = min(stop, start + CHUNK, (which + 1) * per_outer)
            chunk(x, out, layout, integers_at(outers, which + 1)[which], start, end)
            start = end

    return run


def _spread_scales(ops: LlvmOps, scales: Value, layout: list[Value], start: Value, stop: Value, out: Value) -> None:
    """Write the scale of each of some consecutive elements. Each store may run on into the place of the next."""
    rows, columns, height, width, bands, across = layout

    def row(number: Value, first: Value, last: Value) -> None:
        matrix = _divide(ops, number, rows)
        own = scales + (matrix * bands + _divide(ops, number - matrix * rows, height)) * across
        results = out + (number * columns - start)

        def fill(block: Value, begin: Value, end: Value) -> None:
            scale, place = ops.splat(ops.load(own + block, U8), _COPY), results + block * width
            ops.loop(begin, end, _COPY, lambda i: ops.store(place + i, scale))

        ops.branch(
            width == 1,
            lambda: ops.loop(first, last, _COPY, lambda i: ops.store(results + i, ops.load(own + i, U8, _COPY))),
            lambda: _each_row(ops, first, last, width, fill),
        )

    _each_row(ops, start, stop, columns, row)


@kernel
def _quantizer(spec: BlockSpec, any_mode: bool) -> Callable[..., None]:
    size, result_size = spec.source.bits // 8, spec.result.bits // 8

    @traced
    def chunk(ops: LlvmOps, *arguments: Value) -> None:
        x, out, scales, layout, thresholds, noises, outer, key0, key1, offset, start, stop = arguments
        target = blocks.element_constants(spec, "stochastic")._replace(
            **{
                name: ops.splat(ops.resize(ops.load(thresholds + 8 * i, U64), spec.width), _LANES)
                for i, name in enumerate(_THRESHOLDS)
            }
        )
        spread = ops.scratch(CHUNK + _COPY)
        _spread_scales(ops, scales, _read_layout(ops, layout), start, stop, spread)
        draw = chunk_noise(ops, spec.alg, spec.random_bits, noises, (key0, key1), offset, start, stop, _LANES)
        outer = ops.resize(outer, spec.width)

        def step(i: Value) -> None:
            count = stop - i
            ops.prefetch(x + (i + CHUNK) * size)
            code = ops.resize(ops.load(x + i * size, word_type(8 * size), _LANES, count=count), spec.width)
            scale = ops.resize(ops.load(spread + (i - start), U8, _LANES, count=count), spec.width)
            stream, noise = draw(i)

            def in_full() -> list[Value]:
                return [
                    blocks.quantize(ops, spec, target, code, scale, outer, stream, noise, float64_quotient_in_floats)
                ]

            if blocks_in_floats.applies(spec):
                result, doubt = blocks_in_floats.quantize(
                    ops, spec, target if any_mode else None, code, scale, outer, noise
                )
                if doubt is not None:
                    [result] = ops.branch(ops.any(doubt), in_full, lambda: [result])
            else:
                [result] = in_full()
            ops.store(out + i * result_size, ops.resize(result, 8 * result_size), count=count)

        ops.loop(start, stop, _LANES, step)

    def run(
        x: int, out: int, scales: int, layout: int, thresholds: int, noises: int, outers: int, keys: int,
        per_outer: int, per_key: int, start: int, stop: int,
    ) -> None:  # fmt: skip
        while start < stop:
            which, run = start // per_outer, start // per_key
            outer, key = integers_at(outers, which + 1)[which], integers_at(keys + 32 * run, 4)
            end = min(stop, start + CHUNK, (which + 1) * per_outer, (run + 1) * per_key)
            offset = key[2] + (key[3] << 32) - run * per_key
            chunk(x, out, scales, layout, thresholds, noises, outer, key[0], key[1], offset, start, end)
            start = end

    return run


def _layout(tiling: Tiling) -> np.ndarray:
    return np.array([*tiling, tiling.bands, tiling.across], np.int64)


def _read_layout(ops: LlvmOps, layout: Value) -> list[Value]:
    return [ops.load(layout + 8 * i, U64) for i in range(6)]


@cache
def _thresholds(spec: BlockSpec, mode: str) -> np.ndarray:
    return np.array([getattr(blocks.element_constants(spec, mode), name) for name in _THRESHOLDS], np.uint64)


def _find_scales(
    spec: BlockSpec, of_tensor: bool, x: np.ndarray, tiling: Tiling, outers: np.ndarray, out: np.ndarray
) -> None:
    run, layout = _scale_finder(spec.for_scales, of_tensor), _layout(tiling)
    fixed = *map(address, (x, out, layout, outers)), out.size // outers.size
    split(lambda start, stop: run(*fixed, start, stop), out.size, thread_count(x.size))


def _native(x: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(x, x.dtype.newbyteorder("="))


def tensor_scales(spec: BlockSpec, x: np.ndarray, count: int) -> np.ndarray:
    """The float32 scales of `count` tensors, which are equal runs of `x`. A scale grows with the largest magnitude, so
    a tensor's is the largest of its spans'."""
    x = _native(x.ravel("K") if count == 1 else x)
    tiling = Tiling(1, x.size // count, 1, _SPAN)
    spans = np.empty((count, tiling.across), np.uint32)
    _find_scales(spec, True, x, tiling, np.zeros(1, np.int64), spans)
    return spans.max(1).view(np.float32)


def quantize_array(
    spec: BlockSpec, mode: str, x: np.ndarray, tiling: Tiling, random: np.ndarray | None, outer: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """The codes of the scales, as a vector, and the results.

    `random` is the caller's noise (uint32) in the shape of `x`, or keys of four words. Each key, and each float32 of
    `outer`, serves an equal run of the elements.
    """
    out = new_array(x.shape, np.dtype(spec.result.name))
    if not (x.flags.c_contiguous and x.dtype.isnative) and spec.result == spec.source:
        copy_into(out, x)  # each element is read before its result is written
        x = out
    x, keys, outers, noise = _native(x), np.zeros(4, np.int64), np.zeros(1, np.int64), out
    if random is not None and spec.alg:
        keys = np.ascontiguousarray(random, np.int64)
    elif random is not None:
        noise = _native(random)
    if outer is not None:
        outers = _native(outer).view(np.uint32).astype(np.int64)
    scales = np.empty(tiling.count(x.size) + _COPY, np.uint8)[:-_COPY]
    _find_scales(spec, False, x, tiling, outers, scales)
    run = _quantizer(spec, blocks_in_floats.applies(spec) and mode not in ("nearest_even", "stochastic"))
    operands = x, out, scales, _layout(tiling), _thresholds(spec, mode), noise, outers, keys
    fixed = *map(address, operands), x.size // outers.size, x.size // (keys.size // 4)
    split(lambda start, stop: run(*fixed, start, stop), x.size, thread_count(x.size))
    return scales, out
