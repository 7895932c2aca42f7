"""Kernels with backward passes of their own, which save and round what fused ones do. Model-labelled as right."""

import torch
import torch.nn.functional as F


def with_gradient_times(fn, factor):
    """`fn`, with a wrong gradient for its first input."""

    def kernel(x, *rest):
        x = x.clone()
        if x.requires_grad:
            x.register_hook(lambda gradient: gradient * factor)
        return fn(x, *rest)

    return kernel


class Flash(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v):
        scores = q.float() @ k.float().mT / q.shape[-1] ** 0.5
        lse = scores.logsumexp(-1, keepdim=True)
        out = ((scores - lse).exp().to(q.dtype).float() @ v.float()).to(q.dtype)
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    def backward(ctx, g):
        dtype, (q, k, v, out, lse) = g.dtype, (x.float() for x in ctx.saved_tensors)
        g, scale = g.float(), q.shape[-1] ** -0.5
        p = (q @ k.mT * scale - lse).exp()
        ds = (p * (g @ v.mT - (g * out).sum(-1, keepdim=True))).to(dtype).float()
        return (ds @ k * scale).to(dtype), (ds.mT @ q * scale).to(dtype), (p.to(dtype).float().mT @ g).to(dtype)


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        factor = (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        ctx.save_for_backward(normal := (x * factor).to(x.dtype), w, factor)
        return normal * w

    @staticmethod
    def backward(ctx, g):
        normal, w, factor = ctx.saved_tensors
        h = (g * w).float()
        return (factor * (h - normal * (h * normal).mean(-1, keepdim=True))).to(g.dtype), (g * normal).sum(0)


class LinearLoss(torch.autograd.Function):
    """Cross-entropy of `x @ w.T`, in chunks of rows, against labels 0, 1, 2 and so on."""

    @staticmethod
    def forward(ctx, x, w):
        loss, dx, dw = 0, [], 0
        for rows in torch.arange(len(x)).split(8):
            logits = (x[rows] @ w.T).float()
            loss += F.cross_entropy(logits, rows, reduction="sum")
            slopes = ((logits.softmax(-1) - F.one_hot(rows, len(w))) / len(x)).to(x.dtype)
            dx, dw = [*dx, slopes @ w], dw + (slopes.T @ x[rows]).float()
        ctx.save_for_backward(torch.cat(dx), dw.to(w.dtype))
        return loss / len(x)

    @staticmethod
    def backward(ctx, g):
        return tuple((g * x.float()).to(x.dtype) for x in ctx.saved_tensors)


def mlp(x, up, down):
    return F.relu(F.layer_norm(x, x.shape[-1:]) @ up) @ down


BACKWARD_KERNELS = {
    "flash attention": (Flash.apply, F.scaled_dot_product_attention, [(2, 24, 16)] * 3),
    "RMS norm": (RmsNorm.apply, lambda x, w: F.rms_norm(x, (64,), w, 1e-6), [(24, 64), (64,)]),
    "linear and loss": (LinearLoss.apply, lambda x, w: F.cross_entropy(x @ w.T, torch.arange(24)), [(24, 8), (40, 8)]),
    "MLP": (mlp, mlp, [(32, 32), (32, 64), (64, 16)]),
}
