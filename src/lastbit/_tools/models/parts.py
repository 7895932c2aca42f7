"""A layer that is gathered from others: a cut of a fused product, or some positions of several calls."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

import numpy as np

from .layer import Layer, Noise, Piece, Source
from .layouts import Shape


def gathered(like: Layer, pieces: Sequence[Piece], lengths: Shape, axes: Shape) -> Layer:
    """The pieces' rows as one layer, with the names of `like`. The rows fill these `axes`, of these `lengths`."""
    first = _by_rows(pieces[0].layer.values, pieces[0].axes)
    rest = first.shape[len(pieces[0].axes) :]
    rows = np.empty((prod(lengths), *rest), np.result_type(*{piece.layer.values.dtype for piece in pieces}))
    for piece in pieces:
        rows[piece.rows] = _by_rows(piece.layer.values, piece.axes)[piece.indices]
    values = np.ascontiguousarray(np.moveaxis(rows.reshape(lengths + rest), range(len(axes)), axes))
    return replace(like, values=values, noise=_noise(pieces, lengths, axes, rest), source=Source(tuple(pieces), axes))


def recorded(layer: Layer) -> set[str]:
    """The labels of the recorded layers that this one is, or was gathered from."""
    return set().union(*(recorded(piece.layer) for piece in layer.source.pieces)) if layer.source else {layer.label}


def by_positions(layer: Layer) -> Source | None:
    """How the layer, or the one that it is a cut of, was gathered as sequences and positions, if it was."""
    source = layer.source
    return by_positions(source.pieces[0].layer) if source and len(source.axes) == 1 else source


def place_of(source: Source | None, row: int, length: int) -> str:
    """Where a run has this row of a layer whose sequences have this `length`, in words."""
    if source is None:
        return "position {1} of sequence {0}".format(*divmod(row, length))
    piece = next(piece for piece in source.pieces if row in piece.rows)
    index = [along[piece.rows == row].item() for along in piece.indices]
    words = "position {1} of sequence {0}" if len(index) == 2 else "row {0}"
    _, is_later, number = piece.layer.name.rpartition("#")
    return words.format(*index) + (f" in call {number}" if is_later else "")


def write(layer: Layer, values: np.ndarray, label: str, target: np.ndarray, where: np.ndarray | bool = True) -> None:
    """Of these values for `layer`, put those that belong to the recorded layer `label` into an array of its shape."""
    if layer.source is None:
        if values.shape == target.shape:
            np.copyto(target, values, "unsafe", where)
        return
    pieces, axes = layer.source
    for piece in pieces:
        if label in recorded(piece.layer):
            rows = np.unravel_index(piece.rows, [values.shape[axis] for axis in axes])
            whole, filled = (np.zeros(piece.layer.values.shape, dtype) for dtype in (values.dtype, bool))
            for new, old in ((whole, values), (filled, np.broadcast_to(where, values.shape))):
                _by_rows(new, piece.axes)[piece.indices] = _by_rows(old, axes)[rows]
            write(piece.layer, whole, label, target, filled)


def _by_rows(values: np.ndarray, axes: Shape) -> np.ndarray:
    """A view with these axes first."""
    return values.transpose(*axes, *(k for k in range(values.ndim) if k not in axes))


def _profiles(noise: Noise, shape: Shape) -> list[np.ndarray]:
    """For each axis, how many times the layer's mean square noise each slice has."""
    profiles = [np.ones(length) for length in shape]
    for axis, squares in zip((k for k, length in enumerate(shape) if length > 1), noise.slices, strict=False):
        if squares.size and noise.square:
            profiles[axis] = squares / noise.square
    return profiles


def _noise(pieces: Sequence[Piece], lengths: Shape, axes: Shape, rest: Shape) -> Noise | None:
    """An element's noise is taken to be the product of what its slices have."""
    by_row = np.zeros(prod(lengths))
    others = [np.zeros(length) for length in rest]
    noises = []
    for piece in pieces:
        if noise := piece.layer.noise:
            noises.append(noise)
            profiles = _profiles(noise, piece.layer.values.shape)
            share = prod(profiles[axis][index] for axis, index in zip(piece.axes, piece.indices, strict=True))
            by_row[piece.rows] = noise.square * share
            own = by_row[piece.rows].mean()
            for total, profile in zip(others, (x for k, x in enumerate(profiles) if k not in piece.axes), strict=True):
                # A loud row that was left out, such as a first token, may have set the profile.
                total += np.maximum(own * profile, np.minimum(noise.square * profile, own)) * len(piece.rows)
    if not noises:
        return None
    slices = [total / len(by_row) for total in others]
    for axis, k in sorted(zip(axes, range(len(axes)), strict=True)):
        slices.insert(axis, by_row.reshape(lengths).mean(tuple(n for n in range(len(axes)) if n != k)))
    return replace(
        noises[0],
        square=float(by_row.mean()),
        largest=max(noise.largest for noise in noises),
        slope=max(noise.slope for noise in noises),
        slices=tuple(x for x in slices if len(x) > 1),
        counted=min(noise.counted for noise in noises),
    )
