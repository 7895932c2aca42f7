"""Householder reflections H = I − τvvᴴ with LAPACK's conventions, and the factorisations that are made of them.

For a vector x, β = −sign(Re x₀)·√⟦Σ|xᵢ|²⟧, where zero is positive. Then τ = (β − x₀) / β, v₀ = 1 and
vᵢ = xᵢ / (x₀ − β), so that Hᴴx = (β, 0, ...). x is first brought near 1 by a power of two. If it is (real, 0, ...)
already, τ = 0.

A column y becomes y − (τ·⟦vᴴy⟧)·v, with τ̄ for Hᴴ, unless τ = 0. Reflections are applied one at a time.

- QR reflects each column in turn onto the diagonal. Q is the reflections applied to the identity, from the last.
- A square matrix A becomes real and bidiagonal by reflecting column k of A, and then of Aᴴ, for each k.
- A Hermitian one becomes real and tridiagonal by A ← A − (vwᴴ + wvᴴ), where p = τ·⟦Av⟧ and w = p − ½τ·⟦pᴴv⟧·v.
"""

import math
from typing import NamedTuple

import numpy as np

from .routines import Lines, Number, Pointer, Routine, after, in_shares, line, step
from .scalars import exponent_of, larger_part, power_of_two, quotient, scaled, shrunk, zero_like
from .stacks import identities
from .sums import dot
from .vectors import subtract_multiple

# For the caches: no result depends on these.
_COLUMNS_AT_ONCE = 4
_PANEL = 48


class Reflections(NamedTuple):
    """Line k of `vectors` holds v₁, v₂... after its place k, as LAPACK's columns do."""

    vectors: np.ndarray
    taus: np.ndarray

    def part(self, first: int, last: int) -> "Reflections":
        """They act on the places from `first` on."""
        return Reflections(self.vectors[:, first:last, first:], self.taus[:, first:last])


class Band(NamedTuple):
    """Real bidiagonal or symmetric tridiagonal matrices. Each line of `beside` has a spare place at its end."""

    diagonal: np.ndarray
    beside: np.ndarray


@step
def _make_reflection(x: Pointer, count: int) -> Number:
    """Overwrite x with β, v₁, v₂... and return τ."""
    largest = larger_part(x[0])
    is_done = x[0].imag == 0
    for i in range(1, count):
        largest = max(largest, larger_part(x[i]))
        is_done &= x[i] == 0
    zero = zero_like(x[0])
    if is_done:
        return zero
    factor = power_of_two(-exponent_of(largest))
    for i in range(count):
        x[i] = scaled(x[i], factor)
    norm = math.sqrt(dot(zero, x, x, count, True).real)
    beta = norm if x[0].real < 0 else -norm
    gap = x[0] - beta
    for i in range(1, count):
        x[i] = quotient(x[i], gap)
    x[0] = beta / factor
    return shrunk(-gap, beta)


@step
def _reflect(tau: Number, v: Pointer, y: Pointer, count: int) -> Number:
    """Returns the multiple of v that it took away. It does not read v₀."""
    if tau == 0:
        return tau
    multiple = tau * dot(y[0], after(v, 1), after(y, 1), count - 1, True)
    y[0] -= multiple
    subtract_multiple(multiple, after(v, 1), after(y, 1), count - 1)
    return multiple


@Routine
def _factor_panel(columns: Lines, taus: Pointer) -> None:
    for k in range(min(columns.number, columns.length)):
        v = after(line(columns, k), k)
        taus[k] = _make_reflection(v, columns.length - k)
        for j in range(k + 1, columns.number):
            _reflect(taus[k].conjugate(), v, after(line(columns, j), k), columns.length - k)


@Routine
def _reflect_columns(columns: Lines, vectors: Lines, taus: Pointer, adjoint: int, reach: int) -> None:
    """Column j meets only the reflections up to j + reach."""
    for first in range(0, columns.number, _COLUMNS_AT_ONCE):
        for done in range(vectors.number):
            k = done if adjoint else vectors.number - 1 - done
            tau = taus[k].conjugate() if adjoint else taus[k]
            for j in range(max(first, k - reach), min(first + _COLUMNS_AT_ONCE, columns.number)):
                _reflect(tau, after(line(vectors, k), k), after(line(columns, j), k), columns.length - k)


def _reflect_by_panel(columns: np.ndarray, panel: Reflections, adjoint: bool, reach: int = _PANEL) -> None:
    def task(share: slice) -> None:
        _reflect_columns(columns[:, share], *panel, adjoint, reach + share.start)

    in_shares(task, columns, columns.shape[1])


def _panels(reflections: Reflections, length: int) -> list[tuple[int, Reflections]]:
    count = reflections.taus.shape[1]
    if reflections.vectors.shape[2] != length or count > min(reflections.vectors.shape[1:]):
        raise ValueError(f"{count} reflections in {reflections.vectors.shape[1:]} do not fit columns of {length}")
    return [(first, reflections.part(first, min(first + _PANEL, count))) for first in range(0, count, _PANEL)]


def qr(columns: np.ndarray) -> Reflections:
    """Overwrite matrices as LAPACK's `geqrf` does, with R and the vectors of the reflections whose product is Q."""
    count, width, height = columns.shape
    reflections = Reflections(columns, np.empty((count, min(width, height)), columns.dtype))
    for first, panel in _panels(reflections, height):
        _factor_panel(*panel)
        if (last := first + panel.taus.shape[1]) < width:
            _reflect_by_panel(columns[:, last:, first:], panel, adjoint=True)
    return reflections


def reflect(columns: np.ndarray, reflections: Reflections, adjoint: bool = False) -> None:
    """Multiply columns by Q, or by Qᴴ."""
    for first, panel in _panels(reflections, columns.shape[2])[:: 1 if adjoint else -1]:
        _reflect_by_panel(columns[:, :, first:], panel, adjoint)


def product_of(reflections: Reflections, width: int, border: int = 0) -> np.ndarray:
    """The first columns of Q. With a `border`, Q follows that many rows and columns of the identity."""
    count, _, height = reflections.vectors.shape
    columns = identities((count, width, height + border), reflections.vectors.dtype)
    for first, panel in _panels(reflections, height)[::-1]:
        _reflect_by_panel(columns[:, border + first :, border + first :], panel, adjoint=False, reach=0)
    return columns


@step
def _reduce_line(lines: Lines, k: int, start: int, taus: Pointer, multiples: Pointer, v: Pointer, w: Pointer) -> float:
    """Reflect line k onto its place `start`, and the later lines with it. Returns β.

    `lines` are the columns of A or of Aᴴ. Unless this is the first step, the other of those has just lost v·wᴴ, where
    v has its 1 at place k. So each line j here first loses v̄ⱼ·w. This leaves the next step's w in `multiples`.
    """
    count = lines.length - start
    own = after(line(lines, k), start)
    for j in range(k, lines.number):
        y = after(line(lines, j), start)
        if start > 0:
            weight = v[j].conjugate() if j > k else zero_like(v[j]) + 1
            subtract_multiple(weight, after(w, start), y, count)
        if j == k:
            taus[k] = _make_reflection(own, count)
        else:
            multiples[j] = _reflect(taus[k].conjugate(), own, y, count).conjugate()
    return own[0].real


@Routine
def _bidiagonalize(columns: Lines, rows: Lines, taus: Lines, work: Lines, diagonal: Pointer, beside: Pointer) -> None:
    left, right = line(work, 0), line(work, 1)
    for k in range(columns.number):
        diagonal[k] = _reduce_line(columns, k, k, line(taus, 0), left, line(rows, max(k - 1, 0)), right)
        if k + 1 < columns.number:
            beside[k] = _reduce_line(rows, k, k + 1, line(taus, 1), right, line(columns, k), left)


def bidiagonalize(columns: np.ndarray) -> tuple[Reflections, Band, Reflections]:
    """Square matrices as Q·B·Pᴴ, with B upper bidiagonal. P has a border of 1. A copy by rows takes each step too,
    with the same bits, so that every sum runs along a line."""
    count, n, _ = columns.shape
    rows = np.conjugate(columns.transpose(0, 2, 1), order="C")
    taus, work = np.zeros((2, count, 2, n), columns.dtype)
    band = Band(*np.zeros((2, count, n)))
    _bidiagonalize(columns, rows, taus, work, *band)
    return Reflections(columns, taus[:, 0]), band, Reflections(rows[:, :, 1:], taus[:, 1, :-1])


@Routine
def _tridiagonalize(columns: Lines, taus: Pointer, w: Pointer, diagonal: Pointer, beside: Pointer) -> None:
    for k in range(columns.number):
        diagonal[k] = line(columns, k)[k].real
        count = columns.number - k - 1
        if count == 0:
            return
        v = after(line(columns, k), k + 1)
        tau = taus[k] = _make_reflection(v, count)
        beside[k] = v[0].real
        if tau == 0:
            continue
        v[0] = 1
        for j in range(count):
            w[j] = tau * dot(zero_like(tau), after(line(columns, k + 1 + j), k + 1), v, count, True)
        subtract_multiple(scaled(tau, 0.5) * dot(zero_like(tau), w, v, count, True), v, w, count)
        for j in range(count):
            y = after(line(columns, k + 1 + j), k + 1)
            v_weight, w_weight = w[j].conjugate(), v[j].conjugate()
            for i in range(count):
                y[i] -= v[i] * v_weight + w[i] * w_weight


def tridiagonalize(columns: np.ndarray) -> tuple[Reflections, Band]:
    """Hermitian matrices, with both triangles filled, as Q·T·Qᴴ. Q has a border of 1."""
    count, n, _ = columns.shape
    taus, work = np.zeros((2, count, n), columns.dtype)
    band = Band(*np.zeros((2, count, n)))
    _tridiagonalize(columns, taus, work, *band)
    return Reflections(columns[:, :, 1:], taus[:, :-1]), band
