"""Changes to the whole process that can be made and undone. Ctrl-C may cut either short, so each can be repeated."""

from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

T = TypeVar("T")
_MISSING: Any = object()


class Change(Protocol):
    def make(self) -> None: ...

    def undo(self) -> None: ...


class Setting(Generic[T]):
    """A value that a library reads and writes through two functions."""

    def __init__(self, read: Callable[[], T], write: Callable[[T], object], value: T) -> None:
        self.read = read
        self.write = write
        self.value = value
        self.before: T = _MISSING

    def make(self) -> None:
        if self.before is _MISSING:
            self.before = self.read()
        self.write(self.value)

    def undo(self) -> None:
        if self.before is not _MISSING:
            self.write(self.before)
            self.before = _MISSING


class Patch:
    """Replaces an attribute of a class or a module with something that `wrap` builds from it.

    If someone else then patches it in turn, the wrapper stays. So a wrapper must change nothing outside the mode.
    """

    def __init__(self, owner: object, name: str, wrap: Callable[[Any], Any]) -> None:
        self._owner = owner
        self._name = name
        self._wrap = wrap
        self._own: Any = _MISSING  # what the owner itself had, and did not inherit
        self._wrapped: Any = _MISSING
        self._wrapper: Any = None

    def _in_place(self) -> bool:
        return vars(self._owner).get(self._name, _MISSING) is self._wrapper

    def make(self) -> None:
        if self._in_place():
            return
        self._own = vars(self._owner).get(self._name, _MISSING)
        found = getattr(self._owner, self._name, None)
        if found is not self._wrapped:
            self._wrapper = self._wrap(found)
            self._wrapped = found
        setattr(self._owner, self._name, self._wrapper)

    def undo(self) -> None:
        if not self._in_place():
            return
        if self._own is _MISSING:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, self._own)


class Changes(list[Change]):
    """Changes that are made and undone together."""

    _made: bool | None = False  # None while only some are

    def set(self, wanted: bool) -> None:
        if self._made is wanted:
            return
        self._made = None
        for change in self:
            if wanted:
                change.make()
            else:
                change.undo()
        self._made = wanted
