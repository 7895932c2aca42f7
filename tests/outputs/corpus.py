"""Right and wrong PyTorch kernels, model-labelled, on which `check_outputs` was tuned.

A kernel takes its inputs in one dtype, mostly works in float32 as a GPU's would, and rounds to that dtype at its end.
"""

import math

import torch
import torch.nn.functional as F
from outputs.cases import Family, randn

FAMILIES = []


def family(name, inputs, reference):
    FAMILIES.append(Family(name, inputs, reference))
    return FAMILIES[-1]


# Products


def tiled(a, b, tile=64, skip_tail=False, accumulator=torch.float32, partial=torch.float32):
    total = torch.zeros(a.shape[0], b.shape[1], dtype=accumulator)
    for k in range(0, a.shape[1] // tile * tile if skip_tail else a.shape[1], tile):
        total += (a[:, k : k + tile].float() @ b[k : k + tile].float()).to(partial)
    return total.to(a.dtype)


def changed(y, index, change):
    y = y.clone()
    y[index] = change(y[index])
    return y


def tf32(x):
    return (x.float().view(torch.int32) + 0x1000 & ~0x1FFF).view(torch.float32)


matmul = family("matmul", lambda: (randn(40, 1030), randn(1030, 36)), torch.matmul)
matmul.right("eager", torch.matmul)
matmul.right("tiles", tiled)
matmul.right("one term at a time", lambda a, b: tiled(a, b, tile=1))
matmul.right("split-k with rounded partials", lambda a, b: tiled(a, b, tile=258, partial=a.dtype))
matmul.right("rounded products", lambda a, b: (a[:, :, None] * b).sum(1))
matmul.right("scaled first", lambda a, b: ((a * 0.3) @ b).float().div(0.3).to(a.dtype))
matmul.wrong("last tile of k lost", lambda a, b: tiled(a, b, skip_tail=True))
matmul.wrong("last term lost", lambda a, b: tiled(a[:, :-1], b[:-1]))
matmul.wrong("last rows unwritten", lambda a, b: changed(tiled(a, b), slice(32, None), torch.zeros_like))
matmul.wrong("one element", lambda a, b: changed(tiled(a, b), (7, 5), lambda y: y + 8))
matmul.wrong("16-bit accumulator", lambda a, b: tiled(a, b, tile=4, accumulator=torch.bfloat16))
matmul.wrong("TF32", lambda a, b: tf32(a) @ tf32(b), only=torch.float32)
matmul.wrong("2% too large", lambda a, b: (a.float() @ b.float() * 1.02).to(a.dtype))

scaled = family(
    "rows of many scales", lambda: (randn(32, 256) * torch.logspace(-3, 2, 32)[:, None], randn(256, 32)), torch.mm
)
scaled.right("tiles", tiled)
scaled.wrong("smallest row halved", lambda a, b: changed(tiled(a, b), 0, lambda y: y / 2))

linear = family(
    "linear and GELU", lambda: (randn(32, 200), randn(48, 200) / 14, randn(48)), lambda *x: F.gelu(F.linear(*x))
)
linear.right("fused", lambda x, w, b: F.gelu(x.float() @ w.float().T + b).to(x.dtype))
linear.right("split", lambda x, w, b: (lambda h: 0.5 * h * (1 + torch.erf(h / math.sqrt(2))))(x @ w.T + b))
linear.wrong("bias after", lambda x, w, b: F.gelu(x @ w.T) + b)
linear.wrong("last bias lost", lambda x, w, b: F.gelu(x @ w.T + changed(b, -1, torch.zeros_like)))


# Sums


def running(x, dtype=torch.float32):
    total, sums = torch.zeros(x.shape[:-1], dtype=dtype), []
    for column in x.unbind(-1):
        sums.append(total := total + column.to(dtype))
    return torch.stack(sums, -1).to(x.dtype)


total = family("sum", lambda: (torch.rand(8, 3000),), lambda x: x.sum(-1))
total.right("in order", lambda x: running(x)[:, -1])
total.right("two stages", lambda x: x.view(8, 30, 100).sum(-1).sum(-1))
total.wrong("16-bit accumulator", lambda x: running(x, torch.bfloat16)[:, -1])
total.wrong("tail lost", lambda x: x[:, :2944].sum(-1))

ramp = family("sum that cancels", lambda: (torch.linspace(-3, 3.1, 4000) * torch.ones(3, 1),), lambda x: x.sum(-1))
ramp.right("in order", lambda x: running(x)[:, -1])


def blocked_scan(x, carry=True):
    blocks = x.float().view(x.shape[0], -1, 64).cumsum(-1)
    before = F.pad(blocks[:, :-1, -1].cumsum(-1) if carry else blocks[:, :-1, -1], (1, 0))
    return (blocks + before[..., None]).view_as(x).to(x.dtype)


scan = family("cumsum", lambda: (randn(6, 512),), lambda x: x.cumsum(-1))
scan.right("in order", running)
scan.right("blocks", blocked_scan)
scan.wrong("carry of one block only", lambda x: blocked_scan(x, carry=False))
scan.wrong("exclusive", lambda x: blocked_scan(x) - x)

segments = family(
    "index_add",
    lambda: (randn(300, 16), torch.randint(20, (300,))),
    lambda x, ids: x.new_zeros(20, 16).index_add_(0, ids, x),
)
segments.right("by one-hot", lambda x, ids: F.one_hot(ids, 20).T.to(x.dtype) @ x)
segments.wrong("repeats overwrite", lambda x, ids: x.new_zeros(20, 16).index_put_((ids,), x))


# The softmax family


def online_softmax(x, rescale=True, tile=128):
    top, total = torch.full((len(x), 1), -math.inf), 0
    for block in x.float().split(tile, -1):
        new = torch.maximum(top, block.amax(-1, keepdim=True))
        total = total * ((top - new).exp() if rescale else 1) + (block - new).exp().sum(-1, keepdim=True)
        top = new
    return ((x - top).exp() / total).to(x.dtype)


def by_exp2(x):
    scaled = x.float() * math.log2(math.e)
    weights = (scaled - scaled.amax(-1, keepdim=True)).exp2()
    return (weights * weights.sum(-1, keepdim=True).reciprocal()).to(x.dtype)


softmax = family("softmax", lambda: (2 * randn(16, 1000),), lambda x: F.softmax(x, -1))
softmax.right("online", online_softmax)
softmax.right("by exp2", by_exp2)
softmax.right("eager", lambda x: (e := (x - x.amax(-1, True)).exp()) / e.sum(-1, True))
softmax.right("by logsumexp", lambda x: (x - x.logsumexp(-1, True)).exp())
softmax.wrong("zeros", torch.zeros_like)
softmax.wrong("not rescaled", lambda x: online_softmax(x, rescale=False))
softmax.wrong("padded with zeros", lambda x: F.pad(x, (0, 280)).softmax(-1)[:, :1000])
softmax.wrong("tail not summed", lambda x: ((e := x.float().exp()) / e[:, :960].sum(-1, True)).to(x.dtype))
softmax.wrong("one small element", lambda x: changed(x.softmax(-1), (3, int(x[3].argmin())), lambda y: 2 * y))

large = family("softmax of large logits", lambda: (4 * randn(16, 200) + 100,), lambda x: x.softmax(-1))
large.right("by exp2", by_exp2)
large.wrong("maximum not removed", lambda x: (e := x.exp()) / e.sum(-1, True))


def cross_entropy(x, labels, count_ignored=False):
    x, kept = x.float(), labels != -100
    losses = (x.logsumexp(-1) - x.gather(1, labels.clamp(min=0)[:, None])[:, 0]) * kept
    return losses.sum() / (len(x) if count_ignored else kept.sum())


loss = family(
    "cross-entropy",
    lambda: (2 * randn(48, 500), torch.randint(500, (48,)).masked_fill(torch.arange(48) % 16 == 0, -100)),
    F.cross_entropy,
)
loss.right("fused, with a float32 result", cross_entropy)
loss.right("eager", lambda x, labels: F.nll_loss(x.log_softmax(-1), labels))
loss.wrong("ignored labels counted", lambda x, labels: cross_entropy(x, labels, count_ignored=True))
loss.wrong("last classes lost", lambda x, labels: cross_entropy(F.pad(x[:, :384], (0, 116), value=0.0), labels))


def flash(q, k, v, diagonal=0, scale=None, rescale=True, tile=32):
    top, total, out = torch.full((*q.shape[:-1], 1), -1e30), 0, 0
    rows = torch.arange(q.shape[-2])[:, None]
    for start in range(0, k.shape[-2], tile):
        keys, values = k[..., start : start + tile, :].float(), v[..., start : start + tile, :].float()
        scores = q.float() @ keys.mT * (scale or q.shape[-1] ** -0.5)
        scores = scores.masked_fill(start + torch.arange(keys.shape[-2]) > rows + diagonal, -math.inf)
        new = torch.maximum(top, scores.amax(-1, keepdim=True))
        weights, decay = (scores - new).exp(), (top - new).exp()
        total = total * decay + weights.sum(-1, keepdim=True)
        out, top = out * (decay if rescale else 1) + weights.to(q.dtype).float() @ values, new
    return (out / total).to(q.dtype)


def eager_attention(q, k, v, fill=-math.inf):
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    return scores.masked_fill(torch.ones_like(scores, dtype=bool).triu(1), fill).softmax(-1) @ v


attention = family(
    "attention",
    lambda: tuple(randn(1, 2, 72, 48) for _ in range(3)),
    lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
)
attention.right("flash", flash)
attention.right("eager", eager_attention)
attention.right("large finite mask", lambda q, k, v: eager_attention(q, k, v, torch.finfo(q.dtype).min))
attention.wrong("mask off by one", lambda q, k, v: flash(q, k, v, diagonal=1))
attention.wrong("mask of -5", lambda q, k, v: eager_attention(q, k, v, -5))
attention.wrong("scale of the padded width", lambda q, k, v: flash(q, k, v, scale=1 / 8))
attention.wrong("output not rescaled", lambda q, k, v: flash(q, k, v, rescale=False))
attention.wrong("last keys lost", lambda q, k, v: flash(q, k[..., :64, :], v[..., :64, :]))


# Norms


def welford(x, w, b):
    mean, squares = torch.zeros(len(x), 1), torch.zeros(len(x), 1)
    for count, column in enumerate(x.float().split(1, -1), 1):
        delta = column - mean
        mean = mean + delta / count
        squares = squares + delta * (column - mean)
    return ((x - mean) * (squares / count + 1e-5).rsqrt() * w + b).to(x.dtype)


def layer_norm(x, w, b, eps=1e-5, correction=0, one_pass=False):
    y = x.float()
    mean = y.mean(-1, keepdim=True)
    variance = y.square().mean(-1, True) - mean**2 if one_pass else y.var(-1, keepdim=True, correction=correction)
    factor = (variance + eps).rsqrt()
    return ((y * factor - mean * factor) * w + b).to(x.dtype)


norm = family(
    "layer norm",
    lambda: (0.02 * randn(48, 192) + 0.01, 1 + randn(192) / 4, randn(192) / 4),
    lambda x, w, b: F.layer_norm(x, (192,), w, b),
)
norm.right("Welford", welford)
norm.right("folded mean", layer_norm)
norm.right("one pass", lambda *x: layer_norm(*x, one_pass=True))
norm.right("eager", lambda x, w, b: (x - x.mean(-1, True)) / (x.var(-1, False, True) + 1e-5).sqrt() * w + b)
norm.wrong("epsilon", lambda *x: layer_norm(*x, eps=1e-6))
norm.wrong("n - 1", lambda *x: layer_norm(*x, correction=1))
norm.wrong("mean not removed", lambda x, w, b: F.rms_norm(x, (192,), w, 1e-5) + b)


def llama_norm(x, w, eps=1e-6):
    y = x.float()
    return w * (y * (y.pow(2).mean(-1, keepdim=True) + eps).rsqrt()).to(x.dtype)


def fused_norm(x, w, eps=1e-6, width=None):
    y = x.float()
    return (y / (y.square().sum(-1, True) / (width or x.shape[-1]) + eps).sqrt() * w).to(x.dtype)


rms = family("RMS norm", lambda: (randn(32, 1000), 1 + randn(1000) / 4), llama_norm)
rms.right("fused", fused_norm)
rms.right("eager", lambda x, w: x * (x.square().mean(-1, True) + 1e-6).rsqrt() * w)
rms.wrong("epsilon", lambda x, w: fused_norm(x, w, eps=1e-5))
rms.wrong("divided by the padded width", lambda x, w: fused_norm(x, w, width=1024))
rms.wrong("1 + weight", lambda x, w: fused_norm(x, 1 + w))

residual = family(
    "add and norm", lambda: (randn(16, 256), randn(16, 256), randn(256)), lambda x, r, w: (llama_norm(x + r, w), x + r)
)
residual.right("fused", lambda x, r, w: (fused_norm(x.float() + r, w).to(x.dtype), x + r))
residual.wrong("second output stale", lambda x, r, w: (fused_norm(x + r, w), r))


# Functions of each element


def rope(x, base=10000.0, positions=torch.float32, start=1500):
    half = x.shape[-1] // 2
    places = torch.arange(start, start + x.shape[-2]).to(positions).float()
    angles = places[:, None] * torch.exp(-math.log(base) * torch.arange(half) / half)
    a, b = x.float().split(half, -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1).to(x.dtype)


def plain_rope(x):
    frequencies = 1.0 / 10000 ** (torch.arange(0, 48, 2).float() / 48)
    angles = torch.outer(torch.arange(1500, 1540).float(), frequencies).repeat(1, 2)
    return x * angles.cos().to(x.dtype) + torch.cat([-x[..., 24:], x[..., :24]], -1) * angles.sin().to(x.dtype)


rotary = family("RoPE", lambda: (randn(2, 40, 48),), plain_rope)
rotary.right("fused", rope)
rotary.right("eager", plain_rope)
rotary.wrong("positions in bfloat16", lambda x: rope(x, positions=torch.bfloat16))
rotary.wrong("positions from 1", lambda x: rope(x, start=1501))
rotary.wrong("base", lambda x: rope(x, base=10100.0))


def in_float32(function):
    return lambda *inputs: function(*(x.float() for x in inputs)).to(inputs[0].dtype)


gelu = family("GELU", lambda: (2 * randn(64, 100),), F.gelu)
gelu.right("by erfc", in_float32(lambda x: 0.5 * x * torch.erfc(-x / math.sqrt(2))))
gelu.right("eager", lambda x: x * 0.5 * (1 + torch.erf(x * 0.7071067811865476)))
gelu.wrong("by tanh", lambda x: F.gelu(x, approximate="tanh"))
gelu.wrong("QuickGELU", in_float32(lambda x: x * torch.sigmoid(1.702 * x)))

tanh = family("tanh", lambda: (randn(5000),), torch.tanh)
tanh.right("by sigmoid", in_float32(lambda x: 2 * torch.sigmoid(2 * x) - 1))
tanh.wrong("clipped", lambda x: x.clamp(-2, 2).tanh())

swiglu = family("SwiGLU", lambda: (2 * randn(32, 100), randn(32, 100)), lambda a, b: F.silu(a) * b)
swiglu.right("fused", in_float32(lambda a, b: a / (1 + (-a).exp()) * b))
swiglu.right("by tanh", in_float32(lambda a, b: a * b * 0.5 * (1 + (a / 2).tanh())))
swiglu.right("in place", lambda a, b: b.mul_(F.silu(a, inplace=True)))
swiglu.wrong("swapped", lambda a, b: F.silu(b) * a)
swiglu.wrong("tile edges", lambda a, b: changed(F.silu(a) * b, (..., slice(15, None, 16)), torch.zeros_like))


def adam(p, g, m, v, eps=1e-8, corrected=True):
    m.mul_(0.9).add_(g, alpha=0.1)
    v.mul_(0.99).addcmul_(g, g, value=0.01)
    p.addcdiv_(m, (v / (1 - 0.99**20 * corrected)).sqrt() + eps, value=-1e-3 / (1 - 0.9**20))


def fused_adam(p, g, m, v, **options):
    adam(p, g.float(), m, v, **options)


step = family("Adam on float32 state", lambda: (randn(900), randn(900), randn(900) / 4, torch.rand(900) / 4), adam)
step.single = (0, 2, 3)
step.right("fused", fused_adam)
step.wrong("no bias correction", lambda *x: fused_adam(*x, corrected=False))
step.wrong("moment not stored", lambda p, g, m, v: fused_adam(p, g, m.clone(), v))


# Convolution


def im2col(x, w, mode="constant"):
    patches = F.unfold(F.pad(x, (1, 1, 1, 1), mode), 3)
    return (w.flatten(1) @ patches).view(len(x), -1, *x.shape[2:])


conv = family("convolution", lambda: (randn(2, 8, 12, 12), randn(6, 8, 3, 3)), lambda x, w: F.conv2d(x, w, padding=1))
conv.right("im2col", im2col)
conv.right("by channel", in_float32(lambda x, w: sum(im2col(x[:, [c]], w[:, [c]]) for c in range(8))))
conv.wrong("edges repeated", lambda x, w: im2col(x, w, "replicate"))
conv.wrong("flipped", lambda x, w: im2col(x, w.flip(-1)))

pool = family("average pool", lambda: (randn(2, 4, 10, 10),), lambda x: F.avg_pool2d(x, 3, 1, 1))
pool.right("by convolution", lambda x: F.conv2d(x, x.new_ones(4, 1, 3, 3), padding=1, groups=4) / 9)
pool.wrong("padding not counted", lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False))


# Results that jump


def quantize(x, rounding=torch.round, top=127):
    scale = x.float().abs().amax(-1, keepdim=True) / top
    return rounding(x.float() * (1 / scale)).clamp(-127, 127).to(torch.int8), scale


def plain_quantize(x):
    scale = x.abs().amax(-1, keepdim=True) / 127
    return (x / scale).round().clamp(-127, 127).to(torch.int8), scale


int8 = family("quantize", lambda: (randn(64, 256),), plain_quantize)
int8.right("by the reciprocal", quantize)
int8.right("eager", plain_quantize)
int8.wrong("truncated", lambda x: quantize(x, torch.trunc))
int8.wrong("scale by 120", lambda x: quantize(x, top=120))

weights = family(
    "dequantize and multiply",
    lambda: (randn(8, 256), torch.randint(16, (256, 32), dtype=torch.uint8), torch.rand(4, 32) + 0.5),
    lambda x, q, s: x @ ((q.to(x.dtype) - 8) * s.repeat_interleave(64, 0)),
)
weights.right(
    "scaled after",
    lambda x, q, s: sum(
        x[:, g * 64 : g * 64 + 64].float() @ (q[g * 64 : g * 64 + 64] - 8.0) * s[g] for g in range(4)
    ).to(x.dtype),
)
weights.wrong("groups interleaved", lambda x, q, s: x @ ((q.to(x.dtype) - 8) * s.repeat(64, 1)))


def route(x, w, precise=True, normalize=True):
    logits = x.float() @ w.float() if precise else x @ w
    values, indices = logits.flip(-1).topk(2)
    shares = values.softmax(-1) if normalize else logits.softmax(-1).topk(2)[0]
    return shares.to(x.dtype), w.shape[1] - 1 - indices


def plain_route(x, w):
    shares, indices = (x @ w).softmax(-1).topk(2)
    return shares / shares.sum(-1, keepdim=True), indices


router = family("router", lambda: (randn(300, 64), randn(64, 16) / 8), plain_route)
router.right("fused", route)
router.right("rounded logits", lambda x, w: route(x, w, precise=False))
router.wrong("not normalized", lambda x, w: route(x, w, normalize=False))
router.wrong("last expert never chosen", lambda x, w: route(x, w[:, :-1]))

ranking = family("top-k with ties", lambda: ((randn(20, 300) * 8).round(),), lambda x: tuple(x.topk(5)))
ranking.right(
    "ties to the last",
    lambda x: (lambda v, i: (v[:, :5], 299 - i[:, :5]))(*x.flip(-1).sort(descending=True, stable=True)),
)
ranking.wrong("tail ignored", lambda x: tuple(x[:, :256].topk(5)))

signs = family("mask", lambda: (randn(64, 100), randn(100, 64)), lambda a, b: a @ b > 1)
signs.right("tiles", lambda a, b: tiled(a, b) > 1)
signs.wrong("threshold", lambda a, b: tiled(a, b) > 0)

cast = family("cast to float8", lambda: (randn(4000),), lambda x: (x * 3).to(torch.float8_e4m3fn))
cast.right("fused", lambda x: (x.float() * 3).to(torch.float8_e4m3fn))
cast.wrong(
    "truncated", lambda x: ((x.float() * 3).view(torch.int32) & -(1 << 20)).view(torch.float32).to(torch.float8_e4m3fn)
)
