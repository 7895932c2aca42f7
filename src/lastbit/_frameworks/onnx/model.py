"""An ONNX model as a function."""

from collections.abc import Callable, Mapping
from functools import cached_property
from math import inf
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx
import onnxruntime as ort
from google.protobuf.message import EncodeError

from ..layers import Scales
from .feeds import feeds_for
from .files import File
from .pieces import Pieces
from .quantised import scales_in
from .runtime import Runner, dtype_of, made_again, session_for, source_of
from .traced import Operand, Show, Traced, Value

Stored: TypeAlias = Path | bytes | onnx.ModelProto | ort.InferenceSession


def _serialized(model: onnx.ModelProto) -> bytes:
    try:
        return model.SerializeToString()
    except (EncodeError, ValueError):
        raise ValueError(
            "a ModelProto past 2 GB can't be run from memory; pass the path of its file, which "
            "onnx.save(model, path, save_as_external_data=True) writes"
        ) from None


class _Call(NamedTuple):
    feeds: dict[str, Value]
    outputs: list[Value]


class Model:
    """Takes what the original takes, and returns the graph's outputs by their names."""

    def __init__(self, stored: Stored) -> None:
        self.watched: Callable[[Mapping[str, Value]], list[Value]] | None = None  # runs in the session's place
        self._is_users = isinstance(stored, ort.InferenceSession)
        self._first: _Call | None = None  # of the runs in pieces
        if isinstance(stored, ort.InferenceSession):
            self.session = stored
        else:
            source = _serialized(stored) if isinstance(stored, onnx.ModelProto) else stored
            self.file = File(source)
            self.session = session_for(source, self.file.name)

    @cached_property
    def file(self) -> File:
        """A user's session is read only when its layers are wanted: it still has outputs if its file is gone."""
        return File(source_of(self.session))

    @property
    def scales(self) -> list[Scales]:
        """None are known of a file that was never read."""
        return list(scales_in(self.file)) if "file" in vars(self) else []

    @cached_property
    def _pieces(self) -> Pieces:
        return Pieces(self.file, self.session)

    def in_pieces(self, feeds: Mapping[str, Any], bits: int, show: Show, operand: Operand | None) -> dict[str, Traced]:
        """The outputs by name, for what `session.run` takes. `bits` are the layers that the feeds come from."""
        dtypes = {x.name: dtype_of(x) for x in self.session.get_inputs()}
        traced = {name: Traced(_as_array(x, dtypes.get(name)), bits) for name, x in feeds.items()}
        outputs = self._pieces.run(traced, show, operand)
        if self._first is None:
            self._first = _Call({name: x.value for name, x in traced.items()}, [x.value for x in outputs.values()])
        return outputs

    def confirm(self) -> None:
        """The layers come from the session's file, which a later export may have replaced."""
        if not (self._is_users and self._first and isinstance(source_of(self.session), Path)):
            return
        own, again = (Runner(x)(self._first.feeds) for x in (self.session, made_again(self.session)))
        if _distance(again, self._first.outputs) < _distance(again, own):
            raise ValueError(
                f"{self.file.name} has changed since this session was made from it, so its layers are not the "
                "session's; make a new session, or give each export a file of its own"
            )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        feeds = feeds_for(self.session, args, kwargs)
        try:
            results = self.watched(feeds) if self.watched else Runner(self.session)(feeds)
        except Exception as error:  # the runtime's errors share no other base
            if not type(error).__module__.startswith("onnxruntime"):
                raise
            raise ValueError(f"ONNX Runtime can't run the model on these inputs: {error}") from None
        outputs = {x.name: result for x, result in zip(self.session.get_outputs(), results, strict=True)}
        return outputs["output"] if list(outputs) == ["output"] else outputs


def _distance(some: list[Value], others: list[Value]) -> float:
    """Between two runs' outputs, as far as they are numbers."""
    if [getattr(x, "shape", None) for x in some] != [getattr(x, "shape", None) for x in others]:
        return inf
    pairs = ((x, y) for x, y in zip(some, others, strict=True) if isinstance(x, np.ndarray) and x.dtype != object)
    with np.errstate(all="ignore"):
        return float(sum(np.nansum(abs(x.astype(np.float64) - y.astype(np.float64))) for x, y in pairs))


def _as_array(x: Any, dtype: np.dtype | None) -> Value:
    """The runtime also takes its own values, and lists of numbers."""
    if dtype is None:
        return x
    return x.numpy() if isinstance(x, ort.OrtValue) else np.asarray(x, dtype)
