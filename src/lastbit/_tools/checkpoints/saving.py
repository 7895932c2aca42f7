"""Writes a checkpoint so that it appears whole or not at all."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from .errors import UserError
from .formats import npy, read_json, safetensors, torch
from .tensor import Checkpoint, wanted


class _Writer(NamedTuple):
    write: Callable[[Path, Checkpoint], None]
    holds: Callable[[np.dtype], bool]


_WRITERS = {
    ".safetensors": _Writer(safetensors.write, safetensors.holds),
    ".npy": _Writer(npy.write_npy, npy.holds),
    ".npz": _Writer(npy.write_npz, npy.holds),
    **dict.fromkeys((".pt", ".pth", ".bin", ".ckpt"), _Writer(torch.write, torch.holds)),
}
# A folder's weights in its other formats, which would be stale beside the new ones.
_OTHER_WEIGHTS = ("model*.safetensors*", "pytorch_model*", "tf_model*", "flax_model*", "rust_model.ot")


def save(checkpoint: Checkpoint, path: Path, *, force: bool, dtype: str | None = None) -> list[str]:
    """Write a file, in the format that its suffix names, or else a folder like the one that was read.

    `dtype` goes into the folder's config.json. Returns notes on whatever was left out.
    """
    if path.suffix.lower() in _WRITERS:
        return _save_file(checkpoint, path, force)
    if not checkpoint.shards:
        raise UserError(f"{path}: can't tell which format to write; end the name with one of {', '.join(_WRITERS)}")
    return _save_folder(checkpoint, path, force, dtype)


def _save_file(checkpoint: Checkpoint, path: Path, force: bool) -> list[str]:
    writer = _writer_for(checkpoint, path)
    with atomically(path, force=force) as draft:
        writer.write(draft, checkpoint)
    kept = writer.write is safetensors.write or (writer.write is torch.write and checkpoint.nest)
    lost = [] if kept else sorted(checkpoint.metadata.keys() - {"format"})
    return [f"A {path.suffix} file has no place for this metadata: {', '.join(lost)}."] if lost else []


def _writer_for(checkpoint: Checkpoint, path: Path) -> _Writer:
    suffix = path.suffix.lower()
    writer = _WRITERS.get(suffix)
    if writer is None:
        raise UserError(f"{path}: can't tell which format this shard has; write one .safetensors file instead")
    if suffix == ".npy" and len(checkpoint.tensors) != 1:
        raise UserError(
            f"{path}: a .npy file holds one array, not {len(checkpoint.tensors)}; write .npz or .safetensors"
        )
    for name, tensor in checkpoint.tensors.items():
        if not writer.holds(tensor.dtype):
            fits = [".safetensors"] if safetensors.holds(tensor.dtype) else [".npz"] * npy.holds(tensor.dtype)
            advice = f"write {fits[0]} instead" if fits else "choose another dtype"
            raise UserError(f"{path}: a {suffix} file can't hold {name!r} as {tensor.dtype.name}; {advice}")
    return writer


def _save_folder(checkpoint: Checkpoint, path: Path, force: bool, dtype: str | None) -> list[str]:
    shards = {
        shard.path.name: replace(shard, tensors={name: checkpoint.tensors[name] for name in shard.tensors})
        for shard in checkpoint.shards
    }
    writers = {file: _writer_for(shard, path / file) for file, shard in shards.items()}
    written = {*shards, *([checkpoint.index.name] if checkpoint.index else [])}
    beside = [
        entry
        for entry in sorted(checkpoint.path.iterdir())
        if entry.name not in written and entry.name[0] != "." and not path.resolve().is_relative_to(entry.resolve())
    ]
    copied = [entry for entry in beside if wanted(entry.name, (), _OTHER_WEIGHTS)]
    for entry in sorted(path.rglob("*")) if force else ():
        inner = entry.relative_to(path)
        if inner.parts[0] not in written | {e.name for e in copied} or not (checkpoint.path / inner).exists():
            raise UserError(f"{path}: replacing this folder would lose {inner}; move that, or choose another folder")
    with atomically(path, force=force, folder=True) as draft:
        draft.mkdir()
        for entry in copied:
            if entry.is_dir():
                shutil.copytree(entry, draft / entry.name, copy_function=shutil.copyfile)
            else:
                shutil.copyfile(entry, draft / entry.name)
        if checkpoint.index:
            index = read_json(checkpoint.index)
            size = sum(tensor.nbytes for tensor in checkpoint.tensors.values())
            index["metadata"] = {**(index.get("metadata") or {}), "total_size": size}
            _write_json(draft / checkpoint.index.name, index)
        if dtype and (draft / "config.json").exists():
            config = read_json(checkpoint.path / "config.json")
            if stale := [key for key in ("dtype", "torch_dtype") if key in config]:
                _write_json(draft / "config.json", config | dict.fromkeys(stale, dtype))
        for file, shard in shards.items():
            writers[file].write(draft / file, shard)
    left = [entry.name for entry in beside if entry not in copied]
    return [f"Left out, as other copies of the weights: {', '.join(left)}."] if left else []


def _write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def check_destination(path: Path, *, force: bool, folder: bool = False) -> None:
    if not path.absolute().parent.is_dir():
        raise UserError(f"{path}: the folder {path.parent} does not exist; make it first")
    if os.path.lexists(path) and not force:
        raise UserError(f"{path}: already exists; pass --force to replace it")
    if path.exists() and not (path.is_dir() if folder else path.is_file()):
        raise UserError(f"{path}: exists, and is not a {'folder' if folder else 'regular file'}; choose another name")


@contextmanager
def atomically(path: Path, *, force: bool, folder: bool = False) -> Iterator[Path]:
    """Gives a place to write, which takes the name `path` once the block has succeeded."""
    check_destination(path, force=force, folder=folder)
    target = path.resolve() if folder else path
    try:
        with TemporaryDirectory(prefix=".lastbit-", dir=target.parent) as scratch:
            draft, old = Path(scratch, "new"), Path(scratch, "old")
            yield draft
            for file in filter(Path.is_file, [draft, *draft.rglob("*")]):
                with open(file, "rb+") as stream:
                    os.fsync(stream.fileno())
            check_destination(path, force=force, folder=folder)
            try:
                if target.is_dir():
                    target.rename(old)
                draft.replace(target)
            finally:
                if old.exists() and not target.exists():
                    old.rename(target)
    except OSError as error:
        raise UserError(f"{path}: not written, and nothing was changed: {error.strerror or error}") from error
