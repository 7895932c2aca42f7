"""The loop around the conversion rule."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from ..._arithmetic.casts.conversion import CastSpec, KernelVariant, convert, prepare
from ..._arithmetic.casts.random import Stream
from ..._arithmetic.casts.rounding import FormatConstants
from ..._arithmetic.formats import storage_bits
from ..._arithmetic.symbolic import Value
from . import noise as bulk
from .compiler import kernel
from .geometry import integers_at
from .llvm_ops import U16, U32, U64, LlvmOps, traced, word_type
from .memory import address, words
from .threads import split, thread_count

CHUNK = 512
_BUFFER = 1 << 16


def chunk_noise(
    ops: LlvmOps,
    alg: str | None,
    random_bits: int | None,
    noises: Value,
    key: tuple[Value, Value],
    offset: Value,
    start: Value,
    stop: Value,
    lanes: int,
) -> Callable[[Value], tuple[Stream | None, Value | None]]:
    """What gives a rule its `stream` and `noise`, for the vector at a position among up to `CHUNK` elements."""
    if alg is None:
        return lambda i: (None, ops.load(noises + i * 4, U32, lanes, count=stop - i) if random_bits else None)
    digits = bulk.draw_digits(ops, alg, key, offset + start, stop - start, ops.scratch(2 * CHUNK + bulk.SLACK))

    def draw(i: Value) -> tuple[Stream, Value]:
        index = offset + i + ops.iota(U64, lanes)
        key0, key1, low, high = (ops.resize(x, 32) for x in (*key, index, index >> 32))
        return Stream(alg, (key0, key1), low, high), ops.resize(ops.load(digits + (i - start) * 2, U16, lanes), 32)

    return draw


def _block_converter(variant: KernelVariant) -> Any:
    lanes = 16 if variant.carry else 8
    source_bits = storage_bits(variant.source)

    @traced
    def block(ops: LlvmOps, *arguments: Value) -> None:
        x, out, noises, start, stop, constants, key0, key1, offset = arguments
        fields = (
            ops.resize(ops.load(constants + 8 * i, U64), variant.width) for i in range(len(FormatConstants._fields))
        )
        target = FormatConstants._make(ops.splat(field, lanes) for field in fields)
        draw = chunk_noise(ops, variant.alg, variant.random_bits, noises, (key0, key1), offset, start, stop, lanes)

        def step(i: Value) -> None:
            count, here = stop - i, x + i * (source_bits // 8)
            ops.prefetch(here + CHUNK * (source_bits // 8))
            code = ops.resize(ops.load(here, word_type(source_bits), lanes, count=count), variant.width)
            result = convert(ops, variant, target, code, *draw(i))
            ops.store(out + i * (variant.stored_bits // 8), ops.resize(result, variant.stored_bits), count=count)

        ops.loop(start, stop, lanes, step)

    return block


@kernel
def _converter(variant: KernelVariant) -> Callable[..., None]:
    block = _block_converter(variant)

    def run(x: int, out: int, noises: int, size: int, constants: int, key0: int, key1: int, offset: int) -> None:
        for start in range(0, size, CHUNK):
            block(x, out, noises, start, min(size, start + CHUNK), constants, key0, key1, offset)

    return run


@kernel
def _run_converter(variant: KernelVariant) -> Callable[..., None]:
    block = _block_converter(variant)

    def run(x: int, out: int, keys: int, length: int, constants: int, start: int, stop: int) -> None:
        while start < stop:
            which = start // length
            key = integers_at(keys + 32 * which, 4)
            end = min(stop, start + CHUNK, (which + 1) * length)
            block(x, out, 0, start, end, constants, key[0], key[1], key[2] + (key[3] << 32) - which * length)
            start = end

    return run


def convert_runs(spec: CastSpec, x: np.ndarray, out: np.ndarray, keys: np.ndarray) -> None:
    """As `convert_array`, for equal runs in C order that each have a key: the seed's two words, then the offset's."""
    variant, target = prepare(spec)
    run, constants = _run_converter(variant), np.array(target, np.uint64)
    operands = np.ascontiguousarray(x, x.dtype.newbyteorder("=")), out, np.ascontiguousarray(keys, np.int64)
    fixed = *map(address, operands), x.size // (keys.size // 4), address(constants)
    split(lambda start, stop: run(*fixed, start, stop), x.size, thread_count(x.size))


@cache
def _kernel_and_constants(spec: CastSpec) -> tuple[Callable[..., int], np.ndarray]:
    variant, target = prepare(spec)
    return _converter(variant), np.array(target, np.uint64)


def convert_array(
    spec: CastSpec,
    x: np.ndarray,
    out: np.ndarray,
    key: tuple[int, int] = (0, 0),
    offset: int = 0,
    noise: np.ndarray | None = None,
) -> None:
    """Convert `x` into the contiguous `out`. `noise` (uint32) has the shape of `x`."""
    if not x.size:
        return
    run, constants = _kernel_and_constants(spec)
    # An operand that the spec does not read still needs an address.
    operands = [x, out, out if noise is None else noise]
    direct = all(a.flags.c_contiguous and a.dtype.isnative for a in operands)

    def piece(start: int, stop: int) -> None:
        if direct:
            run(
                *(address(a) + start * a.itemsize for a in operands),
                stop - start,
                address(constants),
                *key,
                offset + start,
            )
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
        for source, _, noises in chunks:
            result = address(out) + start * out.itemsize
            run(address(source), result, address(noises), source.size, address(constants), *key, offset + start)
            start += source.size

    split(piece, x.size, thread_count(x.size))
