"""Receives each operator that torch runs, above autocast and autograd, and hands it to the open logs.

That is above every dispatch mode too, so a log sees an operator once, and none of those of the mode's formula for it.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial, wraps
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..._frameworks.torch import access, unseen
from ..._frameworks.torch import compat as torch_compat
from ..._frameworks.torch.unseen import Call
from ..._logs.format import Operator
from . import compat
from .log import Log
from .places import is_called_by_loader
from .signatures import Operands, Signature, computes_nothing
from .stream import Stream

T = TypeVar("T")
LOGS: list[Log] = []
"""Those that are open in this process."""
# Each operator that has been offered to the tap, by name, and its signature once it has been called.
_SIGNATURES: dict[str, Signature | None] = {}


class _Thread(threading.local):
    busy = False  # the mode may bring back the caller's dispatch keys within an operator


_THREAD = _Thread()


class _Entry(NamedTuple):
    """One call for a log.

    Attributes:
        outputs: Takes the work's result, and gives the tensors that were written, and those that may be so in part.
        moves: Whether it only moves values.
    """

    operator: Operator
    operands: Operands
    outputs: Callable[[Any], tuple[object, object]]
    draws: bool
    moves: bool


def _streams() -> list[tuple[Log, Stream]]:
    return [(log, stream) for log in LOGS if (stream := log.stream())]


def _record(work: Callable[[], T], entries: Sequence[_Entry]) -> T:
    with compat.untapped():
        _THREAD.busy = True
        try:
            begun = []
            with compat.without_torch_function():
                for log, stream in _streams():
                    with stream.lock:
                        begun.append((log, stream, stream.places.here(), [_begin(stream, x) for x in entries]))
            result = work()
            with compat.without_torch_function():
                for log, stream, place, calls in begun:
                    with stream.lock:
                        for entry, pending in zip(entries, calls, strict=True):
                            written, blank = entry.outputs(result)
                            if entry.moves and pending.reads_blank:
                                written, blank = (), (written, blank)
                            stream.finish(pending, entry.operator, place, written, blank)
                        log.after_call(stream, place)
            return result
        finally:
            _THREAD.busy = False


def _begin(stream: Stream, entry: _Entry) -> Any:
    kind = entry.operator.kind
    return stream.begin(entry.operands, entry.draws, entry.moves or kind == "collective", kind != "readout")


def _outputs(signature: Signature, operands: Operands, index: int | None, result: Any) -> tuple[object, object]:
    if index is not None and result is not None:
        result = result[index]
    changed = operands.fills + operands.updates
    if signature.whole_results:
        return [result[: signature.whole_results], changed], result[signature.whole_results :]
    if not changed:
        return result, ()
    results = result if isinstance(result, tuple) else (result,)
    return [*(x for x in results if isinstance(x, Tensor) and not any(x is y for y in changed)), *changed], ()


def _entries(signature: Signature, sharded: bool, args: Sequence[Any], kwargs: dict[str, Any]) -> list[_Entry]:
    operator = signature.operator
    if sharded and operator.kind == "plain":
        operator = operator._replace(kind="sharded")
    elif operator.name == "aten.random_" and not is_called_by_loader():
        operator = operator._replace(kind="plain")
    draws, moves = signature.draws, signature.moves
    if not signature.is_foreach:
        operands = signature.operands(args, kwargs)
        return [_Entry(operator, operands, partial(_outputs, signature, operands, None), draws, moves)]
    each = enumerate(signature.each_of_foreach(args, kwargs))
    return [_Entry(operator, own, partial(_outputs, signature, own, index), draws, moves) for index, own in each]


def _is_unreal(keys: Any, args: Iterable[Any]) -> bool:
    """Whether a compiler or a CUDA graph is only recording the operator, or a transform has yet to unwrap it."""
    if torch_compat.in_functorch() and _has_any(args, access.is_transformed):
        return True
    if torch_compat.dispatch_mode_count() and torch_compat.compiling():
        _watch_inductor()
        return True
    if compat.has_subclass(keys) and _has_any(args, torch_compat.is_fake):
        return True
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _has_any(values: Iterable[Any], test: Callable[[Tensor], bool]) -> bool:
    return any(test(x) if isinstance(x, Tensor) else isinstance(x, list) and _has_any(x, test) for x in values)


def _is_sharded(x: Tensor) -> bool:
    return access.is_wrapper(x) and hasattr(x, "device_mesh")


def _anew(operator: compat.Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    with compat.untapped(), compat.without_torch_function():
        return operator(*args, **kwargs)


def _receive(name: str, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    signature = _SIGNATURES[name]
    if signature is None:
        signature = _SIGNATURES[name] = Signature(compat.operator_named(name))
    operator = signature.overload
    anew = signature.has_number_for_tensor(args)
    if anew:
        work = partial(_anew, operator, args, kwargs)
    else:
        work = partial(operator.redispatch, keys.remove(compat.TAP_KEY), *args, **kwargs)
    if _THREAD.busy or not LOGS or (compat.modes_are_off() and not signature.draws):
        return work()
    # The operators that these call come back here. But with no autograd, a dispatch mode gets a composite one whole.
    if not anew and (compat.has_autocast(keys) or (signature.is_composite and not _goes_whole())):
        return work()
    if _is_unreal(keys, args):
        return work()
    if signature.allocates or signature.enters:
        return _note_memory(signature, work, args)
    if signature.is_idle:
        return work()
    sharded = compat.has_subclass(keys) and _has_any(args, _is_sharded)
    return _record(work, _entries(signature, sharded, args, kwargs))


def _goes_whole() -> bool:
    return torch.is_inference_mode_enabled() and torch_compat.dispatch_mode_count() > 0


def _note_memory(signature: Signature, work: Callable[[], T], args: Sequence[Any]) -> T:
    with compat.untapped():
        with compat.without_torch_function():
            keeps_values = signature.resizes and args[0].numel() > 0
        result = work()
        with compat.without_torch_function():
            for _, stream in () if keeps_values else _streams():
                with stream.lock:
                    (stream.note_entry if signature.enters else stream.note_blank)(result)
    return result


class _Unseen:
    """Takes the calls that lastbit's own kernels report."""

    def is_on(self) -> bool:
        return bool(LOGS) and compat.is_tapped() and not _THREAD.busy and not torch_compat.compiling()

    def run(self, work: Callable[[], T], calls: Iterable[Call]) -> T:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return work()
        with compat.untapped():
            entries = list(map(self._entry, calls))
        return _record(work, entries)

    def _entry(self, call: Call) -> _Entry:
        operands = Operands(list(call.reads), [], [], dict(call.settings), None)
        operator = Operator(call.name, call.kind)
        return _Entry(operator, operands, lambda result: (call.writes(result), ()), call.draws, False)


def _watch_inductor() -> None:
    if graph_class := compat.compiled_graph_class():
        _watch_graphs(graph_class)


@cache
def _watch_graphs(graph_class: Any) -> None:
    """A graph that Inductor compiled is one operator, as its kernels take addresses."""
    run = graph_class.__call__

    @wraps(run)
    def run_as_operator(graph: Any, inputs: list[Any]) -> Any:
        def calls() -> list[Call]:
            changed = [inputs[index] for index in graph.mutated_input_idxs]
            return [Call("torch.compile", inputs, {}, lambda results: (results, changed), draws=True)]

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
