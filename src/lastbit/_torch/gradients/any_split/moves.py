"""The rules for the operators that stand between a reduction and a parameter: views, casts, sums and scatters."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...mode.arguments import map_tensors
from .. import compat
from .shards import whole
from .terms import Shape, Step, Term, kept_shape, permuting, placing, reshaping, scattering, stacked_addends, summing
from .unrounded import Call, Unrounded, element_by_element, rule

aten = torch.ops.aten

rule(aten.index.Tensor, aten._prelu_kernel_backward.default)(element_by_element)


def _shape_of(call: Call, x: Tensor) -> Shape:
    """Of the result, for an operator whose one tensor is its first argument."""
    with compat.without_modes():
        return call.operator(torch.empty(x.shape, device="meta"), *call.args[1:], **call.kwargs).shape


def _is_zero(x: Tensor | float) -> bool:
    return not (isinstance(x, Unrounded) or (x.any() if isinstance(x, Tensor) else x))


@rule(aten.new_zeros.default)
def _zeros(call: Call, x: Unrounded, shape: Shape, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return torch.zeros(shape, dtype=dtype or x.dtype, device=x.device)


@rule(aten._to_copy.default)
def _cast(call: Call, x: Unrounded, dtype: torch.dtype | None = None, device: Any = None, **_: Any) -> Any:
    dtype = dtype or x.dtype
    if not dtype.is_floating_point:
        return NotImplemented
    if device is None or device == x.device:
        return call.result(x.terms, x.shape, dtype)
    moving = Step(lambda values: values.to(device), lambda places: places)
    return Unrounded([term.then(moving) for term in x.terms], call.run, x.shape, dtype, device)


@rule(
    aten.view.default,
    aten._unsafe_view.default,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
    aten.unsqueeze.default,
    adds=False,
)
def _reshape(call: Call, x: Unrounded, *_: Any) -> Unrounded:
    shape = _shape_of(call, x)
    return call.after(x, shape, reshaping(x.shape, shape))


@rule(aten.permute.default, adds=False)
def _permute(call: Call, x: Unrounded, order: Sequence[int]) -> Unrounded:
    order = [axis % x.ndim for axis in order]
    return call.after(x, [x.shape[axis] for axis in order], permuting(order))


@rule(aten.t.default, aten.transpose.int, adds=False)
def _transpose(call: Call, x: Unrounded, first: int = 0, second: int = -1) -> Unrounded:
    order = list(range(x.ndim))
    if order:
        order[first], order[second] = order[second], order[first]
    return _permute(call, x, order)


@rule(
    aten.slice.Tensor,
    aten.select.int,
    aten.neg.default,
    aten.flip.default,
    aten.roll.default,
    aten.tril.default,
    aten.triu.default,
    adds=False,
)
def _as_it_is(call: Call, x: Unrounded, *settings: Any) -> Unrounded:
    operator = call.operator
    return call.after(x, _shape_of(call, x), Step(lambda values: operator(values, *settings)))


@rule(aten.constant_pad_nd.default, adds=False)
def _pad(call: Call, x: Unrounded, pads: Sequence[int], value: float = 0) -> Any:
    return NotImplemented if value else _as_it_is(call, x, pads)


@rule(aten.slice_backward.default, adds=False)
def _into_slice(call: Call, x: Unrounded, shape: Shape, *where: int) -> Unrounded:
    return call.after(x, shape, placing(shape, lambda out: aten.slice.Tensor(out, *where)))


@rule(aten.select_backward.default, adds=False)
def _into_selection(call: Call, x: Unrounded, shape: Shape, axis: int, index: int) -> Unrounded:
    return call.after(x, shape, selection(shape, axis, index))


def selection(shape: Shape, axis: int, index: int) -> Step:
    return placing(shape, lambda out: out.select(axis, index))


def _span(shape: Shape, axis: int, start: int, length: int) -> Step:
    return placing(shape, lambda out: out.narrow(axis, start, length))


@rule(aten.cat.default, adds=False)
def _concatenate(call: Call, parts: Sequence[Tensor], axis: int = 0) -> Any:
    """The parts of a split that were not used have zeros."""
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    terms = []
    start = 0
    for part in parts:
        if isinstance(part, Unrounded):
            terms += [term.then(_span(shape, axis, start, part.shape[axis])) for term in part.terms]
        elif not _is_zero(part):
            return NotImplemented
        start += part.shape[axis]
    return call.result(terms, shape)


@rule(aten.stack.default, adds=False)
def _stack(call: Call, parts: Sequence[Tensor], axis: int = 0) -> Any:
    shape = list(parts[0].shape)
    shape.insert(axis % (len(shape) + 1), len(parts))
    terms = []
    for index, part in enumerate(parts):
        if isinstance(part, Unrounded):
            terms += [term.then(selection(shape, axis, index)) for term in part.terms]
        elif not _is_zero(part):
            return NotImplemented
    return call.result(terms, shape)


@rule(aten.masked_fill.Scalar, adds=False)
def _mask(call: Call, x: Tensor, dropped: Tensor, value: Tensor | float) -> Any:
    if not (isinstance(x, Unrounded) and _is_zero(value) and torch.broadcast_shapes(x.shape, dropped.shape) == x.shape):
        return NotImplemented
    return call.after(x, x.shape, _masking(dropped))


def _masking(dropped: Tensor) -> Step:
    dropped = whole(dropped).clone()  # its owner may write to it
    return Step(lambda values: values.masked_fill(dropped, 0))


@rule(aten.where.self, adds=False)
def _where(call: Call, chosen: Tensor, x: Tensor, y: Tensor) -> Any:
    return _mask(call, x, ~chosen, y) if isinstance(x, Unrounded) else _mask(call, y, chosen, x)


@rule(aten.sum.default, aten.sum.dim_IntList)
def _sum(call: Call, x: Unrounded, axes: Sequence[int] | None = None, keep: bool = False, dtype: Any = None) -> Any:
    if dtype is not None:
        return NotImplemented
    step = summing(x.shape, axes or range(x.ndim))
    kept = kept_shape(x.shape, step.axes)
    if keep:
        return call.after(x, kept, step)
    shape = [length for axis, length in enumerate(x.shape) if axis not in step.axes]
    return call.after(x, shape, step, reshaping(kept, shape))


@rule(aten.embedding_dense_backward.default)
def _embedding(call: Call, x: Unrounded, ids: Tensor, count: int, padding: int, by_frequency: bool) -> Any:
    if by_frequency:
        return NotImplemented
    rows = whole(ids).reshape(-1).to(torch.int64, copy=True)
    width = x.shape[-1]
    steps = [reshaping(x.shape, (len(rows), width))]
    if padding >= 0:
        steps.append(_masking(rows.unsqueeze(1) == padding))
    return call.after(x, (count, width), *steps, scattering(rows, count))


def _scatter(call: Call, target: Tensor, x: Tensor, settings: Sequence[Any], *after: Any) -> Any:
    """For an operator that takes its target, some settings, and then the values that it adds to that."""
    if not (isinstance(x, Unrounded) and _is_zero(target)):
        return NotImplemented
    operator = call.operator
    shape = target.shape
    settings = map_tensors(whole, settings)
    step = Step(lambda values: operator(values.new_zeros(shape), *settings, values, *after), addends=max(x.numel(), 1))
    return call.after(x, shape, step)


@rule(aten.index_add.default, aten.scatter_add.default)
def _add_along_axis(call: Call, target: Tensor, axis: int, index: Tensor, x: Tensor, alpha: float = 1) -> Any:
    return _scatter(call, target, x, [axis, index]) if alpha == 1 else NotImplemented


@rule(aten.index_put.default)
def _add_at_indices(call: Call, target: Tensor, indices: Sequence[Any], x: Tensor, accumulate: bool = False) -> Any:
    return _scatter(call, target, x, [indices], True) if accumulate else NotImplemented


@rule(aten.add.Tensor, adds=False)
def _join(call: Call, x: Tensor, y: Tensor, alpha: float = 1) -> Any:
    """Autograd adds up the gradients from a tensor's uses."""
    if alpha != 1 or not isinstance(y, Tensor) or x.shape != y.shape:
        return NotImplemented
    if any(each.stage == "by example" for each in call.unrounded):
        return _join_by_example(call, x, y)
    if isinstance(x, Unrounded) and isinstance(y, Unrounded):
        return call.result([*x.terms, *y.terms], x.shape).at_stage("exact")
    return NotImplemented


@rule(aten.clone.default)
def _clone(call: Call, x: Unrounded, **_: Any) -> Any:
    """This and `copy_` are how the mode joins the uses of a tensor that passes through FSDP's modules.

    A group norm's formula copies a given gradient, to put its channels last as the input has them.
    """
    return x.at_stage(x.stage) if x.stage == "by example" else element_by_element(call)


@rule(aten.copy_.default)
def _copy(call: Call, target: Tensor, x: Tensor, *_: Any) -> Any:
    if not (isinstance(target, Unrounded) and isinstance(x, Unrounded) and target.stage == x.stage == "by example"):
        return NotImplemented
    target.terms = x.terms
    target.rounded = x.rounded
    return target


def _join_by_example(call: Call, x: Tensor, y: Tensor) -> Any:
    """A micro-batch of one example has no sum over the batch, so autograd adds its gradients and rounds. This does the
    same for each example, and leaves the sum for later."""
    operands = [each for each in (x, y) if not _is_zero(each)]  # as for a checkpoint's result that nothing used
    terms = [term for each in operands for term in (each.terms if isinstance(each, Unrounded) else [Term(each)])]
    values = [term.values for term in terms if term.values is not None]
    if len(terms) == 1 or len(values) < len(terms):  # a product is never plain, whatever the split
        return call.result(terms, x.shape).at_stage("by example")
    total = None
    for term, own in zip(terms, values, strict=True):
        stack = stacked_addends(whole(own), term.steps)
        if stack is None or (total is not None and total.shape != stack.shape):
            return NotImplemented
        total = stack if total is None else total + stack
    assert total is not None
    steps = summing(total.shape, [0]), reshaping((1, *x.shape), x.shape)
    return call.result([Term(total, steps)], x.shape).at_stage("by example")
