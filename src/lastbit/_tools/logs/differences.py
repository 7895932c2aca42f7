"""Decides which pairs of calls are differences."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .keys import Flag, mix
from .pairing import NONE, Pairing, Side, out_of_turn
from .search import is_among


class Pair(NamedTuple):
    """The numbers of a call in each run."""

    a: int
    b: int


class Differences:
    """Of one rank."""

    def __init__(self, pairing: Pairing) -> None:
        self.pairing = pairing
        self._first, self._second = pairing.pairs()
        self._helpers_start = max((thread.stop for thread in pairing.a.run.leaders), default=0)

    def _same(self, name: str) -> np.ndarray:
        a, b = (getattr(side.run.keys, name) for side in self.pairing)
        return a[self._first] == b[self._second]

    @cached_property
    def _last_agreement(self) -> int:
        """The last call of A's first thread that gives a new value which B has too."""
        a = self.pairing.a.run
        agree = self._same("values") & (self._first < a.threads[0].stop) & ~a.keys.having(Flag.TRIVIAL)[self._first]
        calls = self._first[agree]
        return int(calls[np.unique(a.keys.values[calls], return_index=True)[1]].max(initial=NONE))

    @cached_property
    def differing(self) -> tuple[np.ndarray, np.ndarray]:
        """For each call, whether it has a partner whose results have other values."""
        chosen = ~self._same("values") & (self._same("sizes") | ~self.pairing.a.only_split[self._first])
        a_unhashed, b_unhashed = (side.run.keys.having(Flag.UNHASHED) for side in self.pairing)
        chosen &= a_unhashed[self._first] == b_unhashed[self._second]
        flags = np.zeros(len(self.pairing.a.run), bool), np.zeros(len(self.pairing.b.run), bool)
        flags[0][self._first[chosen]] = True
        flags[1][self._second[chosen]] = True
        return flags

    def sure_pair(self, side: Side, number: int) -> Pair | None:
        """The call and its partner, if their values differ and they are surely one operator of the program."""
        is_b = side is self.pairing.b
        if not self.differing[is_b][number]:
            return None
        partner = int(side.partner[number])
        pair = Pair(partner, number) if is_b else Pair(number, partner)
        a, b = (each.run.keys for each in self.pairing)
        is_one_line = a.site[pair.a] == b.site[pair.b] and a.sizes[pair.a] == b.sizes[pair.b]
        return pair if is_one_line or a.reads[pair.a] == b.reads[pair.b] else None

    def is_alone(self, side: Side, number: int) -> bool:
        """Whether the other run lacks the call, though it ran that step."""
        if side.only_split[number]:
            return False
        if side.partner[number] != NONE:
            return bool(self.differing[side is self.pairing.b][number]) and not self.sure_pair(side, number)
        return bool(side.step[number] >= max(each.start for each in self.pairing) or side.run.thread_of(number).helps)

    def _follows_another(self) -> np.ndarray:
        """Whether each pair's calls both read a result of a pair that differs."""
        follow = []
        for side, differing, calls in zip(self.pairing, self.differing, (self._first, self._second), strict=True):
            flags = np.zeros(len(side.run), bool)
            flags[side.run.links.readers[differing[side.run.links.sources]]] = True
            follow.append(flags[calls])
        return follow[0] & follow[1]

    def _have_only_moved(self, pairs: np.ndarray) -> np.ndarray:
        """Whether each run has the other's results elsewhere, in their order. Many masks have as many ones."""
        if not len(pairs):
            return np.zeros(0, bool)
        a, b = (mix(side.run.keys.values, side.run.keys.order) for side in self.pairing)
        return is_among(a[self._first[pairs]], b) & is_among(b[self._second[pairs]], a)

    def _telling(self) -> np.ndarray:
        """Which pairs are surely one operator of the program. Others may be what each run happens to print."""
        a_known, b_known = self.pairing.a.known[self._first], self.pairing.b.known[self._second]
        differ = self.differing[0][self._first]
        moved = self._same("values") & ~self._same("order")
        if not (differ.any() or moved.any()):
            return differ
        same_call = self._same("whole") & (differ | moved)
        same_line = differ & self._same("site")
        doubtful = np.flatnonzero(same_line & a_known & b_known)
        same_line[doubtful] = ~self._have_only_moved(doubtful)
        is_last = (self._first > self._last_agreement) & self._same("made")
        new = differ & ~a_known & ~b_known & (self._follows_another() | is_last)
        # If a call's inputs are in another order, they may be other views, which a later view puts right.
        shuffled = moved & self._same("shapes") & self._same("made") & self._same("name")
        return same_call | same_line | new | shuffled

    def in_order(self) -> Iterator[Pair]:
        """The pairs that are differences, from the earliest. Those of the threads that only help come last."""
        telling = self._telling()
        swapped = out_of_turn(self.pairing)
        first = np.concatenate([self._first[telling], swapped[0]])
        second = np.concatenate([self._second[telling], swapped[1]])
        steps = np.where(first < self._helpers_start, self.pairing.a.step[first], np.iinfo(np.int32).max)
        for index in np.lexsort([first, steps]):
            yield Pair(int(first[index]), int(second[index]))

    @cached_property
    def _harmless(self) -> list[np.ndarray]:
        """Single numbers that both runs have, such as whether a sampler must go round again."""
        keys = [(side.known, side.run.keys) for side in self.pairing]
        return [known & own.having(Flag.TRIVIAL) & ~own.having(Flag.READOUT) for known, own in keys]

    def is_thrown_away(self, pair: Pair) -> bool:
        """Whether both runs drop what came of it, and go on to agree."""
        each = zip(self.pairing, pair, self._harmless, strict=True)
        is_dropped = all(side.run.is_thrown_away(number, harmless) for side, number, harmless in each)
        return is_dropped and not self._last_agreement < pair.a < self._helpers_start
