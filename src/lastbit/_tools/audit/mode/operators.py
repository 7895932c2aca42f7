"""The operators that the audit runs, by family, each with the dtypes that it takes.

Most of a first run's time goes to compiling a kernel for each operator and dtype. So what every model uses runs in
three dtypes or more, and the rest in one. No case may use a derivative that differs between torch's versions, as those
of `cumprod` and `trace` do. A name is the key of a stored result, and the seed of its inputs.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, fft, linalg

from lastbit.torch import AdamW

from .case import Call, Case
from .inputs import Inputs
from .models import lstm

SINGLE = ("float32",)
BRAIN = ("bfloat16",)
HALF = ("float16",)
DOUBLE = ("float64",)
USUAL = SINGLE + BRAIN + HALF
EVERY = USUAL + DOUBLE
# Rows that fill several vectors, and leave a remainder.
ROWS = 6, 203
IMAGES = 2, 8, 13, 11
attention = F.scaled_dot_product_attention


def _two_steps(x: Inputs, kind: Callable[..., torch.optim.Optimizer], **settings: float) -> Tensor:
    weight = x.fixed(*ROWS)
    optimizer = kind([weight], lr=0.01, **settings)
    for _ in range(2):
        weight.grad = x.fixed(*ROWS)
        optimizer.step()
    return weight


def _complex(x: Inputs, *shape: int) -> Tensor:
    return torch.view_as_complex(x(*shape, 2))


def _three(x: Inputs, *shape: int) -> tuple[Tensor, Tensor, Tensor]:
    return x(*shape), x(*shape), x(*shape)


def _empty(x: Inputs) -> Tensor:
    return torch.empty(ROWS, dtype=x.dtype, device=x.device)


_FAMILIES: dict[str, list[tuple[str, Sequence[str], Call]]] = {
    "matrix products": [
        ("mm", EVERY, lambda x: x(37, 203) @ x(203, 45)),
        ("mm, large", USUAL, lambda x: x(200, 520) @ x(520, 260)),
        ("mm, one row", USUAL, lambda x: x.fixed(1, 520) @ x.fixed(260, 520).T),
        ("mm, cancelling", SINGLE + BRAIN, lambda x: x.cancelling(40, 300) @ x.fixed(100, 48).repeat(3, 1)),
        ("bmm", USUAL, lambda x: x(3, 20, 64) @ x(3, 64, 24)),
        ("linear", USUAL, lambda x: F.linear(x(2, 19, 64), x(48, 64), x(48))),
        ("einsum", SINGLE, lambda x: torch.einsum("bij,bjk,kl->bil", x(2, 9, 20), x(2, 20, 17), x(17, 8))),
    ],
    "sums and statistics": [
        ("sum of rows", EVERY, lambda x: x(*ROWS).sum(1)),
        ("sum of columns", USUAL, lambda x: x(203, 70).sum(0)),
        ("sum, long", USUAL, lambda x: x.fixed(600_000, power=-2).sum()),
        ("sum, cancelling", SINGLE + BRAIN, lambda x: x.cancelling(*ROWS).sum(1)),
        ("mean", USUAL, lambda x: x(*ROWS).mean(1)),
        ("var", SINGLE, lambda x: x(*ROWS).var(1)),
        ("vector_norm", SINGLE + BRAIN, lambda x: linalg.vector_norm(x(*ROWS))),
        ("cumsum", SINGLE, lambda x: x(*ROWS).cumsum(1)),
        ("prod", SINGLE, lambda x: x.fixed(6, 21).prod(1)),
        ("cdist", SINGLE, lambda x: torch.cdist(x.fixed(9, 20), x.fixed(7, 20))),
        ("quantile", SINGLE, lambda x: x.fixed(*ROWS).quantile(0.3, 1)),
    ],
    "arithmetic and casts": [
        ("add", EVERY, lambda x: x.extremes(999) + x.extremes(999)),
        ("add with alpha", USUAL, lambda x: x.fixed(*ROWS).add(x.fixed(*ROWS), alpha=0.3)),
        ("mul", EVERY, lambda x: x.extremes(999) * x.fixed(999)),
        ("div", EVERY, lambda x: x(*ROWS) / x.positive(*ROWS, power=4).add(1)),
        ("div by a number", USUAL, lambda x: x.extremes(999) / 0.7),
        ("lerp", SINGLE, lambda x: x.fixed(*ROWS).lerp(x.fixed(*ROWS), 0.1)),
        ("addcmul", SINGLE, lambda x: x.fixed(*ROWS).addcmul(x.fixed(*ROWS), x.fixed(*ROWS), value=0.1)),
        ("remainder", SINGLE, lambda x: x.fixed(*ROWS, power=9) % x.fixed(*ROWS)),
        ("to bfloat16", SINGLE + DOUBLE, lambda x: torch.cat([x.extremes(999), x.fixed(999)]).bfloat16()),
        ("to float16", SINGLE + DOUBLE, lambda x: torch.cat([x.extremes(999), x.fixed(999)]).half()),
        ("linspace", USUAL, lambda x: torch.linspace(-1, 7, 203, dtype=x.dtype, device=x.device)),
        ("arange", SINGLE, lambda x: torch.arange(0, 9, 0.07, dtype=x.dtype, device=x.device)),
    ],
    "functions and activations": [
        ("exp", EVERY, lambda x: x(*ROWS, power=3).exp()),
        ("exp of extremes", SINGLE, lambda x: x.extremes(999).exp()),
        ("log", SINGLE + DOUBLE, lambda x: x.extremes(999).abs().log()),
        ("sin", SINGLE, lambda x: x(*ROWS, power=12).sin()),
        ("cos", SINGLE, lambda x: x(*ROWS, power=12).cos()),
        ("sqrt", SINGLE, lambda x: x.extremes(999).abs().sqrt()),
        ("rsqrt", SINGLE, lambda x: x.positive(*ROWS).rsqrt()),
        ("pow", SINGLE, lambda x: x.fixed(*ROWS).abs() ** x.fixed(*ROWS)),
        ("erf", SINGLE, lambda x: x.fixed(*ROWS).erf()),
        ("atan2", SINGLE, lambda x: x.fixed(*ROWS).atan2(x.fixed(*ROWS))),
        ("i0e", SINGLE, lambda x: torch.special.i0e(x.fixed(*ROWS, power=4))),
        ("relu", USUAL, lambda x: x(*ROWS).relu()),
        ("gelu", USUAL, lambda x: F.gelu(x(*ROWS, power=3))),
        ("silu", SINGLE + BRAIN, lambda x: F.silu(x(*ROWS, power=3))),
        ("tanh", SINGLE, lambda x: x(*ROWS, power=3).tanh()),
        ("sigmoid", SINGLE, lambda x: x(*ROWS, power=3).sigmoid()),
    ],
    "softmax and losses": [
        ("softmax", EVERY, lambda x: x(*ROWS, power=3).softmax(1)),
        ("log_softmax", SINGLE, lambda x: x(*ROWS, power=3).log_softmax(1)),
        ("logsumexp", SINGLE, lambda x: x.fixed(*ROWS, power=3).logsumexp(1)),
        ("cross_entropy", SINGLE + BRAIN, lambda x: F.cross_entropy(x(*ROWS, power=3), x.integers(203, 6))),
        ("mse_loss", SINGLE, lambda x: F.mse_loss(x(*ROWS), x.fixed(*ROWS))),
    ],
    "normalization": [
        ("layer_norm", EVERY, lambda x: F.layer_norm(x(*ROWS), [203], x(203), x(203))),
        ("rms_norm", SINGLE + BRAIN, lambda x: F.rms_norm(x(*ROWS), [203], x(203), 1e-6)),
        ("group_norm", SINGLE, lambda x: F.group_norm(x(*IMAGES), 2, x(8), x(8))),
        ("batch_norm", SINGLE, lambda x: F.batch_norm(x(*IMAGES), None, None, x(8), x(8), training=True)),
    ],
    "attention and recurrence": [
        ("attention, causal", USUAL, lambda x: attention(*_three(x, 1, 2, 300, 32), is_causal=True)),
        ("attention, masked", USUAL, lambda x: attention(*_three(x, 2, 2, 19, 16), x.fixed(19, 19) > -0.5)),
        (
            "attention, one query of grouped heads",
            SINGLE + BRAIN,
            lambda x: attention(x.fixed(1, 4, 1, 32), x.fixed(1, 2, 70, 32), x.fixed(1, 2, 70, 32), enable_gqa=True),
        ),
        ("lstm", SINGLE, lambda x: lstm(x, 12, 20)(x(5, 3, 12))),
    ],
    "convolution and images": [
        ("conv2d", USUAL, lambda x: F.conv2d(x(*IMAGES), x(12, 8, 3, 3), x(12), padding=1)),
        ("conv2d, depthwise", SINGLE, lambda x: F.conv2d(x(*IMAGES), x(8, 1, 3, 3), groups=8)),
        ("conv_transpose2d", SINGLE, lambda x: F.conv_transpose2d(x(*IMAGES), x(8, 6, 3, 3), stride=2)),
        ("max_pool2d", SINGLE, lambda x: F.max_pool2d(x(*IMAGES), 3, 2)),
        ("avg_pool2d", SINGLE, lambda x: F.avg_pool2d(x(*IMAGES), 3, 2)),
        ("interpolate", SINGLE, lambda x: F.interpolate(x(*IMAGES), (20, 17), mode="bilinear")),
        ("grid_sample", SINGLE, lambda x: F.grid_sample(x(*IMAGES), x(2, 5, 7, 2, power=0), align_corners=False)),
    ],
    "indexing and sorting": [
        ("embedding", USUAL, lambda x: F.embedding(x.integers(11, 4, 50), x(11, 40))),
        ("index_add", SINGLE + BRAIN, lambda x: x(7, 40).index_add(0, x.integers(7, 90), x(90, 40))),
        ("scatter_add", SINGLE, lambda x: x(6, 9).scatter_add(1, x.integers(9, *ROWS), x(*ROWS))),
        ("sort with ties", USUAL, lambda x: x.integers(9, *ROWS).to(x.dtype).sort(1)),
        ("topk with ties", USUAL, lambda x: x.integers(9, *ROWS).to(x.dtype).topk(30, 1)),
        ("amax", USUAL, lambda x: x(*ROWS).amax(1)),
    ],
    "random numbers": [
        ("uniform_", EVERY, lambda x: _empty(x).uniform_(-1, 2)),
        ("normal_", USUAL, lambda x: _empty(x).normal_()),
        ("dropout", USUAL, lambda x: F.dropout(x(*ROWS), 0.1)),
        ("randint", SINGLE, lambda x: torch.randint(1000, ROWS, dtype=x.dtype, device=x.device)),
        ("randperm", SINGLE, lambda x: torch.randperm(203, dtype=x.dtype, device=x.device)),
        ("multinomial", SINGLE, lambda x: x.fixed(*ROWS).abs().multinomial(20, replacement=True)),
    ],
    "factorisations": [
        ("cholesky", SINGLE + DOUBLE, lambda x: linalg.cholesky(x.positive_definite(12).detach())),
        ("solve", SINGLE, lambda x: linalg.solve(x(12, 12), x(12, 3))),
        ("qr", SINGLE, lambda x: linalg.qr(x.fixed(14, 9))),
        ("eigh", SINGLE, lambda x: linalg.eigh(x.positive_definite(12).detach())),
        ("svdvals", DOUBLE, lambda x: linalg.svdvals(x.fixed(14, 9))),
    ],
    "FFTs and complex numbers": [
        ("fft", SINGLE, lambda x: torch.view_as_real(fft.fft(_complex(x, 3, 64)))),
        ("rfft", SINGLE, lambda x: torch.view_as_real(fft.rfft(x(3, 400)))),
        ("irfft of a prime length", DOUBLE, lambda x: fft.irfft(_complex(x, 3, 51).detach(), 101)),
        ("complex mul", SINGLE, lambda x: torch.view_as_real(_complex(x, *ROWS) * _complex(x, *ROWS))),
        ("complex unfold", SINGLE, lambda x: torch.view_as_real(_complex(x, *ROWS).unfold(1, 16, 4))),
        ("complex exp", SINGLE, lambda x: torch.view_as_real(_complex(x, *ROWS).detach().exp())),
    ],
    "optimizers": [
        ("torch's fused AdamW", USUAL, lambda x: _two_steps(x, torch.optim.AdamW, fused=True)),
        ("lastbit's AdamW", SINGLE + BRAIN, lambda x: _two_steps(x, AdamW, seed=0)),
    ],
}

OPERATORS = [
    Case(family, operator, dtype, call)
    for family, rows in _FAMILIES.items()
    for operator, dtypes, call in rows
    for dtype in dtypes
]
