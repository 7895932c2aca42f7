"""Opens checkpoints, whatever their format. No tensor is read until it is asked for, and no pickle is run."""

import json
import os
import stat
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from ..errors import UnknownFormatError, UserError, parse_errors
from ..tensor import Checkpoint
from . import npy, safetensors, torch

_OLD_TORCH_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


def open_checkpoint(path: Path) -> Checkpoint:
    """A tensor file, or an index of shards."""
    return open_index(path) if path.suffix.lower() == ".json" else open_file(path)


def check_regular(path: Path) -> None:
    if path.is_symlink() and not path.exists():
        raise UserError(f"{path}: a link to {path.readlink()}, which does not exist; restore that, or remove the link")
    if not stat.S_ISREG(path.stat().st_mode):
        raise UserError(f"{path}: not a regular file; save it to one first")


def open_file(path: Path) -> Checkpoint:
    """Goes by the first bytes, since names vary: .ckpt, .pth.tar, or a hash in a download cache."""
    check_regular(path)
    with open(path, "rb") as stream:
        head = stream.read(64)
    if head.startswith(b"\x93NUMPY"):
        return npy.read_npy(path)
    if head[7:9] == b"\0{":
        return safetensors.read(path)
    if head.startswith((b"PK\3\4", b"PK\5\6")):
        with parse_errors(path, "zip archive"):
            archive = ZipFile(path)
        if not any(name.endswith("/data.pkl") for name in archive.namelist()):
            return npy.read_npz(path, archive)
        archive.close()
        return torch.read(path, zipped=True)
    if _OLD_TORCH_MAGIC in head:
        return torch.read(path, zipped=False)
    if b"version https://git-lfs" in head:
        raise UnknownFormatError(f"{path}: a Git LFS pointer, not the data; run `git lfs pull`")
    if not head:
        raise UnknownFormatError(f"{path}: an empty file; copy or download it again")
    raise UnknownFormatError(
        f"{path}: not a safetensors, .npy, .npz or PyTorch file; check the download, or unpack it first"
    )


def read_json(path: Path) -> Any:
    check_regular(path)
    with parse_errors(path, "JSON file"):
        return json.loads(path.read_bytes())


def open_index(path: Path) -> Checkpoint:
    index = read_json(path)
    places = index.get("weight_map") if isinstance(index, dict) else None
    if not places or not isinstance(places, dict) or not all(isinstance(file, str) for file in places.values()):
        raise UserError(f"{path}: has no weight_map, so it is no index of shards; name the folder or a tensor file")
    shards = {}
    for file in sorted(set(places.values())):
        if Path(file).name != file or not os.path.lexists(path.parent / file):
            raise UserError(f"{path}: lists the shard {file!r}, which is not in its folder; download it")
        shards[file] = open_file(path.parent / file)
    for name, file in places.items():
        if name not in shards[file].tensors and name not in shards[file].unreadable:
            raise UserError(f"{path}: lists {name!r} in {file}, which lacks it; download the index and shards again")
    return _join(path, list(shards.values()))


def _join(index: Path, shards: list[Checkpoint]) -> Checkpoint:
    whole = Checkpoint(index, shards[0].format, shards=shards)
    for shard in shards:
        if repeated := whole.tensors.keys() & shard.tensors.keys():
            raise UserError(f"{index}: two shards hold {min(repeated)!r}; download them again")
        whole.tensors |= shard.tensors
        whole.unreadable |= shard.unreadable
        whole.raw |= shard.raw
        whole.metadata |= shard.metadata
    return whole
