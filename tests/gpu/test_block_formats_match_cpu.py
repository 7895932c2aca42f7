import re
from functools import partial

import numpy as np
import pytest
import torch
from oracles import blocks, stream
from sampling import one_in

import lastbit as lb

STOCHASTIC = {"rounding": "stochastic", "seed": 2**40 + 3}


def sample(dtype, shape):
    x = blocks.sample(dtype, shape)
    return torch.from_numpy(x.view(f"i{x.itemsize}")).view(getattr(torch, dtype))


def joined(x, name, **options):
    return torch.cat([part.flatten() for part in lb.quantize(x, name, return_parts=True, **options)])


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        ("mxfp8_e4m3", "bfloat16", {"axis": 0}),
        ("mxfp8_e5m2", "float16", {"scale": "up", "rounding": "to_odd"}),
        ("mxfp6_e2m3", "float32", {"block": (3, 5), **STOCHASTIC, "scale": "standard", "alg": "threefry"}),
        ("mxfp6_e3m2", "float64", {"block": 40}),
        ("mxfp4", "float32", {"scale": "up", **STOCHASTIC, "offset": 2**32 - 16}),
        ("mxint8", "float32", {"block": 7, **STOCHASTIC, "random_bits": 20}),
        ("nvfp4", "float32", {"tensor_scale": 0.3, **STOCHASTIC, "scale": "standard", "offset": 3}),
        ("nvfp4", "float16", {"tensor_scale": "auto", "block": (16, 16)}),
        ("nvfp4", "bfloat16", {"tensor_scale": "auto", "scale": "up", **STOCHASTIC}),
        ("nvfp4", "float64", {"tensor_scale": 1e-42, "scale": "up", "saturate": True, **STOCHASTIC}),
    ],
)
def test_formats_and_options(gpu, name, dtype, options):
    gpu.agrees(partial(lb.quantize, format=name, **options), sample(dtype, (gpu.size(7, 4099), 48)))


@pytest.mark.parametrize("name", ["mxint8", "nvfp4"])
def test_parts(gpu, name):
    gpu.agrees(partial(joined, name=name, block=(4, 8)), sample("bfloat16", (2, 7, 20)))


@pytest.mark.parametrize("view", [lambda x: x.T, lambda x: x.flatten()[1:33], lambda x: x[:0], lambda x: x[:1, :1]])
def test_layouts(gpu, view):
    gpu.agrees(partial(joined, name="nvfp4", tensor_scale="auto"), view(sample("float32", (7, 8))))


@pytest.mark.parametrize("place", [0, -1])
def test_the_tensor_scale_of_several_spans(gpu, place):
    from lastbit._frameworks.torch import dispatch
    from lastbit._operations.blocks import TensorScale

    x = torch.ones(2, 2**14 + 5)
    x[0, place], x[1, 3], x[1, -2] = -2688, torch.inf, 5376
    assert gpu.agrees(lambda x: dispatch.run(TensorScale("float32", "float32", "nvfp4", 1), [x]), x).tolist() == [1, 2]


def test_each_member_of_a_batch_has_its_own_seed_and_scale(gpu):
    def rounded(x, seed):
        return lb.quantize(x, "nvfp4", rounding="stochastic", seed=seed, tensor_scale="auto")

    gpu.agrees(torch.func.vmap(rounded), sample("float32", (4, 16)), torch.tensor([4, 5, 2**40, 0]))


@pytest.mark.parametrize("scale", ["standard", "up"])
def test_later_digits_settle_ties(gpu, scale):
    first = np.array([stream.digit("philox", 9, 16 * i + 1, 0) for i in range(16)])
    x = torch.zeros(16, 16)
    x[:, 0], x[:, 1] = 6 * 1.37, torch.tensor((first + 0.5) / 65536 * 0.5 * 1.375)
    result = gpu.agrees(lambda x: lb.quantize(x, "nvfp4", rounding="stochastic", seed=9, scale=scale), x)
    assert 0 < result[:, 1].count_nonzero() < 16


def test_a_bad_tensor_scale_on_the_device_gives_nan(gpu):
    with gpu.engine():
        for scale in (0.0, -1.0, torch.inf):
            x, scale = gpu.move(torch.ones(8)), gpu.move(torch.tensor(scale))
            assert lb.quantize(x, "nvfp4", tensor_scale=scale).isnan().all()


@pytest.mark.parametrize(
    "options",
    one_in(4, [{"scale": "up", **STOCHASTIC}, {"block": (16, 16)}, {"axis": 0}, {"block": 5, **STOCHASTIC}]),
)
def test_the_kernels_compile_to_strict_code(gpu, monkeypatch, options):
    from triton.backends.compiler import GPUTarget

    from lastbit._frameworks.torch import gpu_queue

    kernels = []
    with gpu.engine(), monkeypatch.context() as patch:
        patch.setattr(gpu_queue.Queue, "launch", lambda queue, kernel, *words: kernels.append(kernel))
        lb.quantize(torch.ones(256, 128, device=gpu.device), "nvfp4", tensor_scale="auto", **options)
    code = "".join(kernel.compile(GPUTarget("cuda", 90, 32)).asm["ptx"] for kernel in kernels)
    assert len(kernels) == 4
    assert "div.rn.f64" in code
    assert "st.global.v4" in code or options["block"] == 5
    assert not re.findall(r"\S*\.(?:approx|ftz)\b\S*|\bdiv\.full\S*", code)
