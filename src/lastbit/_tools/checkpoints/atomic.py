"""Writes a file or a folder so that it appears whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from .errors import UserError


def check_destination(path: Path, *, force: bool, folder: bool = False) -> None:
    if not path.absolute().parent.is_dir():
        raise UserError(f"{path}: the folder {path.parent} does not exist; make it first")
    if os.path.lexists(path) and not force:
        raise UserError(f"{path}: already exists; pass --force to replace it")
    if path.exists() and not (path.is_dir() if folder else path.is_file()):
        raise UserError(f"{path}: exists, and is not a {'folder' if folder else 'regular file'}; choose another name")


@contextmanager
def write_atomically(path: Path, *, force: bool, folder: bool = False) -> Iterator[Path]:
    """Gives a place to write, which takes the name `path` once the block has succeeded.

    Whatever is replaced passes its permissions on.
    """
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
            for new in [*draft.rglob("*"), draft]:
                if (replaced := target / new.relative_to(draft)).exists() and replaced.is_dir() == new.is_dir():
                    shutil.copymode(replaced, new)
            try:
                if target.is_dir():
                    target.rename(old)
                draft.replace(target)
            finally:
                if old.exists() and not target.exists():
                    old.rename(target)
    except OSError as error:
        raise UserError(f"{path}: not written, and nothing was changed: {error.strerror or error}") from error
