"""A formula takes a bool as an option and not as a number, but torch lets one stand for any Scalar."""

import pytest
import torch

aten = torch.ops.aten
CALLS = {
    "lerp": lambda x, number: x.lerp(x.flip(0), number),
    "xlogy": lambda x, number: torch.xlogy(x, number),
    "xlogy of a number": lambda x, number: torch.xlogy(number, x),
    "xlog1py": lambda x, number: torch.special.xlog1py(x, number),
    "addcmul": lambda x, number: x.addcmul(x, x, value=number),
    "threshold": lambda x, number: aten.threshold(x, number, number),
    "hardtanh": lambda x, number: aten.hardtanh(x, number, 2),
    "softshrink": lambda x, number: aten.softshrink(x, number),
    "elu": lambda x, number: aten.elu(x, number),
}


@pytest.mark.parametrize("name", CALLS)
def test_true_is_one(mode, name):
    x = torch.tensor([0.25, 0.5, 3.0])
    assert CALLS[name](x, True).tolist() == CALLS[name](x, 1.0).tolist()
