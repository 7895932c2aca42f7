"""An ONNX model as a function."""

from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from google.protobuf.message import EncodeError

from ..layers import Scales
from .feeds import feeds_for
from .files import File
from .pieces import Pieces
from .quantised import scales_in
from .runtime import Runner, dtype_of, session_for, source_of
from .traced import Operand, Show, Traced, Value

Stored = Path | bytes | onnx.ModelProto | ort.InferenceSession


def _serialized(model: onnx.ModelProto) -> bytes:
    try:
        return model.SerializeToString()
    except (EncodeError, ValueError):
        raise ValueError(
            "a ModelProto past 2 GB can't be run from memory; pass the path of its file, which "
            "onnx.save(model, path, save_as_external_data=True) writes"
        ) from None


class Model:
    """Takes what the original takes, and returns the graph's outputs by their names."""

    def __init__(self, stored: Stored) -> None:
        self.watched: Callable[[Mapping[str, Value]], list[Value]] | None = None  # runs in the session's place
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
        return self._pieces.run(traced, show, operand)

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


def _as_array(x: Any, dtype: np.dtype | None) -> Value:
    """The runtime also takes its own values, and lists of numbers."""
    if dtype is None:
        return x
    return x.numpy() if isinstance(x, ort.OrtValue) else np.asarray(x, dtype)
