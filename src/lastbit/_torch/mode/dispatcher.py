"""Receives each operator that torch runs, below autograd, and runs its entry in the table."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from operator import attrgetter
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..._frameworks.torch import compat as torch_compat
from . import compat, operators, sharded  # noqa: F401  (the operators fill the table)
from .arguments import (
    is_inexact,
    is_ordinary,
    is_ordinary_and_real,
    is_ordinary_float,
    map_tensors,
    require_ordinary,
    tensors_in,
)
from .blocks import Refusal, Visits
from .compat import Operator
from .rehearsal import in_forms
from .table import Entry, NotCovered
from .variants import COMPOSITE, entry_for, name_of

_TINY = 5e-324
# These take integers alone. But a packed weight's layout depends on the processor, and bytes are averaged in floats.
_VARYING = "_convert_weight_to_int4pack", "_convert_weight_to_int4pack_for_cpu", "_upsample_inter_area2d"
_IS_META = attrgetter("is_meta")
# An operator's hash is computed in Python, and it lives as long as torch does.
_ENTRIES: dict[int, Entry | None] = {}


class Dispatcher(compat.Mode):
    """Runs the table. scope.py's subclass is a thread's mode, and a twin of it receives the operators of formulas."""

    def __init__(self, visits: Visits, in_formula: bool = False) -> None:
        super().__init__(visits)
        self._is_outer = not in_formula
        self._for_formulas: Dispatcher = self if in_formula else Dispatcher(visits, True)

    def __torch_dispatch__(self, operator: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return self._for_subclasses(operator, types, args, kwargs or {})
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
            # A call just like one that has been rehearsed has passed all the checks of `_run`.
            forms = entry.rehearsals.recall(args, kwargs) if entry and entry.rehearsals and self._is_outer else None
            if entry and forms is not None and not torch_compat.in_fake_mode():
                return in_forms(self._compute(operator, entry, args, kwargs), forms)
            return self._run(operator, entry, args, kwargs)
        except NotCovered as cause:
            self.visits.report(f"{operator} {cause}".strip())
        return operator(*args, **kwargs)

    def _for_subclasses(self, operator: Operator, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Any but a DTensor goes first, and the operators that it calls come back here. Fake tensors have no values."""
        if torch_compat.in_fake_mode():
            return operator(*args, **kwargs)
        if not sharded.TYPES.issuperset(types):
            return NotImplemented
        if id(operator) not in _ENTRIES:
            _ENTRIES[id(operator)] = entry_for(operator)
        entry = _ENTRIES[id(operator)]
        if entry is COMPOSITE and self._is_outer and torch.is_inference_mode_enabled():
            return self._as_the_caller(operator, any(x.is_cuda for x in tensors_in(args)), args, kwargs)
        if entry and sharded.entry.takes_apart(operator, entry):
            assert entry.run is not None
            return self._call(entry, entry.run, (operator, *args) if entry.takes_operator else args, kwargs)
        return sharded.entry.run(self, operator, args, kwargs)

    def _run(self, operator: Operator, entry: Entry | None, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors = tensors_in([*args, *kwargs.values()] if kwargs else args)
        # Most calls are of this sort, and need none of the checks for the others.
        usual = bool(tensors) and all(map(is_ordinary_float, tensors))
        on_meta = not usual and any(map(_IS_META, tensors))
        if on_meta or ("device" in kwargs and str(kwargs["device"]).startswith("meta")) or torch_compat.in_fake_mode():
            return operator(*args, **kwargs)
        if entry is COMPOSITE and self._is_outer and torch.is_inference_mode_enabled():
            return self._as_the_caller(operator, any(x.is_cuda for x in tensors), args, kwargs)
        if not (usual or any(map(is_inexact, tensors)) or (entry and entry.integers)):
            if entry is None and (torch.Tag.nondeterministic_seeded in operator.tags or name_of(operator) in _VARYING):
                raise NotCovered
            result = operator(*args, **kwargs)
            if (first := next(filter(is_inexact, tensors_in([result])), None)) is None:
                return result
            args = map_tensors(lambda x: x.to(first.dtype), args)
        if entry is None:
            raise NotCovered
        ordinary = usual or all(map(is_ordinary if entry.complex else is_ordinary_and_real, tensors))
        if not (ordinary or (entry.in_mode and entry.complex)):
            for x in tensors:
                require_ordinary(x, entry.complex)
        if entry.rehearsals is None or not self._is_outer or not ordinary:
            return self._compute(operator, entry, args, kwargs)
        return entry.rehearsals.run(partial(self._compute, operator, entry, args, kwargs), args, kwargs, tensors)

    def _compute(self, operator: Operator, entry: Entry, args: Any, kwargs: dict[str, Any]) -> Any:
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
        # Its own kernel for views would see a result that the operators within had already made a view.
        below = compat.has_autocast_rule(operator, cuda) or compat.tracks_own_views(operator)
        with nullcontext() if below else compat.with_callers_keys():
            return compat.call_in(self, compat.run_composite, (operator, *args), kwargs)

    def _call(self, entry: Entry, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if not entry.in_mode:
            return function(*args, **kwargs)
        return compat.call_in(self if entry.as_the_caller else self._for_formulas, function, args, kwargs)


def raise_as_torch(error: Exception, operator: Operator, args: Any, kwargs: dict[str, Any]) -> NoReturn:
    """For wrong arguments, raise the error that torch would, since it is in the user's terms. Else raise this one.

    torch's operator runs on the CPU, as a bad index in a CUDA kernel would end all use of the card. Another library's
    is never run, as it may be a collective that the other ranks do not join.
    """
    if not isinstance(error, Refusal | torch.OutOfMemoryError):
        if operator.namespace == "aten":
            copy = compat.schema(operator).is_mutable
            # The CPU may lack a kernel that CUDA has.
            lacking = [NotImplementedError] if any(x.is_cuda for x in tensors_in(args)) else []
            try:
                with compat.without_modes(), compat.without_routes(), suppress(*lacking):
                    operator(*_on_the_cpu(args, copy), **{name: _on_the_cpu(x, copy) for name, x in kwargs.items()})
            except Exception as own:  # whatever type torch chose
                raise own from None
        error.add_note(f"This came from reproducible()'s form of {name_of(operator)}.")
    raise error


def _on_the_cpu(value: Any, copy: bool) -> Any:
    if isinstance(value, list | tuple):
        return [_on_the_cpu(x, copy) for x in value]
    if isinstance(value, Tensor):
        return value.cpu() if value.is_cuda else value.clone() if copy else value
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("cpu")
    if isinstance(value, torch.Generator) and value.device.type == "cuda":
        return torch.Generator()
    return value
