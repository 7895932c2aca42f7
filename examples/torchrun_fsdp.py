"""Train a bfloat16 model under FSDP2, and resume it on another number of ranks. It runs on CPUs, over gloo.

    torchrun --standalone --nproc-per-node 2 examples/torchrun_fsdp.py --steps 20 --checkpoint run
    torchrun --standalone --nproc-per-node 3 examples/torchrun_fsdp.py --steps 40 --checkpoint run

How a batch is split changes its gradient's last bits. With --whole-batch every rank takes all of it, so the gradients
are equal, and the weights' digest is then the same on any number of ranks, resumed or not.
"""

import argparse
import hashlib
import os
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import lastbit.torch as lt

BATCH = 240


def build(ranks):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 100), torch.nn.Tanh(), torch.nn.Linear(100, 1)).bfloat16()
    mesh = init_device_mesh("cpu", (ranks,))
    fully_shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(reduce_dtype=torch.float32))
    return model, lt.AdamW(model.parameters(), lr=1e-2, seed=0)  # one seed for all ranks


def batch(step):
    x = torch.randn(BATCH, 16, generator=torch.Generator().manual_seed(step))
    return x.bfloat16(), x[:, :4].sum(1, keepdim=True).sin()


def snapshot(model, optimizer, step):
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "step": step}


def digest(model):
    whole = torch.cat([x.detach().full_tensor().flatten() for x in model.parameters()])
    return hashlib.sha256(whole.view(torch.uint8).numpy()).hexdigest()[:16]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=40, help="the step at which to stop")
    parser.add_argument("--checkpoint", type=Path, help="a folder to save to, and to resume from")
    parser.add_argument("--whole-batch", action="store_true", help="give every rank the whole batch")
    parser.add_argument("--init-method", default="env://", help="how ranks find each other")
    options = parser.parse_args()

    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    dist.init_process_group("gloo", options.init_method, timedelta(minutes=5), ranks, rank)
    model, optimizer = build(ranks)
    # The metadata is written last, so it marks a checkpoint as whole.
    step, saved = 0, sorted(options.checkpoint.glob("step-*/.metadata")) if options.checkpoint else []
    if saved:
        state = snapshot(model, optimizer, step)
        dcp.load(state, checkpoint_id=saved[-1].parent)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        step = state["step"]

    while step < options.steps:
        x, y = (whole if options.whole_batch else whole[rank::ranks] for whole in batch(step))
        loss = torch.nn.functional.mse_loss(model(x).float(), y)
        optimizer.zero_grad()
        loss.backward()
        norm = lt.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        step += 1
        if step % 10 == 0:
            mean = lt.all_reduce(loss.detach(), "mean")
            if rank == 0:
                print(f"step {step}: loss {mean.item():.6f}, gradient norm {norm.item():.6f}")

    if options.checkpoint:
        dcp.save(snapshot(model, optimizer, step), checkpoint_id=options.checkpoint / f"step-{step:08}")
    weights = digest(model)
    if rank == 0:
        print(f"weights after step {step}: {weights}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
