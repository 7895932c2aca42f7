"""The loop around the conversion rule."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from ..._arithmetic.conversion import Conversion, Recipe, convert, prepare
from ..._arithmetic.formats import storage_bits
from ..._arithmetic.random import Stream
from ..._arithmetic.rounding import Target
from ..symbolic import Value
from . import noise as bulk
from .compiler import kernel
from .geometry import integers_at
from .memory import address, words
from .threads import split, thread_count
from .vectors import U8, U16, U32, U64, Vectors, traced, word_type

_BLOCK = 512
_BUFFER = 1 << 16


def _block_converter(recipe: Recipe) -> Any:
    lanes = 16 if recipe.carry else 8
    source_bits = storage_bits(recipe.source)

    @traced
    def block(ops: Vectors, *arguments: Value) -> None:
        x, out, scales, noises, start, stop, row, key0, key1, offset = arguments
        fields = (ops.resize(ops.load(row + 8 * i, U64), recipe.width) for i in range(len(Target._fields)))
        target = Target._make(ops.splat(field, lanes) for field in fields)
        if recipe.alg:
            buffer = ops.scratch(2 * _BLOCK + bulk.SLACK)
            digits = bulk.draw_digits(ops, recipe.alg, (key0, key1), offset + start, stop - start, buffer)

        def step(i: Value) -> None:
            count = stop - i
            stream = noise = scale = None
            if recipe.alg:
                index = offset + i + ops.iota(U64, lanes)
                key = ops.resize(key0, 32), ops.resize(key1, 32)
                stream = Stream(recipe.alg, key, ops.resize(index, 32), ops.resize(index >> 32, 32))
                noise = ops.resize(ops.load(digits + (i - start) * 2, U16, lanes), 32)
            elif recipe.random_bits:
                noise = ops.load(noises + i * 4, U32, lanes, count=count)
            if recipe.scale_shift is not None:
                scale = ops.load(scales + i, U8, lanes, count=count)
            here = x + i * (source_bits // 8)
            ops.prefetch(here + _BLOCK * (source_bits // 8))
            code = ops.resize(ops.load(here, word_type(source_bits), lanes, count=count), recipe.width)
            result = convert(ops, recipe, target, code, stream, noise, scale)
            ops.store(out + i * (recipe.stored_bits // 8), ops.resize(result, recipe.stored_bits), count=count)

        ops.loop(start, stop, lanes, step)

    return block


@kernel
def _converter(recipe: Recipe) -> Callable[..., None]:
    block = _block_converter(recipe)

    def run(x: int, out: int, scales: int, noises: int, size: int, row: int, key0: int, key1: int, offset: int) -> None:
        for start in range(0, size, _BLOCK):
            block(x, out, scales, noises, start, min(size, start + _BLOCK), row, key0, key1, offset)

    return run


@kernel
def _run_converter(recipe: Recipe) -> Callable[..., None]:
    block = _block_converter(recipe)

    def run(x: int, out: int, scales: int, keys: int, length: int, row: int, start: int, stop: int) -> None:
        while start < stop:
            which = start // length
            key = integers_at(keys + 32 * which, 4)
            end = min(stop, start + _BLOCK, (which + 1) * length)
            block(x, out, scales, 0, start, end, row, key[0], key[1], key[2] + (key[3] << 32) - which * length)
            start = end

    return run


def convert_runs(job: Conversion, x: np.ndarray, out: np.ndarray, keys: np.ndarray, scale: np.ndarray | None) -> None:
    """As `convert_array`, for equal runs in C order that each have a key: the seed's two words, then the offset's."""
    recipe, target = prepare(job)
    run, row = _run_converter(recipe), np.array(target, np.uint64)
    operands = (
        np.ascontiguousarray(x, x.dtype.newbyteorder("=")),
        out,
        out if scale is None else np.ascontiguousarray(scale),
        np.ascontiguousarray(keys, np.int64),
    )
    fixed = *map(address, operands), x.size // (keys.size // 4), address(row)
    split(lambda start, stop: run(*fixed, start, stop), x.size, thread_count(x.size))


@cache
def _compiled(job: Conversion) -> tuple[Callable[..., int], np.ndarray]:
    recipe, target = prepare(job)
    return _converter(recipe), np.array(target, np.uint64)


def convert_array(
    job: Conversion,
    x: np.ndarray,
    out: np.ndarray,
    key: tuple[int, int] = (0, 0),
    offset: int = 0,
    scale: np.ndarray | None = None,
    noise: np.ndarray | None = None,
) -> None:
    """Convert `x` into the contiguous `out`. `scale` (uint8) and `noise` (uint32) have the shape of `x`."""
    if not x.size:
        return
    run, row = _compiled(job)
    # An operand that the job does not read still needs an address.
    operands = [x, out, out if scale is None else scale, out if noise is None else noise]
    direct = all(a.flags.c_contiguous and a.dtype.isnative for a in operands)

    def piece(start: int, stop: int) -> None:
        if direct:
            run(*(address(a) + start * a.itemsize for a in operands), stop - start, address(row), *key, offset + start)
            return
        access: Any = [["readonly", "nbo", "contig"]] * len(operands)
        chunks: Any = np.nditer(
            [words(a) for a in operands],
            ["external_loop", "buffered", "ranged"],
            access,
            order="C",
            buffersize=_BUFFER,
        )
        chunks.iterrange = start, stop
        for source, _, scales, noises in chunks:
            result = address(out) + start * out.itemsize
            run(
                address(source),
                result,
                address(scales),
                address(noises),
                source.size,
                address(row),
                *key,
                offset + start,
            )
            start += source.size

    split(piece, x.size, thread_count(x.size))
