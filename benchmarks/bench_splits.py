"""`split="any"` beside `split="fixed"`, on one thread. It needs transformers and SmolLM2-135M.

python benchmarks/bench_splits.py [DTYPE...] [--micro-batches 8] [--ranks 2]
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple
from unittest import mock

from harness import heading, record, use_threads

use_threads(1)

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from transformers import AutoModelForCausalLM, AutoTokenizer  # noqa: E402

import lastbit.torch as lt  # noqa: E402

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH = 256


class Step(NamedTuple):
    seconds: float  # of processor time
    peak: int  # the most bytes that the process has ever held
    sent: int


def step(model, optimizer, batches, split, ranks):
    gradients = lt.exact_gradients(model.parameters(), split=split)
    start = time.process_time()
    sent = []

    def send(messages, original=dist.batch_isend_irecv):
        sent.extend(each.tensor.nbytes for each in messages if each.op is dist.isend)
        return original(messages)

    with lt.reproducible(), mock.patch.object(dist, "batch_isend_irecv", send):
        for tokens in batches:
            (model(tokens, labels=tokens).loss / len(batches)).backward()
        if ranks > 1:
            gradients.all_reduce()
        optimizer.step()
        optimizer.zero_grad()
    seconds = time.process_time() - start
    gradients.remove()
    return Step(seconds, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, sum(sent))


def run(rank, options, dtype, store):
    dist.init_process_group("gloo", init_method=store.as_uri(), world_size=options.ranks, rank=rank)
    text = AutoTokenizer.from_pretrained(NAME)(" ".join(topics.values())[:200_000], return_tensors="pt").input_ids
    batches = text.split(LENGTH, 1)[: options.micro_batches][rank :: options.ranks]
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype, use_cache=False)
    optimizer = lt.AdamW(model.parameters(), lr=0, seed=0)
    weights = sum(x.numel() for x in model.parameters())
    for split in ("fixed", "any"):  # which loads the kernels
        step(model, optimizer, [batches[0][:, :16]] * 2, split, 1)
    fixed = step(model, optimizer, batches, "fixed", options.ranks)
    ours = step(model, optimizer, batches, "any", options.ranks)
    if rank == 0:
        record(str(dtype), ours.seconds, '`"fixed"`', fixed.seconds)
        times = f"{ours.seconds:.1f} s | {fixed.seconds:.1f} s | {ours.seconds / fixed.seconds:.2f}"
        sizes = " | ".join(f"{size / weights:.1f}" for size in (ours.peak - fixed.peak, ours.sent, fixed.sent))
        print(f"| {dtype} | {times} | {sizes} |", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dtypes", nargs="*", default=["bfloat16", "float32"])
    parser.add_argument("--micro-batches", type=int, default=8, help=f"of {LENGTH} tokens, on all the ranks together")
    parser.add_argument("--ranks", type=int, default=1)
    options = parser.parse_args()
    memory = "More bytes a weight, at the peak", "Bytes sent a weight", 'With "fixed"'
    heading("A training step", ("Weights", '"any"', '"fixed"', "Ratio", *memory))
    for dtype in options.dtypes:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(run, (options, dtype, Path(folder) / "store"), options.ranks)
