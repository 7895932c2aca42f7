"""Gives a piece of work random numbers that follow from its place in the run, or refuses them."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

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


def seed_for(*place: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(place).encode()).digest()[:_SEED_BYTES])


class _States(NamedTuple):
    """Of the global generators."""

    of_python: tuple[Any, ...]
    of_numpy: Any
    of_cpu: Tensor
    of_gpu: Tensor | None

    @staticmethod
    def now(device: torch.device) -> "_States":
        of_gpu = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
        return _States(random.getstate(), np.random.get_state(), torch.get_rng_state(), of_gpu)

    def restore(self, device: torch.device) -> None:
        random.setstate(self.of_python)
        np.random.set_state(self.of_numpy)
        torch.set_rng_state(self.of_cpu)
        if self.of_gpu is not None:
            torch.cuda.set_rng_state(self.of_gpu, device)

    def comparable(self) -> tuple[object, ...]:
        of_torch = [x.numpy().tobytes() for x in (self.of_cpu, self.of_gpu) if x is not None]
        return self.of_python, _as_bytes(self.of_numpy), of_torch


def _as_bytes(numpy_state: Any) -> bytes:
    _, words, position, *_ = numpy_state
    return np.append(words, position).tobytes()


class Generators:
    """Stands in for the global generators of Python, NumPy and torch. A second `with` goes on where the first ended."""

    def __init__(self, device: torch.device, *place: object) -> None:
        self._device = device
        self._seed = seed_for(*place)
        self._first: _States | None = None

    def __enter__(self) -> Self:
        self._outer = _States.now(self._device)
        if self._first is None:
            self._start()
        else:
            self._last.restore(self._device)
        return self

    def __exit__(self, *_: object) -> None:
        self._last: _States = _States.now(self._device)
        self._outer.restore(self._device)

    def _start(self) -> None:
        random.seed(self._seed)
        np.random.seed(self._seed)
        torch.default_generator.manual_seed(self._seed)
        if self._device.type == "cuda":
            torch.cuda.manual_seed(self._seed)
        self._first = _States.now(self._device)

    @property
    def have_drawn(self) -> bool:
        return self._first is not None and self._first.comparable() != self._last.comparable()


def refusal_of_draws(who: str) -> ValueError:
    return ValueError(
        f"{who} draws random numbers for each micro-batch, so an example's would depend on the split; "
        'switch that off, draw them in the dataset, or pass split="fixed"'
    )


class _NoDraws(TorchFunctionMode):
    def __init__(self, who: str) -> None:
        super().__init__()
        self._who = who

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function in _DRAWS and result.ndim:
            raise refusal_of_draws(self._who)
        return result


@contextmanager
def without_draws(who: str) -> Iterator[None]:
    """One number of torch's is allowed, since a model may draw it to skip a layer for all examples alike."""
    before = _as_bytes(np.random.get_state())
    with _NoDraws(who):
        yield
    if _as_bytes(np.random.get_state()) != before:
        raise refusal_of_draws(who)
