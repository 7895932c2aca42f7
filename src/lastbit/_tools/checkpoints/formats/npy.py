"""NumPy's .npy and .npz files."""

from functools import partial
from math import prod
from pathlib import Path
from typing import IO
from zipfile import ZipFile

import numpy as np
from numpy.lib import format as npy

from ..errors import parse_errors
from ..layout import transpose
from ..tensor import Checkpoint, RawEntry, Source, Tensor, write_pieces

_KIND = "NumPy file"
_UNNAMED = "arr_0"  # What numpy.savez calls an array that has no name.


def read_npy(path: Path) -> Checkpoint:
    checkpoint = Checkpoint(path, "npy")
    with parse_errors(path, _KIND):
        _add(checkpoint, _UNNAMED, Source(path, _KIND, lambda: path.open("rb")), path.stat().st_size)
    return checkpoint


def read_npz(path: Path, archive: ZipFile) -> Checkpoint:
    checkpoint = Checkpoint(path, "npz")
    with parse_errors(path, _KIND):
        for member in archive.infolist():
            name, source = member.filename.removesuffix(".npy"), Source(path, _KIND, partial(archive.open, member))
            if name == member.filename:
                checkpoint.unreadable[name] = "it is no .npy array; if this is a zipped checkpoint, unzip it"
            else:
                _add(checkpoint, name, source, member.file_size)
            if name in checkpoint.unreadable:
                data = source.tensor(0, np.dtype(np.uint8), (member.file_size,))
                checkpoint.raw[name] = RawEntry({"filename": member.filename}, data)
    return checkpoint


def _add(checkpoint: Checkpoint, name: str, source: Source, length: int) -> None:
    with source.open() as stream:
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, fortran, stored = read_header(stream)
        offset = stream.tell()
    if stored.hasobject:
        checkpoint.unreadable[name] = "it holds pickled objects, and lastbit runs no pickle; save plain arrays"
        return
    if stored.kind == "V" or not stored.itemsize:
        checkpoint.unreadable[name] = (
            f"its dtype is {stored}, which is no number (NumPy saves bfloat16 and float8 so); save it as safetensors"
        )
        return
    claimed = prod(shape) * stored.itemsize
    if min(shape, default=0) < 0 or claimed > length - offset:
        raise ValueError(f"the header claims shape {shape}, or {claimed:,} bytes, and {length - offset:,} follow")
    tensor = source.tensor(offset, stored, shape[::-1] if fortran else shape)
    checkpoint.tensors[name] = Tensor(tensor.dtype, shape, partial(transpose, tensor)) if fortran else tensor


def holds(dtype: np.dtype) -> bool:
    return dtype.isbuiltin != 2  # 2 marks the dtypes of ml_dtypes, which the header can't name.


def write_npy(path: Path, checkpoint: Checkpoint) -> None:
    (tensor,) = checkpoint.tensors.values()
    with open(path, "wb") as stream:
        _write(stream, tensor)


def write_npz(path: Path, checkpoint: Checkpoint) -> None:
    with ZipFile(path, "w") as archive:
        for name, tensor in checkpoint.tensors.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as stream:
                _write(stream, tensor)
        for entry in checkpoint.raw.values():
            with archive.open(entry.header["filename"], "w", force_zip64=True) as stream:
                write_pieces(stream, entry.data)


def _write(stream: IO[bytes], tensor: Tensor) -> None:
    npy.write_array_header_1_0(stream, {"descr": tensor.dtype.str, "fortran_order": False, "shape": tensor.shape})
    write_pieces(stream, tensor)
