"""Exact gradient accumulation's public face."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NoReturn

import torch
import torch.distributed as dist

from .._api.arguments import choice

if TYPE_CHECKING:
    from .._torch.gradients import ddp, fsdp
    from .._torch.gradients.accumulator import Accumulator


def exact_gradients(
    parameters: Iterable[torch.Tensor] | torch.Tensor, split: Literal["fixed", "any"] = "fixed"
) -> "ExactGradients":
    """Make each parameter's `.grad` the exact sum of all that `backward()` adds to it, rounded once.

    Call it once, before the training loop. Clearing `.grad`, or any other write to it, starts the sum again from what
    it then holds. NaN and infinities come through as in `lastbit.sum`. Sparse gradients are refused.
    `DistributedDataParallel` gets the mean of the ranks' unrounded sums, and FSDP2 needs `attach`.
    [Exact gradients](../accumulation.md) has the details.

    Args:
        parameters: Such as `model.parameters()`.
        split: With `"fixed"`, the terms are the micro-batches' gradients. With `"any"`, inside `reproducible()`, they
            are those of the products, sums and scatters that make the gradients, so the size of the micro-batches
            changes no bit. `backward()` then refuses whatever would depend on it, such as active dropout.

    >>> weight = torch.zeros((), dtype=torch.bfloat16, requires_grad=True)
    >>> gradients = exact_gradients([weight])
    >>> for _ in range(512):
    ...     weight.backward()
    >>> weight.grad.item()  # torch's own sum stalls at 256
    512.0
    """
    return ExactGradients(parameters, split)


class ExactGradients:
    """What `exact_gradients` returns. The sums stay exact until `remove`, whether or not this object is kept."""

    def __init__(
        self, parameters: Iterable[torch.Tensor] | torch.Tensor, split: Literal["fixed", "any"] = "fixed"
    ) -> None:
        from .._torch.gradients import compat, lookout

        choice("split", split, ("fixed", "any"))
        found = _checked([parameters] if isinstance(parameters, torch.Tensor) else parameters)
        if any(map(compat.is_flattened, found.values())):
            raise TypeError(lookout.FLATTENED)
        lookout.start()
        self._accumulators = _accumulators_of(found, split)
        self._reducers: list[ddp.Reducer | fsdp.Reducer] = []

    @torch.compiler.disable
    def all_reduce(self, op: Literal["sum", "mean"] = "sum", group: Any = None) -> None:
        """Replace each gradient, on every rank of `group`, by the total of the ranks' unrounded sums, rounded once.

        Ranks may have run any number of backward passes, or none. A gradient stays None only if it is None on all of
        them. `"mean"` divides by the number of ranks before rounding. The result counts as a write to `.grad`.

        Raises:
            ValueError: On every rank, if their parameters or `op` differ. No gradient has changed.
            RuntimeError: If a rank dies, or does not make this call within the group's timeout.
        """
        from .._torch.gradients.by_hand import all_reduce

        choice("op", op, ("sum", "mean"))
        accumulators = self._live()
        _require_group()
        if dist.get_world_size(group) < 0:
            raise ValueError("this rank is not in the group; call all_reduce only on the ranks that are")
        if any(each.attached for each in accumulators):
            raise ValueError("FSDP joins these gradients during the backward pass; leave out the call to all_reduce")
        all_reduce(accumulators, op, group)

    def attach(self, model: torch.nn.Module, op: Literal["sum", "mean"] = "mean") -> None:
        """Make DistributedDataParallel or FSDP2 join the ranks' unrounded sums, in place of its own reduction.

        Call it on every rank, before the first backward pass. DistributedDataParallel needs it only for `"sum"`.

        Args:
            model: A `DistributedDataParallel`, or a module on which, or on whose parts, `fully_shard` was called.
            op: `"mean"` divides by the number of ranks, as those two do. With `"sum"`, and a loss that is divided by
                the number of micro-batches in the whole step, the gradient does not depend on the number of ranks.
        """
        choice("op", op, ("sum", "mean"))
        self._live()
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"attach takes a model that DDP or FSDP2 manages, not a {type(model).__name__}")
        for name, parameter in model.named_parameters():
            found = self._accumulators.get(id(parameter))
            if found is None and parameter.requires_grad:
                raise ValueError(
                    f"the model's {name} is not among these parameters; "
                    "pass all of model.parameters() to exact_gradients, after any fully_shard"
                )
            if found and found.attached:
                raise ValueError(f"the model's {name} is attached to FSDP already; call attach once")
        _require_group()
        from .._torch.gradients import ddp, fsdp

        if not (makers := ddp.plan(model, self._accumulators, op) or fsdp.plan(model, self._accumulators, op)):
            raise TypeError(
                f"this {type(model).__name__} is under neither DistributedDataParallel nor fully_shard; "
                "pass the wrapped model, or call all_reduce() after the last backward pass"
            )
        self._reducers += [make() for make in makers]

    def remove(self) -> None:
        """Let torch accumulate as usual again, and free the sums' memory. Each `.grad` keeps its value.

        DDP cannot give up a hook, so it goes on to get the correctly rounded `op` of the ranks' rounded gradients.
        """
        while self._reducers:
            self._reducers.pop().detach()
        while self._accumulators:
            self._accumulators.popitem()[1].release()

    def _live(self) -> list["Accumulator"]:
        if not self._accumulators:
            raise RuntimeError("these exact gradients were removed; call exact_gradients again")
        return list(self._accumulators.values())

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "exact gradients belong to their parameters, and cannot be copied or saved; keep what exact_gradients "
            "returns outside the model, and call it again for a copy"
        )

    def __repr__(self) -> str:
        return f"ExactGradients({len(self._accumulators)} parameters)"


def _accumulators_of(parameters: dict[str, torch.Tensor], split: str) -> dict[int, "Accumulator"]:
    """A parameter has one, which all the calls that name it share."""
    from .._torch.gradients.accumulator import Accumulator

    found = {name: each for name, x in parameters.items() if (each := Accumulator.find(x))}
    for name, x in parameters.items():
        if name in found and found[name].split != split:
            raise ValueError(
                f"{name} has exact gradients with split={found[name].split!r} already; remove() those first"
            )
        if split == "any" and x.is_complex():
            raise TypeError(
                f'{name} is complex, which split="any" does not take; store it as real pairs, or use split="fixed"'
            )
    make: Callable[[torch.Tensor, str], Accumulator] = Accumulator
    if split == "any":
        from .._torch.gradients.any_split.accumulator import AnySplitAccumulator
        from .._torch.gradients.any_split.total import Budget

        make = partial(AnySplitAccumulator, budget=Budget())
    return {id(x): found[name].shared() if name in found else make(x, name) for name, x in parameters.items()}


def _require_group() -> None:
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError("there is no process group; call torch.distributed.init_process_group first")


def _checked(parameters: Iterable[object]) -> dict[str, torch.Tensor]:
    """Each distinct parameter that can have a gradient, by its name in errors."""
    if isinstance(parameters, torch.nn.Module | set | frozenset) or not isinstance(parameters, Iterable):
        raise TypeError(
            f"exact_gradients takes tensors in a fixed order, not a {type(parameters).__name__}; "
            "pass model.parameters()"
        )
    found: dict[int, tuple[str, torch.Tensor]] = {}
    for number, x in enumerate(parameters):
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"parameter {number} is a {type(x).__name__}, not a tensor; pass model.parameters()")
        if torch.nn.parameter.is_lazy(x):
            raise ValueError(f"parameter {number} has no shape yet; run the lazy module once first")
        if x.is_meta:
            raise ValueError(f"parameter {number} is on the meta device, so it will be replaced; load the model first")
        if not x.is_leaf:
            raise ValueError(f"parameter {number} was computed from others, so it gets no .grad; pass those instead")
        if (x.is_floating_point() or x.is_complex()) and not x.is_inference():
            found.setdefault(id(x), (f"parameter {number}", x))
    if not found:
        raise ValueError("there are no float parameters; if these came from a generator, it may have been used up")
    return dict(found.values())
