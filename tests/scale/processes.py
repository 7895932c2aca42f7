"""Starts processes that talk over loopback."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock


def run_python(*arguments, seconds=600, **environment):
    """The exit status and output of a Python process, none of whose children outlive it."""
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=Path(__file__).parents[1],
        env=os.environ | loopback | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output = process.communicate(timeout=seconds)[0]
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return process.returncode, output


@contextmanager
def no_pickling():
    """Fail if a Python object is pickled, as it is in torch's collectives of objects."""
    refuse = mock.Mock(side_effect=AssertionError("an object was pickled"))
    with mock.patch("torch.distributed.distributed_c10d._pickler", refuse), mock.patch("pickle.dumps", refuse):
        yield
