"""Which tensors a command is asked to take, and the record of what it leaves aside."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

from ..compare.matching import strip_prefixes


@dataclass(frozen=True)
class Filter:
    """The patterns of --include and --exclude. They may match a name with or without `prefixes`."""

    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    prefixes: Sequence[str] = ()

    def __bool__(self) -> bool:
        return bool(self.include or self.exclude)

    def passes(self, *names: str, exact: Sequence[str] = ()) -> bool:
        """Whether something that goes by these names is included, and not excluded. No wildcard matches `exact`."""
        if self.prefixes:
            names = (*names, *(strip_prefixes(name, self.prefixes) for name in names))

        def matches(pattern: str) -> bool:
            return pattern in exact or any(name == pattern or fnmatchcase(name, pattern) for name in names)

        return (not self.include or any(map(matches, self.include))) and not any(map(matches, self.exclude))


@dataclass(frozen=True)
class Skipped:
    """A file, a tensor, or a value that is no tensor, and why it was left aside."""

    kind: Literal["file", "tensor", "value"]
    name: str
    reason: str


FILTERED = "left out by --include or --exclude"
