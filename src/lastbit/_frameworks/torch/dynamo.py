"""Puts a call to a public function into Dynamo's graph whole. The stages after Dynamo run it and see its custom op."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..._arithmetic.formats import Format
from ..._operations.rounding import grid_of
from ..._tree import leaves
from ..tracing import ENTRIES
from .memory import is_dtensor

_FORMAT = "lastbit.Format"


def _literal(x: Any) -> Any:
    """An argument in a form that a graph can hold."""
    if isinstance(x, Format):
        return _FORMAT, x.exponent_bits, x.mantissa_bits, x.bias, x.subnormals, x.specials, x.signed, x.zero
    return _dtype_name(x) if isinstance(x, np.dtype | type) else x


@torch.compiler.assume_constant_result
def _dtype_name(dtype: Any) -> str:
    return np.dtype(dtype).name


def _from_literal(x: Any) -> Any:
    is_format = isinstance(x, tuple) and len(x) > 0 and isinstance(x[0], str) and x[0] == _FORMAT
    return grid_of(x[1:]) if is_format else x


@torch.compiler.allow_in_graph
def call_lastbit(name: str, *args: Any, **kwargs: Any) -> Any:
    return ENTRIES[name](*map(_from_literal, args), **{key: _from_literal(value) for key, value in kwargs.items()})


@torch.compiler.disable(reason="this call to lastbit runs eagerly; move it outside the fullgraph=True function")
def call_eagerly(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


def record_call(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A graph has no place for NumPy's results, nor for the collectives that DTensors need."""
    tensors = [x for _, x in leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    if not tensors or any(is_dtensor(x) for x in tensors):
        return call_eagerly(ENTRIES[name], args, kwargs)
    return call_lastbit(name, *[_literal(x) for x in args], **{key: _literal(x) for key, x in kwargs.items()})
