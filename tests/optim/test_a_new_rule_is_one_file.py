"""Lion, defined only here, has a setting, a switch and a state tensor that lastbit has never heard of."""

import pickle

import numpy as np
import pytest
import torch

import lastbit as lb
from lastbit import optim
from lastbit._arithmetic.optimizers.dialects import DIALECTS
from lastbit._arithmetic.optimizers.dialects.torch import TorchRule
from lastbit._arithmetic.optimizers.optimizer_step import noise_key
from lastbit._arithmetic.optimizers.rule import BELOW_ONE
from lastbit._optimizers.host_optimizer import Optimizer as HostOptimizer
from lastbit.torch._optimizer import Optimizer as FusedOptimizer


class Lion(TorchRule):
    optimizer, learning_rate, estimates_root = "lion", 1e-4, False
    _defaults = {"memory": 0.75, "cautious": False}  # noqa: RUF012
    _ranges = {"memory": BELOW_ONE}  # noqa: RUF012

    def initial_state(self, h):
        return {"trend": 0.125}

    def _coefficients(self, T, h, lr, t, carried):
        return {"lr": lr, "keep": h.memory, "fresh": 1 - h.memory, "zero": 0.0}

    def _update(self, ops, o, p, g, s, c):
        step = ops.select_positive(s.trend + g, c.lr, -c.lr)
        if o.cautious:
            step = ops.select_positive(step * g, step, c.zero)
        s.trend = c.keep * s.trend + c.fresh * g
        return p - step


class HostLion(HostOptimizer):
    _name = "lion"

    def __init__(self, learning_rate=None, *, dialect="torch", memory=None, cautious=False, native=False):
        super().__init__(locals())


class FusedLion(FusedOptimizer):
    _name = "lion"

    def __init__(
        self, params, lr, memory=0.75, cautious=False, seed=0, dialect="torch", rounding="stochastic", state_dtype=None
    ):
        super().__init__(locals())


@pytest.fixture(autouse=True)
def listed(monkeypatch):
    monkeypatch.setitem(DIALECTS["torch"], "lion", Lion())


START, *GRADIENTS = np.random.default_rng(0).normal(size=(6, 100)).astype(np.float32)


def lion(p, trend, g, cautious):
    step = np.where(trend + g > 0, np.float32(0.01), np.float32(-0.01))
    return p - step * (step * g > 0 if cautious else 1), np.float32(0.6) * trend + np.float32(0.4) * g


@pytest.mark.parametrize("cautious", [False, True])
def test_the_host_and_the_kernel_follow_the_rule(cautious):
    expected, trend, x, y = START, np.float32(0.125), START.copy(), torch.tensor(START)
    host, fused = HostLion(0.01, memory=0.6, cautious=cautious), FusedLion([y], 0.01, 0.6, cautious)
    for g in GRADIENTS:
        expected, trend = lion(expected, trend, g, cautious)
        host.apply_gradients([(g, x)])
        y.grad = torch.tensor(g)
        fused.step()
        host, x = pickle.loads(pickle.dumps((host, x)))
        fused.load_state_dict(fused.state_dict())
    assert x.tobytes() == y.numpy().tobytes() == expected.tobytes()
    assert host.variables()[0].tobytes() == fused.state[y]["trend"].numpy().tobytes() == trend.tobytes()


def test_bfloat16_is_rounded_stochastically():
    x = torch.tensor(START).bfloat16()
    x.grad = torch.tensor(GRADIENTS[0]).bfloat16()
    exact = lion(x.float().numpy(), np.float32(0.125), x.grad.float().numpy(), False)
    optimizer = FusedLion([x], 0.01, 0.6)
    optimizer.step()
    for actual, wide in zip((x, optimizer.state[x]["trend"]), exact, strict=True):
        assert torch.equal(actual, lb.stochastic_cast(torch.tensor(wide), "bfloat16", noise_key((0, 0), 1, 0)))


def test_its_settings_are_checked():
    assert HostLion().hyperparameters == {"weight_decay": 0, "memory": 0.75, "cautious": False}
    with pytest.raises(ValueError, match="memory must be at least 0 and below 1, not 1"):
        FusedLion([torch.zeros(1)], 0.01, memory=1)
    with pytest.raises(ValueError, match="cautious must be true or false"):
        HostLion(cautious=2)


def test_its_traces_are_recognized_but_not_diagnosed(tmp_path):
    trace = optim.record(HostLion(0.01, memory=0.6), START, GRADIENTS)
    trace.save(tmp_path / "lion.json")
    assert optim.explain(tmp_path / "lion.json").matches == ["torch"]
    trace.values[-1] += 1
    with pytest.raises(ValueError, match="no formula for lion"):
        optim.explain(trace)


def test_kernels_of_different_rules_have_different_keys():
    rules = [rule for rules in DIALECTS.values() for rule in rules.values()]
    assert len(set(map(repr, rules))) == len(rules)
    plain, cautious = (repr(Lion().options(Lion().settings(cautious=x))) for x in (False, True))
    assert plain != cautious
