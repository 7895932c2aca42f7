"""`exact_gradients` keeps its sums on the device."""

import pytest
import torch
from sampling import one_in
from scale.terms import DTYPES, awkward_terms, exactly, feed
from splits.common import fractions, nearest, spread

import lastbit.torch as lt
from lastbit._torch.gradients.sums import Sums


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_sums_of_any_values(gpu, dtype):
    terms = awkward_terms(3, gpu.size(1300, 20_003), dtype, 1)
    weights = gpu.move(terms[0]).requires_grad_()
    lt.exact_gradients([weights])
    with gpu.engine():
        for term in terms:
            feed(weights, term.to(gpu.device))
    assert gpu.launches
    assert weights.grad.device.type == gpu.device
    gpu.same(weights.grad, exactly(terms))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_ranks_sums_merge_and_divide(gpu, dtype):
    terms = awkward_terms(4, gpu.size(256, 20_003), dtype)
    halves = [Sums(terms[0].clone()), Sums(terms[2].clone())]
    for half, term in zip(halves, terms[1::2], strict=True):
        half.add(Sums(term))
    with gpu.engine():
        first, second = (half.to(torch.device(gpu.device)) for half in halves)
        first.add(second)
        first.round_into(first.high, 3)
    assert gpu.launches
    gpu.same(first.high, exactly(terms, 3))


@pytest.mark.parametrize("written", [False, True])
def test_a_write_that_torch_does_not_count_is_noticed(gpu, written):
    weights = torch.zeros(17_000, dtype=torch.bfloat16, device=gpu.device, requires_grad=True)
    lt.exact_gradients([weights])
    with gpu.engine(), pytest.MonkeyPatch.context() as patch:
        if not gpu.real:  # only the checksum needs so many elements
            patch.setattr("lastbit._engines.gpu.elementwise._ROWS", 4096)
        for value in (256, 1):
            feed(weights, torch.full_like(weights, value))
        weights.grad.data[-1] *= 1 + written
        feed(weights, torch.ones_like(weights))
    assert weights.grad[0] == (256 if written else 258)


@pytest.mark.parametrize("dtype", one_in(3, DTYPES[:3]), ids=str)
@pytest.mark.parametrize("examples", one_in(2, [pytest.param(1, id="as operands"), pytest.param(40, id="as sums")]))
def test_any_split(gpu, dtype, examples):
    torch.manual_seed(0)
    x, gradient = spread(2, 2, examples, 8, dtype=dtype, binades=6 if dtype is torch.float16 else 60)
    model = torch.nn.Linear(8, 8).to(gpu.device, dtype)
    lt.exact_gradients(model.parameters(), split="any")
    with gpu.engine(), lt.reproducible():
        for inputs, term in zip(x, gradient, strict=True):
            model(inputs.to(gpu.device)).backward(term.to(gpu.device))
        found = [each.grad for each in model.parameters()]
    assert {each.device.type for each in found} == {gpu.device}
    terms = fractions(gradient.flatten(0, 1))
    gpu.same(found[0], nearest(terms.T @ fractions(x.flatten(0, 1)), dtype))
    gpu.same(found[1], nearest(terms.sum(0), dtype))
