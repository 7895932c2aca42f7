"""Long runs in bfloat16 with the default state, against torch's own optimizers in float32 on the same gradients."""

import pytest
import torch
from sampling import LONG, one_in

import lastbit.torch as lt

STEPS, SIZE = 20_000 if LONG else 1000, 512
# With a shorter memory, a short run reaches its steady state too.
BETAS = (0.9, 0.999) if LONG else (0.9, 0.995)
SETTINGS = {
    "RMSprop": {"momentum": 0.9},
    "SGD": {"momentum": 0.99},
    **{name: {"betas": BETAS} for name in ("Adam", "Adamax", "NAdam", "RAdam")},
    **{name: {} for name in ("Adagrad", "Adadelta", "Rprop")},
}
FRAGILE = [("RMSprop", {"centered": True}), ("Adam", {"amsgrad": True, "betas": BETAS})]


def last_steps(name, settings):
    """The sizes of the last steps of each run, over those in float32, and the runs' optimizers, that one first."""
    narrow = [lambda *given, **more: lt.low_precision(getattr(torch.optim, name)(*given, **more))]
    narrow += [getattr(lt, name)] if hasattr(lt, name) else []
    weights = [torch.zeros(SIZE), *(torch.zeros(SIZE, dtype=torch.bfloat16) for _ in narrow)]
    kinds = getattr(torch.optim, name), *narrow
    optimizers = [kind([x], **settings) for kind, x in zip(kinds, weights, strict=True)]
    generator = torch.Generator().manual_seed(0)
    means, sizes = 0.5 + 3 * torch.rand(SIZE, generator=generator), torch.zeros(len(weights))
    for step in range(STEPS):
        gradient = (means * (1 + 0.1 * torch.randn(SIZE, generator=generator))).bfloat16()
        for x, optimizer in zip(weights, optimizers, strict=True):
            x.zero_().grad = gradient.to(x.dtype)
            optimizer.step()
        if step >= STEPS * 0.9:
            sizes += torch.stack([x.float().abs().mean() for x in weights])
    return (sizes[1:] / sizes[0]).tolist(), optimizers


@pytest.mark.parametrize("name", one_in(3, list(SETTINGS)))
def test_state_that_has_16_bits_gives_steps_of_float32s_size(name):
    ratios, _ = last_steps(name, SETTINGS[name])
    assert ratios == pytest.approx([1] * len(ratios), abs=0.01)


@pytest.mark.parametrize(("name", "settings"), FRAGILE)
def test_differences_and_maxima_follow_float32(name, settings):
    ratios, (wide, *others) = last_steps(name, settings)
    assert ratios == pytest.approx([1, 1], abs=0.001)
    [expected] = wide.state.values()
    for optimizer in others:
        [state] = optimizer.state.values()
        for slot in expected.keys() - {"step"}:
            torch.testing.assert_close(state[slot], expected[slot], rtol=1e-4, atol=0)
