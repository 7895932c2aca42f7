"""Writes a checkpoint as one file."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..wording import first_few
from .atomic import write_atomically
from .errors import UserError
from .formats import npy, safetensors, torch
from .tensor import Checkpoint, FileFormat


class _Writer(NamedTuple):
    write: Callable[[Path, Checkpoint], None]
    holds: Callable[[np.dtype], bool]


_WRITERS: dict[FileFormat, _Writer] = {
    "safetensors": _Writer(safetensors.write, safetensors.holds),
    "npy": _Writer(npy.write_npy, npy.holds),
    "npz": _Writer(npy.write_npz, npy.holds),
    "torch": _Writer(torch.write, torch.holds),
}
_FORMATS: dict[str, FileFormat] = {
    ".safetensors": "safetensors",
    ".npy": "npy",
    ".npz": "npz",
    **dict.fromkeys((".pt", ".pth", ".bin", ".ckpt"), "torch"),
}


def names_a_file(path: Path) -> bool:
    return path.suffix.lower() in _FORMATS


def holds(format: FileFormat, dtype: np.dtype) -> bool:
    return _WRITERS[format].holds(dtype)


def save_file(checkpoint: Checkpoint, path: Path, force: bool) -> list[str]:
    """Writes the format that the suffix names. Returns notes on whatever was left out."""
    if not names_a_file(path):
        raise UserError(f"{path}: can't tell which format to write; end the name with one of {', '.join(_FORMATS)}")
    format = _FORMATS[path.suffix.lower()]
    write = writer_for(checkpoint, format, path)
    with write_atomically(path, force=force) as draft:
        write(draft, checkpoint)
        torch.unmap_all()
    kept = format == "safetensors" or (format == "torch" and checkpoint.nest)
    lost = [] if kept else sorted(checkpoint.values)
    return [f"A {path.suffix} file has no place for this metadata: {first_few(lost, 20)}."] if lost else []


def writer_for(checkpoint: Checkpoint, format: FileFormat, path: Path) -> Callable[[Path, Checkpoint], None]:
    """Refuses, before anything is written, what the format can't hold."""
    writer, suffix = _WRITERS[format], path.suffix.lower()
    if format == "npy" and len(checkpoint.tensors) != 1:
        count = len(checkpoint.tensors)
        raise UserError(f"{path}: a .npy file holds one array, not {count}; write .npz or .safetensors")
    for name in checkpoint.unreadable:
        if format != checkpoint.format or not (checkpoint.nest or name in checkpoint.raw):
            raise UserError(f"{path}: {name!r} can only be copied as it is stored; write the input's format and layout")
    for name, tensor in checkpoint.tensors.items():
        if not writer.holds(tensor.dtype):
            fits = [".safetensors"] if safetensors.holds(tensor.dtype) else [".npz"] * npy.holds(tensor.dtype)
            advice = f"write {fits[0]} instead" if fits else "choose another dtype"
            raise UserError(f"{path}: a {suffix} file can't hold {name!r} as {tensor.dtype.name}; {advice}")
    return writer.write
