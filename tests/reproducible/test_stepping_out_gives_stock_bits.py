"""`reproducible(enabled=False)` is stock torch, with its threads, its workers and its backward pass."""

import asyncio
import itertools
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from reproducible.probes import Probes, X, bare, inside, restored
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

import lastbit as lb
from lastbit.torch import disable, enable, reproducible


def stock():
    return reproducible(enabled=False)


@pytest.fixture(params=["block", "process"])
def switched_on(request):
    if request.param == "block":
        with reproducible():
            yield
    else:
        enable()
        yield
        disable()
    assert restored()


def training():
    """Random numbers, a fused fast path, an operator that is refused, and formulas that any dispatch mode changes."""
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    x = torch.randn(2, 5, 16, requires_grad=True)
    (layer(x).cumprod(1).sum() + x.prod(2).sum()).backward()
    with torch.no_grad():
        fused = layer.eval()(x)
    return lb.fingerprint([x.grad, [p.grad for p in layer.parameters()], fused, torch.special.bessel_j0(fused)])


STOCK_TRAINING = training()


def test_it_gives_stock_bits(switched_on):
    with stock():
        assert bare() and training() == STOCK_TRAINING
    assert inside() and torch.backends.mha.get_fastpath_enabled() is False


def test_it_changes_nothing_outside_the_mode():
    with stock() as block:
        assert restored() and training() == STOCK_TRAINING
    assert restored() and repr(block) == "reproducible(enabled=False)"
    with pytest.raises(TypeError, match="enabled is 0"):
        reproducible(enabled=0)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("sides", [(True, False, True), (False, True, False), (True, False, False)])
def test_the_innermost_block_counts_in_any_order_of_leaving(sides, order):
    blocks = {place: reproducible(enabled=side).__enter__() for place, side in enumerate(sides)}
    for place in order:
        assert inside() if sides[max(blocks)] else bare()
        blocks.pop(place).__exit__(None, None, None)
    assert restored()


def test_it_decorates(switched_on):
    @stock()
    def items():
        yield bare()
        yield bare()

    assert stock()(bare)() and [(item, inside()) for item in items()] == [(True, True)] * 2


def test_other_modes_keep_their_places(switched_on):
    with FlopCounterMode(display=False) as counter:
        with stock():
            assert (X[None] @ torch.ones(3, 1)).item() == 0
        assert (X[None] @ torch.ones(3, 1)).item() == 1
    assert counter.get_total_flops() == 12 and inside()


def test_compiled_functions_are_compiled_again(switched_on):
    graphs = []
    compiled = torch.compile(lambda x: x.sum(), backend=lambda graph, _: graphs.append(graph) or graph)
    assert compiled(X) == 1 and not graphs
    with stock():
        assert compiled(X) == 0 and len(graphs) == 1
    assert compiled(X) == 1
    torch.compiler.reset()


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(context, w):
        return w * X

    @staticmethod
    def backward(context, gradient):
        return (gradient * X).sum()[None]


RECORDINGS = {
    "plain": lambda w: w * X,
    "function": Scale.apply,
    "view": lambda w: torch.zeros(4)[1:].add_(w * X),
    "checkpoint": lambda w: checkpoint(lambda w: w * X.sum(), w, use_reentrant=False),
    "reentrant": lambda w: checkpoint(lambda w: w * X, w, use_reentrant=True),
}


@pytest.mark.parametrize("caller", [nullcontext, stock])
@pytest.mark.parametrize("record", RECORDINGS.values(), ids=RECORDINGS)
def test_each_node_is_differentiated_on_the_side_that_recorded_it(switched_on, record, caller):
    """Each gradient is the sum of X."""
    before, outside, after = (torch.ones(1, requires_grad=True) for _ in range(3))
    total = record(before).sum()
    with stock():
        total = total + record(outside).sum()
    total = total + record(after).sum()
    with caller():
        total.backward()
    assert [before.grad, outside.grad, after.grad] == [1, 0, 1] and inside()


def test_a_graph_of_stock_nodes_alone(switched_on):
    x = torch.linspace(1, 3, 50, requires_grad=True)
    with stock():
        y = torch.special.i1(x).prod() + F.gelu(x).sum()
        (expected,) = torch.autograd.grad(y, x, retain_graph=True)
        _, pull_back = torch.func.vjp(lambda w: w * X, torch.ones(1))
    assert torch.equal(torch.autograd.grad(y, x)[0], expected)
    assert pull_back(torch.ones(3))[0] == 0 and inside()


def test_transforms_stay_in_the_mode_beside_stock_nodes(switched_on):
    with stock():
        torch.ones(1, requires_grad=True).sin().cos()
    assert torch.func.grad(lambda w: (w * X).sum())(torch.ones(1)) == 1


def test_its_threads_follow_it_and_others_do_not(switched_on):
    requests, answers = queue.SimpleQueue(), queue.SimpleQueue()

    def serve():
        while probe := requests.get():
            answers.put(probe())

    def ask(probe):
        requests.put(probe)
        return answers.get(timeout=60)

    with ThreadPoolExecutor(1) as pool:
        proceed = threading.Event()
        older = pool.submit(lambda: proceed.wait() and inside())
        with stock():
            proceed.set()
            assert older.result() and pool.submit(bare).result() and asyncio.run(asyncio.to_thread(bare))
            thread = threading.Thread(target=serve, daemon=True)
            thread.start()
            assert ask(bare)
        assert ask(inside) and pool.submit(inside).result()
    requests.put(None)
    thread.join()


def test_its_loaders_workers_follow_it(switched_on):
    loader = DataLoader(Probes(), batch_size=None, num_workers=1, persistent_workers=True)
    with stock():
        assert list(loader) == [False, False]
    assert list(loader) == [True, True]


def test_numpy_steps_out_too_and_so_does_a_backward_pass_that_uses_it():
    seen = []

    class Noting(torch.autograd.Function):
        @staticmethod
        def forward(context, w):
            return w.clone()

        @staticmethod
        def backward(context, gradient):
            seen.append(np.exp(values))
            return gradient

    values = np.arange(1, 2000, dtype=np.float32) / 64
    usual, exact = np.exp(values), lb.math.exp(values)
    enable()
    try:
        y = Noting.apply(torch.ones(1, requires_grad=True))
        with stock(), ThreadPoolExecutor(1) as pool:
            y = Noting.apply(y)
            seen += [np.exp(values), pool.submit(np.exp, values).result()]
        y.backward()
        seen.append(np.exp(values))
    finally:
        disable()
    assert np.array_equal([*seen, np.exp(values)], [usual, usual, usual, exact, exact, usual])
