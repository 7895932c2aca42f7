"""`pytest --reproducible` and its marker. pytest loads this in every project, so it imports no library itself."""

import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pytest

from .._logs.folder import prepare
from . import compat, process
from .startup import LENIENT, STRICT

_MARKER = "reproducible"
_SIGNATURE = "reproducible(enabled=True, strict=True)"
_LONGEST_NAME = 100
_MODE_BEFORE = pytest.StashKey[str | None]()


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    compat.spare_from_rewriting(pluginmanager.rewrite_hook)
    group = parser.getgroup("lastbit")
    group.addoption(
        "--reproducible",
        action="store_true",
        dest="lastbit_reproducible",
        help="Run collection, fixtures and tests in lastbit's reproducible mode.",
    )
    group.addoption(
        "--log-operators",
        metavar="FOLDER",
        dest="lastbit_logs",
        help="Keep a log of torch's operators for each test in this new folder, for `lastbit diff`.",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A conftest.py may compute as it is imported."""
    if early_config.known_args_namespace.lastbit_reproducible:
        _switch_on(early_config)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{_SIGNATURE}: run a test in lastbit's reproducible mode, or outside it.")
    if config.getoption("lastbit_reproducible"):  # for a plugin that a conftest.py has loaded
        _switch_on(config)
    config.pluginmanager.register(_Markers())
    if folder := config.getoption("lastbit_logs"):
        config.pluginmanager.register(_Logs(config.invocation_params.dir / folder, config))


def _switch_on(config: pytest.Config) -> None:
    """Under `lastbit run --no-strict`, the mode stays lenient."""
    if _MODE_BEFORE not in config.stash:
        before = config.stash[_MODE_BEFORE] = process.current_mode()
        config.add_cleanup(lambda: process.set_mode(before))
        process.set_mode(before or STRICT)


def pytest_report_header(config: pytest.Config) -> str | None:
    mode = process.current_mode()
    return f"lastbit: reproducible mode ({mode})" if mode else None


@contextmanager
def _in_mode(mode: str | None) -> Iterator[None]:
    before = process.current_mode()
    try:
        if mode != before:
            process.set_mode(mode)
        yield
    finally:
        if process.current_mode() != before:
            process.set_mode(before)


class _Markers:
    """Puts each test, and each fixture, in the mode that it asks for."""

    def __init__(self) -> None:
        self._usual = process.current_mode()
        self._marked: dict[pytest.Item, str | None] = {}
        self._running: pytest.Item | None = None

    def _mode_for(self, enabled: object = True, strict: object = None) -> str | None:
        if not isinstance(enabled, bool) or not isinstance(strict, bool | None):
            raise TypeError("it takes True or False")
        if not enabled:
            return None
        return (self._usual or STRICT) if strict is None else process.mode_for(strict)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        for item in items:
            if marker := item.get_closest_marker(_MARKER):
                try:
                    self._marked[item] = self._mode_for(*marker.args, **marker.kwargs)
                except TypeError:
                    raise pytest.UsageError(
                        f"{item.nodeid} has a wrong marker; write {_SIGNATURE}, with True or False for each"
                    ) from None

    @pytest.hookimpl(hookwrapper=True)  # the newer `wrapper` would break every run of an older pytest
    def pytest_runtest_protocol(self, item: pytest.Item) -> Iterator[None]:
        """The mode is restored afterwards, which also undoes a test's own `disable()`."""
        self._running = item
        is_ours = item in self._marked or self._usual is not None
        with _in_mode(self._marked.get(item, self._usual)) if is_ours else nullcontext():
            yield

    @pytest.hookimpl(hookwrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: pytest.FixtureRequest) -> Iterator[None]:
        """A fixture that tests share is in the mode if any of them is, whichever runs first."""
        users = self._users(fixturedef.argname, request) if self._marked and fixturedef.scope != "function" else []
        modes = {self._marked.get(item, self._usual) for item in users}
        strictest = next((mode for mode in (STRICT, LENIENT) if mode in modes), None)
        with nullcontext() if self._marked.keys().isdisjoint(users) else _in_mode(strictest):
            yield

    def _users(self, fixture: str, request: pytest.FixtureRequest) -> list[pytest.Item]:
        def uses(item: pytest.Item) -> bool:
            return fixture in getattr(item, "fixturenames", ()) and request.node in item.listchain()

        return [item for item in request.session.items if item is self._running or uses(item)]


class _Logs:
    """Logs each test with its own fixtures. Shared ones are left out, so a log is the same in any order of tests."""

    def __init__(self, root: Path, config: pytest.Config) -> None:
        self._root = root
        if find_spec("torch") is None:
            raise pytest.UsageError("--log-operators logs torch's operators; install torch, or leave it out")
        is_worker = hasattr(config, "workerinput")  # xdist's, whose controller has checked the folder
        if not is_worker and root.exists() and (not root.is_dir() or any(root.iterdir())):
            raise pytest.UsageError(f"{root} exists, and is not an empty folder; name a new one for the logs")

    @pytest.fixture(autouse=True)
    def _lastbit_log(self, request: pytest.FixtureRequest) -> Iterator[None]:
        from .._torch.logs import session

        folder = self._root / _folder_name(request.node.nodeid)
        request.node.add_report_section("call", "log of operators", str(folder))
        log = session.begin(prepare(folder))
        yield
        session.end(log, failed=False)


def _folder_name(test: str) -> str:
    """One that any file system takes. The hash tells apart names that differ only in case, or in what was replaced."""
    readable = re.sub(r"[^\w.]+", "-", test, flags=re.ASCII)[-_LONGEST_NAME:].strip("-.")
    return f"{readable}-{zlib.crc32(test.encode(errors='backslashreplace')):08x}"
