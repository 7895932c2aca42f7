"""With `split="any"`, `.grad` is worked out when it is read, and nothing shows that."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from oracles.bits import assert_same_bits
from splits.common import fractions, nearest, spread
from torch import nn

import lastbit.torch as lt

DTYPE = torch.bfloat16


class Run:
    """A linear layer, and the exact gradient of its weight."""

    def __init__(self, width=24):
        torch.manual_seed(0)
        self.model = nn.Linear(width, width, bias=False, dtype=DTYPE)
        self.weight = self.model.weight
        self.gradients = lt.exact_gradients(self.model.parameters(), split="any")
        self.exact = 0

    def backward(self, passes=1):
        for _ in range(passes):
            x, gradient = spread(2, 2, self.model.in_features, dtype=DTYPE)
            self.exact = self.exact + fractions(gradient).T @ fractions(x)
            with lt.reproducible():
                self.model(x).backward(gradient)
            x.zero_(), gradient.zero_()  # as a loader that reuses its buffers would

    def check(self, gradient=None):
        assert_same_bits(self.weight.grad if gradient is None else gradient, nearest(self.exact, DTYPE))


def test_reading_it_changes_no_later_sum():
    run = Run()
    for _ in range(3):
        run.backward()
        run.check()
    assert type(run.weight.grad) is torch.Tensor
    assert type(run.weight) is nn.Parameter


@pytest.mark.parametrize("alias", [lambda x: x, lambda x: x[:], lambda x: x.data], ids=["itself", "view", "data"])
def test_a_reference_to_it_follows_later_passes(alias):
    run = Run()
    run.backward()
    held = alias(run.weight.grad)
    run.backward(2)
    run.check(held)


def test_it_is_not_worked_out_until_it_is_read():
    run = Run()
    for _ in range(2):
        run.backward(2)
        unread = torch._C.TensorBase.grad.__get__(run.weight).clone()
        assert not torch.equal(unread, run.weight.grad)
        run.model.zero_grad(set_to_none=False)


WRITES = {
    "to None": lambda x: setattr(x, "grad", None),
    "del": lambda x: delattr(x, "grad"),
    "zero_": lambda x: x.grad.zero_(),
    "data": lambda x: x.grad.data.mul_(3),
    "assignment": lambda x: setattr(x, "grad", torch.ones_like(x)),
    "clipping": lambda x: nn.utils.clip_grad_norm_([x], 0.1),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_starts_the_sum_again(write):
    run = Run()
    run.backward(2)
    WRITES[write](run.weight)
    run.exact = 0 if run.weight.grad is None else fractions(run.weight.grad)
    run.backward(2)
    run.check()


def test_hooks_see_a_term_and_the_sum():
    run = Run()
    seen = []
    run.weight.register_hook(
        lambda gradient: seen.append((gradient.float().clone(), gradient.tolist(), repr(gradient)))
    )
    run.backward()
    run.check(seen[0][0].clone().to(DTYPE))
    run.check(torch.tensor(seen[0][1], dtype=DTYPE))
    assert seen[0][2] == repr(run.weight.grad)
    run.weight.register_post_accumulate_grad_hook(lambda x: run.check(x.grad))
    run.backward(2)


@pytest.mark.parametrize("make", [lt.AdamW, torch.optim.AdamW, lambda x: torch.optim.SGD(x, 0.1, foreach=True)])
def test_an_optimizer_sees_it(make):
    run = Run()
    twin = copy.deepcopy(run.model)
    run.backward(2)
    twin.weight.grad = nearest(run.exact, DTYPE)
    for model in (run.model, twin):
        torch.manual_seed(0)
        make(model.parameters()).step()
    assert_same_bits(run.weight, twin.weight)


def test_autograd_grad_and_copies_of_the_model_are_as_usual():
    run = Run()
    run.backward()
    x = torch.ones(2, 24, dtype=DTYPE)
    [gradient] = torch.autograd.grad(run.model(x).sum(), run.weight)
    twin = pickle.loads(pickle.dumps(run.model))
    twin(x).sum().backward()
    assert type(gradient) is torch.Tensor
    assert torch.equal(gradient, twin.weight.grad)
    run.check()


def test_remove_leaves_the_sum():
    run = Run()
    run.backward(2)
    run.gradients.remove()
    run.check()
    run.model(torch.ones(2, 24, dtype=DTYPE)).sum().backward()
    run.check((nearest(run.exact, DTYPE) + 2 == run.weight.grad) * nearest(run.exact, DTYPE))


def test_memory_is_bounded_and_is_given_back():
    run = Run(width=32)
    [accumulator] = run.gradients._accumulators.values()
    for _ in range(12):
        run.backward(8)
        assert accumulator.budget.taken <= 32 * run.weight.numel()
    run.check()
    total = weakref.ref(accumulator._total)
    run.model.zero_grad()
    assert total() is None
    assert accumulator.budget.taken == 0
    run.backward()
    weight = weakref.ref(run.weight)
    del run, accumulator
    gc.collect()
    assert weight() is None
