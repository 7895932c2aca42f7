"""The private names of multiprocessing and pytest that whole programs need."""

import os
import sys


def retire_fork_server() -> None:
    """Its children are in the mode that it started in. It ends after the last, and the next child starts a new one."""
    server = getattr(sys.modules.get("multiprocessing.forkserver"), "_forkserver", None)
    if server is None:
        return
    with server._lock:
        if server._forkserver_pid is not None:
            alive = server._forkserver_alive_fd
            server._forkserver_pid = server._forkserver_address = server._forkserver_alive_fd = None
            os.close(alive)


def spare_from_rewriting(pytest_hook: object) -> None:
    """pytest would parse all of a plugin's package anew, to rewrite its assertions. Kernels must stay as written."""
    getattr(pytest_hook, "_must_rewrite", set()).discard("lastbit")
