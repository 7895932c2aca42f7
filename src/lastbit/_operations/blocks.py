"""Quantization to formats in which each block of elements shares a scale."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from .._arithmetic.casts import conversion
from .._arithmetic.casts.conversion import CastSpec
from .._arithmetic.formats import BLOCKS, FLOATS, FORMATS, Block, Format
from .._arithmetic.symbolic import Value
from .._engines.array.word_ops import ArrayOps
from .._engines.cpu.memory import words
from .base import Shape, from_tuple, kernel
from .rounding import Cast, codes_of, convert_codes, from_codes
from .splitting import Split


@dataclass(frozen=True)
class CastBlocks(Cast, stored_name="mx"):
    """Round onto an MX format, whose scales are powers of two. With `parts`, give the scales and the elements."""

    axis: int = -1
    parts: bool = False

    @property
    def title(self) -> str:
        return f"quantize to {self.grid}"

    @property
    def block(self) -> Block:
        return BLOCKS[str(self.grid)]

    @property
    def spec(self) -> CastSpec:
        options = self.mode, True, self.alg, self.random_bits, not self.parts, self.block.element_shift
        return CastSpec(FORMATS[self.source], FORMATS[self.block.element], *options)

    @property
    def dtypes(self) -> tuple[str, ...]:
        return (self.dtype,) * (1 + self.parts)

    def shapes(self, *inputs: Shape) -> Sequence[Shape]:
        scales = list(inputs[0])
        if scales[self.axis] is not None:
            scales[self.axis] = (scales[self.axis] + self.block.size - 1) // self.block.size
        return [tuple(scales), inputs[0]] if self.parts else inputs[:1]

    @property
    def layout(self) -> Literal["contiguous", "kept", "pointwise"]:
        return "contiguous" if self.parts else "kept"

    @property
    def differentiable(self) -> bool:
        return not self.parts

    def split(self, *ranks: int) -> Split:
        return super().split(*ranks)._replace(steps={self.axis: self.block.size})

    def _scales(self, ops: ArrayOps, codes: Value) -> Value:
        source, element = FLOATS[self.source], FORMATS[self.block.element]
        top = element._max_exponent if isinstance(element, Format) else element.bits - 2 + self.block.element_shift
        largest = ops.block_maximum(codes & ((1 << (source.bits - 1)) - 1), self.axis, self.block.size)
        width = max(32, source.bits)
        return ops.resize(conversion.block_scale(ops, ops.resize(largest, width), source, width, top), 8)

    def _empty(self, x: np.ndarray) -> Any:
        return from_tuple([np.empty(shape, self.dtype) for shape in self.shapes(x.shape)])

    @kernel("cpu")
    def run(self, *arrays: np.ndarray) -> Any:
        x, random = arrays[0], arrays[1] if len(arrays) > 1 else None
        if not x.size:
            return self._empty(x)
        ops, block = ArrayOps(), self.block
        codes = Value(ops, words(x))
        scales = self._scales(ops, codes)
        spread = ops.spread(scales, self.axis, block.size, codes).raw
        if not self.parts:
            return self._convert(self.spec, self.dtype, x, random, spread)
        elements = Cast(self.dtype, block.element).run(self._convert(self.spec, block.element, x, random, spread))
        elements *= 2.0**block.element_shift
        return Cast(self.dtype, block.scale).run(scales.raw.view(block.scale)), elements

    @kernel("array")
    def lower(self, ops: ArrayOps, *arrays: Any) -> Any:
        x, random = arrays[0], arrays[1] if len(arrays) > 1 else None
        block, codes = self.block, codes_of(ops, x, self.source)
        scales = self._scales(ops, codes)
        result = convert_codes(ops, self.spec, codes, random, ops.spread(scales, self.axis, block.size, codes))
        if not self.parts:
            return from_codes(ops, result, self.dtype)
        wide_scales, elements = (
            from_codes(ops, convert_codes(ops, Cast(self.dtype, source).spec, part), self.dtype)
            for source, part in ((block.scale, scales), (block.element, result))
        )
        return wide_scales, elements * 2.0**block.element_shift


@dataclass(frozen=True)
class CastScaledBlocks(CastBlocks, stored_name="nvfp4"):
    """Round onto NVFP4, whose scales are floats. The last input is the float32 scale of the whole tensor.

    Quotients are formed in float64. That never moves one onto a rounding boundary, because a boundary times the
    divisor is itself a float64.
    """

    @kernel("cpu")
    def run(self, *arrays: np.ndarray) -> Any:
        x, *random, outer = arrays
        if not (np.isfinite(outer) & (outer > 0)).all():
            raise ValueError(f"tensor_scale must be positive and finite in float32, not {outer}")
        if not x.size:
            return self._empty(x)
        ops, block, wide = ArrayOps(), self.block, x.astype(np.float64)
        outer = outer.astype(np.float64).reshape(outer.shape + (1,) * (x.ndim - outer.ndim))
        to_grid = Cast("float64", "float64", saturate=True, grid=block.scale)
        with np.errstate(all="ignore"):
            largest = ops.block_maximum(Value(ops, np.abs(wide)), self.axis, block.size).raw
            wanted = largest / (FLOATS[block.element].max * outer)
            scales = to_grid.run(np.maximum(wanted, 2.0 ** FLOATS[block.scale]._min_exponent))
            scales[~np.isfinite(largest)] = np.nan
            divisors = ops.spread(Value(ops, scales * outer), self.axis, block.size, Value(ops, x)).raw
            to_grid = replace(to_grid, mode=self.mode, alg=self.alg, random_bits=self.random_bits, grid=block.element)
            quotients = wide / divisors
            # A quotient that underflows must still count as non-zero.
            quotients = np.where((quotients == 0) & (wide != 0), np.copysign(5e-324, wide), quotients)
            elements = to_grid.run(quotients, *random)
            if self.parts:
                return scales.astype(self.dtype), elements.astype(self.dtype)
            return Cast(self.dtype, "float64", saturate=True).run(elements * divisors)
