"""The public face of operator logs."""

import os
from typing import TYPE_CHECKING, Self

from .._engines.cpu.interrupts import defer_signals
from .._logs.folder import prepare

if TYPE_CHECKING:
    from .._torch.logs.log import Log


class log_operators:
    """Within this context, each of torch's operators goes into a log, for `lastbit diff` to compare with another run's.

    The log has hashes of the tensors' values, and each operator's other arguments, line, module and step. It works in
    the reproducible mode and outside it, and changes no bit. It reaches the threads and the `multiprocessing` workers
    that start meanwhile. [Finding where two runs part](../logs.md) shows its use.

    Args:
        folder: A new or empty folder. The ranks of one run all pass the same one.

    Raises:
        FileExistsError: If the folder holds anything else.
        OSError: From an operator or an optimizer's step, if the disk is full. The log ends there, and still opens.

    >>> import tempfile, torch
    >>> with tempfile.TemporaryDirectory() as folder, log_operators(folder):
    ...     torch.ones(3).sum().item()
    3.0
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        if not isinstance(folder, str | os.PathLike):
            raise TypeError(f"folder is {folder!r}; pass the path of a new folder for the log")
        self._folder = folder
        self._logs: list[Log] = []

    def __enter__(self) -> Self:
        with defer_signals():
            from .._torch.logs import log, session

            self._logs.append(session.begin(prepare(self._folder, *log.rank_and_ranks() or ())))
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        from .._torch.logs import session

        is_clean_exit = isinstance(error, SystemExit) and not error.code
        session.end(self._logs.pop(), failed=kind is not None and not is_clean_exit)

    def __repr__(self) -> str:
        return f"log_operators({os.fspath(self._folder)!r})"
