"""Enters an element-wise formula in the table, with torch's rules for dtypes."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any, Literal

import torch
from torch import Tensor

from ...._arithmetic.formulas.graph import BOOL, DTYPES, FLOAT32, NARROW, working
from ..fusion import Operand, Term, fused
from ..table import formula
from .common import like_first, narrow, result_dtype

Result = Literal["promoted", "first", "wide"]
"""A result's dtype: the one that torch promotes to; the first tensor's, if that has 16 bits; or that of the steps."""

_TRACED = frozenset(getattr(torch, name) for name in DTYPES)


def is_tensor(x: object) -> bool:
    """Whether a formula's argument stands for a tensor."""
    return isinstance(x, Term) and not x.is_number


def like(x: Operand, other: Term) -> Term:
    """One of two operands as a tensor. A number, which may have come as a bool, is rounded to the other's dtype."""
    return x if isinstance(x, Term) and not x.is_number else other.tracer.term(x).to(other.dtype)


def _result_dtype(tensors: Sequence[Term]) -> str:
    """As torch promotes floats: a tensor with no dimensions counts only among its like."""
    floats = [x for x in tensors if x.dtype != BOOL]
    dtypes = {x.dtype for x in floats if x.has_axes} or {x.dtype for x in floats}
    return dtypes.pop() if len(dtypes) == 1 else max(map(working, dtypes), default=FLOAT32)


def promote(*arguments: Any) -> tuple[str, list[Any]]:
    """The dtype of torch's result, and a formula's arguments with each tensor in the dtype in which that is found."""
    dtype = _result_dtype([x for x in arguments if is_tensor(x)])
    return dtype, [x.to(working(dtype)) if is_tensor(x) else x for x in arguments]


def _with_other_dtypes(run: Callable[..., Tensor], result: Result, arguments: Sequence[Any]) -> Tensor:
    """Formulas take neither integers nor 8-bit floats."""
    floats = [x for x in arguments if isinstance(x, Tensor) and x.is_floating_point()]
    dtype = result_dtype(floats)
    wide = torch.float64 if dtype is torch.float64 else torch.float32
    values = run(*[x.to(wide) if isinstance(x, Tensor) else x for x in arguments])
    if result == "first":
        return like_first(values, floats)
    return narrow(values, dtype) if result == "promoted" else values


def promoting(
    function: Callable[..., Term], result: Result = "promoted", in_place: bool = False
) -> Callable[..., Tensor]:
    """As one kernel, which gives all the tensors one wide dtype, and rounds once at the end.

    `in_place`, and a call's `over`, are as for any `Formula`.
    """

    @fused
    def run(*arguments: Any) -> Term:
        dtype, wide = promote(*arguments)
        if result == "first" and arguments[0].dtype in NARROW:
            return function(*wide).to(arguments[0].dtype)
        return function(*wide).to(dtype if result == "promoted" else working(dtype))

    parameters = list(inspect.signature(function).parameters.values())

    @wraps(function)
    def by_position(*args: Any, over: tuple[int, ...] = (), **kwargs: Any) -> Tensor:
        if len(args) < len(parameters):
            args += tuple([kwargs.get(each.name, each.default) for each in parameters[len(args) :]])
        for x in args:
            if isinstance(x, Tensor) and x.dtype not in _TRACED:
                return _with_other_dtypes(partial(run, over=over), result, args)
        return run(*args, over=over, in_place=in_place)

    return by_position


def elementwise(
    names: str, result: Result = "promoted", **options: Any
) -> Callable[[Callable[..., Term]], Callable[..., Term]]:
    """The function's parameters have the operator's names for any that go by keyword. It is returned as it is, for
    other formulas to call."""

    def register(function: Callable[..., Term]) -> Callable[..., Term]:
        in_place = promoting(function, result, in_place=True)
        formula(names, in_mode=False, in_place=in_place, **options)(promoting(function, result))
        return function

    return register
