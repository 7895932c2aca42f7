"""Counts the verdicts of `check_outputs` on its corpora, lists each that is not the ideal one, and times it.

Usage: sweep_outputs.py [corpus] [held_out] [gradients] [time] [--seeds N]
"""

import argparse
import collections
import importlib
import sys
import time
from pathlib import Path

import torch

import lastbit as lb
from lastbit._tree import leaves

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from gradients.corpus import RIGHT, inputs_of, locked
from outputs.backward import with_gradient_times
from outputs.cases import cases_of


def sweep(name, seeds):
    families = importlib.import_module(f"outputs.{name}").FAMILIES
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        counts = collections.Counter()
        for seed in range(seeds):
            for case in cases_of(families, dtype):
                verdict = case.check(dtype, seed).verdict
                counts["right" if case.is_right else "wrong", verdict] += 1
                if verdict != ("pass" if case.is_right else "fail"):
                    print(f"  {'right' if case.is_right else 'wrong'}, but {verdict} at seed {seed}: {case}")
        print(name, dtype, dict(sorted(counts.items())), flush=True)


def scrambled(outputs):
    """Outputs whose sum has a gradient if they do."""
    floats = [y for _, y in leaves(outputs) if y.is_floating_point() or y.is_complex()]
    return [y * torch.linspace(1, 2, y.numel()).view(y.shape) for y in floats]


def sweep_gradients(seeds):
    """Each right function takes bfloat16 only, and is its own reference. Then its first gradient is 7% too large."""
    counts = collections.Counter()
    for seed in range(seeds):
        for name, (fn, *recipes) in RIGHT.items():
            inputs = inputs_of(recipes, "bfloat16", seed)
            first = lb.gradient_of(lambda *x, fn=fn: scrambled(fn(*x)))(*inputs_of(recipes, "float64", seed))
            kernels = {"right": fn, "wrong": with_gradient_times(fn, 1.07)}
            if next(leaves(first))[1].abs().max() < 1e-12:  # 7% more leaves a gradient of zero right
                del kernels["wrong"]
            for label, kernel in kernels.items():
                verdict = lb.check_gradients(locked(kernel, "bfloat16"), inputs, reference=fn, seed=seed).verdict
                counts[label, verdict] += 1
                if verdict != ("pass" if label == "right" else "fail"):
                    print(f"  {label}, but {verdict} at seed {seed}: {name}")
    print("gradients", dict(sorted(counts.items())), flush=True)


def seconds(call):
    call()
    start = time.process_time()
    call()
    return time.process_time() - start


def timings():
    x = torch.randn(1024, 1024)
    for name, fn, inputs in (("matmul", torch.matmul, (x, x)), ("softmax", lambda x: x.softmax(-1), (x,))):
        wide = [x.double() for x in inputs]
        one = seconds(lambda fn=fn, wide=wide: fn(*wide))
        whole = seconds(lambda fn=fn, inputs=inputs: lb.check_outputs(fn, inputs, reference=fn))
        print(f"{name} of 1024 × 1024: {whole:.1f} CPU seconds, or {whole / one:.0f} plain float64 runs")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["corpus", "held_out", "gradients", "time"])
    parser.add_argument("--seeds", type=int, default=1)
    options = parser.parse_args()
    for part in options.parts:
        if part == "time":
            timings()
        elif part == "gradients":
            sweep_gradients(options.seeds)
        else:
            sweep(part, options.seeds)
