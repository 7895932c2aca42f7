"""Runs commands as a user would."""

import os
import subprocess
import sys

import numpy as np

RUN = [sys.executable, "-m", "lastbit", "run"]
# Whether NumPy's side of the mode is on. Computing would load Numba, which takes a second.
NUMPY_IS_IN = "hasattr(__import__('numpy').float64.__pow__, '__code__')"
PRINT_NUMPY = f"print({NUMPY_IS_IN})"
# A CPU with no AVX and no FMA, for torch, NumPy, OpenBLAS and the C library.
OLDER_CPU = {
    "ATEN_CPU_CAPABILITY": "default",
    "ONEDNN_MAX_CPU_ISA": "SSE41",
    "MKL_CBWR": "COMPATIBLE",
    "NPY_DISABLE_CPU_FEATURES": " ".join(np.show_config("dicts")["SIMD Extensions"].get("found", [])),
    "OPENBLAS_CORETYPE": "Nehalem",
    "GLIBC_TUNABLES": "glibc.cpu.hwcaps=-FMA,-AVX2",
}


def finished(*command, variables=None, **options):
    environment = {name: value for name, value in (os.environ | (variables or {})).items() if value is not None}
    words = list(map(str, command))
    return subprocess.run(words, env=environment, capture_output=True, text=True, timeout=900, **options)


def printed(*command, **options):
    done = finished(*command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.split()
