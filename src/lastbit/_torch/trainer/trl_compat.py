"""Puts plain operators in the place of TRL's fused output layer, which is private to it.

TRL's rounds the weight's gradient for each micro-batch, and on a GPU runs kernels that the mode cannot see.
"""

import math
import sys
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

_MODULE = "trl.trainer.utils"
_FUNCTION = "_ChunkedLogProbFunction"
# About the most logits that are held at once. No result depends on it.
_MOST_LOGITS = 1 << 26


class _Head(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    temperature: float
    cap: float | None
    scale: float
    wanted: tuple[str, ...]


class _Scores(NamedTuple):
    """For each token, in TRL's order and by its names."""

    log_probs: Tensor
    entropy: Tensor | None
    log_sum_sq_probs: Tensor | None
    mean_logits: Tensor | None
    is_top1: Tensor | None
    score_log_probs: Tensor | None


def _logits(head: _Head, hidden: Tensor, words: int | None) -> Tensor:
    bias = None if head.bias is None else head.bias.to(hidden.dtype)
    logits = torch.nn.functional.linear(hidden, head.weight.to(hidden.dtype), bias)[:, :words].float()
    if head.scale != 1:
        logits = logits * head.scale
    if head.cap is not None:
        logits = (logits / head.cap).tanh() * head.cap
    return logits if head.temperature == 1 else logits / head.temperature


def _among(logits: Tensor, ids: Tensor) -> Tensor:
    """Log-probabilities among some tokens alone. An id of -1 is padding."""
    words = logits.shape[1]
    allowed = logits.new_zeros(len(logits), words + 1, dtype=torch.bool)
    allowed.scatter_(1, ids.where(ids >= 0, words), True)
    total = logits.masked_fill(~allowed[:, :words], -math.inf).logsumexp(1, True)
    return logits - total


def _scores(
    head: _Head, words: int | None, hidden: Tensor, targets: Tensor, support: Tensor | None, scored: Tensor | None
) -> _Scores:
    logits = _logits(head, hidden, words)
    among_all = logits.log_softmax(1)
    log_probs = among_all if support is None else _among(logits, support)
    wanted = head.wanted
    return _Scores(
        log_probs=log_probs.gather(1, targets.unsqueeze(1)).squeeze(1),
        entropy=-(among_all.exp() * among_all).sum(1) if "entropy" in wanted else None,
        log_sum_sq_probs=(2 * among_all.detach()).logsumexp(1) if "log_sum_sq_probs" in wanted else None,
        mean_logits=logits.detach().mean(1) if "mean_logits" in wanted else None,
        is_top1=logits.argmax(1) == targets if "is_top1" in wanted else None,
        score_log_probs=None if scored is None else log_probs.gather(1, scored.clamp(min=0)).where(scored >= 0, 0),
    )


def _apply(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    _chunk_size: int,
    cap: float | None,
    scale: float,
    wanted: tuple[str, ...],
    support: Tensor | None = None,
    scored: Tensor | None = None,
    words: int | None = None,
) -> tuple[Tensor | None, ...]:
    """Some tokens at a time, whose logits the backward pass finds again."""
    score = partial(_scores, _Head(weight, bias, temperature, cap, scale, wanted), words)
    step = max(_MOST_LOGITS // len(weight), 1)
    if len(hidden) <= step:
        return score(hidden, targets, support, scored)
    parts = []
    for start in range(0, len(hidden), step):
        rows = [None if x is None else x[start : start + step] for x in (hidden, targets, support, scored)]
        parts.append(checkpoint(score, *rows, use_reentrant=False))
    return tuple(None if each[0] is None else torch.cat(each) for each in zip(*parts, strict=True))


def plain_output_layer() -> AbstractContextManager[Any]:
    module = sys.modules.get(_MODULE)
    return (
        patch.object(module, _FUNCTION, SimpleNamespace(apply=_apply)) if hasattr(module, _FUNCTION) else nullcontext()
    )
