"""8-bit optimizer state, from its definition, in fractions."""

import math
from bisect import bisect_right
from fractions import Fraction

from oracles.stream import below


def _grid(codes, bias):
    return [Fraction(code % 8 + 8 * (code > 7), 8) * Fraction(2) ** (max(code // 8, 1) - bias) for code in range(codes)]


SIGNED, UNSIGNED = _grid(127, 7), _grid(255, 15)


def blocks(shape):
    """The indices of each block, in C order."""
    row = math.prod(shape[1:])
    return [range(r * row + at, r * row + min(at + 32, row)) for r in range(shape[0]) for at in range(0, row, 32)]


def encode(values, shape, signed, key):
    """The codes and the scales of a flat list of floats."""
    grid, codes, scales = SIGNED if signed else UNSIGNED, [], []
    for block in blocks(shape):
        largest = max((Fraction(abs(values[i])) for i in block if math.isfinite(values[i])), default=0)
        scales.append(next(s for s in range(40, 255) if largest <= grid[-1] * Fraction(2) ** (s - 127)))
        for i in block:
            if not math.isfinite(x := values[i]):
                codes.append(len(grid))
                continue
            size = Fraction(abs(x)) / Fraction(2) ** (scales[-1] - 127)
            code = bisect_right(grid, size) - 1
            if size > grid[code]:
                code += below("philox", key[0] + key[1] * 2**32, i)((size - grid[code]) / (grid[code + 1] - grid[code]))
            codes.append(code + 128 * (math.copysign(1, x) < 0) if signed else max(code, int(size > 0)))
    return codes, scales


def decode(codes, scales, shape, signed):
    def value(code, scale):
        if signed:
            sign, code = divmod(code, 128)
            return math.nan if code == 127 else math.ldexp(SIGNED[code], scale - 127) * (-1) ** sign
        return math.inf if code == 255 else math.ldexp(UNSIGNED[code], scale - 127)

    return [value(codes[i], scale) for block, scale in zip(blocks(shape), scales, strict=True) for i in block]
