"""Multiplies float8 weights by their scales, where the convention is certain. Any other case is refused."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..._arithmetic.formats import FLOATS
from ..._tree import leaves
from .errors import UserError
from .formats.opening import read_json
from .quantized import Quantized, is_activation_scale, split_name
from .tensor import PIECE, Checkpoint, Tensor

CONFIG_KEYS = ("quantization_config", "compression_config")
# The values of `quant_method` under which a weight is its codes times one scale for each block.
_METHODS = ("fp8", "mxfp8", "fbgemm_fp8", "compressed-tensors")
# With any of these, the loader does more to a layer than scale its weight.
_FURTHER_STEPS = ("transform_config", "sparsity_config")
ELSEWHERE = "dequantize it with the library that wrote it, or leave it as it is with --exclude"


@dataclass(frozen=True)
class Scheme:
    """What the files beside a set of weights say of their quantization.

    Attributes:
        config: The config.json that calls them quantized, if there is one.
        block_sides: The lengths of blocks that it names, for rows and for columns.
        obstacle: Why a scale that seems plain may not be.
    """

    config: Path | None = None
    block_sides: tuple[list[int], list[int]] = field(default_factory=lambda: ([], []))
    obstacle: str | None = None


def scheme_of(checkpoint: Checkpoint) -> Scheme:
    folder = checkpoint.path.parent
    config = folder / "config.json"
    settings = {}
    for keys, value in leaves(read_json(config) if config.exists() else None):
        if value and (start := next((k for k, key in enumerate(keys) if key in CONFIG_KEYS), None)) is not None:
            settings[keys[start + 1 :]] = value
    if not settings:
        marks = [*checkpoint.metadata, *(path.name for path in sorted(folder.glob("*config*.json")))]
        mark = next((mark for mark in marks if "quant" in mark.lower()), None)
        return Scheme(obstacle=mark and f"lastbit does not know the scheme in {mark}")
    return Scheme(config, _block_sides(settings), _obstacle(settings))


def _obstacle(settings: dict[tuple[Any, ...], Any]) -> str | None:
    method = settings.get(("quant_method",))
    if str(method).lower() not in _METHODS:
        return f"lastbit does not know config.json's quant_method, {method!r}"
    further = next((keys[0] for keys in settings if keys[0] in _FURTHER_STEPS), None)
    return further and f"config.json has a {further}"


def _block_sides(settings: dict[tuple[Any, ...], Any]) -> tuple[list[int], list[int]]:
    sides: tuple[list[int], list[int]] = [], []
    for keys, value in settings.items():
        if not isinstance(value, int) or value < 1:
            continue
        if keys[-2:] == ("weights", "group_size"):
            sides[1].append(value)
        elif keys[-2:-1] in (("weight_block_size",), ("block_structure",)) and keys[-1] in (0, 1):
            sides[keys[-1]].append(value)
    return sides


def own_scale(key: str, quantized: Quantized) -> str | None:
    """The scale of a weight, if its name says that it multiplies. Despite its name, `weight_scale_inv` does."""
    names = [f"{key}_scale_inv", *([f"{key}_scale"] if split_name(key)[1] == "weight" else [])]
    found = [name for name in names if name in quantized.weights.get(key, ())]
    return found[0] if len(found) == 1 else None


def times_scale(key: str, checkpoint: Checkpoint, quantized: Quantized, scheme: Scheme, siblings: list[str]) -> Tensor:
    """A weight times its scale, in float64, which holds each product exactly. `siblings` are its module's tensors."""

    def refusal(cause: str) -> UserError:
        return UserError(f"{checkpoint.path}: can't apply the scale of {key!r}, since {cause}; {ELSEWHERE}")

    name = own_scale(key, quantized)
    understood = {own_scale(other, quantized) for other in siblings}
    integers = [other for other in siblings if checkpoint.tensors[other].dtype.name not in FLOATS]
    for other in [*quantized.weights[key], *integers]:
        if other not in understood and (name is None or not is_activation_scale(other)):
            raise refusal(f"lastbit does not know how {other!r} acts on it")
    if name is None or scheme.obstacle:
        raise refusal(scheme.obstacle or "it has none of its own")

    weight, scale = checkpoint.tensors[key], checkpoint.tensors[name]
    if scale.dtype == np.uint8 and scheme.config:
        values = scale.read().view("float8_e8m0fnu")  # exponents
    elif scale.dtype.name in FLOATS and scale.dtype != np.float64:
        values = scale.read()
    else:
        raise refusal(f"{name!r} is {scale.dtype.name}")
    sides = _sides(weight.shape, scale.shape, scheme) if scale.size != 1 else ()
    if sides is None:
        unknown = "" if scheme.config else ", and no config.json beside it gives their size"
        raise refusal(f"its shape {weight.shape} and its scale's {scale.shape} do not show the blocks{unknown}")
    return Tensor(np.dtype(np.float64), weight.shape, partial(_products, weight, values, sides))


def _sides(shape: tuple[int, ...], grid: tuple[int, ...], scheme: Scheme) -> tuple[int, ...] | None:
    """The length of a block along each axis, or None if it is in doubt."""
    if len(shape) != len(grid) or len(shape) < 2:
        return None
    if shape[-2] == shape[-1] and grid[-2:] == (1, shape[-1]):
        return None  # some kernels keep the scales of the rows as a row
    stated: list[list[int]] = [*([] for _ in shape[2:]), *scheme.block_sides]
    sides = []
    for length, blocks, options in zip(shape, grid, stated, strict=True):
        if blocks in (1, length):
            sides.append(length if blocks == 1 else 1)
            continue
        # A last block may be short, so 192 rows in two blocks may be 96 and 96, or 128 and 64.
        fitting = {side for side in options if -(-length // side) == blocks}
        if not fitting and blocks and length % blocks == 0 and (length // blocks).bit_count() == 1:
            fitting = {length // blocks}
        if len(fitting) != 1:
            return None
        sides.append(fitting.pop())
    return tuple(sides)


def _products(weight: Tensor, scales: np.ndarray, sides: tuple[int, ...]) -> Iterator[np.ndarray]:
    for index, piece in enumerate(weight.pieces()):
        factors = _factors(scales, sides, weight.shape, index * PIECE, piece.size) if sides else scales.reshape(1)
        with np.errstate(invalid="ignore"):
            products = piece.astype(np.float64) * factors.astype(np.float64)
        yield products


def _factors(scales: np.ndarray, sides: tuple[int, ...], shape: tuple[int, ...], start: int, count: int) -> np.ndarray:
    """The scale of each of `count` elements, from the one at `start` in C order."""
    width = shape[-1]
    rows = np.unravel_index(np.arange(start // width, (start + count - 1) // width + 1), shape[:-1])
    by_row = scales[tuple(index // side for index, side in zip(rows, sides[:-1], strict=True))]
    by_element = np.repeat(by_row, sides[-1], axis=1)[:, :width]
    return by_element.reshape(-1)[start % width :][:count]
