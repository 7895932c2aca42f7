import numpy as np
import pytest
from numpy_loops.stock import stock

from lastbit import _numpy

TIED = np.random.default_rng(0).integers(0, 9, 3000)


def keys_of(line):
    return [(value != value, value if value == value else 0) for value in line.tolist()]


def sorted_places(line):
    return sorted(range(len(line)), key=keys_of(line).__getitem__)


def parted_places(line, kth):
    keys = keys_of(line)
    bound = sorted(keys)[kth]
    return sorted(range(len(line)), key=lambda i: (keys[i] >= bound, keys[i] > bound))


@pytest.mark.parametrize("dtype", ["int16", "uint32", "int64", "float16", "float32", "float64"])
@pytest.mark.parametrize("length", [30, 1500])
@pytest.mark.parametrize("axis", [0, 1, None])
def test_elements_keep_their_order_where_they_may(dtype, length, axis):
    values = np.array([0.0, -0.0, 1, np.nan, 7, -np.inf, 3, np.nan, 2] if "float" in dtype else range(9), dtype)
    x = values[TIED[: 2 * length]].reshape(2, length)
    x = x if axis == 1 else x.T

    def for_each_line(function, *args):
        return function(x.ravel(), *args) if axis is None else np.apply_along_axis(function, axis, x, *args)

    for found in (np.argsort(x, axis), x.argsort(axis, "heapsort"), x.argsort(axis=axis, stable=False)):
        assert np.array_equal(found, for_each_line(sorted_places))
    for kth in (0, length // 2, -1):
        assert np.array_equal(np.argpartition(x, kth, axis), for_each_line(parted_places, kth))
    assert np.array_equal(np.partition(x, 3, axis), np.sort(x, axis), equal_nan=True)


def test_subclasses_and_other_dtypes():
    assert np.ma.masked_equal([2, 0, 1], 0).argsort().tolist() == [2, 0, 1]
    assert type(TIED.view(np.recarray).argsort()) is np.recarray
    assert np.argpartition(["b", "a"], 0).tolist() == [1, 0]


def test_bad_arguments_get_numpys_errors():
    for call in (lambda: TIED.argsort(kind="best"), lambda: np.partition(TIED, 3000), lambda: TIED.argpartition(3000)):
        with pytest.raises(ValueError, match=r"kind|out of bounds"):
            call()


def test_outside_they_are_numpys():
    def orders():
        return np.stack([np.argsort(TIED), np.argpartition(TIED, 5), np.partition(TIED, 5)])

    ours, stepped_out = orders(), stock(orders)
    _numpy.uninstall()
    assert np.array_equal(stepped_out, orders())
    assert (stepped_out != ours).any(1).all()
