"""Moves an array as roundings would, and records how far that moved later ones."""

from functools import cache
from math import prod

import numpy as np

from .layer import Noise, is_16_bit, unit
from .sums import Sums

_PERIOD = 65521  # a prime, so that the pattern lines up with no axis
_SAMPLED = 61  # elements that are looked at first, spaced so as to line up with no axis
_WHOLE_STEP = 1.5  # roundings: enough to reach a neighbouring value

# The roundings in a move. A 16-bit layer sums in float32 and rounds once. A wider one rounds at each term.
_NARROW_AMPLITUDE = 0.5
_WIDE_AMPLITUDE = 3


def amplitude(precision: str) -> float:
    """The relative size of a move."""
    return unit(precision) * (_NARROW_AMPLITUDE if is_16_bit(precision) else _WIDE_AMPLITUDE)


def sample_of(values: np.ndarray) -> np.ndarray:
    return values.flat[:: max(1, values.size // _SAMPLED)]


@cache
def _pattern() -> np.ndarray:
    """Uniform numbers with a variance of 1."""
    return np.tile(np.random.default_rng(0).uniform(-(3**0.5), 3**0.5, _PERIOD), 2)


@cache
def _errors() -> np.ndarray:
    return (_pattern() / (2 * 3**0.5)).astype(np.float32)


def rounding_errors(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Uniform numbers between -1/2 and 1/2. A repeated pattern costs a tenth of fresh ones."""
    start = rng.integers(_PERIOD)
    return np.resize(_errors()[start : start + min(_PERIOD, prod(shape))], shape)


@cache
def _factors(size: float, dtype: type) -> np.ndarray:
    return (1 + size * _pattern()).astype(dtype)


def is_whole(values: np.ndarray) -> bool:
    """Whether these are all whole numbers, as masks and indices are. No rounding changes those."""
    with np.errstate(all="ignore"):
        return all((np.floor(a) == a).all() for a in (sample_of(values), values))


def moved(values: np.ndarray, precision: str, rng: np.random.Generator, outliers: float | None = None) -> np.ndarray:
    """`values` times random factors near 1.

    One factor is each element's own. Another is its channel's, as the rounding of weights is: no mean removes that.
    In 16 bits most factors round away, so elements beyond `outliers`, which may outweigh the rest, get a whole step.
    """
    dtype = np.float64 if values.real.dtype.itemsize > 4 else np.float32
    size = amplitude(precision)
    channels = np.ones((), dtype)
    for axis in {1, values.ndim - 1} if values.ndim > 2 else ():
        shape = [n if k == axis else 1 for k, n in enumerate(values.shape)]
        channels = channels * (1 + min(size / 2, unit(precision) / 2) * rng.standard_normal(shape)).astype(dtype)
    factors = _factors(size, dtype)[rng.integers(_PERIOD) :]
    with np.errstate(all="ignore"):
        result = np.asarray(np.multiply(values, channels, dtype=np.result_type(values, dtype), order="C"))
        flat = result.reshape(-1)
        for start in range(0, flat.size, _PERIOD):
            block = flat[start : start + _PERIOD]
            block *= factors[: block.size]
            if outliers and is_16_bit(precision):
                large = np.flatnonzero(abs(block) > outliers)
                step = _WHOLE_STEP * unit(precision) * np.sign(factors[large] - 1)
                block[large] = values.flat[start + large] * (1 + step)
        return result.astype(values.dtype, copy=False)


def moved_table(values: np.ndarray, precision: str, rng: np.random.Generator) -> np.ndarray:
    """A few constants, each moved by a whole step unless it is a whole number. Chance might leave the largest alone."""
    wide = values.astype(np.float64)
    factors = 1 + _WHOLE_STEP * unit(precision) * rng.choice([-1, 1], values.shape)
    return np.where(np.floor(wide) == wide, wide, wide * factors).astype(values.dtype)


def noise_of(runs: list[Sums]) -> Noise | None:
    """The mean of these runs' changes, or None if there was none."""
    if not any(run.largest for run in runs):
        return None
    return Noise(
        float(np.mean([run.whole[0] for run in runs])),
        max(run.largest for run in runs),
        float(np.sqrt(np.mean([(run.whole[1] / (run.whole[2] or 1)) ** 2 for run in runs]))),
        tuple(np.mean([axis[0] for axis in axes], axis=0) for axes in zip(*(run.slices for run in runs), strict=True)),
        len(runs),
    )
