"""Finds the entry for any operator, and derives the in-place, `out=` and `_foreach_` forms from the plain one."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import compat
from .compat import Operator
from .operators.common import narrow
from .rehearsal import Rehearsals
from .table import TABLE, Entry

_EXACT = Entry("exact")
COMPOSITE = Entry(
    "formula", compat.run_composite, in_mode=True, takes_operator=True, integers=True, complex=True, as_the_caller=True
)
_TENSOR_OPTIONS = ("dtype", "layout", "device", "pin_memory", "memory_format")
# torch's own kernels for these can take minutes in 16 bits, or hold all of attention's scores. So they are not
# rehearsed, and their entries check the arguments and choose the strides.
_COSTLY = {"mm", "bmm", "addmm", "baddbmm", "addbmm", "_grouped_mm", "_trilinear"}
_COSTLY |= {"einsum", "tensordot", "linalg_multi_dot", "scaled_dot_product_attention"}
# These fill an `out=` of any shape, if it has as many elements.
_SEQUENCES = {"arange", "range", "linspace", "logspace"}
# The operators that `_foreach_` forms stand for, where they are not the tensor's method of the same name.
_EACH: dict[str, Callable[..., Any]] = {
    "norm": lambda x, order=2, dtype=None: torch.linalg.vector_norm(x, order, dtype=dtype),
    "powsum": lambda x, order=2, dtype=None: x.to(dtype or x.dtype).abs().pow(order).sum(),
    "pow": torch.pow,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "maximum_": torch.clamp_min_,
    "minimum_": torch.clamp_max_,
}


def name_of(operator: Operator) -> str:
    """Such as "add_" or "c10d::barrier"."""
    return str(compat.schema(operator).name).removeprefix("aten::")


def _listed(name: str, overload: str) -> Entry | None:
    return TABLE.get(f"{name}.{overload or 'default'}") or TABLE.get(name)


def _signature(operator: Operator, ignored: tuple[str, ...]) -> list[tuple[str, str]]:
    arguments = compat.schema(operator).arguments
    return [(a.name, str(a.type)) for a in arguments if not (a.is_out or (a.kwarg_only and a.name in ignored))]


def _like(operator: Operator, name: str) -> Operator | None:
    """The overload of a name that takes the same arguments and has no `out=`."""
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    plain = [other for other in overloads if not _outputs(other)]
    for ignored in ((), _TENSOR_OPTIONS):
        for other in plain:
            if _signature(other, ignored) == _signature(operator, ignored):
                return other
    return None


def _outputs(operator: Operator) -> list[str]:
    return [argument.name for argument in compat.schema(operator).arguments if argument.is_out]


def entry_for(operator: Operator) -> Entry | None:
    """With None, the operator is covered for integers alone."""
    entry = _find(operator)
    if entry is None or "::" in name_of(operator):
        return entry
    if _leaves_writes_uncounted(operator, entry):
        run = partial(_counting_writes, entry.run or operator)
        return replace(entry, run=run, integers=True, complex=True, as_the_caller=True)
    if not _needs_rehearsal(operator, entry):
        return entry
    rehearsals = Rehearsals(operator)
    if entry.route:
        assert entry.run is not None
        return replace(entry, run=partial(rehearsals.run_route, entry.run))
    return replace(entry, rehearsals=rehearsals)


def _leaves_writes_uncounted(operator: Operator, entry: Entry) -> bool:
    """Such as `_foreach_add_`, and `unbind_copy` with `out=`. Autograd would miss a change to a saved tensor."""
    if entry is COMPOSITE or not (entry.run is None or entry.as_the_caller):
        return False
    writes_list = any(x.is_write and str(x.type) == "List[Tensor]" for x in compat.schema(operator).arguments)
    return writes_list and not compat.tracks_own_views(operator)


def _counting_writes(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with compat.counting_writes():
        return run(*args, **kwargs)


def _needs_rehearsal(operator: Operator, entry: Entry) -> bool:
    if entry.run is None or entry.as_the_caller or (entry.every_form and entry.takes_operator):
        return False
    name = name_of(operator)
    if name.startswith("_fused_") or (name.endswith("_") and torch.Tag.nondeterministic_seeded in operator.tags):
        return False  # they work in place, in less memory than a rehearsal takes, and check their own arguments
    return name.removesuffix("_") not in _COSTLY or bool(_outputs(operator))


def _find(operator: Operator) -> Entry | None:
    name, overload = name_of(operator), compat.schema(operator).overload_name
    outputs, in_place = _outputs(operator), name.endswith("_") and not name.endswith("__")
    if own := _listed(name, overload):
        if outputs and compat.is_composite(operator) and not (own.route or compat.tracks_own_views(operator)):
            return COMPOSITE  # whose parts count the write
        if own.run is None or own.every_form or not outputs:
            return own
    elif compat.is_composite(operator):
        return COMPOSITE
    elif operator.is_view or {torch.Tag.inplace_view, torch.Tag.view_copy} & {*operator.tags}:
        return _EXACT
    elif name.startswith("_foreach_") and not outputs:
        return Entry(
            "formula",
            _for_each(name.removeprefix("_foreach_")),
            in_mode=True,
            complex=True,
            integers=True,
            as_the_caller=True,
        )
    if "::" in name:
        return None
    other = _like(operator, name if outputs else name[:-1] if in_place else f"{name}_")
    if other is None:
        return None
    if not (outputs or in_place):
        found = _listed(name_of(other), compat.schema(other).overload_name)
        return found and (found if found.run is None else _from_in_place(found))
    found = _find(other)
    if found is None or found.run is None or found.every_form:
        return found
    if found.in_place and not outputs:
        return replace(found, run=partial(_in_place, found.in_place))
    run = partial(_into_outputs, other, outputs) if outputs else partial(_in_place, other)
    return replace(found, run=run, in_mode=True, complex=True, takes_operator=False, as_the_caller=False)


def _from_in_place(entry: Entry) -> Entry:
    def run(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        assert entry.run is not None
        return entry.run(x.clone(), *args, **kwargs)

    return replace(entry, run=run)


def _write(target: Tensor, result: Tensor) -> Tensor:
    if target.shape != result.shape or not (result.dtype is target.dtype or torch.can_cast(result.dtype, target.dtype)):
        raise RuntimeError(f"a result of {result.dtype} and {result.shape} cannot be written into this tensor")
    return target.copy_(narrow(result, target.dtype) if result.dtype is torch.float64 else result)


def _in_place(plain: Operator, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    result = plain(x, *args, **kwargs)
    return x if result is x else _write(x, result)


def _into_outputs(plain: Operator, names: list[str], *args: Any, **kwargs: Any) -> Any:
    targets, taken = (
        [kwargs.pop(name) for name in names],
        {a.name for a in compat.schema(plain).arguments if a.kwarg_only},
    )
    # A factory or a reduction works in the dtype of its `out`.
    given = {"dtype": kwargs.get("dtype") or targets[0].dtype, "device": targets[0].device}
    results = plain(*args, **kwargs | {name: value for name, value in given.items() if name in taken})
    for target, result in zip(targets, results if len(names) > 1 else [results], strict=True):
        if target.numel() == result.numel() and name_of(plain) in _SEQUENCES:
            result = result.view(target.shape)
        _write(target if target.shape == result.shape else target.resize_(result.shape), result)
    return tuple(targets) if len(names) > 1 else targets[0]


def _for_each(name: str) -> Callable[..., Any]:
    function, scaled = _EACH.get(name) or getattr(Tensor, name), name.startswith("addc")

    def run(*args: Any, **kwargs: Any) -> list[Tensor] | None:
        if scaled and isinstance(args[-1], Tensor):
            args = *args[:-1], args[-1].tolist()
        count = next(len(x) for x in args if isinstance(x, list))
        rows = zip(*(x if isinstance(x, list) else [x] * count for x in args), strict=True)
        results = [function(*row[:3], value=row[3]) if scaled and row[3:] else function(*row, **kwargs) for row in rows]
        return None if name.endswith("_") else results

    return run
