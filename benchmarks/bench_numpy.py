"""NumPy's ufuncs with lastbit's loops, beside NumPy's own."""

from functools import partial

from harness import heading, row, use_threads

use_threads(1)

import numpy as np  # noqa: E402

from lastbit import _numpy  # noqa: E402
from lastbit._numpy.table import RULES  # noqa: E402

RNG = np.random.default_rng(0)
RANGES = {"arcsin": (-1, 1), "arccos": (-1, 1), "arctanh": (-1, 1), "arccosh": (1, 9)}
POSITIVE = "log", "log2", "log10", "log1p", "power"


def compare(label, job, target=None, repeats=1, **timing):
    def run(stock):
        _numpy.step_out(stock)
        for _ in range(repeats):
            job()

    row(label, partial(run, False), "NumPy", partial(run, True), target, **timing)


def arguments(name, dtype, size):
    def one():
        x = RNG.uniform(*RANGES[name], size) if name in RANGES else RNG.standard_normal(size)
        return (abs(x) if name in POSITIVE else x).astype(dtype)

    return [one() for _ in range(getattr(np, name).nin)]


_numpy.install()
for dtype, target in (("float32", 3), ("float64", None)):
    heading(f"{dtype}, 2^20 values")
    for name in RULES:
        if name != "float_power":
            compare(name, partial(getattr(np, name), *arguments(name, dtype, 1 << 20)), target)
    (x,) = arguments("log", dtype, 1 << 20)
    for exponent in (2, 0.5, 3, 1.5):
        compare(f"power(x, {exponent})", partial(np.power, x, exponent), target)
    compare("exp, of every other value", partial(np.exp, x[::2]), target)
    compare("tanh, half of them zero", partial(np.tanh, x * (x > 0.67)), target)
    for size in (256, 1024):
        square = x[: size * size].reshape(size, size)
        compare(f"matmul, {size} x {size}", partial(np.matmul, square, square.copy()), target, rounds=3)
    compare("matmul, 1024 x 1024 by a vector", partial(np.matmul, square, x[:1024]), target)
    compare("vecdot, 1024 x 1024", partial(np.vecdot, square, square.copy()), target)
    small = x.reshape(-1, 4, 4)
    compare("matmul, a batch of 4 x 4", partial(np.matmul, small, small.copy()), target, rounds=3)

heading("Orders, of 2^20 float32 values")
(unsorted,) = arguments("exp", "float32", 1 << 20)
compare("argsort", unsorted.argsort, rounds=3)
compare("argpartition", partial(unsorted.argpartition, -10), rounds=3)
compare("partition", partial(np.partition, unsorted, -10), rounds=3)

heading("complex64, 2^20 values")
z, w = (RNG.standard_normal(1 << 21).astype("float32").view("complex64") for _ in range(2))
for ufunc in (np.multiply, np.divide, np.absolute, np.exp, np.log, np.sqrt):
    compare(ufunc.__name__, partial(ufunc, *(z, w)[: ufunc.nin]), rounds=3)

heading("1,000 small calls")
few, matrix, scalar = RNG.random(100), RNG.random((3, 3)), np.float64(2)
compare("log(2.0)", partial(np.log, 2.0), repeats=1000)
compare("exp, 100 float32s", partial(np.exp, few.astype("float32")), repeats=1000)
compare("exp, 100 float64s", partial(np.exp, few), repeats=1000)
compare("a scalar ** 1.5", lambda: scalar**1.5, repeats=1000)
compare("matmul, 3 x 3 float64", lambda: matrix @ matrix, repeats=1000)
compare("vecdot, 1,000 float64s", partial(np.vecdot, x[:1000], x[1000:2000]), repeats=1000)
compare("exp, 1 complex128", partial(np.exp, 1j), repeats=1000)
