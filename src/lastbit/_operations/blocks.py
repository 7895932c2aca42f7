"""Quantization to formats in which each block of elements shares a scale."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from .._arithmetic.casts import blocks
from .._arithmetic.casts.blocks import BlockSpec
from .._arithmetic.casts.tiling import Tiling
from .._arithmetic.formats import BLOCKS, FLOATS
from .._arithmetic.symbolic import Value
from .._engines.array.reduction_ops import ReductionOps
from .._engines.array.ties import settle_ties
from .._engines.array.word_ops import ArrayOps
from .base import Math, Operation, Shape, from_tuple, kernel
from .rounding import (
    Cast,
    check_keys,
    check_source,
    checked_noise,
    codes_of,
    convert_codes,
    from_codes,
    noise_of,
    random_words,
)
from .splitting import Split

if TYPE_CHECKING:
    from .._engines.gpu.compiler import Device, Tensor
    from .._engines.gpu.shards import Ranks


@dataclass(frozen=True)
class CastBlocks(Cast, stored_name="mx"):
    """Round onto an MX format, whose scales are powers of two. With `parts`, give the scales and the elements.

    `block` is a length along `axis`, or a pair of them along the last two axes. With `up`, scales are rounded up.
    """

    axis: int = -1
    parts: bool = False
    block: int | tuple[int, int] | None = None
    up: bool = False

    @property
    def title(self) -> str:
        return f"quantize to {self.grid}"

    @property
    def block_spec(self) -> BlockSpec:
        options = self.up, self.saturate or not self.up, self.alg, self.random_bits, self.parts
        return BlockSpec(FLOATS[self.source], BLOCKS[str(self.grid)], *options)

    @property
    def lengths(self) -> dict[int, int]:
        """A block's length along each of its axes."""
        if isinstance(self.block, tuple):
            return dict(zip((-2, -1), self.block, strict=True))
        return {self.axis: self.block or BLOCKS[str(self.grid)].size}

    @property
    def dtypes(self) -> tuple[str, ...]:
        return (self.dtype,) * (1 + self.parts)

    def shapes(self, *inputs: Shape) -> Sequence[Shape]:
        scales = list(inputs[0])
        for axis, length in self.lengths.items():
            if scales[axis] is not None:
                scales[axis] = (scales[axis] + length - 1) // length
        return [tuple(scales), inputs[0]] if self.parts else inputs[:1]

    @property
    def layout(self) -> Literal["contiguous", "kept", "pointwise"]:
        return "contiguous" if self.parts else "kept"

    @property
    def differentiable(self) -> bool:
        return not self.parts

    def split(self, *ranks: int) -> Split:
        return super().split(*ranks)._replace(steps=dict(self.lengths.items()))

    @property
    def _widen_scales(self) -> Cast:
        return Cast(self.dtype, BLOCKS[str(self.grid)].scale)

    def _run(self, outer: np.ndarray | None, x: np.ndarray, random: np.ndarray | None = None) -> Any:
        from .._engines.cpu.blocks import quantize_array

        shapes = self.shapes(x.shape)
        if not x.size:
            return from_tuple([np.empty(shape, self.dtype) for shape in shapes])
        if random is not None and self.alg:
            check_keys(random, x.size)
        elif random is not None:
            random = checked_noise(random, self.random_bits or 0)
        scales, result = quantize_array(self.block_spec, self.mode, x, Tiling.of(x.shape, self.lengths), random, outer)
        if not self.parts:
            return result
        return self._widen_scales.run(scales.view(self._widen_scales.source).reshape(shapes[0])), result

    def _run_on_gpu(self, device: "Device", outer: "Tensor | None", x: "Tensor", keys: "Tensor | None" = None) -> Any:
        from .._engines.gpu.blocks import quantize_tensor
        from .._engines.gpu.elementwise import convert_tensor

        if keys is not None and self.alg is None:  # the caller's noise is checked on the host
            return None
        shapes = self.shapes(tuple(x.shape))
        if not x.numel():
            return from_tuple([device.empty(shape, self.dtype) for shape in shapes])
        tiling = Tiling.of(x.shape, self.lengths)
        scales, result = quantize_tensor(device, self.block_spec, self.mode, x, tiling, keys, outer)
        if not self.parts:
            return result
        return convert_tensor(device, self._widen_scales.spec, scales.view(shapes[0]), self.dtype), result

    @kernel("array")
    def lower(self, ops: ArrayOps, *arrays: Any) -> Any:
        spec, shape = self.block_spec, arrays[0].shape
        # A block that is longer than its axis would only be padded.
        lengths = {
            axis: max(1, min(length, shape[axis])) if isinstance(shape[axis], int) else length
            for axis, length in self.lengths.items()
        }

        def words(x: Any, *others: Any) -> tuple[Value, Value, Value | None, Value | None]:
            """The codes of the elements and of their scales, the tensor's scale, and the keys or the noise."""
            codes, outer = codes_of(ops, x, self.source), None
            if spec.format.two_levels:
                spread = others[-1][(..., *[None] * (len(shape) - len(others[-1].shape)))]
                outer = ops.resize(codes_of(ops, spread, "float32"), spec.width)
            largest = blocks.magnitude(spec.source, codes)
            for axis, length in lengths.items():
                largest = ops.block_maximum(largest, axis, length)
            scales = ops.resize(blocks.block_scale(ops, spec, ops.resize(largest, spec.width), outer), 8)
            return codes, scales, outer, random_words(ops, others[0] if self.mode == "stochastic" else None)

        def rule(ops: ArrayOps, codes: Value, scales: Value, outer: Value | None, random: Value | None) -> Value:
            for axis, length in lengths.items():
                scales = ops.spread(scales, axis, length, codes)
            operands = ops.resize(codes, spec.width), ops.resize(scales, spec.width), outer
            noise = noise_of(ops, self.alg, self.random_bits, codes, random)
            return blocks.quantize(ops, spec, blocks.element_constants(spec, self.mode), *operands, *noise)

        def results(*arrays: Any) -> Value:
            return Value(ops, from_codes(ops, settle_ties(ops, rule, *words(*arrays)), self.dtype))

        def wide_scales(*arrays: Any) -> Value:
            codes = convert_codes(ops, self._widen_scales.spec, words(*arrays)[1])
            return Value(ops, from_codes(ops, codes, self.dtype))

        return from_tuple([ops.fused(part, arrays).raw for part in [wide_scales] * self.parts + [results]])

    @kernel("cpu")
    def run(self, *arrays: np.ndarray) -> Any:
        return self._run(None, *arrays)

    @kernel("cuda")
    def run_on_gpu(self, device: "Device", *tensors: "Tensor") -> Any:
        return self._run_on_gpu(device, None, *tensors)


@dataclass(frozen=True)
class CastScaledBlocks(CastBlocks, stored_name="nvfp4"):
    """Round onto NVFP4, whose scales are floats. The last input is the float32 scale of the whole tensor.

    Only the host can refuse a bad one. Elsewhere, it makes every result NaN.
    """

    faster_on_host = True

    @kernel("cpu")
    def run(self, *arrays: np.ndarray) -> Any:
        return self._run(checked_tensor_scale(arrays[-1]), *arrays[:-1])

    @kernel("cuda")
    def run_on_gpu(self, device: "Device", *tensors: "Tensor") -> Any:
        return self._run_on_gpu(device, tensors[-1], *tensors[:-1])

    @kernel("array")
    def lower(self, ops: ArrayOps, *arrays: Any) -> Any:
        return super().lower(ops, *arrays)


def checked_tensor_scale(scale: np.ndarray) -> np.ndarray:
    """Checked by its bits, since the calling thread may flush subnormals."""
    codes = np.asarray(scale, np.float32).view(np.uint32)
    if not ((codes > 0) & (codes <= FLOATS["float32"]._max_code)).all():
        raise ValueError(f"tensor_scale must be positive and finite in float32, not {scale}; or pass 'auto'")
    return scale


class _Largest(NamedTuple):
    """The largest of some pieces' scales, as codes."""

    codes: np.ndarray

    def merge(self, other: "_Largest") -> "_Largest":
        return _Largest(np.maximum(self.codes, other.codes))


@dataclass(frozen=True)
class TensorScale(Operation, stored_name="tensor_scale"):
    """The scale that suits a tensor, which is the last `rank` axes. A whole's is the largest of its pieces'."""

    source: str
    grid: str
    rank: int
    up: bool = False

    faster_on_host = True

    @property
    def title(self) -> str:
        return "quantize with tensor_scale='auto'"

    @property
    def block_spec(self) -> BlockSpec:
        return BlockSpec(FLOATS[self.source], BLOCKS[self.grid], self.up)

    def shapes(self, *inputs: Shape) -> Sequence[Shape]:
        return [inputs[0][: -self.rank]]

    @kernel("cpu")
    def run(self, x: np.ndarray) -> np.ndarray:
        from .._engines.cpu.blocks import tensor_scales

        check_source(x, self.source)
        [shape] = self.shapes(x.shape)
        if not (count := math.prod(shape)):
            return np.empty(shape, self.dtype)
        return tensor_scales(self.block_spec, x if x.size else np.zeros(count, x.dtype), count).reshape(shape)

    @kernel("cuda")
    def run_on_gpu(self, device: "Device", x: "Tensor") -> "Tensor":
        from .._engines.gpu.blocks import tensor_scales

        return tensor_scales(device, self.block_spec, x, self.shapes(tuple(x.shape))[0])

    @kernel("array")
    def lower(self, ops: ReductionOps, x: Any) -> Any:
        spec = self.block_spec

        def scale(x: Any) -> Value:
            magnitudes = blocks.finite_magnitude(ops, spec.source, codes_of(ops, x, self.source))
            largest = ops.resize(ops.largest(magnitudes, range(-self.rank, 0)), spec.width)
            return Value(ops, from_codes(ops, blocks.tensor_scale(ops, spec, largest), self.dtype))

        return ops.fused(scale, [x]).raw

    @property
    def differentiable(self) -> bool:
        return False

    def jvp(self, xp: Math, inputs: Sequence[Any], tangents: Sequence[Any]) -> None:
        return None

    def vjp(self, xp: Math, inputs: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        return [None]

    def split(self, *ranks: int) -> Split:
        return Split([range(-ranks[0], 0)], [range(-ranks[0], -self.rank)])

    def partial(self, *pieces: np.ndarray, rough: bool = False) -> _Largest:
        return _Largest(self(*pieces).view(np.uint32))

    def merge_on_gpu(
        self, device: "Device", whole: Shape, groups: Sequence[tuple["Ranks", Sequence["Tensor"]]]
    ) -> "Tensor":
        [(ranks, [x])] = groups
        scale = self.run_on_gpu(device, x)
        ranks.maximize(scale.view(device.empty((0,), "int32").dtype))  # as codes, since a collective may flush floats
        return scale

    def finish(self, partial: _Largest) -> np.ndarray:
        return np.asarray(partial.codes).view(np.float32)
