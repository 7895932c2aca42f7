"""Gives a piece of work random numbers that follow from its place in the run, or refuses them."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_SEED_BYTES = 4  # as many as NumPy's global generator takes
_DRAWS = frozenset(
    [
        *(getattr(torch, name) for name in ["bernoulli", "multinomial", "normal", "poisson", "randperm"]),
        *(getattr(torch, name + form) for name in ["rand", "randint", "randn"] for form in ("", "_like")),
        *(getattr(Tensor, name) for name in ["bernoulli", "bernoulli_", "exponential_", "multinomial"]),
        *(getattr(Tensor, name) for name in ["normal_", "random_", "uniform_"]),
    ]
)


@contextmanager
def seeded(device: torch.device, *place: object) -> Iterator[None]:
    """Seed the generators of Python, NumPy and torch, and put their states back afterwards."""
    seed = int.from_bytes(hashlib.sha256(repr(place).encode()).digest()[:_SEED_BYTES])
    on_gpu = device.type == "cuda"
    of_python = random.getstate()
    of_numpy = np.random.get_state()
    try:
        with torch.random.fork_rng([device] if on_gpu else [], device_type="cuda"):
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            if on_gpu:
                torch.cuda.manual_seed(seed)
            yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)


class _NoDraws(TorchFunctionMode):
    def __init__(self, refusal: str) -> None:
        super().__init__()
        self._refusal = refusal

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function in _DRAWS and result.ndim:
            raise ValueError(self._refusal)
        return result


def _numpy_state() -> bytes:
    _, words, position, *_ = np.random.get_state()
    return np.append(words, position).tobytes()


@contextmanager
def without_draws(who: str) -> Iterator[None]:
    """One number of torch's is allowed, since a model may draw it to skip a layer for all examples alike."""
    refusal = (
        f"{who} draws random numbers for each micro-batch, so an example's would depend on the split; "
        'switch that off, draw them in the dataset, or pass split="fixed"'
    )
    before = _numpy_state()
    with _NoDraws(refusal):
        yield
    if _numpy_state() != before:
        raise ValueError(refusal)
