"""A bound that is too tight would misround too seldom for the other tests to see."""

import subprocess
import sys
from pathlib import Path

import mpmath
import numba
import numpy as np
import pytest
from functions import samples
from mpmath import mpf
from oracles import functions as oracle

from lastbit._arithmetic.functions import coefficients, softmax
from lastbit._arithmetic.functions.estimates import to_ball
from lastbit._arithmetic.functions.multiword import Multiword
from lastbit._arithmetic.functions.rules import RULES
from lastbit._engines.cpu import softmax as rows
from lastbit._engines.cpu.llvm_ops import F64, traced
from lastbit._engines.cpu.multiword import evaluate

EXACT = {**oracle.EXACT, **oracle.MORE}
REACHES = {
    **dict.fromkeys(("exp", "exp2", "sinh", "cosh"), 100),
    **dict.fromkeys(("asin", "acos", "atanh"), 1),
    "expm1": 59,
    "sigmoid": 59,
    "tanh": 29,
}
LOWEST = {**dict.fromkeys(("log", "log2", "log10", "rsqrt", "pow"), 0), "log1p": -1, "acosh": 1}


def in_one_word(name, arguments):
    @traced
    def one(ops, at, size):
        found = RULES[name](Multiword(ops, 1), *(ops.load(at + size * k, F64) for k in range(len(arguments))))
        for k, field in enumerate(to_ball(ops, found)):
            ops.store(at + size * k, field)

    planes = np.zeros((4, len(arguments[0])))
    planes[: len(arguments)] = arguments
    run = numba.njit(lambda at, size: one(at, size))
    for i in range(planes.shape[1]):
        run(planes.ctypes.data + 8 * i, planes.strides[0])
    return planes


def worst_share(planes, truths):
    """The largest share of its radius that any error takes."""
    balls = zip(*planes[:3].tolist(), planes[3].view(np.int64).tolist(), truths, strict=False)
    return max(
        abs(mpmath.ldexp(truth, -power) - high - low) / radius for high, low, radius, power, truth in balls if radius
    )


@pytest.mark.parametrize("name", [name for name in RULES if name != "sqrt"])
@pytest.mark.parametrize("words", [1, 2])
def test_element_wise_functions(name, words):
    dtype, rng = ["float32", "float64"][words - 1], np.random.default_rng(0)
    x = np.concatenate([samples.mixed(dtype, 100), samples.edges(dtype), samples.cast(rng.uniform(-6, 6, 200), dtype)])
    with np.errstate(all="ignore"):
        x = x.astype(float)
        reach = 2.0**24 if words == 1 and name in ("sin", "cos", "tan") else REACHES.get(name, np.inf)
        reach = 2 + 2 * words if name == "erf" else reach
        x = x[(abs(x) < reach) & (x > LOWEST.get(name, -np.inf)) & (x != 0) & (x != 1)]
    arguments = [x, rng.uniform(-1, 1, len(x)) * [100, 800][words - 1] / np.log(x)] if name == "pow" else [x]
    arguments = [x, rng.permutation(x)] if name in ("atan2", "hypot") else arguments
    planes = in_one_word(name, arguments) if words == 1 else evaluate(name, x.shape, arguments)
    with mpmath.workprec(300):
        truths = [EXACT[name](*map(mpf, row)) for row in np.transpose(arguments).tolist()]
        assert 2.0**-16 < worst_share(planes, truths) < 0.5


@pytest.mark.parametrize(("rule", "words"), [("logsumexp_row", 2), ("logsumexp_near_zero", 3)])
def test_sums_of_powers(rule, words):
    x = np.random.default_rng(0).standard_normal((60, 30)) * np.repeat([0.1, 3, 100], 20)[:, None]
    x -= np.logaddexp.reduce(x, 1, keepdims=True)
    x = np.minimum(x, 0)
    top, *total = rows._totals(x, words)
    planes = evaluate(rule, top.shape, [top, 30.0, *total])
    with mpmath.workprec(1000):
        truths = [mpmath.log(mpmath.fsum(map(mpmath.exp, row))) for row in x.tolist()]
        assert 2.0**-16 < worst_share(planes, truths) < 0.5


def test_the_first_passs_terms_are_within_three_roundings():
    @traced
    def one(ops, at):
        ops.store(at, softmax.FastPass(ops, None, ops.load(at + 8, F64)).term(ops.load(at, F64)))

    rng, run, worst = np.random.default_rng(0), numba.njit(lambda at: one(at)), 0
    for top in np.float32(rng.uniform(-256, 256, 2000)):
        x = float(top - np.float32(rng.uniform(0, 199)))
        run((pair := np.array([x, top])).ctypes.data)
        with mpmath.workprec(100):
            worst = max(worst, abs(pair[0].item() / mpmath.exp(x) - 1))
    assert 0 < worst < 3 * 2.0**-53


def test_the_coefficients_are_those_that_the_script_derives():
    script = Path(__file__).parents[2] / "scripts" / "derive_coefficients.py"
    assert subprocess.check_output([sys.executable, script], text=True) == Path(coefficients.__file__).read_text()
