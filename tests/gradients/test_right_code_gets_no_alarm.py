import io
import re
import sys

import pytest
import torch
from gradients.corpus import custom, locked
from torch.utils.checkpoint import checkpoint

import lastbit as lb
from lastbit._tools.gradients import user_function

X = torch.randn(24, generator=torch.Generator().manual_seed(0))


def centring(factor):
    class Centre(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            mean = x.mean()
            ctx.mark_non_differentiable(mean)
            return x - mean, mean

        @staticmethod
        def backward(ctx, g, _):
            return factor * (g - g.mean())

    return Centre.apply


def test_outputs_marked_non_differentiable_are_left_out_and_named():
    report = lb.check_gradients(centring(1), X, order=2)
    assert report and "output[1] is left out" in str(report)
    assert lb.check_gradients(lambda x: torch.native_layer_norm(x, (24,), None, None, 1e-5), X)
    assert lb.check_gradients(centring(2), X).verdict == "fail"
    assert lb.numerical_gradient(centring(1), X).gradient[0] == pytest.approx(1 / 24)


def test_an_output_that_is_merely_detached_fails_with_advice():
    report = lb.check_gradients(lambda x: (x.sin(), x.detach().cos()), X)
    assert report.verdict == "fail" and "output[1] is off the tape" in str(report)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("decimals", [2, 3, 4])
def test_the_zero_gradient_of_fine_stairs_does_not_fail(dtype, decimals):
    for x in (torch.tensor([-8.478374]), X[:6]):
        for fn in (lambda x: x.round(decimals=decimals), lambda x: x.round(decimals=decimals).sum()):
            report = lb.check_gradients(fn, x.to(dtype))
            assert report.verdict != "fail", report


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("fn", "size"),
    [
        (lambda x: x[x > x.mean()].mean(), 200),
        (lambda x: (torch.remainder(7 * x, 1) ** 2).mean(), 100),
        (lambda x: (x.round() * x).sum(), 2000),
    ],
)
def test_a_sum_of_terms_that_jump_does_not_fail_in_bfloat16(fn, size, seed):
    x = torch.randn(size, generator=torch.Generator().manual_seed(seed)).bfloat16()
    report = lb.check_gradients(locked(fn, "bfloat16"), x)
    assert report.verdict != "fail", report


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpoints_get_a_verdict_and_no_grad_is_touched(reentrant):
    class Block(torch.nn.Linear):
        def forward(self, x):
            return checkpoint(lambda x: super(Block, self).forward(x).tanh(), x, use_reentrant=reentrant)

    torch.manual_seed(0)
    block, x = Block(4, 2), X[:4].clone().requires_grad_()
    kept = block.bias.grad = torch.ones(2)
    report = lb.check_gradients(block, x)
    assert report and len(report.inputs) == 3, report
    assert lb.check_gradients(lambda x: block(x), x)
    assert x.grad is None and block.weight.grad is None and block.bias.grad is kept and kept.eq(1).all()
    wrong = custom(torch.sin, lambda g, x: -g * x.cos())
    assert lb.check_gradients(lambda x: checkpoint(wrong, x, use_reentrant=reentrant), x).verdict == "fail"
    report = lb.check_gradients(lambda x: checkpoint(torch.sin, x, use_reentrant=reentrant), x, order=2)
    assert report.verdict == ("inconclusive" if reentrant else "pass")


def test_inference_mode_does_not_hide_the_gradient():
    with torch.inference_mode():
        assert lb.check_gradients(torch.sin, X.clone())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_is_not_taken_for_a_nonlinearity(dtype):
    def fn(x, w):
        with torch.autocast("cpu", dtype):
            return (x @ w).tanh().float().square().mean()

    assert lb.check_gradients(locked(fn, "float32"), (X.view(4, 6), X.view(6, 4) / 3)).verdict != "fail"


def test_odd_cases_get_sensible_words():
    assert "The output is empty" in str(lb.check_gradients(lambda x: x[:0], X))
    report = lb.check_gradients(custom(lambda z: z * z, lambda g, z: g * z), torch.tensor([1 + 2j]))
    assert report.failures[0].at == 1 + 2j
    assert re.search(r"d output\[0\]\.(real|imag) / d \S+\.(real|imag), at \S+ = 1\+2j", str(report))
    report = lb.check_gradients(lambda x: (-x * x).exp(), torch.tensor([0.5, 12, 13, 14.0]))
    assert report and not re.search(r"\d{4}%", str(report))


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "delay", "shown"), [(Terminal, 0, True), (Terminal, 1e9, False), (io.StringIO, 0, False)]
)
def test_only_a_long_check_on_a_terminal_shows_progress(monkeypatch, stream, delay, shown):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(user_function, "_DELAY", delay)
    monkeypatch.setattr(sys, "stderr", stream())
    assert lb.check_gradients(torch.sin, X)
    written = sys.stderr.getvalue()
    assert "Checking gradients" in written if shown else not written
