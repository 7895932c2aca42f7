import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles.digests import words_of

from lastbit._torch.logs.hashing import layout_of


def digest(x, sized=True):
    return layout_of(x.dtype, x.shape, x.stride()).digest(x, sized)


def words(x):
    return (np.frombuffer(digest(x), np.uint64)[:3] % 2**32).tolist()


@st.composite
def views(draw):
    """Any axes, in any order, with gaps and repeats."""
    shape = draw(st.lists(st.integers(1, 19), max_size=3))
    dtype = draw(
        st.sampled_from([torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.int8])
    )
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    x = torch.randint(256, (*shape, dtype.itemsize), dtype=torch.uint8, generator=generator).view(dtype)[..., 0]
    x = x[tuple(slice(draw(st.integers(0, n - 1)), None, draw(st.integers(1, 2))) for n in shape)]
    x = x.expand(draw(st.integers(1, 3)), *x.shape)
    return x.permute(draw(st.permutations(range(x.ndim))))


@given(views())
def test_any_view_has_the_hash_of_its_values_in_order(x):
    assert words(x) == words_of(x)


def test_threads_share_a_large_one(monkeypatch):
    monkeypatch.setenv("LASTBIT_NUM_THREADS", "3")
    x = torch.randn(1013, 811).T
    assert words(x) == words_of(x)
    assert np.frombuffer(digest(x))[4] == pytest.approx(float(x.double().square().sum()))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e4m3fn])
def test_nans_are_one_and_zeros_are_two(dtype):
    nan = torch.tensor([1, torch.nan]).to(dtype)
    other = nan.clone()
    other.view(torch.uint8)[-1] ^= 0x80
    other.view(torch.uint8)[dtype.itemsize] |= 1
    assert words(nan) == words(other)
    assert words(torch.tensor([0.0]).to(dtype)) != words(torch.tensor([-0.0]).to(dtype))


def test_each_bit_and_each_swap_counts():
    x = torch.randn(40)
    changed = [(x.view(torch.int32) ^ (torch.eye(40, dtype=torch.int32)[7] << bit)).view(x.dtype) for bit in range(32)]
    assert len({tuple(words(each)[:2]) for each in [x, *changed]}) == 33
    assert len({words(x.roll(shift))[2] for shift in range(40)}) == 40
    assert len({words(row)[2] for row in torch.eye(200, dtype=torch.bool)}) == 200


def test_lazy_conjugates_and_negations_are_their_values():
    z = torch.randn(5, dtype=torch.complex64)
    assert words(z.conj()) == words(z.conj().resolve_conj()) != words(z)
    assert words(z.conj().imag) == words(-z.imag)
