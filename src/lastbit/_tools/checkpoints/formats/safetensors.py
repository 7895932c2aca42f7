"""Safetensors files. The library checks the header; the bytes are read here, since it has no float8 for NumPy."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from safetensors import safe_open

from ..errors import parse_errors
from ..tensor import PIECE, Checkpoint, RawEntry, Source, Tensor, unpack_float4, write_pieces

_KIND = "safetensors file"
_BYTE = np.dtype(np.uint8)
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
    "F4": "float4_e2m1fn",
    "C64": "complex64",
}
_CODES = {name: code for code, name in _DTYPES.items()}


def read(path: Path) -> Checkpoint:
    with parse_errors(path, _KIND), open(path, "rb") as stream, safe_open(path, "numpy"):
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        start = stream.tell()
    checkpoint = Checkpoint(path, "safetensors", metadata=header.pop("__metadata__", None) or {})
    source = Source(path, _KIND, lambda: path.open("rb"))
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        code, shape, offset = entry["dtype"], tuple(entry["shape"]), start + entry["data_offsets"][0]
        length = entry["data_offsets"][1] - entry["data_offsets"][0]
        if code == "F4":
            packed = source.tensor(offset, _BYTE, (length,), PIECE // 2)
            checkpoint.tensors[name] = Tensor(np.dtype(_DTYPES[code]), shape, partial(_float4_pieces, packed))
        elif code in _DTYPES:
            checkpoint.tensors[name] = source.tensor(offset, np.dtype(_DTYPES[code]), shape)
        else:
            checkpoint.unreadable[name] = f"lastbit has no reader for {code} tensors; save it in a wider dtype"
            checkpoint.raw[name] = RawEntry({"dtype": code, "shape": shape}, source.tensor(offset, _BYTE, (length,)))
    return checkpoint


def _float4_pieces(packed: Tensor) -> Iterator[np.ndarray]:
    return map(unpack_float4, packed.pieces())


def holds(dtype: np.dtype) -> bool:
    return dtype.name in _CODES


def write(path: Path, checkpoint: Checkpoint) -> None:
    entries = {
        name: RawEntry({"dtype": _CODES[t.dtype.name], "shape": t.shape}, t) for name, t in checkpoint.tensors.items()
    }
    # Widest first, so that each tensor is aligned for those who map the file.
    ordered = sorted((entries | checkpoint.raw).items(), key=lambda item: (-item[1].data.dtype.itemsize, item[0]))
    header: dict[str, object] = {"__metadata__": checkpoint.metadata} if checkpoint.metadata else {}
    offset = 0
    for name, entry in ordered:
        header[name] = {**entry.header, "data_offsets": [offset, offset := offset + entry.data.nbytes]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        for _, entry in ordered:
            write_pieces(stream, entry.data)
