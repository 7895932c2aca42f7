"""Real processes on loopback, whose shards go to the GPU engine. The checks are in shard_ranks.py and group_ranks.py.

NCCL needs a GPU for each rank. With fewer, the ranks use gloo.
"""

import pytest
import torch
import torch.distributed as dist
from gpu.shard_ranks import SIZE, no_reading
from scale.processes import no_pickling, run_python

NCCL_RANKS = min(torch.cuda.device_count(), 4) if dist.is_nccl_available() else 0


def assert_passes(module, ranks, *arguments):
    status, output = run_python("-m", module, *arguments, NCCL_SOCKET_IFNAME="lo")
    assert status == 0, output
    assert output.count("passed every check") == ranks


def test_each_rank_gets_the_unsharded_bits(tmp_path):
    assert_passes("gpu.shard_ranks", SIZE, tmp_path, "nccl" if NCCL_RANKS >= SIZE else "gloo")


def test_collectives_and_gradients_are_exact_even_on_one_gpu(tmp_path):
    device, backend, ranks = ("cuda", "nccl", NCCL_RANKS) if NCCL_RANKS else ("cpu", "gloo", 2)
    assert_passes("gpu.group_ranks", ranks, tmp_path, device, backend, ranks)


def test_the_checks_would_notice():
    with pytest.raises(AssertionError, match="read back"), no_reading():
        bool(torch.ones(1))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with pytest.raises(AssertionError, match="pickled"), no_pickling():
            dist.all_gather_object([None], 1)
    finally:
        dist.destroy_process_group()
