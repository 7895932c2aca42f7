import numpy as np
import pytest
from numpy_loops.stock import stock

from lastbit import _numpy

TIED = np.random.default_rng(0).integers(0, 9, 700)


@pytest.mark.parametrize("dtype", ["int32", "int64", "float32", "float64"])
def test_equal_elements_keep_their_order_and_partitions_are_sorted(dtype):
    x = TIED.astype(dtype)
    places = sorted(range(len(x)), key=x.item)
    for found in (np.argsort(x), x.argsort(0, "quicksort"), x.argsort(stable=False), np.argpartition(x, [5, -9])):
        assert found.tolist() == places
    assert np.partition(x, 300).tolist() == sorted(x.tolist())


def test_axes_fields_and_subclasses():
    x = TIED.reshape(350, 2)
    assert np.array_equal(np.argpartition(x, 3, axis=None), np.argsort(TIED, kind="stable"))
    assert np.array_equal(np.partition(x, 3, axis=0), np.sort(x, axis=0))
    pairs = x.view([("a", x.dtype), ("b", x.dtype)])[:, 0]
    assert np.partition(pairs, 3, order="b").tolist() == sorted(pairs.tolist(), key=lambda pair: pair[::-1])
    assert np.ma.masked_equal([2, 0, 1], 0).argsort().tolist() == [2, 0, 1]


def test_bad_arguments_get_numpys_errors():
    for call in (lambda: TIED.argsort(kind="best"), lambda: np.partition(TIED, 700), lambda: TIED.argpartition(700)):
        with pytest.raises(ValueError, match=r"kind|out of bounds"):
            call()


def test_outside_they_are_numpys():
    def orders():
        return np.stack([np.argsort(TIED), np.argpartition(TIED, 5), np.partition(TIED, 5)])

    ours, stepped_out = orders(), stock(orders)
    _numpy.uninstall()
    assert np.array_equal(stepped_out, orders())
    assert (stepped_out != ours).any(1).all()
