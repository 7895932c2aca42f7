"""Rows of special, tiny and huge values beside ordinary rows of the same shape; and `normalize`.

Pass --all to print each function's ratio, not just the slowest.
"""

import sys
from functools import partial

from harness import best_times, heading, row, use_threads

use_threads(1)

import numpy as np  # noqa: E402

import lastbit as lb  # noqa: E402

SIZE = 2**21
rng = np.random.default_rng(0)
SHAPES = {"rows of 8": ((SIZE // 8, 8), 1), "one vector": ((SIZE,), 0), "axis 0": ((1448, 1448), 0)}
JOBS = {name: getattr(lb, name) for name in ("sum", "mean", "var", "std", "norm", "cumsum", "normalize")}
JOBS["vecdot"] = lambda x, axis: lb.vecdot(x, x[:], axis=axis)
SIZES = {"float32": (1e-40, 1e-30, 1e37), "float64": (1e-320, 1e-300, 1e-200, 1e-70, 1e200, 1e307)}


def with_one(x, axis, value):
    x = x.copy()
    np.moveaxis(x, axis, 0)[x.shape[axis] // 3] = value
    return x


def slowest(label, kinds, usual, axis):
    """The worst of all the functions on all the kinds."""
    pairs = {}
    for kind, x in kinds.items():
        for name, job in JOBS.items():
            inputs = (np.abs(a) if name == "normalize" else a for a in (x, usual))
            pairs[f"`{name}`, {kind}"] = [partial(job, a, axis) for a in inputs]
    ratios = {name: np.divide(*best_times(*pair, rounds=3)) for name, pair in pairs.items()}
    if "--all" in sys.argv:
        print(label, {name: round(float(ratio), 1) for name, ratio in ratios.items()})
    name = max(ratios, key=ratios.get)
    row(f"{label}: {name}", pairs[name][0], "ordinary", pairs[name][1], 5)


heading("Special, tiny and huge values: the slowest function and size")
for dtype, sizes in SIZES.items():
    for label, (shape, axis) in SHAPES.items():
        usual = rng.standard_normal(shape).astype(dtype)
        groups = {
            "NaN or infinity in each row": {str(value): with_one(usual, axis, value) for value in (np.nan, np.inf)},
            "all tiny or huge": {f"{size:.0e}": usual * size for size in sizes},
            "one tiny or huge in each row": {f"{size:.0e}": with_one(usual, axis, size) for size in sizes},
        }
        for group, kinds in groups.items():
            slowest(f"{dtype}, {label}, {group}", kinds, usual, axis)

heading("normalize")
for dtype in SIZES:
    for label, (shape, axis) in {**SHAPES, "rows of 32,768": ((SIZE >> 15, 1 << 15), 1)}.items():
        x = rng.random(shape).astype(dtype)
        ours = partial(lb.normalize, x, axis)
        row(f"{dtype}, {label}", ours, "`x / x.sum()`", lambda x=x, axis=axis: x / x.sum(axis, keepdims=True), 8)
        logits = rng.standard_normal(shape) * {"float32": 12, "float64": 100}[dtype]
        tails = np.exp(logits - logits.max(axis, keepdims=True)).astype(dtype)
        row(f"{dtype}, {label}, long tails", partial(lb.normalize, tails, axis), "ordinary", ours, 5)
