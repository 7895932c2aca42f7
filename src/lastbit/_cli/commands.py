"""Each command's arguments and exit statuses. Its work is imported only when it runs, so that --help is quick."""

import os
import signal
import sys
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer
from typer import Argument, Option

from .. import __version__
from .._tools.checkpoints.errors import UserError, brief
from .._tools.wording import printable

if TYPE_CHECKING:
    from .._tools.checkpoints.selection import Filter

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

Json = Annotated[bool, Option("--json", help="Print JSON instead of tables.")]
Html = Annotated[Path | None, Option(metavar="OUT", help="Also write a page with plots.")]
Include = Annotated[
    list[str] | None, Option(metavar="GLOB", help="Only tensors with such a name, like '*.weight'. Repeatable.")
]
Exclude = Annotated[list[str] | None, Option(metavar="GLOB", help="No tensors with such a name, or in such a file.")]


def _filter(include: list[str] | None, exclude: list[str] | None) -> "Filter":
    from .._tools.checkpoints.selection import Filter

    return Filter(include or (), exclude or ())


def _version(asked: bool) -> None:
    if asked:
        print(f"lastbit {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, Option("--version", callback=_version, is_eager=True, help="Print the version.")] = False,
) -> None:
    """Check the arithmetic of frameworks, checkpoints and optimizers, to the last bit."""


@app.command()
def audit(
    file: Annotated[Path | None, Argument(metavar="[FILE]", help="A checkpoint whose tensors to use.")] = None,
    framework: Annotated[
        list[str] | None, Option(metavar="NAME", help="Only numpy, torch, jax or tensorflow. Repeatable.")
    ] = None,
    section: Annotated[list[str] | None, Option(metavar="NAME", help="Only this table, like mode. Repeatable.")] = None,
    dtype: Annotated[str | None, Option("--dtype", metavar="DTYPE", help="Round FILE's tensors to this first.")] = None,
    include: Include = None,
    exclude: Exclude = None,
    whole: Annotated[bool, Option("--all", help="Print every table, and not a summary.")] = False,
    json: Json = False,
    html: Html = None,
) -> None:
    """Check that this machine gives the stored bits, and measure the frameworks, or FILE, against exact results."""
    from .audit import run

    wanted = _filter(include, exclude)
    _exit_after(lambda: run(file, framework or (), section or (), dtype, wanted, json, html, whole))


@app.command()
def diff(
    a: Annotated[Path, Argument(metavar="A", help="The reference: a tensor file, a model's folder or a log.")],
    b: Annotated[Path, Argument(metavar="B", help="What to compare with it.")],
    max_ulps: Annotated[int | None, Option(min=0, metavar="N", help="Allow this distance in ULPs.")] = None,
    rtol: Annotated[float | None, Option(min=0, metavar="X", help="Allow this difference, relative to A.")] = None,
    atol: Annotated[float | None, Option(min=0, metavar="X", help="Allow this absolute difference.")] = None,
    include: Include = None,
    exclude: Exclude = None,
    strip_prefix: Annotated[
        list[str] | None, Option(metavar="TEXT", help="Take this off the start of names, in A and B. Repeatable.")
    ] = None,
    transpose: Annotated[
        list[str] | None,
        Option(metavar="GLOB", help="Swap the last two axes of B's tensors of such a name. Repeatable."),
    ] = None,
    whole: Annotated[bool, Option("--all", help="Print every row and name, however many.")] = False,
    json: Json = False,
    html: Html = None,
) -> None:
    """Compare two checkpoints, captures or logs. Exits with 0 if they match, 1 if not, and 2 on trouble."""
    from .diff import run

    given = {"max_ulps": max_ulps, "rtol": rtol, "atol": atol}
    tolerance: dict[str, float] = {name: value for name, value in given.items() if value is not None}
    wanted = _filter(include, exclude)
    _exit_after(lambda: run(a, b, tolerance, wanted, json, html, strip_prefix or (), transpose or (), whole))


@app.command()
def cast(
    source: Annotated[Path, Argument(metavar="IN", help="A tensor file or a model's folder.")],
    target: Annotated[Path, Argument(metavar="OUT", help="A .safetensors, .npz, .npy or .pt file, or a folder.")],
    to: Annotated[str, Option(metavar="DTYPE", help="Such as bfloat16, float16 or float8_e4m3fn.")],
    seed: Annotated[
        int | None, Option(min=0, max=2**64 - 1, metavar="N", help="Round stochastically, with this seed.")
    ] = None,
    saturate: Annotated[bool, Option("--saturate", help="Clamp what would overflow.")] = False,
    include: Include = None,
    exclude: Exclude = None,
    force: Annotated[bool, Option("--force", help="Replace OUT if it exists.")] = False,
    json: Json = False,
) -> None:
    """Convert a checkpoint's floats, and report what overflowed or went to zero. Other tensors are copied."""
    from .cast import run

    _exit_after(lambda: run(source, target, to, seed, saturate, _filter(include, exclude), force, json))


@app.command()
def explain(
    a: Annotated[Path, Argument(metavar="A.json", help="A trace of an optimizer's run.")],
    b: Annotated[
        Path | None, Argument(metavar="[B.json]", help="Another trace. Without it, A is set against each dialect.")
    ] = None,
    json: Json = False,
    html: Html = None,
) -> None:
    """Say why two optimizer runs differ. Exits with 0 if they are identical, 1 if not, and 2 on trouble."""
    from .explain import run

    _exit_after(lambda: run([a] if b is None else [a, b], json, html))


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    command: Annotated[
        list[str], Argument(metavar="COMMAND...", help="Such as python, torchrun or pytest, or a .py file.")
    ],
    log: Annotated[Path | None, Option(metavar="FOLDER", help="Log torch's operators there, for diff.")] = None,
    stock: Annotated[bool, Option("--stock", help="Leave torch and NumPy as they are, to log them.")] = False,
    no_strict: Annotated[bool, Option("--no-strict", help="Run what the mode does not cover, and warn.")] = False,
) -> None:
    """Run a command with all its Python processes in the reproducible mode. Exits as the command does."""
    from .run import run

    _exit_after(lambda: run(command, log, stock, not no_strict))


def _exit_after(command: Callable[[], int]) -> NoReturn:
    """Any failure exits with 2, so that a script never takes a crash for a difference."""
    try:
        status = command()
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise typer.Exit(141) from None
    except UserError as error:
        message = str(error)
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else brief(error)
    except MemoryError:
        message = "out of memory; leave the largest tensors out with --exclude"
    except Exception as error:
        traceback.print_exc()
        message = f"internal error, please report it: {brief(error)}"
    else:
        raise typer.Exit(status)
    print(f"lastbit: {printable(message)}", file=sys.stderr)
    raise typer.Exit(2)


def main() -> None:
    # On Windows, Typer would turn even a quoted `--include "*"` into the names of the folder's files.
    start = partial(app, prog_name="lastbit", windows_expand_args=False)
    if sys.argv[1:2] == ["run"]:  # whose command gets the arguments, signals and environment as they came
        start()
    import numpy as np

    # Being told to stop unwinds like Ctrl-C, so that unfinished output is removed.
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) is signal.SIG_DFL:
            signal.signal(getattr(signal, name), lambda number, _: sys.exit(128 + number))
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # Once it has freed a block this large, glibc keeps each piece's temporaries instead of faulting them in anew.
    np.empty(1 << 24, np.uint8)
    start()
