"""`exact_gradients` beside torch's own accumulation, on one thread. `real` needs transformers and SmolLM2-135M."""

import sys
import time
from pydoc_data.topics import topics

from harness import heading, row, use_threads, wanted

use_threads(1)

import torch  # noqa: E402

import lastbit.torch as lt  # noqa: E402


def kernels():
    """Each side is a whole `backward()` that brings one gradient, so the hooks count."""
    heading("Adding a micro-batch's gradient")
    for power, dtype, data, target in (
        *((24, dtype, "", 4) for dtype in (torch.bfloat16, torch.float16, torch.float32, torch.float64)),
        (20, torch.bfloat16, "", 4),
        (20, torch.float32, "", 4),
        (10, torch.bfloat16, "", None),
        (24, torch.bfloat16, "NaN", None),
        (20, torch.bfloat16, "all spilled", None),
    ):
        name = f"2^{power} {str(dtype).removeprefix('torch.')}" + f", {data}" * bool(data)
        if not wanted(name):
            continue
        terms = [torch.randn(1 << power).to(dtype) for _ in range(4)]
        if data:
            scales = [float("nan")] * 4 if data == "NaN" else [1, 1e-10, 1e10, 1e-20]
            terms = [term * scale for term, scale in zip(terms, scales, strict=True)]
        ours, theirs = (torch.zeros_like(terms[0], requires_grad=True) for _ in range(2))
        lt.exact_gradients([ours])

        def adder(weights, terms=terms):
            turns = iter(terms * 10_000)
            for term in terms:
                weights.backward(term)
            return lambda: weights.backward(next(turns))

        row(name, adder(ours), "torch's add_", adder(theirs), target, calls=1 if power > 20 or data else 10)


def real(count=16, length=128):
    """The model's own gradients go to two sets of stand-ins in turn, so that only the adding is timed."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    text = AutoTokenizer.from_pretrained(name)(" ".join(topics.values())[:40_000], return_tensors="pt").input_ids
    print(f"\n### SmolLM2-135M: {count} micro-batches of {length} tokens\n")
    print("| Gradients | Adding | torch's add_ | Ratio | Extra bytes a weight | Spilled | torch's error |")
    print("|---|---|---|---|---|---|---|")
    for dtype in (torch.bfloat16, torch.float32):
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        sides = [[torch.zeros_like(x, requires_grad=True) for x in model.parameters()] for _ in range(2)]
        gradients, times = lt.exact_gradients(sides[0]), ([], [])
        for tokens in text[:, : count * length].split(length, 1):
            terms = torch.autograd.grad(model(tokens, labels=tokens).loss, list(model.parameters()))
            for side, taken in zip(sides, times, strict=True):
                start = time.process_time()
                torch.autograd.backward(side, terms)
                taken.append(time.process_time() - start)
        ours, theirs = (sum(taken[1:]) / (count - 1) for taken in times)
        kept, size = [x._kept for x in gradients._accumulators.values()], model.num_parameters()
        extra = sum(x.nbytes for each in kept for x in (each.low, *(each.spill or ())))
        spilled = sum(len(each.spill.places) for each in kept if each.spill)
        exact, stock = (torch.cat([x.grad.flatten() for x in side]).float() for side in sides)
        error = ((stock - exact).square().sum() / exact.square().sum()).sqrt()
        print(
            f"| {str(dtype).removeprefix('torch.')} | {ours * 1e3:.0f} ms | {theirs * 1e3:.0f} ms "
            f"| {ours / theirs:.2f} | {extra / size:.2f} | {spilled / size:.4%} | {error:.1e} |",
            flush=True,
        )


if __name__ == "__main__":
    for job in (kernels, real):
        if job.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            job()
