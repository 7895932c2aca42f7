"""The three words of a log's hash, from a tensor's values in C order."""

import numpy as np
import torch


def _half(x):
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    return x ^ (x >> 13)


def _rest(x):
    x = x * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def words_of(x):
    x = x.float() if x.dtype in (torch.float16, torch.bfloat16) else x
    values = x.numpy().flatten()
    codes = values.view(f"u{values.itemsize}").astype(np.uint64)
    codes[values != values] = 2 ** (8 * values.itemsize - 1) - 1
    word = codes.astype(np.uint32) + _rest(_half((codes >> 32).astype(np.uint32)))
    spread = np.arange(1, len(word) + 1, dtype=np.uint32) * np.uint32(0x9E3779B1)
    weight = (spread ^ (spread >> 15)) * np.uint32(0x85EBCA6B) | 1
    return [int(terms.sum(dtype=np.uint32)) for terms in (_half(word), _rest(_half(word)), _rest(_half(word)) * weight)]
