"""A log's folder. It has an empty file for each rank that claimed it, and a file for each thread that ran operators."""

import errno
import os
from pathlib import Path

SUFFIX = ".operators"
_CLAIM = "lastbit-log-"


def prepare(folder: str | os.PathLike[str], rank: int = 0, ranks: int = 1) -> Path:
    """Make a folder for a new log, or take an empty one, and return its absolute path. Each rank may do so once."""
    path = Path(folder).absolute()
    refusal = FileExistsError(errno.EEXIST, "exists, and is not an empty folder; name a new one for the log", str(path))
    if path.exists() and not path.is_dir():
        raise refusal
    path.mkdir(parents=True, exist_ok=True)
    names = os.listdir(path)
    claims = [name for name in names if name.startswith(_CLAIM)]
    if names and not (claims and all(name.endswith(f"-of-{ranks}") for name in claims)):
        raise refusal
    try:
        (path / f"{_CLAIM}{rank}-of-{ranks}").touch(exist_ok=False)
    except FileExistsError:
        raise refusal from None
    return path


def a_log_within(path: Path) -> Path | None:
    """One of the logs in a folder that has only other folders, as that of a test suite's logs does."""
    if not (path.is_dir() and all(each.is_dir() for each in path.iterdir())):
        return None
    return next((claim.parent for claim in path.rglob(f"{_CLAIM}*")), None)


def is_log(path: Path) -> bool:
    return path.is_dir() and any(name.startswith(_CLAIM) or name.endswith(SUFFIX) for name in os.listdir(path))
