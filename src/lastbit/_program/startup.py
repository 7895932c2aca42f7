"""What a process of `lastbit run` does before it imports torch or NumPy: it waits for them, and tells its children.

Every Python process of the command runs this file, even one that lacks lastbit. So it imports next to nothing, and
keeps to the syntax of Python 3.6.
"""

import _thread
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence
    from importlib.machinery import ModuleSpec
    from typing import Any

MODE = "LASTBIT_MODE"
LOG = "LASTBIT_LOG"
STRICT = "strict"
LENIENT = "no-strict"
BOOT_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")
FAILURE = 2

# What each library's side of the mode imports. It cannot load while one of those is half imported.
_NEEDS = {
    "numpy": {"lastbit", "ml_dtypes", "numba"},
    "torch": {"lastbit", "ml_dtypes", "numba", "optree", "sympy", "triton"},
}
_PLACE_OF_ENV = 11  # among the arguments of Popen.__init__


class _Thread(_thread._local):
    def __init__(self) -> None:
        self.importing: "set[str]" = set()  # the watched packages whose import it is inside  # noqa: UP037
        self.due: "set[str]" = set()  # the libraries that it has loaded, and is to switch  # noqa: UP037


# The variables that this process follows, and hands on. The program may well change `os.environ`.
variables: "dict[str, str]" = {}
_waiting: "set[str]" = set()  # the libraries that do not follow the variables yet
_THREAD = _Thread()


def is_boot_folder(folder: str) -> bool:
    """Of this copy of lastbit, or of another."""
    return os.path.normpath(folder).split(os.sep)[-3:] == BOOT_FOLDER.split(os.sep)[-3:]


def without_ours(environment: "Mapping[str, str]") -> "dict[str, str]":
    found = {name: value for name, value in environment.items() if name not in (MODE, LOG)}
    if "PYTHONPATH" in found:
        folders = [folder for folder in found.pop("PYTHONPATH").split(os.pathsep) if not is_boot_folder(folder)]
        if folders:
            found["PYTHONPATH"] = os.pathsep.join(folders)
    return found


def with_ours(environment: "Mapping[str, str]", ours: "Mapping[str, str]") -> "dict[str, str]":
    """An environment in which Python follows these variables."""
    found = without_ours(environment)
    if ours:
        found["PYTHONPATH"] = os.pathsep.join(filter(None, [BOOT_FOLDER, found.get("PYTHONPATH")]))
    return {**found, **ours}


def boot() -> None:
    variables.update({name: os.environ[name] for name in (MODE, LOG) if os.environ.get(name)})
    _or_stop(follow_variables)  # a .pth file may have imported a library


def follow_variables() -> None:
    """Have the libraries and child processes follow `variables`: now, or as soon as they are imported."""
    _waiting.update(_NEEDS)
    _THREAD.due.update(_loaded())
    if variables and _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    if not variables and _FINDER in sys.meta_path:
        sys.meta_path.remove(_FINDER)
    _patch_popen()
    _switch_libraries()


def _loaded() -> "list[str]":
    return [library for library in _NEEDS if sys.modules.get(library)]


def _is_watched(name: str) -> bool:
    package = name.partition(".")[0]
    return name in (*_NEEDS, "subprocess") or any(package in _NEEDS[library] for library in _waiting.copy())


class _Finder:
    """Finds what the other finders would, and stands in for its loader."""

    def find_spec(self, name: str, path: "Sequence[str] | None", target: "Any" = None) -> "ModuleSpec | None":
        if not _is_watched(name) or self not in sys.meta_path:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: "Any") -> None:
        name = module.__name__
        module.__spec__.loader = module.__loader__ = self._loader
        try:
            _while_importing(name.partition(".")[0], self._loader.exec_module, module)
            if name in _NEEDS:
                _THREAD.due.add(name)
            if name == "subprocess":
                _patch_popen()
        finally:  # even an import that failed may have loaded a library
            _or_stop(_switch_libraries)


def _while_importing(package: str, work: "Callable[[Any], object]", argument: object) -> None:
    before = _THREAD.importing
    try:
        _THREAD.importing = before | {package}
        work(argument)
    finally:
        _THREAD.importing = before


def _switch_libraries() -> None:
    for library, needs in _NEEDS.items():
        if library in _THREAD.due and _THREAD.importing.isdisjoint(needs):
            _while_importing("lastbit", _switch, library)
            _THREAD.due.discard(library)
            _waiting.discard(library)


def _switch(library: str) -> None:
    from lastbit._program import libraries

    libraries.switch(library, variables)


def _or_stop(switch: "Callable[[], None]") -> None:
    """A failure ends the process, as a program may well catch an ImportError and go on with other arithmetic."""
    try:
        switch()
    except Exception as error:
        sys.stderr.write(
            f"lastbit: {sys.executable} imported {' and '.join(_loaded())}, but could not load lastbit "
            f"({type(error).__name__}: {error}). Install or upgrade lastbit for that Python, "
            "or its results would not be reproducible.\n"
        )
        raise SystemExit(FAILURE) from None


def _patch_popen() -> None:
    """A child that is given an environment of its own gets the variables too."""
    popen = getattr(sys.modules.get("subprocess"), "Popen", None)
    if not isinstance(popen, type):
        return
    start = popen.__init__  # type: ignore[misc]
    is_ours = getattr(start, "__globals__", None) is globals()
    if variables and not is_ours:
        popen.__init__ = _handing_on(start)  # type: ignore[misc]
    if not variables and is_ours:
        popen.__init__ = start.__wrapped__  # type: ignore[misc]


def _handing_on(start: "Callable[..., None]") -> "Callable[..., None]":
    from functools import wraps

    @wraps(start)
    def start_with_variables(*args: "Any", **kwargs: "Any") -> None:
        if variables and len(args) > _PLACE_OF_ENV:
            args = (*args[:_PLACE_OF_ENV], _for_child(args[_PLACE_OF_ENV]), *args[_PLACE_OF_ENV + 1 :])
        elif variables:
            kwargs["env"] = _for_child(kwargs.get("env"))
        start(*args, **kwargs)

    return start_with_variables


def _for_child(given: "Mapping[Any, Any] | None") -> "dict[str, str] | None":
    found = os.environ if given is None else {os.fsdecode(name): os.fsdecode(given[name]) for name in given}
    wanted = with_ours(found, variables)
    return None if wanted == os.environ and given is None else wanted


_FINDER = _Finder()
