"""Safetensors files. The library checks the header; the bytes are read here, since it has no float8 for NumPy."""

import json
from collections.abc import Iterator
from functools import partial
from math import prod
from pathlib import Path

import numpy as np
from safetensors import safe_open

from ..errors import reading
from ..tensor import PIECE, Checkpoint, Tensor, read_pieces, write_pieces

_KIND = "safetensors file"
_DTYPES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "C64": "complex64",
}
_CODES = {name: code for code, name in _DTYPES.items()}


def read(path: Path) -> Checkpoint:
    with reading(path, _KIND), open(path, "rb") as stream, safe_open(path, "numpy"):
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        start = stream.tell()
    checkpoint = Checkpoint(path, metadata=header.pop("__metadata__", None) or {})
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        code, shape, offset = entry["dtype"], tuple(entry["shape"]), start + entry["data_offsets"][0]
        if code in _DTYPES:
            dtype = np.dtype(_DTYPES[code])
            checkpoint.tensors[name] = Tensor(dtype, shape, partial(_pieces, path, offset, dtype, prod(shape)))
        elif code == "F4":
            dtype = np.dtype("float4_e2m1fn")
            checkpoint.tensors[name] = Tensor(dtype, shape, partial(_nibbles, path, offset, dtype, prod(shape)))
        else:
            checkpoint.unreadable[name] = f"lastbit has no reader for {code} tensors; save it in a wider dtype"
    return checkpoint


def _pieces(path: Path, offset: int, dtype: np.dtype, size: int, step: int = PIECE) -> Iterator[np.ndarray]:
    with reading(path, _KIND), open(path, "rb") as stream:
        stream.seek(offset)
        yield from read_pieces(stream, dtype, size, step)


def _nibbles(path: Path, offset: int, dtype: np.dtype, size: int) -> Iterator[np.ndarray]:
    for pairs in _pieces(path, offset, np.dtype(np.uint8), size // 2, PIECE // 2):
        yield np.stack([pairs & 15, pairs >> 4], axis=1).reshape(-1).view(dtype)


def holds(dtype: np.dtype) -> bool:
    return dtype.name in _CODES


def write(path: Path, checkpoint: Checkpoint) -> None:
    # Widest first, so that each tensor is aligned for those who map the file.
    tensors = sorted(checkpoint.tensors.items(), key=lambda item: (-item[1].dtype.itemsize, item[0]))
    header: dict[str, object] = {"__metadata__": checkpoint.metadata} if checkpoint.metadata else {}
    offset = 0
    for name, tensor in tensors:
        span = [offset, offset := offset + tensor.nbytes]
        header[name] = {"dtype": _CODES[tensor.dtype.name], "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        for _, tensor in tensors:
            write_pieces(stream, tensor)
