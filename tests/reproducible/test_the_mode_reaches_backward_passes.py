"""The backward pass of what the mode recorded is in it, whenever and wherever that runs. Any other is not."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from oracles.bits import assert_same_bits
from reproducible import models
from reproducible.probes import X, inside, restored
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import lastbit as lb
from lastbit._torch.mode import recorder
from lastbit.torch import reproducible

DATA = torch.randn(40, 40, generator=torch.Generator().manual_seed(0))


def one():
    return torch.ones(1, requires_grad=True)


def spread(w):
    """Its gradient is X's sum, if X comes from above."""
    return w.expand(3)


def on_a_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


class Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx, w):
        return w.repeat(3)

    @staticmethod
    def backward(ctx, gradient):
        return gradient.sum(0, keepdim=True)


def into_a_view(w):
    y = torch.zeros(2, 3)
    y[0].add_(w)
    return y[0]


def stale_view(w):
    base = w.clone()
    view = base.expand(3)
    base.mul_(1)
    return view + 0


def under_another_mode(w):
    with FlopCounterMode(display=False):
        return spread(w)


@pytest.mark.parametrize(
    "forward",
    [
        spread,
        lambda w: w + torch.zeros(3),
        lambda w: torch.ones(3).mul_(w),
        lambda w: torch._foreach_mul([torch.ones(3)] * 2, [w, w])[0],
        lambda w: checkpoint(spread, w, use_reentrant=True),
        Spread.apply,
        into_a_view,
        stale_view,
        under_another_mode,
    ],
)
def test_each_kind_of_step_keeps_its_side(forward):
    ours, theirs = one(), one()
    before = forward(theirs)
    with reproducible():
        y = forward(ours)
    after = forward(theirs)
    for result in (before, y, after):
        result.backward(X)
    assert (ours.grad, theirs.grad) == (1, 0) and restored()


@pytest.mark.parametrize(
    "backward",
    [
        lambda y, w: torch.autograd.grad(y, w, X)[0],
        lambda y, w: torch.autograd.grad(y, w, X[None], is_grads_batched=True)[0],
        lambda y, w: torch.autograd.grad([torch.autograd.graph.get_gradient_edge(y)], w, [X])[0],
        lambda y, w: (y * X).sum().backward(inputs=[w]) or w.grad,
        lambda y, w: on_a_new_thread(lambda: y.backward(X)) or w.grad,
        lambda y, w: torch.compile(lambda: (y * X).sum().backward(), backend="eager")() or w.grad,
        lambda y, w: torch.autograd.Variable._execution_engine.run_backward((y,), (X,), False, False, (w,))[0],
    ],
)
def test_each_way_to_start_a_pass(backward):
    w = one()
    y = reproducible()(spread)(w)
    assert backward(y, w) == 1 and restored()


def test_threads_whose_nodes_have_the_same_numbers_are_told_apart():
    ours, theirs = one(), one()
    outside = on_a_new_thread(lambda: spread(theirs))
    within = on_a_new_thread(reproducible()(lambda: spread(ours)))
    assert outside.grad_fn._sequence_nr() == within.grad_fn._sequence_nr()
    (outside + within).backward(X)
    assert (ours.grad, theirs.grad) == (1, 0)


def test_an_older_thread_takes_the_last_result_while_the_block_is_open():
    w, results, ready = one(), [], threading.Event()
    thread = threading.Thread(target=lambda: ready.wait(60) and results.pop().backward(X))
    thread.start()
    with reproducible():
        results.append(spread(w))
        ready.set()
        thread.join()
    assert w.grad == 1


def test_the_outside_of_a_mixed_graph_is_stock_torch():
    """The mode refuses `zeta`, and torch has another formula for `cumprod` under any dispatch mode."""

    def first(x):
        return torch.special.zeta(2, x.cumprod(1).abs() + 1)

    def run(whole):
        x = DATA.clone().requires_grad_()
        start = first(x)
        middle = start if whole else start.detach().requires_grad_()
        with reproducible():
            y = F.gelu(middle @ middle.T / 100)
        end = y if whole else y.detach().requires_grad_()
        first(end.cos()).sum().backward()
        if not whole:
            reproducible()(y.backward)(end.grad)
            start.backward(middle.grad)
        return x.grad

    assert_same_bits(run(True), run(False))


def test_hooks_go_with_their_tensors():
    seen, ours, theirs = {}, one(), one()

    def note(name, *_):
        seen[name] = inside()

    def note_at_the_end(_):
        torch.autograd.Variable._execution_engine.queue_callback(partial(note, "end"))

    before = theirs * 2
    with reproducible():
        within = before * ours
    after = within * 2
    for name, tensor in {"theirs": theirs, "before": before, "ours": ours, "within": within, "after": after}.items():
        tensor.register_hook(partial(note, name))
    ours.register_post_accumulate_grad_hook(partial(note, "accumulated"))
    within.register_hook(note_at_the_end)
    after.backward()
    assert {name for name in seen if seen[name]} == {"ours", "within", "accumulated", "end"} and len(seen) == 7


def layer(x):
    y = F.dropout(F.gelu(x @ x.T), 0.25)[None]
    return F.scaled_dot_product_attention(y, y, y).tanh()


def keeping_products():
    def policy(context, operator, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if "mm" in str(operator) else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


@pytest.mark.parametrize(
    "settings",
    [{"use_reentrant": True}, {"use_reentrant": False}, {"use_reentrant": False, "context_fn": keeping_products}],
)
def test_a_checkpoint_is_recomputed_in_the_mode(settings):
    early, late = DATA.clone().requires_grad_(), DATA.clone().requires_grad_()
    with reproducible():
        torch.manual_seed(0)
        checkpoint(layer, early, **settings).backward(DATA[None])
        torch.manual_seed(0)
        y = checkpoint(layer, late, **settings)
    y.backward(DATA[None])
    assert_same_bits(late.grad, early.grad)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_around_a_block_is_recomputed_outside_it(reentrant):
    def function(x):
        return reproducible()(layer)(F.gelu(F.dropout(x, 0.25)))

    found = []
    for run in (function, partial(checkpoint, function, use_reentrant=reentrant)):
        torch.manual_seed(0)
        x = DATA.clone().requires_grad_()
        run(x).backward(DATA[None])
        found.append(x.grad)
    assert_same_bits(*found)


def test_second_derivatives():
    def run(context):
        x = DATA.clone().requires_grad_()
        with reproducible():
            torch.manual_seed(0)
            y = layer(x)
        with context:
            (first,) = torch.autograd.grad(y, x, DATA[None], create_graph=True)
            first.backward(DATA)
        return x.grad

    assert_same_bits(run(nullcontext()), run(reproducible()))


def test_second_derivatives_of_the_outside_stay_outside():
    w, gradient = one(), torch.ones(1, requires_grad=True)
    y = (reproducible()(torch.mul)(w, w) * X).sum(0, keepdim=True)
    (first,) = torch.autograd.grad(y, w, gradient, create_graph=True)
    assert first == 0 and torch.autograd.grad(first, gradient)[0] == 0


def test_the_function_that_vjp_returns():
    theirs = torch.func.vjp(spread, one())[1]
    with reproducible():
        ours = torch.func.vjp(spread, one())[1]
    assert (ours(X)[0], theirs(X)[0]) == (1, 0) and restored()


def test_a_tensor_subclass():
    w = TwoTensor(torch.ones(1), torch.ones(1)).requires_grad_()
    reproducible()(spread)(w).backward(TwoTensor(X, X))
    assert w.grad.a == w.grad.b == 1


def test_each_step_keeps_its_blocks_strictness():
    x = X.clone().requires_grad_()
    with reproducible(), reproducible(strict=False) as lenient:
        y = torch.polygamma(1, x * 0 + 1)  # whose derivative is not covered
    with pytest.warns(RuntimeWarning, match="polygamma"):
        reproducible()(torch.sum)(y).backward()
    assert "aten.polygamma.default of an order above 1" in lenient.uncovered
    with reproducible():
        y = x * 2
    y.register_hook(torch.special.bessel_j0)
    with pytest.raises(NotImplementedError, match="bessel_j0"):
        y.backward(X)
    assert restored()


@pytest.mark.parametrize("autocast", [False, True])
def test_a_language_models_gradients(autocast):
    def run(context):
        with reproducible():
            torch.manual_seed(0)
            model, ids = models.llama(), torch.randint(models.WORDS, (2, 9))
            with torch.autocast("cpu", enabled=autocast):
                loss = model(ids, labels=ids).loss
        with context:
            (loss / 4).backward()
        return lb.fingerprint([parameter.grad for parameter in model.parameters()])

    assert run(nullcontext()) == run(reproducible())


def test_nothing_outlives_its_graph():
    gc.collect()
    before = len(recorder.MARKING)
    with reproducible():
        y = spread(one())
    result = weakref.ref(y)
    assert len(recorder.MARKING) == before + 1
    y.backward(X)
    del y
    assert result() is None and len(recorder.MARKING) == before
