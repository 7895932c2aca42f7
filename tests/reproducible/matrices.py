"""Families of matrices that are hard to factorise. Each has the same bits everywhere."""

import numpy as np
import torch

from lastbit.torch import reproducible

DTYPES = torch.float32, torch.float64, torch.complex64, torch.complex128


def uniform(*shape, dtype=torch.float64, seed=0):
    """Between −1 and 1, with all of the dtype's bits in use."""
    words = np.random.PCG64(seed).random_raw((*shape, 2)).view(np.int64)
    parts = torch.from_numpy((words >> 10) / 2**53)
    return (torch.view_as_complex(parts) if dtype.is_complex else parts[..., 0]).to(dtype).contiguous()


def _falling(count, bits):
    return torch.tensor([1 / 2 ** (bits * i // max(count - 1, 1)) for i in range(count)], dtype=torch.float64)


def families(height, width, dtype):
    """By name. Those in `DEFICIENT` lack full rank."""
    wide = torch.complex128 if dtype.is_complex else torch.float64
    bits, extreme = (18, 2.0**110) if dtype.to_real() is torch.float32 else (44, 2.0**950)
    short = min(height, width)
    with reproducible():
        x = uniform(height, width, dtype=wide)
        left = torch.linalg.qr(uniform(height, short, dtype=wide, seed=1)).Q
        right = torch.linalg.qr(uniform(width, short, dtype=wide, seed=2)).Q.mH
        found = {
            "plain": x,
            "ill-conditioned": left * _falling(short, bits) @ right,
            "graded": _falling(height, bits // 2)[:, None] * x * _falling(width, bits // 2),
            "repeated values": left * (1 + torch.arange(short) % 2) @ right,
            "huge": x * extreme,
            "tiny": x / extreme,
            "of rank 2": (x[:, :2] * 4).real.round().to(wide) @ (x[:2] * 4).real.round().to(wide),
            "zeros": x * 0,
        }
    return {name: matrix.to(dtype) for name, matrix in found.items()}


DEFICIENT = "of rank 2", "zeros"
