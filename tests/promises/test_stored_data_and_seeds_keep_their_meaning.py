"""Never edit these fixtures or values to make a test pass: users hold files and results like them."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import lastbit as lb

STORED = json.loads(Path(__file__).with_name("stored_v1.json").read_bytes())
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
