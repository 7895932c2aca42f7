"""Ports distilgpt2 to plain JAX, checks the port against transformers, and then finds faults planted in it.

python examples/port_distilgpt2_to_jax.py [float32|bfloat16]
"""

import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from transformers import AutoModelForCausalLM, AutoTokenizer

import lastbit as lb

NAME, HEADS, WRONG_BLOCK = "distilbert/distilgpt2", 12, 3
TEXT = (
    "The river rose through the night, and by morning the lower fields were under water. Nobody in the village could "
    "remember a wetter spring, though the miller's books told of one in 1894, when the bridge was carried away. "
)
# Each fault, with the layer of the original that it changes first.
FAULTS = {
    "epsilon of 1e-6": "transformer.h.3.ln_1",
    "variance over n - 1": "transformer.h.3.ln_1",
    "keys and queries swapped": "transformer.h.3.attn.c_proj",
    "attention scale 1% off": "transformer.h.3.attn.c_proj",
    "mask sees one token ahead": "transformer.h.3.attn.c_proj",
    "weight transposed": "transformer.h.3.attn.c_proj",
    "bias left out": "transformer.h.3.mlp.c_fc",
    "GELU by erf": "transformer.h.3.mlp.act",
    "positions from 1": "transformer.wpe",
}


def layer_norm(x, weights, name, fault=None):
    wide = x.astype(jnp.float32)
    variance = wide.var(-1, keepdims=True, ddof=int(fault == "variance over n - 1"))
    wide = (wide - wide.mean(-1, keepdims=True)) / jnp.sqrt(variance + (1e-6 if fault == "epsilon of 1e-6" else 1e-5))
    return (wide * weights[f"{name}.weight"] + weights[f"{name}.bias"]).astype(x.dtype)


def attention(x, weights, name, fault):
    """The original has one product for queries, keys and values. This has three, with the heads on their own axis."""
    matrices, biases = (jnp.split(weights[f"{name}.c_attn.{kind}"], 3, -1) for kind in ("weight", "bias"))
    q, k, v = (
        lb.tap(f"{name}/{part}", (x @ matrix + bias).reshape(*x.shape[:2], HEADS, -1).swapaxes(1, 2))
        for part, matrix, bias in zip(("query", "key", "value"), matrices, biases, strict=True)
    )
    if fault == "keys and queries swapped":
        q, k = k, q
    scores = (q @ k.swapaxes(2, 3)).astype(jnp.float32) / (8.08 if fault == "attention scale 1% off" else 8)
    visible = np.tri(x.shape[1], k=int(fault == "mask sees one token ahead"), dtype=bool)
    mixed = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf)).astype(x.dtype) @ v
    matrix = weights[f"{name}.c_proj.weight"]
    matrix = matrix.T if fault == "weight transposed" else matrix
    return mixed.swapaxes(1, 2).reshape(x.shape) @ matrix + weights[f"{name}.c_proj.bias"]


@partial(jax.jit, static_argnames="fault")
def gpt2(weights, ids, fault=None):
    positions = np.arange(ids.shape[1]) + (fault == "positions from 1")
    x = lb.tap("tokens", weights["wte.weight"][ids]) + lb.tap("positions", weights["wpe.weight"][positions])
    for block in range(6):
        name, here = f"h.{block}", fault if block == WRONG_BLOCK else None
        h = lb.tap(f"{name}/norm1", layer_norm(x, weights, f"{name}.ln_1", here))
        x = x + lb.tap(f"{name}/attention", attention(h, weights, f"{name}.attn", here))
        h = lb.tap(f"{name}/norm2", layer_norm(x, weights, f"{name}.ln_2"))
        bias = 0 if here == "bias left out" else weights[f"{name}.mlp.c_fc.bias"]
        h = lb.tap(f"{name}/up", h @ weights[f"{name}.mlp.c_fc.weight"] + bias)
        h = lb.tap(f"{name}/gelu", jax.nn.gelu(h, approximate=here != "GELU by erf"))
        h = lb.tap(f"{name}/down", h @ weights[f"{name}.mlp.c_proj.weight"] + weights[f"{name}.mlp.c_proj.bias"])
        x = lb.tap(name, x + h)
    return jnp.einsum("btd,vd->btv", lb.tap("norm", layer_norm(x, weights, "ln_f")), weights["wte.weight"])


def load(dtype="float32"):
    """The original, a function that makes the port with a fault or without, and their inputs."""
    original = AutoModelForCausalLM.from_pretrained(NAME).eval()
    weights = {name: jnp.asarray(x.numpy(), dtype) for name, x in original.transformer.state_dict().items()}
    ids = AutoTokenizer.from_pretrained(NAME)(TEXT * 3, return_tensors="np").input_ids[:, :128]
    return original, lambda fault=None: partial(gpt2, weights, fault=fault), (ids,)


if __name__ == "__main__":
    original, port, inputs = load(*sys.argv[1:])
    expected = lb.capture(original, inputs)
    print(lb.compare_models(port(), expected, inputs), end="\n\n")
    for fault in FAULTS:
        report = lb.compare_models(port(fault), expected, inputs)
        print(f"{fault:28}{report.verdict:6}{report.first or '':32}{report.hint or ''}")
