"""Receives each operator that torch runs, above autocast and autograd, and hands it to the open logs.

That is above every dispatch mode too, so a log sees an operator once, and none of those of the mode's formula for it.
"""

import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial, wraps
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..._frameworks.torch import access, unseen
from ..._frameworks.torch import compat as torch_compat
from ..._logs.format import Operator
from . import compat
from .calls import Call
from .log import Log
from .signatures import Signature, computes_nothing

T = TypeVar("T")
_HAS_CUDA = torch.backends.cuda.is_built()
LOGS: list[Log] = []
"""Those that are open in this process."""
# Each operator that has been offered to the tap, by name, and its signature once it has been called.
_SIGNATURES: dict[str, Signature | None] = {}


class _Thread(threading.local):
    busy = False  # the mode may bring back the caller's dispatch keys within an operator


_THREAD = _Thread()


def _record(work: Callable[[], T], calls: Sequence[Call], caller: FrameType | None) -> T:
    with compat.untapped():
        try:
            _THREAD.busy = True
            for log in LOGS:
                work = partial(log.record, work, calls, caller)
            return work()
        finally:
            _THREAD.busy = False


def _has_any(values: Iterable[Any], test: Callable[[Tensor], bool]) -> bool:
    return any(test(x) if isinstance(x, Tensor) else isinstance(x, list) and _has_any(x, test) for x in values)


def _is_sharded(x: Tensor) -> bool:
    return access.is_wrapper(x) and hasattr(x, "device_mesh")


def _is_unreal(args: Sequence[Any], has_subclass: bool) -> bool:
    """Whether a compiler or a CUDA graph is only recording the operator, or a transform has yet to unwrap it."""
    if compat.is_tracing():
        _watch_inductor()
        return True
    if torch_compat.in_functorch() and _has_any(args, access.is_transformed):
        return True
    return (has_subclass and _has_any(args, torch_compat.is_fake)) or _is_capturing()


def _is_capturing() -> bool:
    return _HAS_CUDA and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _anew(operator: compat.Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    with compat.untapped(), compat.without_torch_function():
        return operator(*args, **kwargs)


def _new_signature(name: str) -> Signature:
    signature = _SIGNATURES[name] = Signature(compat.operator_named(name))
    return signature


def _receive(name: str, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    signature = _SIGNATURES[name] or _new_signature(name)
    later_keys, has_autocast = compat.read_keys(keys)
    anew, has_subclass = signature.survey(args)
    if anew:
        work = partial(_anew, signature.overload, args, kwargs)
    else:
        work = partial(signature.redispatch, later_keys, *args, **kwargs)
    if _THREAD.busy or not LOGS or (has_autocast and not anew):  # autocast calls the operator anew
        return work()
    if compat.modes_are_off():
        return _draw_ahead(work, kwargs.get("generator")) if signature.draws else work()
    if _is_unreal(args, has_subclass):
        return work()
    caller = sys._getframe().f_back
    if signature.allocates or signature.enters:
        return _note_memory(signature, work, args, caller)
    if signature.is_idle:
        return work()
    if signature.is_composite and not anew and not _goes_whole():
        return _covered(signature, work(), args, kwargs)  # the operators that it calls come back here
    return _record(work, signature.calls(args, kwargs, has_subclass and _has_any(args, _is_sharded)), caller)


def _draw_ahead(work: Callable[[], T], generator: torch.Generator | None) -> T:
    """The mode draws attention's key for dropout by itself. A log gives that draw to the next call."""
    with compat.untapped():
        for log in LOGS:
            if stream := log.stream():
                work = partial(stream.draw_ahead, work, generator)
        return work()


def _covered(signature: Signature, result: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Log an operator that should have left its work to others, if it has written its result by itself."""
    if type(result) is Tensor and result.layout is torch.strided and any(log.has_missed(result, args) for log in LOGS):
        _record(lambda: result, signature.calls(args, kwargs, False), sys._getframe())
    return result


def _goes_whole() -> bool:
    """With no autograd, nothing takes a composite operator apart before a dispatch mode gets it."""
    return torch.is_inference_mode_enabled() and torch_compat.dispatch_mode_count() > 0


def _note_memory(signature: Signature, work: Callable[[], T], args: Sequence[Any], caller: FrameType | None) -> T:
    with compat.untapped():
        keeps_values = signature.resizes and Tensor.numel(args[0]) > 0
        result = work()
        for log in () if keeps_values else LOGS:
            log.note_memory(result, signature.enters, caller)
    return result


class _Unseen:
    """Takes the calls that lastbit's own kernels report."""

    def is_on(self) -> bool:
        is_tapped = bool(LOGS) and compat.is_tapped() and not _THREAD.busy
        return is_tapped and not (compat.is_tracing() or _is_capturing())

    def run(self, work: Callable[[], T], calls: Iterable[unseen.Call]) -> T:
        with compat.untapped():
            own = [Call(Operator(x.name, x.kind), x.reads, x.settings, x.writes, draws=x.draws) for x in calls]
        return _record(work, own, sys._getframe())

    def cover(self, name: str, result: object, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        _covered(_SIGNATURES[name] or _new_signature(name), result, args, kwargs)


def _watch_inductor() -> None:
    if graph_class := compat.compiled_graph_class():
        _watch_graphs(graph_class)


@cache
def _watch_graphs(graph_class: Any) -> None:
    """A graph that Inductor compiled is one operator, as its kernels take addresses."""
    run = graph_class.__call__

    @wraps(run)
    def run_as_operator(graph: Any, inputs: list[Any]) -> Any:
        def calls() -> list[unseen.Call]:
            changed = [inputs[index] for index in graph.mutated_input_idxs]
            return [unseen.Call("torch.compile", inputs, {}, lambda results: (results, changed), draws=True)]

        return unseen.as_operators(partial(run, graph, inputs), calls)

    graph_class.__call__ = run_as_operator


@cache
def _library(space: str) -> torch.library.Library:
    return torch.library.Library(space, "IMPL")


def _tap_new_operators() -> None:
    """Each needs a kernel of its own, as torch fails to find a fallback in Python while a dispatch mode is on."""
    for name in compat.operator_names():
        if name not in _SIGNATURES:
            _SIGNATURES[name] = None
            space = name.partition("::")[0]
            if not (space == "aten" and computes_nothing(name, compat.schema_named(name))):
                _library(space).impl(name, partial(_receive, name), compat.TAP, with_keyset=True)


def _after_look_up(packet: str) -> None:
    """A library may have been loaded, or a notebook may have defined its operator afresh."""
    if not packet.startswith("aten::"):
        _SIGNATURES.update({name: None for name in list(_SIGNATURES) if name.partition(".")[0] == packet})
        _tap_new_operators()


@cache
def _register() -> None:
    """The kernels stay, and cost nothing on a thread that has not switched their key on."""
    compat.never_compile(_receive)
    _library("_").fallback(torch.library.fallthrough_kernel, compat.TAP)
    _tap_new_operators()
    compat.after_each_first_look_up(_after_look_up)
    unseen.WATCHERS.append(_Unseen())


def get_ready() -> None:
    _register()
    _watch_inductor()
