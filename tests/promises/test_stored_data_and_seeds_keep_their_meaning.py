"""Never edit these fixtures or values to make a test pass: users hold files and results like them."""

import importlib
import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import lastbit as lb

STORED = json.loads(Path(__file__).with_name("stored_v1.json").read_bytes())
V1 = Path(__file__).with_name("v1")
EXPECTED = json.loads((V1 / "expected.json").read_bytes())
HALVES = np.full(48, 0.5)


def digits(array):
    return "".join(map(str, array))


def opened(name, empty):
    empty.load_state_dict(STORED[name]["state"])
    return empty, pickle.loads(STORED[name]["pickle"].encode())


@pytest.mark.parametrize(
    ("alg", "expected"),
    [
        ("auto_select", "110000010011010000001000101000001001101111010111"),
        ("threefry", "010001000110001100011000111010100100000000010101"),
    ],
)
def test_seeded_results(alg, expected):
    assert digits(lb.stochastic_cast(HALVES, "int8", 2026, alg=alg)) == expected


def test_generator_version_1():
    for noise in opened("generator", lb.Generator(0)):
        assert digits(noise.stochastic_cast(HALVES, "int8")) == "001110100110000011000000110001100111110100101100"


def test_accumulator_version_1():
    for total in opened("accumulator", lb.Accumulator()):
        assert (total.result("float64"), total.result().dtype, total.count) == (1 + 2**-30, np.float32, 4)


@pytest.mark.parametrize("group", EXPECTED)
def test_files_of_version_1_open_in_a_fresh_process_and_give_the_same_bits(group):
    done = subprocess.run([sys.executable, V1 / "fixtures.py", group], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == EXPECTED[group]


@pytest.mark.parametrize("name", ["lastbit", "lastbit.optim", "lastbit.torch", "lastbit.jax", "lastbit.keras"])
def test_classes_pickle_under_their_public_names(name):
    module = importlib.import_module(name)
    classes = {public: x for public in module.__all__ if isinstance(x := getattr(module, public), type)}
    assert classes
    for public, kind in classes.items():
        assert pickle.dumps(kind, 0).startswith(f"c{name}\n{public}\n".encode())


def test_only_moved_modules_have_stand_ins():
    for name in ("lastbit._compar", "lastbit._compare.pairs", "_compare"):
        with pytest.raises(ModuleNotFoundError):
            importlib.import_module(name)
