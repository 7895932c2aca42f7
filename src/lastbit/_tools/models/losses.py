"""What a quantised format does to a layer's weights, from a sample of them."""

from functools import cache
from typing import NamedTuple

import numpy as np

from ..._api.quantize import quantize
from ..._arithmetic.formats import BLOCKS, FLOATS, INTEGERS
from ..._frameworks.layers import Scales

_SAMPLE = 1 << 15  # weights of a layer that are rounded, along each of its axes
_UNSEEN_PEAK = 20  # the largest of a layer's weights over their root mean square, where they can't be read


def rms(x: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(x, dtype=np.float64))))


def _peaks(x: np.ndarray, group: int | None) -> np.ndarray:
    """The largest magnitude in each element's group along the last axis, or without a group in the whole."""
    if group is None:
        return abs(x).max()
    starts = np.arange(0, x.shape[-1], group)
    return np.maximum.reduceat(abs(x), starts, -1).repeat(min(group, x.shape[-1]), -1)[..., : x.shape[-1]]


def on_grid(x: np.ndarray, format: str, peaks: np.ndarray) -> np.ndarray:
    """`x` on the format's grid, scaled to reach `peaks`. A block format has its own scales."""
    if format in BLOCKS:
        return np.asarray(quantize(x, format, tensor_scale="auto" if BLOCKS[format].two_levels else None))
    scale = np.maximum(peaks / (INTEGERS.get(format) or FLOATS[format]).max, np.finfo(np.float32).tiny)
    return (np.rint(x / scale) if format in INTEGERS else (x / scale).astype(format).astype(x.dtype)) * scale


def _unscaled(x: np.ndarray, format: str) -> np.ndarray | None:
    """`x` in a format whose scale for the whole tensor is optional, without it. None if it needs one."""
    if format in BLOCKS:
        return np.asarray(quantize(x, format)) if BLOCKS[format].two_levels else None
    return x.astype(format).astype(x.dtype) if format in FLOATS and abs(x).max() <= FLOATS[format].max else None


class Loss(NamedTuple):
    """What rounding does to weights: a `factor` on them all, and the `size` of the rest as a part of their `rms`."""

    size: float
    factor: float = 1.0
    rms: float = 0.0


def _line_sums(x: np.ndarray) -> np.ndarray:
    return np.asarray(np.sum(x, -1, np.float64))


def _loss_of(weights: np.ndarray, rounded: np.ndarray) -> Loss:
    """The worse of the whole's and a typical line's, since one huge weight may outweigh all that are lost."""
    products, powers = _line_sums(weights * rounded), _line_sums(weights**2)
    live = powers > 0
    factor = min(products.sum() / powers.sum(), np.median(products[live] / powers[live]))
    rest = _line_sums((rounded - np.float32(factor) * weights) ** 2)
    square = max(rest.sum() / powers.sum(), np.median(rest[live] / powers[live]))
    return Loss(float(square) ** 0.5, float(factor), rms(weights))


def loss_in(weight: np.ndarray, scales: Scales) -> Loss:
    """Libraries store weights either way round, so this is the worse of the two ways to group them."""
    matrix = weight.reshape(len(weight), -1)
    peak = None if scales.weights else max(float(matrix.max()), -float(matrix.min()))
    losses = [Loss(0.0)]
    for lines in (matrix, matrix.T):
        sample = np.array(lines[:: 1 + lines.size // _SAMPLE * 2], np.float32, order="C")
        if sample.any():
            peaks = _peaks(sample, scales.weights) if peak is None else np.array(peak, np.float32)
            losses.append(_loss_of(sample, on_grid(sample, scales.format, peaks * (1 + scales.spare_bit))))
            if scales.is_assumed and (unscaled := _unscaled(sample, scales.format)) is not None:
                losses.append(_loss_of(sample, unscaled))
    return max(losses)


@cache
def usual_loss(scales: Scales) -> Loss:
    """For weights that can't be read. Trained ones have heavier tails than normal numbers, and a few outliers."""
    weights = np.random.default_rng(0).laplace(0, 0.5**0.5, (32, 1024))
    weights[0, 0] = _UNSEEN_PEAK
    return loss_in(weights, scales)._replace(rms=0.0)
