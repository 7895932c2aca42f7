"""The one table of what the mode does with each of torch's operators. docs/operators.md is built from it.

A name covers all of an operator's overloads, unless it names one, as "max.dim" does. It also covers the in-place,
`out=` and `_foreach_` forms (variants.py). An operator that torch defines by calls to others needs no entry.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeVar

if TYPE_CHECKING:
    from .rehearsal import Rehearsals

F = TypeVar("F", bound=Callable[..., Any])
Kind = Literal["exact", "rounded", "formula"]


@dataclass(frozen=True)
class Entry:
    """How an operator runs.

    Attributes:
        kind: Exact as it is, correctly rounded, or a fixed formula.
        run: Takes the operator's arguments. With None, torch's own kernel runs.
        in_mode: Whether the operators that `run` calls go through the table too. Otherwise it answers for each of them.
        takes_operator: Whether `run` takes the operator too, as its first argument.
        every_form: Whether it then serves the in-place and `out=` forms itself.
        exact_if: Takes the operator's arguments, and says whether torch's own kernel is exact for them.
        in_place: Serves the in-place form. It is as `run`, but may write its result over its first argument.
        integers: Whether `run` is needed even when no argument or result is a float.
        complex: Whether `run` takes complex tensors.
        route: Whether `run` comes before autograd, and so takes the place of the backward pass too (routes.py).
        under_autocast: For a route, what runs before autocast casts the arguments. It may return NotImplemented.
        as_the_caller: Whether `run` only makes calls that the user might have made. Each then gets torch's checks and
            strides (rehearsal.py), and the whole needs none.
        rehearsals: What torch has said of the operator. variants.py sets it.
    """

    kind: Kind
    run: Callable[..., Any] | None = None
    in_mode: bool = False
    takes_operator: bool = False
    every_form: bool = False
    exact_if: Callable[..., bool] | None = None
    in_place: Callable[..., Any] | None = None
    integers: bool = False
    complex: bool = False
    route: bool = False
    under_autocast: Callable[..., Any] | None = None
    as_the_caller: bool = False
    rehearsals: "Rehearsals | None" = None


TABLE: dict[str, Entry] = {}


class NotCovered(Exception):
    """Raised by an entry that cannot take some arguments. Its text follows the operator's name in the user's error."""


def enter(names: str, kind: Kind, **options: Any) -> Callable[[F], F]:
    """A decorator that makes a function the entry of some names, which are separated by spaces."""

    def register(run: F) -> F:
        for name in names.split():
            if TABLE.setdefault(name, entry := Entry(kind, run, **options)) is not entry:
                raise KeyError(f"{name} is in the table twice")
        return run

    return register


def exact(names: str) -> None:
    """Operators whose own kernels give the same bits everywhere."""
    enter(names, "exact")(None)  # type: ignore[type-var]


def rounded(names: str, **options: Any) -> Callable[[F], F]:
    return enter(names, "rounded", **options)


def formula(names: str, **options: Any) -> Callable[[F], F]:
    return enter(names, "formula", **{"in_mode": True, **options})


def route(names: str, **options: Any) -> Callable[[F], F]:
    return formula(names, route=True, **options)
