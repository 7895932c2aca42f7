"""Takes Python numbers by way of float32 where torch converts them before any operator runs (operators/narrowing.py).

That is in `torch.tensor`, its relatives, and an assignment to an element. Only a torch function mode sees those. It
costs a little on each of torch's functions, so it is used only with a build of torch that needs it.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...._engines.cpu.interrupts import followed_by
from .. import compat
from ..operators.narrowing import NARROW, to_float32
from . import compat as private

T = TypeVar("T")
_NUMBERS = float, int, complex, np.number
_SEQUENCES = list, tuple, range


def _assign(function: Callable[..., None], x: Tensor, index: Any, value: Any) -> None:
    if isinstance(value, _NUMBERS) and x.dtype in NARROW:
        value = to_float32(value if isinstance(value, complex) else float(value))
    function(x, index, value)


def _refilled(x: Tensor, data: Any) -> Tensor:
    """torch has chosen the dtype, the device and the rest, and checked the arguments."""
    if x.dtype in NARROW and isinstance(data, _NUMBERS + _SEQUENCES):
        x.data.copy_(torch.tensor(data, dtype=torch.complex64 if x.is_complex() else torch.float32, device="cpu"))
    return x


def _construct(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    return _refilled(function(*args, **kwargs), args[0] if args else kwargs.get("data", kwargs.get("obj")))


def _construct_like(function: Callable[..., Tensor], like: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return _refilled(function(like, *args, **kwargs), args[0] if args else kwargs.get("data"))


def _construct_or_size(function: Callable[..., Tensor], like: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """`Tensor.new` takes integers and a `torch.Size` for a shape."""
    x = function(like, *args, **kwargs)
    return _refilled(x, args[0]) if args and type(args[0]) in _SEQUENCES else x


_HANDLERS: dict[object, Any] = {
    torch.tensor: _construct,
    torch.as_tensor: _construct,
    torch.asarray: _construct,
    Tensor.new_tensor: _construct_like,
    Tensor.new: _construct_or_size,
    Tensor.__setitem__: _assign,
}


class _Constructors(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _HANDLERS and compat.current_block():
            return _HANDLERS[function](function, *args, **kwargs or {})
        return function(*args, **kwargs) if kwargs else function(*args)


_MODE = _Constructors()


@cache
def _rounds_once() -> bool:
    """Whether this torch does. In float32 the number is a tie, which then goes down to 1."""
    with compat.without_modes(), private.without_function_modes():
        return bool(torch.tensor(1 + 2**-11 + 2**-40, dtype=torch.float16, device="cpu").item() != 1)


def watch(depth: int | None = None) -> None:
    """Start on this thread, if that is needed and not yet done. Outside the mode it changes nothing.

    Args:
        depth: How many function modes are to stay beneath this one. By default all do.
    """
    if _rounds_once() and _MODE not in (modes := private.function_modes()):
        above = [] if depth is None else [private.pop_function_mode() for _ in modes[depth:]]
        for mode in [_MODE, *reversed(above)]:
            private.push_function_mode(mode)


def depth() -> int | None:
    """How many function modes are beneath this one, if it is on."""
    modes = private.function_modes()
    return modes.index(_MODE) if _MODE in modes else None


def watching(work: Callable[[], T]) -> T:
    """For the work inside one of torch's functions, such as `backward`, for which torch sets a function mode aside."""
    if not _rounds_once() or _MODE in private.function_modes():
        return work()

    def watched() -> T:
        watch()
        return work()

    return followed_by(watched, stop_watching)


def stop_watching() -> None:
    """Stop on this thread. Any function modes that were entered since stay."""
    modes = private.function_modes()
    if _MODE in modes:
        above = [private.pop_function_mode() for _ in modes[modes.index(_MODE) :]][:-1]
        for other in reversed(above):
            private.push_function_mode(other)
