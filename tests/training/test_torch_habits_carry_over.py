"""What people do to torch's optimizers, and to their checkpoints, has the same effect on lastbit's."""

import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

import lastbit.torch as lt

BF16 = torch.bfloat16
NAMES = ["AdamW", "Adam", "SGD", "RMSprop", "Adagrad", "Adadelta", "Adamax", "NAdam"]


def normal(seed, shape=(32, 32), dtype=torch.float64):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def run(optimizer, steps):
    weights = optimizer.param_groups[0]["params"][0]
    for step in steps:
        weights.grad = normal(100 + step, weights.shape, weights.dtype)
        optimizer.step()
    return weights


def assert_as_torch(scenario):
    torch.testing.assert_close(scenario(lt), scenario(torch.optim), rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize("reload", [False, True])
def test_momentum_that_starts_late_is_not_dampened_at_first(reload):
    weights = torch.zeros(1)
    weights.grad = torch.ones(1)
    optimizer = lt.SGD([weights], 1, dampening=0.5)
    optimizer.step()
    optimizer.param_groups[0]["momentum"] = 0.5
    if reload:
        optimizer.load_state_dict(optimizer.state_dict())
    for expected in (-2, -3):
        optimizer.step()
        assert weights == expected


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("name", NAMES)
def test_a_parameter_listed_twice_steps_twice(name):
    arguments = {"SGD": {"momentum": 0.9}}.get(name, {})

    def scenario(module):
        optimizer = getattr(module, name)([normal(0)] * 2, **arguments)
        return run(optimizer, range(3))

    # On its first step, torch's SGD starts the buffer anew for each listing, and later it doesn't.
    def listed_once(module):
        return run(module.SGD([normal(0)], **arguments), [0, 0, 1, 1, 2, 2])

    expected = (listed_once if name == "SGD" else scenario)(torch.optim)
    torch.testing.assert_close(scenario(lt), expected, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("name", ["AdamW", "SGD", "Adagrad"])
def test_keys_of_wrappers_are_left_alone(name):
    def scenario(module):
        optimizer = getattr(module, name)([{"params": [normal(0)], "alpha": 0.5, "centered": True}])
        optimizer.defaults.update(alpha=0.5, rho=0.05, k=6)
        optimizer.param_groups[0].update(rho=0.05, k=6)
        return run(optimizer, range(3))

    assert_as_torch(scenario)


@pytest.mark.parametrize("name", ["AdamW", "SGD", "RMSprop"])
def test_groups_and_state_may_be_taken_from_torchs_optimizer(name):
    def scenario(module):
        arguments = {"SGD": {"momentum": 0.9, "dampening": 0.3}}.get(name, {})
        first, second = getattr(torch.optim, name)([normal(0)], 0.1, **arguments), getattr(module, name)([normal(1)])
        run(first, range(2))
        second.param_groups, second.state = first.param_groups, first.state
        run(second, range(2, 4))
        second.load_state_dict(second.state_dict())
        return run(second, range(4, 6))

    assert_as_torch(scenario)


def test_adagrad_shares_its_sums():
    def scenario(module):
        optimizer = module.Adagrad([normal(0)], initial_accumulator_value=0.5)
        optimizer.share_memory()
        (state,) = optimizer.state.values()
        shared = state["sum"]
        assert shared.is_shared()
        return run(optimizer, range(3)), shared

    assert_as_torch(scenario)


def test_a_scaler_unscales_float16_gradients_in_float32():
    gradient = normal(1, dtype=torch.float16)
    weights, wide = normal(0, dtype=torch.float16), normal(0, dtype=torch.float16).float()
    optimizer = lt.AdamW([weights], 0.1, fused=True, rounding="kahan")
    scaler, reference = torch.amp.GradScaler("cpu", 2.0**26), lt.AdamW([wide], 0.1)
    scaler.scale(torch.ones(()))
    for factor in (torch.inf, 1, 1):  # the first step is skipped, and halves the scale
        weights.grad = gradient * factor
        scaler.step(optimizer)
        scaler.update()
    wide.grad = gradient.float() / 2**25
    for _ in range(2):
        reference.step()
    assert optimizer.state[weights]["step"] == 2
    assert torch.equal(weights, wide.half())
    assert torch.equal(weights.grad, wide.grad.half())


def layer(dtype=BF16):
    model = torch.nn.Linear(32, 32, bias=False)
    model.weight.data = normal(0, dtype=dtype)
    return model


def resumed(first, second, folder, dtype=BF16, planner=None):
    """The weights of a run that goes on, and of one that resumes from its distributed checkpoint."""
    models = layer(dtype), layer(dtype)
    saving, loading = first(models[0].parameters()), second(models[1].parameters())
    run(saving, range(3))
    dcp.save({"model": models[0], "optimizer": get_optimizer_state_dict(models[0], saving)}, checkpoint_id=folder)
    state = {"model": models[1], "optimizer": get_optimizer_state_dict(models[1], loading)}
    dcp.load(state, checkpoint_id=folder, planner=planner)
    set_optimizer_state_dict(models[1], loading, state["optimizer"])
    return run(saving, range(3, 9)), run(loading, range(3, 9))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(
    ("name", "arguments", "advice"),
    [
        ("AdamW", {"seed": 5}, None),
        ("AdamW", {"rounding": "kahan"}, 'rounding="kahan"'),
        ("SGD", {"rounding": "kahan"}, 'rounding="kahan"'),
        ("AdamW", {"rounding": "kahan", "state_dtype": BF16}, 'rounding="kahan", state_dtype=torch.bfloat16'),
        ("AdamW", {"state_dtype": torch.float32}, "state_dtype=torch.float32"),
        ("AdamW", {"amsgrad": True}, "amsgrad=True"),
        ("RMSprop", {"centered": True}, "centered=True"),
    ],
)
def test_a_distributed_checkpoint_resumes_exactly_or_names_the_setting(name, arguments, advice, tmp_path):
    def make(parameters):
        return getattr(lt, name)(parameters, **arguments)

    assert torch.equal(*resumed(make, make, tmp_path / "same"))
    if advice is None:
        assert torch.equal(*resumed(make, getattr(lt, name), tmp_path / "default"))
        return
    with pytest.raises(ValueError, match=advice):
        resumed(make, getattr(lt, name), tmp_path / "default")


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_torchs_distributed_checkpoint_loads(tmp_path):
    def make(parameters):
        return torch.optim.AdamW(parameters, 0.1, (0.5, 0.9))

    planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
    torch.testing.assert_close(*resumed(make, lt.AdamW, tmp_path, torch.float64, planner), rtol=1e-12, atol=1e-14)


def test_a_torch_without_distributed_trains():
    script = """
import torch, torch._dynamo, torch.distributed as dist
for name in ("GradBucket", "P2POp", "ReduceOp", "get_world_size"):
    delattr(dist, name)
dist.is_available = lambda: False
import lastbit.torch as lt
x = torch.zeros(1)
x.grad = torch.ones(1)
lt.SGD([x], 1).step()
print(x.item())
lt.all_reduce(x)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "-1.0\n"
    assert "built without torch.distributed" in result.stderr
