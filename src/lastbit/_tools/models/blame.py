"""Which differences count. A right port may hold a layer in another form, which a later layer undoes."""

import re
from collections.abc import Container, Sequence
from dataclasses import replace
from itertools import islice
from statistics import median

import numpy as np

from . import constants
from .hints import REARRANGED, Hint, hint_for
from .measure import Measurement
from .pairing import Pair
from .resemblance import family, role, same_layer, same_name

_CACHE = re.compile(r"cache|past|key|present|\]\[")  # in the name of an output, or else a nest of tuples
_FADES = 100  # a difference below this many times its limit may be lost in a later layer's rounding
_GROSS = 0.5  # a difference of this part of the layer is no rounding, whatever the noise
_SLIGHT = 3  # a difference below this many times its limit may have started in an earlier layer
COINCIDENCE = 0.03  # different layers of one model are seldom nearer than this
_UNDONE = 3  # how many times smaller a norm's difference must be after the next product, to have been folded into it

# A difference has been undone if so many of the next so many layers agree.
_MOST_IN_WINDOW = 5
WINDOW = 7

# A fault starts where a figure first reaches this share of its limit, and this many times its usual size.
_ONSET_SHARE = 0.3
_ONSET_JUMP = 4


def with_onset(found: list[Measurement]) -> list[Measurement]:
    """A small fault may pass its limit only a layer or two later. It then starts where the figures first jump."""
    first = next((k for k, one in enumerate(found) if one.differs), 0)
    if first and found[first].excess < _SLIGHT:
        usual = median(one.excess for one in found[:first])
        for k in reversed(range(first)):
            if found[k].excess < max(_ONSET_SHARE, _ONSET_JUMP * usual):
                break
            found[k] = replace(found[k], is_onset=True)
    return found


class Blame:
    """Finds the pairs that differ to no effect, and so the `faults`. No layer can undo one that was `replaced`."""

    def __init__(
        self, pairs: Sequence[Pair], found: Sequence[Measurement], wanted: Sequence[int], replaced: Container[int] = ()
    ) -> None:
        self.pairs, self.found = pairs, found
        self._hints: dict[int, Hint | None] = {}
        self._sure = {_roles(pair) for pair, one in zip(pairs, found, strict=True) if not one.differs}
        self.undone: set[int] = set()
        self._last_difference = -1  # of those that are not undone
        caches = {k for k in range(len(pairs)) if found[k].differs and self._may_store_another_form(k)}
        self.undone |= caches
        for k in (k for k in reversed(range(len(pairs))) if k not in caches):
            if found[k].differs and k not in replaced and self._goes_no_further(k) and self._may_be_right(k):
                self.undone.add(k)
            elif found[k].differs:
                self._last_difference = max(self._last_difference, k)
        self.undone -= {k for k in caches if not self._comes_from_another_form(k)}
        # What was undone in one block is taken to be in the others, where a fault beside it hides that.
        habits = {_roles(pairs[k]): k for k in self.undone - caches if _roles(pairs[k]) not in self._sure}
        self.faults: list[int] = []
        for k in wanted:
            if found[k].differs and k not in self.undone:
                # Without stand-ins, a fault may reach any later layer.
                other = None if k in replaced or (self.faults and not replaced) else habits.get(_roles(pairs[k]))
                if other is None or (other > k and not replaced) or self._form(other) != self._form(k):
                    self.faults.append(k)
                else:
                    self.undone.add(k)

    def hint(self, k: int) -> Hint | None:
        if form := self.found[k].form:
            return Hint(*form)
        if k not in self._hints:
            pair, found = self.pairs[k], self.found[k]
            by_constants = found.unstable and constants.dominate(pair.actual)
            self._hints[k] = constants.HINT if by_constants else hint_for(pair, found)
        return self._hints[k]

    def _form(self, k: int) -> str | None:
        return hint.pattern if (hint := self.hint(k)) and hint.pattern in REARRANGED else None

    def _goes_no_further(self, k: int) -> bool:
        """Whether the next pair that is computed from this one agrees."""
        pair = self.pairs[k]
        if pair.expected.is_output or pair.basis == "map":
            return False
        later = (n for n in range(k + 1, len(self.pairs)) if n not in self.undone)
        for side in ("expected", "actual"):
            if (layer := getattr(pair, side)).ancestors is not None:
                for n in later:
                    other = getattr(self.pairs[n], side)
                    if other.is_output and other.ancestors is None:
                        return not self.found[n].differs
                    if other.index == layer.index:
                        if other.values is layer.values and not self.found[n].differs:
                            return True
                    elif (other.ancestors or 0) >> layer.index & 1:
                        return not self.found[n].differs
                # Nothing uses it, as with attention's weights. A shape that mattered would change the next pair's.
                is_harmless = pair.layout is None and not any(one.differs for one in self.found[k + 1 : k + 2])
                return is_harmless or self._last_difference <= k
        # With no graph, a few pairs that agree may be a parallel branch, but many are not.
        agree = [not self.found[n].differs for n in islice(later, WINDOW)]
        if self._last_difference <= k or sum(agree) >= _MOST_IN_WINDOW:
            return True
        return (all(agree[:3]) and not self._corresponds(pair)) or (agree[0] and self._form(k) == "permutation")

    def _may_store_another_form(self, k: int) -> bool:
        """Whether it is a returned cache, whose channels are in another order or were rotated by other positions."""
        pair = self.pairs[k]
        names = " ".join(name for side in (pair.actual, pair.expected) for name in (side.label, *side.aliases))
        is_cache = pair.expected.is_output and pair.expected.values.ndim == 4 and _CACHE.search(names)
        return bool(is_cache) and self._keeps_lengths(k) and (pair.is_shifted or self._form(k) == "permutation")

    def _comes_from_another_form(self, k: int) -> bool:
        bits = self.pairs[k].expected.ancestors or -1
        inner = (n for n in self.undone if not self.pairs[n].expected.is_output)
        sources = (n for n in inner if bits >> self.pairs[n].expected.index & 1)
        return any(self.pairs[n].is_shifted or self._form(n) == "permutation" for n in sources)

    def _keeps_lengths(self, k: int) -> bool:
        """Whether each row is as long as the expected one, as after a permutation of the channels or a rotation."""
        pair = self.pairs[k]
        if pair.layout is None or not pair.expected.values.ndim:
            return False
        arrays = pair.layout.arrange(pair.actual.values, pair.expected.values.shape), pair.expected.values
        own, theirs = (np.linalg.norm(x.astype(np.float64), axis=-1) for x in arrays)
        return bool(np.linalg.norm(own - theirs) <= self.found[k].resolution * np.linalg.norm(theirs))

    def _corresponds(self, pair: Pair) -> bool:
        kind = family(pair.expected.kind)
        alike = kind is not None and kind == family(pair.actual.kind)
        return alike or same_name(pair.actual, pair.expected) or _roles(pair) in self._sure

    def _is_folded_norm(self, k: int) -> bool:
        """Whether a norm's scale and bias have moved into the product after it, in which no difference could fade."""
        kinds = [family(pair.expected.kind) for pair in self.pairs[k : k + 2]]
        if kinds != ["norm", "product"] or self.found[k + 1].differs:
            return False
        return self.found[k].difference > _UNDONE * self.found[k + 1].difference and self._form(k) is not None

    def _may_be_right(self, k: int) -> bool:
        """Whether a difference that goes no further is another form of the layer, and no fault that has faded."""
        pair, found = self.pairs[k], self.found[k]
        large = found.excess > _FADES or found.difference > _GROSS
        if pair.layout is None or self._is_folded_norm(k):
            return True
        if pair.is_shifted and (not pair.expected.ancestors or self._keeps_lengths(k)):
            return True  # RoPE's table, or what it rotates: only the distances between positions count
        if found.difference < _GROSS and (constants.dominate(pair.actual) or constants.dominate(pair.expected)):
            return False  # waves that drift apart keep the same values, and so look like a permutation
        if same_layer(pair.actual, pair.expected):
            return self._form(k) is not None and (large or self._form(k) == "permutation")
        if large or (found.difference > COINCIDENCE and not self._corresponds(pair)):
            return True
        return self._form(k) == "permutation"


def _roles(pair: Pair) -> tuple[str, str]:
    return role(pair.actual), role(pair.expected)
