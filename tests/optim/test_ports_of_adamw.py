"""`explain` names the slips of hand-written optimizers, and `record` runs any of torch's."""

import numpy as np
import pytest
import torch

from lastbit.optim import SGD, AdamW, Trace, explain, record
from lastbit.testing import assert_same_optimizer

RNG = np.random.default_rng(0)
START = RNG.standard_normal((5, 8), np.float32) / 10
GRADIENTS = (RNG.standard_normal((20, 5, 8)) * np.logspace(-4, 0, 8)).astype(np.float32)
SLIPS = {
    "after": "decoupled, and applied after the step",
    "unscaled": "decoupled, and not scaled by the learning rate",
    "after, unscaled": "applied after the step, and not scaled",
    "beta1": "uses beta1 in place of beta2",
    "swapped": "uses the other moment's beta",
    "stale": "stale first moment, from before",
    "stale, corrected": "stale first moment, with the bias correction of the step before",
}


class Port(torch.optim.Optimizer):
    """It keeps a setting under another name, and its count of steps outside its state."""

    def __init__(self, params, lr=1e-3, weight_decay=0.01, mistake=""):
        super().__init__(params, {"lr": lr, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": weight_decay})
        self.slip, self.t = mistake, 0

    @torch.no_grad()
    def step(self, closure=None):
        self.t += 1
        ((p,), lr, decay), slip = (self.param_groups[0][key] for key in ("params", "lr", "weight_decay")), self.slip
        old, v = self.state.get(p, (0 * p, 0))
        m, v = self.state[p] = 0.9 * old + 0.1 * p.grad, 0.999 * v + 0.001 * p.grad**2
        beta1, beta2 = {"beta1": (0.9, 0.9), "swapped": (0.999, 0.9)}.get(slip, (0.9, 0.999))
        first = (old if "stale" in slip else m) / (1 - beta1 ** max(self.t - ("corrected" in slip), 1))
        move = lr * first / ((v / (1 - beta2**self.t)).sqrt() + 1e-8)
        kept = 1 - decay * (1 if "unscaled" in slip else lr)
        p.copy_((p - move) * kept if "after" in slip else p * kept - move)


def run(kind, *arguments, **settings):
    return record(kind([torch.zeros(2, 2, requires_grad=True)], *arguments, **settings), START, GRADIENTS)


@pytest.mark.parametrize("slip", SLIPS)
def test_a_slip_is_named(slip):
    right, wrong = record(AdamW(0.02, weight_decay=0.03), START, GRADIENTS), run(Port, 0.02, 0.03, slip)
    unstated = Trace("adamw", {"learning_rate": 0.02}, START, GRADIENTS, wrong.values)
    for found in (explain(right, wrong), explain(right, unstated)):
        (cause,) = [cause for cause in found.causes if not cause.startswith("name: port")]
        assert found.verdict == "formula" and SLIPS[slip] in cause


def test_late_decay_is_named_even_at_the_default_settings():
    right, late = explain(run(Port)), explain(run(Port, mistake="after"))
    assert (right.verdict, late.verdict) == ("rounding", "rounding") and "decay" not in str(right)
    assert "kind of decay, probably: in the run, weight decay is decoupled, and applied after" in str(late)
    coarse = record(Port([torch.zeros(1)], mistake="after"), START + 3, GRADIENTS)
    assert "not ruled out" in str(explain(coarse)) and "probably" not in str(explain(coarse))


def test_the_assertion_passes_only_what_the_traces_show():
    right, late = run(Port), run(Port, mistake="after")
    assert_same_optimizer(right, record(AdamW(1e-3), START, GRADIENTS))
    assert_same_optimizer(late, late)
    with pytest.raises(AssertionError, match="kind of decay, probably"):
        assert_same_optimizer(right, late)
    for gradient in (0.0, np.nan):
        runs = [record(kind(1e-3, weight_decay=0), [1.0], [[gradient]]) for kind in (AdamW, SGD)]
        with pytest.raises(AssertionError, match="no weight moved"):
            assert_same_optimizer(*runs)


KINDS = [x for x in vars(torch.optim).values() if isinstance(x, type) and x is not torch.optim.Optimizer]


def by_hand(optimizer, p):
    rows = []
    for gradient in map(torch.tensor, GRADIENTS[:4]):

        def closure(gradient=gradient):
            p.grad = gradient.to_sparse() if isinstance(optimizer, torch.optim.SparseAdam) else gradient.clone()
            return (gradient * p.detach()).sum()

        optimizer.step(closure) if isinstance(optimizer, torch.optim.LBFGS) else (closure(), optimizer.step())
        rows.append(p.detach().numpy().copy())
    return np.stack(rows)


class Renamed(torch.optim.Optimizer):
    def __init__(self, params, size, shape=torch.tanh):
        super().__init__(params, {"step_size": size})
        self.function = shape

    def step(self):
        for p in self.param_groups[0]["params"]:
            p.data -= self.param_groups[0]["step_size"] * self.function(p.grad)


class Lookahead(torch.optim.Optimizer):
    def __init__(self, base, k=5):
        self.inner, self.k, self.count, self.param_groups = base, k, 0, base.param_groups
        self.slow = self.param_groups[0]["params"][0].detach().clone()

    def step(self):
        self.inner.step()
        self.count += 1
        if self.count % self.k == 0:
            p = self.param_groups[0]["params"][0]
            p.data.copy_(self.slow.lerp_(p.data, 0.5))


class Lazy(torch.optim.Optimizer):
    """It has a list for a setting, a flag for its first step, and a function that is tied to itself."""

    def __init__(self, params, scales=(1, 1)):
        super().__init__(params, {})
        self.sizes, self.ready, self.only = list(scales), False, lambda: self.param_groups[0]["params"][0]

    def step(self):
        self.only().data -= self.sizes[self.ready] * self.only().grad
        self.ready = True


MAKERS = {kind.__name__: lambda p, kind=kind: kind([p], lr=0.03) for kind in KINDS} | {
    "Port": lambda p: Port([p], 0.03, mistake="stale"),
    "Lazy": lambda p: Lazy([p], (0.5, 0.1)),
    "Renamed": lambda p: Renamed([p], 0.03, torch.sign),
    "Lookahead": lambda p: Lookahead(torch.optim.RAdam([p], 0.03, betas=(0.5, 0.6)), k=3),
    "Lookahead of Port": lambda p: Lookahead(Port([p], 0.03, mistake="beta1"), k=3),
}


@pytest.mark.parametrize("name", MAKERS)
def test_any_torch_optimizer_is_recorded_afresh(name, tmp_path):
    p = torch.nn.Parameter(torch.tensor(START))
    expected = by_hand(used := MAKERS[name](p), p)
    record(used, START, GRADIENTS[:4]).save(tmp_path / "trace.json")
    trace = Trace.load(tmp_path / "trace.json")
    assert trace.values.tobytes() == expected.tobytes() and p.detach().numpy().tobytes() == expected[-1].tobytes()
    assert trace.optimizer.removeprefix("other:") == name.split()[0].lower()
    assert explain(trace, trace).verdict == "identical"


def test_optimizers_that_lastbit_has_no_rules_for_are_compared():
    class Copy(torch.optim.RAdam):
        pass

    plain = run(torch.optim.RAdam, 0.01)
    assert "no rule fits the run: lastbit has none for radam" in str(explain(plain))
    nudged = run(Copy, 0.01)
    nudged.values[-1] = np.nextafter(nudged.values[-1], 1)
    assert explain(plain, nudged).verdict == "rounding"
    assert "optimizer: A is radam, B is adam" in explain(plain, run(torch.optim.Adam, 0.01)).causes
    found = explain(run(torch.optim.Rprop), run(torch.optim.Rprop, etas=(0.4, 1.2)))
    assert found.verdict == "inputs" and "etas is (0.5, 1.2) in A, but (0.4, 1.2) in B" in str(found)


def test_groups_schedulers_and_refusals():
    groups = [{"params": [torch.zeros(1)], "lr": lr} for lr in (0.5, 0.25)]
    optimizer = torch.optim.SGD(groups)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert record(optimizer, [0], [[1], [1]], group=1).values.tolist() == [[-0.25], [-0.5]]
    for given, options, words in (
        (optimizer, {}, "choose one, as with group=0"),
        (optimizer, {"group": 2}, "from 0 to 1"),
        (AdamW(), {"group": 0}, "no parameter groups"),
        (torch.optim.Muon([torch.zeros(2, 2)]), {}, r"Muon could not run on a start of shape \(1,\).*2D"),
    ):
        with pytest.raises(ValueError, match=words):
            record(given, [0], [[1]], **options)
