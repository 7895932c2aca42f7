"""Each `with reproducible():` that is in force, and which of them a thread is in."""

import sys
import sysconfig
import traceback
import warnings
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

import torch

_INTERNAL = str(Path(torch.__file__).parent), str(Path(__file__).parents[2])
_LIBRARIES = *_INTERNAL, *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_MOST_GAPS = 1 << 16


class Refusal(NotImplementedError):
    """The error for an operator that is not covered."""


@dataclass(eq=False)
class Block:
    """One run of a `with reproducible():`.

    Attributes:
        strict: Whether it refuses what is not covered.
        uncovered: Where it first met each such thing.
        gaps: The numbers of the autograd nodes that it recorded and could not mark, as they were not the `grad_fn` of
            a result that the dispatcher saw. A write into a view makes one.
    """

    strict: bool
    uncovered: dict[str, str] = field(default_factory=dict)
    ended: bool = False
    gaps: deque[range] = field(default_factory=lambda: deque(maxlen=_MOST_GAPS))


@dataclass(eq=False)
class Visit:
    """One thread's stay in a block.

    Attributes:
        host: Whether the thread entered the block itself. Otherwise it is a guest, for which the block may end at any
            moment.
        last: Whether the block ends with this visit.
    """

    block: Block
    host: bool = False
    last: bool = False

    def in_force(self) -> Block | None:
        """The block that governs the operator that is about to run."""
        return None if self.block.ended else self.block


class Visits(list[Visit]):
    """One thread's visits, from the outermost."""

    def innermost(self) -> Block | None:
        for visit in self[::-1]:
            if block := visit.in_force():
                return block
        return None

    def blocks(self) -> list[Block]:
        return [block for visit in self.copy() if (block := visit.in_force())]

    def report(self, name: str, advice: str = "use another operation, move it outside the mode") -> None:
        """Refuse something that is not covered, or list it and warn once."""
        place = users_line() or "the backward pass"
        blocks = self.blocks() or [visit.block for visit in self]  # a guest's block may end during an operator
        if not blocks or blocks[-1].strict:
            raise Refusal(
                f"reproducible() does not cover {name}, called at {place}. Its bits may differ between machines: "
                f"{advice}, or pass strict=False to run it with a warning"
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
