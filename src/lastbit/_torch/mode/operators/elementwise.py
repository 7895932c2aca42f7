"""Enters an element-wise formula in the table, with torch's rules for dtypes."""

import inspect
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

from torch import Tensor

from ...._arithmetic.formulas.graph import BOOL, FLOAT32, working
from ..fusion import Term, fused
from ..table import formula


def _result_dtype(tensors: Sequence[Term]) -> str:
    """As torch promotes floats: a tensor with no dimensions counts only among its like."""
    floats = [x for x in tensors if x.dtype != BOOL]
    dtypes = {x.dtype for x in floats if x.has_axes} or {x.dtype for x in floats}
    return dtypes.pop() if len(dtypes) == 1 else max(map(working, dtypes), default=FLOAT32)


def promoting(function: Callable[..., Term]) -> Callable[..., Tensor]:
    """As one kernel, which gives all the tensors one wide dtype, and rounds once at the end."""

    @fused
    def run(*arguments: Any) -> Term:
        is_tensor = [isinstance(x, Term) and not x.is_number for x in arguments]
        dtype = _result_dtype([x for x, flag in zip(arguments, is_tensor, strict=True) if flag])
        wide = [x.to(working(dtype)) if flag else x for x, flag in zip(arguments, is_tensor, strict=True)]
        return function(*wide).to(dtype)

    parameters = list(inspect.signature(function).parameters.values())

    @wraps(function)
    def by_position(*args: Any, **kwargs: Any) -> Tensor:
        return run(*args, *[kwargs.get(each.name, each.default) for each in parameters[len(args) :]])

    return by_position


def elementwise(names: str, **options: Any) -> Callable[[Callable[..., Term]], Callable[..., Term]]:
    """The function's parameters have the operator's names for any that go by keyword. It is returned as it is, for
    other formulas to call."""

    def register(function: Callable[..., Term]) -> Callable[..., Term]:
        formula(names, in_mode=False, **options)(promoting(function))
        return function

    return register
