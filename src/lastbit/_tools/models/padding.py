"""Leaves out the padded positions of a batch of sequences, where attention kernels rightly disagree."""

from dataclasses import replace

import numpy as np

from .pairing import Pair


def without_padding(pair: Pair, padded: np.ndarray) -> Pair | None:
    """The pair with zeros at the padded positions, or None if its axes don't show them."""
    shape, (batch, length) = pair.expected.values.shape, padded.shape
    if pair.layout is None or len(shape) < 2:
        return None
    if shape[:2] == (batch, length):
        lead: tuple[int, ...] = (batch, length)
    elif len(shape) == 4 and (shape[0], shape[2]) == (batch, length):
        lead = (batch, 1, length)
    elif shape[0] == padded.size:
        lead = (padded.size,)
    else:
        return None
    where = np.broadcast_to(padded.reshape(lead + (1,) * (len(shape) - len(lead))), shape)
    actual, expected = pair.actual.values.copy(), pair.expected.values.copy()
    actual[pair.layout.swapped().arrange(where, actual.shape)] = expected[where] = 0
    return replace(pair, actual=replace(pair.actual, values=actual), expected=replace(pair.expected, values=expected))
