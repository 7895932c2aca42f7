"""Sessions of ONNX Runtime: for a whole model, and for a few of its nodes."""

import ctypes
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnx import TensorProto, helper
from onnxruntime.capi import onnxruntime_inference_collection as inference

from .files import File, Source, is_plain
from .traced import Value

_PLAIN_RUN = inference.Session.run  # that of InferenceSession is replaced while its layers are watched
_FATAL_ONLY = 4  # the runtime would print each error that it also raises
_ELEMENTS = {f"tensor({name.lower()})": number for name, number in TensorProto.DataType.items()}
_PACKED = {number for name, number in TensorProto.DataType.items() if name.endswith(("INT4", "INT2", "4E2M1"))}

# The next step, by some words of the runtime's refusal.
_ADVICE = {
    "is not a registered": "register its library in SessionOptions and pass that session, or export without it",
    "No Op registered": "export it for an opset that has this operator",
    "opset": "upgrade onnxruntime, or export it for an older opset",
    "IR version": "upgrade onnxruntime, or save it with an older ir_version",
    "NOT_IMPLEMENTED": "pass a session whose provider has this operator, or export it in float32",
}


def _own_options() -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # idle threads would slow the other model
    return options


def session_for(source: Source, name: str) -> ort.InferenceSession:
    """A session on the CPU, with all the runtime's optimisations, as it is by default."""
    try:
        session = ort.InferenceSession(source, _own_options(), ["CPUExecutionProvider"], enable_fallback=False)
        for argument in (*session.get_inputs(), *session.get_outputs()):
            _ = argument.name, argument.shape  # a damaged name fails only when it is read
        return session
    except Exception as error:  # the runtime's errors share no other base
        advice = next((step for words, step in _ADVICE.items() if words in str(error)), "export it again")
        cause = " ".join(str(error).rpartition("failed:")[2].split()).rstrip(".")
        raise ValueError(f"ONNX Runtime {ort.__version__} can't load {name}: {cause}; {advice}") from None


def source_of(session: ort.InferenceSession) -> Source:
    """What a session was made from. The runtime keeps it, to change providers, but has no public name for it."""
    return Path(session._model_path) if session._model_path else session._model_bytes


def dtype_of(argument: ort.NodeArg) -> np.dtype | None:
    """None unless it is a tensor."""
    return helper.tensor_dtype_to_np_dtype(_ELEMENTS[argument.type]) if argument.type in _ELEMENTS else None


def _is_foreign(element: int | None) -> bool:
    return element not in (None, TensorProto.STRING) and not is_plain(element or 0)


def _as_own(x: Value) -> ort.OrtValue:
    if isinstance(x, ort.OrtValue):
        return x
    element = helper.np_dtype_to_tensor_dtype(x.dtype)
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(np.array(x, order="C").view(f"u{x.itemsize}"), element)


def _as_array(x: ort.OrtValue) -> Value:
    if x.element_type() in _PACKED:
        return x
    array = np.empty(x.shape(), helper.tensor_dtype_to_np_dtype(x.element_type()))
    ctypes.memmove(array.ctypes.data, x.data_ptr(), array.nbytes)
    return array


def _has_foreign_types(session: ort.InferenceSession) -> bool:
    """Whether it takes or returns a type that NumPy lacks, such as bfloat16."""
    return any(_is_foreign(_ELEMENTS.get(x.type)) for x in (*session.get_inputs(), *session.get_outputs()))


class Runner:
    """Runs a session on arrays of any type, as the runtime does when nothing watches it."""

    def __init__(self, session: ort.InferenceSession) -> None:
        self._session, self._is_foreign = session, _has_foreign_types(session)

    def __call__(self, feeds: Mapping[str, Value]) -> list[Value]:
        if not self._is_foreign:
            return list(_PLAIN_RUN(self._session, None, feeds))
        results = self._session.run_with_ort_values(None, {name: _as_own(x) for name, x in feeds.items()})
        return [_as_array(x) for x in results]


def type_of(x: Value) -> tuple[int, bool]:
    """The type of its elements, and whether it is a sequence."""
    if isinstance(x, list):
        return type_of(x[0])[0] if x else TensorProto.FLOAT, True
    return x.element_type() if isinstance(x, ort.OrtValue) else helper.np_dtype_to_tensor_dtype(x.dtype), False


@contextmanager
def _changed(options: ort.SessionOptions, **settings: object) -> Iterator[None]:
    """Options can't be copied, and hold the user's own operators and settings. So they are borrowed."""
    with ExitStack() as undo:
        for name, value in settings.items():
            undo.callback(setattr, options, name, getattr(options, name))
            setattr(options, name, value)
        yield


def _session_like(whole: ort.InferenceSession, source: Source, **changes: object) -> ort.InferenceSession:
    """With the providers and options of `whole`. It writes no files, and prints nothing."""
    options, providers = whole._sess_options_initial or _own_options(), whole.get_providers()
    settings = [whole.get_provider_options().get(name, {}) for name in providers]
    with _changed(
        options, enable_profiling=False, optimized_model_filepath="", log_severity_level=_FATAL_ONLY, **changes
    ):
        return ort.InferenceSession(source, options, providers, settings)


def made_again(session: ort.InferenceSession) -> ort.InferenceSession:
    """From what its file holds now."""
    return _session_like(session, source_of(session))


class Part:
    """A session of a few nodes, each run as it is written, with the providers and options of the whole model's."""

    def __init__(self, graph: onnx.GraphProto, file: File, whole: ort.InferenceSession, has_products: bool) -> None:
        file.embed(graph)
        # Before version 4, each initializer had to be an input too.
        model = helper.make_model(graph, ir_version=max(file.model.ir_version, 4))
        del model.opset_import[:]
        model.opset_import.extend(file.model.opset_import)
        model.functions.extend(file.model.functions)
        threads = whole.get_session_options().intra_op_num_threads
        session = _session_like(
            whole,
            model.SerializeToString(),
            graph_optimization_level=ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
            intra_op_num_threads=threads if has_products else 1,  # each session starts its own
            enable_cpu_mem_arena=False,  # each would keep its largest values' memory
            enable_mem_pattern=False,
        )
        self._run = Runner(session)
        self._names = [x.name for x in graph.input]

    def __call__(self, values: Sequence[Value]) -> list[Value]:
        return self._run(dict(zip(self._names, values, strict=True)))
