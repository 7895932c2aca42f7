"""A parameter's float32 copy, with its gradient and state, and the stochastic rounding that stores them again."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .... import _tree
from ...._arithmetic.optimizers.optimizer_step import noise_key
from ...._engines.cpu.convert import convert_memory
from ...._engines.cpu.memory import new_array
from ...._operations.rounding import Cast
from .. import access, memory, operations

NARROW = {torch.bfloat16: "bfloat16", torch.float16: "float16"}
COUNT = "low_precision_step"
_LEAST_SCRATCH = 1 << 15
_CASTS = {dtype: Cast(name, "float32", "stochastic", False, "philox") for dtype, name in NARROW.items()}
_SPECS = {dtype: cast.spec for dtype, cast in _CASTS.items()}


def is_simple(x: Tensor) -> bool:
    return type(x) in access.PLAIN and x.is_cpu and x.layout is torch.strided and x.is_contiguous()


class Scratch:
    """Memory for one step's copies on the CPU. Fresh memory would cost more in page faults than filling it does."""

    def __init__(self, largest: int) -> None:
        self._largest = largest  # pages that are never touched take no memory
        self._buffers: list[np.ndarray] = []
        self._users: list[weakref.ref[np.ndarray]] = []  # each dies with the last tensor on its buffer

    def widen(self, x: Tensor) -> Tensor:
        """A float32 copy."""
        if not (_LEAST_SCRATCH <= (size := x.numel()) <= self._largest and is_simple(x)):
            return x.to(torch.float32, copy=True)
        index = next((index for index, user in enumerate(self._users) if user() is None), len(self._users))
        if index == len(self._buffers):
            self._buffers.append(new_array((self._largest,), np.dtype(np.float32)))
        array = self._buffers[index][:size].reshape(x.shape)
        self._users[index : index + 1] = [weakref.ref(array)]
        return torch.from_numpy(array).copy_(x)


def round_into(target: Tensor, x: Tensor, key: tuple[int, int], offset: int) -> Tensor:
    """Write `stochastic_cast(x, target.dtype, key, offset=offset)`, for a float32 tensor of the same shape."""
    if is_simple(target) and (ends := access.spans_alike([x, target], (4, 2))):
        convert_memory(_SPECS[target.dtype], ends[0][0], ends[0][2], x.numel(), key, offset)
        torch.autograd.graph.increment_version(target)
    else:
        words = torch.tensor([*key, *divmod(offset, 1 << 32)[::-1]], device="cpu")
        access.write(target, operations.apply(_CASTS[target.dtype], x, words))
    return target


def is_dense(x: Any) -> bool:
    """Whether it is a tensor whose dtype is that of its memory. An optimizer's own compressed tensors are not."""
    return isinstance(x, Tensor) and x.layout is torch.strided and (not access.is_wrapper(x) or memory.is_dtensor(x))


def marks_for(copy: Tensor, parameter: Tensor) -> dict[str, Any]:
    """The attributes that a user or an optimizer has put on a parameter."""
    return {name: x for name, x in vars(parameter).items() if not hasattr(copy, name)}


class Place(NamedTuple):
    """Which noise a tensor gets: its parameter's position across all groups, and its first element's index in that."""

    number: int
    offset: int = 0


class Copy:
    """What the optimizer sees of one 16-bit parameter: `weights`, with a gradient, and `state`."""

    def __init__(
        self, parameter: Tensor, state: dict[Any, Any], place: Place, group: dict[str, Any], scratch: Scratch
    ) -> None:
        self._widen = scratch.widen
        self.parameter, self.weights = parameter, self._widen(parameter).requires_grad_(parameter.requires_grad)
        vars(self.weights).update(marks_for(self.weights, parameter))
        self._marks = dict(vars(self.weights))
        self._count = int(state.get(COUNT, 0)) + 1
        key = noise_key(divmod(group["low_precision_seed"], 1 << 32)[::-1], self._count, place.number)
        self._round_into = partial(round_into, key=key, offset=place.offset)
        self._rounds_state = group["low_precision_state_dtype"] == "bfloat16"
        # By the id of each tensor, with that tensor so that the id stays its own.
        self._homes: dict[int, tuple[Tensor, Tensor]] = {}
        self.state = {name: _each_leaf(self._widen_leaf, x) for name, x in state.items() if name != COUNT}

    def take_gradient(self, scale: Tensor | None) -> None:
        gradient = self.parameter.grad
        if gradient is not None:
            gradient = self._widen(gradient)
            gradient = gradient if scale is None else gradient.div_(scale.to(gradient.device))
        self.weights.grad = gradient

    def store_weights(self) -> None:
        """Each call in a step draws the same noise, so a closure gives one loss for one set of float32 weights."""
        self._round_into(self.parameter, self.weights.detach().float())

    def take_changed_weights(self) -> None:
        """A closure may write to the parameter, as one that clamps it does."""
        stored = self._round_into(torch.empty_like(self.parameter), self.weights.detach())
        self.weights.copy_(torch.where(stored == self.parameter, self.weights, self.parameter))

    def store_marks(self) -> None:
        """Some optimizers keep their state as attributes of the parameters."""
        own, marks = vars(self.parameter), vars(self.weights)
        own.update({name: x for name, x in marks.items() if name not in self._marks or x is not self._marks[name]})
        for name in self._marks.keys() - marks.keys():
            own.pop(name, None)

    def stored_state(self, state: dict[Any, Any]) -> dict[Any, Any]:
        stored = {name: _each_leaf(self._store_leaf, x) for name, x in state.items()}
        return stored | {COUNT: torch.full((), self._count, device="cpu")}

    def _widen_leaf(self, x: Any) -> Any:
        if not (is_dense(x) and x.dtype in NARROW):
            return x
        wide = self._widen(x)
        self._homes[id(wide)] = wide, x
        return wide

    def _store_leaf(self, x: Any) -> Any:
        """A single number, such as a count, keeps its precision."""
        if not (self._rounds_state and is_dense(x) and x.dtype is torch.float32 and x.numel() > 1):
            return x
        home = self._homes.get(id(x), (x, x))[1]
        x = _summed(x)
        if home.dtype is not torch.bfloat16 or _form(home) != _form(x):
            home = torch.empty_like(x, dtype=torch.bfloat16)
        return self._round_into(home, x.detach())


def _form(x: Tensor) -> tuple[object, ...]:
    return x.shape, x.device, getattr(x, "placements", None)


def _summed(x: Any) -> Any:
    """A sum over a DTensor's sharded axis, as in factored moments, waits in parts. Only its total can be rounded."""
    if not (memory.is_dtensor(x) and any(each.is_partial() for each in x.placements)):
        return x
    from torch.distributed.tensor import Replicate

    return x.redistribute(placements=[Replicate() if each.is_partial() else each for each in x.placements])


def _each_leaf(function: Callable[[Any], Any], x: Any) -> Any:
    return function(x) if isinstance(x, Tensor) else _tree.map_leaves(function, x)
