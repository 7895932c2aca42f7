"""Casts, and quantization element by element."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from .._arithmetic.casts import conversion
from .._arithmetic.casts.conversion import CastSpec
from .._arithmetic.casts.random import Stream, check_indices
from .._arithmetic.formats import FORMATS, GRIDS, Format, Integer, storage_bits
from .._arithmetic.symbolic import Value
from .._engines.array.ties import settle_ties
from .._engines.array.word_ops import ArrayOps
from .._engines.cpu.memory import new_array
from .base import Math, Operation, Shape, kernel
from .splitting import Span, Split, run_starts

if TYPE_CHECKING:
    from .._engines.gpu.compiler import Device, Tensor


@dataclass(frozen=True)
class Cast(Operation, stored_name="cast"):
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
        check_source(arrays[0], self.source)
        return super().__call__(*arrays)

    @kernel("cuda")
    def run_on_gpu(self, device: "Device", *tensors: "Tensor") -> "Tensor | None":
        from .._engines.gpu.elementwise import convert_tensor

        x, key = tensors[0], tensors[1] if len(tensors) > 1 else None
        if key is not None and self.alg is None:  # the caller's noise is checked on the host
            return None
        return convert_tensor(device, self.spec, x, self.dtype, key)

    @kernel("cpu")
    def run(self, *arrays: np.ndarray) -> np.ndarray:
        from .._engines.cpu.convert import convert_array, convert_runs

        spec, x, random = self.spec, arrays[0], arrays[-1]
        out = new_array(x.shape, np.dtype(self.dtype))
        if spec.alg is None:
            convert_array(spec, x, out, noise=checked_noise(random, spec.random_bits) if spec.random_bits else None)
        elif random.ndim == 1:
            key0, key1, low, high = random.tolist()
            check_indices(low + (high << 32), x.size)
            convert_array(spec, x, out, (key0, key1), low + (high << 32))
        elif x.size:
            check_keys(random, x.size)
            convert_runs(spec, x, out, random)
        return out

    @kernel("array")
    def lower(self, ops: ArrayOps, *arrays: Any) -> Any:
        source = ops.carrier(self.source)
        spec = self.spec._replace(source=FORMATS[source])

        def results(x: Any, random: Any = None) -> Value:
            return Value(ops, from_codes(ops, convert_codes(ops, spec, codes_of(ops, x, source), random), self.dtype))

        return ops.fused(results, arrays).raw

    @property
    def layout(self) -> Literal["contiguous", "kept", "pointwise"]:
        return "kept" if self.mode == "stochastic" else "pointwise"

    def split(self, *ranks: int) -> Split:
        labels = range(-ranks[0], 0)
        inputs = [
            labels if index <= (self.alg is None) and rank == ranks[0] else [None] * rank
            for index, rank in enumerate(ranks)
        ]
        return Split(inputs, [labels] * len(self.dtypes), positional=None if self.alg is None else 1)

    def for_piece(self, spans: Sequence[Span], whole: Shape, host_input: np.ndarray) -> np.ndarray:
        """A batch of keys that gives a piece the noise which the key gives it in the whole."""
        key0, key1, low, high = host_input.tolist()
        check_indices(low + (high << 32), math.prod(whole))
        offsets = run_starts(spans, whole) + (low + (high << 32))
        keys = np.empty((*offsets.shape, 4), np.uint32)
        keys[..., 0], keys[..., 1], keys[..., 2], keys[..., 3] = key0, key1, offsets & 0xFFFFFFFF, offsets >> 32
        return keys

    @property
    def linear(self) -> bool:
        return True

    def moved_by(self, tangents: Sequence[Any]) -> bool:
        return tangents[0] is not None

    def jvp(self, xp: Math, inputs: Sequence[Any], tangents: Sequence[Any]) -> Any:
        return xp.astype(tangents[0], self.dtype)

    def vjp(self, xp: Math, inputs: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        return [xp.astype(cotangents[0], self.source)] + [None] * (len(inputs) - 1)


@cache
def grid_of(grid: str | tuple[Any, ...]) -> Format | Integer:
    if isinstance(grid, str):
        return GRIDS[grid]
    exponent_bits, mantissa_bits, bias, subnormals, specials, signed, zero = grid
    return Format(
        exponent_bits, mantissa_bits, bias=bias, subnormals=subnormals, specials=specials, signed=signed, zero=zero
    )


def check_source(x: np.ndarray, source: str) -> None:
    """Kernels would read any bytes as the source's. A dtype's name leaves out the byte order, but is slow to get."""
    if x.dtype != source and x.dtype.name != source:
        raise TypeError(f"an array that claimed to be {source} holds {x.dtype}; convert it to one dtype first")


def check_keys(keys: np.ndarray, size: int) -> None:
    """Of keys that each serve an equal run of some elements."""
    offsets = keys[..., 2].astype(np.uint64) + (keys[..., 3].astype(np.uint64) << 32)
    check_indices(int(offsets.max()), size // offsets.size)


def checked_noise(noise: np.ndarray, bits: int) -> np.ndarray:
    if noise.size and not 0 <= int(noise.min()) <= int(noise.max()) < 1 << bits:
        raise ValueError(
            f"noise runs from {noise.min()} to {noise.max()}, but random_bits={bits} takes 0 to {(1 << bits) - 1}; "
            "mask it, or raise random_bits"
        )
    return noise.astype(np.uint32, copy=False)


def codes_of(ops: ArrayOps, x: Any, dtype: str) -> Value:
    return Value(ops, ops.bitcast(ops.astype(x, dtype), f"uint{storage_bits(FORMATS[dtype])}"))


def random_words(ops: ArrayOps, random: Any) -> Value | None:
    """Keys or the caller's noise, if there are any."""
    return None if random is None else Value(ops, ops.astype(random, "uint32"))


def noise_of(
    ops: ArrayOps, alg: str | None, random_bits: int | None, codes: Value, random: Value | None
) -> tuple[Stream | None, Value | None]:
    """A rule's `stream` and `noise`, from keys or from the caller's noise."""
    if random is None:
        return None, None
    if alg is None:
        return None, random & ((1 << (random_bits or 0)) - 1)
    batch = len(random.raw.shape) - 1
    spread = (None,) * (len(codes.raw.shape) - batch)
    key0, key1, start, carried = (Value(ops, random.raw[(..., i, *spread)]) for i in range(4))
    low, high = ops.positions(codes, batch)
    low = low + start
    return Stream(alg, (key0, key1), low, high + carried + ops.resize(low < start, 32)), None


def convert_codes(ops: ArrayOps, spec: CastSpec, codes: Value, random: Any = None) -> Value:
    """The conversion rule as array operations."""
    variant, target = conversion.prepare(spec)

    def rule(ops: ArrayOps, codes: Value, random: Value | None) -> Value:
        noise = noise_of(ops, spec.alg, spec.random_bits, codes, random)
        return conversion.convert(ops, variant, target, ops.resize(codes, variant.width), *noise)

    # Only an integer can be a word of all ones. A NaN has no payload.
    fills_word = isinstance(spec.target, Integer) and spec.target.bits == variant.width
    inputs = codes, random_words(ops, random)
    return rule(ops, *inputs) if fills_word else settle_ties(ops, rule, *inputs)


def from_codes(ops: ArrayOps, codes: Value, dtype: str) -> Any:
    """Codes as an array of their dtype."""
    carrier = ops.carrier(dtype)
    if carrier != dtype:
        codes = convert_codes(ops, Cast(carrier, dtype).spec, codes)
    return ops.astype(ops.bitcast(ops.resize(codes, storage_bits(FORMATS[carrier])).raw, carrier), dtype)
