"""Puts arrays of any layout into C order, with bounded memory."""

from collections.abc import Iterable, Iterator
from itertools import accumulate, cycle, islice, repeat
from math import prod
from tempfile import TemporaryFile, gettempdir

import numpy as np

from .errors import UserError
from .tensor import PIECE, Tensor

BLOCK_BYTES = 1 << 25
Block = tuple[slice, ...]


def blocks(shape: tuple[int, ...], itemsize: int) -> list[Block]:
    """Consecutive runs of an array's elements in C order, each a box of at most `BLOCK_BYTES`."""
    limit = max(BLOCK_BYTES // itemsize, 1)
    if prod(shape) <= limit:
        return [tuple(slice(0, length) for length in shape)]
    axis = next(k for k in range(len(shape)) if prod(shape[k + 1 :]) <= limit)
    step, rest = limit // prod(shape[axis + 1 :]), [slice(0, length) for length in shape[axis + 1 :]]
    return [
        (*(slice(i, i + 1) for i in outer), slice(start, min(start + step, shape[axis])), *rest)
        for outer in np.ndindex(shape[:axis])
        for start in range(0, shape[axis], step)
    ]


def pieces_of(runs: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """The elements of consecutive arrays, cut as a tensor's pieces are."""
    return _recut(runs, repeat(PIECE))


def _recut(arrays: Iterable[np.ndarray], sizes: Iterator[int]) -> Iterator[np.ndarray]:
    parts, missing = [], next(sizes)
    for array in arrays:
        rest = array.reshape(-1)
        while rest.size:
            part, rest = rest[:missing], rest[missing:]
            parts.append(part)
            missing -= part.size
            if not missing:
                whole = np.concatenate(parts) if parts[1:] else part
                parts, missing = [], next(sizes, PIECE)
                yield whole
    if parts:
        yield np.concatenate(parts)


def transpose(stored: Tensor) -> Iterator[np.ndarray]:
    """The pieces of a tensor with its axes reversed. The tensor is read once, from start to end."""
    if stored.nbytes <= BLOCK_BYTES:
        return pieces_of([stored.read().T])
    if sum(length > 1 for length in stored.shape) <= 1:
        return stored.pieces()
    return pieces_of(_transposed_blocks(stored))


def swap_last_axes(stored: Tensor) -> Tensor:
    """A matrix, or a stack of them, transposed as it is read."""
    *stack, rows, columns = stored.shape
    size = rows * columns

    def runs() -> Iterator[np.ndarray]:
        if size <= PIECE:
            for run in _recut(stored.pieces(), repeat(PIECE // max(size, 1) * size or PIECE)):
                yield run.reshape(-1, rows, columns).swapaxes(1, 2)
            return
        sizes = [min(PIECE, size - start) for start in range(0, size, PIECE)]
        pieces = _recut(stored.pieces(), cycle(sizes))
        for _ in range(prod(stack)):
            yield from transpose(Tensor(stored.dtype, (rows, columns), lambda: islice(pieces, len(sizes))))

    return Tensor(stored.dtype, (*stack, columns, rows), lambda: pieces_of(runs()))


def _transposed_blocks(stored: Tensor) -> Iterator[np.ndarray]:
    """Deals each stored block out among the blocks of the result, which wait in a temporary file."""
    dtype = stored.dtype
    sources = [block[::-1] for block in blocks(stored.shape, dtype.itemsize)]
    targets = blocks(stored.shape[::-1], dtype.itemsize)
    ends = list(accumulate((prod(_shape(target)) * dtype.itemsize for target in targets), initial=0))
    runs = _recut(stored.pieces(), (prod(_shape(source)) for source in sources))
    try:
        with TemporaryFile() as scratch:
            for source, run in zip(sources, runs, strict=True):
                values = run.reshape(_shape(source)[::-1]).T
                for index, target in enumerate(targets):
                    scratch.seek(ends[index])
                    ends[index] += scratch.write(values[_overlap(source, target)].tobytes())
            del run, values
            scratch.seek(0)
            for target in targets:
                values = np.empty(_shape(target), dtype)
                for source in sources:
                    tile = values[_overlap(target, source)]
                    tile[...] = np.frombuffer(scratch.read(tile.nbytes), dtype).reshape(tile.shape)
                yield values
    except OSError as error:
        if error.filename:
            raise
        raise UserError(
            f"reordering an array's axes takes {stored.nbytes:,} bytes in {gettempdir()}: {error.strerror};"
            " set TMPDIR to a folder with room"
        ) from error


def _shape(block: Block) -> tuple[int, ...]:
    return tuple(span.stop - span.start for span in block)


def _overlap(block: Block, other: Block) -> Block:
    """The part of `block` that lies in `other`, as an index into the former."""
    return tuple(slice(max(b.start - a.start, 0), max(b.stop - a.start, 0)) for a, b in zip(block, other, strict=True))
