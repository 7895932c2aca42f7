"""lastbit.torch's optimizers go wherever torch's do, and a run depends only on its seed and its state."""

import copy
import inspect
import io
import tracemalloc

import pytest
import torch
from torch.optim import lr_scheduler

import lastbit.torch as lt
from lastbit._torch.optimizers import batch, engines

BF16 = torch.bfloat16
NAMES = ["AdamW", "Adam", "SGD", "RMSprop", "Adagrad", "Adadelta", "Adamax", "NAdam"]


def normal(seed, shape=(30, 20), dtype=BF16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def run(optimizer, steps, scheduler=None):
    weights = [x for group in optimizer.param_groups for x in group["params"]]
    for step in steps:
        for x in weights:
            x.grad = normal(100 + step, x.shape).to(x.dtype)
        optimizer.step()
        if scheduler:
            scheduler.step()
    return torch.cat([x.detach().flatten() for x in weights])


def reloaded(state):
    torch.save(state, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize("name", NAMES)
def test_arguments_and_defaults_are_torchs(name):
    ours, theirs = (
        [(x.name, x.kind, x.default) for x in inspect.signature(getattr(module, name)).parameters.values()]
        for module in (lt, torch.optim)
    )
    assert ours[:-4] == theirs
    assert isinstance(getattr(lt, name)([normal(0)]), torch.optim.Optimizer)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("AdamW", {"seed": (3, 4)}),
        ("AdamW", {"rounding": "kahan"}),
        ("AdamW", {"state_dtype": torch.float32}),
        ("Adam", {"dialect": "tf1"}),
        ("NAdam", {}),
        ("SGD", {"momentum": 0.9}),
    ],
)
def test_the_state_dict_alone_resumes_exactly(name, arguments):
    weights = [normal(0), normal(1, (7,))]
    first = getattr(lt, name)(weights, lr=0.01, **arguments)
    run(first, range(3))
    second, third = getattr(lt, name)([x.clone() for x in weights]), copy.deepcopy(first)
    second.load_state_dict(reloaded(first.state_dict()))
    expected = run(first, range(3, 9))
    assert torch.equal(run(second, range(3, 9)), expected)
    assert torch.equal(run(third, range(3, 9)), expected)


def test_a_version_1_checkpoint_gives_the_same_bits_for_ever():
    group = {"lr": 0.01, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01, "amsgrad": False, "params": [0]}
    group |= {"seed": 5, "dialect": "torch", "rounding": "stochastic", "state_dtype": None, "lastbit_version": 1}
    moments = {name: torch.full((8,), 0.5, dtype=BF16) for name in ("exp_avg", "exp_avg_sq")}
    weights = torch.ones(8, dtype=BF16)
    weights.grad = torch.ones_like(weights)
    optimizer = lt.AdamW([weights])
    optimizer.load_state_dict({"state": {0: {"step": torch.tensor(2.0**24), **moments}}, "param_groups": [group]})
    for _ in range(20):
        optimizer.step()
    assert optimizer.state[weights]["step"] == 2**24 + 20
    assert (weights * 256).tolist() == [196, 197, 199, 195, 198, 198, 200, 198]
    with pytest.raises(ValueError, match="upgrade"):
        optimizer.load_state_dict({"state": {}, "param_groups": [{**group, "lastbit_version": 3}]})


@pytest.mark.parametrize(
    ("name", "arguments"), [("AdamW", {"fused": True}), ("SGD", {"momentum": 0.9}), ("NAdam", {}), ("Adagrad", {})]
)
def test_it_takes_over_from_torch(name, arguments):
    weights = normal(0, dtype=torch.float64)
    theirs = getattr(torch.optim, name)([weights], lr=0.02, **arguments)
    run(theirs, range(3))
    ours = getattr(lt, name)([weights.clone()])
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(run(ours, range(3, 6)), run(theirs, range(3, 6)))


def test_torchs_float32_state_stays_wide_if_asked():
    theirs = torch.optim.AdamW([normal(0, dtype=torch.float32)])
    run(theirs, range(3))
    for state_dtype in (torch.float32, BF16):
        ours = lt.AdamW([normal(0)], state_dtype=state_dtype)
        ours.load_state_dict(theirs.state_dict())
        mine, saved = (x.state_dict()["state"][0]["exp_avg"] for x in (ours, theirs))
        assert mine.dtype == state_dtype
        assert torch.equal(mine, saved.to(state_dtype))


def test_a_checkpoint_that_does_not_fit_changes_nothing():
    ours, untouched = lt.AdamW([normal(0)]), lt.AdamW([normal(0)])
    assert torch.equal(run(ours, range(2)), run(untouched, range(2)))
    for other, message in (
        (lt.AdamW([normal(0, (5,))], lr=1), "shape"),
        (lt.SGD([normal(0)]), "has no exp_avg"),
        (lt.AdamW([normal(0), normal(1)]), "doesn't match"),
    ):
        run(other, range(1))
        with pytest.raises(ValueError, match=message):
            ours.load_state_dict(other.state_dict())
    assert torch.equal(run(ours, range(2)), run(untouched, range(2)))


def test_replicas_agree_and_the_global_generator_is_untouched():
    results = []
    with torch.random.fork_rng():
        for global_seed, seed in ((1, 0), (2, 0), (2, 1)):
            before = torch.manual_seed(global_seed).get_state()
            results.append(run(lt.AdamW([normal(0), normal(0)], seed=seed), range(20)))
            assert torch.equal(torch.get_rng_state(), before)
    assert torch.equal(results[0], results[1])
    assert (results[0] != results[2]).float().mean() > 0.4
    assert torch.ne(*results[0].chunk(2)).float().mean() > 0.4  # equal tensors have noise of their own


def test_groups_added_later_and_frozen_parameters():
    weights, frozen = [normal(0), normal(1)], normal(2)
    late = lt.AdamW([frozen, weights[0]])
    late.add_param_group({"params": [weights[1]], "lr": 0.1, "rounding": "kahan"})
    for x in weights:
        x.grad = normal(100)
    late.step()
    groups = [{"params": [normal(2), normal(0)]}, {"params": [normal(1)], "lr": 0.1, "rounding": "kahan"}]
    assert torch.equal(torch.stack(weights).flatten(), run(lt.AdamW(groups), range(1))[600:])
    assert torch.equal(frozen, normal(2))
    assert frozen not in late.state
    assert all(torch.equal(x.grad, normal(100)) for x in weights)


SCHEDULERS = [
    lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=10),
    lambda o: lr_scheduler.CyclicLR(o, 0.001, 0.1, step_size_up=3),
    lambda o: lr_scheduler.CosineAnnealingLR(o, 4),
    lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 3),
    lambda o: lr_scheduler.LambdaLR(o, lambda step: step / 8),
    lambda o: lr_scheduler.SequentialLR(o, [lr_scheduler.LinearLR(o), lr_scheduler.ExponentialLR(o, 0.5)], [3]),
    lambda o: torch.optim.swa_utils.SWALR(o, 0.05, 3),
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize("rate", [float, lambda x: torch.tensor(x, dtype=torch.float64)])
def test_schedulers_and_tensor_rates_act_as_on_torch(scheduler, rate):
    optimizers = [module.AdamW([normal(0, dtype=torch.float64)], rate(0.01)) for module in (lt, torch.optim)]
    torch.testing.assert_close(*(run(o, range(8), scheduler(o)) for o in optimizers), rtol=1e-12, atol=1e-14)


def test_closures_scalers_and_the_compiler_change_no_bit():
    def train(drive):
        weights = normal(0).requires_grad_()
        optimizer = lt.AdamW([weights], torch.tensor(0.01))
        for _ in range(3):
            optimizer.zero_grad()
            drive(optimizer, lambda: weights.float().square().sum())
        return weights

    def plain(optimizer, loss):
        loss().backward()
        optimizer.step()

    def closure(optimizer, loss):
        with torch.no_grad():
            assert optimizer.step(lambda: loss().backward() or "loss") == "loss"

    def scaled(optimizer, loss):
        scaler = torch.amp.GradScaler("cpu")
        for factor in (float("inf"), 1):  # the first step is skipped
            optimizer.zero_grad()
            scaler.scale(loss() * factor).backward()
            scaler.step(optimizer)
            scaler.update()

    def compiled(optimizer, loss):
        loss().backward()
        torch.compile(optimizer.step, backend="aot_eager")()

    expected = train(plain)
    assert not torch.equal(expected, normal(0))
    for drive in (closure, scaled, compiled, torch.compile(plain, backend="aot_eager")):
        assert torch.equal(train(drive), expected)


def test_autograd_notices_the_update():
    weights = normal(0).requires_grad_()
    loss = weights.square().sum()
    run(lt.AdamW([weights]), range(1))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_model_may_change_layout_and_dtype_between_steps():
    results = []
    for layout in (torch.contiguous_format, torch.channels_last):
        weights = torch.nn.Parameter(normal(0, (4, 20, 3, 3), torch.float32))
        optimizer = lt.AdamW([weights])
        run(optimizer, range(2))
        weights.grad, weights.data = None, weights.data.to(BF16, memory_format=layout)
        results.append(run(optimizer, range(2)))
        assert optimizer.state[weights]["exp_avg"].dtype == BF16
    assert torch.equal(*results)


def test_a_step_allocates_nothing_of_the_parameters_size():
    weights = normal(0, (8, 512, 8, 8)).to(memory_format=torch.channels_last)
    weights.grad = weights.clone()
    optimizer = lt.AdamW([weights])
    optimizer.step()
    assert sum(x.nbytes for x in optimizer.state[weights].values()) == 4 * weights.numel() + 8
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step()
    assert max(event.cpu_memory_usage for event in profile.events()) < 1000
    tracemalloc.start()
    optimizer.step()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < weights.nbytes / 10


def test_a_device_without_a_kernel_goes_by_way_of_the_host(monkeypatch):
    expected = run(lt.AdamW([normal(0).t()]), range(3))
    with pytest.warns(UserWarning, match="no optimizer kernel for mps") as caught:
        engine, _ = engines.engine_for("mps"), engines.engine_for("mps")
    assert len(caught) == 1
    monkeypatch.setattr(batch, "engine_for", lambda device: engine)
    assert torch.equal(run(lt.AdamW([normal(0).t()]), range(3)), expected)


def test_a_sparse_gradient_is_refused_before_anything_changes():
    dense, sparse = normal(0), normal(1)
    dense.grad, sparse.grad = normal(2), normal(3).to_sparse()
    optimizer = lt.AdamW([dense, sparse])
    with pytest.raises(TypeError, match="parameter 1 has a sparse gradient"):
        optimizer.step()
    assert torch.equal(dense, normal(0))
    assert optimizer.state[dense]["step"] == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"lr": -1}, "lr must be"),
        ({"lr": torch.ones(2)}, "one number"),
        ({"betas": (0.9, 1)}, "below 1"),
        ({"betas": (0.9,)}, "two numbers"),
        ({"eps": -1}, "0 or more"),
        ({"seed": -1}, "seed must be"),
        ({"rounding": "nearest"}, "stochastic, kahan"),
        ({"state_dtype": torch.float16}, "bfloat16 or float32"),
        ({"dialect": "caffe"}, "dialect must be"),
        ({"dialect": "tf1", "weight_decay": 0.1}, "has no weight_decay"),
        ({"differentiable": True}, "not supported"),
        ({"capturable": True, "dialect": "optax"}, "torch's dialect only"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        lt.Adam([normal(0)], **arguments)
