"""One step of the wrapped optimizer: on a few parameters at a time, or on all at once.

The optimizer's own lists and state are swapped for float32 ones while it runs, and are always put back.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._frameworks.strides import overlapping
from ..._frameworks.torch import access
from ..tensors import own_part
from . import compat
from .copies import COUNT, Copy, Place
from .known import UNKNOWN, traits_of
from .references import check_not_held
from .transfers import NARROW, Transfers, is_simple

# The most tensors and elements in one piece, unless a single tensor has more. A CPU's piece stays in its cache, and a
# GPU's repays the launches.
_CPU_PIECE = 4, 1 << 18
_GPU_PIECE = 64, 1 << 24
# On the CPU, an element-wise optimizer gets a large tensor in slices of at most this size.
_SLICE = 1 << 19

Closure = Callable[[], Any]


class Step:
    """`scale` divides each gradient. `guard` is held while weights, state and counts could disagree."""

    def __init__(
        self,
        optimizer: Optimizer,
        scale: Tensor | None = None,
        guard: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self._optimizer = optimizer
        self._scale = scale
        self._guard = guard
        self._traits = traits_of(optimizer)
        self._groups = optimizer.param_groups
        self._state = optimizer.state
        self._lists = [list(group["params"]) for group in self._groups]
        self._others = {key: x for key, x in self._state.items() if not isinstance(key, Tensor)}
        self._transfers = Transfers(0)
        self._places: dict[int, Place] = {}
        for number, parameter in enumerate(x for each in self._lists for x in each):
            self._places.setdefault(id(parameter), Place(number))

    def in_pieces(self, closure: Closure | None) -> Any:
        """Each piece finds the optimizer and its group as they were, so that their counters advance once."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        lists = [[x for x in each if x.grad is not None] for each in self._lists]
        shared = self._check([x for each in lists for x in each])
        attributes = dict(vars(self._optimizer))
        self._transfers = Transfers(max((x.numel() for each in lists for x in each if x.is_cpu), default=0))
        with self._guard():
            for group, parameters in zip(self._groups, lists, strict=True):
                settings = dict(group)
                for piece in _pieces(parameters, shared):
                    _reset(vars(self._optimizer), attributes)
                    _reset(group, settings)
                    if len(piece) == 1 and self._can_slice(piece[0]):
                        self._run_in_slices(group, piece[0])
                    else:
                        self._run([group], [piece], None)
        return loss

    def whole(self, closure: Any, *args: Any, **kwargs: Any) -> Any:
        """The arguments are those of the optimizer's `step`. The first is passed as it is unless it can be called."""
        self._check_whole()
        return self._run(self._groups, self._lists, closure, self._guard, args, kwargs)

    def switch_mode(self, method: Callable[[], Any]) -> Any:
        """Call `train` or `eval`, with which a schedule-free optimizer moves the weights. No count changes."""
        self._check_whole()
        copies, seen, state = self._copy(self._groups, self._lists)
        self._transfers.finish()
        with self._showing(self._groups, seen, state):
            result = method()
            self._check_none_kept(copies)
        with self._guard(), torch.no_grad():
            for copy in copies:
                access.write(copy.parameter, copy.weights.detach().to(copy.parameter.dtype))
                copy.store_marks()
                if own := state.pop(copy.weights, {}):
                    self._state[copy.parameter].update({k: x for k, x in copy.stored_state(own).items() if k != COUNT})
            self._transfers.finish()
            self._state.update(state)
        return result

    def _check_whole(self) -> None:
        if shared := self._check([x for each in self._lists for x in each]):
            first = min(self._places[key].number for key in shared)
            raise ValueError(
                f"parameter {first} shares memory with another, and this optimizer "
                "steps on copies of both at once; tie them by using one Parameter in both places"
            )

    def _check(self, parameters: Sequence[Tensor]) -> set[int]:
        """Make every refusal before the first write. Returns the ids of the 16-bit parameters that share memory."""
        spans = {}
        for x in parameters:
            if x.dtype in NARROW:
                name = f"parameter {self._places[id(x)].number}"
                found = access.span(x)
                if not (found and x.is_contiguous()):
                    access.check_replaceable(own_part(x), name)
                if found:
                    spans[id(x)] = found
                if x.grad is not None and x.grad.layout is torch.strided and not access.span(x.grad):
                    access.check_storage(x.grad, f"the gradient of {name}")
        keys = list(spans)
        return {keys[index] for index in overlapping([end for found in spans.values() for end in found])}

    def _check_none_kept(self, copies: Sequence[Copy]) -> None:
        if copies and self._traits is UNKNOWN:
            check_not_held(self._optimizer, [copy.weights for copy in copies])

    def _can_slice(self, x: Tensor) -> bool:
        if x.numel() <= _SLICE or x.dtype not in NARROW or not self._traits.elementwise:
            return False
        held = [each for each in self._state.get(x, {}).values() if isinstance(each, Tensor) and each.ndim]
        return all(each is not None and is_simple(each) and each.shape == x.shape for each in (x, x.grad, *held))

    def _run_in_slices(self, group: dict[str, Any], parameter: Tensor) -> None:
        """Each slice stands in as a parameter, with views of the state and its own copies of the counts."""
        assert parameter.grad is not None
        gradient = parameter.grad.detach().view(-1)
        old = self._state.get(parameter, {})
        new = {}
        number = self._places[id(parameter)].number
        for start in range(0, parameter.numel() - 1, _SLICE):
            # State of one element would pass for a count, so the last slice takes that too.
            cut = slice(start, start + _SLICE + (start + _SLICE + 1 == parameter.numel()))
            part = parameter.detach().view(-1)[cut]
            part.grad_dtype = None
            part.grad = gradient[cut]
            self._places[id(part)] = Place(number, start)
            self._state[part] = {
                name: x if not isinstance(x, Tensor) else x.view(-1)[cut] if x.ndim else x.clone()
                for name, x in old.items()
            }
            try:
                self._run([group], [[part]], None)
            finally:
                state = self._state.pop(part)
            for name, x in state.items():
                if not (isinstance(x, Tensor) and x.ndim):
                    new[name] = x
                    continue
                if name not in new:
                    fits = getattr(old.get(name), "dtype", None) is x.dtype
                    new[name] = old[name] if fits else torch.empty_like(parameter, dtype=x.dtype)
                if (home := new[name].view(-1)[cut]).data_ptr() != x.data_ptr():
                    home.copy_(x)
        self._state[parameter] = new

    def _copy(
        self, groups: Sequence[dict[str, Any]], lists: Sequence[Sequence[Tensor]]
    ) -> tuple[list[Copy], list[list[Tensor]], dict[Any, Any]]:
        """The copies of the 16-bit parameters, and the lists and state that the optimizer is to see."""
        copies: dict[int, Copy] = {}
        state: dict[Any, Any] = defaultdict(dict, self._others)
        with torch.no_grad():
            for group, parameters in zip(groups, lists, strict=True):
                for x in parameters:
                    if x.dtype not in NARROW:
                        if x in self._state:
                            state[x] = self._state[x]
                    elif id(x) not in copies:
                        copy = Copy(x, self._state.get(x, {}), self._places[id(x)], group, self._transfers)
                        copies[id(x)] = copy
                        if copy.state:
                            state[copy.weights] = copy.state
        seen = [[copies[id(x)].weights if id(x) in copies else x for x in each] for each in lists]
        return list(copies.values()), seen, state

    def _run(
        self,
        groups: Sequence[dict[str, Any]],
        lists: Sequence[Sequence[Tensor]],
        closure: Any,
        guard: Callable[[], AbstractContextManager[object]] = nullcontext,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        copies, seen, state = self._copy(groups, lists)
        wide = {id(x): x for each in lists for x in each if x.dtype not in NARROW}

        @torch.no_grad()
        def take_gradients() -> None:
            for copy in copies:
                copy.take_gradient(self._scale)
            self._transfers.finish()
            for x in wide.values():
                if self._scale is not None and x.grad is not None:
                    x.grad.div_(self._scale.to(x.device))

        def evaluate() -> Any:
            with torch.no_grad():
                for copy in copies:
                    copy.store_weights()
                self._transfers.finish()
            with self._showing(self._groups, self._lists, self._state):
                loss = closure()
            with torch.no_grad():
                for copy in copies:
                    copy.take_changed_weights()
            take_gradients()
            return loss

        take_gradients()
        if args or closure is not None:
            args = evaluate if callable(closure) else closure, *args
        with self._showing(groups, seen, state):
            loss = compat.bare_step(self._optimizer)(self._optimizer, *args, **kwargs or {})
            self._check_none_kept(copies)
        with guard(), torch.no_grad():
            for copy in copies:
                copy.store_weights()
                copy.store_marks()
                self._state[copy.parameter] = copy.stored_state(state.pop(copy.weights, {}))
                self._transfers.finish()
            self._state.update(state)
        return loss

    @contextmanager
    def _showing(
        self, groups: Sequence[dict[str, Any]], lists: Sequence[Sequence[Tensor]], state: dict[Any, Any]
    ) -> Iterator[None]:
        """The lists are changed in place, since an optimizer may hold one under another name, as LBFGS does."""
        attributes = vars(self._optimizer)
        shown: dict[str, Any] = {"param_groups": groups, "state": state, **{name: {} for name in compat.STEP_HOOKS}}
        before = {name: attributes.get(name, {}) for name in shown}
        held = [group["params"][:] for group in groups]
        try:
            attributes.update(shown)
            for group, parameters in zip(groups, lists, strict=True):
                group["params"][:] = parameters
            yield
        finally:
            attributes.update(before)
            for group, parameters in zip(groups, held, strict=True):
                group["params"][:] = parameters


def _reset(mapping: dict[str, Any], values: dict[str, Any]) -> None:
    mapping.clear()
    mapping.update(values)


def _pieces(parameters: Sequence[Tensor], shared: set[int]) -> Iterator[list[Tensor]]:
    """At least one, so that a group's counters advance. They are the same on every rank of a DTensor."""
    piece: list[Tensor] = []
    size = 0
    for x in parameters:
        tensors, elements = _CPU_PIECE if x.is_cpu else _GPU_PIECE
        own = x.numel() if x.dtype in NARROW else 0
        size += own
        if piece and (len(piece) == tensors or size > elements or id(x) in shared):
            yield piece
            piece = []
            size = own
        piece.append(x)
    yield piece
