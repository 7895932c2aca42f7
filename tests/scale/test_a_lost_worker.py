"""A real cluster on loopback gives the in-memory bits, though a worker dies with results in its memory."""

import os
import time

import dask.array as da
from distributed import Client, Event, LocalCluster, wait
from oracles.bits import assert_same_bits
from scale.samples import awkward

import lastbit as lb


def test_results_survive():
    def held_up(chunk, block_id=None):
        if block_id == (0, 0):
            assert Event("worker lost").wait(120)
        return chunk

    x = awkward((64, 48), "float32", 1)
    lazy = da.from_array(x, (7, 20)).map_blocks(held_up, meta=x[:0, :0])

    def jobs(x):
        return [lb.sum(x), lb.std(x, 0), lb.stochastic_cast(x, "bfloat16", 3)]

    expected = jobs(x)
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with LocalCluster(n_workers=2, threads_per_worker=2, **options) as cluster, Client(cluster, timeout=60) as client:
        futures = client.compute(jobs(lazy))
        deadline, holders = time.monotonic() + 120, []
        while not holders:
            assert time.monotonic() < deadline
            time.sleep(0.1)
            holders = [worker for worker, keys in client.has_what().items() if "lastbit-sum" in str(keys)]
        assert not any(future.done() for future in futures)
        os.kill(client.run(os.getpid, workers=holders[:1])[holders[0]], 9)
        Event("worker lost").set()
        wait(futures, timeout=180)
        assert holders[0] not in client.nthreads()
        for future, value in zip(futures, expected, strict=True):
            assert_same_bits(future.result(), value)
