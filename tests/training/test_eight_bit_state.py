"""With `state_dtype="8bit"`, a step is the float32 step from the decoded state, and the oracle's rounding of that."""

import copy
import io

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import block_state as oracle
from oracles.bits import assert_same_bits
from oracles.stream import digit
from sampling import one_in
from training.test_steps_match_the_rules import documented_key, spread
from training.test_torch_habits_carry_over import resumed

import lastbit as lb
import lastbit.torch as lt

BF16 = torch.bfloat16
EIGHT = {"state_dtype": "8bit"}
MOMENTS = "exp_avg", "exp_avg_sq"


def stored(state, name):
    return [state[f"{name}_{part}"].flatten().tolist() for part in ("codes", "scales")]


def decoded(state, name):
    shape = state[f"{name}_codes"].shape
    return torch.tensor(oracle.decode(*stored(state, name), shape, not name.endswith("sq"))).view(shape)


def run(optimizer, steps):
    weights = optimizer.param_groups[0]["params"]
    for step in steps:
        for x in weights:
            x.grad = torch.empty_like(x).copy_(spread(x.shape, 100 + step))
        optimizer.step()
    return [*weights, *(y for x in weights for _, y in sorted(optimizer.state[x].items()))]


def assert_same_runs(actual, expected):
    for pair in zip(actual, expected, strict=True):
        assert_same_bits(*pair)


def hard_gradient(shape, step):
    """Rows that are ordinary, spread widely, tiny, huge and zero, and some values that are not finite."""
    x = spread(shape, step)
    x[1], x[2], x[3], x[4] = spread(shape[1:], step, -40, 5), x[2] * 2.0**-58, x[3] * 2.0**64, -0.0
    x[5].view(-1)[[0, 2, 5]] = torch.tensor([np.nan, np.inf, 1e30])
    x[6] *= 2.0**-110
    return x


@pytest.mark.parametrize(
    ("kind", "dtype", "shape", "options"),
    [
        (lt.AdamW, BF16, (7, 64), {}),
        (lt.AdamW, BF16, (7, 5, 9), {}),
        (lt.SGD, torch.float32, (7, 2, 32), {"momentum": 0.9, "dampening": 0.5}),
        *one_in(
            3,
            [
                (lt.Adam, torch.float16, (7, 8), {"amsgrad": True}),
                (lt.Adam, torch.float32, (7, 40), {"dialect": "optax"}),
                (lt.SGD, BF16, (7, 600), {"momentum": 0.9, "nesterov": True, "dialect": "keras3"}),
            ],
        ),
    ],
)
def test_a_step_is_the_oracles(kind, dtype, shape, options):
    weights = spread(shape, 0).to(dtype)
    optimizer = kind([torch.zeros(1), weights], 0.01, seed=2**40 + 7, **options, **EIGHT)
    state = optimizer.state[weights]
    for step in (1, 2, 3):
        weights.grad, wide = hard_gradient(shape, step).to(dtype), weights.float().clone()
        wide.grad, reference = weights.grad.float(), kind([wide], 0.01, **options)
        names = [name.removesuffix("_codes") for name in state if name.endswith("_codes")]
        reference.state[wide] = {"step": torch.tensor(step - 1.0), **{name: decoded(state, name) for name in names}}
        reference.step()
        optimizer.step()
        key = documented_key(2**40 + 7, step, 1)
        assert_same_bits(weights, lb.stochastic_cast(wide, dtype, key))
        del reference.state[wide]["step"]
        assert len(state) == 1 + 2 * len(reference.state[wide]) > 1
        if kind is not lt.SGD:
            reference.state[wide]["exp_avg"][reference.state[wide]["exp_avg_sq"] == np.inf] = 0
        for name, x in reference.state[wide].items():
            assert stored(state, name) == list(oracle.encode(x.flatten().tolist(), shape, not name.endswith("sq"), key))


def test_the_signed_codes_are_float8_e4m3fn():
    codes = torch.arange(256, dtype=torch.uint8)
    expected = torch.tensor(oracle.decode(codes.tolist(), [127] * 8, (8, 32), True))
    assert_same_bits(codes.view(torch.float8_e4m3fn).float(), expected)


@pytest.mark.parametrize("below", [0, 9])
def test_a_tie_on_the_first_digit_is_settled_by_the_second(below):
    """Each value lies as far between its neighbours as its own first digit says, and a half of that digit's unit."""
    key = documented_key(0, 1, 0)
    digits = torch.tensor([digit("philox", key[0] + key[1] * 2**32, i, 0) for i in range(256)]).view(8, 32)
    weights = torch.zeros(8, 32)
    weights.grad = ((digits + 0.5) / 65536 + (0 if below else 8)) * 2.0**-below
    weights.grad[:, 0] = 448
    optimizer = lt.SGD([weights], momentum=0.9, **EIGHT)
    optimizer.step()
    codes, scales = oracle.encode(weights.grad.flatten().tolist(), (8, 32), True, key)
    assert stored(optimizer.state[weights], "momentum_buffer") == [codes, scales]
    assert 90 < sum(code % 2 for code in codes) < 160


def test_adam_takes_at_most_2_2_bytes_a_weight():
    with torch.device("meta"):
        convolutions = torch.nn.Conv2d(3, 64, 7), torch.nn.Conv2d(64, 64, 3), torch.nn.Conv2d(64, 64, 3, groups=64)
        models = torch.nn.TransformerEncoderLayer(200, 4), torch.nn.Sequential(*convolutions), torch.nn.Linear(77, 99)
    for model in models:
        weights = list(model.to(BF16).parameters())
        for x in weights:
            x.grad = torch.empty_like(x)
        optimizer = lt.AdamW(weights, **EIGHT)
        optimizer.step()
        size = sum(x.nbytes for state in optimizer.state.values() for x in state.values())
        assert 2.06 < size / sum(x.numel() for x in weights) < 2.2


def test_vectors_and_short_rows_keep_bfloat16_and_float64_keeps_its_own():
    def weights():
        return [*(spread(shape, 0).to(BF16) for shape in ((), (100,), (9, 7), (5, 0))), spread((2, 32), 0).double()]

    assert_same_runs(run(lt.AdamW(weights(), **EIGHT), range(3)), run(lt.AdamW(weights()), range(3)))
    assert run(lt.AdamW([torch.zeros(0, 64)], **EIGHT), range(2))[-1] == 2


def largest_steps(gradients, **options):
    """How far each weight ever moved in one step, and in all, in units of the learning rate."""
    weights = torch.zeros(gradients.shape[1:])
    optimizer, largest = lt.Adam([weights], 1.0, eps=1e-30, **options), torch.zeros(weights.shape)
    for weights.grad in gradients:
        before = weights.clone()
        optimizer.step()
        largest = largest.maximum((weights - before).abs())
    return largest, weights


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("axis", [0, 1], ids=["rows", "columns"])
def test_elements_that_rarely_get_a_gradient_step_as_in_float32(axis):
    """A rare column shares its blocks with columns that get a gradient each time."""
    gradients = normal(900, 32, 32)
    gradients[:, 16:] *= (torch.arange(900) % 800 == 0)[:, None, None] * torch.logspace(0, -3, 16)[:, None]
    gradients = gradients.transpose(1, 1 + axis).contiguous()
    (ours, total), (theirs, expected) = largest_steps(gradients, **EIGHT), largest_steps(gradients)
    assert ours.max() < 1.5 * theirs.max()
    rare = (slice(None),) * axis + (slice(16, None),)
    assert (total - expected)[rare].norm() < 0.25 * expected[rare].norm()


@pytest.mark.parametrize("outlier", one_in(2, [1e3, 1e5, 1e7, 1e12, 1e22]))
def test_an_outlier_never_blows_up_the_steps_of_its_block(outlier):
    gradients = normal(600, 16, 32) + 1
    gradients[50:, 8:, 1:] = 0  # nothing renews these second moments once they underflow
    gradients[50, :, 0] = outlier
    (ours, total), (theirs, expected) = largest_steps(gradients, **EIGHT), largest_steps(gradients)
    assert ours.max() < 1.5 * theirs.max()
    if outlier in (1e3, 1e22):  # within the range of a block, or with a square that is infinite
        assert total[:8, 1:].mean() / expected[:8, 1:].mean() == pytest.approx(1, abs=0.05)


def test_state_decays_without_bias():
    weights = torch.zeros(64, 64)
    weights.grad, optimizer = torch.ones(64, 64), lt.Adam([weights], betas=(0.998, 0.999), **EIGHT)
    for _ in range(501):
        optimizer.step()
        weights.grad.zero_()
    for name, beta in zip(MOMENTS, (0.998, 0.999), strict=True):
        assert decoded(optimizer.state[weights], name).mean() == pytest.approx((1 - beta) * beta**500, rel=0.02)


@pytest.mark.parametrize("options", one_in(2, [{"rounding": "kahan"}, {}]))
def test_it_trains_as_float32_does(stalling, options):
    start, x, y, loss = stalling
    x, y, losses = torch.tensor(x), torch.tensor(y), []
    for dtype, arguments in ((torch.float32, {}), (BF16, options | EIGHT)):
        weights = [torch.tensor(w, dtype=dtype, requires_grad=True) for w in (start[0], start[1].T.copy())]
        optimizer = lt.AdamW(weights, 5e-4, **arguments)
        for _ in range(150):
            optimizer.zero_grad()
            (torch.tanh(x @ weights[0].float()) @ weights[1].float().T - y).square().mean().backward()
            optimizer.step()
        losses.append(loss([weights[0].detach().float(), weights[1].detach().float().T]))
    assert losses[1] - losses[0] < 0.03 * (loss(start) - losses[0])


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from([1, 3, 8, 32, 33]), min_size=2, max_size=3), st.randoms(), st.booleans())
def test_layout_changes_no_bit(shape, random, gaps):
    def laid_out(x):
        order = random.sample(range(x.dim()), x.dim())
        memory = torch.empty([*(x.shape[axis] for axis in order), 1 + gaps], dtype=x.dtype)[..., 0]
        return memory.permute([order.index(axis) for axis in range(x.dim())]).copy_(x)

    ours, plain = (lt.AdamW([change(spread(shape, 0).to(BF16))], **EIGHT) for change in (laid_out, torch.clone))
    run(ours, range(2))
    (state,) = ours.state.values()
    state.update({name: laid_out(x) for name, x in state.items()})
    assert_same_runs(run(ours, range(2, 4)), run(plain, range(4)))


def test_threads_flushing_and_the_reproducible_mode_change_no_bit(monkeypatch):
    def trained():
        weights = [x.clone() for x in start]
        optimizer = lt.AdamW(weights, **EIGHT)
        for x, gradient in zip(weights, start, strict=True):
            x.grad = gradient
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
        optimizer.step()
        return run(optimizer, ())

    start = [spread(shape, 0, -70).to(BF16) for shape in ((301, 77), 9, (7, 544))]
    expected = trained()
    with lt.reproducible():
        assert_same_runs(trained(), expected)
    monkeypatch.setattr("lastbit._engines.cpu.threads.GRAIN", 16)
    monkeypatch.setenv("LASTBIT_NUM_THREADS", "37")
    torch.set_flush_denormal(True)
    try:
        actual = trained()
    finally:
        torch.set_flush_denormal(False)
    assert_same_runs(actual, expected)


def test_a_step_writes_nothing_beside_its_tensors():
    weights = spread((3, 45), 0).to(BF16)
    optimizer = lt.AdamW([weights], **EIGHT)
    run(optimizer, range(1))
    state, buffers = optimizer.state[weights], []
    for name in state.keys() - {"step"}:
        buffers.append(torch.full((state[name].numel() + 128,), 77, dtype=torch.uint8))
        state[name] = buffers[-1][64:-64].view_as(state[name]).copy_(state[name])
    run(optimizer, range(2))
    assert all(x[:64].eq(77).all() and x[-64:].eq(77).all() for x in buffers)


def reloaded(optimizer):
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def two_weights(dtype=BF16):
    return [spread((5, 40), 0).to(dtype), spread(7, 1).to(dtype)]


def twins(optimizer):
    return [x.clone() for x in optimizer.param_groups[0]["params"]]


@pytest.mark.parametrize(
    ("kind", "dtype", "options"), [(lt.AdamW, BF16, {}), (lt.SGD, torch.float32, {"momentum": 0.9, "dampening": 0.5})]
)
def test_the_state_dict_alone_resumes_exactly(kind, dtype, options):
    first = kind(two_weights(dtype), 0.01, **options, **EIGHT)
    run(first, range(3))
    assert first.state_dict()["param_groups"][0]["lastbit_version"] == 2
    others = kind(twins(first)), kind(twins(first), **EIGHT), copy.deepcopy(first)
    for other in others[:2]:
        other.load_state_dict(reloaded(first))
    expected = run(first, range(3, 6))
    for other in others:
        assert_same_runs(run(other, range(3, 6)), expected)


@pytest.mark.parametrize("source", [lt.AdamW, torch.optim.AdamW])
def test_earlier_state_converts_as_it_loads(source):
    first = source(two_weights(), 0.01)
    run(first, range(3))
    saved, second = reloaded(first), lt.AdamW(twins(first), seed=0, **EIGHT)
    assert saved["param_groups"][0].get("lastbit_version", 1) == 1
    second.load_state_dict(saved)
    matrix, vector = second.state_dict()["state"].values()
    for name in MOMENTS:
        values = saved["state"][0][name].flatten().tolist()
        assert stored(matrix, name) == list(oracle.encode(values, (5, 40), name == "exp_avg", documented_key(0, 0, 0)))
        assert name not in matrix
        assert_same_bits(vector[name], saved["state"][1][name])
    assert (matrix["step"], second.param_groups[0]["lr"], second.param_groups[0]["state_dtype"]) == (3, 0.01, "8bit")
    torch.testing.assert_close(run(second, range(3, 6))[0], run(first, range(3, 6))[0], rtol=0.03, atol=0.01)


@pytest.mark.parametrize("save", [False, True])
def test_a_group_may_change_to_8_bits_and_back(save):
    optimizer = lt.AdamW(two_weights())
    run(optimizer, range(2))
    loaded = lt.AdamW(twins(optimizer), **EIGHT)
    loaded.load_state_dict(optimizer.state_dict())
    optimizer.param_groups[0].update(EIGHT)
    if save:
        optimizer.load_state_dict(optimizer.state_dict())
    assert_same_runs(run(optimizer, range(2, 4)), run(loaded, range(2, 4)))

    saved = copy.deepcopy(optimizer.state_dict())
    saved["state"][0] = {"step": torch.tensor(4.0), **{name: decoded(saved["state"][0], name) for name in MOMENTS}}
    saved["param_groups"][0]["state_dtype"] = optimizer.param_groups[0]["state_dtype"] = None
    plain = lt.AdamW(twins(optimizer))
    plain.load_state_dict(saved)
    if save:
        assert optimizer.state_dict()["param_groups"][0]["lastbit_version"] == 1
        assert optimizer.state_dict()["state"][0].keys() == {"step", *MOMENTS}
    assert_same_runs(run(optimizer, range(4, 6)), run(plain, range(4, 6)))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_resumes_exactly_or_names_the_setting(tmp_path):
    from torch.distributed.checkpoint import DefaultLoadPlanner

    def make(parameters):
        return lt.AdamW(parameters, **EIGHT)

    assert torch.equal(*resumed(make, make, tmp_path / "same"))
    for pair, advice in (((make, lt.AdamW), 'state_dtype="8bit"'), ((lt.AdamW, make), "state_dtype=None")):
        with pytest.raises(ValueError, match=f"create the optimizer with {advice}"):
            resumed(*pair, tmp_path / advice, planner=DefaultLoadPlanner(allow_partial_load=True))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("exp_avg_scales"), "needs both|has no"),
        (lambda state: state.update(exp_avg_codes=state["exp_avg_codes"].to(BF16)), "without casting"),
        (lambda state: state.update(exp_avg_sq_scales=state["exp_avg_sq_scales"][:, :1].clone()), "calls for"),
        (lambda state: state["exp_avg_scales"].untyped_storage().resize_(3), "bytes of storage"),
    ],
)
def test_damaged_state_is_refused(change, message):
    optimizer = lt.AdamW(two_weights(), **EIGHT)
    before = [x.clone() for x in run(optimizer, range(2))[:2]]
    saved = optimizer.state_dict()
    change(saved["state"][0])
    for call in (optimizer.step, lambda: lt.AdamW(two_weights()).load_state_dict(saved)):
        with pytest.raises(ValueError, match=message):
            call()
    assert_same_runs(twins(optimizer), before)


def test_other_optimizers_refuse_it():
    with pytest.raises(ValueError, match="is for Adam, AdamW and SGD"):
        lt.RMSprop(two_weights(), **EIGHT)
