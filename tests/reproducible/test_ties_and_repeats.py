"""The choices that torch leaves open, and the routes that it chooses among."""

import math
from fractions import Fraction

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from oracles.bits import assert_same_bits
from oracles.grids import grid, round_value

import lastbit as lb
from lastbit.torch import reproducible

VALUES = [-math.inf, -1.0, -0.0, 0.0, 2.0, math.inf, math.nan, -math.nan]


def rank(x):
    return (1, 0) if x != x else (0, x)


@given(
    st.lists(st.sampled_from(VALUES), min_size=1, max_size=6), st.sampled_from([1, 7, 300]), st.booleans(), st.data()
)
def test_ties_go_to_the_lowest_index(kinds, length, descending, data):
    torch.manual_seed(length)
    x = torch.tensor(kinds)[torch.randint(len(kinds), (2, length))].to(
        data.draw(st.sampled_from([torch.float, torch.bfloat16]))
    )
    k, rows = data.draw(st.integers(1, min(length, 9))), x.tolist()
    order = [sorted(range(length), key=lambda i, row=row: rank(row[i]), reverse=descending) for row in rows]

    def first(values):
        return [list(map(rank, row)).index(rank(value)) for row, value in zip(rows, values.tolist(), strict=True)]

    with reproducible():
        assert x.sort(descending=descending).indices.tolist() == order
        top = x.T.topk(k, 0, descending, sorted=False)
        assert top.indices.T.tolist() == [row[:k] for row in order]
        assert_same_bits(top.values, x.T.gather(0, top.indices))
        for found in (x.max(1), x.min(1), x.kthvalue(k), x.median(1), x.nanmedian(1), x.mode()):
            assert found.indices.tolist() == first(found.values)
        assert [x.argmax(1).tolist(), x.argmin(1).tolist()] == [first(x.amax(1)), first(x.amin(1))]


@given(
    st.lists(st.integers(0, 3), min_size=1, max_size=30),
    st.sampled_from([4, 500]),
    st.sampled_from(["float32", "bfloat16"]),
)
def test_repeated_places_are_summed_exactly_or_take_the_last_value(places, size, dtype):
    torch.manual_seed(len(places))
    ids = torch.tensor(places)
    x, values = (
        (torch.randn(n) * 2.0 ** torch.randint(-9, 9, (n,))).to(getattr(torch, dtype)) for n in (size, len(ids))
    )
    sums, last = list(map(Fraction, x.tolist())), x.tolist()
    for place, value in zip(places, values.tolist(), strict=True):
        sums[place], last[place] = sums[place] + Fraction(value), value
    with reproducible():
        for added in (
            x.index_add(0, ids, values),
            x.scatter_add(0, ids, values),
            x.index_put((ids - size,), values, True),
        ):
            assert added.tolist() == [round_value(total, grid(dtype)) for total in sums]
        for put in (
            x.index_copy(0, ids, values),
            x.scatter(0, ids, values),
            x.index_put((ids,), values),
            x.put(ids, values),
        ):
            assert put.tolist() == last


@pytest.mark.parametrize("accumulate", [False, True])
def test_each_kind_of_index_writes_where_torch_does(accumulate):
    x, rows, columns = (
        torch.arange(120.0).view(2, 3, 4, 5).permute(2, 0, 3, 1),
        torch.tensor([[1], [0]]),
        torch.tensor([2, -3]),
    )
    mask = torch.arange(10).view(2, 5) % 3 == 0
    for index in [
        (rows, None, columns),
        (None, rows, columns),
        (None, mask),
        (columns, None, None, columns[0]),
        (None, mask, columns[:1]),
    ]:
        values = torch.ops.aten.index(x, index)[:1] * 3 + 1
        expected = torch.ops.aten.index_put(x, index, values, accumulate)
        with reproducible():
            assert_same_bits(torch.ops.aten.index_put_(x.clone(), index, values, accumulate), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_every_route_to_linear_agrees(mode, dtype):
    x, weight, bias = (torch.randn(shape).to(dtype) for shape in ([3, 5, 40], [7, 40], [7]))
    expected = lb.matmul(x, weight.T) + bias
    assert_same_bits(F.linear(x, weight, bias), expected)
    assert_same_bits(F.linear(x.transpose(0, 1), weight, bias).transpose(0, 1), expected)
    assert_same_bits(F.linear(x[1, 2], weight, bias), expected[1, 2])
    assert_same_bits(torch.einsum("bti,oi->bto", x, weight) + bias, expected)
    assert_same_bits(torch.baddbmm(bias, x, weight.T.expand(3, -1, -1)), expected)
    with torch.inference_mode():
        assert_same_bits(F.linear(x, weight, bias), expected)


def test_the_order_of_three_products_does_not_depend_on_the_batch(mode):
    x, up, down = torch.randn(90, 8), torch.randn(8, 30), torch.randn(30, 8)
    for product in (
        lambda x: torch.einsum("bi,ij,jk->bk", x, up, down),
        lambda x: torch.linalg.multi_dot([x, up, down]),
    ):
        assert_same_bits(product(x)[:1], product(x[:1]))
    assert_same_bits(torch.linalg.vecdot(x, up[:, 0]), torch.stack([torch.linalg.vecdot(row, up[:, 0]) for row in x]))


def test_a_number_beside_a_16_bit_tensor_is_a_float32(mode):
    x = torch.randn(100).bfloat16()
    for function in (torch.add, torch.sub, torch.mul, torch.div, torch.rsub, lambda x, y: x.clone().add_(y)):
        for number in (0.1, torch.tensor(0.1)):
            assert_same_bits(function(x, number), function(x.float(), number).bfloat16())


OPTIMIZERS = [getattr(torch.optim, name) for name in torch.optim.__all__ if name[0].isupper()]


@pytest.mark.parametrize("kind", [x for x in OPTIMIZERS if x.__name__ not in ("Optimizer", "SparseAdam")])
def test_every_form_of_an_optimizer_agrees(mode, kind):
    def trained(**form):
        torch.manual_seed(0)
        weight, target = torch.randn(2, 5, 7).unbind()
        optimizer = kind([weight.requires_grad_()], **form)

        def closure():
            optimizer.zero_grad()
            (loss := (weight - target).square().sum()).backward()
            return loss

        for _ in range(2 if kind is torch.optim.LBFGS else 20):
            optimizer.step(closure)
        assert all(optimizer.param_groups[0][name] is value for name, value in form.items())
        assert (weight - target).abs().sum() < start
        return lb.fingerprint(weight)

    torch.manual_seed(0)
    start, settings = torch.sub(*torch.randn(2, 5, 7)).abs().sum(), kind([torch.ones(1, 1)]).defaults
    assert len({trained(), *(trained(**{form: True}) for form in ("foreach", "fused") if form in settings)}) == 1


def test_autocast_does_not_depend_on_the_grad_mode(mode):
    x = torch.randn(1, 4, 4)

    def results():
        with torch.autocast("cpu"):
            found = [
                torch.inner(x, x),
                torch.linalg.matmul(x, x),
                x[0].cov(),
                F.pad(x, [1, 1], "reflect"),
                F.linear(x, x[0]),
            ]
            return [
                *found,
                F.layer_norm(x, [4]),
                F.conv1d(x, x),
                F.cross_entropy(x[0], x[0].softmax(1)),
                torch.cdist(x, x),
            ]

    with torch.inference_mode():
        found = results()
    assert lb.fingerprint(found) == lb.fingerprint(results()) and found[0].dtype is torch.bfloat16


HALF, INF = torch.float16, math.inf
LOSSES = F.mse_loss, F.smooth_l1_loss, F.huber_loss, F.l1_loss, F.binary_cross_entropy_with_logits, F.soft_margin_loss


@pytest.mark.parametrize(
    "call",
    [
        *(lambda loss=loss: loss(torch.ones(8, dtype=HALF), torch.arange(8.0) * 1000) for loss in LOSSES),
        *(lambda loss=loss: loss(torch.arange(8.0), torch.ones(8, dtype=HALF)) for loss in LOSSES),
        lambda: torch.baddbmm(
            torch.zeros(1, dtype=HALF), *[torch.full((1, 128, 128), 30, dtype=HALF)] * 2, beta=0, alpha=1 / 128
        ),
        lambda: F.adaptive_avg_pool1d(torch.tensor([[1, -INF, 3, 4, 5]]), 3),
        lambda: torch.tensor([0, 1, 1]).bincount(torch.tensor([1, 2, 3])),
        lambda: (1e40 - torch.ones(2), torch.ones(2).bfloat16() / 1e40),
        lambda: torch.ldexp(torch.tensor([1e-300], dtype=torch.float64), torch.tensor([1100])),
    ],
)
def test_mixed_dtypes_and_extreme_values_give_torchs_results(call):
    with reproducible():
        found = call()
    torch.testing.assert_close(found, call())


def test_float64_becomes_float16_by_way_of_float32(mode):
    x = torch.tensor([1 + 2**-11 + 2**-30], dtype=torch.float64)
    assert x.half() == torch.empty(1, dtype=HALF).copy_(x) == 1


@pytest.mark.parametrize("values", [[-0.0, 0.0, 0.0, -0.0, -1, -0.0], [0.0, -1, float("nan"), 3, -INF, -INF]])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_maximum_along_one_axis_is_the_same_with_no_gradient(values, dtype):
    x = torch.tensor([values], dtype=dtype)
    with reproducible():
        plain, recorded = (F.max_pool1d(x.clone().requires_grad_(flag), 3, 1, 1) for flag in (False, True))
    assert repr(plain.tolist()) == repr(recorded.tolist())
