"""The shortest transforms, as straight-line code. Each step is one float64 operation, and none is fused."""

import math
import operator
from collections.abc import Iterable, Sequence
from functools import reduce

import numpy as np

from ..complex_numbers import Complex
from .roots import roots_of_unity

RADICES = 8, 4, 2, 3, 5, 7, 11, 13
"""The lengths that have a butterfly, in the order in which they are taken out of a longer one."""


def butterfly(line: Sequence[Complex]) -> list[Complex]:
    """The transform of a line whose length is one of RADICES."""
    if len(line) == 1:
        return list(line)
    return _of_odd_length(line) if len(line) % 2 else _by_halves(line)


def _by_eighths(z: Complex, eighths: int) -> Complex:
    """Times exp(−2πi · eighths / 8), for up to three eighths."""
    if eighths % 2:
        z = (z + z.turned()).scaled(math.sqrt(0.5))
    return z.turned() if eighths >= 2 else z


def _by_halves(line: Sequence[Complex]) -> list[Complex]:
    evens = butterfly(line[::2])
    odds = [_by_eighths(z, 8 * k // len(line)) for k, z in enumerate(butterfly(line[1::2]))]
    return [*map(operator.add, evens, odds), *map(operator.sub, evens, odds)]


def _total(terms: Iterable[Complex]) -> Complex:
    return reduce(operator.add, terms)


def _of_odd_length(line: Sequence[Complex]) -> list[Complex]:
    """The elements at j and −j share a cosine, and their sines are opposite."""
    length = len(line)
    roots = roots_of_unity(np.arange(length), length).tolist()
    places = range(1, length // 2 + 1)
    sums = {j: line[j] + line[-j] for j in places}
    differences = {j: line[j] - line[-j] for j in places}
    out = [_total([line[0], *sums.values()])] * length
    for k in places:
        even = _total([line[0], *(sums[j].scaled(roots[j * k % length].real) for j in places)])
        odd = _total(differences[j].scaled(roots[j * k % length].imag) for j in places).turned()
        out[k] = even - odd
        out[-k] = even + odd
    return out
