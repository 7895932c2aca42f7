"""bfloat16 products, beside lastbit's float32 ones and torch's. Any arguments choose the tables that they name.

The table "real" downloads SmolLM2-135M. For the route that a CPU with no bfloat16 instructions takes, pass "fma".
"""

import sys
from functools import partial
from pathlib import Path

from harness import best_times, heading, record, row, use_threads, wanted

use_threads(1)

import torch  # noqa: E402

import lastbit as lb  # noqa: E402
from lastbit._engines.cpu.products.chains import instructions  # noqa: E402

if "fma" in sys.argv:
    sys.argv.remove("fma")
    instructions.FASTEST = instructions.FMA
torch.manual_seed(0)
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def wide_heading(title):
    heading(title, ("Job", "lastbit", "Over lastbit's float32", "Over torch's bfloat16"))


def beside_both(name, x, y, rounds=7):
    if not wanted(name):
        return
    jobs = partial(lb.matmul, x, y), partial(lb.matmul, x.float(), y.float()), partial(torch.matmul, x, y)
    ours, wide, theirs = best_times(*jobs, rounds=rounds)
    record(name, ours, "torch", theirs)
    print(f"| {name} | {ours * 1e3:.1f} ms | {ours / wide:.2f} | {ours / theirs:.2f} |", flush=True)


def operands(m, k, n):
    """As `nn.Linear` has them."""
    return torch.randn(m, k).bfloat16(), torch.randn(n, k).bfloat16().T


def size_of(x, y):
    return f"{len(x):,} × {len(y):,} × {y.shape[1]:,}"


def normal():
    wide_heading("Normal values")
    for shape in ((16, 2048, 2048), (256, 576, 1536), (1024, 2048, 2048), (256, 4096, 4096)):
        pair = operands(*shape)
        beside_both(size_of(*pair), *pair, rounds=5)


def real():
    """The three products of some linear layers, in a training step on 256 tokens of English."""
    import transformers as hf

    model = hf.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    text = Path(__file__).parents[1].joinpath("LICENSE").read_text().split("Definitions.")[1]
    ids = hf.AutoTokenizer.from_pretrained(MODEL)(" ".join(text.split()), return_tensors="pt").input_ids[:, :256]
    names = [
        "model.layers.3.self_attn.q_proj",
        "model.layers.15.mlp.up_proj",
        "model.layers.28.mlp.down_proj",
        "lm_head",
    ]
    seen = {}

    def keep(layer, inputs, output):
        output.retain_grad()
        seen[layer] = inputs[0].detach()[0], output

    for name in names:
        model.get_submodule(name).register_forward_hook(keep)
    model(ids, labels=ids).loss.backward()

    wide_heading("SmolLM2-135M's operands")
    for name in names:
        layer = model.get_submodule(name)
        x, output = seen[layer]
        weight, gradient = layer.weight.detach(), output.grad[0]
        pairs = {"forward": (x, weight.T), "input's gradient": (gradient, weight), "weight's gradient": (gradient.T, x)}
        for role, pair in pairs.items():
            beside_both(
                f"`{name.split('.')[-1]}`, {role}, {size_of(*pair)}", *pair, rounds=2 if name == "lm_head" else 9
            )


def awkward():
    """The peer has one operand in float32, and so takes the float64 route at once."""
    heading("Awkward values, 512 × 768 × 768")
    x, y = operands(512, 768, 768)
    special, outliers, orthogonal = x.clone(), x.clone(), torch.linalg.qr(y.float())[0].bfloat16()
    special[::3, 5] = torch.nan
    special[1::3, 7] = torch.inf
    outliers[:, ::97] *= 1000
    kinds = {
        "subnormal": (x * 2.0**-128, y),
        "overflowing": (x * 2.0**124, y),
        "two rows in three with NaN or ∞": (special, y),
        "outliers of 1,000": (outliers, y),
        "whole numbers": ((x * 3).round(), (y * 3).round()),
        "98% zeros": [z * (torch.rand_like(z) < 0.02) for z in (x, y)],
        "`Q.T @ Q`": (orthogonal.T[:512], orthogonal),
        "halves that cancel": (torch.cat([x[:, :384], -x[:, :384]], 1), torch.cat([y[:384], y[:384]])),
    }
    for name, (a, b) in kinds.items():
        row(name, partial(lb.matmul, a, b), "float64 route", partial(lb.matmul, a.float(), b, dtype=b.dtype), 1.2)


def scale():
    wide_heading("Scale")
    beside_both("2,048³", *operands(2048, 2048, 2048), rounds=3)
    beside_both("4,416³, ten times the work", *operands(4416, 4416, 4416), rounds=1)
    use_threads(2)
    torch.set_num_threads(2)
    beside_both("2,048³, two threads", *operands(2048, 2048, 2048), rounds=3)
    beside_both("256 × 576 × 1,536, two threads", *operands(256, 576, 1536), rounds=25)


for table in (normal, real, awkward, scale):
    if table.__name__ in (sys.argv[1:] or [table.__name__]):
        table()
