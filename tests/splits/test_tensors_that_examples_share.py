"""A trained tensor that is computed once for all examples is refused, however it meets them. Its lookalikes are not."""

import numpy as np
import pytest
import torch
from splits.common import assert_any_split, gradients_for
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

BATCH, TIME, WIDTH = 3, 3, 4  # so that no length tells the examples from the positions
SPLITS = [[3], [1, 1, 1], [2, 1]]
TABLE = torch.linspace(-1, 1, TIME * WIDTH).view(TIME, WIDTH)


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.function = function
        self.table = nn.Embedding(TIME, WIDTH)
        self.project = nn.Linear(WIDTH, WIDTH)
        self.first = nn.Linear(WIDTH, WIDTH)
        self.norm = nn.LayerNorm(WIDTH)
        self.attention = nn.MultiheadAttention(WIDTH, 2, batch_first=True)
        self.latents = nn.Parameter(torch.randn(1, 2, WIDTH))
        self.register_buffer("waves", TABLE.sin())
        self.plain = TABLE.cos()

    def forward(self, x, condition=None):
        return self.function(self, x, condition)


def _sinusoids():
    table = torch.zeros(TIME, WIDTH)
    angles = torch.arange(TIME)[:, None] / (torch.arange(2) + 1)
    table[:, 0::2] = angles.sin()
    table[:, 1::2] = angles.cos()
    return table


POSITIONS = {
    "a table": lambda self: self.project(self.table(torch.arange(TIME))),
    "a scaled table": lambda self: self.table(torch.arange(TIME)) * 3,
    "a buffer": lambda self: self.project(self.waves),
    "an attribute": lambda self: self.norm(self.plain),
    "a global": lambda self: self.project(TABLE).tanh(),
    "ones": lambda self: self.project(torch.ones(TIME, WIDTH)),
    "sinusoids": lambda self: self.project(_sinusoids()),
    "its own attention": lambda self: self.attention(self.waves, self.waves, self.waves)[0],
}
MEETINGS = {
    "time first": lambda x, p: x.transpose(0, 1) + p[:, None],
    "expanded": lambda x, p: x.transpose(0, 1) * p[:, None].expand(-1, len(x), -1),
    "stacked": lambda x, p: x + torch.stack([p] * len(x)),
    "added to zeros": lambda x, p: x.transpose(0, 1) + (torch.zeros(TIME, len(x), WIDTH) + p[:, None]).tanh(),
    "by an index": lambda x, p: p[x.argmax(1).flatten()],
    "by gather": lambda x, p: p.gather(0, x.argmax(1)),
    "in einsum": lambda x, p: torch.einsum("td,btd->bt", p, x),
    "as a product's first factor": lambda x, p: p @ x.flatten(0, 1).T,
    "in a loop": lambda x, p: torch.stack([row * p for row in x]),
    "in a loop, after more arithmetic": lambda x, p: torch.stack([row + p.tanh() for row in x]),
    "written into a view": lambda x, p: x.transpose(0, 1).clone()[:].add_(p[:, None]),
    "in a checkpoint": lambda x, p: checkpoint(lambda x, p: x.transpose(0, 1) * p[:, None], x, p, use_reentrant=True),
    "in a loss": lambda x, p: functional.l1_loss(p[:, None].expand(-1, len(x), -1), x.transpose(0, 1)),
}


def data():
    generator = torch.Generator().manual_seed(1)
    return torch.randn(BATCH, TIME, WIDTH, generator=generator), torch.randn(BATCH, WIDTH, generator=generator)


def assert_refused(model, run):
    with pytest.raises(RuntimeError, match=r'with split="any", the gradient of parameter \d+ \(\w+\.\w+.*"fixed"'):
        gradients_for(model, lambda _: run().sum(), [1])
    assert all(x.grad is None for x in model.parameters())


@pytest.mark.parametrize("meeting", MEETINGS)
@pytest.mark.parametrize("positions", POSITIONS)
def test_however_it_is_made_and_meets_them(positions, meeting):
    model = Model(lambda self, x, _: MEETINGS[meeting](x, POSITIONS[positions](self)))
    x, _ = data()
    assert_refused(model, lambda: model(x))


def time_first(positions):
    return lambda self, x, _: self.first(x).transpose(0, 1) + positions(self)[:, None]


@pytest.mark.parametrize("positions", ["a table", "a buffer", "an attribute", "sinusoids"])
@pytest.mark.parametrize("call", ["forward", "with a setting", "in a checkpoint"])
def test_however_the_model_is_called(call, positions):
    model = Model(time_first(POSITIONS[positions]))
    x, _ = data()
    calls = {
        "forward": lambda: model.forward(x),
        "with a setting": lambda: model(x, "a setting"),
        "in a checkpoint": lambda: checkpoint(model, x, use_reentrant=False),
    }
    assert_refused(model, calls[call])


@pytest.mark.parametrize("meeting", ["time first", "in einsum", "in a loop"])
def test_layers_that_no_model_holds(meeting):
    model = Model(None)
    x, _ = data()
    assert_refused(model, lambda: MEETINGS[meeting](x, model.project(model.table(torch.arange(TIME)))))


def test_a_table_from_numpy():
    model = Model(time_first(lambda self: self.project(torch.from_numpy(np.eye(TIME, WIDTH, dtype=np.float32)))))
    x, _ = data()
    assert_refused(model, lambda: model(x))


@pytest.mark.parametrize("size", [1, 2])
def test_a_tables_rows_in_a_loop(size):
    def function(self, x, _):
        positions = self.table(torch.arange(TIME))
        return torch.cat([self.first(some) + positions[:TIME] for some in x.split(size)])

    model = Model(function)
    x, _ = data()
    assert_refused(model, lambda: model(x))


def _masked_attention(x, rows, table):
    return functional.scaled_dot_product_attention(x, x, x, torch.where(rows[..., :TIME] > -1, table, -9.0))


@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize("together", [False, True])
def test_a_table_of_biases_that_a_loop_masks(together, layers):
    def function(self, x, _):
        table = self.table(torch.arange(TIME))[None, :, :TIME]
        rows = x
        for _ in range(layers):
            x = self.first(x)
            if together:
                masks = torch.cat([torch.where(row[:, :TIME] > -1, table, -9.0) for row in rows])
                x = functional.scaled_dot_product_attention(x, x, x, masks)
            else:
                x = torch.cat([_masked_attention(*each, table) for each in zip(x.split(1), rows.split(1), strict=True)])
        return x

    model = Model(function)
    x, _ = data()
    assert_refused(model, lambda: model(x))


def _biases_masked_in_each_layer(self, x, _):
    table = self.table(torch.arange(TIME))[None, :, :TIME]
    return _masked_attention(self.project(_masked_attention(self.first(x), x, table)), x, table)


def _cross_attention(self, x, _):
    latents = self.norm(self.latents.expand(len(x), -1, -1))
    latents = latents + self.attention(latents, latents, latents, need_weights=False)[0]
    return latents + self.attention(latents, x, x)[0]


def _hand_written_cell(self, x, _):
    state = torch.zeros(len(x), WIDTH)
    for step in x.unbind(1):
        gate, new = self.project(state).chunk(2, -1)
        state = torch.cat([(gate + step[:, :2]).sigmoid(), (new * step[:, 2:]).tanh()], -1)
    return state


def _table_in_each_layer(self, x, _):
    positions = self.table(torch.arange(TIME))
    return self.project(self.first(x + positions) + positions) + positions


def _expanded_first(self, x, _):
    positions = self.project(self.table(torch.arange(TIME)).expand(len(x), -1, -1))
    return torch.einsum("btd,btd->bt", positions, x) + (positions + x).sum(-1)


COVERED = {
    "conditioning": lambda self, x, condition: self.first(x) * self.project(condition)[:, None],
    "latents that each example has": _cross_attention,
    "a state that starts at zero": _hand_written_cell,
    "a table in each layer": _table_in_each_layer,
    "biases that each layer masks": _biases_masked_in_each_layer,
    "a table, time first": time_first(lambda self: self.table(torch.arange(TIME))),
    "the way out": _expanded_first,
    "a constant for each example": lambda self, x, condition: condition + self.project(torch.ones(len(x), WIDTH)),
}


@pytest.mark.parametrize("name", COVERED)
def test_what_only_looks_shared(name):
    model = Model(COVERED[name])
    x, condition = data()
    assert_any_split(model, lambda examples: model(x[examples], condition[examples]).square().sum(), SPLITS, 1e-4)


def test_examples_that_are_made_of_constants():
    model = Model(COVERED["conditioning"])
    x, _ = data()

    def loss_of(examples):
        condition = torch.arange(BATCH * WIDTH).view(BATCH, WIDTH) / 8
        return model(x[examples], condition[examples]).square().sum()

    assert_any_split(model, loss_of, SPLITS, 1e-4)


def test_one_layer_on_made_up_examples():
    model = nn.Sequential(nn.Linear(WIDTH, 8), nn.Tanh(), nn.Linear(8, WIDTH))
    _, targets = data()

    def loss_of(examples):
        x = torch.arange(BATCH * WIDTH).view(BATCH, WIDTH) / 8
        return functional.mse_loss(model(x[examples]), targets[examples], reduction="sum")

    assert_any_split(model, loss_of, SPLITS, 1e-4)


class Batch:
    def __init__(self, values):
        self.values = values


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [(Batch, lambda batch: batch.values), (torch.Tensor.tolist, torch.tensor), (torch.Tensor.numpy, torch.from_numpy)],
)
def test_examples_that_come_in_another_form(wrap, unwrap):
    model = Model(lambda self, x, condition: x * self.project(unwrap(condition))[:, None])
    x, condition = data()
    assert_any_split(model, lambda examples: model(x[examples], wrap(condition[examples])).sum(), SPLITS, 1e-4)
