"""`ExponentialAverage`."""

import io

import pytest
import torch
from oracles.bits import assert_same_bits
from oracles.stream import philox
from torch import nn

import lastbit as lb
import lastbit.torch as lt


def model_of(dtype=torch.bfloat16):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(40, 50), nn.BatchNorm1d(50)).to(dtype)


def move(model, step):
    torch.manual_seed(step)
    for x in model.parameters():
        x.data.normal_()


def test_version_1_and_its_noise():
    """Never edit these values: they stand for states that users hold. The arithmetic is exact here."""
    weights, held = [torch.zeros(3), torch.arange(200.0).bfloat16()], torch.arange(200.0).flip(0).bfloat16()
    average = lt.ExponentialAverage(weights)
    averages = {"0": torch.zeros(3).bfloat16(), "1": held}
    average.load_state_dict({"version": 1, "decay": 1 - 2**-7, "seed": 9, "count": 4, "averages": averages})
    average.update()
    first, second, *_ = map(int, philox((0, 0, 0, 1), tuple(map(int, philox((0, 0, 0, 1), (9, 0))[:2]))))
    exact = held.double().lerp(weights[1].double(), 2**-7).float()
    assert_same_bits(average.averages["1"], lb.stochastic_cast(exact, "bfloat16", (first + 1, second + 5)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64], ids=str)
def test_it_follows_float64_where_rounding_to_nearest_stalls(dtype):
    weights = torch.ones(4000, dtype=dtype)
    average, nearest = lt.ExponentialAverage(weights, 0.999, dtype="bfloat16"), weights.bfloat16().clone()
    weights.fill_(1.5)
    for _ in range(300):
        average.update()
        nearest.lerp_(weights.bfloat16(), 0.001)
    assert nearest.mean() == 1
    assert average.averages["0"].double().mean() == pytest.approx(1.5 - 0.5 * 0.999**300, abs=2e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64], ids=str)
def test_by_default_it_is_as_precise_as_its_parameters(dtype):
    model = model_of(dtype)
    model[1].float()
    average = lt.ExponentialAverage(model, 0.5)
    exact = {name: x.detach().double().clone() for name, x in model.named_parameters()}
    for step in range(5):
        move(model, step)
        average.update()
        exact = {name: (exact[name] + x.detach().double()) / 2 for name, x in model.named_parameters()}
    resumed = lt.ExponentialAverage(model_of())
    resumed.load_state_dict(average.state_dict())
    for name, x in model.named_parameters():
        assert average.averages[name].dtype == x.dtype
        assert (average.averages[name] - exact[name]).abs().max() < 6 * torch.finfo(x.dtype).eps
        assert_same_bits(resumed.averages[name], average.averages[name])


def test_its_noise_is_not_the_optimizers():
    """With one noise for both, the average would round up just when the weights had, and end 25% too high."""
    weights = torch.ones(100_000).bfloat16()
    weights.grad = -torch.ones_like(weights)
    optimizer, average = lt.SGD([weights], 2**-8), lt.ExponentialAverage([weights], 0.5)
    optimizer.step()
    average.update()
    assert (average.averages["0"].double().mean() - 1) * 2**9 == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_run_resumes_to_the_same_bits(dtype):
    model, file = model_of(), io.BytesIO()
    runs = [lt.ExponentialAverage(model, 0.9, seed=(1, 2), dtype=dtype)]
    for step in range(4):
        move(model, step)
        if step == 2:
            torch.save(runs[0].state_dict(), file)
            runs.append(lt.ExponentialAverage(model))
            runs[1].load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        for average in runs:
            average.update()
    assert lb.fingerprint(runs[0].state_dict()) == lb.fingerprint(runs[1].state_dict())


def test_the_model_gets_the_averages_and_then_its_weights():
    model, other = model_of(), model_of()
    average = lt.ExponentialAverage(model, 0.5)
    move(model, 0)
    average.update(torch.compile(model))  # whose names have a prefix
    before = lb.fingerprint(model)
    with pytest.raises(RuntimeError, match="holds the averages"), average.applied():
        average.copy_to(other)
        assert lb.fingerprint(model) == lb.fingerprint(other) != before
        assert_same_bits(model[0].weight.detach(), average.averages["0.weight"])
        average.update()
    assert lb.fingerprint(model) == before


def test_it_follows_a_parameter_that_the_model_has_replaced():
    model = model_of()
    average = lt.ExponentialAverage(model, 0.5)
    start = average.averages["1.weight"].clone()
    model.load_state_dict({name: torch.full_like(x, 3) for name, x in model.state_dict().items()}, assign=True)
    average.update()
    with average.applied():
        assert_same_bits(model[1].weight.detach(), (start + 3) / 2)
    assert model[1].weight.unique().tolist() == [3]
    model[0] = nn.Linear(41, 50)
    with pytest.raises(ValueError, match="shape"):
        average.update()


def test_refusals():
    average = lt.ExponentialAverage(model_of())
    before = lb.fingerprint(average.state_dict())
    for call, text in (
        (lambda: lt.ExponentialAverage(model_of(), 1.5), "decay"),
        (lambda: lt.ExponentialAverage(model_of(), dtype=torch.float16), "dtype"),
        (lambda: lt.ExponentialAverage(iter(())), "no float"),
        (lambda: average.update(nn.Linear(2, 2)), "2 tensors for 4"),
        (lambda: average.copy_to([torch.zeros(2)] * 4), "shape"),
        (lambda: average.load_state_dict(model_of().state_dict()), "not the state"),
        (lambda: average.load_state_dict(average.state_dict() | {"version": 2}), "upgrade"),
        (lambda: average.load_state_dict(average.state_dict() | {"decay": 2.0, "count": 3}), "decay"),
    ):
        with pytest.raises(ValueError, match=text):
            call()
    assert lb.fingerprint(average.state_dict()) == before
