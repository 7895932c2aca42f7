"""`lastbit run`."""

import sys
from collections.abc import Sequence
from pathlib import Path

from .._logs.folder import prepare
from .._program import command, process
from .._tools.checkpoints.errors import UserError
from .._tools.wording import printable


def run(words: Sequence[str], log: Path | None, stock: bool, strict: bool) -> int:
    """Returns only if the command could not start."""
    if stock and not strict:
        raise UserError("--no-strict is for the mode, which --stock leaves off; pass one of them")
    try:
        resolved = command.check(words)  # first, so that a mistake leaves no folder behind
        command.run(resolved, None if stock else process.mode_for(strict), log and prepare(log))
    except command.CommandError as error:
        print(f"lastbit: {printable(str(error))}", file=sys.stderr)
        return error.status
