"""A model as the user names it: one tensor file, or a folder with all the tensor files under it.

Links are followed, and hidden files are not read. The main weights are those that a loader takes from the top folder:
`model.safetensors`, or else its index, or else `pytorch_model.bin`. Their tensors go by their own names. Others start
with their file's path, without its extension and shard number, so a `.bin` file pairs with a `.safetensors` file, and
shards with a whole file. A tensor `w` is:

- `optimizer:w` in `optimizer.pt`, and `model.fp16:w` in `model.fp16.safetensors`;
- `2_Dense/model:w` in `2_Dense/model.safetensors` or `2_Dense/pytorch_model.bin`;
- `pytorch_model.bin:w` in a `pytorch_model.bin` beside `model.safetensors`. If only one of two folders has that file,
  and it holds the same bits, `diff` skips it as a copy.

Outside the main weights, a pattern may match that name, the name within the file, or the file. The main weights' file
must be named in full, as in `--include model.safetensors`.

Damage to the weights that a loader would take from a folder or subfolder is an error. Any other file that can't be
read, such as Trainer's `training_args.bin`, is named in the report with the cause.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from .distances import same_bits
from .errors import UnknownFormatError, UserError, brief
from .formats.opening import open_checkpoint, open_file, open_index
from .selection import FILTERED, Filter, Skipped
from .tensor import Checkpoint, Tensor

HIDDEN = "hidden"
NO_TENSORS = "not in a tensor format"
FOREIGN = "in a format that lastbit does not read"

_SUFFIXES = ("safetensors", "bin", "pt", "pth", "ckpt", "npz", "npy")
_FOREIGN_SUFFIX = re.compile(
    r"\.(h5|hdf5|keras|msgpack|onnx|onnx_data|onnx\.data|ort|gguf|ggml|ot|tflite|pb|mlmodel|pdparams|distcp|pte|nemo"
    r"|engine|pkl|pickle|joblib|data-\d+-of-\d+)$"
)
_SHARD = re.compile(r"-\d+-of-\d+\.")
# What a folder's main weights may be called, in the order that Hugging Face's loaders prefer.
_MAIN_PATTERNS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "*.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
    "adapter_model.safetensors",
    "*.safetensors",
    "*.bin.index.json",
    "diffusion_pytorch_model.bin",
    "adapter_model.bin",
)


@dataclass(eq=False)
class TensorSet:
    """A tensor file, or an index with its shards.

    Attributes:
        file: Its path within the model's folder.
        label: That path without what tells format and sharding, such as `2_Dense/model`.
        primary: It is what a loader takes from its own folder.
        preferred: The set that loaders prefer to this one, if both have one name but for the format.
    """

    file: PurePosixPath
    label: str
    checkpoint: Checkpoint
    primary: bool = False
    preferred: "TensorSet | None" = None

    @property
    def files(self) -> list[PurePosixPath]:
        return [self.file, *(self.file.with_name(shard.path.name) for shard in self.checkpoint.shards)]

    def is_copy(self) -> bool:
        """Whether it holds the preferred set's bits and nothing else. It may repeat tied weights, as .bin files do."""
        if self.preferred is None or self.checkpoint.unreadable:
            return False
        mine, theirs = self.checkpoint, self.preferred.checkpoint
        if not (theirs.tensors.keys() <= mine.tensors.keys() and mine.values.items() <= theirs.values.items()):
            return False
        return all(
            same_bits(tensor, theirs.tensors[name])
            if name in theirs.tensors
            else any(same_bits(tensor, other) for other in theirs.tensors.values())
            for name, tensor in mine.tensors.items()
        )


@dataclass
class Model:
    """Every file under `path` is in one of `sets`, or else in `unread`.

    Attributes:
        main: The set whose tensors go by their own names. The others' start with their set's label and a colon.
        unread: Why each other file is not read. A hidden folder counts as one file.
        folders: The subfolders, if `path` is a folder; otherwise None.
    """

    path: Path
    sets: list[TensorSet] = field(default_factory=list)
    main: TensorSet | None = None
    unread: dict[PurePosixPath, str] = field(default_factory=dict)
    folders: list[PurePosixPath] | None = None

    @property
    def unread_tensor_files(self) -> dict[PurePosixPath, str]:
        """Those of the unread files that may hold tensors."""
        return {file: reason for file, reason in self.unread.items() if reason not in (HIDDEN, NO_TENSORS)}

    def name(self, group: TensorSet, key: str) -> str:
        return key if group is self.main else f"{group.label}:{key}"

    def select(
        self, group: TensorSet, wanted: Filter, aliases: Iterable[str] = ()
    ) -> tuple[dict[str, Tensor], list[Skipped]]:
        """The tensors of a set that pass the filter, by their names in the file, and a record of the rest.

        A pattern may name the file, or one of `aliases` for it. Outside the main set, it may match those or the full
        name with wildcards.
        """
        files = [str(group.file), *aliases]
        checkpoint, tensors, skipped = group.checkpoint, {}, []
        for key in [*checkpoint.tensors, *checkpoint.unreadable]:
            name = self.name(group, key)
            if not wanted.passes(key, *([] if group is self.main else [name, *files]), exact=files):
                skipped.append(Skipped("tensor", name, FILTERED))
            elif key in checkpoint.tensors:
                tensors[key] = checkpoint.tensors[key]
            elif group is self.main:
                reason = checkpoint.unreadable[key]
                raise UserError(f"{checkpoint.path}: can't read {key!r}: {reason}, or pass it to --exclude")
            else:
                skipped.append(Skipped("tensor", name, checkpoint.unreadable[key]))
        return tensors, skipped

    def merge(self, contents: dict[TensorSet, Checkpoint]) -> Checkpoint:
        """The contents of several sets as one file would hold them, under their full names."""
        whole = Checkpoint(self.path, "safetensors")
        for group, part in contents.items():
            whole.tensors |= {self.name(group, key): tensor for key, tensor in part.tensors.items()}
            whole.unreadable |= {self.name(group, key): reason for key, reason in part.unreadable.items()}
            whole.metadata |= {self.name(group, key): value for key, value in part.values.items()}
            if part.format == "safetensors":
                whole.raw |= {self.name(group, key): entry for key, entry in part.raw.items()}
        return whole


def open_model(path: Path, wanted: Filter) -> Model:
    """A folder, a tensor file, or an index of shards."""
    if path.is_dir():
        return open_folder(path, wanted)
    only = TensorSet(PurePosixPath(path.name), _label(PurePosixPath(path.name)), open_checkpoint(path), primary=True)
    return Model(path, [only], only)


def open_folder(path: Path, wanted: Filter, *, index: str | None = None, without: Path | None = None) -> Model:
    """`index` names the main weights' index, and `without` is a path inside that is no part of the model."""
    model = Model(path, folders=[])
    for folder, names in _walk(model, PurePosixPath(), {path.resolve()}, without and without.resolve()):
        _add_files(model, folder, names, wanted, None if folder.parts else index)
    if not model.sets:
        found = list(model.unread_tensor_files.items())
        cause = "; {}: {}".format(*found[0]) if found else ", such as .safetensors, .bin or .npz; check the path"
        raise UserError(f"{path}: holds no tensor file that can be read{cause}")
    return model


def _walk(
    model: Model, folder: PurePosixPath, above: set[Path], without: Path | None
) -> Iterator[tuple[PurePosixPath, list[str]]]:
    """Each folder with the names of its files. Links are followed, as a download cache is made of them."""
    assert model.folders is not None
    names, inner = [], []
    for entry in sorted((model.path / folder).iterdir()):
        if entry.name.startswith("."):
            model.unread[folder / entry.name] = HIDDEN
        elif not entry.is_dir():
            names.append(entry.name)
        elif not os.access(entry, os.R_OK | os.X_OK):
            model.unread[folder / entry.name] = "a folder that you may not read"
        elif any(parent.is_relative_to(entry.resolve()) for parent in above):
            model.unread[folder / entry.name] = "a link to a folder that holds it"
        elif entry.resolve() != without:
            inner.append(entry)
    yield folder, names
    for entry in inner:
        model.folders.append(folder / entry.name)
        yield from _walk(model, folder / entry.name, above | {entry.resolve()}, without)


def _add_files(model: Model, folder: PurePosixPath, names: list[str], wanted: Filter, index: str | None) -> None:
    opened: dict[str, Checkpoint] = {}
    failed: dict[str, Exception] = {}
    shards: set[str] = set()
    for name in sorted(names, key=lambda name: not (name == index or is_index(name))):
        if name in shards:
            continue
        path = model.path / folder / name
        try:
            opened[name] = open_index(path) if name == index or is_index(name) else open_file(path)
            shards |= {shard.path.name for shard in opened[name].shards}
            if opened[name].format == "npz" and not opened[name].tensors and not name.lower().endswith(".npz"):
                del opened[name]
                raise UnknownFormatError(f"{path}: a zip archive without arrays")
        except (UserError, OSError) as error:
            failed[name] = error
            model.unread[folder / name] = _reason(path, error)

    primary = index or _primary_file([*opened, *failed], opened)
    if primary in failed and (not folder.parts or wanted.passes(str(folder / primary), f"{_label(folder / primary)}:")):
        raise failed[primary]
    if not primary and not folder.parts and len(loose := [name for name in opened if _SHARD.search(name)]) > 1:
        raise UserError(f"{model.path}: holds {loose[0]} and {loose[1]}, but no index of them; name one file")

    by_label: defaultdict[str, list[str]] = defaultdict(list)
    for name in sorted(opened, key=lambda name: (name != primary, opened[name].format != "safetensors", name)):
        by_label[_label(folder / name)].append(name)
    for label, (first, *others) in by_label.items():
        preferred = TensorSet(folder / first, label, opened[first], primary=first == primary)
        model.sets.append(preferred)
        if preferred.primary and not folder.parts:
            model.main = preferred
        for name in others:
            # Such a set keeps its suffix, which tells it from the preferred one.
            unsharded = name.removesuffix(".index.json")
            own = folder / (name if unsharded in opened else unsharded)
            model.sets.append(TensorSet(folder / name, str(own), opened[name], preferred=preferred))


def is_index(name: str) -> bool:
    """As in model.safetensors.index.json, or model.safetensors.index.fp16.json for a variant."""
    words = name.lower().split(".")[1:]
    return words[-1:] == ["json"] and "index" in words and not {"safetensors", "bin"}.isdisjoint(words)


def _label(file: PurePosixPath) -> str:
    stem, *words = file.name.split(".")
    stem = "model" if stem.lower() in ("model", "pytorch_model") else stem
    kept = [word for word in words if word.lower() not in (*_SUFFIXES, "index", "json")]
    return str(file.parent / ".".join([stem, *kept]))


def _primary_file(names: list[str], opened: dict[str, Checkpoint]) -> str | None:
    for pattern in _MAIN_PATTERNS:
        if len(found := [name for name in names if fnmatchcase(name.lower(), pattern)]) == 1:
            return found[0]
    found = [name for name, checkpoint in opened.items() if checkpoint.tensors]
    found = [name for name in found if _label(PurePosixPath(name)) == "model"][:1] or found
    return found[0] if len(found) == 1 else None


def _reason(path: Path, error: Exception) -> str:
    name = path.name.lower()
    if isinstance(error, UnknownFormatError) and name.rpartition(".")[2] not in _SUFFIXES:
        return FOREIGN if _FOREIGN_SUFFIX.search(name) else NO_TENSORS
    if isinstance(error, OSError):
        return error.strerror or brief(error)
    return str(error).removeprefix(f"{path}: ")
