"""Rounding onto grids that need no dtype of their own."""

import operator
from dataclasses import astuple, replace
from typing import Any, Literal, TypedDict, Unpack, overload

import numpy as np

from .._arithmetic.casts.rounding import MODES, Rounding
from .._arithmetic.formats import BLOCKS, FLOATS, GRIDS, Format
from .._frameworks import Framework, framework_of
from .._frameworks.tracing import entry
from .._operations.blocks import CastBlocks, CastScaledBlocks, TensorScale, checked_tensor_scale
from .._operations.rounding import Cast, checked_noise
from .arguments import algorithm, broadcast_to, choice, companion, from_end, name_of, packed_key
from .types import Algorithm, Array, ArrayLike, ArrayT, DType, NumPyLike, Seed

# TensorFlow counts the blocks of an axis in int32.
_LONGEST_BLOCK = 1 << 30


class _Options(TypedDict, total=False):
    rounding: Rounding | Literal["stochastic"]
    seed: Seed | None
    alg: Algorithm
    offset: int | Array
    saturate: bool
    random_bits: int | None
    noise: ArrayLike | None
    axis: int
    block: int | tuple[int, int] | None
    scale: Literal["standard", "up"] | None


@overload
def quantize(
    x: NumPyLike,
    format: DType,
    *,
    tensor_scale: ArrayLike | Literal["auto"] | None = ...,
    return_parts: bool = ...,
    **options: Unpack[_Options],
) -> Any: ...
@overload
def quantize(
    x: ArrayT,
    format: DType,
    *,
    tensor_scale: ArrayLike | Literal["auto"] | None = ...,
    return_parts: Literal[False] = ...,
    **options: Unpack[_Options],
) -> ArrayT: ...
@overload
def quantize(
    x: ArrayT,
    format: DType,
    *,
    tensor_scale: Literal["auto"],
    return_parts: Literal[True],
    **options: Unpack[_Options],
) -> tuple[ArrayT, ArrayT, ArrayT]: ...
@overload
def quantize(
    x: ArrayT,
    format: DType,
    *,
    tensor_scale: ArrayLike | None = ...,
    return_parts: Literal[True],
    **options: Unpack[_Options],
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
    block: int | tuple[int, int] | None = None,
    scale: Literal["standard", "up"] | None = None,
    tensor_scale: ArrayLike | Literal["auto"] | None = None,
    return_parts: bool = False,
) -> Any:
    """Round `x` onto a format's grid, and keep its dtype.

    Special values and overflow are as for `cast`; a grid point beyond the range of x's dtype counts as overflow.
    A block that holds a NaN or an infinity becomes all NaN. The gradient is the identity.

    Args:
        x: A float64, float32, float16 or bfloat16 array.
        format: A `Format`, a dtype, "tf32", "e8m0", or a block format: "mxfp8_e4m3" ("mxfp8"), "mxfp8_e5m2",
            "mxfp6_e2m3" ("mxfp6"), "mxfp6_e3m2", "mxfp4", "mxint8" or "nvfp4".
        rounding: A mode of `cast`, or "stochastic", which needs `seed` or `noise`.
        seed, alg, offset: As for `stochastic_cast`.
        saturate: Give the largest finite value for overflow and infinities. Standard scales always do.
        random_bits: Use only this many random bits an element, 1 to 32, as hardware does.
        noise: The caller's own bits: integers below `2**random_bits` that broadcast to `x`. The magnitude rounds up
            when adding them to the rounded fraction carries.
        axis: The axis along which blocks run. The last block may be short.
        block: A length in place of the format's own, or `(rows, columns)` for blocks over the last two axes.
        scale: "standard" is the format's own rule, which may clip a block's largest values. "up" takes the smallest
            scale that clips nothing, and is the default for stochastic rounding, which clipping would bias. With it,
            unless `saturate` is set, a block that no scale can cover becomes NaN, and a result beyond x's dtype
            becomes infinite.
        tensor_scale: NVFP4's float32 scale for the whole tensor; 1 if not given. "auto" fits it to the largest finite
            magnitude, which keeps small tensors from rounding to zero.
        return_parts: For a block format, return `(scales, elements)` in float32, with no gradient. With
            `tensor_scale="auto"`, that scale comes third.

    **Standard scales.** A value is its element times its scales, rounded to nearest if x's dtype cannot hold that.

    - An MX scale is `2**(floor(log2(largest magnitude)) − the elements' highest exponent)`, within 2**±127, as in OCP's
      specification, gfloat and torchao's default.
    - An NVFP4 scale is the largest magnitude over `6 × tensor_scale`, since 6 is the largest element. It is rounded to
      nearest within 2⁻⁶ to 448, as in torchao. lastbit divides exactly where torchao multiplies by a rounded
      reciprocal, so the two can differ at a tie. Stochastic rounding then takes its fraction from a float64 quotient,
      which adds a bias of under 2⁻⁵² of the value.

    **With `scale="up"`**, stochastic elements are exactly unbiased, however small the values are. No NVFP4 scale covers
    a value above `2688 × tensor_scale`. An NVFP4 result with more bits than x's dtype is rounded to nearest, a bias of
    up to half a ULP; that needs a `tensor_scale` that is no power of two, or a subnormal result.

    **`tensor_scale="auto"`** is the largest finite magnitude over 2688, rounded to the nearest positive float32. With
    `scale="up"` it is rounded up to a power of two, so that nothing is clipped and the results fit a 16-bit dtype. A
    sharded or chunked array has one scale for the whole, and under `vmap` each member of the batch has its own. A scale
    that you pass must be positive and finite. If it is traced or lies on a GPU, it may not be checked, and a bad one
    then makes every result NaN.

    **With `random_bits=n`**, the value's position between its two neighbours is first rounded to a multiple of 1/2ⁿ,
    with ties to even. The noise is added to that, and the result is rounded down. Cutting the position short would
    instead pull every value toward zero (Fitzgibbon and Felix, arXiv 2504.20634). The results are those of gfloat's
    `RoundMode.Stochastic`. A seed's noise is the first `n` bits of `stochastic_cast`'s `U`, each inverted.

    >>> quantize([0.1, 0.3, 5.1], "float4_e2m1fn").tolist()
    [0.0, 0.5, 6.0]
    >>> scales, elements = quantize([0.1, 0.3, 48.0], "mxfp4", return_parts=True)
    >>> scales.tolist(), elements.tolist()
    ([8.0], [0.0, 0.0, 6.0])
    >>> quantize([7.5], "mxfp4").tolist(), quantize([7.5], "mxfp4", scale="up").tolist()
    ([6.0], [8.0])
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

    if scale is None:
        scale = "up" if mode == "stochastic" and grid in BLOCKS else "standard"
    up = choice("scale", scale, ("standard", "up")) == "up"
    two_levels = grid in BLOCKS and BLOCKS[str(grid)].two_levels
    if tensor_scale is not None and not two_levels:
        raise ValueError("tensor_scale belongs to the format 'nvfp4'; leave it out")
    if grid not in BLOCKS:
        if return_parts or up or block is not None:
            given = "return_parts" if return_parts else "scale" if up else "block"
            raise ValueError(f"only block formats take {given}=; leave it out, or use one of {', '.join(BLOCKS)}")
        return framework.apply(Cast(*fields), *inputs)

    rank = len(framework.shape(x))
    axis = from_end(axis, rank)
    operation = (CastScaledBlocks if two_levels else CastBlocks)(*fields, axis, False, _block(block, axis, rank), up)
    fitted = []
    if isinstance(tensor_scale, str):
        if tensor_scale != "auto":
            raise ValueError(f"tensor_scale must be 'auto' or one number, not {tensor_scale!r}")
        fitted.append(framework.apply(TensorScale("float32", source, str(grid), rank, up), x))
        inputs.append(framework.accept(fitted[0]))
    elif two_levels:
        inputs.append(_tensor_scale(framework, x, 1.0 if tensor_scale is None else tensor_scale))
    if not return_parts:
        return framework.apply(operation, *inputs)
    return (*framework.apply(replace(operation, dtype="float32", parts=True), *inputs), *fitted)


def _block(block: object, axis: int, rank: int) -> int | tuple[int, int] | None:
    def length(given: Any) -> int:
        if isinstance(given, bool) or not hasattr(given, "__index__"):
            raise TypeError(f"block must be a length, or a pair of them such as (16, 16); got {block!r}")
        if not 1 <= operator.index(given) <= _LONGEST_BLOCK:
            raise ValueError(f"a block's length must be from 1 to 2**30; got block={block!r}")
        return operator.index(given)

    if not (isinstance(block, tuple | list) and len(block) == 2):
        return None if block is None else length(block)
    if rank < 2:
        raise ValueError(f"block={block!r} covers two axes, but x has one; pass a single length")
    if axis != -1:
        raise ValueError(f"block={block!r} covers the last two axes; leave axis out, and move the axes that you mean")
    return length(block[0]), length(block[1])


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
    if isinstance(scale, int | float | np.number | np.ndarray) and not np.shape(scale):
        with np.errstate(over="ignore"):
            checked_tensor_scale(np.asarray(scale))  # only here, if the operation runs under a compiler or on a GPU
    scale = companion(framework, x, scale, np.float32)
    if framework.shape(scale):
        raise ValueError(f"tensor_scale must be one number, not an array of shape {framework.shape(scale)}")
    source = framework.dtype(scale).name
    return scale if source == "float32" else framework.apply(Cast("float32", source), scale)
