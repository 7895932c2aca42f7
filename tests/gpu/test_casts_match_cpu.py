import numpy as np
import pytest
import torch

import lastbit as lb
from lastbit._operations.rounding import Cast


def patterns(dtype, size, seed=0):
    """Random bit patterns, ordinary values, halfway cases and special values."""
    generator = torch.Generator().manual_seed(seed)
    dtype = getattr(torch, dtype)
    x = torch.randint(256, (size * dtype.itemsize,), dtype=torch.uint8, generator=generator).view(dtype)
    if dtype.is_floating_point:
        ordinary = torch.randn(size, dtype=torch.float64, generator=generator) * 40
        ordinary[::2] = ordinary[::2].mul(4).round() / 4
        special = torch.tensor([0.0, -0.0, np.inf, -np.inf, np.nan, 1e-40, -1e-45, 464, 65520, 1 + 2**-8])
        ordinary[:10] = special[:size]
        x[: size // 2] = ordinary[: size // 2].to(dtype)
    return x


PAIRS = [
    ("float32", "bfloat16"),
    ("float32", "float16"),
    ("float32", "float8_e4m3fn"),
    ("float32", "int8"),
    ("float64", "float32"),
    ("float64", "bfloat16"),
    ("float64", "int64"),
    ("bfloat16", "float8_e5m2fnuz"),
    ("bfloat16", "float8_e8m0fnu"),
    ("float16", "float64"),
    ("float8_e5m2", "float16"),
    ("int64", "float32"),
    ("int32", "bfloat16"),
    ("int16", "uint8"),
]
MODES = ["nearest_even", "nearest_away", "toward_zero", "up", "down", "to_odd"]


@pytest.mark.parametrize(("source", "target"), PAIRS)
def test_casts(gpu, source, target):
    x = patterns(source, gpu.size(1003, 2**22 + 3))
    for mode in {"nearest_even", MODES[PAIRS.index((source, target)) % 6]}:
        gpu.agrees(lambda x, mode=mode: lb.cast(x, target, rounding=mode, saturate=mode in MODES[1::2]), x)
    gpu.agrees(lambda x: lb.stochastic_cast(x, target, 2**63 + 12345), x)


@pytest.mark.parametrize("alg", ["philox", "threefry"])
@pytest.mark.parametrize("offset", [8, 5, 2**32 - 16, 2**35 - 8, 2**35 - 62, 2**34 - 9, 2**56 - 2**21])
def test_noise_follows_the_offset(gpu, alg, offset):
    x = patterns("float32", gpu.size(131, 2**20 + 3))
    gpu.agrees(lambda x: lb.stochastic_cast(x, "bfloat16", (7, 2**32 - 1), alg=alg, offset=offset), x)


@pytest.mark.parametrize("alg", ["philox", "threefry"])
@pytest.mark.parametrize("offset", [0, 3])
def test_later_digits_settle_ties(gpu, alg, offset):
    def rounded(x):
        return lb.stochastic_cast(x, "int32", 5, alg=alg, offset=offset)

    # Bisect for each element's uniform number. Values so close to it tie in their first two digits.
    below = torch.zeros(64, dtype=torch.float64)
    for bit in range(1, 41):
        below += (rounded(below + 2.0**-bit) == 0) * 2.0**-bit
    assert gpu.agrees(rounded, below).eq(0).all()
    assert gpu.agrees(rounded, below + 2.0**-40).eq(1).all()


@pytest.mark.parametrize(
    ("offset", "target"),
    list(enumerate(["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e4m3fn"] * 2)),
)
def test_the_short_cut_to_float8(gpu, offset, target):
    """Most tiles are in range, so that they take it. The last has values that are not."""
    info, generator = torch.finfo(getattr(torch, target)), torch.Generator().manual_seed(offset)
    powers = torch.empty(gpu.size(3072, 2**22)).uniform_(
        np.log2(info.tiny) - 14, np.log2(info.max), generator=generator
    )
    x = torch.exp2(powers).clamp(max=info.max) * torch.randn(powers.shape, generator=generator).sign()
    x[:5], x[-1] = torch.tensor([0, -0.0, -1e-40, info.max, -info.tiny]), info.max * 1.01
    x = x.bfloat16().clamp(-224, 224) if offset > 4 else x
    gpu.agrees(lambda x: lb.stochastic_cast(x, target, 3, offset=offset), x)


@pytest.mark.parametrize("offset", [0, 3])
def test_the_short_cut_leaves_ties_to_later_digits(gpu, offset):
    def rounded(x):
        return lb.stochastic_cast(x, "float8_e4m3fn", 5, offset=offset).float()

    below = torch.zeros(128)
    for bit in range(10, 34):
        below += (rounded(below + 2.0**-bit) == 0) * 2.0**-bit
    assert gpu.agrees(rounded, below).eq(0).all()
    assert gpu.agrees(rounded, below + 2.0**-33).eq(2.0**-9).all()
    # Each of these lies so little under the next first digit that the short cut rounds it up to that.
    places = ((below * 2**25).frac() > 31 / 32).nonzero()
    assert len(places)
    for place in places:
        assert gpu.agrees(rounded, below * (torch.arange(len(below)) == place)).eq(0).all()


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[1:],
        lambda x: x[::3],
        lambda x: x.view(12, 20).T,
        lambda x: x[:20].expand(4, 20),
        lambda x: x[17],
        lambda x: x[:0],
    ],
)
def test_layouts(gpu, view):
    gpu.agrees(lambda x: lb.stochastic_cast(x, "bfloat16", 1), view(patterns("float32", 240)))


def test_lazily_negated_tensor(gpu):
    gpu.agrees(lambda x: lb.cast(torch._neg_view(x), "bfloat16"), patterns("float32", 24))


def test_quantize(gpu):
    x = patterns("float32", gpu.size(256, 2**20))
    gpu.agrees(lambda x: lb.quantize(x, "float4_e2m1fn"), x)
    gpu.agrees(lambda x: lb.quantize(x, lb.Format(5, 4), rounding="stochastic", seed=3, random_bits=20), x)


def test_a_batch_of_keys_takes_one_launch(gpu):
    from lastbit._frameworks.torch import dispatch

    operation = Cast("bfloat16", "float32", "stochastic", alg="philox")
    x = patterns("float32", 210).view(6, 35)
    keys = torch.tensor([[seed, 9, 2**32 - 20 + seed, seed] for seed in range(6)])
    gpu.agrees(lambda x: dispatch.run(operation, [x, keys]), x)
    gpu.agrees(lambda x, keys: dispatch.run(operation, [x, keys]), x, keys)
    assert len(gpu.launches) == 2


def test_seed_in_a_tensor_and_vmap(gpu):
    x, seeds = patterns("float32", 120).view(3, 40), torch.tensor([4, 5, 2**40])
    gpu.agrees(torch.func.vmap(lambda x, seed: lb.stochastic_cast(x, "bfloat16", seed)), x, seeds)


def test_gradients(gpu):
    def gradient(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(lb.norm(lb.stochastic_cast(x, "bfloat16", 0), dtype="float32"), x)[0]

    gpu.agrees(gradient, torch.tensor([3.0, 0.0, 4.0, -12.0]))


@pytest.mark.parametrize(
    "function",
    [lambda x: lb.cumsum(x.long()), lambda x: lb.var(x.int()), lambda x: lb.sum(x.long()), lambda x: lb.sum(x * 1j)],
)
def test_without_a_kernel_the_host_serves_and_warns_once(gpu, function):
    x = torch.linspace(-9, 11, 64)
    expected = function(x)
    with gpu.engine(), pytest.warns(UserWarning, match="to the host and back") as caught:
        results = [function(gpu.move(x)) for _ in range(2)]
    assert len(caught) == 1
    for actual in results:
        assert actual.device.type == gpu.device
        assert torch.equal(actual.cpu(), expected)
