"""Factorisations in the reproducible mode beside stock torch's. Any arguments choose tables by their titles."""

import sys
from functools import partial

from harness import heading, row, use_threads

use_threads(1)

import torch  # noqa: E402
from torch import linalg  # noqa: E402

from lastbit.torch import reproducible  # noqa: E402

torch.manual_seed(0)


def beside_torch(label, job, target=None, rounds=3, repeats=1):
    def repeated():
        for _ in range(repeats):
            job()

    row(label, reproducible()(repeated), "stock torch", repeated, target, rounds=rounds)


def jobs(*batch, size, dtype=torch.float32):
    x = torch.randn(*batch, size, size, dtype=dtype)
    positive = x @ x.mH / size + torch.eye(size)
    triangle = linalg.cholesky(positive)
    return {
        "solve": partial(linalg.solve, x, x[..., :1]),
        "inv": partial(linalg.inv, x),
        "slogdet": partial(linalg.slogdet, x),
        "cholesky": partial(linalg.cholesky, positive),
        "solve_triangular": partial(linalg.solve_triangular, triangle, x, upper=False),
        "qr": partial(linalg.qr, x),
        "eigh": partial(linalg.eigh, positive),
        "svd": partial(linalg.svd, x),
        "svdvals": partial(linalg.svdvals, x),
        "lstsq": partial(linalg.lstsq, x[..., : size // 2 + 1], x[..., :1]),
        "matrix_exp": partial(linalg.matrix_exp, x / size**0.5),
    }


def targets():
    beside_torch("`orthogonal_`, 1024²", partial(torch.nn.init.orthogonal_, torch.empty(1024, 1024)), 10)
    beside_torch("`svd`, 576²", partial(linalg.svd, torch.randn(576, 576)), 30)


def large():
    for name, job in jobs(size=576).items():
        beside_torch(f"`{name}`, 576²", job)
    beside_torch("`svd`, 1536 × 576", partial(linalg.svd, torch.randn(1536, 576), full_matrices=False))
    beside_torch("`svd`, 576² of rank 8", partial(linalg.svd, torch.randn(576, 8) @ torch.randn(8, 576)))
    beside_torch("`inv`, 576² identity", partial(linalg.inv, torch.eye(576)))


def other_dtypes():
    for dtype in (torch.float64, torch.complex64):
        for name, job in jobs(size=384, dtype=dtype).items():
            beside_torch(f"`{name}`, 384², {str(dtype).removeprefix('torch.')}", job)


def batches():
    for count, size in ((20_000, 3), (200, 32)):
        for name, job in jobs(count, size=size).items():
            beside_torch(f"`{name}`, {count:,} of {size}²", job)


def small():
    for name, job in jobs(size=4).items():
        beside_torch(f"`{name}`, 4², 100 calls", job, repeats=100)


for table in (targets, large, other_dtypes, batches, small):
    if any(word in table.__name__ for word in sys.argv[1:] or [""]):
        heading(table.__name__.replace("_", " ").capitalize())
        table()
