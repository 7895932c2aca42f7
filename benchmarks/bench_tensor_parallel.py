"""Tensor parallelism in the mode, beside torch's own rules for DTensors in the mode, which round each rank's part.

Two ranks on loopback, one thread each. Pass "float32" for that dtype. The traffic is read from Linux's /proc.
"""

import os
import sys
import tempfile
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from unittest import mock

from harness import heading, row, use_threads, wanted

use_threads(1)

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from torch.distributed.device_mesh import init_device_mesh  # noqa: E402
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module  # noqa: E402
from transformers import LlamaConfig, LlamaForCausalLM  # noqa: E402

import lastbit.torch as lt  # noqa: E402

RANKS = 2
CONFIG = LlamaConfig(
    hidden_size=768,
    intermediate_size=2048,
    num_hidden_layers=2,
    num_attention_heads=12,
    num_key_value_heads=4,
    vocab_size=512,
)
PLAN = {f"model.layers.*.self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
PLAN |= {f"model.layers.*.mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")}
PLAN |= {f"model.layers.*.{name}_proj": RowwiseParallel() for name in ("self_attn.o", "mlp.down")}


def with_torchs_rules(job):
    with mock.patch("lastbit._torch.mode.sharded.TYPES", frozenset()):
        job()


def bytes_sent(job):
    def so_far():
        return int(Path("/proc/self/io").read_text().split("wchar:")[1].split()[0])

    before = so_far()
    job()
    dist.barrier()
    return so_far() - before


def measure(rank, store, dtype):
    dist.init_process_group("gloo", store=dist.FileStore(store, RANKS), world_size=RANKS, rank=rank)
    torch.manual_seed(0)
    model = parallelize_module(LlamaForCausalLM(CONFIG).to(dtype), init_device_mesh("cpu", (RANKS,)), PLAN)
    optimizer = torch.optim.AdamW(model.parameters())

    def step(ids):
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    jobs = {f"A step on {n} tokens": partial(step, torch.randint(512, (n // 256, 256))) for n in (256, 1024)}
    jobs["One token, with no gradients"] = partial(torch.no_grad()(model.forward), torch.tensor([[1]]))
    with lt.reproducible(), redirect_stdout(sys.stdout if rank == 0 else None):
        heading(f"Two layers of a Llama of width 768, in {dtype}")
        for name, job in jobs.items():
            target = 1.5 if "step" in name else None
            row(name, job, "torch's rules", partial(with_torchs_rules, job), target, rounds=3)
        for name, job in jobs.items() if sys.platform == "linux" and wanted("traffic") else ():
            ours, theirs = bytes_sent(job), bytes_sent(partial(with_torchs_rules, job))
            print(
                f"| {name}: sent by each rank | {ours / 1e6:.2f} MB | {theirs / 1e6:.2f} MB | {ours / theirs:.2f} | |"
            )
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    with tempfile.TemporaryDirectory() as folder:
        given = f"{folder}/store", torch.float32 if "float32" in sys.argv else torch.bfloat16
        torch.multiprocessing.start_processes(measure, given, RANKS, start_method="fork")
