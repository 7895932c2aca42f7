"""A layer that is gathered from others: a cut of a fused product, or some positions of several calls."""

from collections.abc import Iterator, Sequence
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
        rows[piece.rows] = _by_rows(piece.layer.values, piece.axes)[piece.index]
    values = np.ascontiguousarray(np.moveaxis(rows.reshape(lengths + rest), range(len(axes)), axes))
    return replace(like, values=values, noise=_noise(pieces, lengths, axes, rest), source=Source(tuple(pieces), axes))


def unfolded(
    layer: Layer, values: np.ndarray, mask: np.ndarray | None = None
) -> Iterator[tuple[str, np.ndarray, np.ndarray | None]]:
    """Where these values for `layer` belong: each recorded label, an array of its shape, and where that is filled."""
    if layer.source is None:
        yield layer.label, values, mask
        return
    pieces, axes = layer.source
    filled = np.ones(values.shape, bool) if mask is None else mask
    rows = [_by_rows(x, axes) for x in (values, filled)]
    rows = [x.reshape(-1, *x.shape[len(axes) :]) for x in rows]
    for piece in pieces:
        wholes = [np.zeros(piece.layer.values.shape, x.dtype) for x in rows]
        for whole, x in zip(wholes, rows, strict=True):
            _by_rows(whole, piece.axes)[piece.index] = x[piece.rows]
        yield from unfolded(piece.layer, *wholes)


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
            share = prod(profiles[axis][index] for axis, index in zip(piece.axes, piece.index, strict=True))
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
