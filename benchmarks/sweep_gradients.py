"""Checks the frameworks' own functions, on which the gradient checker was not tuned. Any `fail` needs a look.

Usage: sweep_gradients.py [torch] [jax] [tensorflow] [numpy] [--locked] [--seed N]

With --locked each function refuses other dtypes, as a kernel would. Each function is also checked with its first
input's gradient made 30% too large, which should fail.
"""

import argparse
import collections
import inspect
import warnings

import numpy as np

import lastbit as lb
from lastbit._frameworks import framework_named, part
from lastbit._tree import leaves

DTYPES = ("float64", "float32", "bfloat16")
MATRIX, IMAGE = (4, 8), (2, 4, 6, 6)
LABELS = np.array([1, 0, 7, 3])


def unary(module, framework):
    """Every public function of a module that takes one matrix and returns floats."""
    for name in dir(module):
        fn = getattr(module, name)
        if name.startswith("_") or name.endswith("_") or inspect.isclass(fn) or not callable(fn):
            continue
        try:
            lb.gradient_of(fn)(framework.from_numpy(np.ones(MATRIX, np.float32)))
        except Exception:
            continue
        yield name, (fn, MATRIX)


def block(norm, softmax, gelu):
    def fn(x, q, k, v, up, down):
        h = norm(x)
        x = x + softmax((h @ q) @ (h @ k).mT / 8) @ (h @ v) / 3
        return x + gelu(norm(x) @ up / 3) @ down / 4

    return fn, (5, 8), (8, 8), (8, 8), (8, 8), (8, 16), (16, 8)


def torch_cases(framework):
    import torch
    import torch.nn.functional as F

    y = torch.from_numpy(LABELS)
    signs = torch.tensor([1, -1, 1, -1])
    yield from unary(F, framework)
    for name in ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss", "poisson_nll_loss"):
        yield name, (getattr(F, name), MATRIX, MATRIX)
    for name in ("cosine_similarity", "pairwise_distance", "linear", "binary_cross_entropy_with_logits"):
        yield name, (getattr(F, name), MATRIX, MATRIX)
    for name in ("avg_pool2d", "max_pool2d", "adaptive_avg_pool2d", "adaptive_max_pool2d", "pixel_shuffle", "unfold"):
        yield name, (lambda x, name=name: getattr(F, name)(x, 2), IMAGE)
    for mode in ("nearest", "bilinear", "bicubic"):
        yield f"interpolate {mode}", (lambda x, mode=mode: F.interpolate(x, scale_factor=1.5, mode=mode), IMAGE)
    yield from {
        "cross_entropy": (lambda x: F.cross_entropy(x, y, label_smoothing=0.1), MATRIX),
        "nll_loss": (lambda x: F.nll_loss(x, y), MATRIX),
        "kl_div": (lambda x, t: F.kl_div(x, t.softmax(1), reduction="batchmean"), MATRIX, MATRIX),
        "multi_margin_loss": (lambda x: F.multi_margin_loss(x, y), MATRIX),
        "triplet_margin_loss": (F.triplet_margin_loss, MATRIX, MATRIX, MATRIX),
        "cosine_embedding_loss": (lambda a, b: F.cosine_embedding_loss(a, b, signs), MATRIX, MATRIX),
        "gaussian_nll_loss": (lambda a, b, v: F.gaussian_nll_loss(a, b, v.exp()), MATRIX, MATRIX, MATRIX),
        "ctc_loss": (lambda x: F.ctc_loss(x.log_softmax(-1), y[2:], torch.tensor(6), torch.tensor(2)), (6, 8)),
        "embedding": (lambda w: F.embedding(y, w), (8, 4)),
        "embedding_bag": (lambda w: F.embedding_bag(y[None], w, mode="max"), (8, 4)),
        "prelu": (F.prelu, MATRIX, (8,)),
        "bilinear": (F.bilinear, MATRIX, MATRIX, (3, 8, 8)),
        "layer_norm": (lambda x, w, b: F.layer_norm(x, (8,), w, b), MATRIX, (8,), (8,)),
        "rms_norm": (lambda x, w: F.rms_norm(x, (8,), w), MATRIX, (8,)),
        "group_norm": (lambda x, w, b: F.group_norm(x, 2, w, b), IMAGE, (4,), (4,)),
        "batch_norm": (lambda x, w, b: F.batch_norm(x, None, None, w, b, True), IMAGE, (4,), (4,)),
        "instance_norm": (F.instance_norm, IMAGE),
        "local_response_norm": (lambda x: F.local_response_norm(x, 2, 0.5), (2, 4, 6)),
        "lp_pool2d": (lambda x: F.lp_pool2d(x, 2, 2), IMAGE),
        "conv2d": (F.conv2d, IMAGE, (3, 4, 3, 3), (3,)),
        "conv_transpose2d": (F.conv_transpose2d, IMAGE, (4, 2, 2, 2)),
        "grid_sample": (lambda x, g: F.grid_sample(x, g / 2, align_corners=False), IMAGE, (2, 3, 3, 2)),
        "pad": (lambda x: F.pad(x, (2, 2, 1, 1), "reflect"), IMAGE),
        "attention": (lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True), IMAGE, IMAGE, IMAGE),
        "transformer block": block(lambda x: F.layer_norm(x, (8,)), lambda x: x.softmax(-1), F.gelu),
    }.items()


def jax_cases(framework):
    import jax

    yield from unary(jax.nn, framework)
    yield "dot_product_attention", (jax.nn.dot_product_attention, IMAGE, IMAGE, IMAGE)
    yield "transformer block", block(jax.nn.standardize, jax.nn.softmax, jax.nn.gelu)


def tensorflow_cases(framework):
    import tensorflow as tf

    nn = tf.nn

    def norm(x):
        return nn.batch_normalization(x, *nn.moments(x, -1, keepdims=True), None, None, 1e-3)

    def transformer(x, q, k, v, up, down):
        h = norm(x)
        x = x + nn.softmax(tf.matmul(h @ q, h @ k, transpose_b=True) / 8) @ (h @ v) / 3
        return x + nn.gelu(norm(x) @ up / 3) @ down / 4

    yield from unary(nn, framework)
    yield from {
        "dropout": (lambda x: nn.dropout(x, 0.3), MATRIX),
        "moments": (lambda x: nn.moments(x, 1), MATRIX),
        "bias_add": (nn.bias_add, MATRIX, (8,)),
        "sigmoid_cross_entropy": (lambda x, t: nn.sigmoid_cross_entropy_with_logits(t, x), MATRIX, MATRIX),
        "softmax_cross_entropy": (lambda x, t: nn.softmax_cross_entropy_with_logits(nn.softmax(t), x), MATRIX, MATRIX),
        "sparse_cross_entropy": (lambda x: nn.sparse_softmax_cross_entropy_with_logits(LABELS, x), MATRIX),
        "log_poisson_loss": (nn.log_poisson_loss, MATRIX, MATRIX),
        "embedding_lookup": (lambda w: nn.embedding_lookup(w, LABELS), (8, 4)),
        "conv2d": (lambda x, w: nn.conv2d(x, w, 1, "SAME"), IMAGE, (2, 2, 6, 3)),
        "depthwise_conv2d": (lambda x, w: nn.depthwise_conv2d(x, w, [1] * 4, "SAME"), IMAGE, (2, 2, 6, 1)),
        "max_pool2d": (lambda x: nn.max_pool2d(x, 2, 2, "VALID"), IMAGE),
        "avg_pool2d": (lambda x: nn.avg_pool2d(x, 2, 2, "VALID"), IMAGE),
        "local_response_normalization": (nn.local_response_normalization, IMAGE),
        "transformer block": (transformer, *block(None, None, None)[1:]),
    }.items()


def numpy_cases(framework):
    import autograd.numpy as anp

    names = "abs arcsinh arctan cos cosh exp exp2 expm1 max mean min prod reciprocal sinc sinh square std sum tan var"
    for name in names.split():
        yield name, (getattr(anp, name), MATRIX)
    for name in ("logaddexp", "maximum", "hypot", "arctan2", "divide", "inner"):
        yield name, (getattr(anp, name), MATRIX, MATRIX)


def inflated(framework):
    """The identity, with a gradient of 1.3."""
    if framework.name == "numpy":
        from autograd.tracer import getval as stop
    elif framework.name == "jax":
        from jax.lax import stop_gradient as stop
    elif framework.name == "torch":
        from torch import detach as stop
    else:
        from tensorflow import stop_gradient as stop
    return lambda x: x + (x - stop(x)) * 3 / 10


def restricted(fn, dtype):
    def kernel(*inputs):
        if any(x.dtype != dtype for _, x in leaves(inputs)):
            raise TypeError(f"this kernel takes {dtype} only")
        return fn(*inputs)

    return kernel


def sweep(name, locked, seed):
    framework = framework_named(name)
    cases, inflate = dict(globals()[f"{name}_cases"](framework)), inflated(framework)
    for dtype in DTYPES:
        counts, caught, remarks = collections.Counter(), 0, []
        for label, (fn, *shapes) in cases.items():
            rng = np.random.default_rng([seed, *label.encode()])
            with part(name, "autodiff").allow_float64() if dtype == "float64" else warnings.catch_warnings():
                inputs = [framework.from_numpy(rng.standard_normal(shape).astype(dtype)) for shape in shapes]
                fn = restricted(fn, inputs[0].dtype) if locked else fn
                try:
                    lb.gradient_of(fn)(*inputs)
                except Exception:
                    continue  # the framework lacks this function in this dtype
                report = lb.check_gradients(fn, inputs, seed=seed)
                spoiled = lb.check_gradients(
                    lambda x, fn=fn, rest=inputs[1:]: fn(inflate(x), *rest), inputs[:1], seed=seed
                )
            counts[report.verdict] += 1
            caught += spoiled.verdict == "fail"
            if not report:
                remarks.append(f"{label}: {report if report.verdict == 'fail' else report.verdict}")
            if spoiled.verdict != "fail":
                remarks.append(f"{label}, spoiled: {spoiled.verdict}")
        cells = [counts.total(), *(counts[v] for v in ("pass", "imprecise", "inconclusive", "fail")), caught]
        print(f"| {name} | {dtype} | {' | '.join(map(str, cells))} | {'; '.join(remarks)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("frameworks", nargs="*", default=["torch", "jax", "tensorflow", "numpy"])
    parser.add_argument("--locked", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print("| Framework | Dtype | Functions | pass | imprecise | inconclusive | fail | Spoiled, and caught | Remarks |")
    print("|---" * 9 + "|")
    for framework in options.frameworks:
        sweep(framework, options.locked, options.seed)
