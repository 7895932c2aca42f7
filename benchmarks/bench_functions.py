"""Correctly rounded functions and the softmax family, beside torch's."""

import sys
from functools import partial

from harness import heading, row, use_threads, wanted

use_threads(1)

import torch  # noqa: E402

import lastbit as lb  # noqa: E402

TARGETS = dict.fromkeys(("exp", "log", "tanh", "sigmoid", "erf"), 2.0)
POSITIVE = ("log", "log1p", "sqrt", "rsqrt")
torch.manual_seed(0)


def function(name, x, label, target=None, **timing):
    x = x.abs() if name in POSITIVE else x
    ours, theirs = partial(getattr(lb.math, name), x), partial(getattr(torch, name), x)
    row(f"{name}, {label}", ours, "torch", theirs, target, **timing)


def of_rows(name, x, label, target=None, axis=-1, **timing):
    ours, theirs = partial(getattr(lb, name), x, axis), partial(getattr(torch, name), x, axis)
    row(f"{name}, {label}", ours, "torch", theirs, target, **timing)


heading("Functions, float32")
for power, calls in ((16, 50), (20, 5), (24, 1)):
    x = torch.randn(1 << power)
    for name in TARGETS:
        function(name, x, f"2^{power} values", TARGETS[name], calls=calls)
x = torch.randn(1 << 20)
for name in ("expm1", "log1p", "sin", "cos", "sqrt", "rsqrt"):
    function(name, x, "2^20 values", calls=5)
row("pow, 2^20 values", partial(lb.math.pow, x.abs(), x), "torch", partial(torch.pow, x.abs(), x))

heading("Functions, other data, 2^20 values")
for name in ("exp", "log", "tanh"):
    function(name, x.bfloat16(), "bfloat16", calls=5)
    function(name, x.double(), "float64")
function("exp", x * 30 - 90, "results subnormal or zero")
function("exp", x.masked_fill(x < 0, -torch.inf), "half of them −∞")
function("log", x.relu(), "half of them zero")
function("tanh", x * torch.nan, "all NaN")
function("sigmoid", x * 1e-40, "subnormal")
function("sin", x * 1e30, "huge")
whole = (x * 3000).round()
row("pow, squares of whole numbers", partial(lb.math.pow, whole, 2), "torch", partial(torch.pow, whole, 2))
function("exp", x[:100], "100 values alone", calls=1000)

heading("The softmax family, float32")
x = torch.randn(256, 32768) * 3
for name, target in (("softmax", 2.5), ("log_softmax", 2.5), ("logsumexp", None)):
    of_rows(name, x, "256 x 32,768", target)
of_rows("softmax", x[:16], "16 x 32,768", calls=5)
of_rows("log_softmax", x[:16], "16 x 32,768", calls=5)
of_rows("softmax", x.bfloat16(), "256 x 32,768, bfloat16")
of_rows("softmax", x.double(), "256 x 32,768, float64")
of_rows("log_softmax", x * 30, "256 x 32,768, one element dominates")
of_rows("softmax", x * 30, "256 x 32,768, one element dominates")
of_rows("logsumexp", x.log_softmax(-1), "256 x 32,768 log-probabilities")
of_rows("softmax", x, "256 x 32,768, along axis 0", axis=0)
of_rows("softmax", x.view(-1), "one row of 2^23")
for length in (10, 64, 256):
    of_rows("softmax", x.view(-1)[: 4096 * length].view(-1, length), f"4,096 x {length}", calls=5)
causal = torch.randn(9, 256, 256).masked_fill(torch.ones(256, 256).tril() == 0, -torch.inf)
of_rows("softmax", causal, "9 x 256 x 256, with a causal mask", calls=5)
of_rows("softmax", x[:1, :100], "100 values alone", calls=1000)

if not wanted("larger"):
    sys.exit()
heading("Ten times the work, and two threads")
large = torch.randn(2560, 32768)
function("exp", large, "84 million values", 2.0, rounds=3)
of_rows("softmax", large, "2,560 x 32,768", 2.5, rounds=3)
use_threads(2)
torch.set_num_threads(2)
function("exp", x, "2^23 values, two threads")
function("erf", x[:32], "2^20 values, two threads", calls=5)
of_rows("softmax", x, "256 x 32,768, two threads")
of_rows("log_softmax", x, "256 x 32,768, two threads")
