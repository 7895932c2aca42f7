"""Makes something to call of a model that is a file, a graph or a session."""

import os
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from .onnx import model_of

_ONNX_START = b"\x08"  # the tag of a model's first field, its version
_SAFETENSORS_HEADER = b"{"  # after eight bytes of length


def _is_instance(x: Any, library: str, name: str) -> bool:
    return isinstance(x, getattr(sys.modules.get(library), name, ()))


def _is_onnx(path: Path) -> bool:
    """By its name, or else by its start: a download may have any name."""
    if path.suffix.lower() in (".onnx", ".ort"):
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(9)
    return start.startswith(_ONNX_START) and not start.endswith(_SAFETENSORS_HEADER)


def opened(model: Any) -> Any:
    """An ONNX model as a function, and a program of torch.export's as a module. Anything else comes back as it is."""
    if isinstance(model, str | os.PathLike):
        path = Path(model).expanduser()
        if path.suffix.lower() == ".pt2":
            return import_module(f"{__package__}.torch.exported").load(path)
        if _is_onnx(path):
            return model_of(path)
        if path.is_dir():
            raise ValueError(f"{path} is a folder; pass the .onnx, .pt2 or capture's file in it, or the loaded model")
        return model
    if _is_instance(model, "torch.export", "ExportedProgram"):
        return model.module()
    is_graph = isinstance(model, bytes) or _is_instance(model, "onnx", "ModelProto")
    return model_of(model) if is_graph or _is_instance(model, "onnxruntime", "InferenceSession") else model
