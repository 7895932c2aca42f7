"""`low_precision`, against the same optimizer in float32 with `stochastic_cast` after each step."""

import copy
import io
import pickle
import warnings
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from oracles.bits import assert_same_bits
from oracles.stream import philox
from torch import nn
from transformers.optimization import Adafactor

import lastbit as lb
import lastbit.torch as lt
from lastbit._torch.low_precision import step as stepping
from lastbit._torch.low_precision.known import KNOWN
from lastbit._torch.low_precision.transfers import Transfers

SHAPES = (9, 7), (5, 6), (3, 11), (4, 4), (2, 8), (6, 3)


class Lion(torch.optim.Optimizer):
    def __init__(self, params, lr=1e-3, betas=(0.9, 0.99)):
        super().__init__(params, {"lr": lr, "betas": betas})

    @torch.no_grad()
    def step(self, closure=None):
        loss = None if closure is None else torch.enable_grad()(closure)()
        for group in self.param_groups:
            for x in (x for x in group["params"] if x.grad is not None):
                if not (state := self.state[x]):
                    state["momentum"] = torch.zeros_like(x)
                x.sub_(state["momentum"].lerp(x.grad, 1 - group["betas"][0]).sign(), alpha=self.rate(group))
                state["momentum"].lerp_(x.grad, 1 - group["betas"][1])
        return loss

    def rate(self, group):
        return group["lr"]


class Counting(Lion):
    """It counts its steps in each group, and in itself."""

    count = 0

    def step(self, closure=None):
        self.count += 1
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
        return super().step(closure)

    def rate(self, group):
        return group["lr"] / (self.count + group["count"])


class Clipping(torch.optim.SGD):
    """It limits the joint norm of all its gradients."""

    def step(self, closure=None):
        loss = None if closure is None else closure()
        nn.utils.clip_grad_norm_([x for group in self.param_groups for x in group["params"]], 10.0)
        super().step()
        return loss


class SharedCount(Lion):
    def step(self, closure=None):
        self.state.setdefault("count", torch.zeros(())).add_(1)
        return super().step(closure)

    def rate(self, group):
        return group["lr"] / float(self.state["count"])


class Plain(Lion):
    def step(self):
        super().step()


class IgnoringTheClosure(Lion):
    def step(self, closure=None):
        super().step()


SEPARABLE = {
    "closure ignored": IgnoringTheClosure,
    "no closure": Plain,
    "Muon": torch.optim.Muon,
    "Adafactor": torch.optim.Adafactor,
    "transformers' Adafactor": Adafactor,
    "RAdam": partial(torch.optim.RAdam, betas=(0.9, 0.7)),
    "foreach NAdam": partial(torch.optim.NAdam, foreach=True),
    "fused AdamW": partial(torch.optim.AdamW, fused=True),
    "Adagrad": partial(torch.optim.Adagrad, initial_accumulator_value=0.5),
    "Rprop": torch.optim.Rprop,
    "ASGD": torch.optim.ASGD,
    "SGD": torch.optim.SGD,
    "Lion": Lion,
    "Counting": Counting,
}
COUPLED = {"Clipping": partial(Clipping, momentum=0.9), "SharedCount": SharedCount}
KINDS = SEPARABLE | COUPLED


def parameters(dtype=torch.bfloat16, shapes=SHAPES):
    torch.manual_seed(0)
    return [nn.Parameter(torch.randn(shape).to(dtype)) for shape in shapes]


def grouped(weights):
    return [{"params": weights[:5]}, {"params": weights[5:], "lr": 3e-3}]


def give_gradients(weights, step, dtype=torch.bfloat16):
    torch.manual_seed(step)
    for number, x in enumerate(weights):
        x.grad = None if (number, step) == (1, 2) else torch.randn(x.shape).to(dtype).to(x.dtype)


def key_of(seed, number, step):
    """As the manual gives it."""
    first, second, *_ = philox((0, 0, 0, 1), (seed, 0))
    return (int(first) + number) % 2**32, (int(second) + step) % 2**32


def train(optimizer, weights, steps):
    for step in steps:
        give_gradients(weights, step)
        optimizer.step()
    return lb.fingerprint(weights)


@pytest.mark.parametrize(("name", "dtype"), [*((name, torch.bfloat16) for name in KINDS), ("RAdam", torch.float16)])
def test_each_step_is_the_float32_one_rounded_stochastically(name, dtype):
    weights = parameters(dtype)
    wide, counts = [nn.Parameter(x.detach().float()) for x in weights], [0] * len(weights)
    optimizer = lt.low_precision(KINDS[name](grouped(weights)), seed=5, state_dtype="bfloat16", whole=name in COUPLED)
    reference = KINDS[name](grouped(wide))
    for step in range(8):
        for each, run in ((weights, optimizer), (wide, reference)):
            give_gradients(each, step, dtype)
            run.step()
        for number, (x, y) in enumerate(zip(weights, wide, strict=True)):
            counts[number] += y.grad is not None or name in COUPLED
            key = key_of(5, number, counts[number])
            assert_same_bits(x.detach(), lb.stochastic_cast(y.detach(), dtype, key))
            y.data.copy_(x)
            for slot, value in reference.state[y].items():
                if not isinstance(value, torch.Tensor):
                    assert optimizer.state[x][slot] == value
                elif value.numel() > 1:
                    rounded = lb.stochastic_cast(value, "bfloat16", key)
                    assert_same_bits(optimizer.state[x][slot], rounded)
                    value.copy_(rounded)
                else:
                    assert_same_bits(optimizer.state[x][slot], value)


@pytest.mark.parametrize("kind", [torch.optim.Muon, torch.optim.RAdam, Lion])
def test_small_steps_add_up(kind):
    moves = []
    for dtype, wrap in ((torch.float32, False), (torch.bfloat16, False), (torch.bfloat16, True)):
        weights = nn.Parameter(torch.full((48, 48), 1.5, dtype=dtype))
        optimizer = kind([weights], lr=2e-4 if kind is not torch.optim.Muon else 2e-3)
        optimizer = lt.low_precision(optimizer) if wrap else optimizer
        for _ in range(60):
            weights.grad = torch.ones_like(weights)
            optimizer.step()
        moves.append(1.5 - weights.double().mean().item())
    assert moves[1] == 0
    assert moves[2] == pytest.approx(moves[0], rel=0.2)


@pytest.mark.parametrize("search", [None, "strong_wolfe"])
def test_lbfgs_steps_whole_and_its_closure_sees_16_bits(search):
    torch.manual_seed(0)
    model, x = nn.Linear(6, 3).bfloat16(), torch.randn(64, 6)
    y = x @ torch.randn(6, 3) + 0.5
    optimizer = lt.low_precision(torch.optim.LBFGS(model.parameters(), line_search_fn=search))

    def closure():
        optimizer.zero_grad()
        assert all(a is b for a, b in zip(optimizer.param_groups[0]["params"], model.parameters(), strict=True))
        model.bias.data.clamp_(max=1)
        (loss := (x @ model.weight.float().T + model.bias - y).square().mean()).backward()
        return loss

    first = optimizer.step(closure)
    saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    optimizer.step(closure)
    assert optimizer.whole
    assert closure() < 1e-4 * first
    expected = lb.fingerprint(model)
    optimizer = lt.low_precision(torch.optim.LBFGS(model.parameters()), seed=9)
    model.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    optimizer.step(closure)
    assert lb.fingerprint(model) == expected


def test_a_closure_may_write_to_the_weights():
    weights = nn.Parameter(torch.zeros(4).bfloat16())
    optimizer, seen = lt.low_precision(torch.optim.LBFGS([weights], max_iter=1)), []

    def closure():
        weights.data[0] = 8
        seen.append(weights.tolist())
        weights.grad = torch.tensor([0.0, 0, 0, 1]).bfloat16()
        return torch.tensor(1.0)

    optimizer.step(closure)
    assert (seen, weights.tolist()) == ([[8, 0, 0, 0]], [8, 0, 0, -1])


def test_only_a_few_tensors_are_copied_at_a_time():
    sizes = []

    class Watching(Lion):
        def rate(self, group):
            sizes.append([x.numel() for x in self.state if x.dtype == torch.float32])
            return group["lr"]

    weights = parameters(shapes=[(1100, 1000), (600, 500), *[(8, 8)] * 20])
    optimizer = lt.low_precision(Watching(weights), state_dtype="bfloat16", whole=False)
    train(optimizer, weights, range(2))
    assert (max(map(len, sizes)), max(map(sum, sizes))) == (4, 1_100_000)
    assert {state["momentum"].dtype for state in optimizer.state.values()} == {torch.bfloat16}


@pytest.mark.parametrize("name", [path.split(".")[-1] for path, traits in KNOWN.items() if traits.elementwise])
@pytest.mark.parametrize("state_dtype", ["bfloat16", "float32"])
def test_slices_of_a_tensor_give_the_bits_of_the_whole(name, state_dtype, monkeypatch):
    monkeypatch.setattr(stepping, "_CPU_PIECE", (1, 1))
    found, options = [], {"momentum": 0.9} if name in ("SGD", "RMSprop") else {}
    for size in (128, 1 << 20):
        monkeypatch.setattr(stepping, "_SLICE", size)
        weights = parameters(torch.float16, [(257,), (20, 33), (2, 128)])
        optimizer = lt.low_precision(getattr(torch.optim, name)(weights, 0.1, **options), state_dtype=state_dtype)
        found.append((train(optimizer, weights, range(7)), lb.fingerprint(optimizer.state_dict()["state"])))
    assert found[0] == found[1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_kernel_copies_and_rounds_any_value(dtype, monkeypatch):
    monkeypatch.setenv("LASTBIT_NUM_THREADS", "2")
    torch.manual_seed(0)
    size, transfers, dtypes = 2_200_003, Transfers(0), [dtype, *[torch.bfloat16] * 2]
    sources = [torch.randint(-(2**31), 2**31, (size,), dtype=torch.int32).view(torch.float32) for _ in dtypes]
    stored = [
        transfers.round_into(torch.empty(size, dtype=to), x, (3, 4, 5)) for x, to in zip(sources, dtypes, strict=True)
    ]
    transfers.finish()
    copies = [transfers.widen(x) for x in stored]
    transfers.finish()
    for x, narrow, wide in zip(sources, stored, copies, strict=True):
        assert_same_bits(narrow, lb.stochastic_cast(x, narrow.dtype, (3, 4), offset=5))
        assert_same_bits(wide, narrow.float())


def test_memory_that_an_optimizer_keeps_is_not_used_again():
    kept = []

    class Keeping(Lion):
        def rate(self, group):
            kept.extend(x.grad[0] for x in group["params"] if x.numel() > 99)
            return group["lr"]

    weights = parameters(shapes=[(600, 500)] * 3)
    train(lt.low_precision(Keeping(weights), whole=False), weights, [0])
    assert lb.fingerprint(kept) == lb.fingerprint([x.grad[0].float() for x in weights])


@pytest.mark.parametrize("name", ["Muon", "Adafactor", "foreach NAdam", "Lion", "SGD", "Clipping"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_run_resumes_to_the_same_bits(name, dtype):
    weights, file = parameters(dtype), io.BytesIO()
    optimizer = lt.low_precision(KINDS[name](grouped(weights)), seed=(3, 4))
    train(optimizer, weights, range(3))
    torch.save((weights, optimizer.state_dict()), file)
    twins = [pickle.loads(pickle.dumps((weights, optimizer))), copy.deepcopy((weights, optimizer))]
    file.seek(0)
    loaded, state = torch.load(file, weights_only=True)
    twins.append((loaded, lt.low_precision(KINDS[name](grouped(loaded)))))
    twins[-1][1].load_state_dict(state)
    expected = train(optimizer, weights, range(3, 6))
    assert [train(run, each, range(3, 6)) for each, run in twins] == [expected] * 3


def test_version_1_keeps_its_meaning():
    """Never edit these values: they stand for states that users hold."""
    weights = [nn.Parameter(torch.ones(8).bfloat16())]
    group = torch.optim.SGD(weights, 2**-9, 0.5).state_dict()["param_groups"][0]
    group |= {"low_precision_version": 1, "low_precision_seed": 7, "low_precision_state_dtype": "bfloat16"}
    state = {0: {"momentum_buffer": torch.ones(8).bfloat16(), "low_precision_step": torch.tensor(41)}}
    optimizer = lt.low_precision(torch.optim.SGD(weights))
    optimizer.load_state_dict({"state": state, "param_groups": [group]})
    weights[0].grad = torch.full_like(weights[0], 0.5)
    optimizer.step()
    assert_same_bits(weights[0].detach(), lb.stochastic_cast(torch.ones(8) - 2**-9, "bfloat16", key_of(7, 0, 42)))
    with pytest.raises(ValueError, match=r"version 2.*upgrade"):
        optimizer.load_state_dict({"state": state, "param_groups": [group | {"low_precision_version": 2}]})


def test_a_float32_run_can_be_taken_over():
    weights, wide = parameters(), parameters(torch.float32)
    train(before := torch.optim.RAdam(wide, lr=0.5), wide, range(2))
    optimizer = lt.low_precision(torch.optim.RAdam(weights), seed=2, state_dtype=torch.float32)
    optimizer.load_state_dict(before.state_dict())
    train(optimizer, weights, [3])
    train(before, wide, [3])
    assert (optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["low_precision_seed"]) == (0.5, 2)
    assert_same_bits(optimizer.state[weights[0]]["exp_avg_sq"], before.state[wide[0]]["exp_avg_sq"])


@pytest.mark.parametrize("kind", [Lion, Clipping])
def test_schedulers_hooks_closures_and_new_groups(kind):
    weights, calls = parameters(), []
    inner = kind(weights[:5], lr=1.0)
    early = torch.optim.lr_scheduler.ExponentialLR(inner, 0.5)
    inner.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer = lt.low_precision(inner)
    late = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.25)
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))
    optimizer.register_state_dict_pre_hook(lambda *_: calls.append("saved"))
    with warnings.catch_warnings(action="error"):
        assert optimizer.step(lambda: (give_gradients(weights, 0), calls.append("closure"), 3.0)[-1]) == 3.0
        early.step(), late.step()
    optimizer.add_param_group({"params": weights[5:]})
    before = weights[5].clone()
    optimizer.step()
    optimizer.zero_grad()
    assert [group["lr"] for group in optimizer.state_dict()["param_groups"]] == [0.125, 1.0]
    assert calls == ["before", "closure", "after", "before", "after", "saved"]
    assert not torch.equal(weights[5], before)
    assert all(x.grad is None for x in weights)


def test_other_dtypes_step_as_they_did():
    ours, theirs = (parameters(torch.float32)[:3] + parameters(torch.float64)[3:] for _ in range(2))
    train(lt.low_precision(torch.optim.RAdam(ours + parameters())), ours, range(3))
    assert lb.fingerprint(ours) == train(torch.optim.RAdam(theirs), theirs, range(3))


def test_layouts_odd_shapes_and_the_reproducible_mode():
    shapes, runs = [(2, 3, 4, 5), (6, 4), (), (0, 3), (1,), (5,)], []
    for odd in (False, True):
        weights = parameters(shapes=shapes)
        if odd:
            weights[0].data = weights[0].data.contiguous(memory_format=torch.channels_last)
            weights[1].data = weights[1].data.T.contiguous().T
            weights[5].data = weights[5].data.repeat_interleave(2)[::2]
        with lt.reproducible():
            runs.append(train(lt.low_precision(torch.optim.RAdam(weights)), weights, range(3)))
    assert runs[0] == runs[1]


def test_sparse_gradients_and_shared_memory():
    table = nn.Embedding(5, 4, sparse=True).bfloat16()
    before, optimizer = table.weight.clone(), lt.low_precision(torch.optim.SparseAdam(table.parameters(), lr=0.5))
    table(torch.tensor([1, 3])).sum().backward()
    optimizer.step()
    assert (table.weight != before).all(1).tolist() == [False, True, False, True, False]

    memory = torch.zeros(4).bfloat16()
    tied = [nn.Parameter(memory), nn.Parameter(memory)]
    for x in tied:
        x.grad = torch.ones_like(x)
    lt.low_precision(torch.optim.SGD(tied, 1)).step()
    with pytest.raises(ValueError, match="shares memory"):
        lt.low_precision(Clipping(tied, 1)).step()
    assert memory.tolist() == [-2] * 4


def test_a_gradient_scaler_and_torch_compile():
    weights = [nn.Parameter(torch.ones(3, dtype=dtype)) for dtype in (torch.float16, torch.float32)]
    optimizer, scaler = lt.low_precision(torch.optim.SGD(weights, 0.25)), torch.amp.GradScaler("cpu", 2.0**16)
    for _ in range(2):  # the first overflows
        optimizer.zero_grad()
        scaler.scale(sum(x.float().sum() for x in weights)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert [x.tolist() for x in weights] == [[0.75] * 3] * 2
    weights[0].grad.fill_(1)
    torch.compile(lambda: optimizer.step(), backend="eager")()
    assert [x.tolist() for x in weights] == [[0.5] * 3] * 2


def test_a_step_that_raises_leaves_the_optimizer_whole():
    weights = parameters()
    optimizer = lt.low_precision(torch.optim.RAdam(weights))
    give_gradients(weights, 0)
    optimizer.param_groups[0]["betas"], before = None, lb.fingerprint(weights)
    with pytest.raises(TypeError):
        optimizer.step()
    assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, weights))
    optimizer.param_groups[0]["betas"] = 0.9, 0.99
    weights[-1].grad.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="bytes of storage"):
        optimizer.step()
    assert (lb.fingerprint(weights), optimizer.state) == (before, {})


def test_refusals():
    weights = parameters()
    named, outer = Lion(weights), Lion(weights)
    named.names, outer.base = {id(x): "weight" for x in weights}, Lion(weights)
    for optimizer, text in (
        (named, r"in \.names"),
        (outer, r"in \.base"),
        (Lion, "create it first"),
        (lt.AdamW(weights), "already"),
    ):
        with pytest.raises(TypeError, match=text):
            lt.low_precision(optimizer)
    with pytest.raises(ValueError, match="state_dtype"):
        lt.low_precision(Lion(weights), state_dtype=torch.float16)
    with pytest.raises(ValueError, match="whole must be"):
        lt.low_precision(Lion(weights), whole="no")
    with pytest.raises(ValueError, match="differentiable"):
        lt.low_precision(torch.optim.SGD(weights, differentiable=True))


class SkipsBadSteps(Lion):
    def step(self, closure=None):
        if all(x.grad is None or x.grad.isfinite().all() for group in self.param_groups for x in group["params"]):
            super().step()


class DecaysAll(Lion):
    """Even the parameters that have no gradient."""

    def step(self, closure=None):
        super().step()
        for x in (x for group in self.param_groups for x in group["params"]):
            x.data.mul_(0.5)


class LooksAhead(Lion):
    def step(self, closure=None):
        for x in (x for group in self.param_groups for x in group["params"]):
            x.data.add_(1)
        return super().step(closure)


class WarmsUp(Lion):
    """Its count is in an object of its own."""

    def __init__(self, params):
        super().__init__(params)
        self.clock = SimpleNamespace(counts={"steps": 0})

    def step(self, closure=None):
        self.clock.counts["steps"] += 1
        return super().step(closure)

    def rate(self, group):
        return group["lr"] * (1 + self.clock.counts["steps"] // 100)


class FirstRate(Lion):
    def rate(self, group):
        return self.param_groups[0]["lr"]


class MixesLater(torch.optim.SGD):
    """From its eleventh step on, it divides all its gradients by their joint norm."""

    count = 0

    def step(self, closure=None):
        self.count += 1
        if self.count > 10:
            nn.utils.clip_grad_norm_([x for group in self.param_groups for x in group["params"]], 1.0)
        super().step()


class Centering(torch.optim.RMSprop):
    """Its groups do not say so."""

    def step(self, closure=None):
        for x in (x for group in self.param_groups for x in group["params"] if x.grad is not None):
            mean = self.state[x].setdefault("mean", torch.zeros_like(x)).lerp_(x.grad, 0.1)
            square = self.state[x].setdefault("square", torch.zeros_like(x)).lerp_(x.grad**2, 0.1)
            x.data.addcdiv_(x.grad, (square - mean**2).sqrt() + 1e-8, value=-0.01)


Namesake = type("SGD", (MixesLater,), {"__module__": "torch.optim"})


@pytest.mark.parametrize(
    "kind", [MixesLater, Namesake, Centering, SkipsBadSteps, DecaysAll, LooksAhead, WarmsUp, FirstRate, SharedCount]
)
def test_an_unknown_class_takes_its_float32_steps_on_its_float32_state(kind):
    weights = parameters()
    wide = [nn.Parameter(x.detach().float()) for x in weights]
    optimizer, reference = lt.low_precision(kind(grouped(weights))), kind(grouped(wide))
    for step in range(14):
        for each, run in ((weights, optimizer), (wide, reference)):
            give_gradients(each, step)
            if step == 4 and kind is SkipsBadSteps:
                each[0].grad[0, 0] = torch.nan
            run.step()
        for number, (x, y) in enumerate(zip(weights, wide, strict=True)):
            assert_same_bits(x.detach(), lb.stochastic_cast(y.detach(), x.dtype, key_of(0, number, step + 1)))
            y.data.copy_(x)
            for slot, value in reference.state[y].items():
                assert_same_bits(optimizer.state[x][slot], value)


def state_dtypes(optimizer):
    """For each group."""
    states = ([optimizer.state[x] for x in group["params"]] for group in optimizer.param_groups)
    return [{x.dtype for state in each for x in state.values() if getattr(x, "ndim", 0)} for each in states]


@pytest.mark.parametrize("name", ["Muon", "Adafactor", "transformers' Adafactor", "RAdam", "Adagrad", "fused AdamW"])
def test_a_known_class_steps_in_pieces_with_bfloat16_state(name):
    weights = parameters()
    train(optimizer := lt.low_precision(KINDS[name](weights)), weights, [0])
    assert not optimizer.whole
    assert state_dtypes(optimizer) == [{torch.bfloat16}]


@pytest.mark.parametrize(("name", "setting"), [("RMSprop", "centered"), ("Adam", "amsgrad"), ("AdamW", "amsgrad")])
@pytest.mark.parametrize("ours", [False, True])
def test_each_groups_settings_decide_its_state_however_it_gets_them(name, setting, ours):
    def make(groups):
        return getattr(lt, name)(groups) if ours else lt.low_precision(getattr(torch.optim, name)(groups))

    weights = parameters()
    optimizer = make([{"params": weights[:2]}, {"params": weights[2:3], setting: True}, {"params": weights[3:4]}])
    optimizer.param_groups[2][setting] = True
    optimizer.add_param_group({"params": weights[4:], setting: True})
    train(optimizer, weights, [0])
    assert state_dtypes(optimizer) == [{torch.bfloat16}, *[{torch.float32}] * 3]

    train(plain := getattr(torch.optim, name)(weights, **{setting: True}), weights, [1])
    train(optimizer := make(weights), weights, [1])
    optimizer.load_state_dict(plain.state_dict())
    train(optimizer, weights, [3])
    assert state_dtypes(optimizer) == [{torch.float32}]


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize(
    ("place", "key"), [("cache", lambda x: x), ("cache", torch.Tensor.data_ptr), ("state", lambda x: (id(x),))]
)
def test_an_optimizer_that_keeps_its_copies_is_refused_before_any_weight_changes(whole, place, key):
    class Caching(Lion):
        def step(self, closure=None):
            for x in self.param_groups[0]["params"]:
                vars(self).setdefault(place, {}).setdefault(key(x), {})
            return super().step(closure)

    weights = parameters()
    with pytest.raises(TypeError, match=rf"in \.{place}"):
        train(lt.low_precision(Caching(weights, lr=1.0), whole=whole), weights, [0])
    assert lb.fingerprint(weights) == lb.fingerprint(parameters())


def test_other_ways_to_hold_parameters_are_refused():
    weights = parameters()
    views, blocks, listed, patched = (Lion(weights) for _ in range(4))
    views.flat, blocks.blocks = [x.data.view(-1) for x in weights], [SimpleNamespace(weights=weights[0])]
    listed.param_groups[0]["matrices"] = weights[:2]
    patched.step = partial(patched.step)
    for optimizer, text in ((views, r"\.flat"), (blocks, r"\.blocks"), (listed, "matrices"), (patched, "replaced")):
        with pytest.raises(TypeError, match=text):
            lt.low_precision(optimizer)


@pytest.mark.parametrize("early", [False, True])
def test_state_that_is_kept_on_the_parameters(early):
    class Marking(Lion):
        def step(self, closure=None):
            for x in self.param_groups[0]["params"]:
                x.total = getattr(x, "total", torch.zeros_like(x)).add_(x.grad if x.grad is not None else 0)
                x.data.sub_(x.total)

    weights = nn.Parameter(torch.zeros(3).bfloat16())
    if early:
        weights.total = torch.zeros(3)
    optimizer, weights.grad = lt.low_precision(Marking([weights])), torch.ones_like(weights)
    for _ in range(3):
        optimizer.step()
    assert weights.tolist() == [-6] * 3


def test_more_arguments_and_attributes_reach_the_optimizer():
    class Scaled(Lion):
        factor = 1

        def step(self, loss=1, times=1):
            for x in self.param_groups[0]["params"]:
                x.data.sub_(loss * times * self.factor)

    weights = [nn.Parameter(torch.zeros(2).bfloat16()) for _ in range(6)]
    optimizer = lt.low_precision(Scaled(weights))
    optimizer.step(torch.tensor(2.0), 3)
    optimizer.factor = 10
    optimizer.step(times=2)
    assert [x.tolist() for x in weights] == [[-26] * 2] * 6


@pytest.mark.parametrize("state_dtype", ["bfloat16", "float32"])
def test_a_schedule_free_optimizer_switches_modes_in_float32(state_dtype):
    class Switching(Lion):
        def eval(self, share=0.5):
            for x, state in self.state.items():
                x.data.lerp_(state["momentum"], share)

    weights = parameters(torch.float16, [(5, 3), (1,)])
    optimizer = lt.low_precision(Switching(weights), state_dtype=state_dtype)
    optimizer.eval()
    assert not optimizer.state
    assert not hasattr(optimizer, "train")
    train(optimizer, weights, range(2))
    expected = [x.detach().float().lerp(optimizer.state[x]["momentum"].float(), 0.25).half() for x in weights]
    state = lb.fingerprint(optimizer.state_dict()["state"])
    optimizer.eval(share=0.25)
    assert lb.fingerprint(weights) == lb.fingerprint(expected)
    assert lb.fingerprint(optimizer.state_dict()["state"]) == state
