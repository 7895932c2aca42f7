"""What each rank of a group checks, of any size and with any backend: that its sums are the exact ones.

python -m gpu.group_ranks FOLDER DEVICE BACKEND RANKS
"""

import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from scale.gradient_ranks import Model, assert_totals, same, sharded, terms_of
from scale.terms import awkward_terms, exactly
from torch.nn.parallel import DistributedDataParallel

import lastbit.torch as lt

MICRO_BATCHES = 3


def collectives(rank, ranks, device):
    for dtype in (torch.float32, torch.bfloat16):
        every = awkward_terms(ranks, 264, dtype)
        mine = every[rank].to(device).clone
        same(lt.all_reduce(mine(), "mean"), exactly(every, ranks))
        with lt.reproducible():
            dist.all_reduce(whole := mine())
            dist.reduce_scatter_tensor(part := torch.empty_like(whole.chunk(ranks)[rank]), mine())
            dist.all_gather_into_tensor(gathered := torch.empty_like(whole), part)
        same(whole, exactly(every))
        same(gathered, exactly(every))


def gradients(rank, ranks, device):
    terms = terms_of(MICRO_BATCHES * ranks)
    for model in (DistributedDataParallel(Model().to(device)), sharded(dist.init_device_mesh(device, (ranks,)))):
        lt.exact_gradients(model.parameters()).attach(model, "mean")
        with lt.reproducible():
            for turn in range(MICRO_BATCHES):
                model([stack[rank + turn * ranks].to(device) for stack in terms]).backward()
        assert_totals(model, terms, ranks)


def run(rank, folder, device, backend, ranks):
    torch.set_num_threads(1)
    if device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    store = dist.FileStore(f"{folder}/store", ranks)
    dist.init_process_group(backend, store=store, world_size=ranks, rank=rank, timeout=timedelta(seconds=300))
    collectives(rank, ranks, device)
    gradients(rank, ranks, device)
    dist.barrier()
    print(f"rank {rank} passed every check", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    *settings, count = sys.argv[1:]
    torch.multiprocessing.start_processes(run, (*settings, int(count)), nprocs=int(count), start_method="fork")
