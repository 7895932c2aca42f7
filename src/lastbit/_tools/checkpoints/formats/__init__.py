"""Opens checkpoints, whatever their format. No tensor is read until it is asked for, and no pickle is run."""

import json
import stat
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from ..errors import UserError, reading
from ..tensor import Checkpoint
from . import npy, safetensors, torch

_OLD_TORCH_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
# What a folder's weights may be called, in the order that Hugging Face's loaders prefer.
_FOLDER_PATTERNS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "*.safetensors.index.json",
    "*.safetensors",
    "*.bin.index.json",
)


def open_checkpoint(path: Path) -> Checkpoint:
    """A tensor file, a Hugging Face folder, or the index of such a folder's shards."""
    if path.is_dir():
        path = _weights_in(path)
        if path.suffix != ".json":
            return _join(path.parent, [_open_file(path)])
    return _open_index(path) if path.suffix == ".json" else _open_file(path)


def _open_file(path: Path) -> Checkpoint:
    """Goes by the first bytes, since names vary: .ckpt, .pth.tar, or a hash in a download cache."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise UserError(f"{path}: not a regular file; save it to one first")
    with open(path, "rb") as stream:
        head = stream.read(64)
    if head.startswith(b"\x93NUMPY"):
        return npy.read_npy(path)
    if head[7:9] == b"\0{":
        return safetensors.read(path)
    if head.startswith((b"PK\3\4", b"PK\5\6")):
        with reading(path, "zip archive"):
            archive = ZipFile(path)
        if not any(name.endswith("/data.pkl") for name in archive.namelist()):
            return npy.read_npz(path, archive)
        archive.close()
        return torch.read(path, zipped=True)
    if _OLD_TORCH_MAGIC in head:
        return torch.read(path, zipped=False)
    if b"version https://git-lfs" in head:
        raise UserError(f"{path}: a Git LFS pointer, not the data; run `git lfs pull`")
    if not head:
        raise UserError(f"{path}: an empty file; copy or download it again")
    raise UserError(f"{path}: not a safetensors, .npy, .npz or PyTorch file; check the download, or unpack it first")


def _weights_in(folder: Path) -> Path:
    for pattern in _FOLDER_PATTERNS:
        found = sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))
        if len(found) > 1:
            raise UserError(f"{folder}: holds {found[0].name} and {found[1].name}, but no index of them; name one file")
        if found:
            return found[0]
    raise UserError(f"{folder}: holds no .safetensors file, pytorch_model.bin or index of shards; name the file itself")


def read_json(path: Path) -> Any:
    with reading(path, "JSON file"):
        return json.loads(path.read_bytes())


def _open_index(path: Path) -> Checkpoint:
    index = read_json(path)
    places = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(places, dict) or not all(isinstance(file, str) for file in places.values()):
        raise UserError(f"{path}: has no weight_map, so it is no index of shards; name the folder or a tensor file")
    shards = {}
    for file in sorted(set(places.values())):
        if Path(file).name != file or not (path.parent / file).is_file():
            raise UserError(f"{path}: lists the shard {file!r}, which is not in its folder; download it")
        shards[file] = _open_file(path.parent / file)
    for name, file in places.items():
        if name not in shards[file].tensors and name not in shards[file].unreadable:
            raise UserError(f"{path}: lists {name!r} in {file}, which lacks it; download the index and shards again")
    return _join(path.parent, list(shards.values()), path)


def _join(folder: Path, shards: list[Checkpoint], index: Path | None = None) -> Checkpoint:
    whole = Checkpoint(folder, shards=shards, index=index)
    for shard in shards:
        if repeated := whole.tensors.keys() & shard.tensors.keys():
            raise UserError(f"{folder}: two shards hold {min(repeated)!r}; download them again")
        whole.tensors |= shard.tensors
        whole.unreadable |= shard.unreadable
        whole.metadata |= shard.metadata
    return whole
