"""The exact all-reduce beside gloo's, and Dask reductions beside Dask's own. Everything stays on loopback."""

import os
import sys
import tempfile
import tracemalloc
from contextlib import redirect_stdout
from datetime import timedelta

from harness import heading, row, use_threads

use_threads(1)

import numpy as np  # noqa: E402

import lastbit as lb  # noqa: E402

RANKS = 2


def all_reduce_rank(rank, store):
    import torch
    import torch.distributed as dist

    import lastbit.torch as lt

    dist.init_process_group(
        "gloo", store=dist.FileStore(store, RANKS), world_size=RANKS, rank=rank, timeout=timedelta(seconds=120)
    )
    with redirect_stdout(sys.stdout if rank == 0 else None):
        heading(f"All-reduce: {RANKS} ranks on loopback, one thread each")
        for power, dtype, op, target in (
            (24, torch.float32, "sum", 2),
            (24, torch.float32, "mean", None),
            (24, torch.bfloat16, "sum", 2),
            (10, torch.float32, "sum", None),
        ):
            # Both work in place, so each round starts from a copy. Identical inputs would never need rounding.
            start = torch.randn(1 << power, generator=torch.Generator().manual_seed(rank)).to(dtype)
            ours, theirs = ([start.clone() for _ in range(6)] for _ in range(2))
            row(
                f"{op} of 2^{power} {str(dtype).removeprefix('torch.')}",
                lambda ours=ours, op=op: lt.all_reduce(ours.pop(0), op),
                "gloo's sum",
                lambda theirs=theirs: dist.all_reduce(theirs.pop(0)),
                target,
                rounds=5,
            )
        heading("Joining exact gradients: 2^24 weights in 32 tensors")
        for dtype, passes, op in (
            (torch.bfloat16, 3, "sum"),
            (torch.bfloat16, 3, "mean"),
            (torch.bfloat16, 1, "sum"),
            (torch.float32, 3, "sum"),
        ):
            torch.manual_seed(rank)
            terms, ours = torch.randn(passes, 32, 1 << 19).to(dtype), []
            for _ in range(6):
                weights = [torch.empty_like(x, requires_grad=True) for x in terms[0]]
                ours.append(lt.exact_gradients(weights))
                for term in terms:
                    torch.autograd.backward(weights, list(term.clone()))
            turns, theirs = iter(ours), [terms[0].clone() for _ in range(6)]
            row(
                f"{op} of {str(dtype).removeprefix('torch.')}, after {passes} pass{'es' * (passes > 1)}",
                lambda turns=turns, op=op: next(turns).all_reduce(op),
                "gloo's sum of one tensor",
                lambda theirs=theirs: dist.all_reduce(theirs.pop(0)),
                4,
                rounds=5,
            )
    dist.destroy_process_group()


def all_reduce():
    import torch.multiprocessing

    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(all_reduce_rank, (os.path.join(folder, "store"),), RANKS)


def peak_bytes(lazy):
    tracemalloc.start()
    lazy.compute()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def chunked():
    import dask
    import dask.array as da

    dask.config.set(scheduler="threads", num_workers=2)
    random = np.random.default_rng(0)
    single = da.from_array(random.standard_normal((8192, 8192), np.float32), (1024, 4096), name=False)
    double = da.from_array(random.standard_normal((4096, 8192)), (512, 4096), name=False)
    heading("Dask: 256 MiB in memory, in 16 chunks, on 2 threads")
    for name, ours, theirs, target in (
        ("float32 sum", lb.sum(single), single.sum(), 1.5),
        ("float64 sum", lb.sum(double), double.sum(), 1.5),
        ("float32 sum along axis 0", lb.sum(single, 0), single.sum(0), None),
        ("float32 variance", lb.var(single), single.var(), None),
        ("float32 norm", lb.norm(single), da.linalg.norm(single), None),
        ("stochastic cast to bfloat16", lb.stochastic_cast(single, "bfloat16", 0), single.astype("bfloat16"), None),
    ):
        row(name, ours.compute, "Dask's", theirs.compute, target, rounds=5)

    large = da.random.default_rng(0).random(1 << 28, np.float32, chunks=1 << 22)
    mine, theirs = (peak_bytes(lazy) / 2**20 for lazy in (lb.sum(large), large.sum()))
    name = "peak memory, summing 1 GiB made in 16 MiB chunks"
    print(f"| {name} | {mine:.0f} MiB | Dask's {theirs:.0f} MiB | {mine / theirs:.2f} | |")


if __name__ == "__main__":
    for job in (all_reduce, chunked):
        if job.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            job()
