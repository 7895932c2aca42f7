"""Apart from rounding and random numbers, the mode keeps torch's values, dtypes, strides, versions and errors."""

import json
import math
import random
from fractions import Fraction

import mpmath
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from oracles.bits import assert_same_bits
from sampling import LONG
from torch import inf, nan, tensor

from lastbit._torch.mode.rehearsal import Rehearsals
from lastbit.torch import reproducible

DOUBLE = torch.float64


def test_on_torchs_own_samples_and_wrong_calls(run_module):
    count = 100 if LONG else 2
    report = json.loads(run_module("meaning", str(count)))
    assert report["problems"] == []
    assert report["cases"] > 500 * count


def both(call):
    """Stock torch's result, and the mode's. The second call in the mode is not rehearsed."""
    with reproducible():
        call()
        ours = call()
    return call(), ours


# Versions


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "write",
    [
        lambda w: torch._foreach_add_([w], 10.0),
        lambda w: torch._foreach_zero_([w]),
        lambda w: torch._foreach_copy_([w], [w + 1]),
        lambda w: torch._foreach_lerp_([w], [w + 1], 0.5),
        lambda w: torch.unbind_copy(w[None] + 1, out=[w]),
    ],
)
def test_autograd_sees_a_write_to_a_list_of_tensors(mode, write, dtype):
    w = tensor([2.0], dtype=dtype, requires_grad=True)
    y = (w * w).sum()
    with torch.no_grad():
        write(w)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


# Values


@pytest.mark.parametrize(
    "call",
    [
        lambda: tensor([0.0] + [1e30] * 16).prod(),
        lambda: tensor([0.0] + [1e30] * 16).cumprod(0),
        lambda: tensor([inf] + [1e-30] * 16).prod(),
        lambda: tensor([-0.0, inf, 1e-300], dtype=DOUBLE).cumprod(0),
        lambda: torch.ldexp(tensor([[0.0, -0.0, inf, 1.0]] * 3), tensor([[5000], [-5000], [2**31 - 1]])),
        lambda: torch.ldexp(tensor([5e-324, 1e308, 3e-308], dtype=DOUBLE), tensor([2090, -2090, -5])),
        lambda: torch.ldexp(tensor([1, 3]), tensor([-1, 2])),
        lambda: torch.view_as_real(tensor([1 + 2j, 0, -3]) / tensor([[inf], [complex(1, -inf)], [0]])) + 0,
        lambda: torch.view_as_real(tensor([inf, 0], dtype=torch.complex128).reciprocal()).nan_to_num(9) + 0,
        lambda: torch.histc(tensor([0.7]), 10, 0, 1),
        lambda: torch.histc(torch.arange(101) / 100, 100, 0, 1),
        lambda: torch.histc(tensor([0.1, 0.3, nan, inf], dtype=torch.bfloat16), 7, 0.1, 0.3),
        lambda: torch.histc(tensor([0.1, 0.3]), 7, 0.1, 0.3),
        lambda: tensor([[1.0, 2], [3, 3], [inf, 1], [nan, 1]]).var(1, correction=2),
        lambda: torch.std_mean(tensor([1.0, 2]), correction=2.5)[0],
        lambda: tensor(1.0).var(),
        lambda: F.multi_margin_loss(tensor([[1.0, nan, 3]]), tensor([0])),
        lambda: torch.ops.aten.smooth_l1_loss_backward(tensor(1.0), tensor([nan, 3]), torch.zeros(2), 1, 1.0),
        lambda: torch.ops.aten.mse_loss_backward(tensor(1.0), torch.ones(0, 2), torch.ones(0, 2), 1),
        pytest.param(
            lambda: torch.ops.aten.logit_backward(torch.ones(2), tensor([nan, 0]), 0.1),
            marks=pytest.mark.skipif(torch.__version__ >= "2.14", reason="torch now gives 0, and the mode keeps NaN"),
        ),
        lambda: tensor([1.5]).round(decimals=400),
        lambda: torch.cdist(tensor([[nan, 1], [1, 1]]), torch.zeros(1, 2), 0),
        lambda: F.ctc_loss(tensor([[[-9.0, -2]], [[nan, inf]]]), tensor([[1]]), [1], [1]),
        lambda: torch.arange(6.0, out=torch.empty(2, 3)),
        lambda: torch.arange(6, out=torch.empty(3, 2, dtype=torch.int64).T),
        lambda: torch.linspace(0, 5, 6, out=torch.empty(2, 3)),
        lambda: torch.bernoulli(tensor([0.0, 1]), out=torch.empty(0, dtype=torch.bool)),
        lambda: torch.poisson(torch.ones(0)),
    ],
)
@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_values_at_the_edges(call):
    stock, ours = both(call)
    assert_same_bits(ours, stock)


def nearest(exact):
    try:
        return float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


@given(st.lists(st.tuples(st.sampled_from([0, 1, -1, 3, 5]), st.integers(-1074, 1020)), min_size=1, max_size=20))
def test_a_product_neither_overflows_nor_underflows_on_its_way(factors):
    """Their odd parts multiply exactly, so only the result is rounded."""
    values = [math.ldexp(*factor) for factor in factors]
    expected = [nearest(math.prod(map(Fraction, values[: end + 1]))) for end in range(len(values))]
    with reproducible():
        assert tensor(values, dtype=DOUBLE).cumprod(0).tolist() == expected
        assert tensor(values, dtype=DOUBLE).prod().item() == expected[-1]


def test_a_rows_product_does_not_depend_on_the_range_of_another_row(mode):
    torch.manual_seed(0)
    rows = torch.rand(2, 1500, dtype=DOUBLE) * 0.2 + 0.9
    rows[1] *= 1e200
    assert_same_bits(rows.cumprod(1)[0], rows[0].cumprod(0))
    assert_same_bits(rows.prod(1)[0], rows[0].cumprod(0)[-1])


def test_a_histogram_is_right_where_torchs_arithmetic_overflows(mode):
    assert torch.histc(tensor([-6e4, 1e4, 6e4], dtype=torch.float16), 4).tolist() == [1, 0, 1, 1]


@pytest.mark.parametrize("length", [1, 4099])
def test_a_float64_remainder_is_pythons_whatever_the_quotient_and_the_length(mode, length):
    chance = random.Random(length)
    pairs = [(100.1, 5e-324)] + [
        tuple(math.ldexp(chance.uniform(-1, 1), chance.randint(-1000, 1024)) for _ in "xy") for _ in range(length - 1)
    ]
    x, y = tensor(pairs, dtype=DOUBLE).T.contiguous()
    assert x.fmod(y).tolist() == [math.fmod(a, b) for a, b in pairs]
    assert (x % y).tolist() == [a % b for a, b in pairs]
    assert (x // y)[0] == inf and x.fmod(5e-324).eq(0).all()


def test_the_normal_quantile_reaches_the_least_float64(mode):
    shares = [5e-324, 3e-320, 1e-315, 5e-311, 1e-310, 1e-309, 1e-300]
    for share, found in zip(shares, torch.special.ndtri(tensor(shares, dtype=DOUBLE)).tolist(), strict=True):
        with mpmath.workdps(40):
            exact = mpmath.findroot(lambda x, share=share: mpmath.log(mpmath.ncdf(x) / share), -38)
        assert found == pytest.approx(float(exact), rel=1e-15)
    assert torch.special.ndtri(tensor([-1.0, 2.0, nan], dtype=DOUBLE)).isnan().all()


# Strides


@pytest.mark.parametrize("rows", [4, 40, 400])
@pytest.mark.parametrize(
    "call",
    [
        lambda x, t: torch.lerp(x, t, 0.3),
        lambda x, t: torch.addcmul(x, t, t),
        lambda x, t: torch.atan2(x, t),
        lambda x, t: torch.atan2(t, x),
        lambda x, t: t.sort(0).values,
        lambda x, t: t.sort(1).indices,
        lambda x, t: t.index_add(0, tensor([0]), x[:1]),
        lambda x, t: torch.lerp(t, x, 0.3, out=torch.empty(0)),
        lambda x, t: F.avg_pool2d(t.expand(2, 2, -1, -1).contiguous(memory_format=torch.channels_last), 3),
    ],
)
def test_strides(call, rows):
    stock, ours = both(lambda: call(torch.ones(rows, 3), torch.ones(3, rows).T))
    assert ours.stride() == stock.stride()


# Errors


def overlapping(length):
    x = torch.ones(length)
    return x[1:].add_(x[:-1], alpha=2)


@pytest.mark.parametrize(
    ("call", "right", "wrong"),
    [
        (lambda high: torch.empty(9, dtype=torch.float16).uniform_(0, high), 1e3, 1e6),
        (lambda low: torch.empty(9, dtype=torch.float16).uniform_(low, 6e4), -1e3, -6e4),
        (lambda high: torch.empty(9, dtype=torch.float16).random_(high), 100, 10**6),
        (lambda n: F.conv1d(torch.ones(1, 2, 5), torch.ones(30, 2, 2), torch.ones(n)), 30, 1),
        (lambda dtype: torch.mm(torch.ones(2, 2), torch.ones(2, 2), out=torch.empty(0, dtype=dtype)), None, DOUBLE),
        (lambda dtype: torch.sort(torch.ones(2), out=(torch.empty(0, dtype=dtype), tensor([]).long())), None, DOUBLE),
        (lambda dtype: torch.lerp(torch.ones(2), torch.ones(2, dtype=dtype), 0.5), None, DOUBLE),
        (lambda dtype: F.layer_norm(torch.ones(2), [2], torch.ones(2, dtype=dtype)), None, DOUBLE),
        (lambda alpha: torch.add(torch.ones(2), torch.ones(2), alpha=alpha), 1e30, 1e40),
        (lambda share: torch.ones(3).quantile(tensor(share)), 0.5, 1.5),
        (lambda share: torch.ones(3).quantile(tensor(share)), 0.5, nan),
        (overlapping, 2, 20),
    ],
)
def test_a_right_call_does_not_excuse_a_wrong_one(call, right, wrong):
    with pytest.raises(RuntimeError) as stock:
        call(wrong)
    with reproducible():
        call(right)
        for _ in range(2):
            with pytest.raises(RuntimeError) as ours:
                call(wrong)
            assert str(ours.value) == str(stock.value)


def test_what_torch_refuses_for_the_sake_of_determinism_still_runs(mode):
    torch.use_deterministic_algorithms(True)
    try:
        assert torch.zeros(2, dtype=torch.int16).put_(tensor([0, 0]), tensor([1, 2]).short()).tolist() == [2, 0]
    finally:
        torch.use_deterministic_algorithms(False)


# Rehearsals


@pytest.fixture
def rehearsed(monkeypatch):
    """The operators that are rehearsed from now on."""
    operators = []
    rehearse = Rehearsals._rehearse
    monkeypatch.setattr(Rehearsals, "_rehearse", lambda self, *args: (operators.append(self), rehearse(self, *args))[1])
    return operators


def test_a_growing_sequence_and_a_changing_rate_are_rehearsed_once(mode, rehearsed):
    for length in range(20, 60):
        x = torch.ones(1, 1, 1, 1, 1, 7, length)
        x.addcmul_(x.softmax(-1), x + 1, value=1 / length)
    assert len(rehearsed) == len(set(rehearsed)) == 2


def test_a_rehearsal_changes_nothing(mode, rehearsed):
    def run():
        torch.manual_seed(0)
        x = torch.rand(2, 3, 1, 1, 1, 1, 1, dtype=DOUBLE)
        mean, variance = torch.zeros(3, dtype=DOUBLE), torch.ones(3, dtype=DOUBLE)
        F.batch_norm(x, mean, variance, training=True)
        x[0].lerp_(x[1], 0.3)
        x.mul_(x).addcmul_(x, x)
        return x, mean, variance, torch.poisson(x * 9), torch.get_rng_state()

    first = run()
    count = len(rehearsed)
    for x, y in zip(run(), first, strict=True):
        assert_same_bits(x, y)
    assert len(rehearsed) == count >= 4
