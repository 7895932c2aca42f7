from functools import partial

import numpy as np
import pytest
import torch
from functions import samples
from oracles.functions import NAMES

import lastbit as lb
from lastbit._frameworks import framework_named

tensor = framework_named("torch").from_numpy
FAMILY = [lb.softmax, lb.log_softmax, lb.logsumexp]


@pytest.mark.parametrize("name", NAMES)
def test_functions(gpu, name):
    for dtype in ("float32", "float64"):
        x = np.concatenate(
            [samples.near_ties(name, dtype), samples.edges(dtype), samples.mixed(dtype, gpu.size(2, 10**5))]
        )
        gpu.agrees(getattr(lb.math, name), tensor(x))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn", "int32", "bool"])
def test_other_dtypes_and_layouts(gpu, dtype):
    x = tensor(samples.cast(np.random.default_rng(0).standard_normal((6, gpu.size(9, 9999))) * 9, dtype))
    for given in (x.t(), x[1:, ::2], x[0, 0], x[:0]):
        gpu.agrees(lb.math.sigmoid, given)


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
def test_powers(gpu, dtype):
    x = samples.cast([0, -0.0, -3, 0.5, 4, 17, 4097, 257**2, 94906267, np.inf, np.nan, 1.1], dtype)
    y = samples.cast([0, 2, -3, 1.5, -75, 1075, 134, -np.inf, 0.3], dtype)
    gpu.agrees(lb.math.pow, tensor(x)[:, None], tensor(y))
    gpu.agrees(lambda x: lb.math.pow(x, -0.1), tensor(x))


@pytest.mark.parametrize(("dtype", "exponent"), [("float32", 3), ("bfloat16", 3), ("float16", 2)])
def test_squares_and_cubes_never_wait(gpu, dtype, exponent):
    ties = samples.cast([257, -259, 7, 47, 2.0**-50, 257 * 2.0**-50], dtype)
    x = tensor(np.concatenate([ties, samples.edges(dtype), samples.mixed(dtype, gpu.size(2, 10**5))]))
    moved = gpu.move(x)
    with gpu.engine(), gpu.never_waiting():
        found = lb.math.pow(moved, exponent)
    gpu.same(found, lb.math.pow(x, exponent))


@pytest.mark.parametrize("function", FAMILY)
@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
def test_rows_of_every_kind(gpu, function, dtype):
    for length in gpu.size([2, 7], [1, 2, 7, 100, 3000]):
        gpu.agrees(partial(function, axis=-1), tensor(samples.rows(dtype, length)))


@pytest.mark.parametrize("function", FAMILY)
def test_axes_and_long_rows(gpu, function):
    x = torch.randn(2, 3, gpu.size(175, 9001), generator=torch.Generator().manual_seed(0))
    for given, axis in [(x[..., :5], 0), (x[..., :9], (0, 2)), (x, None), (x[0, 0, 0], None), (x[:, :0, :2], 1)]:
        gpu.agrees(partial(function, axis=axis), given)
    gpu.agrees(partial(function, axis=1), x[0, :, :4].to(torch.float8_e5m2))


def test_only_the_last_resort_leaves_the_device(gpu, monkeypatch):
    from lastbit._frameworks.torch import memory

    copied, to_numpy = [], memory.to_numpy
    monkeypatch.setattr(memory, "to_numpy", lambda x: (copied.append(x.numel()), to_numpy(x))[1])
    x = gpu.move(torch.randn(3, 8, generator=torch.Generator().manual_seed(0), dtype=torch.float64))
    with gpu.engine():
        lb.logsumexp(lb.log_softmax(lb.math.exp(x)), 1)
        lb.math.sin(x.float() * 1e30)
        assert not copied
        x[1, 2] = 2.0**-53
        assert lb.math.exp(x)[1, 2] == 1 + 2.0**-52
    assert copied == [1]
