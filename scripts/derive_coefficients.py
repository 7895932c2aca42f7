"""Derives the constants and polynomials of lastbit.math, and bounds each polynomial's error.

    python scripts/derive_coefficients.py > src/lastbit/_arithmetic/functions/coefficients.py

Each polynomial starts as a Taylor series so long that its remainder is under 2**-300. That is rewritten as a sum of
Chebyshev polynomials, none of which exceeds 1 on the range, so dropping the last ones errs by at most the sum of their
coefficients. To that are added the rounding of the coefficients, and the bound on Horner's rule from multiword.py.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise, product
from typing import NamedTuple

import mpmath
from mpmath import factorial, mpf

PRECISION = 1400
FITTING_ROUNDS = 24
U = mpf(2) ** -53
# For each number of words: the relative error allowed in the approximation, and in all.
TARGETS = {1: (-55, -51), 2: (-100, -97), 3: (-148, -145)}


class Series(NamedTuple):
    name: str
    meaning: str
    term: Callable[[int], mpf]
    terms: int
    ends: dict[int, tuple[float, float]]  # the range, for each number of words
    centred: bool = False  # whether its variable is the distance from the middle of the range
    spare_bits: int = 0  # how much further its error may go


ERF = Series(
    "ERF",
    "erf(x) / x, in x**2 less the middle of its range",
    lambda k: (-1) ** k * 2 / (mpmath.sqrt(mpmath.pi) * factorial(k) * (2 * k + 1)),
    250,
    {2: (0, 36)},
    centred=True,
    spare_bits=6,
)
SERIES = [
    Series("EXP", "expm1(r) / r", lambda k: 1 / factorial(k + 1), 60, dict.fromkeys((1, 2, 3), (-0.3466, 0.3466))),
    Series("LOG", "2 atanh(s) / s, in s**2", lambda k: mpf(2) / (2 * k + 1), 62, dict.fromkeys((1, 2), (0, 0.02944))),
    Series(
        "SIN",
        "sin(r) / r, in r**2",
        lambda k: (-1) ** k / factorial(2 * k + 1),
        42,
        dict.fromkeys((1, 2), (0, 2.4675)),
        spare_bits=1,
    ),
    Series(
        "ATAN",
        "atan(t) / t, in t**2",
        lambda k: mpf((-1) ** k) / (2 * k + 1),
        120,
        dict.fromkeys((1, 2), (0, 0.1716)),
    ),
    Series(
        "ASIN",
        "asin(s) / s, in s**2",
        lambda k: mpmath.binomial(2 * k, k) / (4**k * (2 * k + 1)),
        150,
        {1: (0, 0.25)},
        spare_bits=3,
    ),
    ERF,
]


def to_chebyshev(powers: list[mpf], middle: mpf, half: mpf) -> list[mpf]:
    """Horner's rule in middle + half * t, where 2 t T(k) = T(k + 1) + T(|k - 1|)."""
    result: list[mpf] = []
    for coefficient in reversed(powers):
        raised = [middle * c for c in result] + [mpf(0)]
        for k, c in enumerate(result):
            raised[k + 1] += half * c / 2
            raised[abs(k - 1)] += half * c / 2
        raised[0] += coefficient
        result = raised
    return result


def to_powers(chebyshev: list[mpf], offset: mpf, slope: mpf) -> list[mpf]:
    """The same polynomial in powers of v, where t = offset + slope * v."""
    zeros = [mpf(0)] * len(chebyshev)
    result, before, now = zeros, [offset, slope, *zeros[2:]], [mpf(1), *zeros[1:]]
    for c in chebyshev:
        result = [a + c * b for a, b in zip(result, now, strict=True)]
        triples = zip(now, [0, *now], before, strict=False)
        before, now = now, [2 * (offset * own + slope * lower) - old for own, lower, old in triples]
    return result


def split(x: mpf, words: int) -> tuple[float, ...]:
    return (float(x), *split(x - float(x), words - 1)) if words else ()


def horner_error(power: int, own_words: int, words: int) -> mpf:
    return (power + 1) * U if words == 1 else (4 * (power + 2) * U) ** own_words


def derive(series: Series, words: int) -> tuple[list[tuple[float, ...]], mpf]:
    """The coefficients, lowest first, and a bound on the relative error of the computed polynomial."""
    low, high = map(mpf, series.ends[words])
    middle, half = (low + high) / 2, (high - low) / 2
    taylor = [series.term(k) for k in range(series.terms)]
    remainder = 2 * abs(series.term(series.terms)) * high**series.terms  # later terms fall by more than half
    assert remainder < mpf(2) ** -300
    least = min(mpmath.polyval(taylor[::-1], end) for end in (low, high))  # each function is monotonic
    wanted, limit = (least * mpf(2) ** (bits + series.spare_bits) for bits in TARGETS[words])
    chebyshev, error = to_chebyshev(taylor, middle, half), remainder
    while error + abs(chebyshev[-1]) < wanted:
        error += abs(chebyshev.pop())
    powers = to_powers(chebyshev, mpf(0) if series.centred else -middle / half, 1 / half)
    reach = half if series.centred else high
    own_words = 1
    coefficients = []
    for power, exact in reversed(list(enumerate(powers))):
        size = abs(exact) * reach**power
        while own_words < words and size * horner_error(power, own_words, words) > wanted / 2:
            own_words += 1
        coefficients.insert(0, split(exact, own_words))
        error += abs(exact - mpmath.fsum(coefficients[0])) * reach**power + size * horner_error(power, own_words, words)
    assert error < limit, (series.name, words, float(mpmath.log(error / least, 2)))
    return coefficients, error / least


def pade(degree: int, reach: float) -> tuple[list[float], mpf]:
    """Q such that e**r is near Q(r) / Q(-r), and the relative error of that, which grows with |r|."""
    rounded = [float(mpmath.binomial(degree, k) / mpmath.ff(2 * degree, k)) for k in range(degree + 1)]
    above, below = (mpmath.polyval(rounded[::-1], r) for r in (mpf(reach), -mpf(reach)))
    return rounded, abs(mpmath.log(above / below) - reach)


def value_at(powers: Sequence[mpf], x: mpf) -> mpf:
    return mpmath.polyval(list(reversed(powers)), x)


def fit_quotient(function: Callable[[mpf], mpf], degree: int, reach: int) -> tuple[list[float], list[float]]:
    """P and Q, such that P / Q meets a function at some points from 0 to `reach`.

    The points start as Chebyshev's. Each round narrows the gaps in which the relative error is largest.
    """
    gaps = [mpf(0.5), *[mpf(1)] * (2 * degree), mpf(0.5)]
    for _ in range(FITTING_ROUNDS):
        points = [reach * mpmath.sinpi(share / sum(gaps) / 2) ** 2 for share in accumulate(gaps[:-1])]
        values = [function(z) for z in points]
        rows = [
            [*(z**k for k in range(degree + 1)), *(-y * z**k for k in range(1, degree + 1))]
            for z, y in zip(points, values, strict=True)
        ]
        solution = list(mpmath.lu_solve(mpmath.matrix(rows), values))
        above, below = solution[: degree + 1], [1, *solution[degree + 1 :]]
        between = [0, *((a + b) / 2 for a, b in pairwise(points)), reach]
        errors = [abs(value_at(above, z) / value_at(below, z) / function(z) - 1) for z in between]
        gaps = [gap / mpmath.root(error, 16) for gap, error in zip(gaps, errors, strict=True)]
    return list(map(float, above)), list(map(float, below))


def quotient_error(series: Series, above: list[float], below: list[float], reach: int) -> mpf:
    """A bound on the relative error of P / Q, which is (f Q - P) / f Q. Both P and Q must rise."""
    assert min(above + below) > 0
    remainder = 2 * abs(series.term(series.terms)) * reach**series.terms * value_at(below, reach)
    excess = [-mpf(c) for c in above] + [mpf(0)] * series.terms
    for i, j in product(range(series.terms), range(len(below))):
        excess[i + j] += series.term(i) * below[j]
    half = mpf(reach) / 2
    chebyshev = to_chebyshev(excess, half, half)
    while remainder + abs(chebyshev[-1]) < U / 100:
        remainder += abs(chebyshev.pop())
    shorter = to_powers(chebyshev, mpf(-1), 1 / half)
    shares = []
    for low, high in pairwise(mpmath.linspace(0, reach, 2 * reach + 1)):
        most = remainder + sum(map(abs, to_chebyshev(shorter, (low + high) / 2, (high - low) / 2)))
        shares.append(most / (value_at(above, low) - most))
    return max(shares)


def erf_quotient_lines() -> Iterator[str]:
    reach = 16
    with mpmath.workprec(200):
        above, below = fit_quotient(lambda z: mpmath.hyp1f1(0.5, 1.5, -z) * ERF.term(0), 9, reach)
    error = mpmath.ceil(quotient_error(ERF, above, below, reach) / U)
    yield from ("", f"# P and Q, where x P(x**2) / Q(x**2) is within {int(error)}u of erf(x) for x**2 up to {reach}.")
    for name, coefficients in (("ERF_ABOVE", above), ("ERF_BELOW", below)):
        yield from (f"{name} = (", *(f"    {coefficient}," for coefficient in coefficients), ")")


def lines() -> Iterator[str]:
    yield '"""Written by scripts/derive_coefficients.py. Numbers are sums of floats. Polynomials start at power 0."""'
    yield ""
    for name, value, words in [
        ("LN2", mpmath.ln2, 4),
        ("PI", mpmath.pi, 3),
        ("INVERSE_LN2", 1 / mpmath.ln2, 2),
        ("INVERSE_LN10", 1 / mpmath.ln10, 2),
        ("LOG10_OF_TWO", mpmath.log10(2), 2),
        ("INVERSE_PI", 1 / mpmath.pi, 1),
    ]:
        yield f"{name} = {split(+value, words)}"
    digits = f"{int(mpmath.ldexp(1 / mpmath.pi, 1194)):0300x}"
    yield from ("# The whole part of 2**1194 / pi.", "INVERSE_PI_BITS = int(")
    yield from (f'    "{digits[:100]}"', f'    "{digits[100:200]}"', f'    "{digits[200:]}",', "    16,", ")")
    quotient, error = pade(5, 0.3466)
    yield from ("", f"# Q, where Q(r) / Q(-r) is within {mpmath.nstr(error / U, 2)}u of e**r for |r| up to 0.3466.")
    yield from ("EXP_QUOTIENT = (", *(f"    {coefficient}," for coefficient in quotient), ")")
    yield from erf_quotient_lines()
    for series in SERIES:
        yield from ("", f"# {series.meaning}, for each number of words.")
        yield f"{series.name}: dict[int, list[tuple[float, ...]]] = {{"
        for words, (low, high) in series.ends.items():
            coefficients, error = derive(series, words)
            bits = float(mpmath.ceil(10 * mpmath.log(error, 2)) / 10)
            yield f"    # From {low} to {high}, with a relative error under 2**{bits}."
            yield from (f"    {words}: [", *(f"        {coefficient}," for coefficient in coefficients), "    ],")
        yield "}"


if __name__ == "__main__":
    with mpmath.workprec(PRECISION):
        print(*lines(), sep="\n")
