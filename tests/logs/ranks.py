"""Two ranks log each of some changes to a training, under DDP, FSDP2 and tensor parallelism. Labels are model-labelled.

python -m logs.ranks FOLDER
"""

import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from logs.labels import Label, logged
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import lastbit.torch

# Each has the rank at which it begins.
PARTINGS = {
    "ddp: one rank's data": (1, Label(1, "forward", "input")),
    "ddp: one rank's loss": (1, Label(1, "weigh", "program")),
    "ddp: one rank's rate": (1, Label(0, "step", "program")),
    "exact ddp: one rank's data": (1, Label(1, "forward", "input")),
    "stock ddp: one rank's data": (1, Label(1, "forward", "input")),
    "fsdp: one rank's data": (1, Label(1, "forward", "input")),
    "fsdp: one rank's rate": (1, Label(0, "step", "program")),
    "tensors: one rank's rate": (1, Label(0, "step", "program")),
}
HARMLESS = [
    "ddp: buckets as views",
    "ddp: rank 1 builds from another seed",
    "ddp: rank 0 prints",
    "exact ddp: again",
    "stock ddp: again",
    "fsdp: kept gathered",
    "stock fsdp: again",
    "tensors: again",
]


def train(name):
    kind, _, change = name.partition(": ")
    rank = dist.get_rank()
    torch.manual_seed(rank * (change == "rank 1 builds from another seed"))
    model = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 3))
    if kind.endswith("ddp"):
        model = DistributedDataParallel(model, gradient_as_bucket_view=change == "buckets as views")
    elif kind.endswith("fsdp"):
        for part in (model[0], model[2], model):
            fully_shard(part, mesh=init_device_mesh("cpu", (2,)), reshard_after_forward=change != "kept gathered")
    else:
        parallelize_module(model, init_device_mesh("cpu", (2,)), {"0": ColwiseParallel(), "2": RowwiseParallel()})
    if kind == "exact ddp":
        lastbit.torch.exact_gradients(model.parameters()).attach(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1 + 0.1 * rank * (change == "one rank's rate"))
    data = np.random.default_rng(rank * (kind != "tensors")).standard_normal((3, 4, 5), np.float32)
    data[1, 0, 0] += rank * (change == "one rank's data")
    for step in range(3):
        loss = model(torch.from_numpy(data[step])).square().mean()  # @forward
        loss = loss * (2 if change == "one rank's loss" and rank and step else 1)  # @weigh
        loss.backward()
        if change == "rank 0 prints" and not rank:
            [x.grad.norm().item() for x in model.parameters()]
        optimizer.step()  # @step
        optimizer.zero_grad()


def baseline(name):
    return f"{name.partition(': ')[0]}: nothing"


def _work(rank, folder):
    dist.init_process_group("gloo", f"file://{folder / 'store'}", rank=rank, world_size=2)
    names = [*PARTINGS, *HARMLESS]
    for name in dict.fromkeys([*map(baseline, names), *names]):
        logged(folder / name, train, name, mode=not name.startswith("stock"))
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(_work, (Path(sys.argv[1]),), 2, start_method="fork")
