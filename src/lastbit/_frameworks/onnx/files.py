"""Reads a model's graph, and maps its weights where they lie. onnx.load would hold three copies of them."""

import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

Source = Path | bytes

_GRAPH = onnx.ModelProto.GRAPH_FIELD_NUMBER
_INITIALIZER = onnx.GraphProto.INITIALIZER_FIELD_NUMBER
_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER
_VARINT, _SIZED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}  # protobuf's wire types
_SMALL = 256  # bytes, up to which a tensor stays in the graph
_ITSELF = ""  # the location of a weight in the model's own file
_LFS_POINTER = b"version https://git-lfs"
_ORT_FORMAT = b"ORTM"  # after the first four bytes


class _Field(NamedTuple):
    """One field of a protobuf message, which spans `start:end`. Its value begins at `value`."""

    number: int
    start: int
    value: int
    end: int


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    """The number there, and the place after it."""
    number = 0
    for shift in range(0, 70, 7):
        number |= (data[at] & 127) << shift
        at += 1
        if data[at - 1] < 128:
            return number, at
    raise DecodeError("a number is too long")


def _fields(data: memoryview, at: int, end: int) -> Iterator[_Field]:
    while at < end:
        tag, value = _varint(data, at)
        if not tag >> 3:
            raise DecodeError("a field has no number")
        if tag & 7 == _VARINT:
            stop = _varint(data, value)[1]
        elif tag & 7 == _SIZED:
            size, value = _varint(data, value)
            stop = value + size
        else:
            stop = value + _FIXED_SIZES[tag & 7]
        if stop > end:
            raise DecodeError("a field ends after its message")
        yield _Field(tag >> 3, at, value, stop)
        at = stop


def _without_weights(data: memoryview) -> onnx.ModelProto:
    """The model, in which each large weight is external data that lies in `data` itself."""
    model = onnx.ModelProto()

    def fields_of(message: object, start: int, end: int, number: int) -> Iterator[_Field]:
        """Yields the fields of this number, and reads the others into the message."""
        for field in _fields(data, start, end):
            if field.number == number and field.end - field.value > _SMALL:
                yield field
            else:
                message.MergeFromString(bytes(data[field.start : field.end]))  # type: ignore[attr-defined]

    for graph in fields_of(model, 0, len(data), _GRAPH):
        for initializer in fields_of(model.graph, graph.value, graph.end, _INITIALIZER):
            tensor = model.graph.initializer.add()
            for raw in list(fields_of(tensor, initializer.value, initializer.end, _RAW_DATA)):
                tensor.data_location = onnx.TensorProto.EXTERNAL
                for key, value in (("location", _ITSELF), ("offset", raw.value), ("length", raw.end - raw.value)):
                    tensor.external_data.add(key=key, value=str(value))
    return model


def _mapped(path: Path) -> memoryview:
    with path.open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b"")


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.type == onnx.AttributeProto.GRAPH)


def tensors_in(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for node in graph.node:
        yield from (attribute.t for attribute in node.attribute if attribute.type == onnx.AttributeProto.TENSOR)
        for inner in subgraphs(node):
            yield from tensors_in(inner)


def is_plain(element: int) -> bool:
    """Whether this element type is one of NumPy's own numbers, which the runtime takes and returns as arrays."""
    dtype = helper.tensor_dtype_to_np_dtype(element)
    return dtype.kind in "biuf" and dtype.isbuiltin == 1


class File:
    """A model from a path or from bytes. A damaged one raises a ValueError, and a missing one an OSError."""

    def __init__(self, source: Source) -> None:
        self.name = str(source) if isinstance(source, Path) else "the ONNX model"
        self._folder = source.parent if isinstance(source, Path) else None
        if isinstance(source, Path) and not source.is_file():
            cause = "is a folder" if source.is_dir() else "does not exist"
            raise FileNotFoundError(f"{source} {cause}; pass the path of an .onnx file")
        data = _mapped(source) if isinstance(source, Path) else memoryview(source)
        self._data = {_ITSELF: data}
        self.model = self._parse(data)
        for tensor in filter(uses_external_data, tensors_in(self.model.graph)):
            self._bytes_of(tensor)

    def _parse(self, data: memoryview) -> onnx.ModelProto:
        self._refuse_pointer(data, self.name)
        if not data:
            raise ValueError(f"{self.name} is empty; export or download it again")
        if data[4:8] == _ORT_FORMAT:
            raise ValueError(f"{self.name} is in the .ort format, which hides its layers; pass the .onnx it came from")
        damaged = ValueError(f"{self.name} is cut short, damaged, or no ONNX model; export or download it again")
        try:
            model = _without_weights(data)
        except (DecodeError, IndexError, KeyError):
            raise damaged from None
        if not (model.graph.output and model.opset_import):
            raise damaged
        return model

    @staticmethod
    def _refuse_pointer(data: memoryview, name: str) -> None:
        if data[: len(_LFS_POINTER)] == _LFS_POINTER:
            raise ValueError(f"{name} is a Git LFS pointer, and not the file itself; run `git lfs pull`")

    def _bytes_of(self, tensor: onnx.TensorProto) -> memoryview:
        place = ExternalDataInfo(tensor)
        if place.location not in self._data:
            where = f"{self.name} keeps its weights in {place.location}"
            if self._folder is None:
                raise ValueError(f"{where}, which bytes can't lead to; use the model's path")
            if not (path := self._folder / place.location).is_file():
                raise FileNotFoundError(f"{where}, which is missing; put that external data file in {self._folder}")
            self._data[place.location] = _mapped(path)
            self._refuse_pointer(self._data[place.location], str(path))
        data, start = self._data[place.location], place.offset or 0
        end = start + place.length if place.length else len(data)
        if not start < end <= len(data) and all(tensor.dims):
            raise ValueError(
                f"{place.location}, the external data of {self.name}, is cut short at {len(data):,} bytes; "
                "export or download it again"
            )
        return data[start:end]

    def values_of(self, tensor: onnx.TensorProto) -> np.ndarray:
        """The values of a tensor whose type `is_plain`. A large one is a view of the file."""
        if not uses_external_data(tensor):
            return numpy_helper.to_array(tensor)
        dtype, count = helper.tensor_dtype_to_np_dtype(tensor.data_type), int(np.prod(tensor.dims))
        return np.frombuffer(self._bytes_of(tensor), dtype, count).reshape(tuple(tensor.dims))

    def embed(self, graph: onnx.GraphProto) -> None:
        """Copy into the graph whatever it keeps outside."""
        for tensor in filter(uses_external_data, tensors_in(graph)):
            tensor.raw_data = bytes(self._bytes_of(tensor))
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
