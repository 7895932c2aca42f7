"""Gradients with `split="any"`, beside the same sums in rational arithmetic."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles.bits import assert_same_bits
from sampling import LONG, one_in
from splits.common import DTYPES, assert_any_split, fractions, gradients_for, nearest, spread
from torch import nn
from torch.nn import functional

from lastbit._torch.gradients.any_split import pieces, total
from lastbit._torch.gradients.sums import Sums

EXAMPLES = 6
SPLITS = [[6], [1] * 6, [3, 2, 1]]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["operands", "sums", "pieces"])
def kept_as(request, monkeypatch):
    """Whether a product is held until `.grad` is read, or is worked out at once: by the CPU's kernels, or as
    other devices do."""
    monkeypatch.setattr(total, "_ALLOWED", 1 << 40 if request.param == "operands" else 0)
    monkeypatch.setattr(total, "_LEAST_MAPPED", 64)
    if request.param == "pieces":
        monkeypatch.setattr(pieces, "_has_kernels", lambda x: False)


class Layer(nn.Module):
    """A function of some parameters and an input."""

    def __init__(self, function, dtype, **shapes):
        super().__init__()
        self.function = function
        for name, shape in shapes.items():
            setattr(self, name, nn.Parameter(torch.randn(shape).to(dtype)))

    def forward(self, *inputs):
        return self.function(self, *inputs)


def loss_with(model, gradient, *inputs):
    """A loss that gives the model's output just this gradient."""
    return lambda examples: (model(*(x[examples] for x in inputs)) * gradient[examples]).sum()


def assert_sums(model, loss_of, **exact):
    for sizes in SPLITS:
        found = gradients_for(model, loss_of, sizes)
        for name, sums in exact.items():
            assert_same_bits(found[name], nearest(sums, found[name].dtype))


def rows(x):
    return fractions(x).reshape(-1, x.shape[-1])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_linear_layer(dtype, kept_as):
    model = nn.Linear(5, 4, dtype=dtype)
    x, gradient = spread(EXAMPLES, 3, 5, dtype=dtype), spread(EXAMPLES, 3, 4, dtype=dtype)
    assert_sums(model, loss_with(model, gradient, x), weight=rows(gradient).T @ rows(x), bias=rows(gradient).sum(0))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_terms_of_any_size_that_cancel_across_micro_batches(dtype, kept_as):
    """The last examples take away all that the first brought, and leave only the tiny ones between."""
    model = nn.Linear(5, 4, dtype=dtype)
    x, gradient = spread(EXAMPLES, 4, 5, dtype=dtype, binades=110), spread(EXAMPLES, 4, 4, dtype=dtype, binades=110)
    x[4:], gradient[4:] = x[:2], -gradient[:2]
    gradient[2:4] *= 2.0**-60
    gradient[2:4, :, 0] = 0
    assert_sums(model, loss_with(model, gradient, x), weight=rows(gradient).T @ rows(x), bias=rows(gradient).sum(0))


def test_infinities_and_nan_reach_only_their_own_sums(kept_as):
    model = nn.Linear(3, 4, dtype=torch.bfloat16)
    x, gradient = torch.ones(EXAMPLES, 3, dtype=torch.bfloat16), torch.ones(EXAMPLES, 4, dtype=torch.bfloat16)
    x[0, 1] = 0
    gradient[0, :2] = math.inf
    gradient[5, 1] = -math.inf
    gradient[:, 2] = torch.tensor([3e38, 3e38, 1, 1, -3e38, -3e38])
    weight = [[math.inf, math.nan, math.inf], [math.nan] * 3, [2, -3e38, 2], [6, 5, 6]]
    for sizes in SPLITS:
        found = gradients_for(model, loss_with(model, gradient, x), sizes)
        assert_same_bits(found["weight"], torch.tensor(weight).bfloat16())
        assert_same_bits(found["bias"], torch.tensor([math.inf, math.nan, 2, 6]).bfloat16())


def test_autocast_rounds_only_to_the_parameters_dtype(kept_as):
    model = nn.Linear(5, 4)
    x, gradient = spread(EXAMPLES, 5, dtype=torch.bfloat16), spread(EXAMPLES, 4, dtype=torch.bfloat16)
    loss_of = torch.autocast("cpu", torch.bfloat16)(loss_with(model, gradient, x.float()))
    assert_sums(model, loss_of, weight=rows(gradient).T @ rows(x), bias=rows(gradient).sum(0))


@pytest.mark.parametrize("dtype", one_in(2, DTYPES), ids=str)
def test_a_table_that_is_also_a_weight(dtype, kept_as):
    def both(self, ids, x):
        return torch.cat([functional.embedding(ids, self.table, padding_idx=2), x @ self.table.T], -1)

    model = Layer(both, dtype, table=(9, 4))
    ids, x = torch.randint(5, (EXAMPLES, 3)), spread(EXAMPLES, 3, 4, dtype=dtype)
    gradient = spread(EXAMPLES, 3, 13, dtype=dtype)
    exact = rows(gradient)[:, 4:].T @ rows(x)
    for row, term in zip(ids.flatten().tolist(), rows(gradient)[:, :4], strict=True):
        exact[row] += term * (row != 2)
    assert_sums(model, loss_with(model, gradient, ids, x), table=exact)


def test_learned_positions_are_summed_over_the_batch_and_then_scattered(kept_as):
    places = torch.tensor([[0, 1, 1, 3]])
    model = Layer(lambda self, x: x + functional.embedding(places, self.table), torch.bfloat16, table=(5, 3))
    gradient = spread(EXAMPLES, 4, 3, dtype=torch.bfloat16)
    exact = np.zeros((5, 3), object)
    np.add.at(exact, places[0].numpy(), fractions(gradient).sum(0))
    assert_sums(model, loss_with(model, gradient, torch.zeros_like(gradient)), table=exact)


def test_broadcasts_behind_casts_and_constants():
    def function(self, x):
        return x * (1 + self.scale.float()) + self.shift - self.number + self.shift

    model = Layer(function, torch.bfloat16, scale=(4,), shift=(1, 3, 4), number=())
    x, gradient = spread(EXAMPLES, 3, 4, dtype=torch.float32), spread(EXAMPLES, 3, 4, dtype=torch.float32)
    terms = fractions(gradient)
    exact = {"scale": rows(gradient * x).sum(0), "shift": 2 * terms.sum(0, keepdims=True), "number": -terms.sum()}
    assert_sums(model, loss_with(model, gradient, x), **exact)


def test_examples_with_no_batch_axis():
    model = Layer(lambda self, x: self.weight * x[0], torch.bfloat16, weight=(4,))
    x, gradient = spread(EXAMPLES, 4, dtype=torch.bfloat16), spread(EXAMPLES, 4, dtype=torch.bfloat16)
    found = gradients_for(model, loss_with(model, gradient, x), [1] * EXAMPLES)
    assert_same_bits(found["weight"], nearest(fractions(gradient * x).sum(0), torch.bfloat16))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_convolution(layout, kept_as):
    model = nn.Conv2d(4, 6, (2, 3), stride=(1, 2), padding=1, groups=2).to(torch.bfloat16, memory_format=layout)
    x, gradient = spread(EXAMPLES, 4, 3, 5, dtype=torch.bfloat16), spread(EXAMPLES, 6, 4, 3, dtype=torch.bfloat16)
    windows = fractions(functional.unfold(x.double(), (2, 3), padding=1, stride=(1, 2))).reshape(EXAMPLES, 2, 12, 12)
    terms = fractions(gradient).reshape(EXAMPLES, 2, 3, 12)
    exact = (terms @ windows.swapaxes(-1, -2)).sum(0).reshape(6, 2, 2, 3)
    assert_sums(model, loss_with(model, gradient, x), weight=exact, bias=fractions(gradient).sum((0, 2, 3)))


def test_a_layer_norm():
    """Each row's normalized values are 1 and −1, so the weight's terms are known."""
    model = nn.LayerNorm(4, eps=0, dtype=torch.bfloat16)
    signs = torch.tensor([1, -1, 1, -1])[torch.rand(EXAMPLES, 3, 4).argsort()].bfloat16()
    gradient = spread(EXAMPLES, 3, 4, dtype=torch.bfloat16)
    loss_of = loss_with(model, gradient, signs * 4 + 2)
    assert_sums(model, loss_of, weight=rows(gradient * signs).sum(0), bias=rows(gradient).sum(0))


def test_experts_that_are_slices_of_one_parameter(kept_as):
    def function(self, x, experts):
        out = x.new_zeros(len(x), 4)
        for expert, weight in enumerate(self.weights.unbind()):
            chosen = (experts == expert).nonzero().squeeze(1)
            out = out.index_add(0, chosen, functional.linear(x[chosen], weight))
        return out

    model = Layer(function, torch.bfloat16, weights=(4, 4, 5))
    experts = torch.tensor([0, 3, 3, 0, 1, 3])
    x, gradient = spread(EXAMPLES, 5, dtype=torch.bfloat16), spread(EXAMPLES, 4, dtype=torch.bfloat16)
    exact = [fractions(gradient[experts == each]).T @ fractions(x[experts == each]) for each in range(4)]
    assert_sums(model, loss_with(model, gradient, x, experts), weights=np.stack(exact))


def _shared_bias(self, x):
    wide = torch.promote_types(x.dtype, torch.float32)
    bias = self.table[torch.tensor([[0, 1, 1], [2, 0, 1], [2, 2, 0]])].to(wide)[None]
    for _ in range(3):
        x = ((x @ x.mT + bias).softmax(-1) @ x.to(wide)).to(x.dtype)
    return x


def _attention_with_a_mask(self, x):
    return functional.scaled_dot_product_attention(x, x, x, self.mask)


def _group_norm_with_channels_last(self, x):
    return functional.group_norm(x[:, None].permute(0, 3, 1, 2), 2, self.v, self.w)


def _writes_into_views(self, x):
    x = (x.flatten(0, 1) @ self.w).view(x.shape)
    x += self.positions
    x[:, 0] = self.first
    x[:, 1:] *= self.scale
    return x


def _every_expert(self, x):
    tokens = x.flatten(0, 1) @ self.first
    outputs = (tokens @ self.experts + tokens * self.scales).tanh()
    return outputs.sum(0).view(x.shape)


FUNCTIONS = {
    "every expert": (_every_expert, {"first": (4, 4), "experts": (2, 4, 4), "scales": (2, 1, 4)}),
    "writes into views": (_writes_into_views, {"w": (4, 4), "positions": (1, 3, 4), "first": (4,), "scale": (4,)}),
    "weight on the left": (lambda self, x: self.w @ x, {"w": (2, 3)}),
    "a vector": (lambda self, x: x @ self.w, {"w": (4,)}),
    "einsum": (lambda self, x: torch.einsum("btd,tde->bte", x, self.w), {"w": (3, 4, 2)}),
    "a broadcast product": (lambda self, x: x.unsqueeze(1) @ self.w, {"w": (2, 4, 2)}),
    "joined weights": (lambda self, x: x @ torch.cat([self.v, -self.w]).T, {"v": (2, 4), "w": (3, 4)}),
    "parts of a weight": (lambda self, x: x @ self.w[:, 1:3] + x @ self.w.chunk(3, 1)[1], {"w": (4, 6)}),
    "a weight used twice": (lambda self, x: (x @ self.w).tanh() @ self.w.T, {"w": (4, 2)}),
    "a masked weight": (lambda self, x: x @ self.w.tril().masked_fill(torch.eye(4).bool(), 1), {"w": (4, 4)}),
    "chosen rows": (lambda self, x: x @ self.w.index_select(0, torch.tensor([2, 0, 2])).T, {"w": (3, 4)}),
    "a class token": (lambda self, x: torch.cat([self.w.expand(len(x), 1, 4), x], 1).softmax(1), {"w": (1, 1, 4)}),
    "a mask token": (lambda self, x: torch.where(x > 0, x, self.w), {"w": (4,)}),
    "a token for some places": (lambda self, x: x.index_put([x[..., 0] > 0], self.w), {"w": (4,)}),
    "a divisor": (lambda self, x: x / self.w, {"w": (1, 3, 1)}),
    "addcmul": (lambda self, x: torch.addcmul(self.v, x, self.w), {"v": (4,), "w": (4,)}),
    "positions on the input": (lambda self, x: (x + self.v) @ self.w, {"v": (1, 3, 4), "w": (4, 2)}),
    "a bias that layers share": (_shared_bias, {"table": (3,)}),
    "a group norm with channels last": (_group_norm_with_channels_last, {"v": (4,), "w": (4,)}),
    "a learned mask": (_attention_with_a_mask, {"mask": (3, 3)}),
}
MODULES = {
    "attention": lambda: nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True),
    "rms norm": lambda: nn.RMSNorm(4),
    "group norm": lambda: nn.Sequential(
        nn.Conv1d(3, 4, 2), nn.GroupNorm(2, 4), nn.PReLU(4), nn.Conv1d(4, 4, 2, groups=4)
    ),
    "instance norm": lambda: nn.Sequential(nn.ConvTranspose1d(3, 4, 3, 2), nn.InstanceNorm1d(4, affine=True)),
    "batch norm in eval mode": lambda: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(3), nn.Dropout()).eval(),
}


@pytest.mark.parametrize("name", [*FUNCTIONS, *MODULES])
def test_other_layers_have_one_gradient(name, kept_as):
    for dtype in DTYPES if LONG else [torch.bfloat16]:
        if name in MODULES:
            model = MODULES[name]().to(dtype)
        else:
            function, shapes = FUNCTIONS[name]
            model = Layer(function, dtype, **shapes)
        x = torch.randn(EXAMPLES, 3, 4).to(dtype)
        gradient = torch.randn_like(model(x))
        assert_any_split(model, loss_with(model, gradient, x), SPLITS, 8 * torch.finfo(dtype).eps)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.sampled_from(DTYPES[::2]), st.sampled_from([1, 3]))
def test_sums_of_float64_round_once_to_a_narrower_dtype(seed, dtype, divisor):
    """Each is a tie, and some have terms far below it that no two floats hold."""
    torch.manual_seed(seed)
    size = 40
    values = spread(size, dtype=dtype, binades=100).double()
    half_step = values.abs().log2().floor().exp2() * torch.finfo(dtype).eps / 2
    tiny = [values * torch.randint(-1, 2, (size,)) * 2.0**-power for power in (70, 150, 230)]
    terms = torch.stack([values, half_step, *tiny, -tiny[0]]) * divisor
    sums = Sums(torch.zeros(size, dtype=torch.float64))
    for term in terms:
        order = torch.randperm(size)
        sums.add_at(order[:25], [term[order[:25]]])
        rest = term.index_fill(0, order[:25], 0)
        sums.add_at(slice(0, 7), [rest[:7]])
        sums.add_at(slice(7, size), [rest[7:]])
    sums.round_into(out := torch.empty(size, dtype=dtype), divisor)
    assert_same_bits(out, nearest(fractions(terms).sum(0) / divisor, dtype))
