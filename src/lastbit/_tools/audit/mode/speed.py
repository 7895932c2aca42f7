"""How many times as long a model's training step takes in the mode."""

import time

import torch

from lastbit.torch import reproducible

from .models import Model

# Each side takes its quickest step. The first is slow, since it plans and loads. A slow machine stops early.
_FEWEST_STEPS, _MOST_STEPS = 2, 12
_ENOUGH_SECONDS = 0.5


def _quickest_step(model: Model, device: str, *, in_mode: bool) -> float:
    times: list[float] = []
    with reproducible(enabled=in_mode), torch.random.fork_rng(devices=[]):
        step = model.stepper(model.case.inputs(device))
        while len(times) < _FEWEST_STEPS or (len(times) < _MOST_STEPS and sum(times[1:]) < _ENOUGH_SECONDS):
            start = time.perf_counter()
            step()
            if device.startswith("cuda"):
                torch.cuda.synchronize(device)
            times.append(time.perf_counter() - start)
    return min(times)


def slowdown(model: Model, device: str) -> float:
    """On one thread. On a busy machine several would wait for each other, for up to a hundred times the work."""
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        return _quickest_step(model, device, in_mode=True) / _quickest_step(model, device, in_mode=False)
    finally:
        torch.set_num_threads(threads)
