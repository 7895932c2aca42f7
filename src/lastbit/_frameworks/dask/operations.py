"""Operations as Dask graphs. Each task is a pure function of its chunks, so a lost one can simply run again."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import dask.array as da
import numpy as np
from dask.core import flatten

from ..._operations import pieces
from ..._operations.base import Operation
from ..._operations.normalize import Normalize
from ..._operations.pieces import Partial
from ..._operations.reductions import JointNorm, PrefixSums, Reduce
from ..._operations.rounding import Cast, CastBlocks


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
    if isinstance(operation, Reduce):
        return _reduce(operation, arrays)
    if isinstance(operation, JointNorm):
        return _joint_norm(operation, arrays)
    if isinstance(operation, Cast):
        return _round(operation, *arrays)
    (x,) = arrays
    assert isinstance(operation, PrefixSums | Normalize)
    if x.numblocks[operation.axis] > 1:
        axis = operation.axis % x.ndim
        raise ValueError(f"cumsum and normalize need their axis in one chunk; pass x.rechunk({{{axis}: -1}})")
    return _each_chunk(operation, operation, arrays)


def _meta(rank: int, dtype: str) -> np.ndarray:
    return np.empty((0,) * rank, dtype)


def _task(function: Any, dtypes: Sequence[np.dtype], *chunks: Any) -> Any:
    return function(*map(checked_chunk, chunks, dtypes))


def _each_chunk(function: Any, operation: Operation, arrays: Sequence[Any], reduced: Sequence[int] = ()) -> Any:
    """Map over arrays of one shape, with their chunks brought into line. Reduced axes shrink to one element a chunk."""
    rank = arrays[0].ndim
    axes = tuple(range(rank))
    return da.blockwise(
        partial(_task, function, [x.dtype for x in arrays]),
        axes,
        *(entry for x in arrays for entry in (x, axes)),
        adjust_chunks={axis % rank: 1 for axis in reduced},
        meta=_meta(rank, operation.dtype),
        token="lastbit",
    )


def _partials(operation: Reduce, arrays: Sequence[Any]) -> Any:
    """An array whose every chunk is a `Partial`."""
    return _each_chunk(partial(pieces.partial_of, operation), operation, arrays, operation.axes)


def _unchanged(part: Partial, **_: Any) -> Partial:
    return part


def _merge(parts: Any, **_: Any) -> Partial:
    return pieces.merged(flatten([parts]))


def _finish(operation: Reduce, parts: Any, **_: Any) -> Any:
    return pieces.finished(operation, _merge(parts))[()]


def _tree(parts: Any, operation: Reduce, aggregate: Any) -> Any:
    return da.reduction(
        parts,
        _unchanged,
        aggregate,
        axis=operation.axes,
        keepdims=operation.keepdims,
        dtype=operation.dtype,
        combine=_merge,
        name=f"lastbit-{operation.name}",
        concatenate=False,
        meta=_meta(parts.ndim, operation.dtype),
    )


def _reduce(operation: Reduce, arrays: Sequence[Any]) -> Any:
    if any(x.numblocks[axis] > 1 for x in arrays for axis in operation.axes):
        return _tree(_partials(operation, arrays), operation, partial(_finish, operation))
    kept = _each_chunk(replace(operation, keepdims=True), operation, arrays, operation.axes)
    return kept if operation.keepdims else kept.squeeze(operation.axes)


def _joint_norm(operation: JointNorm, arrays: Sequence[Any]) -> Any:
    leaves = []
    for index, x in enumerate(arrays):
        norm = Reduce(operation.dtype, "norm", operation.axes_of(index))
        parts = _partials(norm, [x])
        leaves += [_tree(parts, norm, _merge) if x.ndim else parts]
    finish = partial(_finish_all, Reduce(operation.dtype, "norm", ()))
    return da.blockwise(finish, (), *(entry for x in leaves for entry in (x, ())), meta=_meta(0, operation.dtype))


def _finish_all(operation: Reduce, *parts: Partial) -> Any:
    return _finish(operation, list(parts))


def _round(operation: Cast, x: Any, *others: Any) -> Any:
    """The other inputs are a key or the caller's noise, and then any scale of the whole tensor."""
    if operation.alg is None and not others and not isinstance(operation, CastBlocks):
        return _each_chunk(operation, operation, [x])
    if math.isnan(x.size):
        raise ValueError("this rounding depends on each element's position; pass x.compute_chunk_sizes()")
    chunks = list(x.chunks)
    if isinstance(operation, CastBlocks):
        size, axis = operation.block.size, operation.axis
        cuts = {0, x.shape[axis], *(cut // size * size for cut in accumulate(chunks[axis]))}
        chunks[axis] = tuple(b - a for a, b in pairwise(sorted(cuts))) or (0,)
        x = x.rechunk(tuple(chunks))
        if operation.part == "scales":
            chunks[axis] = tuple(-(-n // size) for n in chunks[axis])
    key = None if operation.alg is None else others[0]
    lazy = [other.rechunk(x.chunks) if other.ndim else other for other in others[key is not None :]]
    edges = [(0, *accumulate(lengths)) for lengths in x.chunks]
    task = partial(_round_chunk, operation, key, edges, [a.dtype for a in (x, *lazy)])
    return da.map_blocks(task, x, *lazy, chunks=tuple(chunks), meta=_meta(x.ndim, operation.dtype), token="lastbit")


def _round_chunk(
    operation: Cast, key: Any, edges: Sequence[Sequence[int]], dtypes: Any, *chunks: Any, block_id: Any = None
) -> np.ndarray:
    x, *others = map(checked_chunk, chunks, dtypes)
    spans = [range(cuts[i], cuts[i + 1]) for cuts, i in zip(edges, block_id, strict=True)]
    if x.shape != (declared := tuple(map(len, spans))):
        raise ValueError(f"a chunk declared as {declared} has shape {x.shape}; pass x.compute_chunk_sizes()")
    keys = [] if key is None else [pieces.piece_keys(key, spans, [cuts[-1] for cuts in edges])]
    return operation(x, *keys, *others)
