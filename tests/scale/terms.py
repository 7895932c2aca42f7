"""Gradients that are hard to add up, and their sums in rational arithmetic."""

import math
from fractions import Fraction

import torch

DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64]


def awkward_terms(count, size, dtype, seed=0):
    """Runs of ordinary values, any bits, few bits at many scales, a tie and a tiny term, and the format's extremes."""
    random, info, shape = torch.Generator().manual_seed(seed), torch.finfo(dtype), (count, size)

    def among(*values):
        return torch.tensor(values, dtype=torch.float64)[torch.randint(len(values), shape, generator=random)]

    least, reach = info.tiny * info.eps, 12 if dtype == torch.float16 else 70
    kinds = [
        torch.randn(shape, generator=random, dtype=torch.float64),
        torch.randint(256, (count, size, dtype.itemsize), dtype=torch.uint8, generator=random).view(dtype)[..., 0],
        among(-3, -1, 0, 1, 2, 3) * 2.0 ** torch.randint(-reach, reach, shape, generator=random),
        among(1, info.eps / 2, info.eps / 2, least, -least, info.eps**2, 0),
        among(0.0, -0.0, -0.0, -0.0, -0.0, least, -least),
        among(info.max, -info.max, info.max, -info.max, info.max * info.eps / 4, least, 1),
        among(math.inf, -math.inf, math.nan, *[info.max, -info.max, 1, least] * 4),
    ]
    kind = (torch.arange(size) // 37 + seed) % len(kinds)
    return torch.stack([x.to(dtype) for x in kinds])[kind, :, torch.arange(size)].T.contiguous()


def _nearest(column, divisor, info):
    if not all(map(math.isfinite, column)):
        return sum(x for x in column if not math.isfinite(x))
    total = sum(map(Fraction, column)) / divisor
    if not total:
        return -0.0 if all(math.copysign(1, x) < 0 for x in column) else 0.0
    power = Fraction(2) ** (total.numerator.bit_length() - total.denominator.bit_length())
    step = max(power if power <= abs(total) else power / 2, Fraction(info.tiny)) * Fraction(info.eps)
    size = round(abs(total) / step) * step
    return (float(size) if size <= info.max else math.inf) * (1 if total > 0 else -1)


def exactly(terms, divisor=1):
    """The sum along the first axis, over the divisor, rounded once."""
    columns, info = terms.reshape(len(terms), terms[0].numel()).T.tolist(), torch.finfo(terms.dtype)
    values = torch.tensor([_nearest(column, divisor, info) for column in columns], dtype=torch.float64)
    return values.to(terms.dtype).view(terms.shape[1:])


def feed(weights, term):
    """A backward pass that brings just this gradient."""
    weights.backward(term.clone() if term.is_contiguous() and term is not weights.grad and not term.is_neg() else term)
