"""Train a small bfloat16 Llama to the same bits, however the work is split. It runs on CPUs, over gloo.

    python examples/torchrun_any_split.py --sizes 1
    python examples/torchrun_any_split.py --sizes 12
    python examples/torchrun_any_split.py --sizes 5 4 3
    torchrun --standalone --nproc-per-node 3 examples/torchrun_any_split.py --parallel ddp
    torchrun --standalone --nproc-per-node 2 examples/torchrun_any_split.py --parallel fsdp
    torchrun --standalone --nproc-per-node 2 examples/torchrun_any_split.py --tensor-ranks 2
    torchrun --standalone --nproc-per-node 4 examples/torchrun_any_split.py --tensor-ranks 2 --parallel fsdp

Each prints the same fingerprint. So any difference is a bug: --mean-of-means makes the classic one, and then the
fingerprint depends on --sizes.
"""

import argparse
import os
from contextlib import nullcontext
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import LlamaConfig, LlamaForCausalLM

import lastbit as lb
import lastbit.torch as lt

SEQUENCES = 12
TOKENS = 64
PADDING = -100


def build(options, mesh):
    torch.manual_seed(0)
    sizes = {"vocab_size": TOKENS, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(**sizes, **heads, tie_word_embeddings=True, use_cache=False)).bfloat16()
    if options.tensor_ranks > 1:
        plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
        plan |= {f"mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")}
        plan |= {name: RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
        for layer in model.model.layers:
            parallelize_module(layer, mesh["tensor"], plan)
    if options.parallel == "fsdp":
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh["data"])
    return model


def sequences_of(step):
    """Each counts up in sevens, from its own start and to its own length."""
    torch.manual_seed(step)
    starts = torch.randint(TOKENS, (SEQUENCES,))
    lengths = torch.randint(3, 18, (SEQUENCES,))
    return [(start + 7 * torch.arange(length)) % TOKENS for start, length in zip(starts, lengths, strict=True)]


def micro_batches_of(sequences, sizes):
    batches = []
    while sequences:
        size = sizes[len(batches) % len(sizes)]
        batches.append(sequences[:size])
        sequences = sequences[size:]
    return batches


def summed_loss(model, sequences):
    """The micro-batch is padded to its own longest sequence."""
    text = nn.utils.rnn.pad_sequence(sequences, batch_first=True, padding_value=PADDING)
    inputs, targets = text[:, :-1], text[:, 1:]
    logits = model(inputs.clamp(min=0), attention_mask=targets != PADDING).logits.float()
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum", ignore_index=PADDING)


def count_targets(sequences):
    return sum(len(sequence) - 1 for sequence in sequences)


def train(options, mesh):
    data = mesh["data"]
    model = wrapped = build(options, mesh)
    if options.parallel == "ddp":
        wrapped = nn.parallel.DistributedDataParallel(model, process_group=data.get_group())
    optimizer = lt.AdamW(model.parameters(), lr=1e-2, seed=0)  # one seed for all ranks
    gradients = lt.exact_gradients(model.parameters(), split="any")
    if options.parallel != "hand":
        gradients.attach(wrapped, op="sum")

    for step in range(options.steps):
        optimizer.zero_grad()
        sequences = sequences_of(step)
        batches = micro_batches_of(sequences, options.sizes)
        own = batches[data.get_local_rank() :: data.size()]
        for batch in own:
            # Each token of the step must have the same weight. A mean of means favours those in small micro-batches.
            divisor = count_targets(batch) * len(batches) if options.mean_of_means else count_targets(sequences)
            with wrapped.no_sync() if options.parallel == "ddp" and batch is not own[-1] else nullcontext():
                (summed_loss(wrapped, batch) / divisor).backward()
        if options.parallel == "hand" and data.size() > 1:
            gradients.all_reduce(group=data.get_group())
        norm = lt.clip_grad_norm_(model.parameters(), 1.0).item()
        optimizer.step()
        if dist.get_rank() == 0 and (step + 1) % 5 == 0:
            print(f"step {step + 1}: gradient norm {norm:.6f}")

    fingerprint = lb.fingerprint(model)
    if dist.get_rank() == 0:
        print(f"fingerprint after step {options.steps}: {fingerprint}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", type=int, nargs="+", default=[2], help="the micro-batches' sizes, which repeat")
    parser.add_argument("--parallel", choices=["hand", "ddp", "fsdp"], default="hand", help="what joins the gradients")
    parser.add_argument("--tensor-ranks", type=int, choices=[1, 2], default=1, help="how many ranks share each layer")
    parser.add_argument("--mean-of-means", action="store_true", help="average the micro-batches' mean losses")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--init-method", default="env://", help="how ranks find each other")
    options = parser.parse_args()

    rank = int(os.environ.get("RANK", 0))
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    data_ranks, rest = divmod(ranks, options.tensor_ranks)
    if rest or min(options.sizes) < 1:
        parser.error("--tensor-ranks must divide the number of ranks, and each size must be positive")
    if options.parallel != "hand" and len(micro_batches_of(range(SEQUENCES), options.sizes)) % data_ranks:
        parser.error(f"with --parallel, choose sizes that give each of {data_ranks} ranks as many micro-batches")
    if options.parallel == "ddp" and options.tensor_ranks > 1:
        parser.error("DDP takes no tensor-parallel layers; use --parallel fsdp")
    meeting = {"init_method": options.init_method} if ranks > 1 else {"store": dist.HashStore()}
    dist.init_process_group("gloo", timeout=timedelta(minutes=5), world_size=ranks, rank=rank, **meeting)
    mesh = init_device_mesh("cpu", (data_ranks, options.tensor_ranks), mesh_dim_names=("data", "tensor"))
    with lt.reproducible():
        train(options, mesh)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
