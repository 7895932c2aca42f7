import math

import mpmath
import numpy as np
import pytest
from functions import samples
from mpmath import mpf
from numpy_loops.stock import errors_of, specials, stock
from oracles import functions as oracle
from oracles.bits import assert_same_bits
from oracles.grids import grid, round_value
from sampling import one_in

from lastbit._engines.cpu.functions import last_resort_of
from lastbit._numpy.table import RULES

DTYPES = "float16", "float32", "float64"
FAR = 2000  # an exponent beyond which every format has overflowed or underflowed


def near(x):
    return min(max(x, -FAR), FAR)


def log_of_sum(base):
    return lambda x, y: max(x, y) + mpmath.log1p(base() ** near(-abs(x - y))) / mpmath.log(base())


EXACT = {
    **oracle.EXACT,
    **oracle.MORE,
    "logaddexp": log_of_sum(lambda: +mpmath.e),
    "logaddexp2": log_of_sum(lambda: mpf(2)),
}
CASES = [(name, dtype) for name in RULES for dtype in DTYPES if name != "float_power" or dtype == "float64"]
# Each function in float32 and float64, and some in float16, which has float32's rule.
SAMPLED = [case for case in CASES if case[1] != "float16"] + one_in(6, [case for case in CASES if case[1] == "float16"])


def exact(rule, row, rough, dtype):
    """`rough` is NumPy's own float64 result, which is right at special values."""
    zero_is_special = 0 in row and not rule.startswith("logaddexp")
    if (
        zero_is_special
        or not all(map(math.isfinite, row))
        or rough != rough
        or (math.isinf(rough) and abs(row[0]) == 1)
    ):
        return round_value(rough, grid(dtype))
    if rule == "pow":
        return oracle.power(*np.reshape(row, (2, 1)), dtype)[0]
    row = [near(row[0])] if rule in ("exp", "exp2", "expm1", "sinh", "cosh", "tanh") else row
    with mpmath.workprec(2300 if rule in ("hypot", "atan2") else 300):  # these can fall just beside a tie
        return round_value(oracle.fraction(EXACT[rule](*map(mpf, row))), grid(dtype))


def expected(name, arguments, dtype):
    with np.errstate(all="ignore"):
        rough = stock(getattr(np, name), *(x.astype(float) for x in arguments))
        rows = zip(*(x.tolist() for x in arguments), strict=True)
        return np.array([exact(RULES[name], *pair, dtype) for pair in zip(rows, rough.tolist(), strict=True)], dtype)


def all_pairs(x, count):
    return [plane.ravel() for plane in np.meshgrid(*[x] * count)]


@pytest.mark.parametrize(("name", "dtype"), SAMPLED)
def test_values(name, dtype):
    ufunc = getattr(np, name)
    grids = enumerate(all_pairs(specials(dtype), ufunc.nin))
    arguments = [np.concatenate([plane, samples.mixed(dtype, 60, seed)]) for seed, plane in grids]
    with np.errstate(all="ignore"):
        found, wanted = ufunc(*arguments), expected(name, arguments, dtype)
        if name.startswith("logaddexp"):  # a fixed formula, whose terms may cancel
            found = np.where(abs(found - wanted) <= np.finfo(dtype).eps ** 1.8, wanted, found)
    assert_same_bits(found, wanted, arguments[0])
    assert not np.signbit(found[np.isnan(found)]).any()


@pytest.mark.parametrize("name", [name for name in RULES if not name.startswith("logaddexp")])
def test_the_last_resort_agrees(name):
    ufunc = getattr(np, name)
    arguments = [samples.mixed("float64", 4, seed) for seed in range(ufunc.nin)]
    with np.errstate(all="ignore"):
        found = ufunc(*arguments)
    ordinary = np.isfinite(found) & (found != 0) & (abs(found) != 1)
    assert_same_bits(last_resort_of(RULES[name], [x[ordinary] for x in arguments], found.dtype), found[ordinary])


@pytest.mark.parametrize(
    ("name", "dtype", "arguments"),
    [
        ("power", "float32", [np.arange(4097, 6000, 2), 2]),  # more ties than one list holds
        ("power", "float64", [[2.0, 94906267, 9], [-1075, 2, 17]]),
        ("exp2", "float32", [[-150, -149.99]]),
        ("hypot", "float32", [[4097**2 - 4**2, 0], [2 * 4097 * 4, 2.0**-127]]),
        ("hypot", "float64", [[0, 94906267**2 - 20000**2], [2.0**-1023, 2 * 94906267 * 20000]]),
        ("arctan2", "float64", [[3 * 2.0**-1074, 2.0**-1074], [2, 2]]),
        ("cosh", "float64", [[2.0**-26, 3 * 2.0**-26]]),
        ("log", "float64", [1 + np.arange(-8, 8) * 2.0**-52]),
        *((name, "float32", [[2.0**24, -1e22, 16367173 * 2.0**72]]) for name in ("sin", "cos", "tan")),
        ("tan", "float64", [[6381956970095103 * 2.0**797, np.pi / 2, np.pi]]),
    ],
)
def test_results_at_and_beside_ties(name, dtype, arguments):
    arguments = [x.astype(dtype) for x in np.broadcast_arrays(*map(np.float64, arguments))]
    wanted = expected(name, arguments, dtype)
    assert_same_bits(getattr(np, name)(*arguments, out=arguments[0]), wanted)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("exponent", [-1, 0, 0.5, 1, 2, 3])
def test_one_exponent_for_a_whole_array(dtype, exponent):
    x = np.concatenate([specials(dtype), samples.mixed(dtype, 30)])
    with np.errstate(all="ignore"):
        wanted = np.power(x, np.full_like(x, exponent))
        wanted = np.where((x == 0) | np.isinf(x), stock(np.power, x, exponent), wanted)
        assert_same_bits(np.power(x, exponent), wanted, x)


@pytest.mark.parametrize(
    ("name", "arguments", "errors"),
    [
        *((name, [0], {"divide by zero"}) for name in ("log", "log2", "log10")),
        *((name, [-2], {"invalid value"}) for name in ("log", "log1p", "arcsin", "arccos", "arccosh", "arctanh")),
        *((name, [-1], {"divide by zero"}) for name in ("log1p", "arctanh")),
        *((name, [np.inf], {"invalid value"}) for name in ("sin", "cos", "tan")),
        *((name, [2000], {"overflow"}) for name in ("exp", "exp2", "expm1", "sinh", "cosh")),
        *((name, [-2000], {"underflow"}) for name in ("exp", "exp2")),
        *((name, [1], set()) for name in ("log", "arccos", "arccosh")),
        ("power", [0, -3], {"divide by zero"}),
        ("power", [0, -1], {"divide by zero"}),
        ("power", [-2, 1.5], {"invalid value"}),
        ("power", [2, 2000], {"overflow"}),
        ("power", [2, -2000], {"underflow"}),
        ("logaddexp2", [-1, -1], set()),
        ("logaddexp", [-np.inf, -np.inf], set()),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_floating_point_errors(name, arguments, errors, dtype):
    assert errors_of(getattr(np, name), *np.array(arguments, dtype)) == errors


@pytest.mark.parametrize(("name", "dtype"), SAMPLED)
def test_harmless_arguments_raise_no_errors(name, dtype):
    ufunc = getattr(np, name)
    x = np.array([np.nan, 1.25 if name == "arccosh" else 0.75] * 40, dtype)
    assert errors_of(ufunc, *[x] * ufunc.nin) == set()
