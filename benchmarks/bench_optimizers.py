"""The fused optimizers beside torch's, torchao's and optimi's, on one thread."""

from harness import heading, row, use_threads

use_threads(1)

import optimi  # noqa: E402
import torch  # noqa: E402
from torchao.optim import AdamW8bit, _AdamW  # noqa: E402

import lastbit.torch  # noqa: E402

LARGE = [(1 << 12, 1 << 12)]
# A transformer's mix: half of the tensors are biases and gains.
MIXED = [(256, 256), (256,), (1024, 256), (1024,), (64, 48), (10,)] * 50
SMALL = [(64,)] * 1000
CONVOLUTIONS = [(256, 256, 3, 3)] * 8


def stepper(optimizer, shapes, dtype=torch.bfloat16, layout=torch.contiguous_format, **arguments):
    generator = torch.Generator().manual_seed(0)

    def normal(shape):
        return torch.randn(shape, generator=generator).to(dtype, memory_format=layout)

    weights = [normal(shape).requires_grad_() for shape in shapes]
    for x in weights:
        x.grad = normal(x.shape)
    return optimizer(weights, lr=1e-3, **arguments).step


def main():
    ours, theirs = lastbit.torch.AdamW, torch.optim.AdamW
    heading("AdamW's step, one thread")
    large, fused = stepper(ours, LARGE), stepper(theirs, LARGE, fused=True)
    fused32 = stepper(theirs, LARGE, torch.float32, fused=True)
    name = "2²⁴ bfloat16 weights"
    row(name, large, "torch fused", fused, 1.0)
    row(name, large, "torch fused, float32", fused32)
    row("300 bfloat16 tensors", stepper(ours, MIXED), "torch fused", stepper(theirs, MIXED, fused=True), 1.5)
    small = stepper(ours, SMALL), "torch fused", stepper(theirs, SMALL, fused=True)
    row("1,000 bfloat16 tensors of 64", *small, 1.0, rounds=30)
    eight_bits = stepper(ours, LARGE, state_dtype="8bit")
    row(f"{name}, 8-bit state", eight_bits, "torch fused", fused, 1.5)
    row(f"{name}, 8-bit state", eight_bits, "torch fused, float32", fused32)
    row(f"{name}, 8-bit state", eight_bits, "torchao 8-bit", stepper(AdamW8bit, LARGE), rounds=3)
    row(f"{name}, Kahan", stepper(ours, LARGE, rounding="kahan"), "optimi", stepper(optimi.AdamW, LARGE), rounds=3)
    row("2²⁴ float32 weights", stepper(ours, LARGE, torch.float32), "torch fused", fused32)
    half = torch.float16
    halves = stepper(ours, LARGE, half), "torch fused", stepper(theirs, LARGE, half, fused=True)
    row("2²⁴ float16 weights", *halves, 1.5)
    last = {"shapes": CONVOLUTIONS, "layout": torch.channels_last}
    row("bfloat16, channels last", stepper(ours, **last), "torch fused", stepper(theirs, **last, fused=True))
    row(name, large, "torchao stochastic", stepper(_AdamW, LARGE, bf16_stochastic_round=True), rounds=3)


if __name__ == "__main__":
    main()
