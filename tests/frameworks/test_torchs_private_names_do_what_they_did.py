"""Each private name in the torch adapter's compat.py gives both of its answers."""

import sys

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from lastbit._frameworks import tracing
from lastbit._frameworks.torch import compat

X = torch.ones(2)


def inside(transform, question):
    """What `question(x)` says inside a transformed function."""
    answers = []
    transform(lambda x: (answers.append(question(x)), x + 1)[1])(X)
    return answers[0]


def test_questions_about_a_tensor():
    x = X.clone().requires_grad_()
    zero = torch.autograd.grad(x.sgn().sum(), x)[0]
    assert [compat.is_zero_tensor(t) for t in (zero, X)] == [True, False]
    assert [compat.is_view(t) for t in (X[0], X)] == [True, False]
    assert [compat.is_fake(t) for t in (FakeTensorMode().from_tensor(X), X)] == [True, False]
    assert (inside(torch.vmap, compat.is_functorch_wrapper), compat.is_functorch_wrapper(X)) == (True, False)
    assert (inside(torch.func.functionalize, compat.is_functional), compat.is_functional(X)) == (True, False)
    assert isinstance((x * 2).grad_fn.next_functions[0][0], compat.AccumulateGrad)


def test_questions_about_the_mode():
    assert not (compat.in_functorch() or compat.in_forward_mode() or compat.compiling() or compat.dispatch_mode_count())
    assert inside(torch.vmap, lambda _: compat.in_functorch())
    for transform in (make_fx, lambda f: make_fx(f, pre_dispatch=True)):
        assert inside(transform, lambda _: compat.recording())
    with FakeTensorMode():
        assert (compat.compiling(), compat.recording()) == (True, False)
    with FlopCounterMode(display=False):
        assert (compat.dispatch_mode_count(), compat.compiling()) == (1, False)


def test_adding_to_many_tensors():
    compat.add_to_each(tensors := [torch.zeros(()), torch.ones(())], torch.ones(()), alpha=1)
    assert tensors == [1, 2]


def test_contexts():
    class Tagged(torch.Tensor):
        pass

    with forward_ad.dual_level(), compat.set_forward_mode(False):
        assert compat.in_forward_mode()
        assert forward_ad.unpack_dual(forward_ad.make_dual(X, X) * 2).tangent is None
    x, tagged = X.clone().requires_grad_(), X.as_subclass(Tagged)
    with compat.below_autograd():
        assert not (x * 2).requires_grad
    with compat.without_torch_function():
        assert type(tagged + 1) is torch.Tensor


def test_dynamos_frame_hook_is_seen_after_a_graph_break():
    assert not tracing._watched_by_dynamo()
    hooks = sys.modules["torch._C._dynamo.eval_frame"]
    before = hooks.set_eval_frame(lambda *_: torch._dynamo.types.ConvertFrameReturn())
    try:
        seen = tracing._watched_by_dynamo()
    finally:
        hooks.set_eval_frame(before)
    assert seen
