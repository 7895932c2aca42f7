"""The private names of `torch.optim` that `low_precision` needs. Its tests fail if one changes its meaning."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

STEP_HOOKS = "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"


def _is_hooks(name: str) -> bool:
    return name.startswith("_optimizer_") and name.endswith("_hooks")


def hooks(optimizer: Optimizer) -> dict[str, Any]:
    """The attributes that hold its hooks, of every kind."""
    return {name: x for name, x in vars(optimizer).items() if _is_hooks(name)}


def bare_step(optimizer: Any) -> Callable[..., Any]:
    """Its class's `step`, without the hooks that torch runs around it."""
    step = type(optimizer).step
    return step.__wrapped__ if getattr(step, "hooked", False) else step


def has_replaced_step(optimizer: Optimizer) -> bool:
    """Whether anything but a scheduler has put a `step` on it."""
    step = vars(optimizer).get("step")
    return step is not None and not hasattr(step, "_wrapped_by_lr_sched")


def note_step(optimizer: Any) -> None:
    """Or a scheduler that holds this optimizer would warn that it never steps."""
    optimizer._opt_called = True


def own_attributes(optimizer: Optimizer) -> dict[str, Any]:
    """Without its hooks, or the `step` that a scheduler has put on it."""
    return {name: x for name, x in vars(optimizer).items() if name != "step" and not _is_hooks(name)}
