"""A formula that takes tensors. It is traced once for each set of dtypes and options, and planned once for each
layout."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...._arithmetic.formulas.graph import DTYPES, Graph
from ...._arithmetic.formulas.tally import LONGEST_ROW
from ...._arithmetic.formulas.terms import Term, Tracer
from ...._arithmetic.formulas.walks import Layout, broadcast_shape
from ...._frameworks.torch import access, gpu_queue
from ...._frameworks.torch.plans import Plans
from .. import compat
from .evaluator import evaluate
from .on_gpu import OnGpu, gpu_of

Runner = Callable[[list[Tensor], Sequence[float]], list[Tensor]]
"""Gives a graph's outputs, from its tensors and numbers."""

_NAMES = {getattr(torch, name): name for name in DTYPES}
_NUMBERS = (float, int)


class _Input(NamedTuple):
    dtype: str
    has_axes: bool


class _Traced(NamedTuple):
    """`present` says which of the function's results are not None. It is empty if that returns one term."""

    graph: Graph
    present: tuple[bool, ...]


class _Engine(NamedTuple):
    run: Runner
    overwrite: Runner | None = None


class _Plan(NamedTuple):
    run: Runner
    evaluate: Runner
    overwrite: Runner | None
    extents: list[int]
    present: tuple[bool, ...]


@cache
def _trace(function: Callable[..., Any], kinds: tuple[Hashable, ...]) -> _Traced:
    tracer = Tracer()
    arguments = [tracer.input(*x) if isinstance(x, _Input) else tracer.number() if x is float else x for x in kinds]
    results = function(*arguments)
    if isinstance(results, Term):
        return _Traced(tracer.graph([results]), ())
    return _Traced(tracer.graph([x for x in results if x is not None]), tuple(x is not None for x in results))


def _kind(x: object) -> Hashable:
    if not isinstance(x, Tensor):
        return float if type(x) in _NUMBERS else x
    if x.dtype not in _NAMES:
        raise ValueError(f"a formula cannot take {x.dtype}")
    return _Input(_NAMES[x.dtype], x.ndim > 0)


def _evaluate(graph: Graph, summed: tuple[int, ...], tensors: list[Tensor], numbers: Sequence[float]) -> list[Tensor]:
    """A CPU tensor with no axes may stand among those of a GPU."""
    device = next((x.device for x in tensors if not x.is_cpu), tensors[0].device)
    inputs = {n: x if x.ndim else x.to(device) for n, x in enumerate(tensors)}
    for x in tensors:
        access.check_storage(x, "a tensor")
    return evaluate(graph, inputs, numbers, summed)


def _engine(graph: Graph, tensors: Sequence[Tensor], summed: tuple[int, ...]) -> _Engine | None:
    """If one takes these tensors."""
    from .on_cpu import OnCpu

    layouts = [Layout(tuple(x.shape), x.stride()) for x in tensors]
    shape = broadcast_shape(layouts)
    if not graph.compiles or 0 in shape or math.prod(shape[axis] for axis in summed) >= LONGEST_ROW:
        return None
    if device := gpu_of(tensors):
        return _Engine(OnGpu(graph, layouts, summed, device, partial(_evaluate, graph, summed)))
    if not all(x.is_cpu for x in tensors):
        return None
    on_cpu = OnCpu(graph, layouts, summed)
    return _Engine(on_cpu, on_cpu.overwrite if on_cpu.can_overwrite else None)


def _first_lies_apart(addresses: Sequence[int], extents: Sequence[int]) -> bool:
    """Whether the first tensor shares no memory with the others."""
    first, *others = zip(addresses, extents, strict=True)
    start, size = first
    return all(address + extent <= start or start + size <= address for address, extent in others)


class Formula:
    """Call it with the function's arguments, by position.

    Float and bool tensors become terms, and broadcast together. An int or a float becomes a number, which may change
    at no cost. Anything else, such as None, a bool or a string, is passed as it is, and so may shape the graph.
    The function returns a term, or a tuple of terms and Nones. Autograd records nothing.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._plans: Plans[_Plan] = Plans()

    def __call__(self, *arguments: Any, over: tuple[int, ...] = (), in_place: bool = False) -> Any:
        """`over` has the summed axes, counted from the end and in order. A result for each row keeps them.

        With `in_place`, the one result may be the first tensor itself, with new values.
        """
        key: list[Hashable] = [over, gpu_queue.available("cpu")]  # it serves the CPU only in Triton's interpreter
        tensors, numbers = [], []
        for x in arguments:
            if isinstance(x, Tensor):
                tensors.append(x)
                key.append((x.dtype, x.shape, x.stride(), x.is_cpu or x.device))
            elif type(x) in _NUMBERS:
                numbers.append(x)
                key.append(float)
            else:
                key.append(x)
        plan = self._plans.get(tuple(key)) or compat.outside_modes(self._plan, tuple(key), arguments, tensors, over)
        addresses = access.addresses(tensors, plan.extents)
        run = plan.run if addresses else plan.evaluate
        if in_place and addresses and plan.overwrite and _first_lies_apart(addresses, plan.extents):
            run = plan.overwrite
        outputs = compat.outside_modes(run, tensors, numbers)
        if not plan.present:
            return outputs[0]
        return tuple([outputs.pop(0) if present else None for present in plan.present])

    def traced(self, arguments: Sequence[Any]) -> _Traced:
        return _trace(self.function, tuple(map(_kind, arguments)))

    def _plan(self, key: Hashable, arguments: Sequence[Any], tensors: list[Tensor], summed: tuple[int, ...]) -> _Plan:
        graph, present = self.traced(arguments)
        step_by_step = partial(_evaluate, graph, summed)
        run, overwrite = _engine(graph, tensors, summed) or _Engine(step_by_step)
        extents = [access.extent(x) for x in tensors]
        return self._plans.keep(key, _Plan(run, step_by_step, overwrite, extents, present))


def fused(function: Callable[..., Any]) -> Formula:
    """A decorator for a function of `Term`s."""
    return Formula(function)
