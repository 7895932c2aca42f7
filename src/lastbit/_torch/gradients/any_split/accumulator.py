"""One parameter's exact sum of the terms of its last reductions."""

import torch
from torch import Tensor

from .. import compat
from ..accumulator import Accumulator
from ..sums import Sums
from ..tensors import is_zero, local, plain_work
from . import late_gradients, passes
from .parts import part_of
from .refusals import refuse, refuse_write
from .total import Budget, Total
from .unrounded import Unrounded


def add_terms(total: Total, gradient: Tensor, leaf: Tensor, parameter: Tensor) -> None:
    """Add what autograd has brought to the leaf of a parameter."""
    if not isinstance(gradient, Unrounded):
        refuse(parameter, "comes from a hook, from compiled code or from the call to backward, and not from a layer")
    if gradient.is_changed:
        refuse_write(parameter)
    for term in gradient.terms:
        part = part_of(term, leaf)
        with plain_work():
            total.add(part)


class AnySplitAccumulator(Accumulator):
    """A backward pass leaves `.grad` *owed*: its memory is brought up to date when it is read. From then on it carries
    a `Mark`, and a write to it starts the sum again, as for any accumulator.
    """

    split = "any"

    def __init__(self, parameter: Tensor, name: str, budget: Budget) -> None:
        super().__init__(parameter, name)
        self.budget = budget
        self._total: Total | None = None
        passes.add_receiver(parameter, self)
        late_gradients.watch(type(parameter))

    def release(self) -> None:
        self.settle()
        super().release()
        if self.released:
            passes.remove_receiver(self.parameter)

    @property
    def sum_dtype(self) -> torch.dtype:
        return torch.float64

    @property
    def _is_owed(self) -> bool:
        return id(self.parameter) in late_gradients.OWED

    @torch.compiler.disable
    def _accumulate(self, gradients: tuple[Tensor | None]) -> tuple[None] | None:
        (gradient,) = gradients
        if self.released or gradient is None:
            return None
        with self._lock:
            is_watched = not self._is_owed and compat.is_grad_held(self.parameter, with_memory=not self.by_value)
            total = self._current_total()
            if self.held is None:
                # Only code that goes round `.grad` could see these values.
                compat.GRAD.__set__(self.parameter, torch.full_like(self.parameter, torch.nan, dtype=self.dtype))
            self._owe(total)
            add_terms(total, gradient, self.parameter, self.parameter)
            if is_watched:
                self.settle()
        return (None,)

    def _owe(self, total: Total) -> None:
        self._total = total
        self._mark = None
        self.copies = 1
        late_gradients.OWED[id(self.parameter)] = self

    def _new_total(self, sums: Sums | None = None) -> Total:
        own = local(self.parameter)
        return Total(own.numel(), own.device, self.budget, sums)

    def _current_total(self) -> Total:
        """All that `.grad` stands for."""
        if self.held is None:
            return self._new_total()
        if self._total and self._is_owed:
            return self._total
        with plain_work():
            vector = self.vector()
            if self._total and self._is_as_marked(vector):
                return self._total
            return self._new_total(None if is_zero(vector) else self._written(vector.to(torch.float64, copy=True)))

    @torch.compiler.disable
    def settle(self) -> None:
        with self._lock, plain_work():
            if not self._is_owed:
                return
            assert self._total is not None
            vector = self.vector()
            self._total.round_into(vector)
            self.show(vector)
            self._set_mark(vector)
            del late_gradients.OWED[id(self.parameter)]

    def forget(self) -> None:
        super().forget()
        late_gradients.OWED.pop(id(self.parameter), None)

    def _drop_sum(self) -> None:
        super()._drop_sum()
        self._total = None

    def keep(self, sums: Sums, vector: Tensor, checksum: int | None = None) -> None:
        self._total = self._new_total(sums)
        self._set_mark(vector)

    def take(self, vector: Tensor) -> Sums:
        sums = self._current_total().sums()
        self._drop_sum()
        late_gradients.OWED.pop(id(self.parameter), None)
        return sums

    def put_back(self, sums: Sums, vector: Tensor) -> None:
        self._owe(self._new_total(sums))
