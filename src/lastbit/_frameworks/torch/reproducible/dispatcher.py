"""Receives each operator that torch runs, below autograd, and runs its entry in the table."""

import sys
import sysconfig
import traceback
import warnings
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import enable_reentrant_dispatch

from .. import compat as torch_compat
from . import compat, operators  # noqa: F401  (they fill the table)
from .arguments import is_inexact, map_tensors, require_ordinary, tensors_in
from .compat import Operator
from .table import Entry, NotCovered
from .variants import COMPOSITE, entry_for, name_of

_TINY = 5e-324
_INTERNAL = str(Path(torch.__file__).parent), str(Path(__file__).parents[3])
_LIBRARIES = *_INTERNAL, *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
# An operator's hash is computed in Python, and it lives as long as torch does.
_ENTRIES: dict[int, Entry | None] = {}


def users_line() -> str | None:
    """The innermost line of the user's own code; and of a library's, if that made the call."""
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe(1))]
    outside = [(file, line) for file, line in frames if not file.startswith(_INTERNAL) and "<frozen" not in file]
    own = [(file, line) for file, line in outside if file.startswith("<") or not file.startswith(_LIBRARIES)]
    places = [f"{file}:{line}" for file, line in dict.fromkeys(own[:1] + outside[:1])]
    return ", by way of ".join(places) or None


@dataclass(eq=False)
class Scope:
    """One `reproducible()` that is in force: whether it refuses what is not covered, and where it first met each."""

    strict: bool
    uncovered: dict[str, str]


class Dispatcher(compat.Mode):
    """One thread's mode, which autograd's threads share. A twin of it receives the operators that formulas call."""

    def __init__(self, scopes: list[Scope], in_formula: bool = False) -> None:
        super().__init__()
        self.scopes, self.cleanup = scopes, ExitStack()
        self._for_formulas: Dispatcher = self if in_formula else Dispatcher(scopes, True)

    def __torch_dispatch__(self, operator: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            # The subclass goes first, and the operators that it calls come back here. Fake tensors have no values.
            return operator(*args, **kwargs or {}) if torch_compat.in_fake_mode() else NotImplemented
        if not _TINY + _TINY > 0.0:
            raise RuntimeError(
                "this thread flushes subnormals to zero, which changes torch's own arithmetic; "
                "call torch.set_flush_denormal(False) before reproducible()"
            )
        try:
            entry = _ENTRIES[id(operator)]
        except KeyError:
            entry = _ENTRIES[id(operator)] = entry_for(operator)
        kwargs = kwargs or {}
        if entry is not None and (entry.run is None or (entry.exact_if and entry.exact_if(*args, **kwargs))):
            return operator(*args, **kwargs)
        try:
            return self._run(operator, entry, args, kwargs)
        except NotCovered as cause:
            self._report(f"{operator} {cause}".strip())
        return operator(*args, **kwargs)

    def _run(self, operator: Operator, entry: Entry | None, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors = list(tensors_in([*args, *kwargs.values()] if kwargs else args))
        on_meta = any(x.is_meta for x in tensors) or getattr(kwargs.get("device"), "type", None) == "meta"
        if on_meta or torch_compat.in_fake_mode():
            return operator(*args, **kwargs)
        if entry is COMPOSITE and self._for_formulas is not self and torch.is_inference_mode_enabled():
            return self._as_the_caller(operator, any(x.is_cuda for x in tensors), args, kwargs)
        if not (any(map(is_inexact, tensors)) or (entry and entry.integers)):
            if entry is None and torch.Tag.nondeterministic_seeded in operator.tags:
                raise NotCovered
            result = operator(*args, **kwargs)
            if (first := next(filter(is_inexact, tensors_in([result])), None)) is None:
                return result
            args = map_tensors(lambda x: x.to(first.dtype), args)
        if entry is None:
            raise NotCovered
        if not (entry.in_mode and entry.complex):
            for x in tensors:
                require_ordinary(x, entry.complex)
        assert entry.run is not None
        try:
            result = self._call(entry, entry.run, (operator, *args) if entry.takes_operator else args, kwargs)
            if result is NotImplemented:
                result = self._call(entry, compat.run_composite, (operator, *args), kwargs)
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:
            raise_as_torch(error, operator, args, kwargs)
        return result

    def _as_the_caller(self, operator: Operator, cuda: bool, args: Any, kwargs: dict[str, Any]) -> Any:
        """Autograd takes a composite operator apart while autocast is still on. With no autograd it arrives whole."""
        compat.push_mode(self)
        try:
            with nullcontext() if compat.has_autocast_rule(operator, cuda) else enable_reentrant_dispatch():
                return compat.run_composite(operator, *args, **kwargs)
        finally:
            compat.pop_mode(None)

    def _call(self, entry: Entry, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if not entry.in_mode:
            return function(*args, **kwargs)
        compat.push_mode(self._for_formulas)
        try:
            return function(*args, **kwargs)
        finally:
            compat.pop_mode(None)

    def _report(self, name: str) -> None:
        place = users_line() or "the backward pass"
        if not self.scopes or self.scopes[-1].strict:
            raise Refusal(
                f"reproducible() does not cover {name}, called at {place}. Its bits may differ between machines: "
                "use another operation, move it outside the mode, or pass strict=False to run it with a warning"
            ) from None
        new = name not in self.scopes[-1].uncovered
        for scope in self.scopes:
            scope.uncovered.setdefault(name, place)
        if new:
            warnings.warn(f"{name}, called at {place}, is not covered, so its bits may vary", RuntimeWarning, 1)


class Refusal(NotImplementedError):
    """The error for an operator that is not covered."""


def raise_as_torch(error: Exception, operator: Operator, args: Any, kwargs: dict[str, Any]) -> NoReturn:
    """For wrong arguments, raise the error that torch would, since it is in the user's terms. Else raise this one."""
    if not isinstance(error, Refusal | torch.OutOfMemoryError):
        if compat.schema(operator).is_mutable:
            args, kwargs = _copies(args), dict(zip(kwargs, _copies(kwargs.values()), strict=True))
        try:
            with compat.without_modes(), suppress(NotImplementedError):
                operator(*args, **kwargs)
        except Exception as own:  # whatever type torch chose
            raise own from None
        error.add_note(f"This came from reproducible()'s form of {name_of(operator)}.")
    raise error


def _copies(values: Any) -> list[Any]:
    return map_tensors(Tensor.clone, values)
