import numpy as np
import pytest
import torch
from oracles.stream import digit, philox
from sampling import one_in

import lastbit.torch as lbt


def values(shape, dtype, seed):
    x = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    if x.numel() > 100:
        tiny = torch.finfo(dtype).tiny
        x.view(-1)[seed : seed + 60] *= torch.logspace(-25, -15, 60, dtype=torch.float64)
        x.view(-1)[-20 - seed :][:7] = torch.tensor([0.0, -0.0, np.inf, np.nan, tiny / 4, -tiny, 3e4], dtype=x.dtype)
    return x.to(dtype)


def trains_alike(gpu, make, weights, steps=2):
    def train(move):
        parameters = [move(x) for x in weights]
        optimizer = make(parameters)
        for step in range(steps):
            for x in parameters:
                x.grad = torch.empty_like(x).copy_(values(x.shape, x.dtype, step + 1))
            optimizer.step()
        states = [x for p in parameters for name, x in optimizer.state[p].items() if name != "step"]
        return parameters + [x for x in states if isinstance(x, torch.Tensor)]

    expected = train(torch.clone)
    with gpu.engine():
        actual = train(gpu.move)
    assert gpu.launches
    for pair in zip(actual, expected, strict=True):
        gpu.same(*pair)


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        ("AdamW", "bfloat16", {}),
        ("AdamW", "float16", {}),
        ("AdamW", "float32", {"amsgrad": True}),
        ("AdamW", "float64", {}),
        ("AdamW", "bfloat16", {"rounding": "kahan"}),
        ("AdamW", "float16", {"rounding": "kahan"}),
        ("AdamW", "bfloat16", {"state_dtype": torch.float32, "dialect": "optax"}),
        ("Adam", "float32", {"dialect": "keras3"}),
        ("SGD", "bfloat16", {"momentum": 0.9, "nesterov": True, "maximize": True}),
        ("RMSprop", "float32", {"centered": True, "momentum": 0.5}),
        ("RMSprop", "float32", {"dialect": "tf1"}),
        ("Adagrad", "bfloat16", {}),
        ("Adadelta", "float32", {}),
        ("Adamax", "bfloat16", {"weight_decay": 0.1}),
        ("NAdam", "float32", {}),
    ],
)
def test_steps(gpu, name, dtype, options):
    weights = [values(gpu.size(512, 2**20 + 5), getattr(torch, dtype), 0)]
    trains_alike(gpu, lambda p: getattr(lbt, name)(p, lr=0.01, seed=2**40 + 3, **options), weights, gpu.size(2, 5))


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        ("AdamW", "bfloat16", {}),
        *one_in(2, [("SGD", "float32", {"momentum": 0.9}), ("Adam", "float16", {"amsgrad": True})]),
    ],
)
def test_8_bit_state(gpu, name, dtype, options):
    shapes = (gpu.size(3, 2001), 2, 32), (gpu.size(3, 700), 5, 9), (12, 2)
    weights = [values(shape, getattr(torch, dtype), 0) for shape in shapes]
    weights[2] = weights[2].T
    trains_alike(gpu, lambda p: getattr(lbt, name)(p, 0.01, state_dtype="8bit", **options), weights, gpu.size(2, 5))


def test_ties_on_the_first_digit(gpu):
    a, b, _, _ = philox((0, 0, 0, 1), (0, 0))
    digits = torch.tensor([digit("philox", a + (b + 1) * 2**32, i, 0) for i in range(64)]).view(2, 32)
    tied = ((digits + 0.5) / 65536 + 8).index_fill(1, torch.tensor(0), 448)

    def first_moment(gradient):
        weights = torch.zeros_like(gradient)
        weights.grad, optimizer = gradient, lbt.SGD([weights], momentum=0.9, state_dtype="8bit")
        optimizer.step()
        return optimizer.state[weights]["momentum_buffer_codes"]

    assert len(gpu.agrees(first_moment, tied).unique()) == 3


def test_layouts(gpu):
    weights = [values(shape, torch.bfloat16, 0) for shape in [(4101,), (), (2, 3, 4, 5), (9, 16), (30,), (2, 3, 8)]]
    weights[2] = weights[2].contiguous(memory_format=torch.channels_last)
    weights[3], weights[4], weights[5] = weights[3].T, weights[4][1:], weights[5].transpose(0, 1)
    trains_alike(gpu, lambda p: lbt.SGD(p, lr=0.01), weights, 1)


def test_launches_do_not_grow_with_the_tensors(gpu):
    weights = [values(size, torch.bfloat16, 0) for size in range(5, gpu.size(12, 700))]
    trains_alike(gpu, lambda p: lbt.SGD(p, lr=0.01), weights, 1)
    assert len(gpu.launches) == 2


def test_helpers(gpu):
    def clipped(x, gradient):
        x = x.clone()
        x.grad = gradient.clone()
        lbt.clip_grad_norm_([x], 0.3)
        return x.grad

    x, y = values(96, torch.bfloat16, 0), values(96, torch.float32, 1)
    gpu.agrees(lambda x, y: lbt.stochastic_add_(x.clone(), y, 4, alpha=0.1), x, y)
    gpu.agrees(lambda x, y: lbt.stochastic_copy_(x.clone(), y, 4), x, y)
    gpu.agrees(clipped, x, y.bfloat16())
