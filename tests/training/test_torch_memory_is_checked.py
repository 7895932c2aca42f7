"""Whatever lies behind a tensor, a call gives the result of a plain copy, or is refused before it writes anything."""

import itertools
import signal

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_map_only

import lastbit as lb
import lastbit.optim
import lastbit.torch as lt
from lastbit._frameworks.strides import overlapping, overlaps_itself
from lastbit._frameworks.torch import access
from lastbit._torch.optimizers import batch, engines

BF16 = torch.bfloat16


def normal(seed, shape=(6, 8), dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


class Wrapper(torch.Tensor):
    """Has no memory of its own."""

    @staticmethod
    def __new__(cls, inner):
        x = torch.Tensor._make_wrapper_subclass(cls, inner.shape, inner.stride(), dtype=inner.dtype)
        x.inner = inner
        return x

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda x: x.inner, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, cls, function(*args, **kwargs))


class Coarse(Wrapper):
    """Keeps only whole numbers, like a quantized weight."""

    @staticmethod
    def __new__(cls, inner):
        return Wrapper.__new__(cls, inner.round_())


class Tagged(torch.Tensor):
    def data_ptr(self):
        return 0


def with_storage_of(size):
    def shrink(x):
        x.untyped_storage().resize_(size)
        return x

    return shrink


def inference(x):
    with torch.inference_mode():
        return x.clone()


def zero_tensor(x):
    w = x.clone().requires_grad_()
    w.sgn().sum().backward()
    assert w.grad._is_zerotensor()
    return w.grad


SAME_VALUES = {
    "negative view": lambda x: torch._neg_view(-x),
    "wrapper": Wrapper,
    "subclass": lambda x: x.as_subclass(Tagged),
    "inference": inference,
    "gaps": lambda x: torch.stack([x, x], -1)[..., 1],
    "interleaved axes": lambda x: x.new_zeros(200).as_strided(x.shape, (8, 7)).copy_(x),
    "copy on write": torch._lazy_clone,
}
UNREADABLE = {
    "freed": with_storage_of(0),
    "short": with_storage_of(6 * 8 * 4 - 1),
    "freed and transposed": lambda x: with_storage_of(0)(x.t().contiguous().t()),
    "sparse": torch.Tensor.to_sparse,
    "mkldnn": torch.Tensor.to_mkldnn,
}
UNWRITABLE = {
    **UNREADABLE,
    "zero tensor": zero_tensor,
    "expanded": lambda x: x[0].expand(x.shape),
    "sliding windows": lambda x: x.flatten()[:13].unfold(0, 8, 1),
}
NOT_STEPPED = {
    **UNWRITABLE,
    "functional": torch._to_functional_tensor,
    "lossy wrapper": Coarse,
    "two tensors": lambda x: TwoTensor(x, x + 1),
}
REFUSAL = pytest.raises((TypeError, ValueError), match="; ")


def values(x):
    return torch.empty(x.shape, dtype=x.dtype).copy_(x.inner if isinstance(x, Wrapper) else x).tolist()


def with_gradient(x, gradient):
    x.grad = gradient
    return x


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
@pytest.mark.parametrize("role", ["parameter", "gradient", "state"])
@pytest.mark.parametrize("kind", SAME_VALUES)
def test_a_step_is_that_of_plain_tensors(kind, role, dtype):
    results = []
    for change in (torch.clone, SAME_VALUES[kind]):
        tensors = {name: normal(i, dtype=dtype) for i, name in enumerate(["parameter", "gradient", "state"])}
        tensors[role] = change(tensors[role])
        weights = with_gradient(tensors["parameter"], tensors["gradient"])
        optimizer = lt.SGD([weights], 0.1, momentum=0.9)
        optimizer.state[weights]["momentum_buffer"] = tensors["state"]
        for _ in range(2):
            optimizer.step()
        results.append(list(map(values, tensors.values())))
    assert results[0] == results[1]
    assert results[0][0] != values(normal(0, dtype=dtype))


@pytest.mark.parametrize("kind", SAME_VALUES)
def test_other_calls_see_the_values_too(kind):
    def calls(change):
        x, clipped, variable = (change(normal(i)) for i in range(3))
        lt.clip_grad_norm_([with_gradient(normal(0), clipped)], 1.0)
        with torch.inference_mode(variable.is_inference()):
            lastbit.optim.SGD(0.1).apply_gradients([(x, variable)])
        results = lb.sum(x, 0), lb.cumsum(x), lb.stochastic_cast(x, BF16, 1), clipped, variable
        added = lt.stochastic_add_(change(normal(3, dtype=BF16)), x, 2)
        return list(map(values, (*results, added, lt.stochastic_copy_(change(normal(3, dtype=BF16)), x, 2))))

    assert calls(SAME_VALUES[kind]) == calls(torch.clone)


def test_copy_on_write_leaves_the_other_copy():
    original = normal(0)
    lt.SGD([with_gradient(torch._lazy_clone(original), normal(1))], 1).step()
    assert torch.equal(original, normal(0))


def test_a_zero_tensor_is_a_gradient_of_zero():
    zeros = zero_tensor(normal(0))
    ours, plain = with_gradient(normal(0), zeros), with_gradient(normal(0), torch.zeros(6, 8))
    lt.AdamW([ours, plain]).step()
    assert torch.equal(ours, plain)
    assert torch.equal(lt.stochastic_add_(normal(0, dtype=BF16), zeros, 0), normal(0, dtype=BF16))
    assert values(lb.cast(zeros, BF16)) == values(torch.zeros(6, 8))
    other = with_gradient(torch.zeros(2), torch.tensor([30.0, 40.0]))
    assert lt.clip_grad_norm_([ours, other], 5.0) == 50
    assert other.grad.tolist() == pytest.approx([3, 4])
    lastbit.optim.SGD(1.0).apply_gradients([(zeros, ours)])
    assert torch.equal(ours, plain)


@pytest.mark.parametrize(
    ("role", "kind"),
    [*itertools.product(["parameter", "state"], NOT_STEPPED), *itertools.product(["gradient"], UNREADABLE)],
)
def test_a_refused_step_changes_nothing(role, kind):
    tensors = {name: normal(i) for i, name in enumerate(["parameter", "gradient", "state"])}
    tensors[role] = NOT_STEPPED[kind](tensors[role])
    if role != "state" and kind in ("sparse", "mkldnn"):
        tensors.update(parameter=NOT_STEPPED[kind](normal(0)), gradient=NOT_STEPPED[kind](normal(1)))
    good, bad = with_gradient(normal(0, dtype=BF16), normal(1, dtype=BF16)), tensors["parameter"]
    bad.grad = tensors["gradient"]
    optimizer = lt.SGD([good, bad], 1, momentum=0.9)
    optimizer.state[bad]["momentum_buffer"] = tensors["state"]
    with REFUSAL:
        optimizer.step()
    assert torch.equal(good, normal(0, dtype=BF16))
    assert optimizer.state[good] == {"step": 0}


@pytest.mark.parametrize("kind", UNREADABLE)
def test_nothing_reads_past_a_storage(kind):
    x, target = UNREADABLE[kind](normal(0)), normal(1, dtype=torch.float64)
    for call in (
        lambda: lb.sum(x),
        lambda: lb.cumsum(x),
        lambda: lb.cast(x, BF16),
        lambda: lb.quantize(x, "mxfp4"),
        lambda: lb.compare(x, target),
        lambda: lb.global_norm([x]),
        lambda: lt.stochastic_add_(target, x, 0),
        lambda: lt.stochastic_copy_(target, x, 0),
        lambda: lt.clip_grad_norm_([with_gradient(UNREADABLE[kind](normal(0)), x)], 1.0),
        lambda: lastbit.optim.SGD(1.0).apply_gradients([(x, normal(0))]),
    ):
        with REFUSAL:
            call()


@pytest.mark.parametrize("kind", {**SAME_VALUES, **UNREADABLE, "zero tensor": None})
def test_one_tensor_among_many_is_checked_as_if_alone(kind):
    tensors = [*map(normal, range(20)), {**SAME_VALUES, **UNWRITABLE}[kind](normal(0))]
    if kind in UNREADABLE:
        for call in (access.each_readable, lb.global_norm):
            with REFUSAL:
                call(tensors)
        return
    found = access.each_readable(tensors)
    assert all(map(access.span, found))
    assert values(found[-1]) == values(tensors[-1])
    assert lb.global_norm(tensors) == lb.norm(torch.tensor(list(map(values, tensors))))


@pytest.mark.parametrize("kind", UNWRITABLE)
def test_nothing_writes_where_it_cannot(kind):
    x = UNWRITABLE[kind](normal(0))
    for call in (
        lambda: lt.stochastic_add_(x, normal(1), 0),
        lambda: lt.stochastic_copy_(x, normal(1), 0),
        lambda: lt.all_reduce(x),
        lambda: lastbit.optim.SGD(1.0).apply_gradients([(normal(1), x)]),
    ):
        with REFUSAL:
            call()


def test_clipping_scales_all_the_gradients_or_none():
    good, expanded = with_gradient(normal(0), normal(1)), with_gradient(normal(0), torch.ones(8).expand(6, 8))
    with REFUSAL:
        lt.clip_grad_norm_([good, expanded], 1.0)
    assert torch.equal(good.grad, normal(1))


@pytest.mark.parametrize("state", [torch.ones(8, 6), torch.ones(8), torch.ones(6, 8, device="meta")], ids=str)
def test_state_that_does_not_fit_is_refused(state):
    weights = with_gradient(normal(0), normal(1))
    optimizer = lt.SGD([weights], 1, momentum=0.9)
    optimizer.state[weights]["momentum_buffer"] = state
    with pytest.raises(ValueError, match="momentum_buffer of parameter 0 has shape"):
        optimizer.step()
    assert torch.equal(weights, normal(0))


def test_data_may_be_replaced_but_not_resized():
    ours, theirs = (with_gradient(normal(0, dtype=torch.float64), normal(1).double()) for _ in range(2))
    for weights, optimizer in ((ours, lt.AdamW([ours])), (theirs, torch.optim.AdamW([theirs]))):
        optimizer.step()
        weights.data = normal(2, (8, 6), torch.float64).t()
        optimizer.step()
    torch.testing.assert_close(ours, theirs, rtol=1e-13, atol=0)
    ours.data = torch.zeros(600, 8, dtype=torch.float64)
    with pytest.raises(ValueError, match="gradient of parameter 0 has shape"):
        lt.AdamW([ours]).step()


def test_tensors_without_values_are_counted_and_traces_are_refused():
    with FakeTensorMode():
        fake = with_gradient(torch.ones(3), torch.ones(3))
        optimizer = lt.AdamW([fake])
        optimizer.step()
        assert optimizer.state[fake]["exp_avg"].shape == (3,)
    meta = with_gradient(torch.ones(3, device="meta"), torch.ones(3, device="meta"))
    optimizer = lt.AdamW([meta])
    optimizer.step()
    assert optimizer.state[meta]["step"] == 1
    with pytest.raises(RuntimeError, match="outside the trace"):
        make_fx(lambda x: lt.stochastic_add_(x, 1.0, 0))(normal(0))
    with pytest.raises(TypeError, match="transform"):
        torch.vmap(lambda x: lt.stochastic_add_(x, 1.0, 0))(normal(0))


VIEWS = [
    lambda f: [f, f[:, :2]],
    lambda f: [f[:, :2], f],
    lambda f: [f[:, :5], f[:, 3:], f.t(), f.view(-1)[7:30]],
    lambda f: [f[:, ::2], f[:, 1::2]],
    lambda f: [f, torch._neg_view(f), Wrapper(f), f[1]],
]


@pytest.mark.parametrize("views", VIEWS)
def test_overlapping_parameters_step_in_order(views):
    def run(optimizer):
        whole = normal(0).mul(8).round()
        parameters = [with_gradient(x, normal(1, x.shape).round()) for x in views(whole)]
        optimizer([{"params": [x], "weight_decay": 0.5 * (i % 2)} for i, x in enumerate(parameters)], lr=1).step()
        return whole

    assert torch.equal(run(lt.SGD), run(torch.optim.SGD))


def test_overlapping_variables_step_in_order():
    for zeros in (torch.zeros, np.zeros):
        f = zeros((2, 4))
        lastbit.optim.SGD(1.0).apply_gradients([(x * 0 + 1, x) for x in (f, f[:, :2])])
        assert f.tolist() == [[-2, -2, -1, -1]] * 2
    windows = np.lib.stride_tricks.sliding_window_view(np.zeros(4), 2, writeable=True)
    with pytest.raises(ValueError, match="overlaps itself"):
        lastbit.optim.SGD(1.0).apply_gradients([(np.ones((3, 2)), windows)])


def test_tied_weights_lose_no_update_to_threads(monkeypatch):
    monkeypatch.setenv("LASTBIT_NUM_THREADS", "2")
    whole, ones = torch.zeros(1 << 22), torch.ones(1 << 22)
    optimizer = lt.SGD([with_gradient(whole.detach(), ones) for _ in range(2)], 1)
    for _ in range(10):
        optimizer.step()
    assert whole.eq(-20).all()


def test_a_gradient_may_overlap_what_the_step_writes():
    whole = torch.arange(100.0)
    lt.SGD([with_gradient(whole[1:], whole[:-1])], 1).step()
    assert whole.tolist() == [0] + [1] * 99
    lt.stochastic_add_(whole[1:], whole[:-1], 0)
    assert whole.tolist() == [0, 1] + [2] * 98


def test_state_may_interleave_but_not_overlap():
    packed = torch.zeros(5, 2)
    weights = with_gradient(packed[:, 0], torch.ones(5))
    optimizer = lt.SGD([weights], 1, momentum=0.5)
    optimizer.state[weights]["momentum_buffer"] = packed[:, 1]
    optimizer.step()
    assert packed.tolist() == [[-1, 1]] * 5
    optimizer.state[weights]["momentum_buffer"] = packed.view(-1)[:5]
    with pytest.raises(ValueError, match="share memory"):
        optimizer.step()
    assert packed.tolist() == [[-1, 1]] * 5


def test_overlaps_are_those_of_the_elements():
    for shape, strides in itertools.product(
        itertools.product([1, 2, 3], repeat=3), itertools.permutations(range(6), 3)
    ):
        places = [np.dot(index, strides) for index in np.ndindex(shape)]
        assert overlaps_itself(shape, [4 * s for s in strides], 4) == (len(set(places)) < len(places))
    for seed in range(200):
        starts, lengths = np.random.default_rng(seed).integers(1, [[40], [9]], (2, 6)).tolist()
        ranges = [set(range(start, start + n)) for start, n in zip(starts, lengths, strict=True)]
        expected = [i for i, r in enumerate(ranges) if sum(bool(r & other) for other in ranges) > 1]
        assert overlapping([end for r in ranges for end in (min(r), max(r) + 1)]) == expected


def two_dtypes():
    weights = [with_gradient(normal(0, dtype=dtype), normal(1, dtype=dtype)) for dtype in (BF16, torch.float32)]
    return weights, lt.NAdam(weights, 0.1)


def snapshot(optimizer, x):
    return values(x), {name: y.tolist() for name, y in optimizer.state[x].items()}


@pytest.mark.parametrize(("interrupt", "steps"), [("signal", (2, 2)), ("error", (2, 1))])
def test_an_interrupted_step_leaves_weights_state_and_counts_agreeing(monkeypatch, interrupt, steps):
    def engine(plan, *work):
        if interrupt == "error" and plan.gradient == "float32":
            raise KeyboardInterrupt
        engines.update_on_cpu(plan, *work)
        if interrupt == "signal":
            signal.raise_signal(signal.SIGINT)

    weights, optimizer = two_dtypes()
    optimizer.step()
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(batch, "engine_for", lambda device: engine)
            optimizer.step()
    finally:
        assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    for index, count in enumerate(steps):
        expected, reference = two_dtypes()
        for _ in range(count):
            reference.step()
        assert snapshot(optimizer, weights[index]) == snapshot(reference, expected[index])


def test_an_interrupted_portable_step_is_undone():
    class Interrupting(np.ndarray):
        armed = True

        def __setitem__(self, *arguments):
            super().__setitem__(*arguments)
            if self.armed:
                self.armed = False
                raise KeyboardInterrupt

    variables, optimizer = [np.zeros(2), np.zeros(2).view(Interrupting)], lastbit.optim.SGD(1.0)
    with pytest.raises(KeyboardInterrupt):
        optimizer.apply_gradients([(np.ones(2), x) for x in variables])
    assert not np.any(variables)
    assert optimizer.state_dict()["step"] == 0


def test_inference_mode_changes_nothing():
    results = []
    for modes in ((False, False, False), (True, False, True)):
        weights, optimizer = two_dtypes()
        for mode in modes:
            with torch.inference_mode(mode):
                optimizer.load_state_dict(optimizer.state_dict())
                optimizer.step()
            assert not any(x.is_inference() for x in optimizer.state[weights[0]].values())
        results.append([snapshot(optimizer, x) for x in weights])
    assert results[0] == results[1]
