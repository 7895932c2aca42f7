"""Exact matrix products beside torch's and NumPy's. Any arguments choose the tables whose titles contain them."""

import sys
import tracemalloc
from functools import partial

from harness import heading, row, use_threads

use_threads(1)

import numpy as np  # noqa: E402
import torch  # noqa: E402

import lastbit as lb  # noqa: E402
from lastbit._engines.cpu.products.workspace import Workspace  # noqa: E402

torch.manual_seed(0)
LAYER = (512, 576, 1536)


def operands(m, k, n, batch=(), dtype=torch.float32):
    return torch.randn(*batch, m, k, dtype=dtype), torch.randn(*batch, k, n, dtype=dtype)


def transposed(x):
    """The same values, stored as `nn.Linear` stores a weight."""
    return x.mT.contiguous().mT


def beside_torch(label, x, y, target=None, dtype=None, **timing):
    """lastbit gets the operands in `dtype`, and torch as they are."""
    ours = partial(lb.matmul, x.to(dtype), y.to(dtype))
    row(label, ours, str(x.dtype).replace("torch.", "torch "), partial(torch.matmul, x, y), target, **timing)


def beside_both(label, x, y, target=None, **timing):
    beside_torch(label, x, y, target, **timing)
    row(label, partial(lb.matmul, x, y), "NumPy", partial(np.matmul, x.numpy(), y.numpy()), **timing)


def beside_normal(label, x, y, target=None, **timing):
    usual = partial(lb.matmul, torch.randn_like(x), torch.randn_like(y))
    row(label, partial(lb.matmul, x, y), "normal values", usual, target, **timing)


def large():
    for name, shape, rounds in (("2048³", (2048,) * 3, 5), ("512 × 576 × 1536", LAYER, 25)):
        x, y = operands(*shape)
        beside_both(f"{name}, float32", x, y, 2.6, rounds=rounds)
        beside_torch(f"{name}, `x @ W.T`", x, transposed(y), 2.6, rounds=rounds)
    beside_torch("16 batches of 512 × 64 × 512", *operands(512, 64, 512, (16,)), 3, rounds=15)
    beside_torch("256 × 16,384 × 256", *operands(256, 16384, 256), 3.5, rounds=15)
    beside_both("1024³, float64", *operands(1024, 1024, 1024, dtype=torch.float64), 25, rounds=3)


def few_rows():
    x, y = operands(64, 4096, 4096)
    for name, weight in (("`x @ W`", y), ("`x @ W.T`", transposed(y))):
        for rows in (1, 2, 3, 4, 5, 8, 16, 64):
            beside_both(f"{rows} × 4096², {name}", x[:rows], weight, 1.3 if rows <= 4 else None, rounds=15)
        beside_torch(f"1 × 4096², bfloat16, {name}", x[:1], weight, 1.3, torch.bfloat16, rounds=15)


def small():
    for shape in ((4, 4, 4), (64, 64, 64), (1, 576, 576)):
        beside_both(" × ".join(map(str, shape)), *operands(*shape), calls=200)
    for count, *shape in ((100_000, 4, 4, 4), (4096, 16, 16, 16), (256, 64, 64, 64), (96, 1, 64, 512)):
        beside_torch(f"{count:,} batches of " + " × ".join(map(str, shape)), *operands(*shape, (count,)))


def models():
    """The products of SmolLM2-135M, and a convolution. Weights hold bfloat16 values, as in a checkpoint."""
    for n, k in ((576, 576), (192, 576), (1536, 576), (576, 1536), (49152, 576)):
        x, weight = torch.randn(256, k), (torch.randn(n, k) / 30).bfloat16().float()
        for rows, timing in ((1, {"calls": 1 + 10**7 // (n * k)}), (256, {"rounds": 3 if n > 2000 else 15})):
            beside_torch(f"{rows} × {k} × {n}, `x @ W.T`", x[:rows], weight.T, **timing)
    x, g, weight = torch.randn(256, 576), torch.randn(256, 1536), torch.randn(1536, 576)
    beside_torch("1536 × 256 × 576, `g.T @ x`", g.T, x, rounds=15)
    for rows in (1, 256):
        narrow = partial(lb.matmul, x[:rows].bfloat16(), weight.bfloat16().T, dtype=torch.float32)
        peer = partial(torch.matmul, x[:rows], weight.T)
        row(f"{rows} × 576 × 1536, bfloat16 to float32", narrow, "torch float32", peer, rounds=15)
    q, k, v = torch.randn(3, 256, 9, 64).transpose(1, 2)
    p = (q @ k.mT / 8 + torch.full((256, 256), -torch.inf).triu(1)).softmax(-1)
    beside_torch("9 heads of 256 × 64 × 256, `q @ k.mT`", q, k.mT, rounds=15)
    beside_torch("9 heads of 256 × 256 × 64, causal `p @ v`", p, v, rounds=15)
    beside_torch("9 heads of 256 × 256 × 64, causal `p.mT @ g`", p.mT, v, rounds=15)
    beside_torch("9 heads of 1 × 64 × 256, `q @ k.mT`", q[:, -1:], k.mT, calls=50)
    beside_torch("9 heads of 1 × 256 × 64, `p @ v`", p[:, -1:], v, calls=50)
    filters, patches = operands(64, 576, 3136)
    beside_torch("64 × 576 × 3136, by ReLU", filters, patches.relu(), rounds=15)


def everyday_values():
    for name, shape in (("", LAYER), ("4 × 4096², ", (4, 4096, 4096))):
        x, y = operands(*shape)
        one_hot = torch.nn.functional.one_hot(torch.randint(shape[1], shape[:1]), shape[1]).float()
        beside_normal(f"{name}whole numbers near 3", (x * 3).round(), (y * 3).round(), 2)
        beside_normal(f"{name}whole numbers near 1000", (x * 1000).round(), (y * 1000).round(), 2)
        beside_normal(f"{name}one-hot rows by ReLU", one_hot, y.relu(), 2)
        beside_normal(f"{name}ReLU by ReLU", x.relu(), y.relu(), 2)
        beside_normal(f"{name}ReLU by ReLU, 98% zeros", (x - 2).relu(), (y - 2).relu(), 2)
        masked = (z * (torch.rand_like(z) < 0.02) for z in (x, y))
        beside_normal(f"{name}98% of both set to zero", *masked)
    for dtype in (torch.float32, torch.float64):
        (x, y), name = operands(768, 768, 768, dtype=dtype), str(dtype).removeprefix("torch.")
        q, special = torch.linalg.qr(x)[0].contiguous(), x.clone()
        special[::3, 5], special[1::3, 7] = torch.nan, torch.inf
        kinds = {
            "rows with NaN or ∞": (special, y),
            "zeros": (x * 0, y),
            "triangular": (x.triu(), y.triu()),
            "block-diagonal": [torch.block_diag(*z[:64, :].reshape(12, 64, 64)) for z in (x, y)],
            "`Q.T @ Q`": (q.T, q),
            "tiny": (x * torch.finfo(dtype).tiny, y),
            "huge": (x * (torch.finfo(dtype).max / 100), y),
        }
        for kind, pair in kinds.items():
            beside_normal(f"768³, {name}, {kind}", *pair, rounds=3)


def scale():
    x, y = operands(4416, 4416, 4416)
    beside_torch("4416³, ten times the work of 2048³", x, y, rounds=2)
    beside_torch("64 × 1,000,000 × 64", *operands(64, 10**6, 64), rounds=3)
    use_threads(2)
    torch.set_num_threads(2)
    for name, shape in (("2048³", (2048,) * 3), ("512 × 576 × 1536", LAYER), ("1 × 4096²", (1, 4096, 4096))):
        beside_torch(f"{name}, two threads", *operands(*shape), rounds=9)
    use_threads(1)
    torch.set_num_threads(1)
    Workspace._free.clear()
    tracemalloc.start()
    size = lb.matmul(x, y).nbytes
    print(f"\nPeak memory beyond the result of 4416³: {(tracemalloc.get_traced_memory()[1] - size) / 1e6:.0f} MB.")


for table in (large, few_rows, small, models, everyday_values, scale):
    if any(word in table.__name__ for word in sys.argv[1:] or [""]):
        heading(table.__name__.replace("_", " ").capitalize())
        table()
