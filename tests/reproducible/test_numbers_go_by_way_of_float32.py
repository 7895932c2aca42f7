"""A Python number or a float64 becomes a float32 before it becomes a narrower float, whatever torch itself would do.

torch 2.13 on x86 does the same, so stand-ins below the mode watch for what another build would round only once.
"""

from contextlib import ExitStack

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lastbit._torch.mode.builds import constructors
from lastbit.torch import reproducible

FIRST = torch.tensor([0])
YES = torch.tensor([True])


def past_a_tie(dtype):
    """As a float32 it lies halfway between 1 and the next value, and so becomes 1. Rounded once, it goes up."""
    return 1 + torch.finfo(dtype).eps / 2 + 2**-40


def wide(number, *shape):
    return torch.full(shape, number, dtype=torch.float64)


def assigned(x, index, value):
    x[index] = value
    return x


# Each takes a tensor that holds one 0, and a number.
CASTS = {
    "full": lambda x, v: torch.full((40,), v, dtype=x.dtype),
    "full, out": lambda x, v: torch.full((1,), v, out=x),
    "full_like": lambda x, v: torch.full_like(x, v),
    "full_like a float64": lambda x, v: torch.full_like(x.double(), v, dtype=x.dtype),
    "new_full": lambda x, v: x.new_full((), v),
    "scalar_tensor": lambda x, v: torch.scalar_tensor(v, dtype=x.dtype),
    "fill_": lambda x, v: x.fill_(v),
    "fill_ of a tensor": lambda x, v: x.fill_(wide(v)),
    "fill": lambda x, v: torch.fill(x, v),
    "to": lambda x, v: wide(v, 40).to(x.dtype),
    "copy_": lambda x, v: x.copy_(wide(v, 1)),
    "foreach copy": lambda x, v: (torch._foreach_copy_([x], [wide(v, 1)]), x)[1],
    "tensor of an array": lambda x, v: torch.tensor(np.array([v]), dtype=x.dtype),
    "assigning a tensor": lambda x, v: assigned(x, 0, wide(v)),
    "pad": lambda x, v: F.pad(x, (1, 0), value=v)[0],
    "cat, out": lambda x, v: torch.cat([wide(v, 1)], out=x),
    "stack, out": lambda x, v: torch.stack([wide(v)], out=x),
    "slice_scatter": lambda x, v: x.slice_scatter(wide(v, 1)),
    "select_scatter": lambda x, v: x.select_scatter(wide(v), 0, 0),
    "diagonal_scatter": lambda x, v: x[None].diagonal_scatter(wide(v, 1)),
}
OPERATORS = {
    "linspace": lambda x, v: torch.linspace(v, v, 2, dtype=x.dtype),
    "arange": lambda x, v: torch.arange(v, 2, dtype=x.dtype),
    "masked_fill": lambda x, v: x.masked_fill(YES, v),
    "masked_fill_ of a tensor": lambda x, v: x.masked_fill_(YES, wide(v)),
    "index_fill": lambda x, v: x.index_fill(0, FIRST, v),
    "scatter_": lambda x, v: x.scatter_(0, FIRST, v),
    "where": lambda x, v: torch.where(YES, v, x),
    "where of a tensor": lambda x, v: torch.where(YES, wide(v), x),
    "nan_to_num": lambda x, v: (x / x).nan_to_num(nan=v),
    "clamp": lambda x, v: x.clamp(v, 2),
    "clamp_min_": lambda x, v: x.clamp_min_(v),
    "clamp_ by a tensor": lambda x, v: x.clamp_(min=wide(v, 1)),
    "hardtanh": lambda x, v: F.hardtanh(x, v, 2),
    "maximum": lambda x, v: torch.maximum(x, wide(v)),
    "maximum, out": lambda x, v: torch.maximum(wide(v, 1), wide(v, 1), out=x),
    "copysign, out": lambda x, v: torch.copysign(wide(v, 1), 1, out=x),
    "threshold": lambda x, v: F.threshold(x, 0.5, v),
    "nextafter": lambda x, v: torch.nextafter(x + 1, wide(v)),
    "add": lambda x, v: x + v,
    "add_ of a tensor": lambda x, v: x.add_(wide(v, 1)),
    "mul, out": lambda x, v: torch.mul(wide(v, 1), wide(1, 1), out=x),
    "sum": lambda x, v: wide(v, 1).sum(dtype=x.dtype),
    "cumsum": lambda x, v: wide(v, 1).cumsum(0, dtype=x.dtype),
    "scatter_ that adds": lambda x, v: x.scatter_(0, FIRST, v, reduce="add"),
    "eq": lambda x, v: x + 1 == v,
    "eq of a tensor": lambda x, v: x + 1 == wide(v),
    "ne": lambda x, v: ~(x + 1 != v),
    "ge_": lambda x, v: (x + 1).ge_(v),
    "lt": lambda x, v: ~(x + 1 < v),
    "isin": lambda x, v: torch.isin(x + 1, v),
    "searchsorted": lambda x, v: 1 - torch.searchsorted(x + 1, v),
    "bucketize": lambda x, v: 1 - torch.bucketize(v, x + 1),
}
CONSTRUCTORS = {
    "tensor": lambda x, v: torch.tensor(v, dtype=x.dtype),
    "tensor, by keyword": lambda x, v: torch.tensor(data=[[v], [np.float64(v)]], dtype=x.dtype, requires_grad=True),
    "as_tensor": lambda x, v: torch.as_tensor((v,), dtype=x.dtype),
    "asarray": lambda x, v: torch.asarray([v], dtype=x.dtype),
    "new_tensor": lambda x, v: x.new_tensor([v]),
    "new": lambda x, v: x.new([v]),
    "assigning": lambda x, v: assigned(x, 0, v),
    "assigning by a mask": lambda x, v: assigned(x, YES, v),
    "assigning to a slice": lambda x, v: assigned(x, slice(None), np.float64(v)),
}


class NoDirectConversion(TorchDispatchMode):
    def __init__(self, number, dtype):
        super().__init__()
        self.number, self.dtype = number, dtype

    def is_the_number(self, x):
        if isinstance(x, torch.Tensor):
            return x.dtype is torch.float64 and bool((x == self.number).any())
        return isinstance(x, float) and x == self.number

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        given = tree_leaves((args, kwargs))
        has_number = any(map(self.is_the_number, given))
        result = operator(*args, **kwargs or {})
        involved = [result] if "dtype" in (kwargs or {}) else [*given, result]
        has_narrow = any(getattr(x, "dtype", None) is self.dtype for x in involved)
        assert not (has_number and has_narrow) or operator is torch.ops.aten.arange.start, operator
        return result


class RoundsOnce(TorchFunctionMode):
    """As NumPy does, for float16."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def rounded(x):
            if isinstance(x, list | tuple):
                return type(x)(map(rounded, x))
            return float(np.float16(x)) if isinstance(x, float) else x

        kwargs = kwargs or {}
        if kwargs.get("dtype", getattr(args[0], "dtype", None) if args else None) is torch.float16:
            args, kwargs = rounded(args), {name: rounded(x) for name, x in kwargs.items()}
        return function(*args, **kwargs)


@pytest.mark.parametrize("name", CASTS | OPERATORS | CONSTRUCTORS)
def test_each_way_in(name):
    call = (CASTS | OPERATORS | CONSTRUCTORS)[name]
    for dtype in [torch.float16, torch.bfloat16] + [torch.float8_e4m3fn, torch.float8_e5m2] * (name in CASTS):
        x, number = torch.zeros(1, dtype=dtype), past_a_tie(dtype)
        with NoDirectConversion(number, dtype), reproducible():
            result = call(x, number)
        assert result.double().unique().tolist() == [1], dtype


@pytest.mark.parametrize("name", CONSTRUCTORS)
def test_constructors_of_a_torch_that_rounds_once(name, monkeypatch):
    monkeypatch.setattr(constructors, "_rounds_once", lambda: True)
    x, number = torch.zeros(1, dtype=torch.float16), past_a_tie(torch.float16)
    with RoundsOnce():
        with reproducible():
            ours = CONSTRUCTORS[name](x.clone(), number)
        stock = CONSTRUCTORS[name](x, number)
    assert (ours.unique().tolist(), stock.unique().tolist()) == ([1], [1 + 2**-10])
    assert (ours.dtype, ours.shape, ours.requires_grad) == (stock.dtype, stock.shape, stock.requires_grad)
    assert not torch.overrides.has_torch_function([x])


def test_constructors_in_a_backward_pass(monkeypatch):
    """torch sets each function mode aside while `backward` runs, so the hook enters this test's own."""
    monkeypatch.setattr(constructors, "_rounds_once", lambda: True)
    found = []

    def hook(_):
        ours = [constructors.private.pop_function_mode() for _ in constructors.private.function_modes()]
        with RoundsOnce(), ExitStack() as above:
            for mode in ours:
                above.enter_context(mode)
            found.append(torch.tensor(past_a_tie(torch.float16), dtype=torch.float16).item())
        for mode in ours:
            constructors.private.push_function_mode(mode)

    with reproducible():
        x = torch.ones(1, requires_grad=True)
        x.register_hook(hook)
        (x * 2).backward()
    assert found == [1]
    assert not torch.overrides.has_torch_function([x])


def test_constructors_keep_their_other_meanings(monkeypatch):
    monkeypatch.setattr(constructors, "_rounds_once", lambda: True)
    x = torch.zeros(2, dtype=torch.float16)
    with reproducible():
        assert torch.as_tensor(x, dtype=x.dtype) is x
        assert x.new(3).shape == x.new(torch.Size([3])).shape == (3,)
        assert torch.tensor(0.1, dtype=torch.float64).item() == 0.1
        assert assigned(torch.tensor([0]), 0, 2**60 + 1).item() == 2**60 + 1
        with torch.device("meta"):
            assert torch.tensor([0.1], dtype=x.dtype).is_meta
        with torch.inference_mode():
            assert torch.tensor([1e300, 2], dtype=x.dtype).tolist() == [torch.inf, 2]


def test_wider_floats_keep_all_their_digits(mode):
    number, one = past_a_tie(torch.float16), torch.ones(1, dtype=torch.float16)
    assert torch.full_like(one, number, dtype=torch.float64).item() == number
    assert torch.cat([one, wide(number, 1)])[1].item() == number
    assert torch.where(YES, wide(number, 1), one).item() == number
    assert one.clone().lt_(wide(1 + 2**-40, 1)).item() == 1


def test_a_number_that_is_too_large_is_still_refused(mode):
    for number in (1e6 + 0.1, 1e300):
        with pytest.raises(RuntimeError, match="overflow"):
            torch.zeros(2, dtype=torch.float16).masked_fill(YES, number)
