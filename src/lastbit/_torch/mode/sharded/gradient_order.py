"""Adds up the gradients of a tensor's uses in the order that one rank would.

Autograd adds them as they come. Say that `x` is used once, and `from_local(x)` twice. One rank would find (a + b) + c,
but the conversion has a sum of its own, which makes that a + (b + c). So here the terms pass through it one by one.
The same goes for `to_local`, `redistribute`, and the inputs of a module under FSDP2.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial, reduce
from itertools import count
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node
from torch.utils.hooks import RemovableHandle

from ...._engines.cpu.interrupts import followed_by
from . import compat

T = TypeVar("T")
Gradients = Sequence[Tensor | None]
_TURNS = count()


class _End(NamedTuple):
    """One end of an edge of the graph: a node, and the place among the gradients that it takes, or that it gives."""

    node: Any
    place: int


class _Term(NamedTuple):
    turn: int
    value: Tensor


class _Sum:
    """One tensor's gradient. Autograd gets one tensor for it, from the first use, and the last use fills that."""

    def __init__(self, uses: int) -> None:
        self.terms: list[_Term] = []
        self.total: Tensor | None = None
        self._uses_left = uses

    def take(self, use: _End, inner: "_Sum | None", given: Gradients, got: Gradients) -> Gradients:
        """The hook of a use's node. A conversion has an inner sum, whose terms pass on unless a hook has changed it."""
        passed = None
        if (gradient := given[use.place]) is not None:
            if inner and inner.terms[1:] and got[use.place] is inner.total:
                self.terms += [_Term(term.turn, compat.converted(use.node, term.value)) for term in inner.terms]
            else:
                self.terms.append(_Term(inner.terms[-1].turn if inner and inner.terms else next(_TURNS), gradient))
            if self.total is None:
                passed = self.total = gradient.clone()
        if inner:
            inner.clear()
        self._uses_left -= 1
        if self.total is not None and not self._uses_left:
            self.terms.sort(key=attrgetter("turn"))
            self.total.copy_(reduce(torch.add, [term.value for term in self.terms]))
        return *given[: use.place], passed, *given[use.place + 1 :]

    def clear(self, *_: object) -> None:
        self.terms = []
        self.total = None


class _Graph:
    def __init__(self, roots: Iterable[Tensor | GradientEdge], is_in_mode: Callable[[Node], object]) -> None:
        self._is_in_mode = is_in_mode
        self._roots = {root.node if isinstance(root, GradientEdge) else root.grad_fn for root in roots} - {None}
        self._uses: dict[_End, list[_End]] = defaultdict(list)
        seen = set(self._roots)
        waiting: list[Any] = list(seen)
        while waiting:
            node = waiting.pop()
            for place, (parent, result) in enumerate(node.next_functions):
                if parent is not None:
                    self._uses[_End(parent, result)].append(_End(node, place))
                    if parent not in seen:
                        seen.add(parent)
                        waiting.append(parent)

    def _is_conversion(self, node: Node) -> bool:
        return compat.is_conversion(node) and node not in self._roots and bool(self._is_in_mode(node))

    def _converted(self, tensor: _End) -> list[_End]:
        """What the conversions have made of it. Each gives a gradient from the place at which it takes it."""
        return [use for use in self._uses.get(tensor, ()) if self._is_conversion(use.node)]

    def _has_several_terms(self, tensor: _End) -> bool:
        return len(self._uses.get(tensor, ())) > 1 or any(map(self._has_several_terms, self._converted(tensor)))

    def _is_regrouped(self, tensor: _End) -> bool:
        is_wrong = self._has_several_terms if len(self._uses.get(tensor, ())) > 1 else self._is_regrouped
        return any(map(is_wrong, self._converted(tensor)))

    def hooks(self) -> Iterator[RemovableHandle]:
        for tensor, uses in self._uses.items():
            if not self._is_conversion(tensor.node) and self._is_regrouped(tensor):
                total = _Sum(len(uses))
                yield from self._hooks_of(tensor, total)
                yield tensor.node.register_prehook(total.clear)

    def _hooks_of(self, tensor: _End, total: _Sum) -> Iterator[RemovableHandle]:
        for use in self._uses.get(tensor, ()):
            inner = None
            if self._is_conversion(use.node):
                inner = _Sum(len(self._uses.get(use, ())))
                yield from self._hooks_of(use, inner)
            yield use.node.register_hook(partial(total.take, use, inner))


def run_backward(
    roots: Iterable[Tensor | GradientEdge], is_in_mode: Callable[[Node], object], work: Callable[[], T]
) -> T:
    hooks: list[RemovableHandle] = []

    def with_hooks() -> T:
        hooks.extend(_Graph(roots, is_in_mode).hooks())
        return work()

    def remove_hooks() -> None:
        for hook in hooks:
            hook.remove()

    return followed_by(with_hooks, remove_hooks)
