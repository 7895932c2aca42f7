"""ONNX models, run by ONNX Runtime. Their arrays are NumPy's, so this folder only shows their layers."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .model import Model, Stored


def model_of(stored: "Stored") -> "Model":
    """The libraries load only now. A program may use the runtime without having onnx."""
    for name in ("onnx", "onnxruntime"):
        if not ((spec := find_spec(name)) and spec.origin):
            raise ImportError(
                f"lastbit needs {name} to look inside an ONNX model; run `pip install onnx onnxruntime`, "
                "or install lastbit with its `onnx` extra",
                name=name,
            )
    return import_module(f"{__name__}.model").Model(stored)
