"""Train a small bfloat16 transformer to the same bits on any number of ranks. It runs on CPUs, over gloo.

    python examples/torchrun_exact.py
    torchrun --standalone --nproc-per-node 3 examples/torchrun_exact.py
    torchrun --standalone --nproc-per-node 2 examples/torchrun_exact.py --parallel ddp
    torchrun --standalone --nproc-per-node 3 examples/torchrun_exact.py --parallel fsdp

Each prints the same fingerprint, as does a run that stops early with --steps and --checkpoint, and is resumed on other
ranks or another CPU. With --stock, torch computes and accumulates as usual, and the fingerprints differ.
"""

import argparse
import os
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import lastbit as lb
import lastbit.torch as lt

MICRO_BATCHES, SEQUENCES, LENGTH = 6, 2, 12
TOKENS, WIDTH = 50, 32


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(TOKENS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, 0.1, "gelu", batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, TOKENS, bias=False)
        self.head.weight = self.tokens.weight
        for embedding in (self.tokens, self.places):
            nn.init.normal_(embedding.weight, std=0.1)

    def forward(self, tokens):
        x, future = self.tokens(tokens) + self.places.weight, torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)
        for layer in self.layers:
            x = layer(x, future, is_causal=True)
        return self.head(self.norm(x))


def loss_of(model, step, number):
    """One micro-batch's share of the step's loss. The seed decides its data and its dropout, on whichever rank."""
    torch.manual_seed(step * MICRO_BATCHES + number)
    text = (torch.randint(TOKENS, (SEQUENCES, 1)) + 7 * torch.arange(LENGTH + 1)) % TOKENS
    logits = model(text[:, :-1]).float()
    return nn.functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten()) / MICRO_BATCHES


def shard(model, ranks):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (ranks,))
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh)


def checkpoint(model, optimizer, step, folder, save):
    """Save, or load if there is anything to load. Returns the step."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    # The metadata is written last, so it marks a checkpoint as whole.
    if not (save or (saved := sorted(folder.glob("step-*/.metadata")))):
        return step
    weights, moments = get_state_dict(model, optimizer)
    state = {"model": weights, "optimizer": moments, "step": step}
    if save:
        dcp.save(state, checkpoint_id=folder / f"step-{step:08}")
    else:
        dcp.load(state, checkpoint_id=saved[-1].parent)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return state["step"]


def train(options, rank, ranks):
    torch.manual_seed(0)
    model = wrapped = Transformer().bfloat16()
    if options.parallel == "ddp":
        wrapped = nn.parallel.DistributedDataParallel(model)
    elif options.parallel == "fsdp":
        shard(model, ranks)
    optimizer = lt.AdamW(model.parameters(), lr=1e-2, seed=0)  # one seed for all ranks
    first = checkpoint(model, optimizer, 0, options.checkpoint, save=False) if options.checkpoint else 0

    if not options.stock:
        gradients = lt.exact_gradients(model.parameters())
        if options.parallel != "hand":
            gradients.attach(wrapped, op="sum")

    for step in range(first, options.steps):
        optimizer.zero_grad()
        numbers, losses = range(rank, MICRO_BATCHES, ranks), torch.zeros(MICRO_BATCHES)
        for number in numbers:
            with wrapped.no_sync() if options.parallel == "ddp" and number != numbers[-1] else nullcontext():
                loss = loss_of(wrapped, step, number)
                # Left to themselves, DDP and FSDP divide by the number of ranks.
                (loss * ranks if options.stock and options.parallel != "hand" else loss).backward()
            losses[number] = loss.detach()
        if options.parallel == "hand" and options.stock:
            for weights in model.parameters():
                weights.grad = torch.zeros_like(weights) if weights.grad is None else weights.grad
                dist.all_reduce(weights.grad)
        elif options.parallel == "hand":
            gradients.all_reduce()
        norm = lt.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        dist.all_reduce(losses)
        if rank == 0 and (step + 1) % 5 == 0:
            print(f"step {step + 1}: loss {losses.sum().item():.6f}, gradient norm {norm.item():.6f}")

    last = max(first, options.steps)
    if options.checkpoint and last > first:
        checkpoint(model, optimizer, last, options.checkpoint, save=True)
    fingerprint = lb.fingerprint(model)
    if rank == 0:
        print(f"fingerprint after step {last}: {fingerprint}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parallel", choices=["hand", "ddp", "fsdp"], default="hand", help="what joins the gradients")
    parser.add_argument("--steps", type=int, default=20, help="the step at which to stop")
    parser.add_argument("--checkpoint", type=Path, help="a folder to save to, and to resume from")
    parser.add_argument("--stock", action="store_true", help="use neither reproducible() nor exact_gradients")
    parser.add_argument("--init-method", default="env://", help="how ranks find each other")
    options = parser.parse_args()

    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if options.parallel == "ddp" and ranks > MICRO_BATCHES:
        parser.error(f"DDP needs a pass on every rank, so use at most {MICRO_BATCHES} ranks")
    if options.parallel == "fsdp" and MICRO_BATCHES % ranks:
        parser.error(f"FSDP needs as many passes on each rank, so use a number of ranks that divides {MICRO_BATCHES}")
    meeting = {"init_method": options.init_method} if ranks > 1 else {"store": dist.HashStore()}
    dist.init_process_group("gloo", timeout=timedelta(minutes=5), world_size=ranks, rank=rank, **meeting)
    with nullcontext() if options.stock else lt.reproducible():
        train(options, rank, ranks)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
