"""The GPU kernels beside torch's own. Needs a CUDA GPU with 16 GB."""

import itertools
import sys
from functools import partial
from unittest.mock import patch

import torch
import triton
from harness import heading, row

import lastbit as lb
import lastbit.torch as lbt
from lastbit._engines.gpu.products import multiply
from lastbit._engines.gpu.products.by_float64 import Float64Route
from lastbit._engines.gpu.products.by_residues import ResidueRoute

SIZE = 2**28
CALLS = 20


def compare(name, ours, peer_name, peer, target=None):
    """Time a run of calls, as a training loop queues them, and wait for the GPU at the end."""

    def queued(job):
        calls = itertools.count()  # the harness makes one call to warm up, and then runs of CALLS

        def call():
            job()
            if next(calls) % CALLS == 0:
                torch.cuda.synchronize()

        return call

    row(name, queued(ours), peer_name, queued(peer), target, rounds=5, calls=CALLS)


def casts(x):
    heading("Casts of 2^28 float32 values")
    for dtype, target in ((torch.bfloat16, 1.2), (torch.float8_e4m3fn, 1.5)):
        name = str(dtype).removeprefix("torch.")
        peer = "`.to`", lambda dtype=dtype: x.to(dtype)
        compare(f"stochastic_cast to {name}", lambda dtype=dtype: lb.stochastic_cast(x, dtype, 1), *peer, target)
        compare(f"cast to {name}", lambda dtype=dtype: lb.cast(x, dtype), *peer)
    odd = "stochastic_cast to bfloat16, odd offset"
    compare(odd, lambda: lb.stochastic_cast(x, "bfloat16", 1, offset=3), "`.to`", lambda: x.bfloat16(), 1.5)


def reductions(x):
    heading("Reductions of 2^28 values")

    def total(name, x, axis=None, target=1.2):
        compare(f"sum, {name}", lambda: lb.sum(x, axis), "`torch.sum`", lambda: x.sum(axis), target)

    total("float32", x)
    total("bfloat16", x.bfloat16())
    total("float64", x.double())
    compare("mean, float32", lambda: lb.mean(x), "`torch.mean`", x.mean, 1.2)
    compare("norm, float32", lambda: lb.norm(x), "`torch.norm`", x.norm, 1.2)
    for length in (4, 128, 4096):
        total(f"float32 rows of {length}", x.view(-1, length), 1)
    total("bfloat16 rows of 4096", x.bfloat16().view(-1, 4096), 1)
    for columns in (64, 16384):
        total(f"{columns} float32 columns", x.view(-1, columns), 0)
    total("float32 with a NaN", torch.cat([x[1:], x[:1] * torch.nan]))
    half = x[: SIZE // 2] * torch.exp2(torch.randint_like(x[: SIZE // 2], -40, 40))
    total("float32 from 2^-40 to 2^40 that cancel", torch.cat([half, -half]), target=None)
    total("float32, only 1000 values", x[:1000], target=2)


def spreads_and_dots(x):
    heading("Variances and dot products of 2^28 values")
    y, rows, columns = x.flip(0), x.view(-1, 4096), x.view(-1, 16384)
    cases = [("float32", x, None), ("bfloat16", x.bfloat16(), None), ("float64", x.double(), None)]
    for name, values, axis in [*cases, ("float32 rows of 4096", rows, 1), ("16384 float32 columns", columns, 0)]:
        for function in ("var", "std"):
            ours, theirs = (partial(getattr(module, function), values, axis, correction=1) for module in (lb, torch))
            compare(f"{function}, {name}", ours, f"`torch.{function}`", theirs, 1.2)
    compare("dot, float32", partial(lb.dot, x, y), "`torch.dot`", partial(torch.dot, x, y), 1.2)
    for name, other in (("float32 rows of 4096", y.view(rows.shape)), ("the same, with one vector", y[:4096])):
        peer = "`torch.linalg.vecdot`", partial(torch.linalg.vecdot, rows, other)
        compare(f"vecdot, {name}", partial(lb.vecdot, rows, other), *peer, 1.2)
    mask = y > 0
    compare("sum with where=", lambda: lb.sum(x, where=mask), "`where` and `sum`", lambda: x.where(mask, 0).sum(), 1.2)


def scans(x):
    heading("Prefix sums and normalize of 2^28 float32 values")
    sizes = x.abs()
    for name, shape, axis in (("one row", -1, 0), *((f"rows of {n}", (-1, n), 1) for n in (128, 4096))):
        values, weights = x.view(shape), sizes.view(shape)
        compare(
            f"cumsum, {name}", partial(lb.cumsum, values, axis), "`torch.cumsum`", partial(values.cumsum, axis), 1.2
        )
        peer = "`x / x.sum()`", lambda weights=weights, axis=axis: weights / weights.sum(axis, keepdim=True)
        compare(f"normalize, {name}", partial(lb.normalize, weights, axis), *peer, 1.2)


def products():
    heading("Matrix products")
    torch.set_float32_matmul_precision("highest")

    def product(name, x, y, target=None):
        compare(f"matmul, {name}", lambda: lb.matmul(x, y), "`torch.matmul`", lambda: x @ y, target)

    x, y = torch.randn(2, 4096, 4096, device="cuda")
    for dtype, target in ((torch.bfloat16, 6), (torch.float16, None), (torch.float32, 1)):
        name = str(dtype).removeprefix("torch.")
        a, b = x.to(dtype), y.to(dtype)
        product(f"{name}, 4096³", a, b, target)
        product(f"{name}, 4096³, `x @ W.T`", a, b.T, target)
        product(f"{name}, 4096³, a weight's gradient", a.T, b, target)
        for route in (ResidueRoute, Float64Route):
            with patch.object(multiply, "route_for", lambda *_, route=route: route):
                product(f"{name}, 4096³, `x @ W.T`, by `{route.__name__}`", a, b.T)
        for rows in (1, 4, 8, 16, 256):
            product(f"{name}, {rows} × 4096², `x @ W.T`", a[:rows], b.T, 1.5 if rows == 1 else None)
        product(f"{name}, 1 × 4096²", a[:1], b, 1.5)
        one_row = graphed(partial(lb.matmul, a[:1], b.T)), graphed(partial(torch.matmul, a[:1], b.T))
        compare(f"matmul, {name}, 1 × 4096², in a graph", one_row[0], "`torch.matmul`", one_row[1], 1.5)
        for lines in (4, 64):
            product(f"{name}, {lines} × {a.numel() // lines:,} × {lines}", a.view(lines, -1), b.view(lines, -1).T)
    product("bfloat16, 16384 × 8192 × 4096", x.bfloat16().repeat(4, 2), y.bfloat16().repeat(1, 2).T)
    product("bfloat16, 4096³, with infinities", x.bfloat16().where(x < 3.5, torch.inf), y.bfloat16())
    product("bfloat16, 4096³, with outliers", (x * torch.where(x[0] > 3, 1000, 1)).bfloat16(), y.bfloat16())
    product("float32, 64 batches of 512 × 64 × 512", x[:512].view(64, 512, 64), y[:512].view(64, 64, 512))
    product("float32, 4096³, triangular", x.triu(), y.triu())
    product("float64, 1024³", x[:1024, :1024].double(), y[:1024, :1024].double())


def functions(x):
    heading("Functions of 2^28 float32 values")
    for name in ("exp", "tanh", "erf", "sigmoid"):
        compare(name, partial(getattr(lb.math, name), x), "torch's", getattr(x, name))
    for name in ("softmax", "log_softmax"):
        for length in (128, 32768):
            rows = x.view(-1, length)
            compare(
                f"{name}, rows of {length}",
                partial(getattr(lb, name), rows),
                "torch's",
                partial(getattr(rows, name), 1),
            )


def graphed(step):
    step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return graph.replay


def training(name, shapes):
    def optimizer(kind, **options):
        weights = [torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes]
        for x in weights:
            x.grad = torch.randn_like(x)
        return kind(weights, **options)

    ours, theirs = optimizer(lbt.AdamW), optimizer(torch.optim.AdamW, fused=True)
    gradients = [x.grad for x in ours.param_groups[0]["params"]]
    compare(f"AdamW, {name}", ours.step, "torch's fused", theirs.step, 1.1)
    peer = "`get_total_norm`", lambda: torch.nn.utils.get_total_norm(gradients)
    compare(f"global_norm, {name}", lambda: lb.global_norm(gradients), *peer, 1.1)
    compare(f"8-bit AdamW, {name}", optimizer(lbt.AdamW, state_dtype="8bit").step, "torch's fused", theirs.step)
    ours, theirs = optimizer(lbt.AdamW, capturable=True), optimizer(torch.optim.AdamW, fused=True, capturable=True)
    compare(f"AdamW in a graph, {name}", graphed(ours.step), "torch's fused, in a graph", graphed(theirs.step))


def main():
    if not torch.cuda.is_available():
        sys.exit("torch sees no CUDA GPU; `make bench` times the CPU kernels")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")
    torch.manual_seed(0)
    x = torch.randn(SIZE, device="cuda")
    casts(x)
    reductions(x)
    spreads_and_dots(x)
    scans(x)
    products()
    functions(x)
    heading("Training with bfloat16 weights")
    training("2^28 weights", [(2**14, 2**14)])
    training("300 tensors, 2^28 weights", [(1024,), (1001,), (1024, 1024), (3072, 1024), (256, 1024)] * 60)


if __name__ == "__main__":
    main()
