"""Casts and quantization."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from .._arithmetic.casts import conversion
from .._arithmetic.casts.conversion import CastSpec
from .._arithmetic.casts.random import INDEX_LIMIT, Stream
from .._arithmetic.formats import BLOCKS, FLOATS, FORMATS, GRIDS, Block, Format, Integer, storage_bits
from .._arithmetic.symbolic import Value
from .._engines.array.word_ops import ArrayOps
from .._engines.cpu.memory import new_array, words
from .base import Math, Operation, Shape


@dataclass(frozen=True)
class Cast(Operation):
    """Round each element to `dtype`, or onto `grid` while keeping the dtype.

    The second input, if any, is the caller's noise, or a key: the seed's two words, then the offset's.
    """

    source: str
    mode: str = "nearest_even"
    saturate: bool = False
    alg: str | None = None
    random_bits: int | None = None
    grid: str | tuple[Any, ...] | None = None  # a name, or a Format's fields

    @property
    def spec(self) -> CastSpec:
        target = FORMATS[self.dtype] if self.grid is None else grid_of(self.grid)
        options = self.mode, self.saturate, self.alg, self.random_bits
        return CastSpec(FORMATS[self.source], target, *options, back=self.grid is not None)

    def __call__(self, *arrays: np.ndarray) -> np.ndarray:
        # Kernels would read any bytes as the source's. A dtype's name leaves out the byte order, but is slow to get.
        if (given := arrays[0].dtype) != self.source and given.name != self.source:
            raise TypeError(f"an array that claimed to be {self.source} holds {given}; convert it to one dtype first")
        return super().__call__(*arrays)

    def run(self, *arrays: np.ndarray) -> np.ndarray:
        return self._convert(self.spec, self.dtype, *arrays)

    def _convert(
        self, spec: CastSpec, dtype: str, x: np.ndarray, random: Any = None, scale: np.ndarray | None = None
    ) -> np.ndarray:
        from .._engines.cpu.convert import convert_array, convert_runs

        out = new_array(x.shape, np.dtype(dtype))
        if spec.alg is None:
            noise = None if random is None else checked_noise(random, spec.random_bits or 0)
            convert_array(spec, x, out, scale=scale, noise=noise)
            return out
        if random.ndim == 1:
            key0, key1, low, high = random.tolist()
            check_indices(low + (high << 32), x.size)
            convert_array(spec, x, out, (key0, key1), low + (high << 32), scale)
        elif x.size:
            last = random[..., 2].astype(np.uint64) + (random[..., 3].astype(np.uint64) << 32)
            check_indices(int(last.max()), x.size // last.size)
            convert_runs(spec, x, out, random, scale)
        return out

    @property
    def lowers(self) -> bool:
        return True

    def lower(self, ops: ArrayOps, *arrays: Any) -> Any:
        x, *random = arrays
        source = ops.carrier(self.source)
        spec = self.spec._replace(source=FORMATS[source])
        return stored(ops, converted(ops, spec, codes_of(ops, x, source), *random), self.dtype)

    @property
    def reads_inputs(self) -> bool:
        return False

    def moved_by(self, tangents: Sequence[Any]) -> bool:
        return tangents[0] is not None

    def jvp(self, xp: Math, inputs: Sequence[Any], tangents: Sequence[Any]) -> Any:
        return xp.astype(tangents[0], self.dtype)

    def vjp(self, xp: Math, inputs: Sequence[Any], cotangent: Any) -> list[Any]:
        return [xp.astype(cotangent, self.source)] + [None] * (len(inputs) - 1)


@dataclass(frozen=True)
class CastBlocks(Cast):
    """Round onto an MX format, whose scales are powers of two. `part` is "values", "scales" or "elements"."""

    axis: int = -1
    part: str = "values"

    @property
    def block(self) -> Block:
        return BLOCKS[str(self.grid)]

    @property
    def spec(self) -> CastSpec:
        options = self.mode, True, self.alg, self.random_bits, self.part == "values", self.block.element_shift
        return CastSpec(FORMATS[self.source], FORMATS[self.block.element], *options)

    @property
    def differentiable(self) -> bool:
        return self.part == "values"

    def shape(self, *shapes: Shape) -> Shape:
        shape = list(shapes[0])
        if self.part == "scales" and shape[self.axis] is not None:
            shape[self.axis] = (shape[self.axis] + self.block.size - 1) // self.block.size
        return tuple(shape)

    def _scales(self, ops: ArrayOps, codes: Value) -> Value:
        source, element = FLOATS[self.source], FORMATS[self.block.element]
        top = element._max_exponent if isinstance(element, Format) else element.bits - 2 + self.block.element_shift
        largest = ops.block_maximum(codes & ((1 << (source.bits - 1)) - 1), self.axis, self.block.size)
        width = max(32, source.bits)
        return ops.resize(conversion.block_scale(ops, ops.resize(largest, width), source, width, top), 8)

    def run(self, *arrays: np.ndarray) -> np.ndarray:
        x, random = arrays[0], arrays[1] if len(arrays) > 1 else None
        if not x.size:
            return np.empty(self.shape(x.shape), self.dtype)
        ops, block = ArrayOps(), self.block
        codes = Value(ops, words(x))
        scales = self._scales(ops, codes)
        if self.part == "scales":
            return Cast(self.dtype, block.scale).run(scales.raw.view(block.scale))
        spread = ops.spread(scales, self.axis, block.size, codes).raw
        if self.part == "values":
            return self._convert(self.spec, self.dtype, x, random, spread)
        elements = Cast(self.dtype, block.element).run(self._convert(self.spec, block.element, x, random, spread))
        return elements * np.float32(2.0**block.element_shift)

    def lower(self, ops: ArrayOps, *arrays: Any) -> Any:
        x, random = arrays[0], arrays[1] if len(arrays) > 1 else None
        block, codes = self.block, codes_of(ops, x, self.source)
        scales = self._scales(ops, codes)
        if self.part == "scales":
            return stored(ops, converted(ops, Cast(self.dtype, block.scale).spec, scales), self.dtype)
        result = converted(ops, self.spec, codes, random, ops.spread(scales, self.axis, block.size, codes))
        if self.part == "values":
            return stored(ops, result, self.dtype)
        result = converted(ops, Cast(self.dtype, block.element).spec, result)
        return stored(ops, result, self.dtype) * 2.0**block.element_shift


@dataclass(frozen=True)
class CastScaledBlocks(CastBlocks):
    """Round onto NVFP4, whose scales are floats. The last input is the float32 scale of the whole tensor.

    Quotients are formed in float64. That never moves one onto a rounding boundary, because a boundary times the
    divisor is itself a float64.
    """

    @property
    def lowers(self) -> bool:
        return False

    def run(self, *arrays: np.ndarray) -> np.ndarray:
        x, *random, outer = arrays
        if not (np.isfinite(outer) & (outer > 0)).all():
            raise ValueError(f"tensor_scale must be positive and finite in float32, not {outer}")
        if not x.size:
            return np.empty(self.shape(x.shape), self.dtype)
        ops, block, wide = ArrayOps(), self.block, x.astype(np.float64)
        outer = outer.astype(np.float64).reshape(outer.shape + (1,) * (x.ndim - outer.ndim))
        to_grid = Cast("float64", "float64", saturate=True, grid=block.scale)
        with np.errstate(all="ignore"):
            largest = ops.block_maximum(Value(ops, np.abs(wide)), self.axis, block.size).raw
            wanted = largest / (FLOATS[block.element].max * outer)
            scales = to_grid.run(np.maximum(wanted, 2.0 ** FLOATS[block.scale]._min_exponent))
            scales[~np.isfinite(largest)] = np.nan
            if self.part == "scales":
                return scales.astype(self.dtype)
            divisors = ops.spread(Value(ops, scales * outer), self.axis, block.size, Value(ops, x)).raw
            to_grid = replace(to_grid, mode=self.mode, alg=self.alg, random_bits=self.random_bits, grid=block.element)
            quotients = wide / divisors
            # A quotient that underflows must still count as non-zero.
            quotients = np.where((quotients == 0) & (wide != 0), np.copysign(5e-324, wide), quotients)
            elements = to_grid.run(quotients, *random)
            if self.part == "elements":
                return elements.astype(self.dtype)
            return Cast(self.dtype, "float64", saturate=True).run(elements * divisors)


@cache
def grid_of(grid: str | tuple[Any, ...]) -> Format | Integer:
    if isinstance(grid, str):
        return GRIDS[grid]
    exponent_bits, mantissa_bits, bias, subnormals, specials, signed, zero = grid
    return Format(
        exponent_bits, mantissa_bits, bias=bias, subnormals=subnormals, specials=specials, signed=signed, zero=zero
    )


def check_indices(offset: int, size: int) -> None:
    if not 0 <= offset <= INDEX_LIMIT - size:
        raise ValueError(
            f"offset {offset} with {size} elements leaves the stream's indices, 0 to 2**56; "
            "use a smaller offset, with another seed if need be"
        )


def checked_noise(noise: np.ndarray, bits: int) -> np.ndarray:
    if noise.size and not 0 <= int(noise.min()) <= int(noise.max()) < 1 << bits:
        raise ValueError(
            f"noise runs from {noise.min()} to {noise.max()}, but random_bits={bits} takes 0 to {(1 << bits) - 1}; "
            "mask it, or raise random_bits"
        )
    return noise.astype(np.uint32, copy=False)


def codes_of(ops: ArrayOps, x: Any, dtype: str) -> Value:
    return Value(ops, ops.bitcast(ops.astype(x, dtype), f"uint{storage_bits(FORMATS[dtype])}"))


def converted(ops: ArrayOps, spec: CastSpec, codes: Value, random: Any = None, scale: Value | None = None) -> Value:
    """The conversion rule as array operations."""
    variant, target = conversion.prepare(spec)
    stream = noise = None
    if spec.alg is not None:
        batch = len(random.shape) - 1
        spread = (None,) * (len(codes.raw.shape) - batch)
        key0, key1, start, carried = (Value(ops, random[(..., i, *spread)]) for i in range(4))
        low, high = ops.positions(codes, batch)
        low = low + start
        stream = Stream(spec.alg, (key0, key1), low, high + carried + ops.resize(low < start, 32))
    elif spec.random_bits is not None:
        noise = Value(ops, ops.astype(random, "uint32")) & ((1 << spec.random_bits) - 1)
    return conversion.convert(ops, variant, target, ops.resize(codes, variant.width), stream, noise, scale)


def stored(ops: ArrayOps, codes: Value, dtype: str) -> Any:
    """Codes as an array of their dtype."""
    carrier = ops.carrier(dtype)
    if carrier != dtype:
        codes = converted(ops, Cast(carrier, dtype).spec, codes)
    return ops.astype(ops.bitcast(ops.resize(codes, storage_bits(FORMATS[carrier])).raw, carrier), dtype)
