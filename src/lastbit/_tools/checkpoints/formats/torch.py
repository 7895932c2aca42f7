"""PyTorch's .pt, .pth and .bin files."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import ModuleType

import numpy as np

from ...._frameworks import framework_named, part
from ..errors import UserError, brief, reading
from ..tensor import Checkpoint, Tensor, split

_KIND = "PyTorch file"


def _files() -> ModuleType:
    try:
        return part("torch", "files")
    except (ImportError, OSError) as error:
        raise UserError(f"PyTorch files need torch ({brief(error)}); run `pip install torch`") from error


def read(path: Path, zipped: bool) -> Checkpoint:
    files = _files()
    with reading(path, _KIND):
        try:
            file = files.TorchFile(path, mapped=zipped)
        except files.Unsafe as error:
            raise UserError(
                f"{path}: holds {error}, and lastbit runs no pickle; save the tensors alone, as a state_dict()"
            ) from error

    def pieces(name: str) -> Iterator[np.ndarray]:
        with reading(path, _KIND):
            yield from split(file.array(name))

    others = {name: x if isinstance(x, str) else json.dumps(x, default=str) for name, x in file.others.items()}
    return Checkpoint(
        path,
        tensors={name: Tensor(dtype, shape, partial(pieces, name)) for name, (dtype, shape) in file.layouts.items()},
        unreadable={name: f"it is {what}; save it as a dense float tensor" for name, what in file.unreadable.items()},
        metadata={"format": "pt", **others},
        nest=file.nest,
    )


def holds(dtype: np.dtype) -> bool:
    _files()
    return framework_named("torch").has_dtype(dtype)


def write(path: Path, checkpoint: Checkpoint) -> None:
    arrays = {name: tensor.read() for name, tensor in checkpoint.tensors.items()}
    _files().save((checkpoint.nest or _files().flat)(arrays), path)
