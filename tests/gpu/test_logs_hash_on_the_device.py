import numpy as np
import pytest
import torch
from logs import labels
from oracles.digests import words_of

from lastbit._engines.gpu import digests
from lastbit._torch.logs import hashing
from lastbit.torch import log_operators


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.bool]
)
def test_a_hash_is_the_cpus(gpu, dtype, monkeypatch):
    monkeypatch.setattr(digests, "_MOST_PROGRAMS", 2)
    whole = (torch.randn(7, 23, 31) * 9).to(dtype)
    whole[0, 0, :3] = torch.tensor([-torch.nan, 1e-7, -0.0]).to(dtype) if dtype.is_floating_point else 0
    for x in (whole, whole[1:, ::2].permute(2, 0, 1)):
        layout = hashing.layout_of(x.dtype, x.shape, x.stride())
        with gpu.engine():
            found = hashing.fetch([layout.on_gpu(gpu.move(x), True)])
        assert (np.frombuffer(found, np.uint64)[:3] % 2**32).tolist() == words_of(x)
        np.testing.assert_allclose(np.frombuffer(found)[3:], np.frombuffer(layout.on_cpu(x, True))[3:], 1e-9)


def test_another_device_is_no_difference_and_no_operator_waits(gpu, tmp_path, monkeypatch):
    def program(x):
        (x.to(x.device, copy=True).T * 2).flip(0).relu()

    x = torch.randn(5, 3)
    labels.logged(tmp_path / "cpu", program, x, mode=False)
    if not gpu.real:
        monkeypatch.setattr(hashing.Layout, "digest", hashing.Layout.on_gpu)
    x = gpu.move(x)
    with gpu.engine(), log_operators(tmp_path / "gpu"), gpu.never_waiting():
        program(x)
    assert len(gpu.launches) == 8
    report = labels.diff(tmp_path / "cpu", tmp_path / "gpu")
    assert (report["first"], report["ranks"][0]["agreeing"]) == (None, 4)


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_the_kernel_compiles_for_a_card(dtype):
    from triton.backends.compiler import GPUTarget

    ptx = digests._hasher(dtype, True, 2).compile(GPUTarget("cuda", 90, 32)).asm["ptx"]
    assert "add.u64" in ptx and "add.f64" in ptx and ".ftz" not in ptx
