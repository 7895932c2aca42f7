"""Block formats beside each other and torchao's, their memory, and their two routes under JAX."""

import tracemalloc
from functools import partial

from harness import heading, row, use_threads

use_threads(1)

import jax  # noqa: E402
import numpy as np  # noqa: E402
import torch  # noqa: E402
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor  # noqa: E402

import lastbit as lb  # noqa: E402

x = np.random.default_rng(0).standard_normal((8192, 4096), np.float32)
tensor = torch.from_numpy(x)
STOCHASTIC = {"rounding": "stochastic", "seed": 0, "scale": "standard"}
TRAINING = {**STOCHASTIC, "scale": "up"}


def beside_mxfp4(label, values=x, tensor_scale=None, **options):
    nvfp4 = partial(lb.quantize, values, "nvfp4", tensor_scale=tensor_scale, **options)
    row(f"NVFP4, {label}", nvfp4, "MXFP4", partial(lb.quantize, values, "mxfp4", **options), 1.5)


heading("Block formats, 2²⁵ values")
beside_mxfp4("nearest")
beside_mxfp4("stochastic", **STOCHASTIC)
beside_mxfp4('`tensor_scale="auto"`', tensor_scale="auto")
beside_mxfp4('stochastic, `scale="up"`, `tensor_scale="auto"`', tensor_scale="auto", **TRAINING)
beside_mxfp4("toward zero", rounding="toward_zero")
beside_mxfp4("bfloat16", tensor.bfloat16())
beside_mxfp4("float64", x.astype(np.float64))
beside_mxfp4("`block=(16, 16)`", block=(16, 16))
beside_mxfp4("`axis=0`", axis=0)
beside_mxfp4("transposed", x.T)
row(
    "NVFP4",
    partial(lb.quantize, tensor, "nvfp4"),
    "torchao",
    lambda: NVFP4Tensor.to_nvfp4(tensor).dequantize(torch.float32),
    rounds=2,
)

tracemalloc.start()
lb.quantize(x, "nvfp4", tensor_scale="auto", **TRAINING)
print(
    f"\nNVFP4's peak memory, with its result, is {tracemalloc.get_traced_memory()[1] / x.nbytes:.2f} times its input."
)
tracemalloc.stop()

heading("NVFP4 in JAX on the CPU, 2²² values")
small, temporaries = jax.device_put(x[:1024]), {}
for label, options in {"nearest": {}, "stochastic": STOCHASTIC, 'stochastic, `scale="up"`': TRAINING}.items():
    plain = jax.jit(partial(lb.quantize, format="nvfp4", **options))
    exported = jax.jit(jax.export.export(plain)(small).call).lower(small).compile()
    jobs = [lambda job=job: job(small).block_until_ready() for job in (exported, plain)]
    row(f"exported, {label}", jobs[0], "`jit`", jobs[1], rounds=3)
    temporaries[label] = f"{exported.memory_analysis().temp_size_in_bytes / small.nbytes:.2f}"
print("\nThe exported code's temporaries, as multiples of its input:", temporaries)
