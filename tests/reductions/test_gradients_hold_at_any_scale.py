"""The gradient of a norm or a deviation does not depend on the size of its input."""

import numpy as np
import pytest
import torch

import lastbit as lb

VALUES = [3.0, -3.0, 2.0, -3.0, 3.0]
CHOSEN = torch.tensor([True, True, False, True, True])
FUNCTIONS = {
    "norm": (lb.norm, torch.linalg.vector_norm),
    "std": (lb.std, lambda x: x.std(correction=0)),
    "norm where": (lambda x: lb.norm(x, where=CHOSEN), lambda x: x[CHOSEN].norm()),
    "std where": (lambda x: lb.std(x, where=CHOSEN), lambda x: x[CHOSEN].std(correction=0)),
    "global_norm": (lambda x: lb.global_norm([x[:2], x[2:]]), torch.linalg.vector_norm),
}


def gradient(function, scale, dtype):
    x = (torch.tensor(VALUES, dtype=torch.float64) * scale).to(dtype).requires_grad_()
    return torch.autograd.grad(function(x), x)[0]


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(
    ("dtype", "exponent"), [(torch.float32, 126), (torch.float32, -149), (torch.float64, 1022), (torch.float64, -1074)]
)
def test_results_that_overflow_or_are_subnormal(name, dtype, exponent):
    ours, reference = FUNCTIONS[name]
    actual = gradient(ours, 2.0**exponent, dtype)
    np.testing.assert_allclose(actual, gradient(reference, 1, torch.float64), rtol=4 * torch.finfo(dtype).eps)
