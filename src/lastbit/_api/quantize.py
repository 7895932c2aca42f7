"""Rounding onto grids that need no dtype of their own."""

import operator
from dataclasses import astuple, replace
from typing import Any, Literal, TypedDict, Unpack, overload

import numpy as np

from .._arithmetic.casts.rounding import MODES, Rounding
from .._arithmetic.formats import BLOCKS, FLOATS, GRIDS, Format
from .._frameworks import Framework, framework_of
from .._frameworks.tracing import entry
from .._operations.blocks import CastBlocks, CastScaledBlocks
from .._operations.rounding import Cast, checked_noise
from .arguments import algorithm, broadcast_to, choice, companion, from_end, name_of, packed_key
from .types import Algorithm, Array, ArrayLike, ArrayT, DType, NumPyLike, Seed


class _Options(TypedDict, total=False):
    rounding: Rounding | Literal["stochastic"]
    seed: Seed | None
    alg: Algorithm
    offset: int | Array
    saturate: bool
    random_bits: int | None
    noise: ArrayLike | None
    axis: int
    tensor_scale: ArrayLike | None


@overload
def quantize(x: NumPyLike, format: DType, *, return_parts: bool = ..., **options: Unpack[_Options]) -> Any: ...
@overload
def quantize(
    x: ArrayT, format: DType, *, return_parts: Literal[False] = ..., **options: Unpack[_Options]
) -> ArrayT: ...
@overload
def quantize(
    x: ArrayT, format: DType, *, return_parts: Literal[True], **options: Unpack[_Options]
) -> tuple[ArrayT, ArrayT]: ...
@entry
def quantize(
    x: Any,
    format: Format | DType,
    *,
    rounding: Rounding | Literal["stochastic"] = "nearest_even",
    seed: Seed | None = None,
    alg: Algorithm = "auto_select",
    offset: int | Array = 0,
    saturate: bool = False,
    random_bits: int | None = None,
    noise: ArrayLike | None = None,
    axis: int = -1,
    tensor_scale: ArrayLike | None = None,
    return_parts: bool = False,
) -> Any:
    """Round `x` onto a format's grid, and keep its dtype.

    Special values and overflow are as for `cast`; a grid point beyond the range of x's dtype counts as overflow.
    Block formats always saturate, and a block that holds a NaN or an infinity becomes all NaN. The gradient is the
    identity.

    Args:
        x: A float64, float32, float16 or bfloat16 array.
        format: A `Format`, a dtype, "tf32", "e8m0", or a block format: "mxfp8_e4m3" ("mxfp8"), "mxfp8_e5m2",
            "mxfp6_e2m3" ("mxfp6"), "mxfp6_e3m2", "mxfp4", "mxint8" or "nvfp4".
        rounding: A mode of `cast`, or "stochastic", which needs `seed` or `noise`.
        seed, alg, offset: As for `stochastic_cast`.
        saturate: Give the largest finite value for overflow and infinities.
        random_bits: Use only this many random bits an element, 1 to 32, as hardware does.
        noise: The caller's own bits: integers below `2**random_bits` that broadcast to `x`. The magnitude rounds up
            when adding them to the rounded fraction carries.
        axis: The axis along which blocks run. The last block may be short.
        tensor_scale: NVFP4's second-level float32 scale; 1 if not given.
        return_parts: For a block format, return `(scales, elements)` in float32, with no gradient.

    >>> quantize([0.1, 0.3, 5.1], "float4_e2m1fn").tolist()
    [0.0, 0.5, 6.0]
    >>> scales, elements = quantize([0.1, 0.3, 48.0], "mxfp4", return_parts=True)
    >>> scales.tolist(), elements.tolist()
    ([8.0], [0.0, 0.0, 6.0])
    """
    framework = framework_of(x)
    x = framework.accept(x)
    source = framework.dtype(x).name
    if source not in FLOATS or FLOATS[source].bits < 16:
        raise TypeError(f"quantize keeps x's dtype, and {source} cannot hold other grids; cast x to float32 first")
    grid = astuple(format)[:-1] if isinstance(format, Format) else choice("format", name_of(format), [*GRIDS, *BLOCKS])
    mode = choice("rounding", rounding, [*MODES, "stochastic"])
    bits = _checked_bits(mode, seed, noise, random_bits)
    fields = source, source, mode, bool(saturate), None if seed is None else algorithm(alg), bits, grid
    inputs = [x]
    if seed is not None:
        inputs.append(packed_key(framework, x, seed, offset))
    elif noise is not None:
        inputs.append(_noise_like(framework, x, noise, bits or 0))

    scaled = grid in BLOCKS and BLOCKS[str(grid)].scale != "float8_e8m0fnu"
    if tensor_scale is not None and not scaled:
        raise ValueError("tensor_scale belongs to the format 'nvfp4'; leave it out")
    if grid not in BLOCKS:
        if return_parts:
            raise ValueError(f"only block formats have scales and elements; use one of {', '.join(BLOCKS)}")
        return framework.apply(Cast(*fields), *inputs)
    if scaled:
        inputs.append(_tensor_scale(framework, x, 1.0 if tensor_scale is None else tensor_scale))
    operation = (CastScaledBlocks if scaled else CastBlocks)(*fields, from_end(axis, len(framework.shape(x))))
    return framework.apply(replace(operation, dtype="float32", parts=True) if return_parts else operation, *inputs)


def _checked_bits(mode: str, seed: Any, noise: Any, random_bits: int | None) -> int | None:
    if mode != "stochastic":
        if not (seed is None and noise is None and random_bits is None):
            raise ValueError("seed, noise and random_bits would be ignored; pass rounding='stochastic' with them")
    elif (seed is None) == (noise is None):
        raise ValueError("rounding='stochastic' needs either a seed or noise; pass exactly one")
    if random_bits is None:
        if noise is not None:
            raise ValueError("say how many bits the noise has, with random_bits=")
        return None
    if not 1 <= operator.index(random_bits) <= 32:
        raise ValueError(f"random_bits must be from 1 to 32, not {random_bits}; leave it out for exact rounding")
    return operator.index(random_bits)


def _noise_like(framework: Framework, x: Any, noise: Any, bits: int) -> Any:
    owner = framework_of(noise)
    if (dtype := owner.dtype(noise)).kind not in "iub":
        raise TypeError(f"noise must be integers below 2**random_bits, not {dtype}")
    if owner is not framework and not framework.has_dtype(dtype):  # JAX would wrap 64-bit integers into int32
        noise = checked_noise(owner.to_numpy(noise), bits)
    return broadcast_to(framework, companion(framework, x, noise), x, "noise")


def _tensor_scale(framework: Framework, x: Any, scale: Any) -> Any:
    scale = companion(framework, x, scale, np.float32)
    if framework.shape(scale):
        raise ValueError(f"tensor_scale must be one number, not an array of shape {framework.shape(scale)}")
    source = framework.dtype(scale).name
    return scale if source == "float32" else framework.apply(Cast("float32", source), scale)
