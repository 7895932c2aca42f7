"""A fused step is `lastbit.optim`'s float32 step, followed by `stochastic_cast` with the documented key."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles.bits import assert_same_bits
from oracles.stream import philox

import lastbit as lb
import lastbit.optim
import lastbit.torch as lt
from lastbit._arithmetic.optimizers.optimizer_step import placement

BF16 = torch.bfloat16


def documented_key(seed, step, parameter):
    a, b, _, _ = philox((0, 0, 0, 1), (seed % 2**32, seed // 2**32))
    return (a + parameter) % 2**32, (b + step) % 2**32


def spread(size, seed, low=-12, high=3):
    random = np.random.default_rng(seed)
    return torch.tensor(random.normal(size=size) * 2.0 ** random.integers(low, high, size), dtype=torch.float32)


SAME_RULES = [
    ("AdamW", "torch", {"weight_decay": 0.1, "amsgrad": True}, {}),
    ("Adam", "tf1", {}, {"epsilon": 1e-8}),
    ("Adam", "optax", {}, {}),
    ("SGD", "keras3", {"momentum": 0.9, "nesterov": True}, {}),
    ("Adagrad", "optax", {}, {"epsilon": 1e-10, "initial_accumulator": 0.0}),
    ("NAdam", "keras2", {}, {"epsilon": 1e-8}),
    ("Adamax", "swift", {}, {"epsilon": 1e-8}),
]


@pytest.mark.parametrize(("name", "dialect", "shared", "theirs"), SAME_RULES)
def test_float32_takes_the_plain_rule_down_to_subnormals(name, dialect, shared, theirs):
    ours = spread(3001, 0, -140)
    expected = ours.clone()
    optimizer = getattr(lt, name)([ours], lr=0.01, dialect=dialect, **shared)
    reference = getattr(lastbit.optim, name.replace("NA", "Na"))(0.01, dialect=dialect, **shared, **theirs)
    for step in range(5):
        ours.grad = spread(3001, step + 1, -140)
        ours.grad[:3] = torch.tensor([np.nan, np.inf, -0.0])
        optimizer.step()
        reference.apply_gradients([(ours.grad, expected)])
        assert_same_bits(ours, expected)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("AdamW", {}),
        ("Adam", {"weight_decay": 0.1, "maximize": True, "betas": (0.3, 0.9)}),
        ("SGD", {"momentum": 0.9, "dampening": 0.1, "weight_decay": 0.1}),
        ("RMSprop", {"centered": True, "momentum": 0.5, "alpha": 0.9}),
        ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.2}),
        ("Adadelta", {"rho": 0.8}),
        ("Adamax", {}),
        ("NAdam", {"momentum_decay": 0.1, "weight_decay": 0.1, "decoupled_weight_decay": True}),
    ],
)
def test_float64_follows_torch(name, arguments):
    ours, theirs = spread(100, 0).double(), spread(100, 0).double()
    optimizers = getattr(lt, name)([ours], **arguments), getattr(torch.optim, name)([theirs], **arguments)
    for step in range(8):
        ours.grad = theirs.grad = spread(100, step + 1).double()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs, rtol=1e-12, atol=1e-15)


@pytest.mark.parametrize(
    ("dtype", "state_dtype"), [(BF16, None), (torch.float16, None), (BF16, torch.float32), (torch.float32, BF16)]
)
def test_each_stored_tensor_is_the_stochastic_cast_of_the_float32_result(dtype, state_dtype):
    seed, size = 2**40 + 7, 100_003
    weights = spread(size, 0, -36).to(dtype)
    optimizer = lt.AdamW([torch.zeros(1), weights], lr=1e-7, seed=seed, state_dtype=state_dtype)
    for step in (1, 2, 3):
        weights.grad = spread(size, step).to(dtype)
        weights.grad[:2] = torch.tensor([np.nan, np.inf])
        wide = weights.float().clone()
        wide.grad = weights.grad.float()
        reference = lt.AdamW([wide], lr=1e-7)
        reference.state[wide] = {name: x.float().clone() for name, x in optimizer.state[weights].items()}
        reference.step()
        optimizer.step()
        key = documented_key(seed, step, 1)
        assert_same_bits(weights, lb.stochastic_cast(wide, dtype, key))
        for name in ("exp_avg", "exp_avg_sq"):
            expected = lb.stochastic_cast(reference.state[wide][name], state_dtype or BF16, key)
            assert_same_bits(optimizer.state[weights][name], expected)


@pytest.mark.parametrize(("dtype", "state_dtype"), [(BF16, None), (BF16, BF16), (torch.float16, None)])
def test_kahan_follows_float32_exactly(dtype, state_dtype):
    weights = spread(1001, 0, -30).to(dtype)
    wide = weights.float()
    optimizers = lt.AdamW([weights], 1e-5, rounding="kahan", state_dtype=state_dtype), lt.AdamW([wide], 1e-5)
    for step in range(200):
        weights.grad = spread(1001, step).to(dtype)
        weights.grad[0] = np.nan
        wide.grad = weights.grad.float()
        for optimizer in optimizers:
            optimizer.step()
    assert_same_bits(weights, lb.cast(wide, dtype, rounding="nearest_away" if dtype == BF16 else "nearest_even"))
    weights.zero_()
    optimizers[0].step()
    assert weights[1:].abs().max() < 1e-3


def stepped(weights, gradient, steps=2):
    weights.grad = gradient
    optimizer = lt.AdamW([weights])
    for _ in range(steps):
        optimizer.step()
    return weights


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from([0, 1, 2, 3, 17, 40]), max_size=4), st.randoms(use_true_random=False), st.booleans())
def test_layout_changes_no_bit(shape, random, gaps):
    def laid_out(x):
        order = random.sample(range(x.dim()), x.dim())
        memory = torch.empty([*(x.shape[axis] for axis in order), 1 + gaps], dtype=x.dtype)[..., 0]
        return memory.permute([order.index(axis) for axis in range(x.dim())]).copy_(x)

    weights, gradient = spread(shape, 0).to(BF16), spread(shape, 1).to(BF16)
    assert_same_bits(stepped(laid_out(weights), laid_out(gradient)), stepped(weights, gradient))


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize("shape", [(3, 700, 3, 3), (2, 40, 32, 32), (5, 3, 7, 7)])
def test_channels_last_changes_no_bit(shape, dtype):
    weights, gradient = spread(shape, 0, -36).to(dtype), spread(shape, 1).to(dtype)
    last = [x.to(memory_format=torch.channels_last) for x in (weights, gradient)]
    assert_same_bits(stepped(*last), stepped(weights, gradient))


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_every_16_bit_value_survives_a_step_of_zero(dtype):
    weights = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    assert_same_bits(lt.stochastic_add_(weights.clone(), torch.full_like(weights, -0.0), 0), weights)


def test_float16_draws_further_digits_at_each_elements_own_index():
    # About 8 of these tie on the first digit, 0, and then round up if the second is below one half.
    size = 1 << 19
    tiny = torch.full((size // 256, 256), 2.0**-41)
    expected = lb.stochastic_cast(tiny, "float16", 3)
    assert 0 < expected.count_nonzero() < 12
    for weights in (torch.zeros(size // 256, 256), torch.zeros(256, size // 256).t()):
        assert_same_bits(lt.stochastic_add_(weights.half(), tiny, 3), expected)


def test_a_placement_gives_each_element_its_index_in_the_whole():
    whole = torch.arange(6 * 8 * 10).reshape(6, 8, 10)
    for piece in (whole, whole[2:5], whole[:, 3:7], whole[1:3, 2:5, 4:], whole[:, :, 3:4]):
        for order in ((0, 1, 2), (0, 2, 1)):
            local = piece.permute(order).contiguous().permute(order)
            base, axes, size = placement(local.shape, local.stride(), int(piece[0, 0, 0]), whole.stride())
            digits = np.unravel_index(np.arange(size), [length for length, _ in axes])
            indices = base + sum(digit * stride for digit, (_, stride) in zip(digits, axes, strict=True))
            assert indices.tolist() == local.permute(order).flatten().tolist()


def test_threads_and_flush_to_zero_change_no_bit(monkeypatch):
    def run():
        tensors = [x.clone() for x in start]
        for x, gradient in zip(tensors, start, strict=True):
            x.grad = gradient
        lt.AdamW(tensors).step()
        return torch.cat([x.flatten() for x in tensors])

    start = [spread(shape, 0, -135).to(BF16) for shape in (5, (701, 503), 0, 450_001)]
    start[1] = start[1].t()
    monkeypatch.setenv("LASTBIT_NUM_THREADS", "1")
    expected = run()
    monkeypatch.setenv("LASTBIT_NUM_THREADS", "3")
    torch.set_flush_denormal(True)
    try:
        actual = run()
    finally:
        torch.set_flush_denormal(False)
    assert_same_bits(actual, expected)
