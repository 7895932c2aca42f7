"""Results keep torch's layouts, and lastbit's op keeps its derivatives in an exported graph."""

import io

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import lastbit as lb
import lastbit.torch
from lastbit._operations.blocks import CastBlocks
from lastbit._operations.rounding import Cast
from lastbit._operations.text import to_text

X = torch.randn(2, 33, 4, 5, generator=torch.Generator().manual_seed(0))
PERMUTED = [X.to(memory_format=torch.channels_last), X.permute(3, 0, 2, 1), X[:1, :, :1].contiguous().transpose(1, 3)]


def casts(x):
    return (
        lb.cast(x, "bfloat16"),
        lb.cast(x, "int8"),
        lb.stochastic_cast(x, "float8_e4m3fn", 3, offset=5),
        lb.quantize(x, "float4_e2m1fn"),
        lb.quantize(x, "mxfp4", rounding="stochastic", seed=1, axis=1),
    )


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def exported(function, x):
    torch.export.save(torch.export.export(Module(function), (x,)), file := io.BytesIO())
    file.seek(0)
    return torch.export.load(file).module()


MODES = {
    "eager": lambda x: casts(x),
    "recorded": lambda x: casts(x.detach().requires_grad_()),
    "compiled": lambda x: torch.compile(casts, backend="aot_eager", fullgraph=True, dynamic=True)(x),
    "exported": lambda x: exported(casts, x)(x),
}


@pytest.mark.parametrize("mode", MODES)
def test_a_cast_keeps_a_dense_layout_and_its_bits(mode):
    for x in PERMUTED:
        for actual, expected in zip(MODES[mode](x), casts(x.contiguous()), strict=True):
            assert actual.stride() == x.stride()
            assert torch.equal(actual.float(), expected.float())


def test_the_compiler_is_told_the_true_strides():
    for x in (*PERMUTED, X[:, ::2].mT, X[0, 0, 0].expand(3, 5)):
        for operation in (Cast("bfloat16", "float32"), CastBlocks("float32", "float32", grid="mxint8", parts=True)):
            arguments = to_text(operation), [x.detach().requires_grad_()]
            torch.library.opcheck(torch.ops.lastbit.apply.default, arguments, test_utils="test_faketensor")


def test_a_size_that_depends_on_the_data_exports():
    def function(x):
        chosen = x[x[:, 0] > 0]
        return lb.cast(chosen, "bfloat16"), lb.cast(chosen.t(), "bfloat16"), lb.cast(chosen[:, ::2], "bfloat16")

    x = X.view(-1, 5)
    torch.testing.assert_close(exported(function, x)(x), function(x), check_stride=True)


def test_a_result_in_another_layout_is_no_view():
    x = PERMUTED[0].clone().requires_grad_()
    lb.cast(x, "bfloat16").mul_(2).sum().backward()
    assert x.grad.eq(2).all()


def test_a_graph_from_a_later_release_asks_for_an_upgrade():
    for text in ("(3, 'cumsum', {})", "(2, 'unheard_of', {})", "(2, 'cumsum', {'dtype': 'float32', 'new': 1})"):
        with pytest.raises(ValueError, match="upgrade lastbit"):
            torch.ops.lastbit.apply(text, [X])


def test_a_stored_graph_still_gets_a_contiguous_result():
    text = "('Round', 'bfloat16', 'float32', 'nearest_even', False, None, None, None)"
    for x in (PERMUTED[0], PERMUTED[0].clone().requires_grad_()):
        assert torch.equal(torch.ops.lastbit.run(text, [x]).view(-1), X.bfloat16().view(-1))
    assert torch.equal(torch.vmap(lambda x: torch.ops.lastbit.run(text, [x]))(X), X.bfloat16())


@pytest.mark.parametrize("traced_with_gradient", [False, True])
def test_an_exported_graph_has_the_derivatives(traced_with_gradient):
    def function(x):
        return lb.sum(lb.quantize(x, "bfloat16") * x) + lb.norm(x)

    def derivatives(function):
        x = X.clone().requires_grad_()
        (first,) = torch.autograd.grad(function(x), x, create_graph=True)
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(function(forward_ad.make_dual(X, X + 1))).tangent
        return first, *torch.autograd.grad(first.sum(), x), tangent

    graph = exported(function, X.clone().requires_grad_(traced_with_gradient))
    torch.testing.assert_close(derivatives(graph), derivatives(function))
    batch = torch.stack([X, X + 1]).requires_grad_()
    results = [torch.vmap(each)(batch) for each in (graph, function)]
    torch.testing.assert_close(*((y, *torch.autograd.grad(y.sum(), batch)) for y in results))
    with pytest.raises(RuntimeError, match=r"use torch\.autograd\.grad"):
        torch.func.grad(graph)(X)


def test_a_generator_runs_under_a_mode_that_only_watches():
    with FlopCounterMode(display=False):
        noise = lb.Generator(torch.tensor(3))
        results = [noise.stochastic_cast(X, "bfloat16") for _ in range(2)]
    assert torch.equal(torch.stack(results), lb.stochastic_cast(torch.stack([X, X]), "bfloat16", 3))
    for trace in (lambda f: make_fx(f)(X), lambda f: make_fx(f, pre_dispatch=True)(X), lambda f: exported(f, X)):
        with pytest.raises(RuntimeError, match="cannot advance"):
            trace(lambda x: noise.stochastic_cast(x, "bfloat16"))
