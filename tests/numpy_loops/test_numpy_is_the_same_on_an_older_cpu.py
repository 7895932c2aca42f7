import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
from numpy_loops import results
from sampling import LONG

from lastbit._numpy.table import LOOPS

CASES = ["log:f", "power:d", "multiply:F", "vecdot:f", "logaddexp:d"]
CASES += sorted({f"{loop.ufunc.__name__}:{loop.dtypes[0].char}" for loop in LOOPS} - {*CASES}) if LONG else []
OLDER = {
    "NPY_DISABLE_CPU_FEATURES": " ".join(np.show_config("dicts")["SIMD Extensions"].get("found", [])),
    "GLIBC_TUNABLES": "glibc.cpu.hwcaps=-FMA,-AVX2",
    "NUMBA_CPU_NAME": "generic",
    "NUMBA_CPU_FEATURES": "",
    "OPENBLAS_CORETYPE": "Nehalem" if platform.machine() == "x86_64" else "",
}


def test_in_a_fork_and_at_exit():
    wanted = {case: results.digest(*case.split(":")) for case in CASES}
    run = subprocess.run(
        [sys.executable, Path(results.__file__), *CASES], env=os.environ | OLDER, capture_output=True, text=True
    )
    assert run.returncode == 0 and not run.stderr, run.stderr
    found = dict(map(json.loads, run.stdout.splitlines()))
    assert found.pop("stock") != wanted
    if hasattr(os, "fork"):
        assert found.pop("fork") == wanted
    assert found == {"exit": wanted, "shutdown": np.log(np.float32([2, 3])).tolist()}
