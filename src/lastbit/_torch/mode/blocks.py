"""Each `with reproducible():` that is in force, and which of them a thread is in."""

import sys
import sysconfig
import threading
import traceback
import warnings
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

_INTERNAL = str(Path(torch.__file__).parent), str(Path(__file__).parents[2])
_LIBRARIES = *_INTERNAL, *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_MOST_GAPS = 1 << 16
_MOST_NOTES = 1 << 14
_ADVICE = "use another operation, put it in reproducible(enabled=False)"


class Refusal(NotImplementedError):
    """The error for an operator that is not covered."""


class Note(NamedTuple):
    """Something that ran just before autograd made the node with this number."""

    node: int
    cause: str


@dataclass(eq=False)
class Block:
    """One run of a `with reproducible():`.

    Attributes:
        strict: Whether it refuses what is not covered.
        uncovered: Where it first met each such thing.
        gaps: The numbers of the autograd nodes that it recorded and could not mark, as they were not the `grad_fn` of
            a result that the dispatcher saw. A write into a view makes one.
        enabled: False if the block steps out of the mode.
        notes: Of its latest layers that depend on the micro-batch (dependence.py).
    """

    strict: bool
    uncovered: dict[str, str] = field(default_factory=dict)
    ended: bool = False
    gaps: deque[range] = field(default_factory=lambda: deque(maxlen=_MOST_GAPS))
    enabled: bool = True
    notes: deque[Note] = field(default_factory=lambda: deque(maxlen=_MOST_NOTES))

    def again(self) -> "Block":
        """A new run with the same settings, since this one may have ended."""
        return Block(self.strict, self.uncovered) if self.enabled else stock_block()


# Stands for every block that has stepped out. No dispatcher sees their nodes, so all are among its gaps.
STOCK = Block(strict=False, enabled=False)


def stock_block() -> Block:
    """One run of a `with reproducible(enabled=False):`."""
    return Block(strict=False, gaps=STOCK.gaps, enabled=False)


class _Thread(threading.local):
    hidden_mode: Any = None  # the dispatcher that it has taken off torch's stack, while it has stepped out


THREAD = _Thread()


@dataclass(eq=False)
class Visit:
    """One thread's stay in a block.

    Attributes:
        host: Whether the thread entered the block itself. Otherwise it is a guest, for which the block may end at any
            moment.
        last: Whether the block ends with this visit.
        outermost: Whether it goes beneath the visits that the thread has begun already.
    """

    block: Block
    host: bool = False
    last: bool = False
    outermost: bool = False

    def in_force(self) -> Block | None:
        """The block that governs the operator that is about to run."""
        return None if self.block.ended else self.block


class Visits(list[Visit]):
    """One thread's visits, from the outermost."""

    def governing(self) -> Block | None:
        """The innermost block, even one that steps out."""
        for visit in self[::-1]:
            if block := visit.in_force():
                return block
        return None

    def innermost(self) -> Block | None:
        """The innermost block, or None if the thread is outside the mode."""
        block = self.governing()
        return block if block and block.enabled else None

    def blocks(self) -> list[Block]:
        return [block for visit in self.copy() if (block := visit.in_force())]

    def report(self, name: str, advice: str = _ADVICE) -> None:
        """Refuse something that is not covered, or list it and warn once."""
        place = users_line() or "the backward pass"
        blocks = self.blocks() or [visit.block for visit in self]  # a guest's block may end during an operator
        if not blocks or blocks[-1].strict:
            raise Refusal(
                f"reproducible() does not cover {name}, called at {place}. Its bits may differ between machines: "
                f"{advice}, or pass strict=False (to `lastbit run`, --no-strict) to run it with a warning"
            ) from None
        new = name not in blocks[-1].uncovered
        for block in blocks:
            block.uncovered.setdefault(name, place)
        if new:
            warnings.warn(f"{name}, called at {place}, is not covered, so its bits may vary", RuntimeWarning, 1)


def users_line() -> str | None:
    """The innermost line of the user's own code; and of a library's, if that made the call."""
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe(1))]
    outside = [(file, line) for file, line in frames if not file.startswith(_INTERNAL) and "<frozen" not in file]
    own = [(file, line) for file, line in outside if file.startswith("<") or not file.startswith(_LIBRARIES)]
    places = [f"{file}:{line}" for file, line in dict.fromkeys(own[:1] + outside[:1])]
    return ", by way of ".join(places) or None
