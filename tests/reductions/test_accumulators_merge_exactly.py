import json
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles.grids import assert_same, random_codes
from oracles.reductions import reduced

import lastbit as lb


@given(st.lists(st.lists(st.floats(), max_size=8), max_size=6), st.randoms())
def test_any_split_and_order_gives_the_sum(pieces, random):
    whole = np.array([x for piece in pieces for x in piece], float)
    random.shuffle(pieces)
    total = lb.Accumulator()
    for piece in pieces:
        total.merge(pickle.loads(pickle.dumps(lb.Accumulator().add(piece))))
    assert total.count == whole.size
    assert_same(total.result(), reduced("sum", whole, "float64"))
    assert_same(total.result("bfloat16"), reduced("sum", whole, "bfloat16"))
    assert_same(total.mean(), reduced("mean", whole, "float64"))


def test_it_takes_each_frameworks_arrays(framework):
    x = np.float32([1e8, 1, -1e8])
    result = lb.Accumulator().add(framework.from_numpy(x[:2])).add(framework.from_numpy(x[2:])).result()
    assert (result, result.dtype) == (1, np.float32)


def test_negative_zero_and_integers():
    assert_same(lb.Accumulator().add([-0.0]).add([]).result(), [-0.0])
    total = lb.Accumulator().add([2**62, 2**62])
    with pytest.raises(OverflowError):
        total.result()
    assert total.add([-1]).result() == 2**63 - 1


def test_state_is_small_and_survives_json():
    x = random_codes("float64", 9000)
    x = x[np.isfinite(x)] / 2**20
    loaded = lb.Accumulator()
    text = json.dumps(lb.Accumulator().add(x).state_dict())
    loaded.load_state_dict(json.loads(text))
    assert len(text) < 2000
    assert_same(loaded.result(), reduced("sum", x, "float64"))


def test_bad_input_changes_nothing():
    total = lb.Accumulator().add([1.5])
    before = total.state_dict()
    for call in (lambda: total.add(["a"]), lambda: total.merge([1.0])):
        with pytest.raises(TypeError):
            call()
    for change in ({"version": 9}, {"units": "z"}, {"count": -1}, {"dtypes": None}):
        with pytest.raises(ValueError, match=r"Accumulator|invalid literal"):
            total.load_state_dict(before | change)
    assert total.state_dict() == before
