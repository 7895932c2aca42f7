"""Right and wrong kernels in four frameworks, model-labelled, written after `check_outputs` was tuned.

They measure it (`benchmarks/sweep_outputs.py`), so a change that is made for their sake calls for new ones.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
import tensorflow as tf
import torch
import torch.nn.functional as F
from outputs.cases import Family, randn

FAMILIES = []


def family(name, inputs, reference, framework="torch"):
    FAMILIES.append(Family(name, inputs, reference, framework))
    return FAMILIES[-1]


def wide(function):
    """A torch kernel that works in float32, and rounds at its end."""

    def kernel(*inputs):
        return function(*(x.float() if x.is_floating_point() else x for x in inputs)).to(inputs[0].dtype)

    return kernel


# PyTorch


def plain_decode(q, k, v, lengths):
    k, v = (x.repeat_interleave(4, 1) for x in (k, v))
    scores = torch.einsum("bhd,bhsd->bhs", q, k) / math.sqrt(80)
    scores = scores.masked_fill(torch.arange(200) >= lengths[:, None, None], -math.inf)
    return torch.einsum("bhs,bhsd->bhd", scores.softmax(-1), v)


def split_decode(q, k, v, lengths, heads=lambda x: x.repeat_interleave(4, 1), weigh=True, partial=None):
    k, v, outs, totals = heads(k), heads(v), [], []
    for start in range(0, 200, 50):
        scores = (k[:, :, start : start + 50].float() @ q.float()[..., None])[..., 0] * 80**-0.5
        scores = scores.where(start + torch.arange(50) < lengths[:, None, None], -1e30)
        weights = scores.softmax(-1).to(q.dtype).float()
        outs.append((weights[:, :, None] @ v[:, :, start : start + 50].float())[:, :, 0].to(partial or torch.float32))
        totals.append(scores.logsumexp(-1))
    shares = torch.stack(totals).softmax(0) if weigh else torch.full((4, 1, 1), 0.25)
    return (torch.stack(outs) * shares[..., None]).sum(0).to(q.dtype)


decode = family(
    "grouped-query decoding",
    lambda: (randn(3, 8, 80), randn(3, 2, 200, 80), randn(3, 2, 200, 80), torch.tensor([200, 131, 60])),
    plain_decode,
)
decode.right("split over keys", split_decode)
decode.right("rounded partial outputs", lambda q, *x: split_decode(q, *x, partial=q.dtype))
decode.wrong("heads tiled, not repeated", lambda *x: split_decode(*x, heads=lambda y: y.repeat(1, 4, 1, 1)))
decode.wrong("splits averaged", lambda *x: split_decode(*x, weigh=False))
decode.wrong("length off by one", lambda q, k, v, lengths: split_decode(q, k, v, lengths - 1))


def windowed(q, k, v, window=24, cap=20.0, slope=0.25):
    distance = torch.arange(96)[:, None] - torch.arange(96)
    scores = q @ k.mT / 32**0.5
    scores = (cap * torch.tanh(scores / cap) if cap else scores) - (slope * distance).to(q.dtype)
    return scores.masked_fill((distance < 0) | (distance >= window), -math.inf).softmax(-1) @ v


window = family(
    "window, soft cap and ALiBi", lambda: (2 * randn(2, 96, 32), 2 * randn(2, 96, 32), randn(2, 96, 32)), windowed
)
window.right("fused", wide(windowed))
window.right("eager", windowed)
window.wrong("window too wide", wide(lambda *x: windowed(*x, window=25)))
window.wrong("no cap", wide(lambda *x: windowed(*x, cap=None)))
window.wrong("slope", wide(lambda *x: windowed(*x, slope=0.2)))


def recurrent(q, k, v):
    state, outs = torch.zeros(16, 16, dtype=q.dtype), []
    for t in range(len(q)):
        state = 0.95 * state + torch.outer(k[t], v[t])
        outs.append(q[t] @ state)
    return torch.stack(outs)


def chunked(q, k, v, shift=1, diagonal=0):
    state, outs, t = torch.zeros(16, 16), [], torch.arange(16.0)
    decay = (0.95 ** (t[:, None] - t)).tril(diagonal)
    for a, b, c in zip(q.split(16), k.split(16), v.split(16), strict=True):
        inner = (a.float() @ b.float().T * decay).to(q.dtype).float() @ c.float()
        outs.append(inner + (a * 0.95 ** (t[:, None] + shift)) @ state.to(q.dtype).float())
        state = 0.95**16 * state + (b * 0.95 ** (15 - t[:, None])).T @ c.float()
    return torch.cat(outs).to(q.dtype)


retention = family("linear attention", lambda: tuple(randn(48, 16) for _ in range(3)), recurrent)
retention.right("chunks", chunked)
retention.right(
    "parallel", wide(lambda q, k, v: (q @ k.T * (0.95 ** ((t := torch.arange(48))[:, None] - t)).tril()) @ v)
)
retention.wrong("carried state decays a step late", lambda *x: chunked(*x, shift=0))
retention.wrong("diagonal left out", lambda *x: chunked(*x, diagonal=-1))


def group_norm(x, w, b, eps=1e-5, groups=4, count=None):
    y = x.reshape(len(x), groups, -1)
    mean = y.sum(-1, True) / (count or y.shape[-1])
    y = (y - mean) / ((y - mean).square().mean(-1, True) + eps).sqrt()
    return F.silu(y.view_as(x) * w[:, None, None] + b[:, None, None])


groups = family(
    "group norm and SiLU",
    lambda: (0.1 * randn(3, 16, 9, 9) + 0.2, 1 + randn(16) / 5, randn(16) / 5),
    lambda x, w, b: F.silu(F.group_norm(x, 4, w, b)),
)
groups.right("fused", wide(group_norm))
groups.right("eager", group_norm)
groups.wrong("epsilon of 1e-3", wide(lambda *x: group_norm(*x, eps=1e-3)))
groups.wrong("eight groups", wide(lambda *x: group_norm(*x, groups=8)))
groups.wrong("mean over the padded count", wide(lambda *x: group_norm(*x, count=352)))


def causal_conv(x, w, left=3):
    padded = F.pad(x, (left, 3 - left))
    return F.silu(sum(padded[..., i : i + x.shape[-1]] * w[:, i, None] for i in range(4)))


short = family(
    "causal depthwise convolution",
    lambda: (randn(2, 24, 70), randn(24, 4) / 2),
    lambda x, w: F.silu(F.conv1d(x, w[:, None], padding=3, groups=24)[..., :70]),
)
short.right("fused", wide(causal_conv))
short.right("eager", causal_conv)
short.wrong("sees one step ahead", lambda x, w: causal_conv(x, w, left=2))
short.wrong("halo lost between tiles", lambda x, w: torch.cat([causal_conv(part, w) for part in x.split(32, -1)], -1))


def winograd(x, w):
    d0, d1, d2, d3 = (x[..., i : i + 62 : 2] for i in range(4))
    g0, g1, g2 = w.unbind(-1)
    m = [g0 @ (d0 - d2), (g0 + g1 + g2) / 2 @ (d1 + d2), (g0 - g1 + g2) / 2 @ (d2 - d1), g2 @ (d1 - d3)]
    return torch.stack([m[0] + m[1] + m[2], m[1] - m[2] - m[3]], -1).flatten(-2)


narrow = family("convolution of three taps", lambda: (randn(2, 32, 64), randn(20, 32, 3) / 10), F.conv1d)
narrow.right("Winograd", wide(winograd))
narrow.right("tap by tap", lambda x, w: sum(w[..., i] @ x[..., i : i + 62] for i in range(3)))
narrow.wrong("last channel lost", wide(lambda x, w: winograd(x[:, :-1], w[:, :-1])))


def divergence(student, teacher, temperature=2.0, reverse=False):
    p, q = ((x.float() / temperature).log_softmax(-1) for x in (teacher, student))
    p, q = (q, p) if reverse else (p, q)
    return (p.exp() * (p - q)).sum(-1)


distil = family(
    "distillation loss",
    lambda: (3 * randn(24, 700), 3 * randn(24, 700)),
    lambda s, t: F.kl_div((s / 2).log_softmax(-1), (t / 2).softmax(-1), reduction="none").sum(-1),
)
distil.right("fused", divergence)
distil.right("by a ratio", wide(lambda s, t: ((p := (t / 2).softmax(-1)) * (p / (s / 2).softmax(-1)).log()).sum(-1)))
distil.wrong("reversed", lambda *x: divergence(*x, reverse=True))
distil.wrong("temperature", lambda *x: divergence(*x, temperature=2.1))


def plain_experts(x, gate, w):
    shares, chosen = (x @ gate).sigmoid().topk(2)
    return (torch.einsum("td,tkde->tke", x, w[chosen]) * shares[..., None]).sum(1)


def grouped_experts(x, gate, w, capacity=None):
    shares, chosen = (x.float() @ gate.float()).sigmoid().topk(2)
    out = torch.zeros_like(x)
    for expert, weight in enumerate(w):
        rows, slots = (place[:capacity] for place in torch.where(chosen == expert))
        out.index_add_(0, rows, (x[rows] @ weight * shares[rows, slots, None]).to(x.dtype))
    return out


experts = family("mixture of experts", lambda: (randn(64, 32), randn(32, 6) / 6, randn(6, 32, 32) / 6), plain_experts)
experts.right("grouped", grouped_experts)
experts.wrong("tokens past a capacity dropped", lambda *x: grouped_experts(*x, capacity=20))


def dynamic_int8(x, w, scales, rounding=torch.round, whole=False):
    top = x.abs().amax() if whole else x.abs().amax(-1, keepdim=True)
    return (rounding(x * (127 / top)) @ w.to(x.dtype)) * (top / 127) * scales


w8a8 = family(
    "int8 product",
    lambda: (randn(16, 128), torch.randint(-127, 128, (128, 48), dtype=torch.int8), torch.rand(48) / 50 + 0.01),
    lambda x, w, s: dynamic_int8(x.float(), w, s.float()).to(x.dtype),
)
w8a8.right("fused", wide(dynamic_int8))
w8a8.right("eager", dynamic_int8)
w8a8.wrong("floor for round", wide(lambda *x: dynamic_int8(*x, rounding=torch.floor)))
w8a8.wrong("scales shifted by one", wide(lambda x, w, s: dynamic_int8(x, w, s.roll(1))))


def by_blocks(x, size=32):
    blocks = x.unflatten(-1, (-1, size))
    scales = blocks.abs().amax(-1, keepdim=True).float() / 448
    return ((blocks / scales).to(torch.float8_e4m3fn).float() * scales).flatten(-2).to(x.dtype)


blocks = family("float8 by blocks", lambda: (randn(24, 256),), by_blocks)
blocks.right("fused", wide(by_blocks))
blocks.wrong("blocks of 64", lambda x: by_blocks(x, 64))


def gru(x, h, w, u, reset_first=False):
    (a, b, c), (d, e, f) = (x @ w).chunk(3, -1), (h @ u).chunk(3, -1)
    reset, update = (a + d).sigmoid(), (b + e).sigmoid()
    candidate = (c + ((reset * h) @ u[:, 80:] if reset_first else reset * f)).tanh()
    return candidate + update * (h - candidate)


cell = family(
    "GRU cell",
    lambda: (randn(12, 40), randn(12, 40), randn(40, 120) / 6, randn(40, 120) / 6),
    lambda x, h, w, u: torch.gru_cell(x, h, w.T, u.T),
)
cell.right("fused", wide(gru))
cell.right("eager", gru)
cell.wrong("reset before the product", lambda *x: gru(*x, reset_first=True))


def doubled(x):
    padded = F.pad(x, (1, 1), "replicate")
    return torch.stack([0.75 * x + 0.25 * padded[..., :-2], 0.75 * x + 0.25 * padded[..., 2:]], -1).flatten(-2)


resize = family(
    "bilinear upsampling", lambda: (randn(1, 3, 14, 14),), lambda x: F.interpolate(x, scale_factor=2, mode="bilinear")
)
resize.right("separable", lambda x: doubled(doubled(x[0]).mT).mT[None])
resize.wrong("corners aligned", lambda x: F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True))

bags = family(
    "mean of embeddings",
    lambda: (randn(90, 24), torch.randint(12, (30, 9))),
    lambda w, ids: F.embedding_bag(ids, w, mode="mean", padding_idx=0),
)
bags.right("gather", lambda w, ids: (w[ids] * (ids > 0)[..., None]).sum(1) / (ids > 0).sum(1, True))
bags.wrong("padding counted", lambda w, ids: (w[ids] * (ids > 0)[..., None]).mean(1))

clip = family(
    "clip by norm",
    lambda: (randn(3000), randn(40, 50)),
    lambda a, b: [x / torch.cat([a, b.flatten()]).norm() for x in (a, b)],
)
clip.right("by partial norms", lambda a, b: [x * torch.stack([a.norm(), b.norm()]).norm().reciprocal() for x in (a, b)])
clip.wrong("tail of the first lost", lambda a, b: [x / torch.stack([a[:2816].norm(), b.norm()]).norm() for x in (a, b)])


# JAX


def scanned_product(a, b, accumulator=jnp.float32, steps=192):
    def step(total, pair):
        return total + jnp.dot(*pair, preferred_element_type=jnp.float32).astype(accumulator), None

    tiles = a.reshape(len(a), -1, 32).swapaxes(0, 1)[:steps], b.reshape(-1, 32, b.shape[1])[:steps]
    return jax.lax.scan(step, jnp.zeros((len(a), b.shape[1]), accumulator), tiles)[0].astype(a.dtype)


product = family("JAX: product", lambda: (randn(24, 6144), randn(6144, 24)), jnp.matmul, "jax")
product.right("scan", jax.jit(scanned_product))
product.right(
    "split in three", lambda a, b: sum(x @ y for x, y in zip(jnp.split(a, 3, 1), jnp.split(b, 3), strict=True))
)
product.wrong("16-bit accumulator", jax.jit(lambda a, b: scanned_product(a, b, jnp.bfloat16)))
product.wrong("last tile lost", jax.jit(lambda a, b: scanned_product(a, b, steps=191)))


def jax_attention(q, k, v, scale=40**-0.5, diagonal=0):
    scores = jnp.einsum("bqhd,bkhd->bhqk", q * scale, k, preferred_element_type=jnp.float32)
    weights = jnp.exp(scores - scores.max(-1, keepdims=True)) * jnp.tri(48, k=diagonal)
    out = jnp.einsum("bhqk,bkhd->bqhd", weights.astype(q.dtype), v, preferred_element_type=jnp.float32)
    return (out / weights.sum(-1).swapaxes(1, 2)[..., None]).astype(q.dtype)


attention = family(
    "JAX: attention",
    lambda: tuple(randn(1, 48, 2, 40) for _ in range(3)),
    lambda *x: jax.nn.dot_product_attention(*(y.astype(jnp.float32) for y in x), is_causal=True),
    "jax",
)
attention.right("normalized last", jax.jit(jax_attention))
attention.wrong("scale by 1/6", jax.jit(lambda *x: jax_attention(*x, scale=1 / 6)))
attention.wrong("mask off by one", jax.jit(lambda *x: jax_attention(*x, diagonal=1)))


def plain_recurrence(a, x):
    return jax.lax.scan(lambda h, step: (h := step[0] * h + step[1], h), jnp.zeros_like(x[0]), (a, x))[1]


def parallel_recurrence(a, x, mistaken=False):
    def join(left, right):
        return left[0] * right[0], (left if mistaken else right)[0] * left[1] + right[1]

    return jax.lax.associative_scan(join, (a, x))[1]


recurrence = family("JAX: recurrence", lambda: (0.8 + torch.rand(32, 20) / 5, randn(32, 20)), plain_recurrence, "jax")
recurrence.right("associative scan", jax.jit(parallel_recurrence))
recurrence.wrong("the wrong decay joined", jax.jit(lambda a, x: parallel_recurrence(a, x, mistaken=True)))


def jax_norm(x, w, eps=1e-6, axis=-1):
    y = x.astype(jnp.float32)
    return (y * jax.lax.rsqrt((y * y).mean(axis, keepdims=True) + eps)).astype(x.dtype) * (1 + w)


qk = family(
    "JAX: norm of each head",
    lambda: (randn(20, 4, 48) / 50, randn(48) / 4),
    lambda x, w: F.rms_norm(x, (48,), 1 + w, 1e-6),
    "jax",
)
qk.right("jitted", jax.jit(jax_norm))
qk.right(
    "by the norm",
    jax.jit(lambda x, w: x / jnp.sqrt(jnp.linalg.norm(x, axis=-1, keepdims=True) ** 2 / 48 + 1e-6) * (1 + w)),
)
qk.wrong("across heads", jax.jit(lambda x, w: jax_norm(x, w, axis=(-2, -1))))
qk.wrong("epsilon of 1e-5", jax.jit(lambda x, w: jax_norm(x, w, eps=1e-5)))

geglu = family("JAX: GeGLU", lambda: (2 * randn(40, 90), randn(40, 90)), lambda a, b: jax.nn.gelu(a) * b, "jax")
geglu.right("by sigmoid", jax.jit(lambda a, b: a * b * jax.nn.sigmoid(1.5957691216057308 * (a + 0.044715 * a**3))))
geglu.wrong(
    "a digit of the constant", jax.jit(lambda a, b: a * b * jax.nn.sigmoid(1.5957691216057308 * (a + 0.44715 * a**3)))
)
geglu.wrong("by erf", jax.jit(lambda a, b: jax.nn.gelu(a, approximate=False) * b))


# TensorFlow


def folded(x, mean, variance, eps=1e-3):
    factor = tf.math.rsqrt(variance + eps)
    return tf.nn.relu(x * factor - mean * factor)


batch = family(
    "TensorFlow: batch norm",
    lambda: (randn(4, 6, 6, 12) / 4, randn(12) / 8, torch.rand(12) / 10 + 0.01),
    lambda x, mean, variance: tf.nn.relu((x - mean) / tf.sqrt(variance + 1e-3)),
    "tensorflow",
)
batch.right("folded", folded)
batch.right("under XLA", tf.function(folded, jit_compile=True, autograph=False))
batch.wrong("torch's epsilon", lambda *x: folded(*x, eps=1e-5))


def by_patches(x, w, pads=(0, 1)):
    patches = tf.image.extract_patches(
        tf.pad(x, [(0, 0), pads, pads, (0, 0)]), [1, 3, 3, 1], [1, 2, 2, 1], [1] * 4, "VALID"
    )
    return patches @ tf.reshape(w, (-1, w.shape[-1]))


strided = family(
    "TensorFlow: strided convolution",
    lambda: (randn(2, 10, 10, 6), randn(3, 3, 6, 8)),
    lambda x, w: tf.nn.conv2d(x, w, 2, "SAME"),
    "tensorflow",
)
strided.right("by patches", by_patches)
strided.right(
    "two halves of the channels", lambda x, w: by_patches(x[..., :3], w[:, :, :3]) + by_patches(x[..., 3:], w[:, :, 3:])
)
strided.wrong("padded on the other side", lambda x, w: by_patches(x, w, (1, 0)))


def tensorflow_loss(x, labels, z=0.0):
    x = tf.cast(x, tf.float32)
    total = tf.reduce_logsumexp(x, -1)
    return total - tf.gather(x, labels, batch_dims=1) + z * total**2


sparse = family(
    "TensorFlow: cross-entropy",
    lambda: (2 * randn(40, 300), torch.randint(300, (40,))),
    lambda x, labels: tf.nn.sparse_softmax_cross_entropy_with_logits(labels, x),
    "tensorflow",
)
sparse.right("by logsumexp", tensorflow_loss)
sparse.right(
    "by one-hot", lambda x, labels: -tf.reduce_sum(tf.one_hot(labels, 300, dtype=x.dtype) * tf.nn.log_softmax(x), -1)
)
sparse.wrong("a z-loss left on", lambda *x: tensorflow_loss(*x, z=1e-3))
sparse.wrong("labels from 1", lambda x, labels: tensorflow_loss(x, tf.maximum(labels - 1, 0)))


# NumPy


def single(function):
    """A NumPy kernel that works in float32, and rounds at its end."""
    return lambda *inputs: function(*(x.astype(np.float32) for x in inputs)).astype(inputs[0].dtype)


def kahan(x):
    total, lost = np.zeros((2, len(x)), np.float32)
    for column in x.T:
        term = column - lost
        new = total + term
        total, lost = new, (new - total) - term
    return total / np.float32(x.shape[1])


means = family("NumPy: mean", lambda: (randn(30, 777) + 0.5,), lambda x: np.asarray(x, np.float64).mean(1), "numpy")
means.right("Kahan", single(kahan))
means.right("of seven means", lambda x: single(lambda y: y.mean(1))(single(lambda y: y.reshape(30, 7, 111).mean(2))(x)))
means.wrong(
    "of unequal blocks' means", single(lambda x: np.mean([b.mean(1) for b in np.split(x, [256, 512, 768], 1)], 0))
)
means.wrong("first element twice", single(lambda x: (x.sum(1) + x[:, 0]) / 777))


def merged_variance(x, cross=1):
    blocks = x.reshape(len(x), 8, -1)
    return blocks.var(2).mean(1) + cross * blocks.mean(2).var(1)


variance = family(
    "NumPy: variance", lambda: (randn(40, 256) + 3,), lambda x: np.var(x.astype(np.float64), axis=1), "numpy"
)
variance.right("merged blocks", single(merged_variance))
variance.right("shifted", single(lambda x: ((x - x[:, :1]) ** 2).mean(1) - (x - x[:, :1]).mean(1) ** 2))
variance.wrong("blocks' means ignored", single(lambda x: merged_variance(x, 0)))


def plain_cosines(a, b):
    a, b = (np.asarray(x, np.float64) for x in (a, b))
    return (a / np.linalg.norm(a, axis=1, keepdims=True)) @ (b / np.linalg.norm(b, axis=1, keepdims=True)).T


cosines = family("NumPy: cosines", lambda: (randn(30, 96), randn(30, 96)), plain_cosines, "numpy")
cosines.right("divided last", single(lambda a, b: a @ b.T / np.sqrt(np.outer((a * a).sum(1), (b * b).sum(1)))))
cosines.wrong("norms swapped", single(lambda a, b: a @ b.T / np.sqrt(np.outer((b * b).sum(1), (a * a).sum(1)))))

nearest = family(
    "NumPy: nearest centre",
    lambda: (randn(400, 24), randn(30, 24)),
    lambda x, c: ((x[:, None] - c) ** 2).sum(2).argmin(1),
    "numpy",
)
nearest.right("by a product", lambda x, c: single(lambda x, c: (c * c).sum(1) - 2 * x @ c.T)(x, c).argmin(1))
nearest.wrong("the 2 lost", lambda x, c: single(lambda x, c: (c * c).sum(1) - x @ c.T)(x, c).argmin(1))
