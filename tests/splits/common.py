"""What the tests of `split="any"` share."""

from fractions import Fraction

import numpy as np
import torch
from oracles.grids import grid, round_value

import lastbit.torch as lt

DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64]


def fractions(x):
    return np.array([Fraction(value) for value in x.detach().double().flatten().tolist()], object).reshape(x.shape)


def nearest(exact, dtype):
    """A tensor of the values nearest some fractions."""
    on = grid(str(dtype).removeprefix("torch."))
    exact = np.asarray(exact, object)
    values = [float(round_value(Fraction(value), on)) + 0.0 for value in exact.flat]
    return torch.tensor(values, dtype=torch.float64).reshape(exact.shape).to(dtype)


def spread(*shape, dtype, binades=6):
    """Random values of very different sizes."""
    scales = torch.randint(-binades, binades // 2 + 1, shape).double().exp2()
    return (torch.randn(shape, dtype=torch.float64) * scales).to(dtype)


def micro_batches(sizes):
    starts = np.cumsum([0, *sizes]).tolist()
    return [slice(start, start + size) for start, size in zip(starts, sizes, strict=False)]


def gradients_for(model, loss_of, sizes, split="any"):
    """Each parameter's gradient, after a backward pass for each micro-batch."""
    model.zero_grad()
    gradients = lt.exact_gradients(model.parameters(), split=split)
    try:
        with lt.reproducible():
            for examples in micro_batches(sizes):
                loss_of(examples).backward()
        return {name: x.grad for name, x in model.named_parameters()}
    finally:
        gradients.remove()


def assert_equal(actual, expected):
    """Of two dicts of gradients, bit for bit."""
    assert actual.keys() == expected.keys()
    for name, x in actual.items():
        assert (x is None) == (expected[name] is None), name
        if x is not None:
            assert type(x) is torch.Tensor and x.dtype is expected[name].dtype, name
            codes = [each.contiguous().view(-1).view(torch.uint8) for each in (x, expected[name])]
            assert torch.equal(*codes), f"{name}: {int((x != expected[name]).sum())} of {x.numel()} differ"


def assert_any_split(model, loss_of, splits, tolerance):
    """All the splits give one gradient, and it is close to autograd's own."""
    first, *others = (gradients_for(model, loss_of, sizes) for sizes in splits)
    for other in others:
        assert_equal(other, first)
    usual = gradients_for(model, loss_of, splits[0], "fixed")
    largest = max(float(x.abs().max()) for x in usual.values() if x is not None)
    assert largest > 0
    for name, x in usual.items():
        assert (x is None) == (first[name] is None), name
        if x is not None:
            error = float((x.double() - first[name].double()).abs().max())
            assert error <= tolerance * (float(x.abs().max()) + largest / 1000), name
