"""What plain bfloat16 rounds away survives in lastbit.torch."""

from fractions import Fraction

import pytest
import torch

import lastbit as lb
import lastbit.torch as lt

BF16 = torch.bfloat16


def mean(x):
    return x.double().mean().item()


def steps(optimizer, weights, gradient, count):
    weights.grad = torch.full_like(weights, gradient)
    for _ in range(count):
        optimizer.step()


def test_it_reaches_float32s_loss_where_bfloat16_stalls(stalling):
    start, x, y, loss = stalling

    def final(dtype, optimizer, **arguments):
        weights = [torch.tensor(w, dtype=dtype, requires_grad=True) for w in start]
        inputs, targets = torch.tensor(x, dtype=dtype).split(64), torch.tensor(y).split(64)
        optimizer = optimizer(weights, 5e-5, **arguments)
        for step in range(1008):
            optimizer.zero_grad()
            (torch.tanh(inputs[step % 16] @ weights[0]) @ weights[1] - targets[step % 16]).square().mean().backward()
            optimizer.step()
        return loss([w.detach().float() for w in weights])

    wide = final(torch.float32, torch.optim.AdamW)
    assert final(BF16, torch.optim.AdamW) > 4 * wide
    assert final(BF16, lt.AdamW) < 1.5 * wide


@pytest.mark.parametrize("rounding", ["stochastic", "kahan"])
def test_weights_decay_and_the_second_moment_falls(rounding):
    weights = torch.ones(4000, dtype=BF16)
    steps(lt.AdamW([weights], 1e-3, weight_decay=0.1, rounding=rounding), weights, 0, 1000)
    assert mean(weights) == pytest.approx(0.9048, abs=0.002)
    optimizer = lt.AdamW([weights], rounding=rounding)
    steps(optimizer, weights, 1, 1000)
    assert mean(optimizer.state[weights]["exp_avg_sq"]) == pytest.approx(0.632, abs=0.002)
    steps(optimizer, weights, 0.01, 2000)
    assert mean(optimizer.state[weights]["exp_avg_sq"]) == pytest.approx(0.0856, abs=0.001)


def test_sharing_noise_between_a_weight_and_its_state_adds_no_drift():
    narrow, wide = torch.ones(1 << 16, dtype=BF16), torch.ones(1)
    for weights in (narrow, wide):
        optimizer = lt.AdamW([weights], 1e-3)
        for gradient in (1.0, -0.375, 0.625) * 5:
            steps(optimizer, weights, gradient, 20)
    error = narrow.double().std().item() / 256
    assert abs(mean(narrow) - mean(wide)) < 4 * error < 0.005 * (1 - mean(wide))


def test_float16_does_not_underflow():
    weights = torch.ones(3, dtype=torch.float16)
    weights.grad = torch.tensor([0, 1e-3, 1], dtype=torch.float16)
    lt.AdamW([weights]).step()
    assert weights.tolist() == pytest.approx([1, 0.999, 0.999], abs=5e-4)


def test_centered_rmsprop_keeps_a_positive_variance():
    weights = torch.ones(1000, dtype=BF16)
    steps(lt.RMSprop([weights], centered=True), weights, 0.3, 600)
    assert weights.isfinite().all()


def test_a_float32_gradient_is_not_rounded_first():
    weights = torch.zeros(1000, dtype=BF16, requires_grad=True)
    weights.grad_dtype = torch.float32
    weights.grad = torch.full((1000,), 1 + 2**-9)
    lt.SGD([weights], lr=1).step()
    assert mean(weights) == pytest.approx(-1 - 2**-9, abs=2**-11)


@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32])
def test_in_place_helpers_round_as_stochastic_cast(dtype):
    generator = torch.Generator().manual_seed(0)
    target, other = torch.randn(40, 30, generator=generator).to(dtype).t(), torch.randn(40, generator=generator)
    exact = target.float() - other / 4
    expected = lb.stochastic_cast(exact, dtype, (3, 4))
    assert lt.stochastic_add_(target, other, (3, 4), alpha=-0.25) is target
    assert torch.equal(target, expected)
    assert torch.equal(lt.stochastic_copy_(target.zero_(), exact, (3, 4)), expected)


def test_adding_an_overlapping_view_reads_the_old_values():
    x = torch.arange(100.0)
    lt.stochastic_add_(x[1:], x[:-1], 0)
    assert x[1:].tolist() == list(range(1, 199, 2))


def test_in_place_helpers_refuse_what_torch_would():
    for helper in (lt.stochastic_add_, lt.stochastic_copy_):
        with pytest.raises(RuntimeError, match="no_grad"):
            helper(torch.ones(3, requires_grad=True), torch.ones(3), 0)
        with pytest.raises(RuntimeError, match="size"):
            helper(torch.ones(3), torch.ones(4), 0)
    with pytest.raises(ValueError, match="share memory"):
        lt.stochastic_add_(torch.ones(1).expand(3), 1, 0)


def with_gradients(*gradients):
    weights = [torch.zeros_like(gradient) for gradient in gradients]
    for x, gradient in zip(weights, gradients, strict=True):
        x.grad = gradient.clone()
    return weights


def test_clipping_uses_the_exact_norm_and_a_float32_factor():
    gradients = [torch.linspace(-3e20, 4e20, 999).to(BF16), torch.tensor(7e20, dtype=BF16), torch.tensor([1e20])]
    weights = with_gradients(*gradients)
    norm = lt.clip_grad_norm_(iter([*weights, torch.ones(1)]), 0.7)
    square = sum(Fraction(x) ** 2 for gradient in gradients for x in gradient.flatten().tolist())
    below, above = ((Fraction(norm.item()) + Fraction(norm.nextafter(norm * k).item())) / 2 for k in (0, 2))
    assert below**2 <= square <= above**2
    for x, gradient in zip(weights, gradients, strict=True):
        assert torch.equal(x.grad, (gradient.float() * (torch.tensor(0.7) / norm)).to(gradient.dtype))


def test_clipping_leaves_small_gradients_and_reports_broken_ones():
    [weights] = with_gradients(torch.tensor([3.0, 4.0]))
    assert lt.clip_grad_norm_(weights, 6) == 5
    assert weights.grad.tolist() == [3, 4]
    weights.grad[0] = torch.nan
    with pytest.raises(RuntimeError, match="norm is nan"):
        lt.clip_grad_norm_(weights, 1, error_if_nonfinite=True)
    assert weights.grad[1] == 4
    assert lt.clip_grad_norm_(weights, 1).isnan()
    assert weights.grad.isnan().all()
    assert lt.clip_grad_norm_([], 1) == 0
