"""PyTorch's .pt, .pth and .bin files."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any
from weakref import WeakSet

import numpy as np

from ...._frameworks import framework_named, part
from ..errors import UserError, brief, parse_errors
from ..layout import blocks, pieces_of, transpose
from ..tensor import Checkpoint, Tensor, pack_float4, unpack_float4

_KIND = "PyTorch file"
_FLOAT4 = np.dtype("float4_e2m1fn")
_OPENED: WeakSet[Any] = WeakSet()


def _files() -> ModuleType:
    try:
        return part("torch", "files")
    except (ImportError, OSError) as error:
        raise UserError(f"PyTorch files need torch ({brief(error)}); run `pip install torch`") from error


def read(path: Path, zipped: bool) -> Checkpoint:
    files = _files()
    with parse_errors(path, _KIND):
        try:
            file = files.TorchFile(path, mapped=zipped)
        except files.UnreadableError as error:
            raise UserError(f"{path}: {error}") from error
    _OPENED.add(file)

    def runs(name: str, shape: tuple[int, ...], transposed: bool) -> Iterator[np.ndarray]:
        dtype = file.layouts[name].dtype
        with parse_errors(path, _KIND):
            for block in blocks(shape, dtype.itemsize):
                yield file.block(name, block, transposed)

    def pieces(name: str) -> Iterator[np.ndarray]:
        dtype, shape, fortran, packed = file.layouts[name]
        if fortran:
            stored = transpose(Tensor(dtype, shape[::-1], lambda: pieces_of(runs(name, shape[::-1], True))))
        else:
            stored = pieces_of(runs(name, shape, False))
        return pieces_of(map(unpack_float4, stored)) if packed else stored

    tensors = {}
    for name, (dtype, shape, _, packed) in file.layouts.items():
        if packed:
            dtype, shape = _FLOAT4, (*shape[:-1], 2 * shape[-1])
        tensors[name] = Tensor(dtype, shape, partial(pieces, name))
    others = {name: x if isinstance(x, str) else json.dumps(x, default=str) for name, x in file.others.items()}
    return Checkpoint(
        path,
        "torch",
        tensors=tensors,
        unreadable={name: f"it is {what}; save it as a dense float tensor" for name, what in file.unreadable.items()},
        metadata={"format": "pt", **others},
        nest=file.nest,
    )


def unmap_all() -> None:
    """Windows lets no one replace a file that is mapped into memory, or rename its folder."""
    for file in _OPENED:
        file.unmap()


def holds(dtype: np.dtype) -> bool:
    _files()
    return dtype == _FLOAT4 or framework_named("torch").has_dtype(dtype)


def write(path: Path, checkpoint: Checkpoint) -> None:
    files, leaves = _files(), {}
    for name, tensor in checkpoint.tensors.items():
        if tensor.dtype == _FLOAT4 and tensor.shape[-1] % 2:
            raise UserError(f"{name!r} is float4 with rows of odd length, which torch can't hold; write .safetensors")
        leaves[name] = files.float4_tensor(pack_float4(tensor.read())) if tensor.dtype == _FLOAT4 else tensor.read()
    files.save((checkpoint.nest or files.state_dict)(leaves), path)
