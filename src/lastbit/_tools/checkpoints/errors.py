"""The errors that a command reports in one line."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class UserError(Exception):
    """Something that the user can mend. The message names the cause and the next step, and the exit status is 2."""


class UnknownFormatError(UserError):
    """The file does not start as any tensor file does."""


@contextmanager
def parse_errors(path: Path, kind: str) -> Iterator[None]:
    """Blames the file for whatever its parser raises."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.filename:
            raise
        raise UserError(f"{path}: truncated or damaged {kind} ({brief(error)}); copy or download it again") from error


def brief(error: BaseException) -> str:
    """The start of another library's message."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:200]
