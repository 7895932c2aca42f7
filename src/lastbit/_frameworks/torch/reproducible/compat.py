"""The private names of torch that the mode needs. The mode's tests fail if one changes its meaning."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

try:
    from torch._decomp import decomposition_table as DECOMPOSITIONS  # noqa: F401
    from torch.utils._contextlib import context_decorator  # noqa: F401
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._python_dispatch import _get_current_dispatch_mode_stack as _mode_stack

    push_mode, pop_mode = torch._C._push_on_torch_dispatch_stack, torch._C._pop_torch_dispatch_stack
    without_modes = torch._C._DisableTorchDispatch
    including_key = torch._C._IncludeDispatchKeyGuard
    # torch keeps this key, above autocast and autograd, for a mode that a thread switches on. It uses it for nothing.
    ROUTING = "TESTING_ONLY_GenericMode"
    ROUTING_KEY = torch._C._parse_dispatch_key(ROUTING)
    _KEYS, _has_kernel = torch._C.DispatchKey, torch._C._dispatch_has_kernel_for_dispatch_key
    EXTENSION = torch._C.__file__
except (AttributeError, ImportError) as error:
    raise ImportError(
        f"torch {torch.__version__} lacks a name that lastbit needs ({error}); upgrade lastbit, or use torch 2.13"
    ) from error

Operator = Any
"""One overload of one of torch's operators, such as `torch.ops.aten.add.Tensor`."""


class Mode(TorchDispatchMode):
    """The base of the dispatcher's class."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Dynamo is off while the mode is on (process.py), so the guard against it would only cost time


def current_mode() -> Any:
    """This thread's dispatcher, or None."""
    return next((mode for mode in _mode_stack() if isinstance(mode, Mode)), None)


@contextmanager
def without_modes_above(mode: Mode | None) -> Iterator[None]:
    """Hide operators from the dispatch modes that were entered after this one."""
    stack = _mode_stack()
    above = [pop_mode(None) for _ in stack[stack.index(mode) + 1 :]] if mode in stack else []
    try:
        yield
    finally:
        for other in reversed(above):
            push_mode(other)


def schema(operator: Operator) -> Any:
    return operator._schema


def work_from_future(future: Any) -> Any:
    """What a collective returns. A torch that was built without torch.distributed has no such name."""
    return torch._C._distributed_c10d._create_work_from_future(future)


def has_autocast(keys: Any) -> bool:
    """Whether autocast is on, and has a rule for the operator that is being called with these dispatch keys."""
    return bool(keys.has(_KEYS.AutocastCPU) or keys.has(_KEYS.AutocastCUDA))


def has_autocast_rule(operator: Operator, cuda: bool) -> bool:
    return bool(_has_kernel(operator.name(), "AutocastCUDA" if cuda else "AutocastCPU"))


def is_dispatched(operator: Operator) -> bool:
    """Whether it is more than a name that TorchScript knows."""
    return bool(torch._C._dispatch_has_kernel(operator.name()))


def is_composite(operator: Operator) -> bool:
    """Whether torch defines the operator, derivative and all, by calls to others."""
    return bool(_has_kernel(operator.name(), "CompositeImplicitAutograd"))


def run_composite(operator: Operator, *args: Any, **kwargs: Any) -> Any:
    """Run torch's definition of an operator in terms of others, and not any device's own kernel for it."""
    keys = (
        _KEYS.CompositeImplicitAutograd,
        _KEYS.CompositeExplicitAutograd,
        _KEYS.CompositeExplicitAutogradNonFunctional,
    )
    return operator._op_dk(next(key for key in keys if _has_kernel(operator.name(), key)), *args, **kwargs)
