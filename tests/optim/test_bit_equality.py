"""The dialects against the live libraries, and against published vectors.

Run this file, with tests/ on PYTHONPATH, to print the table of dtypes in docs/optimizers.md.

Each optimizer runs beside the real library, with default and other hyper-parameters, and the bits of the weights and
the state are compared after every step. float32 takes 200 steps under `make test-long`, and the other dtypes 20. In
float16, epsilon is 1e-4 or more.

Each optimizer runs beside the real library, with default and other hyper-parameters, and the bits of the weights and
the state are compared after every step. float32 takes 200 steps under `make test-long`, and the other dtypes 20. In
float16, epsilon is 1e-4 or more.
"""

import json
from collections import defaultdict
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from oracles.live_optimizers import FORMS, PAIRS, arguments, bits, first_miss, problem, run_live, settings
from sampling import LONG, one_in

from lastbit import optim
from lastbit._arithmetic.optimizers.dialects import DIALECTS

CLASSES = {name.lower(): getattr(optim, name) for name in optim.__all__}
SWIFT = json.loads(Path(__file__).with_name("swift_case.json").read_bytes())


def check(dialect, name, given, start, gradients):
    theirs = run_live(dialect, name, given, start, gradients)
    for native in [True] if DIALECTS[dialect][name].estimates_root else [False, True]:
        ours = CLASSES[name](dialect=dialect, native=native, **given)
        assert first_miss(ours, theirs, start, gradients) is None


@pytest.mark.parametrize(("dialect", "form"), PAIRS)
def test_values_and_state_have_the_librarys_bits(dialect, form):
    short = one_in(2, [(3, False), (3, True)], PAIRS.index((dialect, form)))
    for length, other in [(1003, False), (1003, True), *short]:
        # Every run takes some rules far, for the powers in their bias corrections.
        steps = 200 if LONG or (form in ("adam", "nadam") and (length, other) == (1003, False)) else 20
        check(dialect, *settings(dialect, form, other), *problem(length, steps))


def test_the_pairs_are_all_there():
    portable = [pair for pair in PAIRS if not DIALECTS[pair[0]][settings(*pair)[0]].estimates_root]
    assert (len(PAIRS), len(portable)) == (65, 47)
    for dialect in DIALECTS.keys() - {"swift"}:
        offered = {
            form
            for form, (name, options) in FORMS.items()
            if name in DIALECTS[dialect] and set(options) <= set(DIALECTS[dialect][name].defaults)
        }
        assert offered == {form for other, form in PAIRS if other == dialect}
        assert {FORMS[form][0] for form in offered} == set(DIALECTS[dialect])


@pytest.mark.parametrize("dialect", ["tf1", "keras3", "torch", "optax"])
def test_subnormals_and_single_elements(dialect):
    check(dialect, *settings(dialect, "adam"), *problem(64, 6, scale=1e-19))
    check(dialect, *settings(dialect, "adam"), *problem(1, 12))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
@pytest.mark.parametrize("dialect", ["keras2", "keras3", "torch", "optax"])
def test_other_dtypes(dialect, dtype):
    import jax

    with jax.enable_x64(dtype == "float64"):
        check(dialect, *settings(dialect, "amsgrad", other=True), *problem(64, 6, dtype))


@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("SGD", {"momentum": 0.8, "dampening": 0.3, "maximize": True, "weight_decay": 0.1}),
        ("Adagrad", {"lr_decay": 0.01}),
        ("NAdam", {"momentum_decay": 0.01, "weight_decay": 0.1, "decoupled_weight_decay": True}),
    ],
)
def test_torchs_other_arguments(name, given):
    import torch

    theirs = getattr(torch.optim, name)([torch.zeros(1)], lr=0.01, **given)
    assert "torch" in optim.explain(optim.record(theirs, *problem(40, 10))).matches


@pytest.mark.parametrize("name", SWIFT["vectors"])
@pytest.mark.parametrize(("side", "dialect"), [("swift", "swift"), ("python", "keras2")])
def test_the_swift_case(name, side, dialect):
    vector = SWIFT["vectors"][name][side]
    ours = CLASSES[name](1e-3, dialect=dialect, **({} if name == "sgd" else {"epsilon": 1e-7}))
    final = optim.record(ours, [0, 0, 0], SWIFT["problem"][f"gradient_{side}"], vector["steps"]).values[-1]
    assert [hex(word) for word in bits(final)] == vector["bits"]
    if side == "python":
        assert np.array2string(final).strip("[]").split() == vector["published"]


def _print_table(dtypes=("float16", "bfloat16", "float64"), steps=20, length=1003):
    import jax

    for dtype in dtypes:
        misses = defaultdict(list)
        for (dialect, form), other in product(PAIRS, (False, True)):
            name, given = settings(dialect, form, other)
            if dtype == "float16" and "epsilon" in arguments(dialect, name):
                given = {"epsilon": 1e-4, **given}
            start, gradients = problem(length, steps, dtype)
            with jax.enable_x64(dtype == "float64"):
                try:
                    theirs = run_live(dialect, name, given, start, gradients)
                except Exception as error:
                    misses[dialect, form].append(f"the library raises {type(error).__name__}")
                    continue
            for native in (False, True) if dtype == "float64" else (False,):
                miss = first_miss(CLASSES[name](dialect=dialect, native=native, **given), theirs, start, gradients)
                if miss is None:
                    break
                misses[dialect, form].append(f"{'other' if other else 'default'}{' native' * native}: {miss}")
        print(f"{dtype}, length {length}: {len(PAIRS) - len(misses)} of {len(PAIRS)} pairs are equal", flush=True)
        for pair, found in misses.items():
            print("   ", *pair, "; ".join(found), flush=True)


if __name__ == "__main__":
    _print_table()
    _print_table(("float16", "bfloat16"), length=1024)
