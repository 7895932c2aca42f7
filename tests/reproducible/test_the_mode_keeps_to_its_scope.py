"""Errors, nesting, threads, workers, compilers and the libraries around a model."""

import asyncio
import inspect
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
import transformers
from oracles.bits import assert_same_bits
from reproducible import models
from reproducible.probes import X, inside, restored
from torch.utils.flop_counter import FlopCounterMode

import lastbit as lb
from lastbit._engines.cpu import threads
from lastbit._torch.mode import dispatcher
from lastbit.torch import reproducible


def test_integers_whose_packing_depends_on_the_processor_are_refused():
    with reproducible(), pytest.raises(NotImplementedError, match="int4pack"):
        torch._convert_weight_to_int4pack_for_cpu(torch.zeros(128, 128, dtype=torch.int32), 1)


def test_an_error_names_the_operator_and_the_line():
    x = torch.eye(2)
    with pytest.raises(NotImplementedError) as caught, reproducible():
        torch.linalg.eig(x)
    line = inspect.currentframe().f_lineno - 1
    assert f"aten.linalg_eig.default, called at {__file__}:{line}." in str(caught.value)
    assert "strict=False" in str(caught.value) and restored()


@torch.library.custom_op("tests::third", mutates_args=())
def third(x: torch.Tensor) -> torch.Tensor:
    return x / 3


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: torch.special.airy_ai(X), "special_airy_ai"),
        (lambda: torch.special.bessel_j0(torch.arange(3)), "aten.special_bessel_j0"),
        (lambda: X.clone().igamma_(X), "aten.igamma_"),
        (lambda: third(X), "tests.third"),
        (lambda: torch.binomial(X, X), "binomial"),
        (lambda: torch.complex(X, X).asin(), "asin.default on complex tensors"),
        (lambda: SPARSE @ torch.eye(3), "sparse"),
        (lambda: torch.eye(3) + SPARSE, "sparse"),
        (lambda: torch.linalg.ldl_factor(torch.eye(2)), "linalg_ldl_factor_ex"),
    ],
)
def test_what_is_not_covered_is_refused(mode, call, words):
    with pytest.raises(NotImplementedError, match=words):
        call()


SPARSE = torch.eye(3).to_sparse()


def test_without_strict_it_runs_warns_once_and_is_listed():
    expected = torch.special.bessel_j0(X)
    with reproducible() as outer:
        with warnings.catch_warnings(record=True, action="always") as caught, reproducible(strict=False) as inner:
            for _ in range(3):
                assert_same_bits(torch.special.bessel_j0(X), expected)
            assert inside()
        assert inside()
        with pytest.raises(NotImplementedError):
            torch.special.bessel_j0(X)
    assert [str(x.message).split(",")[0] for x in caught] == list(inner.uncovered) == ["aten.special_bessel_j0.default"]
    assert inner.uncovered == outer.uncovered and __file__ in repr(inner) and restored()


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x @ x,
        lambda x: x @ x.T.double(),
        lambda x: x.sum(5),
        lambda x: x.index_add_(0, torch.tensor([0, 2]), x.clone()),
        lambda x: x.long().div_(2),
        lambda x: x[0].addcmul_(x * 2, x * 3),
        lambda x: x.normal_(0, -1),
        lambda x: F.conv1d(x[None], torch.ones(1, 3, 1)),
        lambda x: F.layer_norm(x, [2]),
        lambda x: F.cross_entropy(x, torch.tensor([0, 3])),
        lambda x: F.scaled_dot_product_attention(x, x.T, x.T),
        lambda x: F.binary_cross_entropy(x * 2, x),
        lambda x: (-x).multinomial(1),
        lambda x: x.mean(dtype=torch.int64),
        lambda x: F.linear(x, x, torch.ones(2).double()),
    ],
)
def test_wrong_arguments_get_torchs_own_error_and_change_nothing(call):
    with pytest.raises((RuntimeError, IndexError)) as expected:
        call(torch.ones(2, 3))
    x = torch.ones(2, 3)
    with pytest.raises(expected.type) as found, reproducible():
        call(x)
    assert str(found.value) == str(expected.value) and (x == 1).all()


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.chunk(2),
        lambda x: x.narrow(0, 1, 1),
        lambda x: x.reshape(-1),
        lambda x: x.tensor_split(2),
        lambda x: x.T.contiguous(),
    ],
)
def test_inference_mode_views_tensors_from_outside_as_torch_does(call):
    def facts(x):
        with torch.inference_mode():
            found = call(x)
        parts = found if isinstance(found, tuple) else [found]
        return [(part.tolist(), part._base is x, part.is_inference(), part.requires_grad) for part in parts]

    for x in (torch.eye(4), torch.eye(4).requires_grad_()):
        assert reproducible()(facts)(x) == facts(x)


def test_attention_layers_give_the_same_bits_in_inference_mode(mode):
    layer, queries, keys = torch.nn.MultiheadAttention(8, 2), torch.randn(3, 2, 8), torch.randn(5, 2, 8)
    for values in (keys, keys + 1):
        with torch.inference_mode():
            found = layer(queries, keys, values)[0]
        assert_same_bits(found, layer(queries, keys, values)[0].detach())


def test_a_mask_cannot_enlarge_attentions_result(mode):
    with pytest.raises(RuntimeError, match=r"\[4, 1, 1\]"):
        F.scaled_dot_product_attention(X[None], X[None], X[None], torch.zeros(4, 1, 1))


def test_a_model_exports_in_it_and_then_runs_in_it(mode):
    layer, x = torch.nn.TransformerEncoderLayer(8, 2, 16).eval(), torch.randn(3, 2, 8)
    assert_same_bits(torch.export.export(layer, (x,)).module()(x).detach(), layer(x).detach())


def test_it_decorates_functions_and_generators():
    @reproducible()
    def countdown(n):
        return inside() and (not n or countdown(n - 1))

    @reproducible()
    def items():
        yield inside()
        yield inside()

    assert countdown(2) and [(item, inside()) for item in items()] == [(True, False)] * 2 and restored()
    with pytest.raises(TypeError, match="with the parentheses"):
        reproducible(countdown)


def test_scopes_may_end_in_any_order():
    async def job(pauses):
        with reproducible():
            for _ in range(pauses):
                await asyncio.sleep(0)
            return inside()

    async def both():
        return await asyncio.gather(job(1), job(5))

    assert asyncio.run(both()) == [True, True] and restored()


def test_a_block_may_begin_and_end_under_different_inference_modes():
    @torch.inference_mode()  # which ends at each item, and begins anew
    def items():
        with reproducible():
            yield inside()
            yield inside()

    assert list(items()) == [True, True] and restored()


def test_threads_that_enter_for_themselves_leave_in_any_order():
    entered, left = threading.Event(), threading.Event()

    @reproducible()
    def stays():
        entered.set()
        left.wait(60)
        return inside() and not torch.backends.mha.get_fastpath_enabled()

    with ThreadPoolExecutor(1) as pool:
        with reproducible():
            later = pool.submit(stays)
            entered.wait(60)
        left.set()
        assert later.result()
    assert restored()


def test_kernels_share_torchs_threads(monkeypatch):
    monkeypatch.delenv("LASTBIT_NUM_THREADS", raising=False)
    x, before, found = torch.randn(300, 3000), torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            with reproducible():
                assert threads.thread_count(2**30) == count
                found.append(lb.fingerprint([x @ x.T, x.softmax(0), x.sum(), x.mul(x).exp()]))
                with pytest.raises(ZeroDivisionError):
                    threads.split(lambda start, stop: 1 / start, 3, 3)
    finally:
        torch.set_num_threads(before)
    assert found[0] == found[1]


def test_a_forked_worker_leaves_torchs_threads_alone(monkeypatch):
    monkeypatch.setenv("LASTBIT_NUM_THREADS", "2")
    before, x = torch.get_num_threads(), torch.zeros(1 << 20)
    torch.set_num_threads(2)
    try:
        with reproducible():
            totals = [x.exp().sum()]
            options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
            totals += torch.utils.data.DataLoader([0], collate_fn=lambda _: x.exp().sum(), **options)
    finally:
        torch.set_num_threads(before)
    assert totals == [1 << 20] * 2


def test_compiled_functions_run_eagerly():
    graphs = []

    @torch.compile(
        backend=lambda graph, inputs: (graphs.append(graph), lambda x: [torch.tensor(7.0)])[1], fullgraph=True
    )
    def total(x):
        return x.sum()

    with reproducible():
        assert total(X) == 1 and not graphs
    assert total(X) == 7
    with reproducible():
        assert total(X) == 1 and len(graphs) == 1
    assert total(X) == 7


def test_entering_inside_a_compiled_function_is_refused():
    def total(x):
        with reproducible():
            return x.sum()

    for function in (total, reproducible()(lambda x: x.sum())):
        with pytest.raises(RuntimeError, match="enter it around the call"):
            torch.compile(function, backend="eager")(X)
        assert restored()
        with reproducible():
            assert torch.compile(function, backend="eager")(X) == 1


def test_torchs_own_error_is_not_looked_up_on_a_gpu():
    """A bad index in a CUDA kernel would end all use of the card."""

    class OnAGpu(torch.Tensor):
        is_cuda = True

        def cpu(self):
            return X

        @classmethod
        def __torch_function__(cls, *_):
            pytest.fail("a kernel ran on the GPU")

    arguments = X.as_subclass(OnAGpu), 0, torch.tensor([3]), X[:1]
    with pytest.raises(IndexError, match="index out of range"):
        dispatcher.raise_as_torch(ValueError(), torch.ops.aten.index_add.default, arguments, {})


def test_flushing_subnormals_is_refused():
    torch.set_flush_denormal(True)
    try:
        with pytest.raises(RuntimeError, match=r"set_flush_denormal\(False\)"), reproducible():
            X + X
    finally:
        torch.set_flush_denormal(False)


def test_other_modes_meta_tensors_and_resizing(mode):
    layer, x = torch.nn.Linear(3, 2), torch.ones(4, 3)
    with FlopCounterMode(display=False) as counter:
        layer(x)
    assert counter.get_total_flops() == 48
    layer.weight.untyped_storage().resize_(0)
    state = torch.get_rng_state()
    with torch.device("meta"):
        assert torch.nn.TransformerEncoderLayer(8, 2)(torch.randn(3, 2, 8)).is_meta
    assert torch.equal(torch.get_rng_state(), state)


def test_higher_derivatives_and_transforms(mode):
    def function(x):
        y = F.layer_norm(F.gelu(x @ x.mT), [3])[None]
        return F.scaled_dot_product_attention(y, y, y, is_causal=True).tanh()

    x = torch.randn(2, 3, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(function, [x], fast_mode=True)
    jacobian = torch.autograd.functional.jacobian(function, x)
    for transform in (torch.func.jacrev, torch.func.jacfwd):
        torch.testing.assert_close(transform(function)(x), jacobian)


def test_trainer_resumes_to_the_same_bits(mode, tmp_path):
    def train(folder, resume=None):
        transformers.set_seed(0)
        model, data = models.gpt2(), [{"input_ids": ids, "labels": ids} for ids in torch.randint(models.WORDS, (20, 9))]
        settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "warmup_steps": 2}
        arguments = transformers.TrainingArguments(
            tmp_path / folder,
            max_steps=8,
            save_steps=3,
            learning_rate=0.01,
            use_cpu=True,
            disable_tqdm=True,
            **settings,
        )
        start = lb.fingerprint(model)
        transformers.Trainer(model, arguments, train_dataset=data).train(resume and str(tmp_path / resume))
        assert lb.fingerprint(model) != start
        return lb.fingerprint(model)

    assert train("whole") == train("resumed", "whole/checkpoint-3") == train("again", "whole/checkpoint-6")
