import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import lastbit as lb
from lastbit._operations.reductions import Reduce


@pytest.fixture
def sharded(gpu, monkeypatch):
    """One rank of two, whose partner adds nothing to any sum."""
    monkeypatch.setattr("lastbit._frameworks.torch.dtensor_operations._pool", lambda share, mesh, dimensions: share())
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    mesh = init_device_mesh(gpu.device, (2,))
    yield lambda x: DTensor.from_local(gpu.move(x), mesh, [Shard(0)])
    dist.destroy_process_group()


@pytest.mark.parametrize("scale", [1, 0, 2.0**-130, 2.0**100])
def test_global_norm_copies_no_shard(gpu, sharded, monkeypatch, scale):
    tensors = [torch.linspace(-3, 5, size).bfloat16() * scale for size in (64, 8)]
    expected = lb.global_norm(tensors, dtype="float32")
    monkeypatch.delattr(Reduce, "partial")
    with gpu.engine():
        gpu.same(lb.global_norm(list(map(sharded, tensors)), dtype="float32").to_local(), expected)


@pytest.mark.parametrize(("tip", "expected"), [(0, 256), (2.0**-100, 258), (torch.inf, torch.inf)])
def test_the_host_settles_what_the_rough_norm_cannot(gpu, sharded, tip, expected):
    # 257 lies halfway between bfloat16 values.
    x = sharded(torch.tensor([255, 32, tip], dtype=torch.bfloat16))
    with gpu.engine(warns="ignore"):
        assert lb.global_norm([x]).to_local().item() == expected
