"""Where CUDA or another torch would take other steps, the mode takes those of torch 2.13 on the CPU.

No CPU tensor goes that way under torch 2.13, so these call what torch would.
"""

import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from oracles.bits import assert_same_bits
from torch._decomp import decompositions

from lastbit._torch.mode.builds import derivatives, initializers
from lastbit._torch.mode.rehearsal import Rehearsals
from lastbit.torch import reproducible

aten = torch.ops.aten


def random(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype).requires_grad_()


def results(function, *args):
    out = function(*args)
    out = out[0] if isinstance(out, tuple) else out
    inputs = [x for x in args if isinstance(x, torch.Tensor) and x.requires_grad]
    weights = (torch.arange(out.numel()) % 7 - 2.3).view(out.shape).to(out.dtype)
    return out.detach(), *torch.autograd.grad(out, inputs, weights, materialize_grads=True)


def assert_same_results(function, other, *args):
    for found, expected in zip(results(function, *args), results(other, *args), strict=True):
        assert_same_bits(found, expected)


@pytest.mark.parametrize(
    ("name", "arguments", "rank", "public"),
    [
        ("_upsample_linear_vec", ([9, 4], False, None), 4, partial(F.interpolate, size=[9, 4], mode="bilinear")),
        ("_upsample_linear_vec", (None, False, [1.7] * 3), 5, lambda x: F.interpolate(x, None, 1.7, "trilinear")),
        ("upsample_bicubic2d_vec", ([9, 4], False, None), 4, partial(F.interpolate, size=[9, 4], mode="bicubic")),
        ("_replication_pad", ([4, 3, 5, 2],), 4, partial(F.pad, pad=[4, 3, 5, 2], mode="replicate")),
        ("max_pool3d_with_indices", (3, 1, 1, 1, False), 5, lambda x: F.max_pool3d(x, 3, 1, 1)),
    ],
)
def test_the_deterministic_forms_for_cuda(name, arguments, rank, public):
    torch.manual_seed(0)
    x, theirs = random(*[2, 2, 5, 6, 3][:rank]), vars(decompositions).get(name)
    if theirs is None and torch.__version__ < "2.13":
        pytest.skip("this torch takes no such detour")
    with reproducible():
        assert_same_results(lambda x: getattr(decompositions, name)(x, *arguments), public, x)
    assert vars(decompositions).get(name) is theirs


def test_batch_normalization_never_lets_torch_choose_a_kernel(mode):
    def normalize():
        F.batch_norm(x, None, None, weight, weight, training=True)
        F.instance_norm(x)

    x, weight = random(4, 3, 2, 2), random(3)
    normalize()  # the first call of each kind also asks torch whether it accepts the arguments
    with torch.profiler.profile() as profile:
        normalize()
    names = [event.name for event in profile.events()]
    assert "aten::native_batch_norm" in names and "aten::_batch_norm_impl_index" not in names


def with_other_gradients(function):
    """The same values, from a step whose gradients are all wrong."""

    class Other(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *args):
            ctx.args = args
            return function(*args)

        @staticmethod
        def backward(ctx, gradient):
            return tuple(torch.full_like(x, 99) if isinstance(x, torch.Tensor) else None for x in ctx.args)

    return Other.apply


def ties(count, dtype):
    values = itertools.product([-1, -0.0, 0.5, 2, torch.nan], repeat=count)
    return [column.clone().requires_grad_() for column in torch.tensor(list(values), dtype=dtype).T]


def changed_calls(dtype):
    torch.manual_seed(0)
    x, low, high = ties(3, dtype)
    for bounds in [(0, 2), (0.5, None), (None, 0.5), (2, 0), (0.5, 0.5), (low, high), (low, None)]:
        yield "clamp", (x, *bounds)
    yield "clamp", (x, None, high.detach())
    yield "clamp", (random(4, 3, dtype=dtype), random(3), random(4, 1, dtype=dtype))
    for name in ("clamp_min", "clamp_max"):
        yield from [(name, (x, 0.5)), (name, (x, low))]
    yield from [("fmax", (x, low)), ("fmin", (x, low)), ("log10", (random(50, dtype=dtype),))]
    if dtype.itemsize > 2:
        yield "special_log_ndtr", (random(50, dtype=dtype),)
    logits, (target, weight, of_ones) = random(9, 7, dtype=dtype), torch.rand(3, 9, 7).to(dtype)
    for options in [(), (weight[0], None, 0), (None, of_ones[0], 2), (weight, of_ones, 1)]:
        yield "binary_cross_entropy_with_logits", (logits, target, *options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_gradients_that_later_versions_changed(mode, dtype):
    calls = list(changed_calls(dtype))
    assert dtype.itemsize == 2 or {name for name, _ in calls} == derivatives.CHANGED_SINCE_2_13.keys()
    for name, args in calls:
        operator = getattr(aten, name)
        later = with_other_gradients(operator)
        pinned = partial(derivatives.with_gradients, derivatives.CHANGED_SINCE_2_13[name], later)
        assert_same_results(pinned, operator, *args)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_gradients_that_earlier_versions_had_otherwise(mode, dtype):
    torch.manual_seed(0)
    with_zeros = (torch.randn(30, 7) * (torch.rand(30, 7) < 0.8)).to(dtype).requires_grad_()
    calls = [("cumprod", (x, dim)) for x in (with_zeros, random(1, 9, dtype=dtype), random()) for dim in (0, -1)]
    calls += [("trace", (random(*shape, dtype=dtype),)) for shape in [(3, 3), (2, 5), (5, 2)]]
    for name, args in calls:
        operator = getattr(aten, name)
        earlier = with_other_gradients(operator)
        pinned = partial(derivatives.with_gradients, derivatives.CHANGED_BEFORE_2_13[name], earlier)
        assert_same_results(pinned, operator, *args)


def test_a_tall_matrixs_trace_and_a_product_with_a_zero(mode):
    x = torch.tensor([[2.0, 3], [0, 5], [7, 1], [1, 1]], requires_grad=True)
    assert torch.autograd.grad(x.trace(), x)[0].tolist() == [[1, 0], [0, 1], [0, 0], [0, 0]]
    for product in (x.cumprod(0, dtype=torch.float64), x.clone().cumprod_(0)):
        assert torch.autograd.grad(product.sum(), x)[0].tolist() == [[1, 16], [30, 9], [0, 30], [0, 15]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("settings", [(0, 0.02, -2, 2), (0.1, 1, -0.7, 0.9), (0, 0.7, 0.6, 1.9), (3, 2, 2.5, 3.3)])
def test_truncated_normal_numbers_are_those_of_torch_2_13(mode, dtype, settings):
    def drawn(fill):
        torch.manual_seed(0)
        return torch.cat([fill(random(300, dtype=dtype), *settings).detach(), torch.rand(1, dtype=dtype)])

    assert_same_bits(drawn(initializers.truncated_normal), drawn(torch.nn.init.trunc_normal_))


def test_a_value_at_a_bound_gets_all_of_the_gradient(mode):
    def in_place(x):
        y = x * 1
        y[1:].clamp_(0, 1)
        return y

    x = torch.tensor([0.0, 0, 1, 2], requires_grad=True)
    for function in (lambda x: x.clamp(0, 1), lambda x: x.clamp_min(0).clamp_max(torch.ones(4)), in_place):
        assert torch.autograd.grad(function(x).sum(), x)[0].tolist() == [1, 1, 1, 0]
    assert torch.vmap(torch.func.grad(lambda x: x.clip(0, 1)))(x).tolist() == [1, 1, 1, 0]
    (slope,) = torch.autograd.grad(x.clamp(0, 1).square().sum(), x, create_graph=True)
    assert torch.autograd.grad(slope.sum(), x)[0].tolist() == [2, 2, 2, 0]


@pytest.mark.parametrize("name", ["quantile", "nanquantile"])
@pytest.mark.parametrize("method", ["linear", "lower", "higher", "nearest", "midpoint"])
def test_quantiles_are_torchs_own_formula(mode, name, method):
    torch.manual_seed(0)
    x = torch.randn(3, 1, 41).round(decimals=1)
    x[0, 0, :3] = torch.nan
    x.requires_grad_()
    for shares, dim, keepdim in itertools.product([0.3, torch.tensor([0.7, 0, 1])], [None, 0, -1], [False, True]):
        operator = getattr(getattr(aten, name), "scalar" if isinstance(shares, float) else "default")
        ours, theirs = (partial(f, interpolation=method) for f in (operator, operator.decompose))
        assert_same_results(ours, theirs, x, shares, dim, keepdim)
    with pytest.raises(RuntimeError, match="range"):
        getattr(torch, name)(x, torch.tensor(1.01), interpolation=method)


def test_a_rehearsal_on_a_gpu_keeps_pivots_in_range(monkeypatch):
    """There it replaces indices. CUDA's kernel would follow a pivot of 0 out of the matrix, and the CPU's raises."""
    tensors = [*torch.linalg.lu_factor(torch.eye(3)), torch.ones(3, 2)]
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    [form] = Rehearsals(aten.linalg_lu_solve.default).forms(tensors, {}, tensors)
    assert form.dtype is torch.float32
