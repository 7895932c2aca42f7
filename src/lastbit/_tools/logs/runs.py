"""Gathers a log's files by rank. The calls of all of a rank's threads and workers are numbered as one sequence."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..._logs.folder import SUFFIX
from ..._logs.format import Ending
from ..checkpoints.errors import UserError, parse_errors
from .files import Call, ThreadFile
from .keys import Flag, KeyMaker, Keys, Links, Weights


class Thread(NamedTuple):
    """The calls from `start` up to `stop`.

    Attributes:
        helps: Whether it only works for another, as a DataLoader's worker does. Such threads share their work out by
            chance, and keep no count of steps.
    """

    file: ThreadFile
    start: int
    stop: int
    helps: bool


def files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.name.endswith(SUFFIX) and not path.name.startswith("."))


def by_rank(folder: Path) -> dict[int, list[ThreadFile]]:
    """A process with no rank has its parent's, or else 0."""
    files = []
    for path in files_in(folder):
        with parse_errors(path, "log"):
            if (file := ThreadFile(path)).about:
                files.append(file)
    if not files:
        raise UserError(f"{folder}: this log has no operators; log a program that runs torch, and let it finish a step")
    ranks = {file.about.process: file.rank for file in files if file.about and file.rank is not None}
    grouped = defaultdict(list)
    for file in files:
        assert file.about is not None
        grouped[ranks.get(file.about.process, ranks.get(file.about.parent, 0))].append(file)
    return dict(grouped)


class _Read(NamedTuple):
    """A file's batches. Each is a list of the columns of a `Keys`, a `Links` or some `Weights`."""

    file: ThreadFile
    keys: list[list[np.ndarray]]
    links: list[list[np.ndarray]]
    weights: list[list[np.ndarray]]

    def helps(self) -> bool:
        about = self.file.about
        assert about is not None
        is_child = about.birth[0] > 0 and self.file.rank is None
        is_lesser = about.worker or about.thread > 0 or is_child
        return is_lesser and not any(Keys(*keys).having(Flag.OPTIMIZER).any() for keys in self.keys)

    def standing(self) -> tuple[object, ...]:
        assert self.file.about is not None
        return self.helps(), self.file.rank is None, self.file.about.birth, self.file.about.thread


def _read(file: ThreadFile, advance: Callable[[int], None]) -> _Read:
    maker = KeyMaker(file)
    read = _Read(file, [], [], [])
    with parse_errors(file.path, "log"):
        for batch in file.batches(advance):
            keys, links, weights = maker.describe(batch)
            read.keys.append(list(keys))
            read.links.append(list(links))
            read.weights.append(list(weights))
    return read


def _columns(rows: list[list[np.ndarray]]) -> Iterable[np.ndarray]:
    """Each column joined, and freed at once."""
    while rows[0]:
        yield np.concatenate([row.pop(0) for row in rows])


class Run:
    """One rank's part of one log.

    Attributes:
        merged_steps: How many of its steps do not count.
    """

    def __init__(self, files: list[ThreadFile], advance: Callable[[int], None]) -> None:
        self.threads: list[Thread] = []
        self.merged_steps = 0
        read = sorted((_read(file, advance) for file in files), key=_Read.standing)
        for each in read:
            start = self.threads[-1].stop if self.threads else 0
            self.threads.append(Thread(each.file, start, start + len(each.file), each.helps()))
            for column in chain.from_iterable(each.links):
                column += start
        self.keys = Keys(*_columns([batch for each in read for batch in each.keys]))
        self.links = Links(*_columns([batch for each in read for batch in each.links]))
        self.weights = Weights(*_columns(read[0].weights))

    def __len__(self) -> int:
        return self.threads[-1].stop

    @property
    def leaders(self) -> list[Thread]:
        return [thread for thread in self.threads if not thread.helps]

    @property
    def steps(self) -> int:
        return max(thread.file.steps for thread in self.threads) - self.merged_steps

    def merge_steps(self, steps: np.ndarray) -> None:
        """Make each of some steps, in order, a part of the next."""
        self.merged_steps = len(steps)
        for numbers in (self.keys.step, self.weights.steps):
            numbers -= steps.searchsorted(numbers).astype(numbers.dtype)

    @property
    def finished_steps(self) -> int:
        """A killed run's log stops at the end of a step, which no later chunk has counted."""
        in_last_step = self.keys.having(Flag.OPTIMIZER) & (self.keys.step == self.steps)
        return self.steps + int(self.ending == Ending.NONE and in_last_step.any())

    @property
    def ending(self) -> Ending:
        return self.threads[0].file.ending

    def thread_of(self, number: int) -> Thread:
        return self.threads[bisect_right([thread.start for thread in self.threads], number) - 1]

    def call(self, number: int) -> Call:
        thread = self.thread_of(number)
        with parse_errors(thread.file.path, "log"):
            return thread.file.call(number - thread.start, thread.start)

    @cached_property
    def _by_source(self) -> tuple[np.ndarray, np.ndarray]:
        order = np.argsort(self.links.sources, kind="stable")
        return self.links.sources[order], self.links.readers[order]

    def readers_of(self, number: int) -> list[int]:
        sources, readers = self._by_source
        start, stop = sources.searchsorted(np.array([number, number + 1], sources.dtype))
        return list(readers[start:stop].tolist())

    @cached_property
    def _is_replaced(self) -> np.ndarray:
        flags = np.zeros(len(self), bool)
        flags[self.links.replaced] = True
        return flags

    def is_thrown_away(self, number: int, harmless: np.ndarray) -> bool:
        """Whether all that came of a call was written over or never read, as are the first weights of a model that is
        then loaded. Any other result that no call reads may have been printed or saved. What came of a
        `harmless` call does not count."""
        if not (len(self.links.replaced) or self.keys.flags[number] & Flag.FILL):
            return False
        waiting, seen = [number], {number}
        is_dropped = False
        while waiting:
            number = waiting.pop()
            is_dropped |= bool(self._is_replaced[number] or self.keys.flags[number] & Flag.FILL)
            readers = self.readers_of(number)
            if self.keys.flags[number] & Flag.FILL:
                readers = [reader for reader in readers if not self.keys.flags[reader] & Flag.READOUT]
            elif not (readers or self._is_replaced[number]):
                return False
            waiting += [reader for reader in reversed(readers) if reader not in seen and not harmless[reader]]
            seen.update(readers)
        return is_dropped
