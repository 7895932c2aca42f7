"""A parameter's float32 copy, with its gradient and state, and the stochastic rounding that stores them again."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor

from ... import _tree
from ..._arithmetic.optimizers.optimizer_step import noise_key
from ..._frameworks.torch import access, memory
from .transfers import NARROW, Transfers

COUNT = "low_precision_step"


def is_dense(x: object) -> TypeGuard[Tensor]:
    """Whether it is a tensor whose dtype is that of its memory. An optimizer's own compressed tensors are not."""
    return isinstance(x, Tensor) and x.layout is torch.strided and (not access.is_wrapper(x) or memory.is_dtensor(x))


class Place(NamedTuple):
    """Which noise a tensor gets: its parameter's position across all groups, and its first element's index in that."""

    number: int
    offset: int = 0


class Copy:
    """What the optimizer sees of one 16-bit parameter: `weights`, with a gradient, and `state`.

    What a method copies or stores is in place only after `transfers.finish()`.
    """

    def __init__(
        self, parameter: Tensor, state: dict[Any, Any], place: Place, group: dict[str, Any], transfers: Transfers
    ) -> None:
        self._transfers = transfers
        self.parameter = parameter
        self.weights = transfers.widen(parameter).requires_grad_(parameter.requires_grad)
        # The attributes that a user or an optimizer has put on the parameter.
        vars(self.weights).update({name: x for name, x in vars(parameter).items() if not hasattr(self.weights, name)})
        self._marks = dict(vars(self.weights))
        self._count = int(state.get(COUNT, 0)) + 1
        high, low = divmod(group["low_precision_seed"], 1 << 32)
        key = noise_key((low, high), self._count, place.number)
        self._noise = *key, place.offset
        self._rounds_state = group["low_precision_state_dtype"] == "bfloat16"
        # By the id of each tensor, with that tensor so that the id stays its own.
        self._homes: dict[int, tuple[Tensor, Tensor]] = {}
        self.state = {name: _each_leaf(self._widen_leaf, x) for name, x in state.items() if name != COUNT}

    def take_gradient(self, scale: Tensor | None) -> None:
        gradient = self.parameter.grad
        if gradient is not None:
            gradient = self._transfers.widen(gradient)
            if scale is not None:
                self._transfers.finish()
                gradient.div_(scale.to(gradient.device))
        self.weights.grad = gradient

    def store_weights(self) -> None:
        """Each call in a step draws the same noise, so a closure gives one loss for one set of float32 weights."""
        self._transfers.round_into(self.parameter, self.weights.float(), self._noise)

    def take_changed_weights(self) -> None:
        """A closure may write to the parameter, as one that clamps it does."""
        stored = self._transfers.round_into(torch.empty_like(self.parameter), self.weights, self._noise)
        self._transfers.finish()
        self.weights.copy_(torch.where(stored == self.parameter, self.weights, self.parameter))

    def store_marks(self) -> None:
        """Some optimizers keep their state as attributes of the parameters."""
        own = vars(self.parameter)
        marks = vars(self.weights)
        own.update({name: x for name, x in marks.items() if name not in self._marks or x is not self._marks[name]})
        for name in self._marks.keys() - marks.keys():
            own.pop(name, None)

    def stored_state(self, state: dict[Any, Any]) -> dict[Any, Any]:
        stored = {name: _each_leaf(self._store_leaf, x) for name, x in state.items()}
        return stored | {COUNT: torch.full((), self._count, device="cpu")}

    def _widen_leaf(self, x: object) -> object:
        if not (is_dense(x) and x.dtype in NARROW):
            return x
        wide = self._transfers.widen(x)
        self._homes[id(wide)] = wide, x
        return wide

    def _store_leaf(self, x: object) -> object:
        """A single number, such as a count, keeps its precision."""
        if not (is_dense(x) and x.dtype is torch.float32 and x.numel() > 1):
            return x
        home = self._homes.get(id(x), (x, x))[1]
        x = _summed(x)
        if not self._rounds_state:
            return x
        if home.dtype is not torch.bfloat16 or _form(home) != _form(x):
            home = torch.empty_like(x, dtype=torch.bfloat16)
        return self._transfers.round_into(home, x, self._noise)


def _form(x: Tensor) -> tuple[object, ...]:
    return x.shape, x.device, getattr(x, "placements", None)


def _summed(x: Tensor) -> Tensor:
    """A sum over a DTensor's sharded axis, as in factored moments, waits in parts. Only its total can be stored."""
    if not memory.is_dtensor(x) or not any(each.is_partial() for each in x.placements):
        return x
    from torch.distributed.tensor import Replicate

    return x.redistribute(placements=[Replicate() if each.is_partial() else each for each in x.placements])


def _each_leaf(function: Callable[[Any], Any], x: Any) -> Any:
    return function(x) if isinstance(x, Tensor) else _tree.map_leaves(function, x)
