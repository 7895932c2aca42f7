"""Never edit `v2/` or these digests to make a test pass: users hold files and results like them.

The file holds `{name: (weights, state_dict)}` after `begun(name)`, as the first code to write version 2 saved it.
"""

from hashlib import sha256
from pathlib import Path

import pytest
import torch

import lastbit.torch as lt

FILE = Path(__file__).with_name("v2") / "torch_8_bit_state_dicts.pt"
OPTIONS = {"AdamW": {}, "SGD": {"momentum": 0.9}}
AT_STEP_2 = {"AdamW": "7153f54db72a88a7", "SGD": "2f1381e4307951ef"}
AT_STEP_5 = {"AdamW": "405f9385b25cbe01", "SGD": "cd637f2a3ca966dd"}


def numbers(shape, turn):
    """Exact in bfloat16, and spread over more than the range of a block."""
    index = torch.arange(shape.numel()).view(shape) + 5 * turn
    return ((index * 13 % 31 - 15) / (1 << index * 7 % 23)).bfloat16()


def stepped(optimizer, steps):
    for step in steps:
        for x in optimizer.param_groups[0]["params"]:
            x.grad = numbers(x.shape, step)
        optimizer.step()
    optimizer.zero_grad()
    return optimizer


def begun(name, state_dtype="8bit"):
    weights = [numbers(torch.Size(shape), 9) for shape in ((2, 2, 32), (3, 5, 9), (2, 8), (2, 7), (40,))]
    return stepped(getattr(lt, name)(weights, 0.01, seed=3, state_dtype=state_dtype, **OPTIONS[name]), range(2))


def digest(optimizer):
    found = [
        pair for x in optimizer.param_groups[0]["params"] for pair in [("", x), *sorted(optimizer.state[x].items())]
    ]
    parts = [(name, str(x.dtype), tuple(x.shape), x.flatten().view(torch.uint8).tolist()) for name, x in found]
    return sha256(repr(parts).encode()).hexdigest()[:16]


@pytest.mark.parametrize("name", OPTIONS)
def test_a_seed_gives_the_same_bits_and_version_2_goes_on_from_them(name):
    weights, saved = torch.load(FILE, weights_only=True)[name]
    assert saved["param_groups"][0]["lastbit_version"] == 2
    loaded = getattr(lt, name)(weights)
    loaded.load_state_dict(saved)
    for optimizer in (begun(name), loaded):
        assert digest(optimizer) == AT_STEP_2[name]
        assert digest(stepped(optimizer, range(2, 5))) == AT_STEP_5[name]


def converted():
    first = begun("AdamW", None)
    assert first.state_dict()["param_groups"][0]["lastbit_version"] == 1
    second = lt.AdamW(first.param_groups[0]["params"], state_dtype="8bit")
    second.load_state_dict(first.state_dict())
    return second


def test_version_1_converts_to_the_same_bits():
    assert digest(converted()) == "e7c1bb1bea0ba9d5"
