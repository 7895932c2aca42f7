"""Checks all 2**32 float32 inputs of each function of one argument, and of the casts.

python tests/functions/exhaustive.py            # all of them
python tests/functions/exhaustive.py exp int8   # some functions and target dtypes
"""

import sys
import time
from functools import partial
from itertools import pairwise
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np
from oracles import functions as oracle
from oracles.grids import MODES, NARROW, grid, round_value, values

import lastbit as lb
from lastbit._arithmetic.functions import last_resort

TARGETS = ["bfloat16", "float16", *NARROW, "int4", "uint4", "int8", "uint8", "int16", "uint16"]


def pieces(size=1 << 18):
    """Runs of consecutive codes, each of one sign, and either all NaN or free of it."""
    for first, stop in pairwise(sorted({*range(0, 2**32 + 1, size), 0x7F800001, 0xFF800001})):
        yield np.arange(first, stop, dtype=np.uint32).view(np.float32)


def wrong_results(name, x):
    found, expected = getattr(lb.math, name)(x), oracle.quickly(name, x)
    differ = np.flatnonzero(found.view(np.uint32) != expected.view(np.uint32))
    return x[differ[~(np.isnan(found[differ]) & np.isnan(expected[differ]))]]


def wrong_casts(dtype, rounding, saturate, x):
    """Rounding keeps order. So if both ends of a run of equal results are right, all the run is."""
    found, on = lb.cast(x, dtype, rounding=rounding, saturate=saturate), grid(dtype)
    codes = found.view(f"u{found.itemsize}")
    changes = np.flatnonzero(codes[1:] != codes[:-1])
    ends = np.concatenate([[0], changes, changes + 1, [len(x) - 1]])
    pairs = zip(values(x[ends]), values(found[ends]), strict=True)
    return x[ends[[repr(round_value(a, on, rounding, saturate)) != repr(b) for a, b in pairs]]]


def checks(names):
    for name in names:
        if name in oracle.NAMES:
            yield name, partial(wrong_results, name), 1 << 18
            continue
        for rounding in MODES:
            yield f"cast to {name}, {rounding}", partial(wrong_casts, name, rounding, False), 1 << 20
        if grid(name).infinity or grid(name).nan:
            yield f"cast to {name}, saturating", partial(wrong_casts, name, MODES[0], True), 1 << 20


def refuse(interval):
    raise AssertionError("a float32 result needed the last resort, which the GPU's kernels count on never happening")


def main(names):
    if unknown := set(names) - {*oracle.NAMES, *TARGETS}:
        sys.exit(f"{', '.join(unknown)}: choose among {', '.join([*oracle.NAMES, *TARGETS])}")
    last_resort.ends, failures = refuse, 0
    for label, check, size in checks(names or [*oracle.NAMES, *TARGETS]):
        start, inputs, wrong = time.process_time(), 0, []
        for x in pieces(size):
            inputs += len(x)
            wrong += check(x)[:3].tolist()
        failures += bool(wrong)
        verdict = f"WRONG, as at {wrong[:3]}" if wrong else "all right"
        print(f"{label}: {inputs:,} inputs, {verdict} ({time.process_time() - start:.0f} s)", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
