"""Functions whose gradients are known to be right or wrong, by construction. The labels are model-labelled.

A case is a torch function and a recipe for its inputs. `locked` makes any of them a kernel that takes one dtype only.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F


def normal(*shape, scale=1.0, offset=0.0):
    return lambda rng: rng.standard_normal(shape) * scale + offset


def uniform(low, high, *shape):
    return lambda rng: rng.uniform(low, high, shape)


def exactly(*values):
    return lambda rng: np.array(values)


def integers(high, *shape):
    return lambda rng: rng.integers(0, high, shape)


def with_zeros(*shape, share=0.2):
    def make(rng):
        x = rng.standard_normal(shape) * (rng.random(shape) > share)
        x.flat[x.size // 3] = 0
        return x

    return make


def tied(*shape):
    return lambda rng: rng.integers(-2, 3, shape) * 0.75


def decades(low, high, *shape):
    return lambda rng: 10 ** rng.uniform(low, high, shape)


def inputs_of(recipes, dtype, seed=0):
    rng = np.random.default_rng(seed)
    tensors = [torch.from_numpy(recipe(rng)) for recipe in recipes]
    return tuple(x.to(getattr(torch, dtype)) if x.is_floating_point() else x for x in tensors)


def locked(fn, dtype):
    def kernel(*inputs):
        if any(x.is_floating_point() and x.dtype != getattr(torch, dtype) for x in inputs):
            raise TypeError(f"this kernel takes {dtype} only")
        return fn(*inputs)

    return kernel


def custom(forward, backward):
    """A torch function with the gradient `backward(*cotangents, *inputs)`."""

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            ctx.save_for_backward(*inputs)
            return forward(*inputs)

        @staticmethod
        def backward(ctx, *cotangents):
            return backward(*cotangents, *ctx.saved_tensors)

    return Custom.apply


def spoiled(fn, spoil):
    """`fn`, with `spoil` applied to the gradient of its first input."""
    hook = custom(torch.clone, lambda g, x: spoil(g.clone(), x))
    return lambda x, *others: fn(hook(x), *others)


def set_at(index, value):
    def spoil(g, x):
        g.view(-1)[index] = value(g.view(-1)[index])
        return g

    return spoil


def attention(q, k, v):
    return (q @ k.mT / math.sqrt(q.shape[-1])).softmax(-1) @ v


def layer_norm(x):
    return F.layer_norm(x, x.shape[-1:])


def layer_norm_backward(g, x, mean=1, projection=1):
    y, scale = layer_norm(x), (x.var(-1, correction=0, keepdim=True) + 1e-5).rsqrt()
    return scale * (g - mean * g.mean(-1, keepdim=True) - projection * y * (g * y).mean(-1, keepdim=True))


def deep(x, w):
    for layer in w:
        x = torch.tanh(x @ layer) + x
    return x


def packed(g):
    return g.as_strided(g.shape, torch.empty(g.shape).stride())


def bfloat16_inside(fn):
    return lambda *inputs: fn(*(x.bfloat16() for x in inputs)).to(inputs[0].dtype)


X, M, POSITIVE = normal(24), normal(6, 8), uniform(0.2, 3, 24)
SQUARE, ROW, WEIGHT = normal(6, 6), normal(8), normal(8, 5, scale=0.4)

RIGHT = {
    "sin": (torch.sin, X),
    "exp": (torch.exp, normal(24, scale=3)),
    "tanh": (torch.tanh, X),
    "sigmoid, wide": (torch.sigmoid, normal(64, scale=6)),
    "gelu, wide": (F.gelu, normal(200, scale=4)),
    "gelu by erf, wide": (lambda x: x / 2 * (1 + torch.erf(x / 2**0.5)), normal(200, scale=4)),
    "naive softplus, wide": (lambda x: (1 + x.exp()).log(), normal(100, scale=12)),
    "softplus from its output": (
        custom(F.softplus, lambda g, x: g * (1 - (-F.softplus(x)).exp())),
        normal(99, scale=8),
    ),
    "silu by hand": (custom(F.silu, lambda g, x: g * x.sigmoid() * (1 + x * (1 - x.sigmoid()))), X),
    "one number": (lambda x: x * x.cos(), lambda rng: np.array(0.3)),
    "at a stationary point": (torch.cos, exactly(0.0, 0.0, 1.0)),
    "cube at zero": (lambda x: x**3, exactly(0.0)),
    "all zeros": (torch.sigmoid, exactly(0.0, 0.0, 0.0)),
    "all ones": (lambda x: x.softmax(0), exactly(1.0, 1.0, 1.0, 1.0)),
    "tiny outputs": (lambda x: 1e-20 * x.sin(), X),
    "huge outputs": (lambda x: 1e20 * x.sin(), X),
    "tiny inputs": (lambda x: x * x, normal(24, scale=1e-12)),
    "huge inputs": (torch.sqrt, uniform(1e20, 1e22, 24)),
    "tiny inputs, plain outputs": (torch.exp, normal(24, scale=1e-9)),
    "tiny inputs, normalized": (lambda x: x / x.norm(), normal(24, scale=1e-10)),
    "many decades": (torch.log, decades(-12, 12, 40)),
    "many decades, summed": (lambda x: x.log().sum(), decades(-8, 8, 12)),
    "reciprocal near its pole": (torch.reciprocal, exactly(1e-6, -1e-4, 1e-2, 1.0)),
    "sqrt near zero": (torch.sqrt, exactly(1e-12, 1e-6, 1e-3, 1.0)),
    "sqrt at zero": (torch.sqrt, exactly(0.0, 0.5, 2.0)),
    "power 1.5 at zero": (lambda x: (x**1.5).sum(), exactly(0.0, 0.5, 2.0)),
    "acos near one": (torch.acos, exactly(0.99, -0.98, 0.5, 0.9)),
    "atanh near one": (torch.atanh, exactly(0.99, -0.98, 0.5, 0.9)),
    "log1p near minus one": (torch.log1p, exactly(-0.99, -0.9, 0.0, 3.0)),
    "tan near its pole": (torch.tan, exactly(1.55, -1.5, 0.3)),
    "cross entropy near the edges": (F.binary_cross_entropy, exactly(1e-4, 0.99, 0.5), exactly(0.2, 0.9, 0.5)),
    "relu": (F.relu, normal(500)),
    "relu at zeros": (F.relu, with_zeros(40)),
    "relu, summed": (lambda x, w: (F.relu(x) * w).sum(), with_zeros(60), normal(60)),
    "relu with half at zero": (custom(F.relu, lambda g, x: g * (x.sign() + 1) / 2), with_zeros(40)),
    "abs at zeros": (torch.abs, with_zeros(40)),
    "abs with one at zero": (custom(torch.abs, lambda g, x: torch.where(x < 0, -g, g)), with_zeros(40)),
    "clamp at its bounds": (lambda x: x.clamp(-0.75, 0.75), tied(40)),
    "huber at its joint": (lambda x: F.huber_loss(x, 0 * x.detach(), delta=0.75), tied(20)),
    "norm of a zero row": (lambda x: (x * torch.arange(6)[:, None]).norm(dim=1), M),
    "norm at zero": (lambda x: x.norm(dim=1), exactly([0.0, 0.0], [3.0, 4.0])),
    "max of ties": (lambda x: x.max(1).values, tied(6, 8)),
    "amax of ties": (torch.amax, tied(30)),
    "maximum of ties": (torch.maximum, tied(30), tied(30)),
    "sort of ties": (lambda x: x.sort().values, tied(40)),
    "median of ties": (torch.median, tied(31)),
    "top 3": (lambda x: x.topk(3).values, M),
    "sort of computed values": (lambda x: (x.sin() + 3).sort().values, normal(64)),
    "max pool of relu": (lambda x: F.max_pool2d(F.relu(x), 2), normal(2, 3, 6, 6)),
    "floor": (lambda x: x.floor() * x, normal(40, scale=3)),
    "sign at zeros": (torch.sign, with_zeros(20)),
    "threshold, summed": (lambda x: F.threshold(x, 0.5, -1.0).sum(), normal(300)),
    "remainder": (lambda x: x % 0.7, normal(40)),
    "frequency 30": (lambda x: (30 * x).sin(), X),
    "frequency 1000": (lambda x: (1000 * x).sin(), X),
    "ripple": (lambda x: x + 1e-2 * (100 * x).sin(), X),
    "steep step": (lambda x: (300 * x).tanh(), normal(40, scale=0.01)),
    "narrow bump": (lambda x: x * (-1e4 * x * x).exp(), exactly(0.0, 0.004, 1.0, 2.0)),
    "offset outputs": (lambda x: x.sin() + 1000, X),
    "offset inputs": (torch.sin, normal(24, offset=100)),
    "offset inside": (lambda x: ((x + 300) - 300) * 0.7, X),
    "one minus cos": (lambda x: 1 - x.cos(), normal(24, scale=1e-3)),
    "log of one plus": (lambda x: (1 + x).log(), normal(24, scale=1e-9)),
    "naive variance": (lambda x: (x * x).mean() - x.mean() ** 2, normal(40, offset=10)),
    "layer norm, offset": (layer_norm, normal(4, 16, offset=30)),
    "layer norm by hand": (custom(layer_norm, layer_norm_backward), M),
    "softmax": (lambda x: x.softmax(-1), M),
    "softmax, summed": (lambda x: x.softmax(-1).sum(), M),
    "confident softmax": (lambda x: x.softmax(-1), normal(6, 8, scale=10)),
    "masked log softmax": (lambda x: x.log_softmax(0), exactly(0.3, -np.inf, 1.0, -0.5)),
    "softmax with a large mask": (lambda x: x.softmax(0), exactly(0.3, -1e9, 1.0, -1e9, -0.5)),
    "logsumexp": (lambda x: x.logsumexp(-1), normal(6, 8, scale=4)),
    "cross entropy": (F.cross_entropy, M, integers(8, 6)),
    "mean of many": (lambda x: x.square().mean(), normal(4000)),
    "product": (lambda x: x.prod(-1), with_zeros(6, 4)),
    "cumsum": (lambda x: x.cumsum(0), normal(300)),
    "matmul": (torch.matmul, M, WEIGHT),
    "broadcast": (lambda x, b: x * b + b, M, ROW),
    "repeated indices": (lambda w, i: w[i], M, integers(6, 20)),
    "convolution": (lambda x, w: F.conv1d(x, w, padding=1), normal(2, 3, 8), normal(4, 3, 3)),
    "attention": (attention, M, M, M),
    "bias that cancels": (lambda x, b: (x + b[:, None]).softmax(-1), M, normal(6)),
    "relu network": (lambda x, a, b: (F.relu(x @ a) @ b).square().mean(), M, normal(8, 16), normal(16, 4)),
    "eight layers": (deep, normal(4, 8), normal(8, 8, 8, scale=0.3)),
    "two outputs": (lambda x: (x.sin(), 1e-6 * x.exp().sum(), x.argmax()), X),
    "unused input": (lambda x, y: x.sin(), X, X),
    "dropout": (lambda x: F.dropout(x.sin(), 0.4), X),
    "float32 inside": (lambda x: layer_norm(x.float()).to(x.dtype) * 1.1, M),
    "float32 branch": (lambda x: x + x.float().sin().to(x.dtype), X),
    "bfloat16 inside": (bfloat16_inside(torch.sin), X),
    "bfloat16 branch": (lambda x, w: x + bfloat16_inside(lambda x, w: (x @ w).tanh())(x, w), SQUARE, SQUARE),
    "saves bfloat16": (custom(torch.exp, lambda g, x: g * x.exp().bfloat16().to(g.dtype)), X),
    "backward in float32": (custom(torch.sin, lambda g, x: (g.float() * x.float().cos()).to(g.dtype)), X),
    "round": (torch.round, normal(50, scale=5)),
    "gelu's far tail": (lambda x: F.gelu(x, approximate="tanh"), normal(30, offset=-5, scale=0.5)),
    "cross entropy of zero": (lambda x: F.cross_entropy(x + 25 * torch.eye(6).to(x), torch.arange(6)), SQUARE),
    "median of computed ties": (lambda x: (x.abs() + 1).median(1).values, tied(9, 7)),
    "at the minimum": (lambda x: (x - 1).square().sum(), exactly(1.0, 1.0, 1.0)),
    "layer norm, large offset": (layer_norm, normal(4, 16, offset=1e4)),
    "trigamma": (lambda x: x.float().digamma() if x.itemsize == 2 else x.digamma(), POSITIVE),
}

WRONG = {
    "silu without a term": (custom(F.silu, lambda g, x: g * x.sigmoid()), X),
    "softmax, diagonal only": (
        custom(lambda x: x.softmax(-1), lambda g, x: g * x.softmax(-1) * (1 - x.softmax(-1))),
        M,
    ),
    "layer norm without the mean": (custom(layer_norm, lambda g, x: layer_norm_backward(g, x, mean=0)), M),
    "layer norm without the projection": (
        custom(layer_norm, lambda g, x: layer_norm_backward(g, x, projection=0)),
        normal(4, 64),
    ),
    "detached norm": (lambda x: x / x.norm(dim=-1, keepdim=True).detach(), M),
    "detached scale in a loss": (lambda x: (x * x.detach()).mean(), normal(2000)),
    "gelu with a sigmoid's slope": (custom(F.gelu, lambda g, x: g * (1.702 * x).sigmoid()), X),
    "relu without its mask": (custom(F.relu, lambda g, x: g), X),
    "clamp without its upper mask": (custom(lambda x: x.clamp(-1, 1), lambda g, x: g * (x > -1)), normal(60)),
    "hardshrink without its mask": (custom(F.hardshrink, lambda g, x: g), X),
    "leaky relu's slope": (custom(F.leaky_relu, lambda g, x: torch.where(x > 0, g, 0.1 * g)), X),
    "dropout with a fresh mask": (custom(lambda x: F.dropout(x, 0.5), lambda g, x: F.dropout(g, 0.5)), X),
    "tril without its mask": (custom(torch.tril, lambda g, x: g), SQUARE),
    "sign": (custom(torch.cos, lambda g, x: g * x.sin()), X),
    "sign of a divisor": (custom(torch.div, lambda g, x, y: (g / y, g * x / y**2)), X, POSITIVE),
    "transpose": (custom(torch.matmul, lambda g, x, w: (g @ w, x.T @ g)), SQUARE, SQUARE),
    "transposed result": (spoiled(torch.sin, lambda g, x: g.T), SQUARE),
    "cumsum not reversed": (custom(lambda x: x.cumsum(0), lambda g, x: g.cumsum(0)), X),
    "permutation not inverted": (custom(lambda x: x.sort().values, lambda g, x: g[x.argsort()]), X),
    "factor 2": (custom(torch.square, lambda g, x: g * x), X),
    "factor 1.25": (spoiled(torch.tanh, lambda g, x: 1.25 * g), X),
    "factor 0.8 in a loss": (spoiled(lambda x: x.square().mean(), lambda g, x: 0.8 * g), normal(1000)),
    "factor 1.02": (spoiled(torch.exp, lambda g, x: 1.02 * g), X),
    "factor through eight layers": (spoiled(deep, lambda g, x: 1.5 * g), normal(4, 8), normal(8, 8, 8, scale=0.3)),
    "mean as sum": (custom(torch.mean, lambda g, x: g.expand_as(x)), X),
    "variance by n": (custom(torch.var, lambda g, x: g * 2 * (x - x.mean()) / x.numel()), normal(5)),
    "attention unscaled": (spoiled(attention, lambda g, x: g * 8**0.5), M, M, M),
    "broadcast not summed": (custom(torch.add, lambda g, x, b: (g, g[0])), M, ROW),
    "broadcast averaged": (custom(torch.mul, lambda g, x, b: (g * b, (g * x).mean(0))), M, ROW),
    "repeats not accumulated": (
        custom(lambda w, i: w[i], lambda g, w, i: (torch.zeros_like(w).index_put((i,), g), None)),
        M,
        integers(6, 9),
    ),
    "last block skipped": (spoiled(torch.sin, set_at(slice(1024, None), torch.zeros_like)), normal(1030)),
    "last element skipped": (spoiled(torch.exp, set_at(-1, torch.zeros_like)), normal(4097, scale=0.5)),
    "last row of a loss skipped": (
        spoiled(lambda x: x.square().sum(), set_at(slice(-8, None), torch.zeros_like)),
        normal(9, 8),
    ),
    "one element doubled": (spoiled(torch.exp, set_at(1234, lambda g: 2 * g)), normal(4000, scale=0.5)),
    "one row halved": (spoiled(layer_norm, set_at(slice(640, 672), lambda g: g / 2)), normal(64, 32)),
    "cotangent ignored": (custom(torch.sin, lambda g, x: x.cos()), X),
    "cotangent of a loss ignored": (custom(lambda x: x.square().sum(), lambda g, x: 2 * x), X),
    "cotangent's first row": (custom(torch.sin, lambda g, x: g[:1] * x.cos()), M),
    "cotangent's magnitude": (custom(torch.sin, lambda g, x: g.abs() * x.cos()), X),
    "clipped": (spoiled(torch.exp, lambda g, x: g.clamp(-1, 1)), X),
    "missing beside float32": (lambda x, w: (x.float() * w.detach().float()).to(x.dtype), M, ROW),
    "tail among huge inputs": (spoiled(lambda x: 3 * x, set_at(-1, torch.zeros_like)), normal(9, scale=1e20)),
    "second output ignored": (custom(lambda x: (x.sin(), x.cos()), lambda g, h, x: g * x.cos()), X),
    "tiny second output ignored": (custom(lambda x: (x.sin(), 1e-9 * x.sum()), lambda g, h, x: g * x.cos()), X),
    "none for a weight": (custom(torch.matmul, lambda g, x, w: (g @ w.T, None)), M, WEIGHT),
    "off the tape": (lambda x: x.detach().sin(), X),
    "NaN from where": (lambda x: torch.where(x > 0, x.sqrt(), 0), X),
    "NaN from where at zero": (lambda x: torch.where(x == 0, 1, x.sin() / x), with_zeros(20)),
    "NaN from a norm at zero": (lambda x: x.square().sum(1).sqrt(), exactly([0.0, 0.0], [3.0, 4.0])),
    "wrong at zero": (spoiled(F.silu, lambda g, x: g * (x != 0)), with_zeros(40)),
    "wrong at one zero among many": (spoiled(torch.sin, lambda g, x: g * (x != 0)), with_zeros(5000, share=0)),
    "stable softplus at zero": (lambda x: F.relu(x) + (-x.abs()).exp().log1p(), with_zeros(20)),
    "product at zero": (
        custom(torch.prod, lambda g, x: g * (x.prod() / x).nan_to_num()),
        exactly(1.5, 0.0, -2.0, 0.7),
    ),
    "no subgradient": (custom(F.relu, lambda g, x: g * ((x > 0) + 2 * (x == 0))), with_zeros(20)),
    "every tie gets it all": (custom(torch.amax, lambda g, x: g * (x == x.max())), exactly(1.5, 0.2, 1.5, -1.0, 1.5)),
    "both ties get it all": (custom(torch.maximum, lambda g, x, y: (g * (x >= y), g * (y >= x))), tied(30), tied(30)),
    "hidden by tiny outputs": (spoiled(lambda x: 1e-20 * x.sin(), lambda g, x: 2 * g), X),
    "zero, hidden by tiny outputs": (spoiled(lambda x: 1e-12 * x.sin(), lambda g, x: 0 * g), X),
    "hidden by huge outputs": (spoiled(lambda x: 1e20 * x.sin(), lambda g, x: 1.5 * g), X),
    "hidden by tiny inputs": (custom(torch.square, lambda g, x: g * x), normal(24, scale=1e-10)),
    "hidden by huge inputs": (custom(torch.log, lambda g, x: g / (2 * x)), uniform(1e15, 1e16, 24)),
    "hidden by a huge input": (custom(lambda x, y: 1e3 * x + y.sin(), lambda g, x, y: (1e3 * g, -g * y.cos())), X, X),
    "hidden by huge neighbours": (spoiled(torch.square, lambda g, x: g * (1 + (x < 1e-3))), decades(-6, 6, 40)),
    "hidden by an offset": (spoiled(lambda x: x.sin() + 20, lambda g, x: -g), X),
    "chain rule at frequency 20": (custom(lambda x: (20 * x).sin(), lambda g, x: g * (20 * x).cos()), X),
    "ripple left out": (custom(lambda x: x + 0.1 * (10 * x).sin(), lambda g, x: g), X),
    "strides ignored": (custom(torch.sin, lambda g, x: packed(g) * x.cos()), M),
    "stride 0 ignored": (custom(torch.sin, lambda g, x: (packed(g) if 0 in g.stride() else g) * x.cos()), X),
    "view of a transposed cotangent": (custom(torch.sin, lambda g, x: g.view(-1).view(x.shape) * x.cos()), M),
    "overwrites its input": (custom(lambda x: x.data.mul_(2).clone(), lambda g, x: 2 * g), X),
    "backward overwrites its input": (custom(torch.sin, lambda g, x: g * x.data.cos_()), X),
}
