"""The expected model's values, in the form in which the actual model goes on with them."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from .layer import is_float
from .pairing import Pair
from .parts import recorded, write


class StandIns:
    """For each of the actual model's layers in `pairs`, its partner's values. They are copied only when asked for."""

    def __init__(self, pairs: Iterable[Pair] = ()) -> None:
        self._pairs: dict[str, list[tuple[str, Pair]]] = defaultdict(list)
        for pair in pairs:
            for label in recorded(pair.actual):
                self._pairs[label].append((label, pair))

    def __contains__(self, label: str) -> bool:
        return label in self._pairs

    def share(self, label: str, owner: str) -> None:
        """Give a layer that repeats another's result the same stand-in."""
        self._pairs[label] = self._pairs[owner]

    def get(self, label: str, own: np.ndarray) -> np.ndarray | None:
        """A new array with the shape and dtype of `own`, or None if this layer keeps its own values."""
        new = np.array(own, order="C") if label in self else None
        for owner, pair in self._pairs.get(label, ()):
            if pair.layout and new is not None:
                values = pair.layout.swapped().arrange(pair.expected.values, pair.actual.values.shape)
                with np.errstate(all="ignore"):
                    write(pair.actual, values, owner, new)
        # A mask's stand-in for minus infinity may overflow a narrower dtype, and a NaN would hide all that follows.
        if new is not None and is_float(own.dtype) and not (finite := np.isfinite(new)).all():
            np.copyto(new, own, where=~finite)
        return new
