"""Each family of layers in reproducible(), beside stock torch.

    python benchmarks/bench_layers.py [WORD ...] [--small] [--threads 2] [--times 10]

Words choose the cases whose family, name, dtype and direction contain them all. Small calls are timed beside a dispatch
mode that does nothing, which is the least that any mode costs.
"""

import argparse
import statistics
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

from harness import QUICK, clock, heading, measured_row, use_threads

parser = argparse.ArgumentParser()
parser.add_argument("words", nargs="*")
parser.add_argument("--small", action="store_true", help="only the small calls")
parser.add_argument("--large", action="store_true", help="only the large ones")
parser.add_argument("--threads", type=int, default=1)
parser.add_argument("--times", type=int, default=1, help="multiplies the batch of the large cases")
OPTIONS = parser.parse_args()
use_threads(OPTIONS.threads)

import torch  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from lastbit.torch import reproducible  # noqa: E402

SMALL_CALLS = 50
ROUNDS = 2 if QUICK else 10  # of which the best counts. The two sides alternate.


class Case(NamedTuple):
    """`make` gives a layer, or a function, for an input of some shape."""

    family: str
    name: str
    make: object
    large: tuple
    small: tuple


def always(function):
    return lambda shape: function


def with_target(loss, target):
    def make(shape):
        targets = {}

        def run(x):
            if x.dtype not in targets:
                targets[x.dtype] = target(x)
            return loss(x, targets[x.dtype])

        return run

    return make


def attention(**options):
    return always(lambda x: F.scaled_dot_product_attention(*x.unbind(1), **options))


def recurrent(kind):
    return lambda shape: kind(shape[-1], shape[-1], batch_first=True)


def depthwise(side):
    return lambda shape: nn.Conv2d(shape[1], shape[1], side, padding=side // 2, groups=shape[1])


def warp(images):
    """Samples at places that the images give, so that the grid needs a gradient too."""
    return F.grid_sample(images, images[:, :2].permute(0, 2, 3, 1) / 3, align_corners=False)


def sample_at_fixed_places(shape):
    grid = torch.rand(shape[0], *shape[2:], 2) * 2 - 1
    return lambda images: F.grid_sample(images, grid.to(images.dtype), align_corners=False)


def ctc(shape):
    steps, batch, classes = shape
    targets = torch.randint(1, classes, (batch, steps // 4))
    # torch has no 16-bit kernel for it.
    return lambda x: F.ctc_loss(x.float().log_softmax(-1), targets, [steps] * batch, [steps // 4] * batch)


TOKENS, IMAGES = ((2048, 768), (4, 64)), ((8, 64, 56, 56), (1, 8, 8, 8))
SEQUENCES, HEADS = ((32, 64, 256), (2, 4, 16)), ((1, 3, 12, 1024, 64), (1, 3, 4, 8, 16))
CASES = [
    Case("norms", "layer", lambda shape: nn.LayerNorm(shape[-1]), *TOKENS),
    Case("norms", "RMS", lambda shape: nn.RMSNorm(shape[-1]), *TOKENS),
    Case("norms", "group", lambda shape: nn.GroupNorm(8, shape[1]), *IMAGES),
    Case("norms", "batch", lambda shape: nn.BatchNorm2d(shape[1]), *IMAGES),
    Case("activations", "GELU", always(F.gelu), *TOKENS),
    Case("activations", "GELU by tanh", always(nn.GELU("tanh")), *TOKENS),
    Case("activations", "SiLU", always(F.silu), *TOKENS),
    Case("activations", "ReLU", always(F.relu), *TOKENS),
    Case("activations", "Mish", always(F.mish), *TOKENS),
    Case("softmax", "softmax", always(nn.Softmax(-1)), *TOKENS),
    Case("softmax", "log_softmax", always(nn.LogSoftmax(-1)), *TOKENS),
    Case(
        "losses",
        "cross entropy",
        with_target(F.cross_entropy, lambda x: torch.randint(x.shape[1], x.shape[:1])),
        (256, 8192),
        (4, 64),
    ),
    Case("losses", "mean square", with_target(F.mse_loss, torch.rand_like), *TOKENS),
    Case("losses", "binary, with logits", with_target(F.binary_cross_entropy_with_logits, torch.rand_like), *TOKENS),
    Case("losses", "CTC", ctc, (200, 16, 32), ()),
    Case("pooling", "maximum", always(nn.MaxPool2d(3, 2, 1)), *IMAGES),
    Case("pooling", "average", always(nn.AvgPool2d(2)), *IMAGES),
    Case("pooling", "adaptive", always(nn.AdaptiveAvgPool2d(7)), *IMAGES),
    Case("pooling", "global, of 7 x 7", always(nn.AdaptiveAvgPool2d(1)), (16, 2048, 7, 7), ()),
    Case("upsampling", "nearest", always(nn.Upsample(scale_factor=2)), *IMAGES),
    Case("upsampling", "bilinear", always(nn.Upsample(scale_factor=2, mode="bilinear")), *IMAGES),
    Case("grid_sample", "fixed grid", sample_at_fixed_places, IMAGES[0], ()),
    Case("grid_sample", "learned grid", always(warp), IMAGES[0], ()),
    Case("dropout", "dropout", always(nn.Dropout(0.1)), *TOKENS),
    Case("depthwise", "3 x 3", depthwise(3), *IMAGES),
    Case("depthwise", "7 x 7", depthwise(7), *IMAGES),
    Case("recurrent", "LSTM", recurrent(nn.LSTM), *SEQUENCES),
    Case("recurrent", "narrow LSTM", recurrent(nn.LSTM), (8, 64, 128), ()),
    Case("recurrent", "GRU", recurrent(nn.GRU), *SEQUENCES),
    Case("attention", "causal", attention(is_causal=True), *HEADS),
    Case("attention", "whole", attention(), (4, 3, 12, 256, 64), HEADS[1]),
    Case("products", "linear", lambda shape: nn.Linear(shape[-1], shape[-1]), (), TOKENS[1]),
]


class Idle(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return operator(*args, **kwargs or {})


def job_for(case, shape, dtype, backward):
    torch.manual_seed(0)
    layer, x = case.make(shape), torch.randn(shape).to(dtype).requires_grad_(backward)
    weights = list(layer.to(dtype).parameters()) if isinstance(layer, nn.Module) else []

    def forward():
        out = layer(x)
        return out[0] if isinstance(out, tuple) else out

    gradient = torch.randn_like(forward())
    return (lambda: torch.autograd.grad(forward(), [x, *weights], gradient)) if backward else forward


def seconds(job, context, calls, backward):
    """For one call. Entering the mode does not count, since a program does that once."""
    with context(), torch.set_grad_enabled(backward):
        start = clock()
        for _ in range(calls):
            job()
        return (clock() - start) / calls


def best_seconds(case, shape, dtype, backward, small):
    peer, calls = (Idle, SMALL_CALLS) if small else (nullcontext, 1)
    job = job_for(case, shape, getattr(torch, dtype), backward)
    turns = [[seconds(job, side, calls, backward) for side in (reproducible, peer)] for _ in range(ROUNDS)]
    return [min(times) for times in zip(*turns, strict=True)]


def table(title, small):
    heading(title)
    ratios = {}
    for case in CASES:
        shape = case.small if small else case.large and (case.large[0] * OPTIONS.times, *case.large[1:])
        for dtype in ("float32", "bfloat16"):
            for backward in (False, True):
                label = f"{case.family}: {case.name}, {dtype}, {'with backward' if backward else 'forward'}"
                if not shape or not all(word.lower() in label.lower() for word in OPTIONS.words):
                    continue
                measure = partial(best_seconds, case, shape, dtype, backward, small)
                if ratio := measured_row(label, "an idle mode" if small else "stock torch", measure):
                    ratios[label] = ratio
    if ratios:
        worst = max(ratios, key=ratios.get)
        print(f"\nGeometric mean {statistics.geometric_mean(ratios.values()):.2f}; worst {ratios[worst]:.2f}, {worst}.")


if not OPTIONS.small:
    table("Large, beside stock torch", small=False)
if not OPTIONS.large:
    table("Small, beside a dispatch mode that does nothing", small=True)
