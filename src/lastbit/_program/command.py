"""`lastbit run`: starts a command whose Python processes are all in the mode."""

import errno
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from . import startup, windows

# A shell's statuses.
CANNOT_RUN = 126
NOT_FOUND = 127

_PYTHON = re.compile(r"(python|pypy)[\d.]*[tw]?(\.exe)?", re.IGNORECASE)
_TAKES_VALUE = "WX"
_ENDS_OPTIONS = "cm"
_SKIPS_STARTUP = "IES"


class CommandError(Exception):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def _not_a_program(name: str) -> CommandError:
    return CommandError(f"{name} is not a program; name one that runs it, as in `lastbit run sh {name}`", CANNOT_RUN)


def resolve(command: Sequence[str]) -> list[str]:
    """The command with its program found. A .py file runs on this Python."""
    name, *arguments = command
    if name.lower().endswith(".py") and os.path.isfile(name):
        return [sys.executable, *command]
    # lastbit may have been called by its path, in an environment that is not active.
    own_folders = os.pathsep.join([os.path.dirname(sys.executable), sysconfig.get_path("scripts")])
    program = shutil.which(name) or shutil.which(name, path=own_folders)
    if program is None and os.path.exists(name) and (os.path.dirname(name) or os.path.isfile(name)):
        raise _not_a_program(name)
    if program is None:
        raise CommandError(f"found no command or file named {name!r}; try `lastbit run python train.py`", NOT_FOUND)
    return [program, *arguments]


def _interpreter_flags(arguments: Sequence[str]) -> str:
    """Python's own one-letter options, which come before the script."""
    flags = ""
    words = iter(arguments)
    for word in words:
        if word == "--check-hash-based-pycs":
            next(words, None)
            continue
        if not word.startswith("-") or word.startswith("--") or word == "-":
            break
        for place, letter in enumerate(word[1:], 2):
            if letter in _ENDS_OPTIONS:
                return flags
            if letter in _TAKES_VALUE:
                if place == len(word):
                    next(words, None)
                break
            flags += letter
    return flags


def _require_startup(command: Sequence[str], environment: Mapping[str, str]) -> None:
    """-I and -E ignore PYTHONPATH, and leave only the .pth file of an installed lastbit. -S skips that too."""
    program, *arguments = command
    if not _PYTHON.fullmatch(Path(program).name):
        return
    flags = [f"-{flag}" for flag in _interpreter_flags(arguments) if flag in _SKIPS_STARTUP]
    probe = [program, *flags, "-c", "import sys; sys.exit('_lastbit_startup' not in sys.modules)"]
    if flags and subprocess.run(probe, env=environment, stdin=subprocess.DEVNULL, capture_output=True).returncode:
        advice = "leave that out" if "-S" in flags else "leave that out, or install lastbit for that Python with pip"
        raise CommandError(f"with {' '.join(flags)}, {program} would not load lastbit; {advice}", startup.FAILURE)


def check(command: Sequence[str]) -> list[str]:
    """The resolved command, if it can run in the mode."""
    resolved = resolve(command)
    with_mode = startup.with_ours(os.environ, {startup.MODE: startup.STRICT})
    _require_startup(resolved, with_mode)
    return resolved


def run(command: Sequence[str], mode: str | None, log: Path | None) -> NoReturn:
    """Become the command, so that its streams, signals and exit status are this process's own."""
    ours = {startup.MODE: mode, startup.LOG: log or startup.variables.get(startup.LOG)}
    startup.variables.clear()  # those of a `lastbit run` around this one
    environment = startup.with_ours(os.environ, {name: str(value) for name, value in ours.items() if value})
    try:
        if os.name == "nt":
            sys.exit(_wait_for(command, environment))
        for name in ("SIGPIPE", "SIGXFSZ"):  # which Python ignores, and the command would too
            signal.signal(getattr(signal, name), signal.SIG_DFL)
        os.execvpe(command[0], list(command), environment)
    except OSError as error:
        if error.errno == errno.ENOEXEC:  # Windows marks no file as executable, so only trying it tells
            raise _not_a_program(command[0]) from None
        raise CommandError(f"cannot run {command[0]}: {error.strerror}", CANNOT_RUN) from None


def _wait_for(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Windows has no exec. Its console sends Ctrl-C and Ctrl-Break to the command too, which decides what they do."""
    for name in ("SIGINT", "SIGBREAK"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda *_: None)
    child = subprocess.Popen(command, env=environment, close_fds=False)
    windows.end_with_this_process(child.pid)
    status = child.wait()
    return status - (1 << 32) if status >= 1 << 31 else status  # a crash's code, as the signed number that exit takes
