"""What `split="any"` refuses."""

from functools import partial

import pytest
import torch
from splits.common import assert_any_split
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import lastbit.torch as lt


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.inner = nn.Linear(4, 4)
        self.vector = nn.Parameter(torch.ones(4))
        self.frozen = nn.Parameter(torch.ones(4, 4), requires_grad=False)

    def forward(self, x):
        return self.function(self, x)


def assert_refused(model, message, batch=2):
    lt.exact_gradients(model.parameters(), split="any")
    with lt.reproducible():
        loss = model(torch.ones(batch, 3, 4)).sum()
        with pytest.raises(RuntimeError, match=message) as caught:
            loss.backward()
    assert 'split="fixed"' in str(caught.value)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient.sum((0, 1))


def _positions(self):
    return functional.embedding(torch.arange(3)[None], self.inner.weight)


def _hooked_positions(self, x):
    positions = _positions(self)
    positions.register_hook(lambda gradient: gradient * 3)
    return x + positions


WEIGHT, VECTOR = r"parameter \d \(inner.weight\)", r"parameter \d \(vector\)"
ROUNDED = {
    "exp": (lambda self, x: x * self.vector.exp(), VECTOR + " passes through Exp"),
    "a scaled vector": (lambda self, x: x * (self.vector * 3), VECTOR + " is summed over each micro-batch in Mul"),
    "a scaled weight": (lambda self, x: x @ (self.inner.weight * 3).T, WEIGHT),
    "a scaled table": (lambda self, x: x + (self.inner.weight * 3)[torch.arange(3)], WEIGHT),
    "a product of weights": (lambda self, x: x @ (self.inner.weight @ self.inner.weight), WEIGHT),
    "a product with a frozen weight": (lambda self, x: x @ (self.inner.weight @ self.frozen), WEIGHT),
    "chosen rows times a frozen weight": (
        lambda self, x: x @ (self.inner.weight[torch.arange(4)] @ self.frozen),
        WEIGHT,
    ),
    "a merged scale": (lambda self, x: functional.linear(x, self.frozen * self.vector), VECTOR),
    "a merged scale in einsum": (lambda self, x: torch.einsum("btd,de->bte", x, self.frozen * self.vector), VECTOR),
    "a scaled vector in a loop": (
        lambda self, x: sum(row * scaled for scaled in [self.vector * 3] for row in x.flatten(0, 1)),
        VECTOR + " is summed over the uses",
    ),
    "a scaled vector in a view": (lambda self, x: x.clone()[:].add_(self.vector * 3), VECTOR),
    "a penalty": (lambda self, x: self.inner(x).sum() + (self.vector * self.vector).sum(), VECTOR),
    "a custom function": (lambda self, x: Scale.apply(x, self.vector), VECTOR + " passes through Scale.apply"),
    "a checkpoint's argument": (lambda self, x: checkpoint(torch.mul, x, self.vector, use_reentrant=True), VECTOR),
    "a table that divides": (
        lambda self, x: functional.embedding(x[..., 0].long(), self.inner.weight, scale_grad_by_freq=True),
        WEIGHT,
    ),
}
ROUNDED_IN_A_BATCH = {
    "scaled positions": (lambda self, x: x + _positions(self) * 3, WEIGHT),
    "projected positions": (lambda self, x: x + self.inner(torch.ones(3, 4)), "inner"),
    "projected positions in a view": (lambda self, x: x.clone()[:].add_(self.inner(torch.ones(3, 4))), "inner"),
    "projected queries": (lambda self, x: self.inner(torch.ones(1, 3, 4)) @ x.mT, "inner"),
    "expanded queries": (lambda self, x: torch.cat([self.inner(torch.ones(1, 4)).expand(2, 1, 4), x], 1), "inner"),
    "hooked positions": (_hooked_positions, WEIGHT + " is rounded by a hook"),
    "checkpointed positions": (
        lambda self, x: checkpoint(torch.add, x, _positions(self) * 3, use_reentrant=True),
        WEIGHT,
    ),
    "a product of examples": (lambda self, x: (y := self.inner(x[:, 0])) @ y.T, "inner"),
}


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("name", ROUNDED)
def test_a_gradient_that_is_rounded_on_its_way(name, batch):
    function, message = ROUNDED[name]
    assert_refused(Model(function), message, batch)


@pytest.mark.parametrize("name", ROUNDED_IN_A_BATCH)
def test_a_tensor_that_the_examples_share(name):
    function, message = ROUNDED_IN_A_BATCH[name]
    assert_refused(Model(function), message)


@pytest.mark.parametrize(
    "change",
    [parametrizations.weight_norm, parametrizations.spectral_norm, lambda x: prune.l1_unstructured(x, "weight", 0.5)],
)
def test_a_weight_that_torch_computes(change):
    assert_refused(nn.Sequential(change(nn.Linear(4, 4))), r"0\..*orig")


def test_a_recurrent_layer():
    model = Model(lambda self, x: self.inner(x)[0])
    model.inner = nn.GRU(4, 4, batch_first=True)
    assert_refused(model, r"inner\.(weight|bias)_hh.* passes through a recurrent layer")


@pytest.mark.parametrize("first", [False, True], ids=["later", "on the input"])
@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.Dropout(0.1), "dropout"),
        (nn.Dropout(0.1, inplace=True), "dropout"),
        (nn.Dropout1d(0.1), "dropout"),
        (nn.AlphaDropout(0.1), "dropout"),
        (Model(lambda self, x: functional.scaled_dot_product_attention(x, x, x, dropout_p=0.1)), "dropout"),
        (nn.BatchNorm1d(3, affine=False), "batch norm"),
        (nn.BatchNorm1d(3, track_running_stats=False).eval(), "batch norm"),
        (nn.InstanceNorm1d(3, track_running_stats=True), "batch norm"),
    ],
)
def test_a_layer_that_depends_on_the_micro_batch(layer, message, first):
    layers = [layer, nn.Linear(4, 4)]
    model = nn.Sequential(*(layers if first else layers[::-1]))
    assert_refused(model, message, batch=1)
    assert all(x.grad is None for x in model.parameters())


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: x * x.new_empty(len(x), 1, 1).bernoulli_(0.5),
        lambda x: x * (torch.rand(len(x), 1, 1) + 0.5).floor(),
        lambda x: x + torch.randn_like(x),
        nn.RReLU(),
    ],
)
@pytest.mark.parametrize("batch", [1, 2])
def test_random_numbers_within_the_model(draw, batch):
    assert_refused(Model(lambda self, x: draw(self.inner(x))), "stochastic depth", batch)


def test_random_numbers_that_can_follow_the_example():
    model = nn.Linear(4, 4)
    lt.exact_gradients(model.parameters(), split="any")
    with lt.reproducible():
        out = model(torch.randn(2, 4))
        loss = (out + torch.randn(2, 4, generator=torch.Generator()) + torch.rand(())).sum()
        torch.randn(2, 4)
        loss.backward()
    assert model.bias.grad.tolist() == [2] * 4


WRITES = {
    "whole": lambda gradient: gradient.mul_(2),
    "a row": lambda gradient: gradient[0].zero_(),
    "data": lambda gradient: gradient.data.add_(1),
    "numpy": lambda gradient: gradient.numpy().fill(0),
}
HOOKED = {
    "a weight": lambda hooked, self, x: x @ hooked(self.inner.weight),
    "a weight used twice": lambda hooked, self, x: self.inner(x @ hooked(self.inner.weight)),
    "a view": lambda hooked, self, x: x @ hooked(self.inner.weight.T),
    "positions": lambda hooked, self, x: x + hooked(_positions(self)),
}


def hooked_by(write):
    def hook(gradient):
        write(gradient)

    def hooked(x):
        x.register_hook(hook)
        return x

    return hooked


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("name", HOOKED)
def test_a_hook_that_writes_in_place(name, write):
    assert_refused(Model(partial(HOOKED[name], hooked_by(WRITES[write]))), "a hook has written to .*" + WEIGHT)


@pytest.mark.parametrize("name", HOOKED)
def test_a_hook_that_only_looks(name):
    model = Model(partial(HOOKED[name], hooked_by(lambda gradient: gradient.data.norm())))
    x = torch.randn(3, 3, 4)
    assert_any_split(model, lambda examples: model(x[examples]).square().sum(), [[3], [1, 2]], 1e-5)


AFTER_A_TABLE = {
    "a frozen layer": lambda self, rows: rows + functional.linear(rows, self.frozen),
    "frozen heads": lambda self, rows: rows.view(-1, 4, 2, 2) @ self.frozen.view(4, 2, 2),
    "heads that are moved and multiplied": lambda self, rows: rows.view(-1, 4, 2, 2).transpose(1, 2) @ self.frozen[:2],
}


@pytest.mark.parametrize("name", AFTER_A_TABLE)
def test_a_table_is_not_refused_for_what_follows_it(name):
    model = Model(lambda self, ids: AFTER_A_TABLE[name](self, functional.embedding(ids, self.inner.weight)))
    model.frozen.normal_()
    ids = torch.randint(4, (4, 4))
    assert_any_split(model, lambda examples: model(ids[examples]).square().sum(), [[4], [1] * 4, [1, 3]], 1e-5)


def test_parameters_that_only_a_checkpoint_knows_of():
    def function(self, x):
        return functional.dropout(checkpoint(self.inner, x.requires_grad_(), use_reentrant=True))

    assert_refused(Model(function), "dropout")


def test_another_models_dropout_is_no_reason_to_refuse():
    model, other = nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.Dropout())
    lt.exact_gradients(model.parameters(), split="any")
    with lt.reproducible():
        for each in (other, model, other, model):
            each(torch.ones(2, 4)).sum().backward()
    assert model.bias.grad.tolist() == [4] * 4


def test_use_outside_the_mode():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    lt.exact_gradients(model.parameters(), split="any")
    x = torch.ones(2, 4)
    loss = model(x).sum()
    with pytest.raises(RuntimeError, match=r"\(\d\.\w+\) was used outside it.*reproducible\(\)"):
        loss.backward()
    with lt.reproducible():
        with pytest.raises(RuntimeError, match="was used outside it"):
            loss.backward()
        hidden = model[0](x)
        with lt.reproducible(enabled=False):
            hidden = model[1](hidden)
        with pytest.raises(RuntimeError, match="was used outside it, by way of Tanh"):
            model[2](hidden).sum().backward()
        assert model[2].bias.grad is None
        loss = model(x).sum()
    (loss / 2).backward()
    assert model[2].bias.grad.tolist() == [1] * 4


def test_a_gradient_that_no_layer_made():
    model = nn.Linear(4, 4)
    lt.exact_gradients(model.parameters(), split="any")
    with lt.reproducible():
        for x in (model.weight, model.weight.T):
            with pytest.raises(RuntimeError, match=r"parameter 0 \(weight\) comes from .* the call to backward"):
                x.backward(torch.ones(4, 4))
        model.bias.register_hook(lambda gradient: gradient * 2)
        with pytest.raises(RuntimeError, match=r"parameter 1 \(bias\) comes from a hook"):
            model(torch.ones(2, 4)).sum().backward()


@pytest.mark.filterwarnings("ignore:Using backward", "ignore:.*is not covered")
def test_other_refusals():
    model = nn.Linear(4, 4, dtype=torch.float64)
    with pytest.raises(ValueError, match="split"):
        lt.exact_gradients(model.parameters(), split="all")
    with pytest.raises(TypeError, match="parameter 0 is complex"):
        lt.exact_gradients([torch.ones(2, dtype=torch.complex64, requires_grad=True)], split="any")
    lt.exact_gradients(model.parameters(), split="any")
    with pytest.raises(ValueError, match="split='any' already"):
        lt.exact_gradients(model.parameters())
    with lt.reproducible():
        with pytest.raises(RuntimeError, match="create_graph"):
            model(torch.ones(2, 4).double()).sum().backward(create_graph=True)
        with pytest.raises(OverflowError, match="float64 factors"):
            model(torch.full((99, 4), 1e-300, dtype=torch.float64)).sum().backward()
    table = nn.Embedding(3, 4, sparse=True)
    lt.exact_gradients(table.parameters(), split="any")
    with lt.reproducible(strict=False), pytest.raises(RuntimeError, match="passes through Embedding"):
        table(torch.tensor([1])).sum().backward()
