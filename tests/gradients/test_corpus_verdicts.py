import collections
import math

import pytest
import torch
from gradients.corpus import RIGHT, WRONG, inputs_of, locked
from sampling import one_in

import lastbit as lb

SETTINGS = [("float64", False), ("float32", False), ("float32", True), ("bfloat16", False), ("bfloat16", True)]


def verdicts(cases, dtype, lock):
    """The names that got each verdict, and how many were checked. A short run gives each case one setting or two."""
    found, chosen = collections.defaultdict(list), one_in(3, cases.items(), SETTINGS.index((dtype, lock)))
    with torch.random.fork_rng():
        for name, (fn, *recipes) in chosen:
            torch.manual_seed(0)
            found[lb.check_gradients(locked(fn, dtype) if lock else fn, inputs_of(recipes, dtype)).verdict].append(name)
    return found, len(chosen)


@pytest.mark.parametrize(("dtype", "lock"), SETTINGS)
def test_right_functions_never_fail_and_mostly_pass(dtype, lock):
    found, count = verdicts(RIGHT, dtype, lock)
    assert not found["fail"]
    passed = len(found.pop("pass"))
    assert passed >= {"float64": 0.95, "float32": 0.9, "bfloat16": 0.8}[dtype] * count, found


@pytest.mark.parametrize(("dtype", "lock"), SETTINGS)
def test_wrong_functions_fail(dtype, lock):
    found, count = verdicts(WRONG, dtype, lock)
    failed = len(found.pop("fail"))
    # Some errors are below what bfloat16 can show, if the function takes nothing wider.
    assert count - failed <= (math.ceil(count / 15) if dtype == "bfloat16" and lock else 0), found


@pytest.mark.parametrize(
    ("name", "dtype", "lock", "seed"),
    [
        ("gelu, wide", "float64", False, 1),  # at the finest steps, 1 + erf stands still while x moves
        ("sort of ties", "float64", False, 1),  # slopes at many-way ties don't add up
        ("sort of computed values", "bfloat16", False, 2),
        ("floor", "bfloat16", True, 1),  # a jump four ULPs away
        ("floor", "bfloat16", True, 2),
        ("floor", "bfloat16", True, 4),
        ("remainder", "bfloat16", True, 2),
        ("frequency 1000", "bfloat16", True, 3),  # one ULP is more than a period
        ("narrow bump", "bfloat16", True, 3),
    ],
)
def test_hard_draws_of_right_functions_do_not_fail(name, dtype, lock, seed):
    fn, *recipes = RIGHT[name]
    report = lb.check_gradients(locked(fn, dtype) if lock else fn, inputs_of(recipes, dtype, seed), seed=seed)
    assert report.verdict != "fail", report


@pytest.mark.parametrize(
    ("name", "pattern", "words"),
    [
        ("sign", "sign", "sign is wrong"),
        ("factor 2", "factor", "0.5 times"),
        ("factor 1.02", "factor", "1.02 times"),
        ("last block skipped", "zero_tail", "last 6 of 1030"),
        ("NaN from where", "nan", "NaN"),
        ("none for a weight", "missing", "no gradient"),
        ("zero, hidden by tiny outputs", "zero", "whole gradient is zero"),
        ("cotangent ignored", "ignores_cotangent", "incoming gradient"),
        ("wrong at zero", "isolated", "= 0\n"),
        ("no subgradient", "kink", "between 0 and 1"),
        ("every tie gets it all", "tie", "tied"),
        ("strides ignored", "layout", "strided"),
        ("stride 0 ignored", "layout", "stride 0"),
        ("overwrites its input", "overwrites", "function overwrites"),
        ("backward overwrites its input", "overwrites", "backward pass overwrites"),
        ("silu without a term", None, "expected"),
        ("one element doubled", None, "[1234]"),
    ],
)
def test_a_failure_names_its_pattern(name, pattern, words):
    fn, *recipes = WRONG[name]
    report = lb.check_gradients(fn, inputs_of(recipes, "float32"))
    assert report.failures[0].pattern == pattern, report
    assert words in str(report)
