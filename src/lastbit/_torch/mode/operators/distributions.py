"""Random operators. Each draws one key, and an element's value depends only on that and on its position in C order."""

import math
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Generator, Tensor

from .. import dependence
from ..table import formula
from .common import composite, in_float32, narrow, promote_types, widen
from .random import SHARING, Draws, Part, below, draw_key

sampler = partial(formula, integers=True)
# The elements that are drawn at once, which bounds the memory. On a CPU they stay in the cache.
_CHUNK = {True: 1 << 17, False: 1 << 24}
# Each round of a rejection method has positions of its own, this far apart.
_ROUND = 1 << 44
# If fewer of the 2**63 draws than this lie past the last whole multiple of a range, they are not drawn again.
_NEGLIGIBLE = 1 << 31


def _key_for(x: Tensor, generator: Generator | None) -> int:
    """A single number may be one that all the examples share, as when it decides whether to skip a layer."""
    if generator is None and x.ndim:
        dependence.note(dependence.DRAWS)
    return draw_key(generator)


def _fill(x: Tensor, generator: Generator | None, values: Callable[[Draws], Tensor]) -> Tensor:
    key = _key_for(x, generator)
    size = x.numel()
    if size and (sharing := SHARING.get()) and sharing.part:
        return _fill_part(x, sharing.part, key, values)
    step = _CHUNK[x.is_cpu]
    flat = x.view(-1) if x.is_contiguous() else x.new_empty(size)
    for start in range(0, size, step):
        flat[start : start + step] = values(Draws(key, start, min(step, size - start), x.device))
    return x if x.is_contiguous() else x.copy_(flat.view(x.shape))


def _fill_part(x: Tensor, part: Part, key: int, values: Callable[[Draws], Tensor]) -> Tensor:
    """For some rows at a time, draw the stretch of the whole that holds them, and pick them out."""
    *leading, columns = part.indices
    starts = columns.new_zeros(())
    for length, indices in zip(part.shape, leading, strict=False):
        starts = starts[..., None] * length + indices
    starts = starts.view(-1, 1) * part.shape[-1]
    rows = x.view(len(starts), -1) if x.is_contiguous() else x.new_empty(len(starts), len(columns))
    step = max(_CHUNK[x.is_cpu] // part.shape[-1], 1)
    for row in range(0, len(rows), step):
        positions = starts[row : row + step] + columns
        first = int(positions[0, 0]) // 2 * 2
        stretch = values(Draws(key, first, int(positions[-1, -1]) + 1 - first, x.device))
        rows[row : row + step] = stretch[positions - first]
    return x if x.is_contiguous() else x.copy_(rows.view(x.shape))


def _working_dtype(x: Tensor) -> torch.dtype:
    _require(x.is_floating_point())
    return promote_types(x.dtype, torch.float32)


def _require(condition: Any) -> None:
    """torch's own error takes the place of this one."""
    if not condition:
        raise ValueError("a parameter of this distribution is out of range")


def _uniforms(like: Tensor, generator: Generator | None, shape: Any = None) -> Tensor:
    return _fill(
        like.new_empty(like.shape if shape is None else shape, dtype=torch.float64), generator, Draws.open_uniform
    )


@sampler("uniform_")
def _uniform(x: Tensor, low: float = 0, high: float = 1, generator: Generator | None = None) -> Tensor:
    """A value that rounds up to `high` becomes `low`."""
    dtype = _working_dtype(x)
    most = torch.finfo(x.dtype).max
    _require(-most <= low <= high <= most and high - low <= most)

    def values(draws: Draws) -> Tensor:
        found = narrow(draws.uniform(dtype).mul_(high - low).add_(low), x.dtype)
        return found.masked_fill_(found >= high, low)

    return _fill(x, generator, values)


@sampler("normal_")
def _normal(x: Tensor, mean: float = 0, deviation: float = 1, generator: Generator | None = None) -> Tensor:
    dtype = _working_dtype(x)
    _require(deviation >= 0)
    return _fill(x, generator, lambda draws: draws.normal(dtype).mul_(deviation).add_(mean))


@sampler("normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor")
@in_float32
def _normal_of_tensors(
    mean: Tensor | float, deviation: Tensor | float = 1, generator: Generator | None = None
) -> Tensor:
    like = torch.broadcast_tensors(*(x for x in (mean, deviation) if isinstance(x, Tensor)))[0]
    _require((torch.as_tensor(deviation) >= 0).all())
    return like.new_empty(like.shape).normal_(generator=generator).mul_(deviation).add_(mean)


@sampler("log_normal_")
def _log_normal(x: Tensor, mean: float = 1, deviation: float = 2, generator: Generator | None = None) -> Tensor:
    dtype = _working_dtype(x)
    _require(deviation > 0)
    return _fill(x, generator, lambda draws: draws.normal(dtype).mul_(deviation).add_(mean).exp())


@sampler("exponential_")
def _exponential(x: Tensor, rate: float = 1, generator: Generator | None = None) -> Tensor:
    """Never zero, since samplers divide by it."""
    dtype = _working_dtype(x)
    least = torch.finfo(x.dtype).tiny * torch.finfo(x.dtype).eps
    _require(rate > 0)

    def values(draws: Draws) -> Tensor:
        u = draws.open_uniform()
        logarithm = torch.where(u < 0.5, u.to(dtype).log(), (u - 1).to(dtype).log1p())
        return (logarithm / -rate).clamp_(min=least)

    return _fill(x, generator, values)


@sampler("geometric_")
def _geometric(x: Tensor, p: float, generator: Generator | None = None) -> Tensor:
    _require(0 < p < 1)
    rate = x.new_full((), -p, dtype=torch.float64).log1p()
    return _fill(x, generator, lambda draws: (draws.open_uniform().log() / rate).ceil_())


@sampler("cauchy_")
def _cauchy(x: Tensor, median: float = 0, width: float = 1, generator: Generator | None = None) -> Tensor:
    _require(x.is_floating_point() and width > 0)
    return _fill(x, generator, lambda draws: ((draws.open_uniform() - 0.5) * math.pi).tan() * width + median)


def fill_with_share(x: Tensor, share: float, generator: Generator | None = None) -> Tensor:
    """Each element becomes 1 with this probability, and otherwise 0."""
    _require(0 <= share <= 1)
    return _fill(x, generator, lambda draws: below(draws.words(), share))


@sampler("bernoulli_")
def _bernoulli(x: Tensor, p: Tensor | float = 0.5, generator: Generator | None = None) -> Tensor:
    if not isinstance(p, Tensor):
        return fill_with_share(x, p, generator)
    _require(p.is_floating_point() and ((p >= 0) & (p <= 1)).all())
    words = _fill(x.new_empty(x.shape, dtype=torch.int32), generator, Draws.words)
    return x.copy_(words.double() < (p.to(x.device, torch.float64) * 2.0**32).round_().sub_(2.0**31))


@sampler("bernoulli.out", every_form=True)
def _bernoulli_into(p: Tensor, generator: Generator | None = None, *, out: Tensor) -> Tensor:
    return out.resize_(p.shape).bernoulli_(p, generator=generator)


@sampler("random_.from")
def _integers(x: Tensor, low: int, high: int | None, generator: Generator | None = None) -> Tensor:
    """Uniform to within 2**-32 in all. A float that is too coarse for the range stays inside it all the same."""
    least, most = _whole_range(x.dtype)
    last = most if high is None else high - 1
    if least <= low <= last <= most:
        return _fill(x, generator, partial(_in_range, low, last))
    _require(x.is_floating_point() and max(-low, last) <= torch.finfo(x.dtype).max)
    ends = _towards_inside(low, 1, most), _towards_inside(last, -1, most)
    _require(ends[0] <= ends[1])
    return _fill(x, generator, partial(_in_range, low, last)).clamp_(*ends)


def _in_range(low: int, last: int, draws: Draws) -> Tensor:
    """The remainder of 63 random bits; or for a range that needs them, all 64."""
    span = last - low + 1
    if span > 2**63:
        return _between(low, last, draws, Draws.integers)
    if span == 2**63:
        return _natural(draws) + low
    excess = 2**63 % span
    found = _natural(draws) if excess <= _NEGLIGIBLE else _between(0, 2**63 - 1 - excess, draws, _natural)
    return found % span + low


def _natural(draws: Draws) -> Tensor:
    return draws.integers() & (2**63 - 1)


def _between(low: int, last: int, draws: Draws, values: Callable[[Draws], Tensor]) -> Tensor:
    """Each element's first value that is in a range."""
    found = values(draws)
    while (outside := (found < low) | (found > last)).any():
        draws = draws.moved(_ROUND)
        found = torch.where(outside, values(draws), found)
    return found


def _towards_inside(end: int, direction: int, most: int) -> float:
    """The nearest whole number in a direction, of a float that holds all those up to `most`."""
    spacing = 1 << max(abs(end).bit_length() - most.bit_length() + 1, 0)
    return float(end + direction * (-direction * end % spacing))


def _whole_range(dtype: torch.dtype) -> tuple[int, int]:
    if dtype.is_floating_point:
        return -round(2 / torch.finfo(dtype).eps), round(2 / torch.finfo(dtype).eps)
    return (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


@sampler("random_.to random_.default")
def _integers_from_zero(x: Tensor, high: int | None = None, generator: Generator | None = None) -> Tensor:
    return _integers(x, 0, high, generator)


@sampler("randperm")
def _permutation(
    length: int, generator: Generator | None = None, dtype: torch.dtype | None = None, **options: Any
) -> Tensor:
    out = torch.empty(length, dtype=dtype or torch.int64, **options)
    _require(length - 1 <= _whole_range(out.dtype)[1])
    return out.copy_(_fill(torch.empty_like(out, dtype=torch.int64), generator, Draws.integers).argsort())


@sampler("multinomial")
def _multinomial(
    weights: Tensor, samples: int, replacement: bool = False, generator: Generator | None = None
) -> Tensor:
    """A row's first sample depends on the row's number, but not on the other rows."""
    _require(weights.ndim in (1, 2) and weights.is_floating_point() and samples > 0)
    _require(((weights >= 0) & (weights < math.inf)).all() & (weights > 0).any(-1).all())
    if samples > 1 and not replacement:
        waits = torch.empty(weights.shape, dtype=torch.float64, device=weights.device).exponential_(generator=generator)
        return (weights / waits).topk(samples).indices
    ends = weights.cumsum(-1, dtype=torch.float64)
    return torch.searchsorted(ends, _uniforms(ends, generator, (*ends.shape[:-1], samples)) * ends[..., -1:])


def _by_rejection(
    like: Tensor, generator: Generator | None, attempt: Callable[[Draws, Draws, Draws], tuple[Tensor, Tensor]]
) -> Tensor:
    """Each element's first accepted value, of attempts that give a value and whether it is accepted."""
    key, found, waiting = _key_for(like, generator), torch.zeros_like(like), torch.ones_like(like, dtype=torch.bool)
    for first in count(0, 3 * _ROUND):
        values, accepted = attempt(*(Draws(key, first + k * _ROUND, len(like), like.device) for k in range(3)))
        found, waiting = torch.where(waiting, values, found), waiting & ~accepted
        if not waiting.any():
            break
    return found


def _gammas(shapes: Tensor, generator: Generator | None) -> Tensor:
    """Marsaglia and Tsang's method, in float64. A shape under 1 is raised by 1, and the sample scaled back."""
    alpha = shapes.double().flatten()
    d = torch.where(alpha < 1, alpha + 1, alpha) - 1 / 3

    def attempt(first: Draws, second: Draws, third: Draws) -> tuple[Tensor, Tensor]:
        x = first.normal(torch.float64)
        cube = (1 + x * (9 * d).rsqrt()) ** 3
        rejected = (cube <= 0) | (second.open_uniform().log() > x * x / 2 + d * (1 - cube + cube.log()))
        return d * cube * torch.where(alpha < 1, third.open_uniform() ** (1 / alpha), 1), ~rejected | ~(d > 0)

    return _by_rejection(alpha, generator, attempt).view(shapes.shape)


@sampler("_standard_gamma")
def _gamma(shapes: Tensor, generator: Generator | None = None) -> Tensor:
    return _gammas(shapes, generator).to(shapes.dtype).clamp_(min=torch.finfo(shapes.dtype).tiny)


@sampler("_sample_dirichlet")
def _dirichlet(shapes: Tensor, generator: Generator | None = None) -> Tensor:
    gammas, limits = _gammas(shapes, generator).clamp_(min=torch.finfo(torch.float64).tiny), torch.finfo(shapes.dtype)
    return (gammas / gammas.sum(-1, True)).to(shapes.dtype).clamp_(limits.tiny, 1 - limits.eps / 2)


@sampler("poisson")
def _poisson(rates: Tensor, generator: Generator | None = None) -> Tensor:
    """Under a rate of 10, by adding up the probabilities. From there on, by Hörmann's transformed rejection."""
    _require((rates >= 0).all())
    rate = rates.double().flatten()
    b = 0.931 + 2.53 * rate.sqrt()
    a = 0.02483 * b - 0.059

    def attempt(first: Draws, second: Draws, _: Draws) -> tuple[Tensor, Tensor]:
        u, v = first.open_uniform() - 0.5, second.open_uniform()
        term, few, left = (-rate).exp(), torch.zeros_like(rate), v
        for k in range(1, 60):
            left = left - term
            few, term = few + (left > 0), term * rate / k
        edge = 0.5 - u.abs()
        many = ((2 * a / edge + b) * u + rate + 0.43).floor()
        height = (v * (1.1239 + 1.1328 / (b - 3.4)) / (a / (edge * edge) + b)).log()
        rejected = (many < 0) | (height > many * rate.log() - rate - (many + 1).lgamma())
        return torch.where(rate < 10, few, many), (rate < 10) | ~rejected

    return _by_rejection(rate, generator, attempt).view(rates.shape).to(rates.dtype)


@sampler("rrelu_with_noise")
def _random_leaky_relu(
    x: Tensor, noise: Tensor, low: float = 1 / 8, high: float = 1 / 3, training: bool = False, generator: Any = None
) -> Tensor:
    if not training:
        return torch.nn.functional.leaky_relu(x, (low + high) / 2)
    noise.uniform_(low, high, generator=generator).masked_fill_(x > 0, 1)
    return (widen(x) * noise).to(x.dtype)


composite("rand rand_like randn randn_like randint randint_like normal.float_float normal_functional bernoulli")
