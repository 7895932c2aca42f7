"""Operations as Dask graphs. Each task is a pure function of its chunks, so a lost one can simply run again."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial, reduce
from itertools import accumulate, pairwise
from typing import Any

import dask.array as da
import numpy as np
from dask.core import flatten

from ..._operations.base import Operation, as_tuple, declared_split, from_tuple
from ..._operations.splitting import Partial, Split

# An array or a constant, and the label of each of its axes.
Operand = tuple[Any, tuple[Hashable, ...] | None]


def checked_chunk(chunk: Any, dtype: np.dtype) -> np.ndarray:
    """Kernels are chosen by the declared dtype, which Dask takes on trust."""
    if isinstance(chunk, np.ma.MaskedArray):
        raise TypeError("masked chunks are not supported, as the mask would be lost; pass dask.array.ma.filled(x, 0)")
    if not isinstance(chunk, np.ndarray | np.generic | int | float | complex):
        raise TypeError(f"chunks must be NumPy arrays, not {type(chunk).__name__}; convert them with x.map_blocks")
    chunk = np.asarray(chunk)
    if chunk.dtype.name != dtype.name:
        raise TypeError(f"a Dask array of {dtype} has a chunk of {chunk.dtype}; declare the dtype that it really has")
    return chunk


def apply(operation: Operation, *arrays: Any) -> Any:
    ranks = [x.ndim for x in arrays]
    split = declared_split(operation, ranks, "Dask arrays", "x.compute()")
    operands = [_operand(operation, split, index, x) for index, x in enumerate(arrays)]
    summands = operation.summands(*ranks)
    merged = split.merged_labels(range(len(arrays)))
    cut = {label for x, labels in operands if labels for label, n in zip(labels, x.numblocks, strict=True) if n > 1}
    if len(summands) > 1 or cut.intersection(merged):
        partials = [_partials(one, split, inputs, operands) for one, inputs in summands]
        chunks = _blockwise(partial(_finish, operation), split.kept, [(x, tuple(split.kept)) for x in partials])
    else:
        chunks = _each_chunk(operation, split, operands)
    return from_tuple([_result(operation, split, arrays, chunks, index) for index in range(len(operation.dtypes))])


def _operand(operation: Operation, split: Split, index: int, x: Any) -> Operand:
    """An input, cut only where the operation allows."""
    if not isinstance(x, da.Array):
        return x, None
    for axis, step in enumerate(map(split.step, split.inputs[index])):
        if step == 0 and x.numblocks[axis] > 1:
            raise ValueError(f"{operation.title} needs axis {axis} in one chunk; pass x.rechunk({{{axis}: -1}})")
        if step > 1:
            _require_sizes(operation, x)
            cuts = {0, x.shape[axis], *(cut // step * step for cut in accumulate(x.chunks[axis]))}
            x = x.rechunk({axis: tuple(b - a for a, b in pairwise(sorted(cuts))) or (0,)})
    return x, tuple((index, axis, None) if label is None else label for axis, label in enumerate(split.inputs[index]))


def _require_sizes(operation: Operation, x: Any) -> None:
    if math.isnan(x.size):
        raise ValueError(f"{operation.title} depends on each element's position; pass x.compute_chunk_sizes()")


def _blockwise(
    task: Callable[..., Any], labels: Sequence[Hashable], operands: Sequence[Operand], **options: Any
) -> Any:
    """An array whose chunks are whatever the task returns, unless a `meta` says that they are arrays."""

    def names(given: Iterable[Hashable]) -> tuple[str, ...]:
        return tuple(map(repr, given))  # Dask sorts them

    for option in options.keys() & {"new_axes", "adjust_chunks"}:
        options[option] = dict(zip(names(options[option]), options[option].values(), strict=True))
    options.setdefault("meta", np.empty((0,) * len(labels), object))
    arguments = (entry for x, own in operands for entry in (x, None if own is None else names(own)))
    return da.blockwise(task, names(labels), *arguments, token="lastbit", **options)


def _chunk_task(function: Callable[..., Any], operands: Sequence[Operand]) -> Callable[..., Any]:
    return partial(_on_chunks, function, [(x.dtype, labels or ()) for x, labels in operands])


def _on_chunks(function: Callable[..., Any], kinds: Sequence[tuple[np.dtype, Sequence[Hashable]]], *given: Any) -> Any:
    """A chunk comes inside a list for each of its axes that the result lacks."""
    chunks = [checked_chunk(next(flatten([x])), dtype) for x, (dtype, _) in zip(given, kinds, strict=True)]
    sizes = {pair for x, (_, labels) in zip(chunks, kinds, strict=True) for pair in zip(labels, x.shape, strict=False)}
    if len(sizes) > len(dict(sizes)):
        raise ValueError(f"chunks of shapes {[x.shape for x in chunks]} do not match; pass x.compute_chunk_sizes()")
    return function(*chunks)


def _each_chunk(operation: Operation, split: Split, operands: Sequence[Operand]) -> Any:
    task = _chunk_task(operation, operands)
    if split.positional is None:
        return _blockwise(task, split.kept, operands)
    x, labels = operands[0]
    _require_sizes(operation, x)
    numbers = [(da.arange(n, chunks=1), (label,)) for n, label in zip(x.numblocks, labels or (), strict=True)]
    placed = partial(_in_place, operation, split.positional, [(0, *accumulate(sizes)) for sizes in x.chunks], task)
    return _blockwise(placed, split.kept, [*operands, *numbers], align_arrays=False)


def _in_place(operation: Operation, index: int, edges: Sequence[Sequence[int]], task: Any, *arguments: Any) -> Any:
    """Run a task on chunks, which are followed by the first one's number along each axis."""
    chunks, numbers = list(arguments[: len(arguments) - len(edges)]), arguments[len(arguments) - len(edges) :]
    spans = [range(cuts[i], cuts[i + 1]) for cuts, (i,) in zip(edges, numbers, strict=True)]
    if (shape := np.shape(chunks[0])) != (declared := tuple(map(len, spans))):
        raise ValueError(f"a chunk declared as {declared} has shape {shape}; pass x.compute_chunk_sizes()")
    chunks[index] = operation.for_piece(spans, tuple(cuts[-1] for cuts in edges), chunks[index])
    return task(*chunks)


def _partials(summand: Operation, split: Split, inputs: Sequence[int], operands: Sequence[Operand]) -> Any:
    """An array, over the kept axes, whose every chunk is a `Partial` of all the pieces along the merged ones."""
    merged, own = split.merged_labels(inputs), [operands[index] for index in inputs]
    task = _chunk_task(summand.partial, own)
    parts = _blockwise(task, [*split.kept, *merged], own, adjust_chunks=dict.fromkeys(merged, 1))
    axes, name = tuple(range(len(split.kept), parts.ndim)), f"lastbit-{summand.title}"
    if not axes:
        return parts
    return da.reduction(parts, _merge, _merge, axes, dtype=object, name=name, concatenate=False, meta=parts._meta)


def _merge(parts: Any, **_: Any) -> Partial:
    merged: Partial = reduce(lambda a, b: a.merge(b), flatten([parts]))
    return merged


def _finish(operation: Operation, *parts: Partial) -> Any:
    return operation.finish(_merge(list(parts)))


def _pick(index: int, results: Any) -> Any:
    return as_tuple(results)[index][()]


def _result(operation: Operation, split: Split, arrays: Sequence[Any], chunks: Any, index: int) -> Any:
    """One result, from an array whose chunks hold them all."""

    def length(axis: int, label: Hashable = None, size: int = 0) -> int:
        """The result's length along an axis, if the inputs had this size along a label."""
        pairs = (zip(labels, x.shape, strict=True) for labels, x in zip(split.inputs, arrays, strict=True))
        shapes = [tuple(size if own is not None and own == label else n for own, n in pair) for pair in pairs]
        return int(operation.shapes(*shapes)[index][axis])

    given = list(enumerate(split.results[index]))
    labels = [(axis, None) if label is None else label for axis, label in given]
    return _blockwise(
        partial(_pick, index),
        labels,
        [(chunks, tuple(split.kept))],
        new_axes={labels[axis]: length(axis) for axis, label in given if label is None},
        adjust_chunks={label: partial(length, axis, label) for axis, label in given if split.step(label) > 1},
        meta=np.empty((0,) * len(labels), operation.dtypes[index]),
    )
