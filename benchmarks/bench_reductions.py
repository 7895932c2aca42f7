"""Exact reductions beside NumPy's, torch's and xsum's."""

import sys
import tracemalloc
from functools import partial

from harness import best_times, heading, row, use_threads, wanted

use_threads(1)

import numpy as np  # noqa: E402
import torch  # noqa: E402
import xsum  # noqa: E402

import lastbit as lb  # noqa: E402
from lastbit._engines.cpu.fast_pass import Workspace  # noqa: E402

SIZE = 2**25
rng = np.random.default_rng(0)


def beside_numpy(label, name, x, *arguments, target=None, **timing):
    ours, theirs = (partial(getattr(library, name), x, *arguments) for library in (lb, np))
    row(label, ours, f"`np.{name}`", theirs, target, **timing)


def with_xsum(x):
    total = xsum.xsum_large_accumulator()
    xsum.xsum_add(total, x)
    return xsum.xsum_round(total)


double, other_double = rng.standard_normal(SIZE), rng.standard_normal(SIZE)
single, other = double.astype(np.float32), other_double.astype(np.float32)
square, short = single[: 5792**2].reshape(5792, 5792), single[: 3 * 10**7].reshape(-1, 3)
cancelling = rng.permutation(np.concatenate([double[: SIZE // 2 - 1], -double[: SIZE // 2 - 1], [1e-30, 0]]))

heading("Sums")
beside_numpy("float32", "sum", single, target=1.0)
row("float32", partial(lb.sum, single), "`torch.sum`", torch.from_numpy(single).sum)
beside_numpy("float64", "sum", double, target=1.3)
row("float64", partial(lb.sum, double), "`torch.sum`", torch.from_numpy(double).sum)
for axis in (0, 1):
    beside_numpy(f"float32, 5792², axis {axis}", "sum", square, axis, target=1.3)
row("float64 that cancels", partial(lb.sum, cancelling), "xsum", partial(with_xsum, cancelling), 1.5)
beside_numpy("100 values", "sum", single[:100], target=5, calls=5000)
row("100 values", partial(lb.sum, single[:100]), "`torch.sum`", torch.from_numpy(single[:100]).sum, calls=5000)
for axis in (0, 1):
    beside_numpy(f"float32, 10⁷ × 3, axis {axis}", "sum", short, axis, rounds=3)
half = torch.from_numpy(single).bfloat16()
row("bfloat16", partial(lb.sum, half), "`torch.sum`", half.sum)
large = np.tile(single, 10)
beside_numpy("float32, ten times the size", "sum", large, rounds=3)
del large
use_threads(2)
beside_numpy("float32, two threads", "sum", single)
use_threads(1)

heading("Other reductions")
beside_numpy("float32 `var`", "var", single, target=1.0)
row("float32 `var`", partial(lb.var, single), "`torch.var`", torch.from_numpy(single).var, rounds=3)
row("float32 `norm`", partial(lb.norm, single), "`np.sum`", single.sum, 1.5)
row("float32 `dot`", partial(lb.dot, single, other), "`np.sum` of both", lambda: (single.sum(), other.sum()), 1.5)
beside_numpy("float32 `cumsum`", "cumsum", single, target=1.2, rounds=3)
row(
    "float32 `cumsum`",
    partial(lb.cumsum, single),
    "`torch.cumsum`",
    partial(torch.from_numpy(single).cumsum, 0),
    rounds=3,
)
beside_numpy("float64 `var`", "var", double, target=3, rounds=3)
row("float64 `norm`", partial(lb.norm, double), "`np.linalg.norm`", partial(np.linalg.norm, double), 3)
beside_numpy("float64 `dot`", "dot", double, other_double, target=3)
beside_numpy("float64 `cumsum`", "cumsum", double, target=3, rounds=3)

if not wanted("the slowest on everyday arrays"):
    sys.exit()
heading("Everyday arrays: the slowest of sum, mean, var, std, norm, dot, cumsum and sums by axis")
JOBS = {name: getattr(lb, name) for name in ("sum", "mean", "var", "std", "norm", "cumsum")}
JOBS["dot"] = lambda x: lb.dot(x, x[:])
JOBS |= {f"sum, axis {axis}": lambda x, axis=axis: lb.sum(x[: 5792**2].reshape(5792, -1), axis) for axis in (0, 1)}
KINDS = {
    "constant": np.full(SIZE, 0.1),
    "zeros": double * 0,
    "integers under 6000": rng.integers(0, 6000, SIZE),
    "±1, summing to 0": np.resize([1, -1], SIZE),
}
for usual in (single, double):
    for kind, values in KINDS.items():
        x = values.astype(usual.dtype)
        pairs = {name: (partial(job, x), partial(job, usual)) for name, job in JOBS.items()}
        name = max(pairs, key=lambda name: np.divide(*best_times(*pairs[name], rounds=1)))
        row(f"{usual.dtype} {kind}: {name}", pairs[name][0], "normal values", pairs[name][1], 3, rounds=3)

print("\nPeak memory beyond the 128 MiB input:", end="")
for label, job in {"whole": partial(lb.sum, single), "axis 0": partial(lb.sum, square, 0)}.items():
    tracemalloc.start()
    job()
    print(f" {label} {tracemalloc.get_traced_memory()[1] / 1024:.0f} KiB;", end="")
    tracemalloc.stop()
print(f" and a pooled workspace of {Workspace().planes.nbytes / 1024:.0f} KiB a thread.")
