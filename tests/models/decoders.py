"""A small decoder like Llama, with ports in torch and JAX. Faults are planted in the second of its three blocks."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F
from flax import nnx
from models.case import Case, copy_in, seeded, weights_of
from torch import nn

import lastbit as lb

WIDTH, HEADS, GROUPS, HEAD, HIDDEN, WORDS, LENGTH, DEPTH = 64, 4, 2, 16, 96, 120, 24, 3
IDS = np.random.default_rng(0).integers(WORDS, size=(2, LENGTH))


def angles(base=1e4, start=0):
    return np.outer(np.arange(start, start + LENGTH), base ** -(np.arange(0, HEAD, 2) / HEAD)).astype(np.float32)


def rotate(x):
    turn = torch.from_numpy(angles())
    cos, sin, (a, b) = turn.cos().to(x.dtype), turn.sin().to(x.dtype), x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


def heads(x):
    return x.unflatten(-1, (-1, HEAD)).transpose(1, 2)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(WIDTH, n * HEAD) for n in (HEADS, GROUPS, GROUPS))
        self.o = nn.Linear(WIDTH, WIDTH, bias=False)
        for layer in (self.q, self.k):
            nn.init.normal_(layer.weight, std=0.15)

    def forward(self, x):
        q, k, v = rotate(heads(self.q(x))), rotate(heads(self.k(x))), heads(self.v(x))
        k, v = (y.repeat_interleave(HEADS // GROUPS, 1) for y in (k, v))
        scores = (q @ k.mT / HEAD**0.5).masked_fill(~torch.ones(LENGTH, LENGTH).tril().bool(), -torch.inf)
        return self.o((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.attention, self.norm2 = nn.RMSNorm(WIDTH, 1e-5), Attention(), nn.RMSNorm(WIDTH, 1e-5)
        self.gate, self.up = (nn.Linear(WIDTH, HIDDEN, bias=False) for _ in range(2))
        self.act, self.down = nn.SiLU(), nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        h = self.norm2(x)
        return x + self.down(self.act(self.gate(h)) * self.up(h))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(DEPTH)))
        self.norm, self.head = nn.RMSNorm(WIDTH, 1e-5), nn.Linear(WIDTH, WORDS, bias=False)
        nn.init.normal_(self.embed.weight, std=0.02)

    def forward(self, ids):
        return self.head(self.norm(self.blocks(self.embed(ids))))


@cache
def original():
    return seeded(Decoder)


def joined(*layers):
    whole = nn.Linear(WIDTH, sum(layer.out_features for layer in layers), bias=layers[0].bias is not None)
    whole.load_state_dict({key: torch.cat([x.state_dict()[key] for x in layers]) for key in whole.state_dict()})
    return whole


class FusedBlock(nn.Module):
    """One product for queries, keys and values, one for the gate and its input, and torch's own attention."""

    def __init__(self, block, fault):
        super().__init__()
        old, self.fault = block.attention, fault
        self.ln_a, self.ln_b, self.wo, self.w2 = block.norm1, block.norm2, old.o, block.down
        self.wqkv, self.w13 = joined(old.q, old.k, old.v), joined(block.gate, block.up)
        with torch.no_grad():
            if fault == "keys' weights from the values":
                self.wqkv.weight[WIDTH : WIDTH + GROUPS * HEAD] = old.v.weight
            if fault == "fused weights reshaped, not transposed":
                self.wqkv.weight.copy_(self.wqkv.weight.T.reshape(-1, WIDTH).clone())

    def forward(self, x):
        q, k, v = map(heads, self.wqkv(self.ln_a(x)).split([WIDTH, GROUPS * HEAD, GROUPS * HEAD], -1))
        options = {"is_causal": self.fault != "no causal mask", "scale": 1.0 if self.fault == "no scale" else None}
        mixed = F.scaled_dot_product_attention(rotate(q), rotate(k), v, enable_gqa=True, **options)
        x = x + self.wo(mixed.transpose(1, 2).flatten(2))
        gate, up = self.w13(self.ln_b(x)).chunk(2, -1)
        return x + self.w2(F.silu(up) * gate if self.fault == "gate and input swapped" else F.silu(gate) * up)


def fused(dtype, fault=None):
    old = copy_in(original(), "float32")
    blocks = [FusedBlock(block, fault if k == 1 else None) for k, block in enumerate(old.blocks)]
    return copy_in(nn.Sequential(old.embed, *blocks, old.norm, old.head).eval(), dtype), original(), (IDS,)


def jax_block(w, x, tap, style, fault):
    def norm(x, name):
        wide = x.astype(jnp.float32)
        wide = wide - wide.mean(-1, keepdims=True) if fault == "norm subtracts the mean" else wide
        epsilon = 1e-6 if fault == "epsilon of 1e-6" else 1e-5
        scale = w[f"{name}.weight"] + (fault == "norm adds 1 to its scale")
        return tap(
            name, (wide * jax.lax.rsqrt((wide * wide).mean(-1, keepdims=True) + epsilon)).astype(x.dtype) * scale
        )

    def project(name):
        y = h @ w[f"attention.{name}.weight"].T
        y = y if fault == "values' bias left out" and name == "v" else y + w[f"attention.{name}.bias"]
        y = y.reshape(2, LENGTH, -1, HEAD)
        if style == "interleaved" and name != "v":
            y = y.reshape(2, LENGTH, -1, 2, HEAD // 2).swapaxes(3, 4).reshape(y.shape)
        return tap(name, y / HEAD**0.5 if style == "scaled queries" and name == "q" else y)

    def rotated(y, start=0):
        turn = angles(5e5 if fault == "RoPE's base" else 1e4, start)[:, None]
        turn = turn.astype(jnp.bfloat16).astype(np.float32) if fault == "RoPE's angles in bfloat16" else turn
        cos, sin = (jnp.asarray(f(turn), y.dtype) for f in (np.cos, np.sin))
        if style == "interleaved" or fault == "RoPE interleaved":
            a, b = y[..., ::2], y[..., 1::2]
        else:
            a, b = jnp.split(y, 2, -1)
        return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)

    h = norm(x, "norm1")
    v, k, q = map(project, "vkq")
    q, k = rotated(q, int(fault == "queries' positions from 1")), rotated(k)
    spread = partial(jnp.tile, reps=(1, 1, 2, 1)) if fault == "groups tiled" else partial(jnp.repeat, repeats=2, axis=2)
    scale = {"scale by the width": WIDTH**-0.5, "scale 5% off": 1.05 / 4}.get(fault, 1 / 4)
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, spread(k)) * (1 if style == "scaled queries" else scale)
    visible = np.tri(LENGTH, dtype=bool) & ~np.tri(LENGTH, k=-20 if fault == "a window of 20" else -99, dtype=bool)
    weights = jax.nn.softmax(jnp.where(visible, scores, -1e9), -2 if fault == "softmax over queries" else -1)
    mixed = jnp.einsum("bhqk,bkhd->bqhd", weights, spread(v))
    mixed = mixed.swapaxes(1, 2) if fault == "heads merged without a transposition" else mixed
    x = (h if fault == "residual from the norm" else x) + tap("o", mixed.reshape(x.shape) @ w["attention.o.weight"].T)
    h = norm(x, "norm2")
    act = jax.nn.gelu if fault == "GELU for SiLU" else jax.nn.silu
    gated = tap("act", act(tap("gate", h @ w["gate.weight"].T))) * tap("up", h @ w["up.weight"].T)
    return x + tap("down", gated @ w["down.weight"].T)


def in_jax(dtype, fault=None, style="", wrap=lambda f: f):
    weights = {name: jnp.asarray(x, dtype) for name, x in weights_of(original()).items()}
    blocks = [{n[9:]: x for n, x in weights.items() if n.startswith(f"blocks.{k}.")} for k in range(DEPTH)]
    wrong_block = 0 if fault == "epsilon of 1e-6" else 1

    def step(x, w, k=None):
        def tap(name, y):
            return y if style in ("few taps", "no taps") else lb.tap(f"L{k}_{name}", y)

        y = jax_block(w, x, tap, style, fault if k == wrong_block else None)
        return y if style == "no taps" else lb.tap(f"L{k}", y)

    def model(ids):
        x = weights["embed.weight"][ids]
        x = x if style == "no taps" else lb.tap("tokens", x * (8 if fault == "embeddings scaled" else 1))
        if style == "scan":
            x = jax.lax.scan(lambda x, w: (step(x, w), None), x, jax.tree.map(lambda *x: jnp.stack(x), *blocks))[0]
        for k, w in enumerate(blocks if style != "scan" else []):
            if not (k == 1 and fault == "a block left out"):
                x = (jax.checkpoint(step, static_argnums=2) if style == "checkpoint" else step)(x, w, k)
        wide = x.astype(jnp.float32)
        x = (wide / jnp.sqrt((wide**2).mean(-1, keepdims=True) + 1e-5)).astype(dtype) * weights["norm.weight"]
        return x @ weights["embed.weight" if fault == "head tied to the embedding" else "head.weight"].T

    return wrap(model), original(), (IDS,)


class NnxBlock(nnx.Module):
    def __init__(self, w, dtype, fault):
        def filled(layer, **values):
            for name, x in values.items():
                setattr(layer, name, nnx.Param(jnp.asarray(x)))
            return layer

        def linear(name):
            kernel, bias = w[f"{name}.weight"].T, w.get(f"{name}.bias")
            kernel = kernel.T if fault == "kernel transposed" and name == "attention.o" else kernel
            zeros = nnx.initializers.zeros
            layer = nnx.Linear(*kernel.shape, use_bias=bias is not None, dtype=dtype, kernel_init=zeros, rngs=rngs)
            return filled(layer, kernel=kernel, **({} if bias is None else {"bias": bias}))

        rngs, epsilon = nnx.Rngs(0), 1e-2 if fault == "epsilon of 1e-2" else 1e-5
        self.pre, self.post = (
            filled(nnx.RMSNorm(WIDTH, epsilon=epsilon, dtype=dtype, rngs=rngs), scale=w[f"{name}.weight"])
            for name in ("norm1", "norm2")
        )
        self.query, self.key, self.value, self.out = (linear(f"attention.{name}") for name in "qkvo")
        self.wi_0, self.wi_1, self.wo = map(linear, ("gate", "up", "down"))

    def __call__(self, x):
        def rotated(y):
            (a, b), turn = jnp.split(y, 2, -1), angles()[:, None]
            cos, sin = (jnp.asarray(f(turn), y.dtype) for f in (np.cos, np.sin))
            return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)

        h = self.pre(x)
        q, k, v = (layer(h).reshape(2, LENGTH, -1, HEAD) for layer in (self.query, self.key, self.value))
        x = x + self.out(jax.nn.dot_product_attention(rotated(q), rotated(k), v, is_causal=True).reshape(x.shape))
        h = self.post(x)
        return x + self.wo(jax.nn.silu(self.wi_0(h)) * self.wi_1(h))


def in_nnx(dtype, fault=None):
    weights = weights_of(original())
    blocks = [{n[9:]: x for n, x in weights.items() if n.startswith(f"blocks.{k}.")} for k in range(DEPTH)]
    embed = nnx.Embed(WORDS, WIDTH, dtype=dtype, embedding_init=lambda *_: weights["embed.weight"], rngs=nnx.Rngs(0))
    norm = nnx.RMSNorm(WIDTH, epsilon=1e-5, dtype=dtype, scale_init=lambda *_: weights["norm.weight"], rngs=nnx.Rngs(0))
    body = (NnxBlock(w, dtype, fault if k == 1 else None) for k, w in enumerate(blocks))
    model = nnx.Sequential(embed, *body, norm, lambda x: x @ jnp.asarray(weights["head.weight"].T, dtype))
    return model, original(), (IDS,)


def _folded_norms(dtype):
    model = copy_in(original(), "float32")
    for block in model.blocks:
        for layer in (block.gate, block.up):
            layer.weight.data *= block.norm2.weight.data
        block.norm2.weight.data[:] = 1
    return copy_in(model, dtype), original(), (IDS,)


def _autocast(dtype):
    model = original()

    def run(ids):
        with torch.autocast("cpu", torch.bfloat16 if dtype == "bfloat16" else torch.float16, dtype != "float32"):
            return model(torch.as_tensor(ids)).float()

    return run, model, (IDS,)


_O = ("blocks.1.attention.o",)
_JAX_FAULTS = {
    "embeddings scaled": ("embed",),
    "epsilon of 1e-6": ("blocks.0.norm1",),
    "norm subtracts the mean": ("blocks.1.norm1",),
    "norm adds 1 to its scale": ("blocks.1.norm1",),
    "values' bias left out": ("blocks.1.attention.v",),
    "RoPE's base": _O,
    "RoPE interleaved": _O,
    "RoPE's angles in bfloat16": _O,
    "queries' positions from 1": _O,
    "groups tiled": _O,
    "scale by the width": _O,
    "scale 5% off": _O,
    "a window of 20": _O,
    "softmax over queries": _O,
    "heads merged without a transposition": _O,
    "residual from the norm": ("blocks.1.norm2",),
    "GELU for SiLU": ("blocks.1.act",),
    "a block left out": ("blocks.1.norm1",),
    "head tied to the embedding": ("head",),
}
_FUSED_FAULTS = {
    "keys' weights from the values": ("blocks.1.attention.k",),
    "fused weights reshaped, not transposed": ("blocks.1.attention.q",),
    "no causal mask": _O,
    "no scale": _O,
    "gate and input swapped": ("blocks.1.down",),
}
_STYLES = ("", "interleaved", "scaled queries", "few taps", "no taps", "scan", "checkpoint")
CASES = [
    Case("decoder: a copy", lambda dtype: (copy_in(original(), dtype), original(), (IDS,))),
    Case("decoder: autocast", _autocast),
    Case("decoder: fused", fused),
    Case("decoder: fused, as the original", lambda dtype: (copy_in(original(), dtype), fused("float32")[0], (IDS,))),
    Case("decoder: norms folded", _folded_norms),
    Case("decoder: NNX", in_nnx),
    Case("decoder: JAX, jit", partial(in_jax, wrap=jax.jit)),
    *(Case(f"decoder: JAX, {style or 'plain'}", partial(in_jax, style=style)) for style in _STYLES),
    *(Case(f"decoder: JAX, {fault}", partial(in_jax, fault=fault), at) for fault, at in _JAX_FAULTS.items()),
    *(Case(f"decoder: fused, {fault}", partial(fused, fault=fault), at) for fault, at in _FUSED_FAULTS.items()),
    Case("decoder: NNX, kernel transposed", partial(in_nnx, fault="kernel transposed"), _O),
    Case("decoder: NNX, epsilon of 1e-2", partial(in_nnx, fault="epsilon of 1e-2"), ("blocks.1.norm1",)),
    Case("decoder: few taps, groups tiled", partial(in_jax, fault="groups tiled", style="few taps"), ("blocks.1",)),
    Case("decoder: no taps, RoPE's base", partial(in_jax, fault="RoPE's base", style="no taps"), ("head",)),
    *(
        Case(f"decoder: {style}, {fault}", partial(in_jax, fault=fault, style=style), _JAX_FAULTS[fault])
        for style, fault in (("interleaved", "GELU for SiLU"), ("scaled queries", "groups tiled"))
    ),
]
