"""The expected model's values, in the form in which the actual model goes on with them."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from .layer import is_float
from .layouts import layouts
from .pairing import Pair, Pairing
from .parts import recorded, write
from .resemblance import family, resemblance
from .sums import squeezed
from .ties import may_be_scores, with_ranks_kept

_CORRELATED = 0.5  # unrelated layers correlate less than this, in any layout


def in_usual_layouts(pairs: list[Pair]) -> list[Pair]:
    """A wrong layer's values do not show its layout, such as channels last. It takes that of the layers that agree."""
    usual = Counter(pair.layout for pair in pairs if pair.basis == "values")

    def chosen(pair: Pair) -> Pair:
        own, theirs = pair.actual.values.shape, pair.expected.values.shape
        if pair.basis != "order" or pair.layout is None or pair.expected.is_output or len(layouts(own, theirs)) == 1:
            return pair
        if abs(resemblance([pair.actual], [pair.expected]).correlation[0, 0]) > _CORRELATED:
            return pair
        own, theirs = squeezed(own), squeezed(theirs)
        fitting = [x for x in layouts(own, theirs) if [own[k] for k in x.actual] == [theirs[k] for k in x.expected]]
        return replace(pair, layout=max(fitting or layouts(own, theirs), key=lambda layout: usual[layout]))

    return list(map(chosen, pairs))


def past_folded_norms(used: list[Pair], pairing: Pairing) -> list[Pair]:
    """In a port that folds its batch norms, a wrong convolution pairs with the convolution, but stands for the norm."""
    partners = {pair.expected: family(pair.actual.kind) for pair in pairing.pairs}
    norms = {x.index: x for x in (*partners, *pairing.expected) if "BatchNorm" in x.kind and partners.get(x) != "norm"}
    if not any(partners.get(norm) == "product" for norm in norms.values()):
        return used

    def past(pair: Pair) -> Pair:
        norm = norms.get(pair.expected.index + 1)
        is_wrong = pair.basis != "map" and family(pair.expected.kind) == "product"
        fits = norm and norm.values.shape == pair.expected.values.shape
        return replace(pair, expected=norm) if norm and is_wrong and fits else pair

    return list(map(past, used))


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
                    if own.itemsize == 2 < values.itemsize and may_be_scores(pair):
                        values = with_ranks_kept(values, own.dtype)
                    write(pair.actual, values, owner, new)
        # A mask's stand-in for minus infinity may overflow a narrower dtype, and a NaN would hide all that follows.
        if new is not None and is_float(own.dtype) and not (finite := np.isfinite(new)).all():
            np.copyto(new, own, where=~finite)
        return new
