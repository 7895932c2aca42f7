"""`exact_gradients` in one process. tests/scale/gradient_ranks.py has the ranks."""

import copy
import gc
import pickle
import threading
import time
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles.bits import assert_same_bits
from sampling import LONG, one_in
from scale.terms import DTYPES, awkward_terms, exactly, feed
from torch import nn
from torch.utils.checkpoint import checkpoint

import lastbit as lb
import lastbit.torch as lt
from lastbit._torch.gradients import kernels
from lastbit._torch.gradients.sums import Sums


def tracked(*shape, dtype=torch.bfloat16):
    weights = torch.zeros(shape, dtype=dtype, requires_grad=True)
    return weights, lt.exact_gradients([weights])


def extra_bytes(gradients):
    kept = [each._kept for each in gradients._accumulators.values() if each._kept]
    return sum(x.nbytes for each in kept for x in (each.high, each.low, *(each.spill or ())) if x is not None)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_each_pass_leaves_the_correctly_rounded_sum(dtype):
    terms = awkward_terms(7, 3001 if LONG else 301, dtype)
    weights, _ = tracked(terms.shape[1], dtype=dtype)
    for count, term in enumerate(terms, 1):
        feed(weights, term)
        assert_same_bits(weights.grad, exactly(terms[:count]))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_sums_merge_and_divide_exactly(dtype):
    terms = awkward_terms(6, 3001 if LONG else 301, dtype, 1)
    first, second = Sums(terms[0].clone()), Sums(terms[3].clone())
    for row in (1, 2):
        first.add(Sums(terms[row]))
        second.add(Sums(terms[row + 3]))
    first.add(second)
    for divisor in (1, 2, 3, 7, 4099) if LONG else (1, 2, 3):
        first.round_into(out := torch.empty_like(first.high), divisor)
        assert_same_bits(out, exactly(terms, divisor))


@given(st.sampled_from(DTYPES), st.integers(0, 2**32), st.integers(0, 70), st.permutations(range(5)))
def test_the_order_does_not_matter(dtype, seed, size, order):
    terms, (weights, _) = awkward_terms(5, size, dtype, seed), tracked(size, dtype=dtype)
    for row in order:
        feed(weights, terms[row])
    assert_same_bits(weights.grad, lb.sum(terms, 0, dtype))


@pytest.mark.parametrize("dtype", one_in(2, DTYPES), ids=str)
def test_threads_and_flushing_change_nothing(dtype, monkeypatch):
    terms = awkward_terms(3, 1001, dtype).repeat(1, 2200)
    weights, _ = tracked(terms.shape[1], dtype=dtype)
    torch.set_flush_denormal(True)
    try:
        for threads, term in enumerate(terms, 1):
            monkeypatch.setenv("LASTBIT_NUM_THREADS", str(threads))
            feed(weights, term)
    finally:
        torch.set_flush_denormal(False)
    assert_same_bits(weights.grad, exactly(terms[:, :1001]).repeat(2200))


def with_a_rest():
    """The sum is 257, and shows as 256."""
    weights, gradients = tracked(5)
    for value in (256, 1):
        feed(weights, torch.full_like(weights, value))
    return weights, gradients


WRITES = {
    "nothing": (lambda x: None, 258),
    "reading": (lambda x: (x.grad.norm(), x.grad.detach().clone(), torch.autograd.grad(x.sum(), x)), 258),
    "set to None": (lambda x: torch.optim.SGD([x]).zero_grad(), 1),
    "zeroed": (lambda x: torch.optim.SGD([x]).zero_grad(set_to_none=False), 1),
    "zeroed through data": (lambda x: x.grad.data.zero_(), 1),
    "halved through data": (lambda x: x.grad.data.mul_(0.5), 129),
    "written by NumPy": (lambda x: x.grad.view(torch.int16).numpy().fill(0), 1),
    "given other data": (lambda x: setattr(x.grad, "data", x.grad / 2), 129),
    "times one": (lambda x: x.grad.mul_(1), 256),
    "replaced by a copy": (lambda x: setattr(x, "grad", x.grad.clone()), 256),
    "clipped by torch": (lambda x: nn.utils.clip_grad_value_([x], 128), 129),
    "clipped by lastbit": (lambda x: lt.clip_grad_norm_([x], 5**0.5 * 128), 129),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_starts_the_sum_again(name):
    (weights, _), (write, expected) = with_a_rest(), WRITES[name]
    write(weights)
    feed(weights, torch.ones_like(weights))
    assert weights.grad.tolist() == [expected] * 5


@pytest.mark.parametrize("size", [1, 63, 64, 65, 1000])
def test_the_checksum_sees_any_bit(size):
    x = torch.zeros(size, dtype=torch.int16)
    seen = {kernels.checksum(x)}
    for place, bit in np.ndindex(size, 15):
        x[place] = 1 << bit
        seen.add(kernels.checksum(x))
        x[place] = 0
    assert len(seen) == 1 + 15 * size


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("size", [1, 63, 64, 145, 2_400_017])
def test_adding_gives_the_checksum_of_its_result(dtype, size, monkeypatch):
    monkeypatch.setenv("LASTBIT_NUM_THREADS", "2")
    term = (torch.arange(size) % 251).to(dtype)
    sums = Sums(term.flip(0))
    assert sums.add(Sums(term * 2)) == kernels.checksum(sums.high)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_special_values_clear_with_the_gradient(set_to_none):
    weights, _ = tracked(4)
    for row in ([float("nan"), float("inf"), 3e38, 1e30], [1, 1, 3e38, 1], [1, 1, 1, 1e-30]):
        feed(weights, torch.tensor(row).bfloat16())
    assert weights.grad.isfinite().tolist() == [False, False, False, True]
    torch.optim.SGD([weights]).zero_grad(set_to_none)
    for _ in range(3):
        feed(weights, torch.ones_like(weights))
    assert weights.grad.tolist() == [3] * 4


@pytest.mark.parametrize(("dtype", "expected"), [*zip(DTYPES, [4, 4, 8, 8], strict=True)], ids=str)
@pytest.mark.parametrize("set_to_none", [True, False])
def test_memory(dtype, expected, set_to_none):
    weights, gradients = tracked(1000, dtype=dtype)
    for _ in range(2):
        torch.optim.SGD([weights]).zero_grad(set_to_none)
        for count, term in enumerate(torch.randn(4, 1000, generator=torch.Generator().manual_seed(0)).to(dtype)):
            feed(weights, term)
            assert extra_bytes(gradients) == (1000 * expected if count else 0)
    gradient, weights.grad = weakref.ref(weights.grad), None
    assert gradient() is None
    assert extra_bytes(gradients) == 0


class Tied(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.tokens, self.middle, self.head = nn.Embedding(11, 8), nn.Linear(8, 8), nn.Linear(8, 11)
        self.head.weight, self.unused, self.sometimes = self.tokens.weight, nn.Linear(2, 2), nn.Linear(8, 8)
        self.reentrant = reentrant

    def forward(self, tokens):
        x = self.tokens(tokens)
        x = self.middle(x) if self.reentrant is None else checkpoint(self.middle, x, use_reentrant=self.reentrant)
        return self.head(self.sometimes(x) if tokens[0] % 2 else x).float().square().mean()


def sums_of_passes(model, passes):
    """Each parameter's correctly rounded sum, from a copy of the model that is cleared after each pass."""
    twin, found = copy.deepcopy(model), []
    for run in passes:
        twin.zero_grad()
        run(twin)
        found.append([x.grad for x in twin.parameters()])
    columns = [[x for x in column if x is not None] for column in zip(*found, strict=True)]
    return [exactly(torch.stack(column)) if column else None for column in columns]


def assert_gradients(model, expected):
    for weights, gradient in zip(model.parameters(), expected, strict=True):
        assert (weights.grad is None) == (gradient is None)
        if gradient is not None:
            assert_same_bits(weights.grad, gradient)


@pytest.mark.parametrize("reentrant", [None, True, False])
def test_tied_unused_and_checkpointed_weights(reentrant):
    torch.manual_seed(0)
    model = Tied(reentrant).bfloat16()
    passes = [lambda model, x=x: model(x).backward() for x in torch.randint(11, (9, 5))]
    expected, stock = sums_of_passes(model, passes), copy.deepcopy(model)
    lt.exact_gradients(model.parameters())
    for run in passes:
        run(model)
        run(stock)
    assert_gradients(model, expected)
    assert not torch.equal(stock.middle.weight.grad, model.middle.weight.grad)


def test_backward_inside_torch_compile():
    weights, _ = tracked(3)
    step = torch.compile(lambda value: (weights * value).sum().backward(), backend="eager")
    for value in (256.0, 1.0, 1.0):
        step(torch.tensor(value))
    assert weights.grad.tolist() == [258] * 3
    with torch._dynamo.config.patch(compiled_autograd=True), pytest.raises(RuntimeError, match="compiled autograd"):
        torch.compile(lambda: weights.sum().backward(), backend="eager")()


def test_a_thread_waits_for_the_first_term_of_another():
    weights, _ = tracked(3)
    node, paused = torch.autograd.graph.get_gradient_edge(weights).node, threading.Event()
    feed(weights, torch.ones_like(weights))
    weights.grad = None

    def pause(_):  # this runs after lastbit's hook, and before autograd stores the term
        if not paused.is_set():
            paused.set()
            time.sleep(0.1)

    node.register_prehook(pause)
    first = threading.Thread(target=feed, args=(weights, torch.full_like(weights, 256)))
    first.start()
    paused.wait()
    feed(weights, torch.ones_like(weights))
    first.join()
    feed(weights, torch.ones_like(weights))
    assert weights.grad.tolist() == [258] * 3


@pytest.mark.parametrize("where", ["before", "after"])
def test_a_thread_waits_for_no_pass_that_has_raised(where):
    weights, _ = tracked(3)
    node = torch.autograd.graph.get_gradient_edge(weights).node
    feed(weights, torch.ones_like(weights))
    weights.grad = None
    register = node.register_prehook if where == "before" else weights.register_post_accumulate_grad_hook
    with register(lambda _: 1 / 0), pytest.raises(ZeroDivisionError) as _kept_with_its_frames:
        feed(weights, torch.ones_like(weights))
    other = threading.Thread(target=feed, args=(weights, torch.full_like(weights, 4)), daemon=True)
    other.start()
    other.join(120)
    assert weights.grad.tolist() == [4 if where == "before" else 5] * 3


def test_a_parameter_whose_contents_are_swapped_stays_exact():
    """`Module.to` converts DTensors and other subclasses in this way."""
    weights, _ = tracked(3, dtype=torch.float32)
    torch.utils.swap_tensors(weights, torch.zeros(3, dtype=torch.bfloat16, requires_grad=True))
    for value in (256, 1, 1):
        feed(weights, torch.full_like(weights, value))
    assert weights.grad.tolist() == [258] * 3


def test_a_replaced_parameter_is_not_trained_in_silence():
    model = nn.Linear(2, 2)
    gradients = lt.exact_gradients(model.parameters())
    model.load_state_dict(nn.Linear(2, 2).state_dict(), assign=True)
    with pytest.raises(RuntimeError, match="has been replaced"):
        model(torch.ones(2)).sum().backward()
    again = lt.exact_gradients(model.parameters())
    model(torch.ones(2)).sum().backward()
    again.remove()
    gradients.remove()
    model.zero_grad()
    model(torch.ones(2)).sum().backward()
    assert model.bias.grad.tolist() == [1, 1]
    with pytest.raises(ValueError, match="meta device"):
        lt.exact_gradients(nn.Linear(2, 2, device="meta").parameters())


def test_a_gradient_scaler_skips_an_overflow_and_then_steps():
    weights = torch.zeros(3, requires_grad=True)
    optimizer, scaler = torch.optim.SGD([weights], 1), torch.amp.GradScaler("cpu", 4.0)
    lt.exact_gradients([weights])
    for terms, expected in (([1e38, 1], 0), ([2.0**30, 1, -(2.0**30)], -1), ([2.0**30, 1], -(2.0**30))):
        optimizer.zero_grad(set_to_none=False)
        for term in terms:
            scaler.scale(weights.sum() * term).backward()
        scaler.step(optimizer)
        scaler.update()
        assert weights.tolist() == [expected] * 3


def test_trainer(tmp_path):
    transformers = pytest.importorskip("transformers")

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.zeros(2, dtype=torch.bfloat16))

        def forward(self, x):
            return {"loss": (self.weight * x).sum() * 4}

    model, data = Model(), [{"x": torch.tensor(x).bfloat16()} for x in (512.0, 1.0, -512.0, 1.0)] * 2
    settings = {"learning_rate": 1.0, "lr_scheduler_type": "constant", "optim": "sgd", "max_grad_norm": 0.0}
    arguments = transformers.TrainingArguments(
        tmp_path, per_device_train_batch_size=1, gradient_accumulation_steps=4, num_train_epochs=1, use_cpu=True,
        save_strategy="no", report_to=[], disable_tqdm=True, **settings,
    )  # fmt: skip
    lt.exact_gradients(model.parameters())
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    trainer._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(data)
    trainer.train()
    assert model.weight.tolist() == [-4, -4]


LAYOUTS = {
    "contiguous": lambda x: x.clone(),
    "channels last": lambda x: x.clone(memory_format=torch.channels_last),
    "reversed": lambda x: x.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0),
    "with gaps": lambda x: torch.stack([x, x], -1)[..., 1],
    "negated": lambda x: torch._neg_view(-x),
}


@pytest.mark.parametrize("held", list(LAYOUTS)[:4])
@pytest.mark.parametrize("own", list(LAYOUTS)[:4])
def test_any_layouts(own, held):
    terms = awkward_terms(6, 48, torch.bfloat16).view(6, 2, 3, 4, 2)
    weights = LAYOUTS[own](terms[0]).requires_grad_()
    lt.exact_gradients(weights)
    weights.grad = gradient = LAYOUTS[held](terms[0])
    for layout, term in zip(LAYOUTS.values(), terms[1:], strict=True):
        feed(weights, layout(term))
    assert weights.grad is gradient
    assert_same_bits(gradient, lb.sum(terms, 0))


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (1, 1), (2, 3)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex64], ids=str)
def test_odd_shapes_and_expanded_or_conjugate_terms(shape, dtype):
    weights, _ = tracked(*shape, dtype=dtype)
    for value in (2.0**40, 1, 2.0**-40, -(2.0**40), -1):
        feed(weights, torch.tensor(value * (1 + 1j if dtype.is_complex else 1), dtype=dtype).conj().expand(shape))
    assert (weights.grad == 2.0**-40 * (1 - 1j if dtype.is_complex else 1)).all()
    assert weights.grad.shape == shape


def test_a_gradient_may_be_added_to_itself():
    weights, _ = with_a_rest()
    feed(weights, weights.grad)
    feed(weights, torch.full_like(weights, -512))
    assert weights.grad.tolist() == [1] * 5


def test_gradients_may_share_one_buffer():
    parameters = [torch.zeros(3, dtype=torch.bfloat16, requires_grad=True) for _ in range(2)]
    buffer = torch.zeros(6, dtype=torch.bfloat16)
    for weights, part in zip(parameters, buffer.split(3), strict=True):
        weights.grad = part
    lt.exact_gradients(parameters)
    for value in (256, 1, 1):
        (sum(x.sum() for x in parameters) * value).backward()
    assert buffer.tolist() == [258] * 6


def test_other_hooks_come_before_and_after():
    (weights, _), seen = with_a_rest(), []
    weights.register_hook(lambda gradient: gradient * 3)
    weights.register_post_accumulate_grad_hook(lambda x: seen.append(x.grad[0].item()))
    feed(weights, torch.ones_like(weights))
    assert seen == [260]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickle.dumps])
def test_a_copy_of_the_handle_is_refused_by_name(duplicate):
    model = nn.Linear(1, 1)
    model.gradients = lt.exact_gradients(model.parameters())
    with pytest.raises(TypeError, match="call it again for a copy"):
        duplicate(model)


def test_a_model_may_be_thawed_converted_copied_and_pickled_later():
    model = nn.Linear(1, 1).requires_grad_(False)
    lt.exact_gradients(model.parameters())
    gc.collect()
    assert not model.bias.requires_grad
    model.requires_grad_().bfloat16()
    for each, expected in ((copy.deepcopy(model), 256), (pickle.loads(pickle.dumps(model)), 256), (model, 258)):
        for value in (256, 1, 1):
            (each.bias.sum() * value).backward()
        assert each.bias.grad.item() == expected


def test_grad_dtype_is_the_dtype_of_the_sum():
    weights, _ = tracked(1)
    weights.grad_dtype = torch.float32
    for value in (2.0**40, 1, 2.0**-12, -(2.0**40)):
        feed(weights, torch.tensor([value]))
    assert weights.grad.item() == 1 + 2.0**-12


def test_the_last_remove_restores_torch():
    weights, first = with_a_rest()
    second, graph = lt.exact_gradients([weights, weights]), weights.sum()
    first.remove()
    first.remove()
    graph.backward(retain_graph=True)
    assert weights.grad[0] == 258
    second.remove()
    for _ in range(4):
        graph.backward(retain_graph=True)
    assert weights.grad[0] == 260
    with pytest.raises(RuntimeError, match="were removed"):
        second.all_reduce()


@pytest.mark.filterwarnings("ignore:Using backward")
def test_refusals():
    embedding, (weights, gradients) = nn.Embedding(3, 2, sparse=True), with_a_rest()
    lt.exact_gradients(embedding.parameters())
    for error, message, call in (
        (TypeError, "sparse=False", lambda: embedding(torch.tensor([0])).sum().backward()),
        (RuntimeError, "has no graph", lambda: weights.sum().backward(create_graph=True)),
        (TypeError, r"pass model.parameters\(\)", lambda: lt.exact_gradients(embedding)),
        (TypeError, "not a tensor", lambda: lt.exact_gradients(embedding.named_parameters())),
        (TypeError, "fixed order", lambda: lt.exact_gradients({weights})),
        (ValueError, "used up", lambda: lt.exact_gradients(iter([]))),
        (ValueError, "computed from others", lambda: lt.exact_gradients([weights * 2])),
        (ValueError, "lazy module", lambda: lt.exact_gradients(nn.LazyLinear(2).parameters())),
        (RuntimeError, "init_process_group", gradients.all_reduce),
        (ValueError, "op", lambda: gradients.all_reduce("max")),
    ):
        with pytest.raises(error, match=message):
            call()
    weights.sum().backward()
    assert weights.grad[0] == 258
