"""Real gloo processes on loopback, whose shards go to the GPU engine. The checks are in shard_ranks.py."""

import pytest
import torch
import torch.distributed as dist
from gpu.shard_ranks import SIZE, no_reading
from scale.processes import no_pickling, run_python


def test_each_rank_gets_the_unsharded_bits(tmp_path):
    status, output = run_python("-m", "gpu.shard_ranks", tmp_path)
    assert status == 0, output
    assert output.count("passed every check") == SIZE


def test_the_checks_would_notice():
    with pytest.raises(AssertionError, match="read back"), no_reading():
        bool(torch.ones(1))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with pytest.raises(AssertionError, match="pickled"), no_pickling():
            dist.all_gather_object([None], 1)
    finally:
        dist.destroy_process_group()
