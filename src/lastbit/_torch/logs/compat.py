"""The private names of torch and of Python that logs need. Their tests fail if one changes its meaning."""

import multiprocessing
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial, wraps
from multiprocessing.util import Finalize
from types import CodeType
from typing import Any

import torch

try:
    from torch._C._dynamo import eval_frame as _eval_frame

    # torch keeps this key, just below that of the mode's routes, for its own tests. A dispatch mode would not do: while
    # any is on, some of torch's derivatives take other steps, and `torch.compile` compiles nothing.
    TAP = "TESTING_ONLY_GenericWrapper"
    TAP_KEY = torch._C._parse_dispatch_key(TAP)
    _ROUTING_KEY = torch._C._parse_dispatch_key("TESTING_ONLY_GenericMode")
    if TAP_KEY is None or _ROUTING_KEY is None:
        raise AttributeError(f"no dispatch key {TAP}")
    is_tapped = partial(torch._C._dispatch_tls_is_dispatch_key_included, TAP_KEY)
    set_tapped = partial(torch._C._dispatch_tls_set_dispatch_key_included, TAP_KEY)
    is_in_mode = partial(torch._C._dispatch_tls_is_dispatch_key_included, _ROUTING_KEY)
    untapped: Callable[[], AbstractContextManager[None]] = partial(
        torch._C._ExcludeDispatchKeyGuard, torch._C.DispatchKeySet(TAP_KEY)
    )
    without_modes = torch._C._DisableTorchDispatch
    without_torch_function = torch._C.DisableTorchFunction
    without_functorch = torch._C._DisableFuncTorch
    current_node = torch._C._current_autograd_node
    next_node_number = torch._C._autograd._get_sequence_nr
    MODULE_CALL: CodeType = torch.nn.Module._call_impl.__code__
    _AUTOCAST = torch._C.DispatchKey.AutocastCPU, torch._C.DispatchKey.AutocastCUDA
    operator_names = torch._C._dispatch_get_all_op_names
    _Namespace = torch._ops._OpNamespace
    _PYTHON = torch._C.DispatchKey.Python
    modes_are_off = partial(torch._C._dispatch_tls_is_dispatch_key_excluded, _PYTHON)
    _fake_mode = partial(torch._C._get_dispatch_mode, torch._C._TorchDispatchModeKey.FAKE)
    _proxy_mode = partial(torch._C._get_dispatch_mode, torch._C._TorchDispatchModeKey.PROXY)
    _has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    _NEVER = _eval_frame._FrameExecStrategy(_eval_frame._FrameAction.SKIP, _eval_frame._FrameAction.SKIP)
except (AttributeError, ImportError) as error:
    raise ImportError(
        f"torch {torch.__version__} lacks a name that lastbit needs ({error}); upgrade lastbit, or use torch 2.13"
    ) from error

Operator = Any
"""One overload of one of torch's operators, such as `torch.ops.aten.add.Tensor`."""
_KEYS_READ: dict[int, tuple[Any, bool]] = {}
OPTIMIZER_STEP: CodeType = torch.optim.Optimizer.profile_hook_step(print).__code__


def schema(operator: Operator) -> Any:
    return operator._schema


def schema_named(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return torch._C._get_schema(packet, overload)


def operator_named(name: str) -> Operator:
    """From a name such as "aten::add.Tensor"."""
    packet, _, overload = name.partition(".")
    space, _, short = packet.partition("::")
    return getattr(getattr(getattr(torch.ops, space), short), overload or "default")


def after_each_first_look_up(notify: Callable[[str], None]) -> None:
    """Python must look an operator up in `torch.ops` before it can call it. torch has no hook for a new operator."""
    look_up = _Namespace.__getattr__

    @wraps(look_up)
    def look_up_and_notify(space: Any, name: str) -> Any:
        packet = look_up(space, name)
        notify(f"{space.name}::{name}")
        return packet

    _Namespace.__getattr__ = look_up_and_notify  # type: ignore[method-assign]


def is_composite(name: str) -> bool:
    """Whether torch defines the operator only by calls to others."""
    own = "CPU", "CUDA", "CompositeExplicitAutograd"
    return _has_kernel(name, "CompositeImplicitAutograd") and not any(_has_kernel(name, key) for key in own)


def read_keys(keys: Any) -> tuple[Any, bool]:
    """Those that follow the tap's, and whether autocast is on and has a rule for the operator that is being called."""
    code = keys.raw_repr()
    if code not in _KEYS_READ:
        _KEYS_READ[code] = keys.remove(TAP_KEY), any(map(keys.has, _AUTOCAST))
    return _KEYS_READ[code]


def redispatch_of(operator: Operator) -> Callable[..., Any]:
    return operator._handle.redispatch_boxed


def is_tracing() -> bool:
    """Whether a compiler is running operators on stand-ins, or writing them into a graph."""
    return _fake_mode() is not None or _proxy_mode() is not None


def never_compile(function: Callable[..., object]) -> None:
    """Have Dynamo pass over this function's frames, and over those that it calls."""
    _eval_frame.set_code_exec_strategy(function.__code__, _NEVER)


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def compiled_graph_class() -> Any:
    """The class whose objects run Inductor's kernels, once that has been loaded."""
    return getattr(sys.modules.get("torch._inductor.output_code"), "CompiledFxGraph", None)


def process_birth() -> tuple[int, ...]:
    """Which child of which child this process is, if `multiprocessing` started it."""
    return tuple(multiprocessing.current_process()._identity)


def at_process_end(work: Callable[[], None]) -> None:
    """A process that `multiprocessing` forked runs no `atexit` function."""
    Finalize(None, work, exitpriority=-100)
