"""The number of moduli that the GPU's int8 route would choose, and the share of results that it would leave in doubt.

It needs no GPU: this is a model in NumPy of the sampling and the bound, on a real model's operands.
"""

from pathlib import Path

import ml_dtypes
import numpy as np
import torch

from lastbit._arithmetic.formats import FLOATS
from lastbit._arithmetic.products import plain_sum, residues
from lastbit._arithmetic.products.residues import WIDTHS, Line
from lastbit._engines.gpu.products import widths
from lastbit._engines.gpu.products.by_residues import ResidueRoute
from lastbit._engines.gpu.products.doubts import DEEP_TILE, MANY
from lastbit._engines.gpu.products.jobs import Job
from lastbit._engines.gpu.products.schedule import Schedule
from lastbit._frameworks.torch.gpu_queue import Queue

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS = ["model.layers.3.self_attn.q_proj", "model.layers.15.mlp.up_proj", "model.layers.28.mlp.down_proj", "lm_head"]


class NumPyOps:
    """Each `fma` that it meets has an exact product."""

    select, abs, sqrt, maximum = map(staticmethod, (np.where, np.abs, np.sqrt, np.maximum))
    fma = staticmethod(lambda a, b, c: a * b + c)
    bits_of = staticmethod(lambda x: x.view(np.uint64))
    from_bits = staticmethod(lambda x: x.view(np.float64))


def cut_lines(x, width):
    norm = np.linalg.norm(x, axis=1)
    unit = plain_sum.unit_of(NumPyOps, plain_sum.unit_key(NumPyOps, x).max(1))
    scale = residues.scale_for(NumPyOps, norm, residues.limit(width))
    rest = residues.cut(NumPyOps, x, scale[:, None])[1]
    return Line.of(NumPyOps, norm, unit, scale, (rest * rest).sum(1))


def segments(x, y, span):
    return [(x[:, first : first + span], y[:, first : first + span]) for first in range(0, x.shape[1], span)]


def chosen_width(x, y, span, target, redo_cost):
    samples = np.arange(min(widths.SAMPLES, -(-len(x) * len(y) // widths.RESULTS_EACH)))
    x = x[samples * widths.ROW_SPREAD % 2**32 * len(x) >> 32]
    y = y[samples * widths.COLUMN_SPREAD % 2**32 * len(y) >> 32]

    def cost(width):
        radius = sum(residues.radius_of(cut_lines(a, width), cut_lines(b, width)) for a, b in segments(x, y, span))
        return width + redo_cost * residues.chance_of_doubt(NumPyOps, (x * y).sum(1), radius, target).mean()

    return min(WIDTHS, key=cost)


def doubts(x, y, span, width, target):
    total, radius = x @ y.T, 0
    for a, b in segments(x, y, span):
        rows, columns = Line(*(field[:, None] for field in cut_lines(a, width))), cut_lines(b, width)
        own = residues.radius_of(rows, columns)
        radius = radius + np.where(own < rows.unit * columns.unit / 4, 0, own)
    low, high = (nearest(total + sign * radius, target) for sign in (-1, 1))
    return (low != high) | (np.signbit(low) != np.signbit(high))


def nearest(x, target):
    gap = np.ldexp(1.0, np.maximum(np.frexp(x)[1] - 1, ml_dtypes.finfo(target.name).minexp) - target.mantissa_bits)
    return np.rint(x / gap) * gap


def deep_share(marks):
    """That of the tiles that would get the deeper pass."""
    height, width = DEEP_TILE
    tiles = marks[: len(marks) // height * height, : marks.shape[1] // width * width]
    return (tiles.reshape(len(tiles) // height, height, -1, width).sum(3).max(1) >= MANY).mean()


def report(name, x, y):
    """Of the first block of `x @ y`."""
    target = FLOATS[str(x.dtype).removeprefix("torch.")]
    whole = Job(Queue(x.device), x[None], y.T[None], target).whole
    route = ResidueRoute(Schedule(generation=9), whole)
    rows, columns = x[: route.largest.rows].double().numpy(), y.T[: route.largest.columns].double().numpy()
    span = route.most_segments.span
    width = chosen_width(rows, columns, span, target, widths.REDO_COSTS[whole.x.along and whole.y.along])
    marks = doubts(rows, columns, span, width, target)
    size = " × ".join(f"{n:,}" for n in (*x.shape, y.shape[1]))
    print(f"| {name}, {size} | {width} | {marks.mean():.4%} | {deep_share(marks):.2%} |", flush=True)


def real(dtype):
    """The three products of some linear layers, in a training step on 256 tokens of English."""
    import transformers as hf

    model = hf.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    text = Path(__file__).parents[1].joinpath("LICENSE").read_text().split("Definitions.")[1]
    ids = hf.AutoTokenizer.from_pretrained(MODEL)(" ".join(text.split()), return_tensors="pt").input_ids[:, :256]
    seen = {}

    def keep(layer, inputs, output):
        output.retain_grad()
        seen[layer] = inputs[0].detach()[0], output

    for name in LAYERS:
        model.get_submodule(name).register_forward_hook(keep)
    model(ids, labels=ids).loss.backward()
    for name in LAYERS:
        layer = model.get_submodule(name)
        x, output = seen[layer]
        weight, gradient = layer.weight.detach(), output.grad[0]
        pairs = {"forward": (x, weight.T), "input's gradient": (gradient, weight), "weight's gradient": (gradient.T, x)}
        for role, pair in pairs.items():
            report(f"`{name.split('.')[-1]}`, {role}", *pair)


def main():
    torch.manual_seed(0)
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        print(f"\n### {dtype}\n\n| Product | Moduli | In doubt | Tiles redone |\n|---|---|---|---|")
        report("normal values", torch.randn(4096, 4096).to(dtype), torch.randn(4096, 4096).to(dtype).T)
        if dtype != torch.float16:
            real(dtype)


if __name__ == "__main__":
    with np.errstate(all="ignore"):
        main()
