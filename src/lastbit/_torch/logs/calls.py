"""One call of an operator, as the log's stream takes it, and the text of its settings."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from hashlib import sha256
from typing import Any

import numpy as np
import torch

from ..._logs.format import Operator

_LONGEST_SETTING = 200
_NUMBERS = {int, float, bool, complex, torch.dtype, type(None)}


@dataclass(slots=True)
class Call:
    """Its tensors may be nested in lists and tuples, among other values.

    Attributes:
        writes: Takes its result, and gives the tensors that it made or changed.
        updates: Those of its `reads` that it changes.
        replaces: Tensors that it writes over with values from elsewhere, as `copy_` does.
        workspace: Takes its result, and gives the tensors that it may have written only in part.
        draws: Whether it may take numbers from `generator`, or with None from torch's default ones.
        moves: Whether it only moves values, so that what was never written stays so.
        copies: Whether it moves each to the same position.
        is_late: Whether a result on the host may still be on its way from a GPU.
    """

    operator: Operator
    reads: Sequence[object]
    settings: Mapping[str, object]
    writes: Callable[[Any], object]
    updates: Sequence[object] = ()
    replaces: Sequence[object] = ()
    workspace: Callable[[Any], object] | None = None
    draws: bool = False
    generator: torch.Generator | None = None
    moves: bool = False
    copies: bool = False
    is_late: bool = False


def text_of(settings: Mapping[str, object]) -> str:
    """Each name and value, with tabs between them."""
    parts = []
    for name, value in settings.items():
        parts.append(f"{name}={value!r}" if type(value) in _NUMBERS else f"{name}={_shortened(_value(value))}")
    return "\t".join(parts)


def _value(x: Any) -> str:
    """Never an address, which each run has its own of."""
    if isinstance(x, list | tuple):
        return f"[{', '.join(map(_value, x))}]"
    if isinstance(x, np.generic):
        return repr(x.item())
    return repr(x) if type(x) in _NUMBERS or isinstance(x, str | Enum) else type(x).__name__


def _shortened(text: str) -> str:
    if len(text) <= _LONGEST_SETTING:
        return text
    return f"{text[:_LONGEST_SETTING]}... #{sha256(text.encode(errors='replace')).hexdigest()[:12]}"
