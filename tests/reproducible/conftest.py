import os
import subprocess
import sys
from pathlib import Path

import pytest
from sampling import LONG

from lastbit.torch import reproducible

OLDER_CPU = {
    "ATEN_CPU_CAPABILITY": "default",
    "ONEDNN_MAX_CPU_ISA": "SSE41",
    "MKL_CBWR": "COMPATIBLE",
}
if LONG:  # lastbit's own kernels take minutes to compile and run for that CPU, and have their own tests on it
    OLDER_CPU["NUMBA_CPU_NAME"] = "generic"


@pytest.fixture
def mode():
    with reproducible() as entered:
        yield entered


@pytest.fixture(scope="session")
def run_module():
    """What a module of this folder prints last, in a process that acts as this CPU, or as one with no AVX and no
    FMA."""

    def run(name, *arguments, older=False, threads=1):
        environment = os.environ | (OLDER_CPU if older else {}) | {"OMP_NUM_THREADS": str(threads)}
        environment["PYTHONHASHSEED"] = "0"  # some of torch's samples come in the order of a set
        command = [sys.executable, "-m", f"reproducible.{name}", *arguments]
        done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[1], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()[-1]

    return run
