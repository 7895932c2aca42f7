"""Exact reductions of finite floats, in integers. It shares no arithmetic with the code that it judges."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import ml_dtypes
import numpy as np

_BLOCK = 1 << 15
_DIGIT = 27  # A digit shifted by under 16 places, and summed over a block, stays well inside int64.
_PLACES = 4
Terms = list[tuple[np.ndarray, np.ndarray]]
"""Pairs `(m, e)` of integer arrays that stand for the sum of their `m * 2**e`."""


@dataclass(frozen=True)
class Grid:
    """A format's values are the integers below `2**precision` times a power of two, `2**least` or more."""

    precision: int
    least: int
    max: float

    @classmethod
    def of(cls, dtype: np.dtype) -> "Grid":
        info = ml_dtypes.finfo(dtype)
        return cls(int(info.nmant) + 1, int(info.minexp) - int(info.nmant), float(info.max))

    def nearest(self, x: np.ndarray) -> np.ndarray:
        """Float64 values rounded to the grid, ties to even. Scaling by a power of two is exact, and so is `rint`."""
        unit = np.maximum(np.frexp(x)[1] - self.precision, self.least)
        return np.ldexp(np.rint(np.ldexp(x, -unit)), unit)


@dataclass(frozen=True)
class Exact:
    """Real numbers, each `(steps + rest) * 2**unit`: `unit` is its ULP's exponent, and `steps` is correctly rounded."""

    steps: np.ndarray
    rest: np.ndarray
    unit: np.ndarray
    grid: Grid

    @classmethod
    def of(cls, numerators: list[int], denominator: int, grid: Grid, *, root: bool = False) -> "Exact":
        """The quotients, or their square roots."""
        located = [_locate(abs(n), denominator, grid, root) for n in numerators]
        steps, rest, unit = np.array(located, np.float64).reshape(-1, 3).T
        signs = np.array([-1 if n < 0 else 1 for n in numerators])
        return cls(signs * steps, signs * rest, unit.astype(np.int64), grid)

    @cached_property
    def rounded(self) -> np.ndarray:
        """The right results, as float64."""
        with np.errstate(over="ignore"):
            values = np.ldexp(self.steps, self.unit)
        return np.where(np.abs(values) > self.grid.max, np.copysign(np.inf, values), values)

    def errors(self, actual: np.ndarray) -> np.ndarray:
        """The errors of float64 values in ULPs. NaN and infinity are infinitely wrong, but for a rightful overflow."""
        with np.errstate(over="ignore", invalid="ignore"):
            errors = np.abs(np.ldexp(actual, -self.unit) - self.steps - self.rest)
        return np.where(np.isfinite(actual), errors, np.where(actual == self.rounded, 0, np.inf))


def _locate(numerator: int, denominator: int, grid: Grid, root: bool) -> tuple[int, float, int]:
    if not numerator:
        return 0, 0.0, grid.least
    # The value is `whole * 2**scale` plus less than one such unit, where `whole` has 30 or more bits to spare.
    power = 2 if root else 1
    scale = (numerator.bit_length() - denominator.bit_length()) // power - grid.precision - 32
    shift = scale * power
    whole, left = divmod(numerator, denominator << shift) if shift > 0 else divmod(numerator << -shift, denominator)
    if root:
        square, whole = whole, math.isqrt(whole)
        left = left or square - whole * whole
    unit = max(whole.bit_length() + scale - grid.precision, grid.least)
    step = 1 << (unit - scale)
    steps, rest = divmod(whole, step)
    if 2 * rest > step or (2 * rest == step and (left or steps & 1)):
        steps, rest = steps + 1, rest - step
    return steps, rest / step, unit


def _terms(x: np.ndarray, grid: Grid) -> Terms:
    fraction, exponent = np.frexp(x.astype(np.float64, order="C"))
    return _digits((fraction * 2.0**grid.precision).astype(np.int64), exponent - grid.precision, grid.precision)


def _digits(m: np.ndarray, e: np.ndarray, bits: int) -> Terms:
    return [(m, e)] if bits <= _DIGIT else [(m & (1 << _DIGIT) - 1, e), (m >> _DIGIT, e + _DIGIT)]


def _products(a: Terms, b: Terms, grid: Grid) -> Terms:
    return [digit for m, e in a for n, f in b for digit in _digits(m * n, e + f, 2 * grid.precision)]


def _row_totals(terms: Terms, least: int) -> np.ndarray:
    """Each row's sum, as a Python integer in units of `2**least`."""
    low = min(int(e.min()) for _, e in terms)
    width = ((max(int(e.max()) for _, e in terms) - low) >> _PLACES) + 1
    rows = len(terms[0][0])
    table = np.zeros(rows * width, np.int64)
    starts = np.arange(0, rows * width, width)[:, None]
    for m, e in terms:
        above = e - low
        np.add.at(table, (starts + (above >> _PLACES)).ravel(), (m << (above & (1 << _PLACES) - 1)).ravel())
    weights = np.array([1 << (low - least + (k << _PLACES)) for k in range(width)], object)
    return table.reshape(rows, width).astype(object) @ weights


def _blocks(rows: int, columns: int) -> Iterator[tuple[slice, slice]]:
    wide = min(columns, _BLOCK // min(rows, 8))
    for row in range(0, rows, _BLOCK // wide):
        for column in range(0, columns, wide):
            yield slice(row, row + _BLOCK // wide), slice(column, column + wide)


@dataclass(frozen=True)
class Moments:
    """For each row of a matrix, its sum in units of `1 / one` and its sum of squares in units of `1 / one**2`."""

    sums: list[int]
    squares: list[int]
    count: int
    grid: Grid

    @classmethod
    def of(cls, matrix: np.ndarray) -> "Moments":
        grid = Grid.of(matrix.dtype)
        sums, squares = np.zeros((2, len(matrix)), object)
        for rows, columns in _blocks(*matrix.shape):
            terms = _terms(matrix[rows, columns], grid)
            sums[rows] += _row_totals(terms, _least(grid))
            squares[rows] += _row_totals(_products(terms, terms, grid), 2 * _least(grid))
        return cls(sums.tolist(), squares.tolist(), matrix.shape[1], grid)

    def of_all_rows(self) -> "Moments":
        """The moments of the whole matrix."""
        return Moments([sum(self.sums)], [sum(self.squares)], self.count * len(self.sums), self.grid)

    def exact(self, operation: str) -> Exact:
        """Each row's "sum", "mean", "var" or "norm"."""
        one = 1 << -_least(self.grid)
        if operation == "var":
            spreads = [self.count * square - total**2 for total, square in zip(self.sums, self.squares, strict=True)]
            return Exact.of(spreads, (self.count * one) ** 2, self.grid)
        if operation == "norm":
            return Exact.of(self.squares, one**2, self.grid, root=True)
        return Exact.of(self.sums, one * {"sum": 1, "mean": self.count}[operation], self.grid)


def _least(grid: Grid) -> int:
    """No term has a lower exponent, though `frexp` shifts subnormals up to full precision."""
    return grid.least - grid.precision


def dot(x: np.ndarray, y: np.ndarray) -> Exact:
    return matmul(x[None], y[:, None])


def matmul(x: np.ndarray, y: np.ndarray) -> Exact:
    """The elements of the product of two matrices, in C order."""
    grid, totals = Grid.of(x.dtype), np.zeros((len(x), y.shape[1]), object)
    for columns, span in _blocks(*y.T.shape):
        terms = _terms(y.T[columns, span], grid)
        for row, total in zip(x, totals, strict=True):
            total[columns] += _row_totals(_products(_terms(row[None, span], grid), terms, grid), 2 * _least(grid))
    return Exact.of(totals.ravel().tolist(), 1 << -2 * _least(grid), grid)


def prefixes(x: np.ndarray, stride: int) -> Exact:
    """The sums of the first `stride`, `2 * stride` and so on elements of a vector."""
    grid = Grid.of(x.dtype)
    matrix = x[: len(x) // stride * stride].reshape(-1, stride)
    sums = np.zeros(len(matrix), object)
    for rows, columns in _blocks(*matrix.shape):
        sums[rows] += _row_totals(_terms(matrix[rows, columns], grid), _least(grid))
    return Exact.of(np.cumsum(sums).tolist(), 1 << -_least(grid), grid)
