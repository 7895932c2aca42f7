import gc
import os
import runpy
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # test processes run side by side
# Inductor compiles a few small kernels, which would not repay its trials of the compiler, nor precompiled headers.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
os.environ.setdefault("TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS", "0")
# Child processes import the same source tree as the tests, and start as this one does.
_SOURCE, _STARTUP = Path(__file__).parents[1] / "src", Path(__file__).with_name("startup")
os.environ["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, [_SOURCE, _STARTUP, os.environ.get("PYTHONPATH")])))
runpy.run_path(str(_STARTUP / "sitecustomize.py"))

import pytest  # noqa: E402
from hypothesis import HealthCheck, settings  # noqa: E402

from lastbit._frameworks import framework_named  # noqa: E402

settings.register_profile(
    "quick", max_examples=60, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_collection_finish():
    """The frameworks are loaded by now. Walking their millions of objects at each collection slows every compiler."""
    gc.freeze()


@pytest.fixture(params=["numpy", "torch", "jax", "tensorflow"])
def framework(request):
    """Each framework in turn; `framework.from_numpy` makes its arrays."""
    return framework_named(request.param)
