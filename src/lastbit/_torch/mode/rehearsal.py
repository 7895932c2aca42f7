"""Asks torch what a call means: whether it accepts the arguments, and which dtypes and strides the results have.

An entry gives only the values. The rest comes from a rehearsal, which runs torch's own kernel once for each kind of
call (kinds.py), and leaves the arguments and the random generators as they were.
"""

from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from ..._frameworks.torch import compat as torch_compat
from ..._frameworks.torch.plans import Plans
from . import compat
from .arguments import map_tensors, tensors_in
from .compat import Operator
from .kinds import axes_in_memory, describe, kind_of
from .operators.common import narrow, widen

_MOST_REMEMBERED = 1024
# On a GPU, these stop the process for a value that is out of range.
_ASSERTING = ("aten::binary_cross_entropy",)
# These are rehearsed in float32, since in 16 bits they can take minutes on a processor that lacks those formats.
_MULTIPLYING = ("aten::conv", "aten::_conv", "aten::lstm", "aten::gru", "aten::rnn_")


@dataclass(frozen=True)
class Form:
    """One result of torch's: its dtype if that is known, and its axes from the innermost in memory to the outermost."""

    dtype: torch.dtype | None
    axes: tuple[int, ...]


Forms = tuple[Form | None, ...]
"""One for each result. There are none if torch has no answer, as for a 16-bit dtype that its own kernel lacks."""


def _forms_of(results: Any) -> Forms:
    each = results if isinstance(results, tuple) else [results]
    return tuple(Form(y.dtype, axes_in_memory(y)) if isinstance(y, Tensor) else None for y in each)


@lru_cache(_MOST_REMEMBERED)
def _dense_strides(shape: tuple[int, ...], axes: tuple[int, ...]) -> tuple[int, ...] | None:
    if len(shape) != len(axes):
        return None
    strides = [0] * len(shape)
    step = 1
    for axis in axes:
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def _laid_out(x: Tensor | None, form: Form | None) -> Tensor | None:
    if x is None or form is None:
        return x
    strides = _dense_strides(x.shape, form.axes)
    if strides is None or x.stride() == strides:
        return x
    if x.permute(form.axes[::-1]).is_contiguous():  # only the strides of axes of length 1 differ
        return x.as_strided(x.shape, strides)
    return x.new_empty_strided(x.shape, strides).copy_(x)


def in_forms(results: Any, forms: Forms) -> Any:
    """What an entry has computed, with the dtypes and strides of torch's results."""
    if not forms:
        return results
    if isinstance(results, Tensor):
        form = forms[0]
        if form is not None and results.dtype is not form.dtype:
            results = narrow(results, form.dtype or results.dtype)
        return _laid_out(results, form)
    return tuple(map(_laid_out, results, forms)) if isinstance(results, tuple) else results


def _overlap(target: Tensor, x: Tensor) -> int:
    """0 for none, 1 for some, and 2 from the same address. It is as rough as torch's own check."""
    distance = x.data_ptr() - target.data_ptr()
    return (-x.nbytes < distance < target.nbytes) * (1 + (distance == 0))


def _with_own_memory(targets: list[Tensor], values: list[Any]) -> list[Any]:
    """The same arguments, but with new memory for those that are written, and for those that overlap them."""
    tensors = tensors_in(values)
    copies: dict[int, Tensor] = {}
    for target in targets:
        memory = target.untyped_storage()
        sharing = [x for x in tensors if x.untyped_storage() is memory and _overlap(target, x)]
        if len(sharing) < 2:
            copies[id(target)] = target.new_empty_strided(target.shape, target.stride())
        elif id(target) not in copies:
            memory = memory.clone()
            for x in sharing:
                copies[id(x)] = x.new_empty(0).set_(memory, x.storage_offset(), x.shape, x.stride())
    return map_tensors(lambda x: copies.get(id(x), x), values)


def _harmless(first_index: int, x: Tensor) -> Tensor:
    """Autograd must record nothing. On a GPU, an index that is out of range would stop the process."""
    return torch.full_like(x, first_index) if not x.is_cpu and x.dtype in (torch.int32, torch.int64) else x.detach()


def _has_no_answer(error: Exception, tensors: list[Tensor]) -> bool:
    """Whether torch's kernel fails for a reason that is no fault of the call."""
    if isinstance(error, NotImplementedError):  # the mode has 16-bit forms that a device's kernel may lack
        return any(x.is_floating_point() and x.itemsize < 4 for x in tensors)
    if "MKL FFT error" in str(error):  # it takes no empty batch, and at most seven axes
        return True
    refused = torch.are_deterministic_algorithms_enabled() and "deterministic" in str(error)
    # Whether a matrix is singular depends on its values and on roundings, so that is the entry's to say.
    return refused or isinstance(error, torch.OutOfMemoryError | torch.linalg.LinAlgError)


def written_arguments(operator: Operator) -> list[str]:
    """By name. Batch normalization writes its running statistics, though its schema does not say so."""
    return [x.name for x in compat.schema(operator).arguments if x.is_write or x.name.startswith("running_")]


class Rehearsals:
    """What torch has said of one operator."""

    def __init__(self, operator: Operator) -> None:
        schema = compat.schema(operator)
        self._operator = operator
        self._names = [argument.name for argument in schema.arguments]
        self._outs = [argument.name for argument in schema.arguments if argument.is_out]
        self._in_place = schema.name.endswith("_")
        self._mutable = schema.is_mutable
        self._written = written_arguments(operator)
        self._random = torch.Tag.nondeterministic_seeded in operator.tags
        self._asserts = self._random or schema.name in _ASSERTING
        # A backward pass gets what the mode's forward pass saved, which may be wider than torch's kernel takes.
        self._backward = "backward" in schema.name
        self._multiplies = schema.name.startswith(_MULTIPLYING)
        self._first_index = int(any("pivots" in name for name in self._names))  # LAPACK counts rows from 1
        self._by_description: Plans[Forms] = Plans(_MOST_REMEMBERED)
        self._by_kind: dict[Hashable, Forms] = {}

    def forms(self, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> Forms:
        """Those of a call's results. For a call that torch refuses, this raises torch's error."""
        values = (*args, *kwargs, *kwargs.values()) if kwargs else args
        overlaps = self._overlaps(tensors) if self._mutable else None
        description = describe(values), overlaps, torch.get_default_dtype()
        forms = self._by_description.get(description)
        if forms is None:
            kind = kind_of(values), *description[1:]
            forms = self._by_kind.get(kind)
            if forms is None:
                forms = self._by_kind[kind] = self._rehearse(args, kwargs, tensors)
            self._by_description.keep(description, forms)
        return forms

    def recall(self, args: Any, kwargs: dict[str, Any]) -> Forms | None:
        """The forms, if a call just like this one has been through `run` and wrote to no argument."""
        values = (*args, *kwargs, *kwargs.values()) if kwargs else args
        try:
            return self._by_description.get((describe(values), None, torch.get_default_dtype()))
        except RuntimeError:  # a nested or sparse tensor has no such description
            return None

    def _overlaps(self, tensors: list[Tensor]) -> tuple[int, ...]:
        if self._outs:
            return tuple([_overlap(tensors[-1], x) for x in tensors[:-1]])
        return tuple([_overlap(tensors[0], x) for x in tensors[1:]])

    def _rehearse(self, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> Forms:
        given = dict(zip(self._names, args, strict=False)) | kwargs
        if self._random and "generator" not in self._names and given.get("dropout", True):
            return ()  # it would draw from the program's generator
        if any(not x.is_cpu and (self._asserts or not x.numel()) for x in tensors):
            return ()
        try:
            with compat.without_modes(), compat.without_routes():
                return self._run_own_kernel(given)
        except Exception as error:  # whatever type torch chose
            if self._backward or _has_no_answer(error, tensors):
                return ()
            raise

    def _run_own_kernel(self, given: dict[str, Any]) -> Forms:
        if "generator" in self._names:
            device = next((x.device for x in tensors_in(given.values())), given.get("device") or "cpu")
            given["generator"] = torch.Generator(device)
        if self._operator is torch.ops.aten.native_group_norm_backward.default:
            given["output_mask"] = [True, *given["output_mask"][1:]]  # else it crashes on channels that lie last
        targets = tensors_in(given.get(name) for name in self._written)
        values = map_tensors(partial(_harmless, self._first_index), _with_own_memory(targets, list(given.values())))
        dtypes = {x.dtype for x in tensors_in(values) if x.is_floating_point()}
        slow = self._multiplies and len(dtypes) == 1 and all(x.is_cpu for x in tensors_in(values))
        if slow or (self._backward and len(dtypes) > 1):
            with suppress(RuntimeError):  # so that the error names the user's dtypes
                results = self._operator(**dict(zip(given, map_tensors(widen, values), strict=True)))
                return tuple(form and Form(None, form.axes) for form in _forms_of(results))
        return _forms_of(self._operator(**dict(zip(given, values, strict=True))))

    def run(self, compute: Callable[[], Any], args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
        """What an entry computes, in the forms of torch's results."""
        forms = self.forms(args, kwargs, tensors)
        if self._in_place or not forms:
            return compute()
        if self._outs:
            return _into_outs(compute, [kwargs[name] for name in self._outs], forms)
        return in_forms(compute(), forms)

    def run_route(self, route: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """As `run`, but above autocast, `vmap` and tensor subclasses, where torch's kernel may not be asked."""
        tensors = tensors_in([*args, *kwargs.values()])
        plain = all(type(x) in (Tensor, torch.nn.Parameter) for x in tensors)
        if self._in_place or not plain or compat.is_autocast_on() or torch_compat.in_functorch():
            return route(*args, **kwargs)
        return self.run(lambda: route(*args, **kwargs), args, kwargs, tensors)


def _into_outs(compute: Callable[[], Any], outs: list[Tensor], forms: Forms) -> Any:
    """An `out=` keeps its own strides, unless it had to be resized."""
    shapes = [out.shape for out in outs]
    results = compute()
    for out, shape, form in zip(outs, shapes, forms, strict=False):
        if out.shape != shape and (values := _laid_out(out, form)) is not out:
            assert values is not None
            out.as_strided_(values.shape, values.stride()).copy_(values)
    return results
