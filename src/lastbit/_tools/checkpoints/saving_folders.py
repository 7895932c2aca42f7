"""Writes a folder like the one that was read, with its indexes and configs brought up to date."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from ..._arithmetic.formats import ALIASES, FLOATS
from ..wording import first_few
from .atomic import check_destination, write_atomically
from .dequantize import CONFIG_KEYS
from .errors import UserError
from .folders import HIDDEN, NO_TENSORS, Model, TensorSet
from .formats.opening import read_json
from .formats.torch import unmap_all
from .saving import writer_for
from .selection import Skipped
from .tensor import Checkpoint

# Hugging Face's names for a model's weights in each framework. Loaders take them in place of one another.
_SAME_MODEL = re.compile(
    r"(pytorch|tf|flax|rust)_model(-\d+-of-\d+)?\.(bin|h5|msgpack|ot)(\.index\.json)?|model\.safetensors\.index\.json"
)
_DTYPE_KEYS = ("dtype", "torch_dtype")


@dataclass(frozen=True)
class Conversion:
    """What a cast made of a folder's sets.

    Attributes:
        changed: The new contents of each set that has any.
        uniform: The sets whose floats all have `dtype` now.
        dequantized: The sets that a config calls quantized, and are no longer.
    """

    changed: dict[TensorSet, Checkpoint]
    dtype: np.dtype
    uniform: set[TensorSet]
    dequantized: set[TensorSet]


class FolderPlan:
    """What becomes of each file of a model.

    Attributes:
        sets: The sets to write.
        copied: The other files to copy.
        unconverted: Those of them that may hold tensors.
        left_out: The rest.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        self.sets: list[TensorSet] = []
        self.copied: list[PurePosixPath] = []
        self.unconverted: list[Skipped] = []
        self.left_out: list[Skipped] = []
        for group in model.sets:
            if group.preferred and group.is_copy():
                self.left_out.append(Skipped("file", str(group.file), f"a copy of {group.preferred.file}"))
            else:
                self.sets.append(group)
        labels = {group.label for group in model.sets}
        for file, reason in model.unread.items():
            path = model.path / file
            if reason == HIDDEN or not path.is_file() or not os.access(path, os.R_OK):
                self.left_out.append(Skipped("file", str(file), reason))
            elif _SAME_MODEL.fullmatch(file.name.lower()) and str(file.parent / "model") in labels:
                reason = "the same model by its name, but lastbit can't read it, so it would be stale"
                self.left_out.append(Skipped("file", str(file), reason))
            else:
                self.copied.append(file)
                if reason != NO_TENSORS:
                    self.unconverted.append(Skipped("file", str(file), reason))

    def save(self, path: Path, conversion: Conversion, force: bool) -> list[str]:
        """Writes the sets that changed, and copies the rest."""
        changed, dtype = conversion.changed, conversion.dtype
        source, folders = self.model.path, self.model.folders or []
        shards = dict(item for group, result in changed.items() for item in _shards(group, result))
        writers = {file: writer_for(shard, shard.format, path / file) for file, shard in shards.items()}
        documents = {group.file: _index(result) for group, result in changed.items() if result.shards}
        notes = self._update_configs(documents, conversion)
        files = {*self.copied, *(file for group in self.sets for file in group.files)}

        check_destination(path, force=force, folder=True)
        written = {*files, *folders}
        for entry in sorted(path.rglob("*")):
            if (inner := PurePosixPath(entry.relative_to(path).as_posix())) not in written:
                raise UserError(
                    f"{path}: replacing this folder would lose {inner}; move that, or choose another folder"
                )
        with write_atomically(path, force=force, folder=True) as draft:
            for folder in [PurePosixPath(), *folders]:
                (draft / folder).mkdir()
            for file in sorted(files):
                if file in shards:
                    writers[file](draft / file, shards[file])
                elif file in documents:
                    (draft / file).write_text(json.dumps(documents[file], indent=2) + "\n", encoding="utf-8")
                else:
                    shutil.copyfile(source / file, draft / file)
            unmap_all()
        if misnamed := [str(group.file) for group in changed if _variant(group.file) not in (None, dtype.name)]:
            notes.append(f"Named for another dtype, but converted to {dtype.name} too: {first_few(misnamed, 20)}.")
        return notes

    def _update_configs(self, documents: dict[PurePosixPath, Any], conversion: Conversion) -> list[str]:
        """Loaders round every weight to the dtype in config.json, so it changes only when all of them have."""
        dtype = conversion.dtype
        kept = []
        for file in self.copied:
            sets = self._described_by(file) if file.name.lower() == "config.json" else []
            if conversion.changed.keys().isdisjoint(sets):
                continue
            config = read_json(self.model.path / file)
            if conversion.dequantized.issuperset(sets):
                documents[file] = config = _without_quantization(config)
            updated = _with_dtype(config, dtype.name, top=True)
            if json.dumps(updated) == json.dumps(config):
                continue
            if dtype.itemsize > 1 and conversion.uniform.issuperset(sets):
                documents[file] = updated
            else:
                kept.append(str(file))
        why = f"some floats are not {dtype.name}" if dtype.itemsize > 1 else f"loaders take no {dtype.name} there"
        return [f"The dtype is unchanged in {first_few(kept, 20)}, since {why}."] if kept else []

    def _described_by(self, config: PurePosixPath) -> list[TensorSet]:
        below = [group for group in self.sets if group.file.is_relative_to(config.parent)]
        beside = [group for group in below if group.file.parent == config.parent]
        return [group for group in beside if group.primary] or beside or below


def _shards(group: TensorSet, result: Checkpoint) -> Iterator[tuple[PurePosixPath, Checkpoint]]:
    for shard in result.shards or [result]:
        tensors = {name: result.tensors[name] for name in shard.tensors if name in result.tensors}
        yield group.file.with_name(shard.path.name), replace(shard, tensors=tensors)


def _index(checkpoint: Checkpoint) -> dict[str, Any]:
    index = read_json(checkpoint.path)
    size = sum(t.nbytes for t in [*checkpoint.tensors.values(), *(entry.data for entry in checkpoint.raw.values())])
    metadata = index.get("metadata")
    metadata = {**(metadata if isinstance(metadata, dict) else {}), "total_size": size}
    held = {*checkpoint.tensors, *checkpoint.unreadable}
    places = {name: file for name, file in index["weight_map"].items() if name in held}
    return index | {"metadata": metadata, "weight_map": places}


def _variant(file: PurePosixPath) -> str | None:
    """The dtype that a name such as model.fp16.safetensors claims."""
    return next(
        filter(FLOATS.__contains__, (ALIASES.get(word, word) for word in file.name.lower().split(".")[1:])), None
    )


def _without_quantization(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    return {key: _without_quantization(value) for key, value in node.items() if key not in CONFIG_KEYS}


def _with_dtype(node: Any, dtype: str, top: bool = False) -> Any:
    """A config with this dtype for the model and each of its parts. A part that names no float dtype is left so."""
    if isinstance(node, list):
        return [_with_dtype(item, dtype) for item in node]
    if not isinstance(node, dict):
        return node
    updated = {}
    for key, value in node.items():
        if key in _DTYPE_KEYS and (top or str(value).removeprefix("torch.") in FLOATS):
            updated[key] = dtype
        else:
            updated[key] = value if "quantization" in key else _with_dtype(value, dtype)
    return updated
