"""Results whose bits are the same on every machine, and with every version of NumPy, Numba and ml_dtypes.

    python tests/promises/stored_results.py          # compare with stored_results.json
    python tests/promises/stored_results.py --add    # store the digests of new rows; stored ones never change

A row of RESULTS is a function with no arguments that returns an array, or a list of them. This file needs the base
package alone, so that it also runs under emulation and at the lowest versions.

NaN's sign and payload are not compared.

NaN's sign and payload are not compared.
"""

import json
import platform
import sys
from functools import partial
from hashlib import sha256, shake_256
from importlib.metadata import version
from pathlib import Path

import ml_dtypes
import numpy as np

import lastbit as lb
from lastbit._engines.cpu.control_register import exchange

FILE = Path(__file__).with_suffix(".json")
SHAPE = 6, 203
FUNCTIONS = "exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "erf", "sigmoid", "sqrt", "rsqrt"
SOFTMAX = "softmax", "log_softmax", "logsumexp"


def sample(dtype, lowest=-8, highest=8):
    """Signed values with full significands, below 2**e for random e in this range.

    They come from a hash by exact operations, since NumPy's random numbers may change with its version.
    """
    words = np.frombuffer(shake_256(f"{lowest} {highest}".encode()).digest(8 * SHAPE[0] * SHAPE[1]), "<i8")
    exponents = lowest + (words & 2047) % (highest - lowest + 1)
    return np.ldexp((words >> 11).astype("float64"), (exponents - 52).astype("int32")).astype(dtype).reshape(SHAPE)


def kinds(dtype):
    """Ordinary, cancelling, subnormal and huge values, and ones with NaN, infinities and zeros."""
    limits = ml_dtypes.finfo(dtype)
    cancelling = sample(dtype, limits.minexp // 3, limits.maxexp // 3)
    cancelling[:, 100:200] = -cancelling[:, :100]
    cancelling[:, 200:] = sample(dtype, limits.minexp // 2, limits.minexp // 2)[:, 200:]
    special = sample(dtype)
    special[0, 7], special[1, 9], special[2, 9], special[2, 150], special[3] = np.nan, np.inf, -np.inf, np.inf, -0.0
    subnormal = sample(dtype, limits.minexp - limits.nmant, limits.minexp + 1)
    return [sample(dtype), cancelling, subnormal, sample(dtype, limits.maxexp - 4, limits.maxexp - 1), special]


DATA = {dtype: kinds(dtype) for dtype in ("float64", "float32", "bfloat16")}


def windows(x):
    """Many rows from a few."""
    return np.concatenate([x[:, start : start + 150] for start in range(0, 50, 5)])


def each(dtype, function, *args, **kwargs):
    """The row that applies a function to each kind of data."""
    return lambda: [function(x, *args, **kwargs) for x in DATA[dtype]]


def with_flush_to_zero(row):
    """A row's results on a thread that flushes subnormals, as JAX's and TensorFlow's do."""
    x86 = platform.machine().lower() in ("x86_64", "amd64")
    tiny, swap = 5e-324, exchange(x86)
    before = swap(0x9FC0 if x86 else 1 << 24)
    try:
        results = row()
        assert not tiny + tiny > 0, "flush-to-zero is off: it never came on, or lastbit did not put it back"
        return results
    finally:
        swap(before)


def train(optimizer):
    weights = sample("float32", -2, 0)[0]
    for gradient in sample("float32", -12, 2):
        optimizer.apply_gradients([(gradient, weights)])
    return weights


RESULTS = {
    "sum, float32": each("float32", lb.sum),
    "sum of rows, float32": each("float32", lb.sum, -1),
    "sum of columns, float32": each("float32", lb.sum, 0),
    "sum of rows, float64": each("float64", lb.sum, -1),
    "sum of rows, bfloat16": each("bfloat16", lb.sum, -1),
    "mean of rows, float32": each("float32", lb.mean, -1),
    "var of rows, float32": each("float32", lb.var, -1, correction=1),
    "std of rows, float64": each("float64", lb.std, -1),
    "norm of rows, float32": each("float32", lb.norm, -1),
    "vecdot, float64": each("float64", lambda x: lb.vecdot(x, DATA["float64"][0])),
    "matmul, float32": each("float32", lambda x: lb.matmul(x, DATA["float32"][0].T)),
    "matmul of short rows, float32": each("float32", lambda x: lb.matmul(x.T, DATA["float32"][0])),
    "matmul of one row, float32": each("float32", lambda x: lb.matmul(x[2], DATA["float32"][1].T)),
    "matmul that cancels, float32": each("float32", lambda x: lb.matmul(x, np.abs(DATA["float32"][1]).T)),
    "matmul, bfloat16": each("bfloat16", lambda x: lb.matmul(x, DATA["bfloat16"][0].T)),
    "matmul of many lines, bfloat16": each("bfloat16", lambda x: lb.matmul(windows(x), windows(DATA["bfloat16"][0]).T)),
    "matmul across many lines, bfloat16": each("bfloat16", lambda x: lb.matmul(windows(x).T, windows(x))),
    "matmul, float64": each("float64", lambda x: lb.matmul(x, np.abs(DATA["float64"][1]).T)),
    "global_norm, float32": each("float32", lambda x: lb.global_norm([x[:2], x[2:]])),
    "cumsum, float32": each("float32", lb.cumsum, -1),
    "normalize, float32": each("float32", lambda x: lb.normalize(np.abs(x))),
    "cumsum, float64": each("float64", lb.cumsum, -1),
    "normalize, float64": each("float64", lambda x: lb.normalize(np.abs(x))),
    "segment_sum of rows, float32": each("float32", lambda x: lb.segment_sum(x.T, np.arange(203) % 100 % 7, 9)),
    "segment_sum of scalars, float64": each("float64", lambda x: lb.segment_sum(x[2], np.arange(203) % 50 * 200, 9999)),
    **{f"{name}, {dtype}": each(dtype, getattr(lb.math, name)) for name in FUNCTIONS for dtype in DATA},
    "pow, float32": each("float32", lambda x: lb.math.pow(np.abs(x), DATA["float32"][0] / 64)),
    "pow, float64": each("float64", lambda x: lb.math.pow(np.abs(x), DATA["float64"][0] / 64)),
    **{f"{name}, {dtype}": each(dtype, getattr(lb, name), -1) for name in SOFTMAX for dtype in ("float64", "float32")},
    "exp, under flush-to-zero": partial(with_flush_to_zero, each("float32", lb.math.exp)),
    "log, under flush-to-zero": partial(with_flush_to_zero, each("float64", lb.math.log)),
    "softmax, under flush-to-zero": partial(with_flush_to_zero, each("float32", lb.softmax)),
    "cast, float64 to bfloat16": each("float64", lb.cast, "bfloat16"),
    "cast, float32 to float16, toward zero": each("float32", lb.cast, "float16", rounding="toward_zero"),
    "cast, float32 to float8_e4m3fn": each("float32", lb.cast, "float8_e4m3fn", saturate=True),
    "stochastic_cast, float32 to bfloat16": each("float32", lb.stochastic_cast, "bfloat16", 2026),
    "stochastic_cast, float64 to int8": each("float64", lb.stochastic_cast, "int8", 7, alg="threefry", offset=2**40),
    "quantize, stochastic mxfp4": each(
        "float32", lb.quantize, "mxfp4", rounding="stochastic", seed=1, scale="standard"
    ),
    "quantize, mxfp8 of columns": each("bfloat16", lb.quantize, "mxfp8", axis=0),
    "quantize, nvfp4": each("float32", lb.quantize, "nvfp4", tensor_scale=0.3),
    "sum of rows, under flush-to-zero": partial(with_flush_to_zero, each("float32", lb.sum, -1)),
    "norm of rows, under flush-to-zero": partial(with_flush_to_zero, each("float32", lb.norm, -1)),
    "AdamW, torch's dialect": lambda: train(lb.optim.AdamW(0.01, dialect="torch")),
    "SGD with momentum, Keras's dialect": lambda: train(lb.optim.SGD(0.01, momentum=0.9, dialect="keras3")),
}


def digest(results):
    """A hash of dtypes, shapes and bits, without the sign and payload of NaN."""
    hashed = sha256()
    for x in map(np.array, results if isinstance(results, list) else [results]):
        with np.errstate(invalid="ignore"):
            missing = x != x
        x[missing] = 0
        hashed.update(f"{x.dtype.name} {x.shape}".encode() + missing.tobytes() + x.tobytes())
    return hashed.hexdigest()[:32]


def main(arguments):
    stored = json.loads(FILE.read_bytes())
    if arguments == ["--add"]:
        new = {name: digest(row()) for name, row in RESULTS.items() if name not in stored}
        FILE.write_text(json.dumps(stored | new, indent=1) + "\n")
        print(f"Added {len(new)} results.")
        return 0
    print(platform.machine(), *(f"{name} {version(name)}" for name in ("numpy", "numba", "ml_dtypes")), sep=", ")
    wrong = 0
    for name, row in RESULTS.items():
        same = digest(row()) == stored[name]
        wrong += not same
        print("same   " if same else "DIFFERS", name, flush=True)
    print(f"{len(RESULTS) - wrong} of {len(RESULTS)} results have their stored bits, NaN's sign and payload aside.")
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
