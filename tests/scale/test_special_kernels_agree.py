"""The kernels made for all-reduces and for chunks give the bits of the general ones."""

import numpy as np
import pytest
from oracles.bits import assert_same_bits
from scale.samples import awkward, rational

import lastbit as lb
from lastbit._engines.cpu.column_sum import reduce_stack
from lastbit._engines.cpu.float32_block_sum import LANES, LONGEST, stretch_sums


@pytest.mark.parametrize("name", ["sum", "mean"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float8_e4m3fn"])
def test_columns(name, dtype):
    random = np.random.default_rng(0)
    for rows in (2, 3, 7, 64):
        any_bits = random.integers(0, 256, (rows, 4004), np.uint8).view(dtype)
        zeros = random.choice([0.0, -0.0, -0.0], (rows, 50)).astype(dtype)
        tiny = random.integers(0, 4, (rows, 99)).astype(f"u{zeros.itemsize}").view(dtype)
        samples = [lb.cast(awkward((rows, 1001), "float32", seed), dtype) for seed in range(4)]
        for x in (any_bits, zeros, tiny, -tiny, *samples):
            assert_same_bits(reduce_stack(name, x), getattr(lb, name)(x, 0, dtype))


def test_a_mean_is_rounded_once():
    """Each sum is within a float64 step of three times a tie."""
    for last in (-(2.0**-51), 0, 2.0**-51):
        x = np.array([[3], [3 * 2.0**-24], [last]], np.float32)
        assert reduce_stack("mean", x).item() == 1 + 2**-23 * (last > 0)


@pytest.mark.parametrize("spread", [22, 23])
def test_a_stretch_is_exact_up_to_its_bound(spread):
    """A lane full of the largest significand, and then one last bit."""
    x = np.full((1, LONGEST), 2 - 2.0**-23, np.float32)
    x[0, -LANES:] = (1 + 2.0**-23) * 2.0**-spread
    high, low, radius = stretch_sums(x)[:, 0]
    assert (rational(high) + rational(low) == sum(map(rational, x[0]))) == (radius == 0) == (spread == 22)
