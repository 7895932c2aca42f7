"""A recurrent step has a backward pass of its own. Autograd, following the cell's operators, is its oracle."""

from functools import partial

import pytest
import torch
from oracles.bits import assert_same_bits
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from lastbit._torch.mode.operators.recurrent import steps

LAYERS = {
    "LSTM": nn.LSTM,
    "projected": partial(nn.LSTM, proj_size=3, bias=False),
    "GRU": nn.GRU,
    "tanh": nn.RNN,
    "ReLU": partial(nn.RNN, nonlinearity="relu", bias=False),
}


def results(kind, dtype, autocast, order):
    """The layer runs twice, so that each weight's gradient has terms from both calls."""
    torch.manual_seed(0)
    layer = LAYERS[kind](5, 7, bidirectional=True).to(dtype)
    x = torch.randn(4, 3, 5).to(dtype).requires_grad_()
    leaves = [x, *layer.parameters()]
    with torch.autocast("cpu", enabled=autocast):
        packed, state = layer(pack_padded_sequence(x, [4, 2, 3], enforce_sorted=False))
        outputs = [packed.data, layer(x, state)[0]]
    loss = sum((y * y * torch.randn_like(y)).sum() for y in outputs)
    gradients = torch.autograd.grad(loss, leaves, create_graph=order == 2)
    if order == 2:
        gradients += torch.autograd.grad(sum(each.square().sum() for each in gradients), leaves)
    return [each.detach() for each in (*outputs, *gradients)]


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("kind", "dtype", "autocast", "order"),
    [
        *((kind, torch.float32, False, order) for kind in LAYERS for order in (1, 2)),
        *((kind, torch.bfloat16, False, order) for kind in ("LSTM", "GRU") for order in (1, 2)),
        ("tanh", torch.bfloat16, False, 2),
        ("GRU", torch.float32, True, 1),
    ],
)
def test_results_and_derivatives(mode, monkeypatch, kind, dtype, autocast, order):
    found = results(kind, dtype, autocast, order)
    monkeypatch.setattr(steps, "is_followed", lambda tensors: True)
    for x, expected in zip(found, results(kind, dtype, autocast, order), strict=True):
        assert_same_bits(x, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("threads", ["1", "2"])
def test_a_packed_weight_serves_each_step_and_no_later_pass(mode, monkeypatch, dtype, threads):
    """The weight takes several panels, and several pieces of each sum."""

    def two_passes():
        torch.manual_seed(0)
        layer = nn.GRU(3, 300).to(dtype)
        out, _ = layer(torch.randn(5, 20, 3).to(dtype))
        first = torch.autograd.grad(out, list(layer.parameters()), torch.randn_like(out), retain_graph=True)
        layer.weight_hh_l0.data.neg_()
        return [out.detach(), *first, *torch.autograd.grad(out, list(layer.parameters()), torch.randn_like(out))]

    monkeypatch.setenv("LASTBIT_NUM_THREADS", threads)
    found = two_passes()
    monkeypatch.setattr(steps, "is_followed", lambda tensors: True)
    for x, expected in zip(found, two_passes(), strict=True):
        assert_same_bits(x, expected)


def test_a_state_of_any_layout(mode):
    """The kernel reads rows where they lie, and any other layout is cut up and joined again."""
    cell, x = nn.LSTMCell(5, 7), torch.randn(3, 5)
    state = [part.T for part in torch.randn(2, 7, 3)]
    for found, expected in zip(cell(x, state), cell(x, [part.contiguous() for part in state]), strict=True):
        assert_same_bits(found.detach(), expected.detach())
