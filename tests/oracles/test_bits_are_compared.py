import numpy as np
import pytest
import torch

from oracles.bits import assert_same_bits
from oracles.grids import assert_same

X = np.float32([0, 1, np.nan])


def test_only_layout_and_the_bits_of_nan_are_overlooked():
    assert_same_bits(X, np.float32([-np.nan, 1, 0])[::-1])
    assert_same_bits(torch.tensor([[1, 2], [3, 4]]).bfloat16().T, np.array([[1, 3], [2, 4]], "bfloat16"))
    assert_same_bits(torch.tensor(2.0), np.float32(2))
    assert_same_bits(torch.empty(0, 3), np.empty((0, 3), np.float32))
    assert_same(X, [0, 1, np.nan])


@pytest.mark.parametrize("check", [assert_same_bits, assert_same])
@pytest.mark.parametrize("other", [[-0.0, 1, np.nan], [0, 1 + 2**-23, np.nan], [0, 1, 0], [[0, 1, np.nan]]])
def test_any_other_difference_is_seen(check, other):
    for pair in ((X, np.float32(other)), (np.float32(other), X)):
        with pytest.raises(AssertionError):
            check(*pair)


def test_dtypes_and_long_integers_are_told_apart():
    with pytest.raises(AssertionError):
        assert_same_bits(np.zeros(1, np.float32), np.zeros(1, np.int32))
    with pytest.raises(AssertionError):
        assert_same(np.int64([2**62]), [2**62 + 1])
