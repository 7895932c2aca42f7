"""A replayed step has the bits of the CPU's. With no GPU, launches are recorded, and replayed in the interpreter."""

import operator
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sampling import one_in

import lastbit as lb
import lastbit.torch as lbt
from lastbit._arithmetic.optimizers.dialects import rule_for
from lastbit._arithmetic.optimizers.planner import Planner
from lastbit._arithmetic.optimizers.step_tables import RATE, evaluate, tabulate

BF16 = torch.bfloat16


def normal(seed, shape, dtype=BF16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def prepared(kind, move, dtype=BF16, rate=0.01, **options):
    """Two groups, one of them with an empty parameter, as a rank may hold."""
    weights = [move(normal(0, shape, dtype)) for shape in ((2, 32), (0,), (8,))]
    for x in weights:
        x.grad = torch.ones_like(x)
    groups = [{"params": weights[:1], "lr": rate, **options}, {"params": weights[1:], "seed": 5, **options}]
    return kind(groups), weights


def everything(optimizer, weights):
    return [*weights, *(y for x in weights for _, y in sorted(optimizer.state[x].items()))]


@pytest.mark.parametrize(
    ("kind", "dtype", "rate", "options"),
    [
        (lbt.AdamW, BF16, torch.float32, {"state_dtype": "8bit"}),
        (lbt.NAdam, torch.float64, torch.float64, {}),
        *one_in(3, [(lbt.SGD, BF16, BF16, {"momentum": 0.9, "dampening": 0.3}), (lbt.Adam, BF16, None, {})]),
    ],
)
def test_each_replay_is_a_new_step(gpu, kind, dtype, rate, options):
    def train(move, captured):
        lr = move(torch.tensor(0.01, dtype=rate)) if rate else 0.01
        optimizer, weights = prepared(kind, move, dtype, lr, capturable=captured, **options)
        optimizer.step()
        for x in weights:  # as in torch's recipe, the graph has gradients of its own
            x.grad = torch.empty_like(x)
        step = gpu.capture(optimizer.step) if captured else optimizer.step
        for turn in range(2):
            for x in weights:
                x.grad.copy_(normal(turn + 1, x.shape, dtype))
            lr *= 0.7
            step()
        return everything(optimizer, weights)

    expected = train(torch.clone, False)
    with gpu.engine():
        actual = train(gpu.move, True)
    assert actual[-1] == 3
    for pair in zip(actual, expected, strict=True):
        gpu.same(*pair)


def test_counts_go_on_from_a_checkpoint_and_past_the_tables_end(gpu):
    def train(move, **options):
        optimizer, weights = prepared(lbt.AdamW, move, **options)
        optimizer.load_state_dict(saved)
        optimizer.step()
        return everything(optimizer, weights)

    first, weights = prepared(lbt.AdamW, torch.clone)
    first.step()
    for x, count in zip(weights, (2.0**32 + 5, 3, 700), strict=True):
        first.state[x]["step"].fill_(count)
    saved = first.state_dict()
    with gpu.engine():
        actual = train(gpu.move, capturable=True)
    assert any("advance" in kernel.function.__name__ for kernel in gpu.launches)
    for pair in zip(actual, train(torch.clone), strict=True):
        gpu.same(*pair)


def test_a_replay_gives_the_norm_of_new_values(gpu):
    tensors, norms = [gpu.move(normal(0, size)) for size in (8, 24)], []
    with gpu.engine():
        replay = gpu.capture(lambda: norms.append(lb.global_norm(tensors)))
        tensors[1].mul_(3)
        replay()
    gpu.same(norms[0], lb.global_norm([x.cpu() for x in tensors]))


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_what_a_replay_would_get_wrong_is_refused(gpu, monkeypatch):
    from lastbit._frameworks.torch import gpu_queue

    (plain, _), (new, weights), (changed, _) = (
        prepared(lbt.AdamW, gpu.move, capturable=capturable) for capturable in (False, True, True)
    )
    with gpu.engine():
        monkeypatch.setattr(gpu_queue.Queue, "launch", lambda *launch: None)
        plain.step()
        changed.step()
        changed.param_groups[0]["eps"] = 0.1
        monkeypatch.setattr(gpu_queue.Queue, "capturing", lambda queue: True)
        for call, advice in (
            (plain.step, "capturable=True"),
            (new.step, "take a step before"),
            (changed.step, "take a step before"),
            (lambda: lbt.stochastic_add_(weights[0], 1.0, 0), "outside the graph"),
        ):
            with pytest.raises(RuntimeError, match=advice):
                call()
        monkeypatch.undo()


@pytest.mark.parametrize("working", ["float32", "float64"])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("adamw", {}),
        ("adam", {"beta1": 0.875, "beta2": 0.75, "weight_decay": 0.1}),
        ("adamax", {"beta1": 0.0}),
        ("nadam", {"momentum_decay": 0.04}),
        ("nadam", {"momentum_decay": 0.0}),
        ("rmsprop", {"momentum": 0.5}),
        ("adadelta", {}),
        ("adagrad", {}),
        ("sgd", {"momentum": 0.9, "dampening": 0.1}),
    ],
)
def test_the_tables_give_the_hosts_coefficients_at_any_step(name, settings, working):
    rule = rule_for("torch", name)
    planner = Planner(rule, rule.settings(**settings), 0.0123, loss_scale=3.0)
    formulas, columns = tabulate(planner, working, lb.math.pow)
    ops, carried = SimpleNamespace(to_float32=np.float32, to_float64=np.float64), planner.initial_carried
    for step in (*range(1, 42), *np.geomspace(50, 1e12, 40).astype(int).tolist()):
        row = [column[min(step, len(column)) - 1] for column in columns]
        inputs = {RATE: planner.lr, **carried}
        _, expected, carried = planner.plan(planner.layout(working, working), step, carried)
        actual = [evaluate(ops, each, inputs, row.__getitem__) for each in formulas.coefficients]
        assert np.array(actual, working).tobytes() == np.array(expected, working).tobytes()
        assert {key: evaluate(ops, each, inputs, row.__getitem__) for key, each in formulas.carried} == carried


@pytest.mark.parametrize(("name", "settings"), [("adam", {"beta2": 1 - 1e-7}), ("adagrad", {"lr_decay": 0.1})])
def test_coefficients_that_never_settle_are_refused(name, settings):
    rule = rule_for("torch", name)
    with pytest.raises(ValueError, match="leave capturable out"):
        tabulate(Planner(rule, rule.settings(**settings), 0.1), "float32", operator.pow)
