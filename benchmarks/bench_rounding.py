"""Casts and quantization beside ml_dtypes' and torchao's, and the time to start."""

import os
import subprocess
import sys
import tempfile
from functools import partial

from harness import heading, row, use_threads, wanted

use_threads(1)

import ml_dtypes  # noqa: E402
import numpy as np  # noqa: E402
import torch  # noqa: E402
from torchao.prototype.mx_formats.mx_tensor import MXTensor  # noqa: E402

import lastbit as lb  # noqa: E402

x = np.random.default_rng(0).standard_normal(2**25, np.float32)


def beside_astype(label, job, dtype, target=None, values=x, **timing):
    row(label, partial(job, values, dtype), "`astype`", partial(values.astype, dtype), target, **timing)


stochastic = partial(lb.stochastic_cast, seed=0)
heading("Rounding from float32")
beside_astype("stochastic, to bfloat16", stochastic, ml_dtypes.bfloat16, 1.0)
beside_astype("stochastic, to float8 e4m3fn", stochastic, ml_dtypes.float8_e4m3fn, 0.6)
for name, dtype in (("bfloat16", torch.bfloat16), ("float8 e4m3fn", torch.float8_e4m3fn)):
    source = torch.from_numpy(x)
    row(f"stochastic, to {name}", partial(stochastic, source, dtype), "`Tensor.to`", partial(source.to, dtype))
beside_astype("stochastic with Threefry, to bfloat16", partial(stochastic, alg="threefry"), ml_dtypes.bfloat16)
beside_astype("nearest, to bfloat16", lb.cast, ml_dtypes.bfloat16)
beside_astype("nearest, to float8 e4m3fn", lb.cast, ml_dtypes.float8_e4m3fn)
beside_astype(
    "stochastic, to bfloat16, ten times the size", stochastic, ml_dtypes.bfloat16, None, np.tile(x, 10), rounds=2
)
tensor = torch.from_numpy(x).reshape(-1, 4096)
row(
    "MXFP4 `quantize`",
    partial(lb.quantize, tensor, "mxfp4"),
    "torchao",
    lambda: MXTensor.to_mx(tensor, torch.float4_e2m1fn_x2, 32).dequantize(torch.float32),
    1 / 3,
    rounds=2,
)
use_threads(2)
beside_astype("stochastic, to bfloat16, two threads", stochastic, ml_dtypes.bfloat16)

START = """
import time
start = time.perf_counter()
import lastbit as lb
imported = time.perf_counter()
{}
print(f"import {{imported - start:.2f}} s, first call {{time.perf_counter() - imported:.1f}} s")
"""
if not wanted("start-up"):
    sys.exit()
print("\n### Start-up (targets: import 0.3 s, first call 5 s)\n")
for call in ("lb.sum([0.1] * 1000)", "lb.stochastic_cast([0.1], 'bfloat16', 0)"):
    with tempfile.TemporaryDirectory() as cache:
        for state in ("empty", "filled"):
            command, environment = [sys.executable, "-c", START.format(call)], os.environ | {"NUMBA_CACHE_DIR": cache}
            print(f"- `{call}`, cache {state}:", subprocess.check_output(command, env=environment, text=True), end="")
