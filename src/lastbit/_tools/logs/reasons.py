"""The reasons for which two runs part, and the cause that each counts as."""

from typing import Literal, NamedTuple

from .differences import Pair
from .files import Tensor

Reason = Literal[
    "data", "generator", "unwritten", "lost state",
    "settings", "extra", "extra draw", "draw order", "extra step", "replaced", "wiring", "shapes", "terms",
    "ends early", "missing rank",
    "bits", "received",
]  # fmt: skip
RECEIVED = "received", "terms"
"""The reasons for a difference that may have begun on another rank."""


class Origin(NamedTuple):
    """The call at which a difference began, in one run or in both.

    Attributes:
        seen: The first pair whose results show it.
        tensors: The inputs that are to blame, if any are.
    """

    reason: Reason
    a: int | None
    b: int | None
    seen: Pair | None
    tensors: tuple[Tensor, Tensor] | None = None


def cause_of(reason: Reason) -> Literal["input", "program", "operator"]:
    if reason in ("data", "generator", "unwritten", "lost state"):
        return "input"
    return "operator" if reason in ("bits", "received") else "program"
