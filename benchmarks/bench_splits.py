"""`split="any"` beside `split="fixed"`, on one thread. It needs transformers and SmolLM2-135M.

python benchmarks/bench_splits.py [DTYPE...] [--micro-batches 8] [--ranks 2]
"""

import argparse
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

from harness import use_threads

use_threads(1)

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from transformers import AutoModelForCausalLM, AutoTokenizer  # noqa: E402

import lastbit.torch as lt  # noqa: E402

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH = 256


def extra_bytes(gradients):
    """What the sums hold beside `.grad`."""
    first = next(iter(gradients._accumulators.values()))
    return first.budget.taken if first.split == "any" else 0


def step(model, optimizer, batches, split, ranks):
    """Its processor time, the most bytes that the sums held, and the bytes that this rank sent."""
    gradients = lt.exact_gradients(model.parameters(), split=split)
    start = time.process_time()
    most = 0
    sent = []

    def send(messages, original=dist.batch_isend_irecv):
        sent.extend(each.tensor.nbytes for each in messages if each.op is dist.isend)
        return original(messages)

    with lt.reproducible(), mock.patch.object(dist, "batch_isend_irecv", send):
        for tokens in batches:
            (model(tokens, labels=tokens).loss / len(batches)).backward()
            most = max(most, extra_bytes(gradients))
        if ranks > 1:
            gradients.all_reduce()
        optimizer.step()
        optimizer.zero_grad()
    taken = time.process_time() - start
    gradients.remove()
    return taken, most, sum(sent)


def run(rank, options, store):
    dist.init_process_group("gloo", init_method=store.as_uri(), world_size=options.ranks, rank=rank)
    text = AutoTokenizer.from_pretrained(NAME)(" ".join(topics.values())[:200_000], return_tensors="pt").input_ids
    batches = text.split(LENGTH, 1)[: options.micro_batches][rank :: options.ranks]
    for dtype in options.dtypes:
        model = AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype, use_cache=False)
        optimizer = lt.AdamW(model.parameters(), lr=0, seed=0)
        weights = sum(x.numel() for x in model.parameters())
        for split in ("fixed", "any"):  # which loads the kernels
            step(model, optimizer, [batches[0][:, :16]] * 2, split, 1)
        fixed, _, fixed_sent = step(model, optimizer, batches, "fixed", options.ranks)
        ours, most, sent = step(model, optimizer, batches, "any", options.ranks)
        if rank == 0:
            times = f"{ours:.1f} s | {fixed:.1f} s | {ours / fixed:.2f}"
            print(f"| {dtype} | {times} | {most / weights:.1f} | {sent / weights:.1f} | {fixed_sent / weights:.1f} |")
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dtypes", nargs="*", default=["bfloat16", "float32"])
    parser.add_argument("--micro-batches", type=int, default=8, help=f"of {LENGTH} tokens, on all the ranks together")
    parser.add_argument("--ranks", type=int, default=1)
    options = parser.parse_args()
    print('| Weights | "any" | "fixed" | Ratio | Extra bytes a weight | Bytes sent a weight | With "fixed" |')
    print("|---|---|---|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, (options, Path(folder) / "store"), options.ranks)
