"""Makes a band diagonal by sweeps of plane rotations, which it also applies to lines of vectors.

The last block of the band that has no negligible element beside its diagonal is swept, until none is left. A new block
is swept from its larger end, so that a graded matrix keeps its small values. A matrix's own numbers alone decide when
it stops, and its vectors play no part in that.

- Symmetric tridiagonal: implicit QL with Wilkinson's shift. eᵢ is negligible if eᵢ² ≤ 2⁻¹⁰⁶·|dᵢ·dᵢ₊₁|. After 30 sweeps
  that split nothing, as when their steps underflow, so is any that is under 2⁻⁵³ of the block's largest element.
- Bidiagonal: Demmel and Kahan, "Accurate singular values of bidiagonal matrices" (1990), with a tolerance of 2⁻⁵⁰. The
  shift is the smaller singular value of the last 2 × 2 block, or zero where that would cost small values their digits.

The band's largest element must be near 2**SCALE, and any eᵢ under 2⁻⁵⁰⁰ is negligible. Values are sorted by selection.
"""

from typing import NamedTuple

from .routines import Lines, Pointer, Routine, line, step
from .scalars import hypotenuse
from .vectors import exchange, rotate

SCALE = 400
_U = 2.0**-53
_TOLERANCE = 2.0**-50
_UNDERFLOWING = 2.0**-500
# Where the smallest value is under this share of the largest, divided by the block's length, there is no shift.
_TOO_SMALL_TO_SHIFT = 0.01
_PATIENCE = 30
_MOST_SWEEPS = 100  # for each value; it takes about two


class Block(NamedTuple):
    """`last` + 1 places on the diagonal: `start`, and then on in the `direction`, which is 1 or −1."""

    start: int
    direction: int
    last: int


@step
def _on(block: Block, i: int) -> int:
    return block.start + block.direction * i


@step
def _between(block: Block, i: int) -> int:
    """The index of the element beside the diagonal that joins the block's places i and i + 1."""
    return min(_on(block, i), _on(block, i + 1))


@step
def _rotation(f: float, g: float) -> tuple[float, float, float]:
    """The cosine and sine that turn (f, g) into (r, 0), and r."""
    if g == 0:
        return 1.0, 0.0, f
    r = hypotenuse(f, g)
    return f / r, g / r, r


@step
def _turn(vectors: Lines, block: Block, i: int, cosine: float, sine: float) -> None:
    rotate(cosine, sine, line(vectors, _on(block, i)), line(vectors, _on(block, i + 1)), vectors.length)


@step
def _next_block(d: Pointer, e: Pointer, end: int, before: Block) -> Block:
    """The last block up to `end` with no zero in `e`. It keeps the direction of the one before, if it is part of it."""
    while end > 0 and e[end - 1] == 0:
        end -= 1
    begin = end
    while begin > 0 and e[begin - 1] != 0:
        begin -= 1
    is_new = end < min(before.start, _on(before, before.last))
    downward = abs(d[begin]) >= abs(d[end]) if is_new else before.direction > 0
    return Block(begin if downward else end, 1 if downward else -1, end - begin)


@step
def _end_of(block: Block) -> int:
    return max(block.start, _on(block, block.last))


@step
def _sort(d: Pointer, sign: float, vectors: Lines, others: Lines) -> None:
    """So that sign·d ascends."""
    for i in range(vectors.number):
        best = i
        for j in range(i + 1, vectors.number):
            if sign * d[j] < sign * d[best]:
                best = j
        if best != i:
            d[i], d[best] = d[best], d[i]
            exchange(line(vectors, i), line(vectors, best), vectors.length)
            exchange(line(others, i), line(others, best), others.length)


@step
def _split_symmetric(d: Pointer, e: Pointer, block: Block, is_stuck: bool) -> bool:
    """Set the negligible elements to zero, and say whether there were any."""
    begin, end = _end_of(block) - block.last, _end_of(block)
    floor = _UNDERFLOWING
    for i in range(begin, end if is_stuck else begin):
        floor = max(floor, _U * max(abs(e[i]), max(abs(d[i]), abs(d[i + 1]))))
    found = False
    for i in range(begin, end):
        if e[i] * e[i] <= _U * _U * abs(d[i] * d[i + 1]) or abs(e[i]) < floor:
            e[i] = 0.0
            found = True
    return found


@step
def _sweep_symmetric(d: Pointer, e: Pointer, block: Block, vectors: Lines) -> None:
    corner, joint = _on(block, block.last), _between(block, block.last - 1)
    slope = (d[_on(block, block.last - 1)] - d[corner]) / (2 * e[joint])
    root = hypotenuse(slope, 1.0)
    g = d[block.start] - d[corner] + e[joint] / (slope - root if slope < 0 else slope + root)
    cosine = sine = 1.0
    moved = 0.0
    for i in range(block.last):
        bulge, kept = sine * e[_between(block, i)], cosine * e[_between(block, i)]
        cosine, sine, r = _rotation(g, bulge)
        if i:
            e[_between(block, i - 1)] = r
        g = d[_on(block, i)] - moved
        r = (d[_on(block, i + 1)] - g) * sine + 2 * cosine * kept
        moved = sine * r
        d[_on(block, i)] = g + moved
        g = cosine * r - kept
        _turn(vectors, block, i, cosine, sine)
    d[corner] -= moved
    e[joint] = g


@Routine
def diagonalize_symmetric(d: Pointer, e: Pointer, vectors: Lines) -> None:
    """Leave the eigenvalues in `d`, ascending, and zeros in `e` unless it failed."""
    n = vectors.number
    block = Block(n, 1, 0)
    sweeps = 0
    for _ in range(_MOST_SWEEPS * n):
        block = _next_block(d, e, min(_end_of(block), n - 1), block)
        if block.last == 0:
            break
        if _split_symmetric(d, e, block, sweeps >= _PATIENCE):
            sweeps = 0
        else:
            _sweep_symmetric(d, e, block, vectors)
            sweeps += 1
    no_others = Lines(vectors.start, n, 0, 0)
    _sort(d, 1.0, vectors, no_others)


@step
def _split_bidiagonal(d: Pointer, e: Pointer, block: Block) -> float:
    """Set a negligible element to zero and return −1, or else estimate the least singular value over the greatest."""
    joint = _between(block, block.last - 1)
    if abs(e[joint]) <= _TOLERANCE * abs(d[_on(block, block.last)]):
        e[joint] = 0.0
        return -1.0
    least = greatest = estimate = abs(d[block.start])
    for i in range(block.last):
        beside, following = abs(e[_between(block, i)]), abs(d[_on(block, i + 1)])
        if beside <= _TOLERANCE * estimate or beside < _UNDERFLOWING:
            e[_between(block, i)] = 0.0
            return -1.0
        estimate = following * (estimate / (estimate + beside))
        least = min(least, estimate)
        greatest = max(greatest, max(beside, following))
    return least / greatest


@step
def _smaller_singular_value(f: float, g: float, h: float) -> float:
    """Of [[f, g], [0, h]]."""
    larger = (hypotenuse(abs(f) + abs(h), g) + hypotenuse(abs(f) - abs(h), g)) / 2
    return min(abs(f), abs(h)) * (max(abs(f), abs(h)) / larger)


@step
def _sweep_unshifted(d: Pointer, e: Pointer, block: Block, left: Lines, right: Lines) -> None:
    cosine = left_cosine = 1.0
    left_sine = 0.0
    for i in range(block.last):
        cosine, sine, r = _rotation(d[_on(block, i)] * cosine, e[_between(block, i)])
        if i:
            e[_between(block, i - 1)] = left_sine * r
        left_cosine, left_sine, d[_on(block, i)] = _rotation(left_cosine * r, d[_on(block, i + 1)] * sine)
        _turn(right, block, i, cosine, sine)
        _turn(left, block, i, left_cosine, left_sine)
    rest = d[_on(block, block.last)] * cosine
    d[_on(block, block.last)] = rest * left_cosine
    e[_between(block, block.last - 1)] = rest * left_sine


@step
def _sweep_shifted(d: Pointer, e: Pointer, block: Block, shift: float, left: Lines, right: Lines) -> None:
    first = d[block.start]
    f = (abs(first) - shift) * ((-1.0 if first < 0 else 1.0) + shift / first)
    g = e[_between(block, 0)]
    for i in range(block.last):
        here, beside, below = _on(block, i), _between(block, i), _on(block, i + 1)
        cosine, sine, r = _rotation(f, g)
        if i:
            e[_between(block, i - 1)] = r
        f = cosine * d[here] + sine * e[beside]
        upper = cosine * e[beside] - sine * d[here]
        lower = cosine * d[below]
        _turn(right, block, i, cosine, sine)
        cosine, sine, d[here] = _rotation(f, sine * d[below])
        f = cosine * upper + sine * lower
        d[below] = cosine * lower - sine * upper
        _turn(left, block, i, cosine, sine)
        if i + 1 < block.last:
            g = sine * e[_between(block, i + 1)]
            e[_between(block, i + 1)] *= cosine
    e[_between(block, block.last - 1)] = f


@Routine
def diagonalize_bidiagonal(d: Pointer, e: Pointer, left: Lines, right: Lines) -> None:
    """Leave the singular values in `d`, descending, and zeros in `e` unless it failed."""
    n = left.number
    block = Block(n, 1, 0)
    for _ in range(_MOST_SWEEPS * n):
        block = _next_block(d, e, min(_end_of(block), n - 1), block)
        if block.last == 0:
            break
        spread = _split_bidiagonal(d, e, block)
        if spread < 0:
            continue
        # Read upward, the block is the transpose of one that is read downward.
        near, far = (left, right) if block.direction > 0 else (right, left)
        if spread * (block.last + 1) <= _TOO_SMALL_TO_SHIFT:
            _sweep_unshifted(d, e, block, near, far)
        else:
            corner, joint = _on(block, block.last), _between(block, block.last - 1)
            shift = _smaller_singular_value(d[corner - block.direction], e[joint], d[corner])
            _sweep_shifted(d, e, block, shift, near, far)
    for i in range(n):
        if d[i] < 0:
            for k in range(right.length):
                line(right, i)[k] = -line(right, i)[k]
        d[i] = abs(d[i])
    _sort(d, -1.0, left, right)
