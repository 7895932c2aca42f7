"""Runs one operator on DTensors: moves the arguments as its plan says, runs it on the parts, and wraps the results."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ...._frameworks.torch.plans import Plans
from .. import compat as mode_compat
from ..arguments import map_tensors, tensors_in
from ..compat import Mode, Operator
from ..kinds import describe
from ..rehearsal import written_arguments
from ..variants import name_of
from . import axes, compat, draws, mirrors, plans
from .layouts import Layout, is_cut
from .moves import moved, start_moving
from .plans import Plan

_MOST_PLANS = 1 << 12
# A product with fewer multiplications takes less time than gathering its result would.
_WORTH_SPREADING = 1 << 23
_RESHAPING = {"view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze"}
# These take nothing from their tensor but its dtype and device. With its shape, the result is cut as it is.
_MAKING = {"new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"}
# The second argument of these is the result's shape.
_SIZED = _MAKING | {"expand", "slice_backward", "select_backward"}
_UNEVEN = "If the shards are uneven, DTensor.from_local needs the whole shape: pass it, or use_local_output=False."


class Runner:
    """All that depends on one operator alone, and its plans for the calls that it has met."""

    def __init__(self, operator: Operator) -> None:
        self.operator = operator
        self.schema = mode_compat.schema(operator)
        self.name = name_of(operator).removesuffix("_")
        overload = self.schema.overload_name
        self.rule = axes.RULES.get(f"{self.name}.{overload}")
        self.reshapes = self.name in _RESHAPING and not self.rule
        if axes.is_pointwise(self.name, overload) and self.name != "equal":
            self.rule = axes.elementwise
        self.rule = self.rule or axes.RULES.get(self.name)
        self.is_view = operator.is_view or self.name == "_unsafe_view"
        self.is_random = torch.Tag.nondeterministic_seeded in operator.tags
        self.writes = written_arguments(operator)
        self._plans: Plans[tuple[list[Layout], Plan]] = Plans(_MOST_PLANS)

    def named(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Each argument, or its default."""
        arguments = self.schema.arguments
        given = dict(zip((x.name for x in arguments), args, strict=False))
        return {x.name: x.default_value for x in arguments} | given | kwargs

    def run(self, mode: Mode, mesh: Any, tensors: list[Tensor], args: Any, kwargs: dict[str, Any]) -> Any:
        written = self._written(tensors, args, kwargs)
        layouts, plan = self._recall(mesh, tensors, written, args, kwargs)
        given = list(map(compat.local, tensors))
        for place in written:
            mirrors.before_write(given[place], mode)
        arrivals = list(map(partial(start_moving, mode=mode), given, layouts, plan.inputs))
        parts = [arrival() for arrival in arrivals]
        if self.is_view and parts[0] is not given[0]:
            mirrors.note(parts[0], plan.inputs[0], given[0], layouts[0])

        results = self._on_parts(mode, mesh, plan, *_replaced(parts, args, kwargs))

        for place in written:
            _write_back(tensors[place], layouts[place], parts[place], plan.inputs[place], mode)
        results = self._wrapped(results, plan, {id(parts[place]): tensors[place] for place in written}, mode)
        for view in tensors_in([results]) if self.is_view else ():
            compat.mark_as_alias(view, tensors[0])
        return results

    def _written(self, tensors: list[Tensor], args: Any, kwargs: dict[str, Any]) -> list[int]:
        """The places of the tensors that the operator writes. One that it also reads has another place for that."""
        if not self.writes:
            return []
        names = [*(x.name for x in self.schema.arguments[: len(args)]), *kwargs]
        owners = [name for name, x in zip(names, [*args, *kwargs.values()], strict=True) for _ in tensors_in([x])]
        return [place for place, name in enumerate(owners) if name in self.writes]

    def _recall(
        self, mesh: Any, tensors: list[Tensor], written: list[int], args: Any, kwargs: dict[str, Any]
    ) -> tuple[list[Layout], Plan]:
        """How the tensors lie, and the plan. It holds the mesh, so no other can take its `id`."""
        placements = tuple([x.placements if isinstance(x, DTensor) else None for x in tensors])
        of_loss = compat.is_loss_parallel(self.operator)
        key = id(mesh), placements, of_loss, describe((*args, *kwargs, *kwargs.values()))
        if (found := self._plans.get(key)) is None:
            layouts = [Layout.of(x, mesh) for x in tensors]
            found = self._plans.keep(key, (layouts, self._plan(layouts, written, args, kwargs)))
        return found

    def _plan(self, layouts: list[Layout], written: list[int], args: Any, kwargs: dict[str, Any]) -> Plan:
        x = layouts[0]
        call = self._without_values(args, kwargs) if self.rule or self.reshapes or self.name in _MAKING else None
        if call is None or not call.results or any(call.tensors[i].shape != layouts[i].shape for i in written):
            return plans.on_whole_tensors(layouts)
        results = [Layout.of(y, x.mesh) for y in call.results]
        if self.name in _MAKING:
            return Plan(layouts, [results[0].placed(x.summed().placements)] if results[0].shape == x.shape else results)
        if self.rule is None:
            plan = plans.for_reshaping(x, results[0])
        elif compat.is_loss_parallel(self.operator):  # which leaves the classes cut
            classes = next((each for each in layouts if any(map(is_cut, each.placements))), x)
            plan = plans.by_axes(self.rule(call), layouts, results, None, spreads=True)
            return plan._replace(finals=[results[0].placed(classes.summed().placements)])
        else:
            spreads = self.name in axes.PRODUCTS and axes.multiplications(call) >= _WORTH_SPREADING
            plan = plans.by_axes(self.rule(call), layouts, results, written[0] if written else None, spreads)
        keeps_partials = self.is_view or self.name == "clone"
        return plans.keeping_partials(plan, x) if keeps_partials else plan

    def _without_values(self, args: Any, kwargs: dict[str, Any]) -> axes.Call | None:
        """The call on the whole's shapes and strides. So every rank gets the same answer, or the same error."""
        with mode_compat.without_modes(), mode_compat.without_routes():
            tensors = tensors_in([*args, *kwargs.values()])
            tensors = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") for x in tensors]
            args, kwargs = _replaced(tensors, args, kwargs)
            kwargs = {name: x for name, x in kwargs.items() if name not in ("device", "pin_memory", "generator")}
            try:
                results = self.operator(*args, **kwargs)
            except (RuntimeError, ValueError, IndexError, TypeError, AssertionError) as error:
                if self.name in axes.PRODUCTS:  # whose shapes the ranks may not agree on, so nothing must be sent
                    error.add_note(_UNEVEN)
                    raise
                return None  # the real call will tell whether that is the arguments' fault
        return axes.Call(self.named(args, kwargs), tensors, tensors_in([results]))

    def _on_parts(self, mode: Mode, mesh: Any, plan: Plan, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if plan.results and self.reshapes:
            return args[0].reshape(plan.results[0].local_shape)
        if plan.results and self.name in _SIZED:
            result = plan.results[0]
            args[1] = result.local_shape
            if self.name == "new_empty_strided":
                args[2] = result.empty(torch.empty(0, device="meta"), result.local_shape).stride()
        if plan.results and self.schema.overload_name == "float_float_out":  # `normal`, with two numbers and a shape
            args[2] = plan.results[0].local_shape
        if not self.is_random:
            return mode_compat.call_in(mode, self.operator, args, kwargs)
        with draws.Shared(mesh, plan.results[0] if plan.results else None):
            return mode_compat.call_in(mode, self.operator, args, kwargs)

    def _wrapped(self, results: Any, plan: Plan, written: dict[int, Tensor], mode: Mode) -> Any:
        layouts = iter(zip(plan.results or (), plan.finals or plan.results or (), strict=True))

        def wrap(part: Tensor) -> Tensor:
            if plan.results is None:
                layout = final = Layout.of(part, plan.inputs[0].mesh)
            else:
                layout, final = next(layouts)
            if id(part) in written:
                return written[id(part)]
            part = moved(part, layout, final, mode)
            return final.wrap(part if self.is_view or plan.results is None else final.in_order(part))

        if isinstance(results, tuple):
            return tuple(map_tensors(wrap, results))
        return map_tensors(wrap, [results])[0]


def _replaced(tensors: Iterable[Tensor], args: Any, kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The same arguments with other tensors."""
    waiting = iter(tensors)
    values = map_tensors(lambda _: next(waiting), [*args, *kwargs.values()])
    return values[: len(args)], dict(zip(kwargs, values[len(args) :], strict=True))


def _write_back(x: Tensor, layout: Layout, part: Tensor, working: Layout, mode: Mode) -> None:
    """A tensor that is written keeps its placements, unless it had to be resized."""
    if isinstance(x, DTensor) and list(part.shape) != working.local_shape:
        compat.become(x, Layout.of(part, layout.mesh).wrap(part))
        return
    own = compat.local(x)
    if part is not own:
        own.copy_(moved(part, working, layout, mode))
    mirrors.after_write(own, mode)
