"""The private names of torch that the mode needs. The mode's tests fail if one changes its meaning."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeVar

import torch

from .blocks import Block, Visits

try:
    from torch.utils._python_dispatch import TorchDispatchMode

    push_mode, pop_mode = torch._C._push_on_torch_dispatch_stack, torch._C._pop_torch_dispatch_stack
    without_modes = torch._C._DisableTorchDispatch
    with_callers_keys = torch._C._RestorePythonTLSSnapshot  # type: ignore[attr-defined]  # torch's stubs omit it
    _mode_count, _mode_at = torch._C._len_torch_dispatch_stack, torch._C._get_dispatch_stack_at
    # torch keeps this key, above autocast and autograd, for a mode that a thread switches on. It uses it for nothing.
    ROUTING = "TESTING_ONLY_GenericMode"
    ROUTING_KEY = torch._C._parse_dispatch_key(ROUTING)
    if ROUTING_KEY is None:
        raise AttributeError(f"no dispatch key {ROUTING}")
    is_routing = partial(torch._C._dispatch_tls_is_dispatch_key_included, ROUTING_KEY)
    set_routing = partial(torch._C._dispatch_tls_set_dispatch_key_included, ROUTING_KEY)
    without_routes: Callable[[], AbstractContextManager[None]] = partial(
        torch._C._ExcludeDispatchKeyGuard, torch._C.DispatchKeySet(ROUTING_KEY)
    )
    _KEYS, _has_kernel = torch._C.DispatchKey, torch._C._dispatch_has_kernel_for_dispatch_key
except (AttributeError, ImportError) as error:
    raise ImportError(
        f"torch {torch.__version__} lacks a name that lastbit needs ({error}); upgrade lastbit, or use torch 2.13"
    ) from error

T = TypeVar("T")
Operator = Any
"""One overload of one of torch's operators, such as `torch.ops.aten.add.Tensor`."""


class Mode(TorchDispatchMode):
    """The base of the dispatcher's class."""

    def __init__(self, visits: Visits) -> None:
        super().__init__()
        self.visits = visits

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Dynamo is off while the mode is on (process.py), so the guard against it would only cost time


def modes() -> list[TorchDispatchMode]:
    """This thread's dispatch modes, from the outermost."""
    return [_mode_at(place) for place in range(_mode_count())]


def set_modes(wanted: Sequence[TorchDispatchMode]) -> None:
    """Change this thread's dispatch modes. Those that torch's tracers keep below all others must stay."""
    while (found := modes()) != wanted[: len(found)]:
        pop_mode(None)
    for mode in wanted[len(found) :]:
        push_mode(mode)


def restore_keys(routing: bool) -> None:
    """Set the dispatch keys that send this thread's operators to the routes, and to its modes if it has any."""
    set_routing(routing)
    for key in (_KEYS.Python, _KEYS.PythonTLSSnapshot):
        torch._C._dispatch_tls_set_dispatch_key_included(key, _mode_count() > 0)


def current_mode() -> Any:
    """This thread's dispatcher, or None. It may be idle."""
    for place in range(_mode_count()):
        if isinstance(mode := _mode_at(place), Mode):
            return mode
    return None


def current_block() -> Block | None:
    """The innermost block that this thread is in."""
    mode: Mode | None = current_mode()
    return mode.visits.innermost() if mode else None


def call_in(mode: Mode, function: Callable[..., T], args: Sequence[Any], kwargs: dict[str, Any]) -> T:
    """Call a function with one more dispatch mode. It is as safe as `followed_by`, which would slow each operator."""
    count = _mode_count()
    try:
        try:
            push_mode(mode)
            result = function(*args, **kwargs)
            pop_mode(None)
            return result
        except BaseException:
            _pop_down_to(count)
            raise
    except BaseException:
        _pop_down_to(count)
        raise


def outside_modes(function: Callable[..., T], *args: Any) -> T:
    """Call a function whose operators no dispatch mode is to see."""
    if not _mode_count():
        return function(*args)
    with without_modes():
        return function(*args)


def _pop_down_to(count: int) -> None:
    while _mode_count() > count:
        pop_mode(None)


def memory_of(x: Any) -> torch.UntypedStorage | None:
    """The storage of a tensor, or of the one that it wraps. It is the same object for as long as the memory lives."""
    while type(x) is not torch.Tensor and hasattr(x, "__tensor_flatten__"):
        x = getattr(x, x.__tensor_flatten__()[0][0])
    return x.untyped_storage() if torch._C._has_storage(x) else None


def schema(operator: Operator) -> Any:
    return operator._schema


def work_from_future(future: Any) -> Any:
    """What a collective returns. A torch that was built without torch.distributed has no such name."""
    return torch._C._distributed_c10d._create_work_from_future(future)  # type: ignore[attr-defined]  # not in the stubs


def has_autocast(keys: Any) -> bool:
    """Whether autocast is on, and has a rule for the operator that is being called with these dispatch keys."""
    return bool(keys.has(_KEYS.AutocastCPU) or keys.has(_KEYS.AutocastCUDA))


def has_autocast_rule(operator: Operator, cuda: bool) -> bool:
    return bool(_has_kernel(operator.name(), "AutocastCUDA" if cuda else "AutocastCPU"))


def tracks_own_views(operator: Operator) -> bool:
    """Whether the operator has a kernel that marks its results as views, or counts its writes."""
    return bool(_has_kernel(operator.name(), "ADInplaceOrView"))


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


def counting_writes() -> AbstractContextManager[None]:
    """A dispatch mode runs below the layer that raises a written tensor's version. This brings that layer back."""
    return torch._C._SetExcludeDispatchKeyGuard(_KEYS.ADInplaceOrView, False)


def is_autocast_on() -> bool:
    """For any type of device."""
    return torch._C._is_any_autocast_enabled()
