"""The tensor that autograd hands on in place of a gradient, on its way from a reduction to a parameter."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from ...mode.arguments import map_tensors, tensors_in
from ...mode.compat import Operator
from .. import compat
from .terms import Shape, Step, Term

Rule = Callable[..., Any]
"""It takes a `Call` and the operator's arguments, and returns NotImplemented for those that it cannot keep exact."""
Stage = Literal["given", "exact", "by example"]

aten = torch.ops.aten
# An `Unrounded` is contiguous, so torch chooses these for it even if its rounded value is not.
_NEED_CONTIGUITY = aten.view.default, aten._unsafe_view.default, aten.view_as_complex.default


class Shown:
    """Works out a rounded value for a hook to look at, and can tell if that has written to it, by whatever alias."""

    def __init__(self, work_out: Callable[[], Tensor]) -> None:
        self._work_out = work_out
        self._copy: Tensor | None = None

    def __call__(self) -> Tensor:
        if self._copy is None:
            self._copy = self._work_out().clone(memory_format=torch.contiguous_format)
        return self._copy

    @property
    def is_changed(self) -> bool:
        if self._copy is None:
            return False
        original = self._work_out()
        are_same = (self._copy == original) | (self._copy.isnan() & original.isnan())
        return not are_same.all()


class Unrounded(Tensor):
    """It stands for the sum of its terms. An operator that has no rule for it gets the value that autograd would have
    had, and returns a plain tensor, which no parameter accepts.

    Attributes:
        rounded: Works out that value.
        stage: A gradient that is "given" to a node is no more than that value. Its results are "exact". Those for a
            tensor that was gathered or expanded go "by example": they are cast and joined as one example's would be.
    """

    RULES: ClassVar[dict[Operator, Rule]] = {}
    terms: Sequence[Term]
    rounded: Callable[[], Tensor]
    stage: Stage

    @staticmethod
    def __new__(
        cls: type["Unrounded"],
        terms: Sequence[Term],
        rounded: Callable[[], Tensor],
        shape: Shape,
        dtype: torch.dtype,
        device: torch.device,
        stage: Stage = "exact",
    ) -> "Unrounded":
        self = compat.wrapper(cls, shape, dtype, device)
        self.terms = terms
        self.rounded = rounded
        self.stage = stage
        return self

    @staticmethod
    def given(x: Tensor, has_weights: bool = False) -> "Unrounded":
        return Unrounded([Term(x, has_weights=has_weights)], lambda: x, x.shape, x.dtype, x.device, "given")

    def at_stage(self, stage: Stage, terms: Sequence[Term] | None = None) -> "Unrounded":
        """For one that leaves a node, and so may meet a hook."""
        terms = self.terms if terms is None else terms
        return Unrounded(terms, Shown(self.rounded), self.shape, self.dtype, self.device, stage)

    @property
    def is_changed(self) -> bool:
        """Whether a hook has written to it, which its terms know nothing of."""
        return isinstance(self.rounded, Shown) and self.rounded.is_changed

    @classmethod
    def __torch_dispatch__(cls, operator: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        call = Call(operator, args, kwargs or {})
        rule = cls.RULES.get(operator, element_by_element if torch.Tag.pointwise in operator.tags else None)
        result = rule(call, *args, **call.kwargs) if rule else NotImplemented
        return call.run() if result is NotImplemented else result

    # A hook may look at one.

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return self.rounded().__repr__(**options)

    def numpy(self, *, force: bool = False) -> Any:
        return self.rounded().numpy(force=force)

    def tolist(self) -> Any:
        return self.rounded().tolist()


def rounded(x: Tensor) -> Tensor:
    return x.rounded() if isinstance(x, Unrounded) else x


def is_given(x: object) -> bool:
    return isinstance(x, Unrounded) and x.stage == "given"


class Call:
    """One call of an operator that has an `Unrounded` among its arguments."""

    def __init__(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.operator = operator
        self.args = args
        self.kwargs = kwargs
        self._results: list[Any] = []

    @property
    def unrounded(self) -> list[Unrounded]:
        return [x for x in tensors_in(self.args) if isinstance(x, Unrounded)]

    @property
    def has_weights(self) -> bool:
        """As for a term."""
        bases = map(compat.base_of, tensors_in(self.args))
        if any(isinstance(x, torch.nn.Parameter) and not x.requires_grad for x in bases):
            return True
        return any(term.has_weights for x in self.unrounded for term in x.terms)

    @property
    def is_on_given(self) -> bool:
        return all(map(is_given, self.unrounded))

    def run(self) -> Any:
        """As autograd would have."""
        if not self._results:
            args = map_tensors(rounded, self.args)
            if self.operator in _NEED_CONTIGUITY:
                args = map_tensors(Tensor.contiguous, args)
            self._results.append(self.operator(*args, **self.kwargs))
        return self._results[0]

    def result(self, terms: Sequence[Term], shape: Shape, dtype: torch.dtype | None = None) -> Unrounded:
        first = self.unrounded[0]
        return Unrounded(terms, self.run, shape, dtype or first.dtype, first.device)

    def after(self, x: Unrounded, shape: Shape, *steps: Step) -> Unrounded:
        """The result of an operator that takes these steps."""
        return self.result([term.then(*steps) for term in x.terms], shape)


def element_by_element(call: Call, *_: Any, **__: Any) -> Any:
    """For an operator that adds up nothing. What it makes of a given gradient is as good as given."""
    if not call.is_on_given:
        return NotImplemented
    result = call.run()
    if isinstance(result, Tensor):
        return Unrounded.given(result, call.has_weights) if result.is_floating_point() else result
    return tuple(map(Unrounded.given, result))


def rule(*operators: Operator, adds: bool = True) -> Callable[[Rule], Rule]:
    """A decorator. An operator that never `adds` just runs on a given gradient, and so needs its rule only later."""

    def register(function: Rule) -> Rule:
        def unless_given(call: Call, *args: Any, **kwargs: Any) -> Any:
            return (element_by_element if call.is_on_given else function)(call, *args, **kwargs)

        Unrounded.RULES.update(dict.fromkeys(operators, function if adds else unless_given))
        return function

    return register


class GoingFirst(compat.TorchDispatchMode):
    """Without this mode, a DTensor among an operator's arguments might be asked first, and would raise."""

    def __torch_dispatch__(self, operator: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if Unrounded in types:
            return Unrounded.__torch_dispatch__(operator, types, args, kwargs)
        return operator(*args, **kwargs or {})


class GivingInView(GoingFirst):
    """For the node of a write into a view. It hands the operator's own formula a copy of the view's gradient."""

    _has_given = False

    def __torch_dispatch__(self, operator: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(operator, types, args, kwargs)
        if self._has_given or operator is not aten.clone.default:
            return result
        self._has_given = True
        return Unrounded.given(result)
