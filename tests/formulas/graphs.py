"""Random formulas, and awkward tensors for them."""

import operator
import random

import torch

from lastbit._torch.mode.fusion import where

FUNCTIONS = ["exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "erf", "sigmoid", "sqrt", "rsqrt"]
_ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.truediv]
_COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]
_SPECIAL = [0.0, -0.0, 1.0, -1.0, 2.0**-24, 1e-40, -1e-45, 3e38, -3e38, 65520.0, torch.inf, -torch.inf, torch.nan]


def random_formula(seed, reduces):
    """A function of three tensors, a mask and a number, with three outputs."""

    def formula(x, y, z, mask, number):
        choose = random.Random(seed).choice
        terms = [x, y, z]

        def term():
            return choose(terms[-4:] + terms[:3])

        def operand():
            return choose([term(), term(), term(), number, 1 - number * 3, 0.1, -0.0])

        def condition():
            one, other = choose(_COMPARISONS)(term(), operand()), choose([mask, term().isnan()])
            return choose([one, one & other, one | other, ~one])

        steps = [
            lambda: choose(_ARITHMETIC)(term(), operand()),
            lambda: choose(_ARITHMETIC)(operand(), term()),
            lambda: getattr(term(), choose(FUNCTIONS))(),
            lambda: where(condition(), operand(), term(), rare=seed % 3 == 2),
            lambda: term().to(choose(["bfloat16", "float16", "float32"])),
            lambda: choose([-term(), term().abs(), term() * mask, term().clamp(operand(), choose([None, 2]))]),
            lambda: (term().to("float64") * term()).to("float32"),
        ]
        reductions = [
            lambda: term().sum(choose([None, None, "bfloat16", "float16"])),
            lambda: term().mean(choose([None, None, "bfloat16"])),
            lambda: term().max(),
        ]
        for turn in range(12):
            terms.append(choose(reductions if reduces and turn % 4 == 1 else steps)())
        return terms[-1] + terms[-2], terms[-3], condition() if seed % 2 else terms[4]

    return formula


def awkward(choose, shape, dtype):
    """With some axes of length 1, and the others in any order, repeated, or with gaps."""
    shape = [choose([n, n, n, n, 1]) for n in shape][choose([0, 0, 0, 1]) :]
    values = torch.randn([2 * n for n in shape])
    kind = choose(["normal", "normal", "whole", "wide", "special", "equal"])
    if kind == "whole":
        values = (values * 2.0 ** choose([2, 8, 23])).round()
    if kind == "wide":
        values = values * 2.0 ** torch.randint(-60, 60, values.shape)
    if kind == "special":
        special = torch.tensor(_SPECIAL)[torch.randint(len(_SPECIAL), values.shape)]
        values = torch.where(torch.rand(values.shape) < choose([0.003, 0.3]), special, values)
    if kind == "equal":
        values.fill_(choose(_SPECIAL))
    values = values > 0 if dtype is torch.bool else values.to(dtype)
    x = values[tuple(slice(0, 2 * n, 2) for n in shape)]
    layout = choose(["dense", "dense", "dense", "permuted", "gaps", "repeated"])
    if layout == "permuted":
        order = torch.randperm(len(shape)).tolist()
        return torch.empty_permuted(shape, order, dtype=dtype).copy_(x)
    if layout == "repeated" and shape:
        return x[..., :1].expand(shape)
    return x if layout == "gaps" else x.contiguous()


def random_call(seed, reduces, turn):
    """Arguments for `random_formula(seed)`, and the summed axes. Each turn has the same dtypes."""
    dtypes = random.Random(seed).choices([torch.float32, torch.bfloat16, torch.float16], [3, 2, 1], k=3)
    choose = random.Random(f"{seed} {turn}").choice
    torch.manual_seed(seed * 1000 + turn)
    shape = [choose([1, 2, 3, 17, 40]) for _ in range(choose([0, 1, 2]))] + [choose([1, 5, 16, 33, 1100])]
    first = torch.empty(())
    while first.ndim < len(shape):
        first = awkward(choose, shape, dtypes[0])
    others = [awkward(choose, shape, dtype) for dtype in (*dtypes[1:], torch.bool)]
    summed = tuple(axis for axis in range(-len(shape), 0) if reduces and choose([True, False]))
    return (first, *others, choose([0.3, 2, -0.0, 1e300])), summed
