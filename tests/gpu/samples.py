import numpy as np
import torch

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


def normal(shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)).to(dtype)


def scattered(shape, dtype, seed=0):
    """Values from the whole range of the dtype, subnormals included."""
    info, generator = torch.finfo(dtype), torch.Generator().manual_seed(seed)
    powers = torch.empty(shape, dtype=torch.float64)
    powers.uniform_(np.log2(info.tiny) + np.log2(info.eps), np.log2(info.max) - 3, generator=generator)
    return (normal(shape, torch.float64, seed) * torch.exp2(powers)).to(dtype)


def cancelling(rows, pairs, dtype):
    """Rows in which values of every size cancel, and leave three."""
    noise, rest = scattered((rows, pairs), dtype), normal((rows, 3), dtype) * scattered((rows, 1), dtype, 1).abs()
    return torch.cat([noise, rest, -noise.flip(1)], 1)
