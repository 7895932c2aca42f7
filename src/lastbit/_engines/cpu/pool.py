"""Keeps the threads' scratch memory from one call to the next."""

from typing import Any, ClassVar, Self


class Pooled:
    """Each subclass has a pool of idle instances. Use one as `with Subclass.take() as work`."""

    _free: ClassVar[list[Any]]

    def __init_subclass__(cls) -> None:
        cls._free = []

    @classmethod
    def take(cls) -> Self:
        try:
            return cls._free.pop()
        except IndexError:
            return cls()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error is None:  # else it may hold unfinished work, which its next user must not find
            self._free.append(self)
