"""Tells a log of operators about work that torch's dispatcher does not see, such as a kernel that takes addresses.

A log also passes over the operators that run with the dispatch modes off. It gives their draws to the next call.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

T = TypeVar("T")


def _itself(result: T) -> T:
    return result


class Call(NamedTuple):
    """What a log shows as one operator. Tensors may be nested in lists and tuples, among other values.

    Attributes:
        reads: The tensors whose values it takes.
        settings: Its other arguments, by name.
        writes: Takes the work's result, and gives the tensors that it made or changed.
        draws: Whether it may take numbers from torch's default generators.
        kind: As in the log's format. A "sharded" call may take values from other ranks. So does a "collective", whose
            results may come later.
    """

    name: str
    reads: Sequence[object]
    settings: Mapping[str, object]
    writes: Callable[[Any], object] = _itself
    draws: bool = False
    kind: Literal["plain", "sharded", "collective"] = "plain"


class Watcher(Protocol):
    def is_on(self) -> bool: ...

    def run(self, work: Callable[[], T], calls: Iterable[Call]) -> T: ...

    def cover(self, name: str, result: object, args: Sequence[Any], kwargs: dict[str, Any]) -> None: ...


WATCHERS: list[Watcher] = []
"""Empty until a process first keeps a log."""


def is_logged() -> bool:
    """Whether an operator that ran now would go into a log."""
    return bool(WATCHERS) and WATCHERS[0].is_on()


def as_operators(work: Callable[[], T], calls: Callable[[], Iterable[Call]]) -> T:
    """Do some work. A log has these calls in the place of any operators within."""
    return WATCHERS[0].run(work, calls()) if is_logged() else work()


def as_operator(name: str, work: Callable[[], T], reads: Sequence[object], **settings: object) -> T:
    """As `as_operators`, for one call that changes no tensor and returns those that it makes."""
    return WATCHERS[0].run(work, [Call(name, reads, settings)]) if is_logged() else work()


def cover(operator: Any, result: object, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """After doing the work of one of torch's operators: if a log saw nothing write the result, it has that operator."""
    if is_logged():
        WATCHERS[0].cover(operator.name(), result, args, kwargs)


def note_exact_gradient(gradient: object, to_come: bool = False) -> None:
    """Say that `exact_gradients` has written a tensor, or that it will once the ranks have exchanged their sums."""
    call = Call("lastbit.exact_gradients", (), {}, lambda _: gradient, kind="collective" if to_come else "sharded")
    as_operators(lambda: None, lambda: [call])
