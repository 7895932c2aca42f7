"""The private names of multiprocessing that a change of mode needs."""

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
