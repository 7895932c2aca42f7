"""How much of a difference the rounding of a model's constants may explain.

A cast to 16 bits rounds constants such as RoPE's frequencies. That costs little on a short input, but the error grows
with the position, and a right port avoids it. So it counts as rounding only up to a bound.
"""

from dataclasses import replace
from math import sqrt

import numpy as np

from .hints import Hint
from .layer import Layer, coarser, is_16_bit
from .noise import amplitude
from .pairing import Pair

_MOST = 6  # times one rounding of the layer itself
HINT = Hint(
    "precision",
    "Rounding its constants to 16 bits, as model.to(dtype) does to RoPE's frequencies, costs this much on this input: "
    "keep those buffers in float32, as from_pretrained(dtype=...) does",
)


def bound(layer: Layer, power: float) -> float:
    """The most squared noise that constants may explain in a layer whose mean square is `power`."""
    return (_MOST * amplitude(layer.precision)) ** 2 * power


def dominate(layer: Layer) -> bool:
    """Whether the constants cause more noise in it than the bound."""
    return layer.is_float and layer.noise is not None and layer.noise.counted < 1


def with_wide_side_bounded(pair: Pair) -> Pair:
    """A 32-bit model's noise is scaled up to stand for a 16-bit one's, whose constants need not be rounded at all."""
    precision = coarser(pair.actual.precision, pair.expected.precision)
    if not is_16_bit(precision):
        return pair
    actual, expected = (x if x.precision == precision else _bounded(x) for x in (pair.actual, pair.expected))
    return replace(pair, actual=actual, expected=expected)


def with_both_bounded(pair: Pair) -> Pair | None:
    """None if neither side is in 16 bits and has noise beyond the bound."""
    if not any(is_16_bit(x.precision) and dominate(x) for x in (pair.actual, pair.expected)):
        return None
    return replace(pair, actual=_bounded(pair.actual), expected=_bounded(pair.expected))


def _bounded(layer: Layer) -> Layer:
    if (noise := layer.noise) is None or noise.counted == 1:
        return layer
    square = noise.square * noise.counted
    shrunk = replace(
        noise,
        square=square,
        largest=noise.largest * sqrt(noise.counted),
        slope=noise.slope * sqrt(noise.counted),
        # The constants' part may lie in a few slices, so a quiet one keeps its noise.
        slices=tuple(np.maximum(axis * noise.counted, np.minimum(axis, square)) for axis in noise.slices),
        counted=1.0,
    )
    return replace(layer, noise=shrunk)
