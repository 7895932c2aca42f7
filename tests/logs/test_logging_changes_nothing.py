"""A log sees each operator once, whatever runs it, and the program gives the bits that it would with no log."""

import contextlib
import weakref

import pytest
import torch
import torch.nn.functional as F
from logs import labels
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import lastbit as lb
import lastbit.torch
from lastbit.torch import log_operators, reproducible


def _train(make_optimizer, dtype=torch.float32, split=None):
    model = nn.Sequential(nn.Linear(200, 200), nn.Dropout(), nn.GRU(200, 4)).to(dtype)
    model = model[:1] if split == "any" else model
    optimizer = make_optimizer(model.parameters())
    gradients = lastbit.torch.exact_gradients(model.parameters(), split=split) if split else None
    for _ in range(2):
        for _ in range(2):
            out = model(torch.randn(3, 200, dtype=dtype))
            (out if split == "any" else out[0]).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return [x * 1 for x in model.parameters()], gradients and None


def _attention():
    x = torch.randn(1, 2, 5, 4, requires_grad=True)
    return torch.autograd.grad(F.scaled_dot_product_attention(x, x * 2, x, dropout_p=0.3).sum(), x)[0] * 2


def _product():
    """While a dispatch mode is on, torch takes other steps for these derivatives."""
    x = (torch.rand(50) + 0.5).requires_grad_()
    return torch.autograd.grad(x.prod() + x.cumprod(0).sum(), x)


def _transforms():
    x = torch.randn(3, 4)
    each = torch.func.vmap(torch.func.grad(lambda row: (row * torch.ones(4)).sin().sum()))(x)
    return (
        each,
        torch.autograd.functional.jacobian(torch.tanh, x, vectorize=True),
        torch.func.jvp(torch.exp, (x,), (x,)),
    )


def _odd_tensors():
    x = torch.randn(3, 3)
    table = nn.Embedding(5, 2, sparse=True)
    table(torch.tensor([1, 1])).sum().backward()
    nested = torch.nested.nested_tensor([x, x[:2]], layout=torch.jagged)
    meta = torch.ones(2, device="meta") + 1
    return x.to_sparse_csr() @ x, table.weight.grad.to_dense(), (nested * 2).values(), meta.ndim, x[:0] * 2


def _inference():
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()
    with torch.inference_mode():
        return F.max_pool1d(layer(torch.randn(1, 4, 8)), 2) * 2


def _autocast():
    with torch.autocast("cpu"):
        return nn.Linear(4, 4)(torch.randn(2, 4)).softmax(0) * 2


def _other_modes():
    with FlopCounterMode(display=False) as counter, torch.device("cpu"):
        return torch.randn(3, 3) @ torch.randn(3, 3) * 2, counter.get_total_flops()


def _custom_operator():
    @torch.library.custom_op("lastbit_tests::by_numpy", mutates_args=())
    def by_numpy(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(x.numpy() * 3)

    return by_numpy(torch.randn(4)) + 1


def _own_functions():
    x = torch.randn(40).bfloat16()
    lastbit.torch.stochastic_add_(x, torch.randn(40), seed=1)
    return lb.sum(x) * 2, lb.stochastic_cast(torch.randn(5), "bfloat16", 0) * 2


STOCK, MODE, BOTH = [False], [True], [False, True]
# With each: whether every tensor that it reads is one that the log saw being made.
PROGRAMS = {
    "attention": (_attention, BOTH, True),
    "product": (_product, STOCK, True),
    "transforms": (_transforms, BOTH, False),
    "odd tensors": (_odd_tensors, STOCK, False),
    "inference": (_inference, BOTH, True),
    "autocast": (_autocast, BOTH, True),
    "other modes": (_other_modes, STOCK, True),
    "custom operator": (_custom_operator, STOCK, True),
    "own functions": (_own_functions, BOTH, True),
    "fused": (lambda: _train(lambda x: torch.optim.Adam(x, fused=True)), STOCK, False),
    "own optimizer": (lambda: _train(lastbit.torch.AdamW, torch.bfloat16), MODE, True),
    "low precision": (
        lambda: _train(lambda x: lastbit.torch.low_precision(torch.optim.Adam(x)), torch.bfloat16),
        MODE,
        True,
    ),
    "exact gradients": (lambda: _train(torch.optim.SGD, split="fixed"), MODE, True),
    "any split": (lambda: _train(torch.optim.SGD, split="any"), MODE, True),
}


@pytest.mark.parametrize(("name", "mode"), [(name, mode) for name in PROGRAMS for mode in PROGRAMS[name][1]])
def test_bits_and_generators_stay_and_nothing_is_taken_for_an_input(name, mode, tmp_path, calls_in):
    program, _, all_seen = PROGRAMS[name]
    prints = []
    for context in (contextlib.nullcontext(), log_operators(tmp_path / "a"), log_operators(tmp_path / "b")):
        torch.manual_seed(0)
        with context, reproducible() if mode else contextlib.nullcontext():
            results = program()
        prints.append(lb.fingerprint([results, torch.get_rng_state()]))
    assert len(set(prints)) == 1
    report = labels.diff(tmp_path / "a", tmp_path / "b")
    assert (report["first"], report["only_in_a"], report["ranks"][0]["differing"]) == (None, [], 0)
    calls = [call for call in calls_in(tmp_path / "a") if call.operator.kind != "readout"]
    unseen = [
        call.operator.name
        for call in calls
        for x in call.reads
        if not ((x.hashed and x.source is not None) or x.entered)
    ]
    assert not (all_seen and unseen), unseen


@pytest.mark.parametrize("log_first", [False, True])
def test_the_log_has_the_users_operators_and_not_a_formulas(tmp_path, calls_in, log_first):
    x = torch.randn(2, 3, 4)
    blocks = [log_operators(tmp_path), reproducible()]
    with blocks[not log_first], blocks[log_first]:
        F.scaled_dot_product_attention(x, x, x).mT.log_softmax(0).std(0)
    names = [call.operator.name for call in calls_in(tmp_path)]
    assert names == ["aten.scaled_dot_product_attention", "aten._log_softmax", "aten.std"]


def test_logs_nest_and_end(tmp_path, calls_in):
    with log_operators(tmp_path / "outer"):
        x = torch.ones(2)
        with pytest.raises(RuntimeError, match="size of tensor"), log_operators(tmp_path / "inner"):
            x.exp() + torch.zeros(3)
        x.neg()
    x.abs()
    outer, inner = ([call.operator.name[5:] for call in calls_in(tmp_path / name)] for name in ("outer", "inner"))
    assert (outer, inner) == (["ones", "exp", "zeros", "neg"], ["exp", "zeros"])


def test_it_keeps_no_tensor_and_no_module_alive(tmp_path):
    with log_operators(tmp_path):
        model = nn.Linear(2, 2)
        out = model(torch.ones(2))
        watched = [weakref.ref(each) for each in (model, out, out.untyped_storage())]
        del model, out
        assert [each() for each in watched] == [None] * 3


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_code_stays_compiled(backend, first, tmp_path, calls_in):
    compiled = torch.compile(lambda x: (x * 2).sin().sum(0) + torch.compiler.is_compiling(), backend=backend)

    def program(scale):
        assert compiled(torch.zeros(3, 2)).tolist() == [1, 1]
        compiled(torch.ones(3, 2) * scale).exp()

    assert first(program, 1, 1) is None
    assert first(program, 1, 2)["settings"] == {"other": "2"}
    *_, last = calls_in(tmp_path / "log0")
    assert last.reads[0].source is not None
