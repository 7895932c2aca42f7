import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracles.bits import assert_same_bits
from oracles.stream import philox
from scipy import stats
from torch.utils.checkpoint import checkpoint

from lastbit._torch.mode.operators import distributions, random

N = 40_000


def test_words_are_philoxs_for_one_key_from_torchs_generator():
    """Random123's published answer for a key and counter of zero, and then the stream of `stochastic_cast`."""
    assert random.rows_of_words(0, torch.tensor([0]), 4).view(torch.uint32).tolist() == [
        [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    ]
    key, starts = 0xFEDCBA9876543210, [3, 2**40 + 1, 2**34 - 5]
    expected = [
        [philox((i // 4 % 2**32, i >> 34, 0, 0), (key % 2**32, key >> 32))[i % 4] for i in range(start, start + 1100)]
        for start in starts
    ]
    assert random.rows_of_words(key, torch.tensor(starts), 1100).view(torch.uint32).tolist() == expected


def test_an_operator_takes_one_draw_from_its_generator(mode):
    own, before = torch.Generator().manual_seed(3), torch.get_rng_state()
    first, second = torch.randn(1000, generator=own), torch.rand(5, generator=own)
    assert torch.equal(torch.get_rng_state(), before)
    torch.manual_seed(3)
    assert_same_bits(torch.randn(7), first[:7])
    assert_same_bits(torch.rand(5), second)


@pytest.mark.parametrize("fill", ["normal_", "uniform_", "bernoulli_", "exponential_", "random_"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_value_depends_on_its_position_alone(mode, fill, dtype, monkeypatch):
    def filled(x):
        torch.manual_seed(0)
        return getattr(x, fill)()

    expected = filled(torch.empty(7, 9, dtype=dtype))
    monkeypatch.setattr(distributions, "_CHUNK", {True: 10})
    for x in (
        torch.empty(9, 7, dtype=dtype).T,
        torch.empty(7, 18, dtype=dtype)[:, ::2],
        torch.empty(8, 9, dtype=dtype),
    ):
        assert_same_bits(filled(x)[:7], expected)


def empty(dtype=torch.float32):
    return torch.empty(N, dtype=dtype)


@pytest.mark.parametrize(
    ("draw", "law"),
    [
        (lambda: empty().uniform_(-2, 3), stats.uniform(-2, 5)),
        (lambda: empty(torch.float64).uniform_(), stats.uniform()),
        (lambda: empty().normal_(1, 2), stats.norm(1, 2)),
        (lambda: empty(torch.float64).normal_(), stats.norm()),
        (lambda: torch.randn(N, 2).square().sum(1), stats.chi2(2)),
        (lambda: torch.randn(N + 1).diff(), stats.norm(0, 2**0.5)),
        (lambda: torch.normal(torch.ones(N), torch.tensor(3.0)), stats.norm(1, 3)),
        (lambda: torch.nn.init.trunc_normal_(empty()), stats.truncnorm(-2, 2)),
        (lambda: empty().log_normal_(0.5, 0.3), stats.lognorm(0.3, scale=math.exp(0.5))),
        (lambda: empty().exponential_(2), stats.expon(scale=0.5)),
        (lambda: empty().cauchy_(1, 2), stats.cauchy(1, 2)),
        (lambda: torch.distributions.Gamma(0.3, 1.0).sample([N]), stats.gamma(0.3)),
        (lambda: torch.distributions.Gamma(4.0, 1.0).sample([N]), stats.gamma(4)),
        (lambda: torch.distributions.Beta(0.8, 2.0).sample([N]), stats.beta(0.8, 2)),
        (lambda: -F.rrelu(-torch.ones(N), 0.1, 0.5, True), stats.uniform(0.1, 0.4)),
        (lambda: empty().geometric_(0.3), stats.geom(0.3)),
        (lambda: empty().bernoulli_(0.3), stats.bernoulli(0.3)),
        (lambda: torch.full((N,), 0.3).bernoulli(), stats.bernoulli(0.3)),
        (lambda: F.dropout(torch.full((N,), 0.75), 0.25), stats.bernoulli(0.75)),
        (lambda: torch.randint(-3, 4, (N,)), stats.randint(-3, 4)),
        (lambda: torch.poisson(torch.full((N,), 9.5)), stats.poisson(9.5)),
        (lambda: torch.poisson(torch.full((N,), 12.0)), stats.poisson(12)),
        (lambda: torch.tensor([1.0, 3, 3, 1]).multinomial(N, True), stats.binom(3, 0.5)),
        (lambda: torch.tensor([1.0, 3, 3, 1]).expand(N, 4).multinomial(1)[:, 0], stats.binom(3, 0.5)),
        (lambda: torch.tensor([1.0, 3, 3, 1]).expand(N, 4).multinomial(3)[:, 0], stats.binom(3, 0.5)),
        (lambda: torch.randperm(2 * N)[:N] / (2 * N), stats.uniform()),
    ],
)
def test_each_has_its_distribution(mode, draw, law):
    """The largest gap between the two cumulative distributions, which exceeds this by chance once in a million."""
    torch.manual_seed(0)
    values, counts = np.unique(draw().double().numpy(), return_counts=True)
    assert abs(counts.cumsum() / N - law.cdf(values)).max() < 2.7 / N**0.5


def test_the_ends_of_each_range(mode):
    assert (
        torch.rand(N, dtype=torch.bfloat16).max() < 1
        and torch.empty(N, dtype=torch.float16).exponential_(1e4).min() > 0
    )
    assert empty().bernoulli_(1).all() and not empty().bernoulli_(0).any() and not F.dropout(torch.ones(9), 1).any()
    assert torch.tensor([0.0, 1e-30, 0]).multinomial(N, True).unique().tolist() == [1]
    assert torch.randperm(999).sort().values.tolist() == list(range(999))
    assert torch.empty(N, dtype=torch.int8).random_(-128, None).unique().tolist() == list(range(-128, 128))
    assert torch.empty(99, dtype=torch.int64).random_(-(2**63), None).double().abs().max() > 2**62


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_draws_the_same_masks(mode, reentrant):
    layer, x = torch.nn.TransformerEncoderLayer(8, 2, 16, 0.3), torch.randn(5, 2, 8, requires_grad=True)

    def gradient(run):
        torch.manual_seed(1)
        x.grad = None
        run(x).square().sum().backward()
        return x.grad

    assert_same_bits(gradient(lambda x: checkpoint(layer, x, use_reentrant=reentrant)), gradient(layer))


@pytest.mark.parametrize(("low", "high"), [(0, 3 * 2**61), (-(2**62), 2**63 - 1), (-(2**63), 2**63 - 1), (7, 10**18)])
def test_a_huge_range_of_integers_is_uniform(mode, low, high):
    torch.manual_seed(0)
    values = torch.randint(low, high, (N,)).tolist()
    assert low <= min(values) and max(values) < high
    assert stats.kstest([(value - low) / (high - low) for value in values], "uniform").statistic < 2.7 / N**0.5


@pytest.mark.parametrize("span", [10, 2**31 - 1, 2**62, 2**63 - 1])
def test_a_range_that_nearly_divides_63_bits_takes_their_remainder(mode, span):
    torch.manual_seed(0)
    bits = torch.empty(99, dtype=torch.int64).random_().tolist()
    torch.manual_seed(0)
    assert torch.randint(span, (99,)).tolist() == [value % span for value in bits]


def test_a_coarse_float_stays_inside_its_range_of_integers(mode):
    values = torch.randint(1001, 1024, (N,), dtype=torch.bfloat16).unique()
    assert values.tolist() == [1004, 1008, 1012, 1016, 1020]
