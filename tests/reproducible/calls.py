"""Calls of every operator that the mode covers: torch's own samples from its test suite, and those that it lacks."""

from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing._internal import common_utils
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo

import lastbit as lb

aten = torch.ops.aten

# What torch's suite has, but the mode refuses or no one could compare.
LEFT_OUT = (
    *("sparse", "to_sparse", "jiterator", "hash_tensor", "_segment_reduce", "histogram"),
    *("linalg.ldl", "linalg.eig", "linalg.matrix_sqrth", "linalg.polar", "nn.functional.interpolate.inter-area"),
    *("igamma", "polygamma", "special.", "grid_sampler_3d"),
    *("empty", "new_empty", "resize", "_batch_norm_with_update", "_native_batch_norm_legit", "torch.ops.aten._"),
    *(
        "nn.functional.linear_cross_entropy.",
        "nn.functional.grid_sample",
        "as_strided.partial",
        "cfloat",
        "cdouble",
        "chalf",
    ),
)
KEPT = (
    *("special.entr", "special.erfcx", "special.log_ndtr", "special.ndtr", "special.xlog1py", "special.i0"),
    *("linalg.eigh", "linalg.eigvalsh", "torch.ops.aten._safe_softmax"),
)
# They break ties by a rule of their own, which test_ties_and_repeats.py checks.
TIED = ("sort", "argsort", "msort", "topk", "mode", "median", "nanmedian", "kthvalue", "masked.median")
# Their vectors have signs of their own, which test_factorisations_are_accurate.py checks.
SIGNED = ("svd", "linalg.svd", "linalg.eigh")
# The results after the first are statistics, which stay in float32.
WIDE_STATISTICS = ("native_layer_norm", "native_group_norm", "native_batch_norm")


def is_covered(name):
    return name.startswith(KEPT) or not name.startswith(LEFT_OUT)


class Call(NamedTuple):
    function: Callable
    args: list
    kwargs: dict
    in_place: Callable | None = None
    takes_out: bool = False


def _specials(dtype):
    limits = torch.finfo(dtype)
    sizes = [0, limits.tiny * limits.eps, limits.tiny / 3, 0.1, 0.5, 1, 2.5, 3, 77.7, limits.max, torch.inf, torch.nan]
    values = torch.tensor([sign * size for size in sizes for sign in (1, -1)], dtype=dtype)
    if dtype is torch.bfloat16:
        values[-2:] = values[-2:].abs()  # only newer releases of torch keep a NaN's sign here
    return values


# For each set of samples, torch would search the stack for the test that is running. That takes longer than the sweep.
common_utils.extract_test_fn = lambda: None


def from_torch(dtype, most):
    """For each name: some of its samples, and for an element-wise function, a call on all kinds of special values."""
    for info in op_db:
        name = info.full_name
        if dtype not in info.dtypes or not is_covered(name):
            continue
        if name == "polar" and dtype is torch.float16:
            continue  # its complex32, which only newer releases give, would be judged as complex64
        torch.manual_seed(0)
        samples = list(islice(info.sample_inputs("cpu", dtype, requires_grad=info.supports_autograd), 7 * most))
        forms = info.inplace_variant, info.supports_out and name not in ("nonzero", "complex", *WIDE_STATISTICS)
        if name in ("fft.ihfft2", "fft.ihfftn"):  # over one axis, torch's own never writes its `out`
            forms = None, False
        chosen = samples[:: -max(len(samples) // most, 1)][:most]
        special = None
        if isinstance(info, UnaryUfuncInfo | BinaryUfuncInfo) and isinstance(samples[0].input, torch.Tensor):
            x, y = (t.flatten()[1:] for t in torch.meshgrid(*[_specials(dtype)] * 2, indexing="ij"))
            args = [x, y] if isinstance(info, BinaryUfuncInfo) else [x, *samples[0].args]
            special = Call(info.op, args, samples[0].kwargs)
        yield name, [Call(info.op, [s.input, *s.args], s.kwargs, *forms) for s in chosen], special


def _layer(build, *shapes, use=lambda layer, *inputs: layer(*inputs)):
    """A module as a function of its inputs and its parameters."""

    def make(rand):
        layer = build()
        names = [name for name, _ in layer.named_parameters()]

        def function(*tensors):
            weights = dict(zip(names, tensors[len(shapes) :], strict=True))
            return use(
                lambda *args, **kwargs: torch.func.functional_call(layer, weights, args, kwargs),
                *tensors[: len(shapes)],
            )

        return function, [rand(*shape) for shape in shapes] + [rand(*p.shape) for p in layer.parameters()]

    return make


def _of(function, *shapes):
    return lambda rand: (function, [rand(*shape) for shape in shapes])


def _packed(layer, x):
    out, state = layer(pack_padded_sequence(x, [2, 5, 4], enforce_sorted=False))
    return out.data, state


def _steps(optimizer, x, *gradients):
    weights = [x.detach().clone(), x.detach().flip(0)]
    steps = optimizer(weights, lr=0.1)
    for gradient in gradients:
        weights[0].grad, weights[1].grad = gradient.detach().clone(), gradient.detach() * 2
        steps.step()
    return weights


def _scaler(x):
    found, scale, x = torch.zeros(1), torch.full((1,), 3.0), x.detach().clone()
    torch._amp_foreach_non_finite_check_and_unscale_([x], found, scale.reciprocal())
    return x, torch._amp_update_scale_(scale, torch.zeros(1, dtype=torch.int32), found, 1.1, 0.3, 1)


def _each(x, y):
    a, b = ([t.detach().clone(), t.detach()[0].clone()] for t in (x, y))
    torch._foreach_addcmul_(a, b, b, [0.3, 0.7])
    torch._foreach_addcdiv_(a, b, torch._foreach_exp(b), torch.tensor([0.5, 0.25]))
    torch._foreach_add_(a, b, alpha=0.3)
    torch._foreach_maximum_(a, -0.5)
    return a, torch._foreach_lerp(a, b, 0.7), torch._foreach_norm(a, 1), torch._foreach_pow(2, b), torch._foreach_max(a)


def _memory(x):
    """Results that hold no values are filled."""
    made = [torch.empty(3), torch.empty_strided((2,), (1,)), torch.empty_permuted((2, 2), (1, 0)), x.new_empty(2)]
    made += [
        x.new_empty_strided((2,), (1,)),
        torch.empty_like(x),
        torch.empty(0).resize_(2),
        x.new_empty(0).resize_as_(x),
    ]
    torch._assert_async(x.isfinite().all())
    aten._assert_tensor_metadata(x, dtype=x.dtype)
    asked = x.is_pinned(), x.is_same_size(x), x.is_set_to(x), aten._has_same_storage_numel(x, x)
    copies = (
        x.new_empty(0).set_(x.detach().clone()),
        aten._reshape_copy(x.detach(), [-1]),
        aten.lift_fresh_copy(x.detach()),
    )
    return [t.zero_() for t in made], torch.tensor(asked), copies, aten._new_zeros_with_same_feature_meta(x, x)


def _complex(x, y):
    a, b = (torch.view_as_complex(t.float() if t.itemsize < 4 else t) for t in (x, y))
    results = a * b + torch.polar(a.abs(), b.angle()), (a - 2 * b) / b.conj(), a.reciprocal().sum(), a.conj_physical()
    return [torch.view_as_real(result).to(x.dtype) for result in results]


def _of_complex(function, *shapes):
    """Each argument comes as its two parts, and so does each result."""

    def run(*parts):
        wide = [x.float() if x.itemsize < 4 else x for x in parts]
        results = function(*map(torch.complex, wide[::2], wide[1::2]))
        return [(torch.view_as_real(z.resolve_conj()) if z.is_complex() else z).to(parts[0].dtype) for z in results]

    return _of(run, *(shape for shape in shapes for _ in range(2)))


def _complex_products(x, y):
    return (
        torch.addmm(x[:, :1], x, y.mH, alpha=0.5j, beta=2 - 1j),
        torch.baddbmm(y[:, 0], x[None], y.mH[None]),
        torch.addr(x, x[:, 0], y[0].conj()),
        torch.einsum("ik,jk,jl->il", x, y, y.conj()),
        torch.linalg.vecdot(x[0], y),
        torch.vdot(x[0], y[0]),
        F.conv1d(x[None], y[None, :3, :2]),
        torch.linalg.solve_triangular(x[:, :3].mH + 3 * torch.eye(3), x, upper=True),
    )


def _complex_functions(z, w):
    names = "exp expm1 exp2 log log1p log2 log10 sqrt rsqrt sin cos tan sinh cosh tanh sigmoid sgn"
    powers = z**3, z**0.3, (2j) ** z, z**w
    return (
        *(getattr(z, name)() for name in names.split()),
        *powers,
        z.addcmul(w, w, value=1j),
        z.addcdiv(z, w),
        z.lerp(w, w),
    )


def _complex_totals(z):
    norms = (torch.linalg.vector_norm(z, order, 1) for order in (1, 2, 3, torch.inf))
    windows = F.pad(z, (2, 1), "reflect").unfold(1, 3, 2)
    return *norms, z.var(1), z.std(), z.cumsum(1), z.cumprod(1), z.prod(0), z.trace(), windows


def _transforms(z):
    fft = torch.fft
    return fft.fft(z), fft.ifft2(z, norm="ortho"), fft.rfft(z.real, 143), fft.irfft(z, 400), fft.hfft2(z, (5, 33))


ENDS = torch.tensor([8, 8, 24], dtype=torch.int32)
IDS = torch.tensor([3, 0, 3, 1, 3, 0])
_HAS_LANCZOS = hasattr(aten, "_upsample_lanczos2d_aa")
_ENCODER = partial(nn.TransformerEncoderLayer, 8, 2, 12, 0.0, batch_first=True)


def _grouped(x, y):
    if x.dtype is not torch.float64:
        return F.grouped_mm(x, y, offs=ENDS)
    return torch.cat([rows @ matrix for rows, matrix in zip(x.tensor_split(ENDS[:-1].tolist()), y, strict=True)])


def _resize(x, **options):
    """torch has no antialiasing in 16 bits."""
    return F.interpolate(x.float() if options["antialias"] and x.itemsize < 4 else x, **options)


def _attend(q, k, v, mask=None, **options):
    return F.scaled_dot_product_attention(q, k, v, mask, **options)


OWN = {
    **{
        f"{kind.__name__} {way}": _layer(partial(kind, 3, 4, 2, bidirectional=True, **more), (5, 3, 3), **use)
        for kind, more in [(nn.LSTM, {}), (nn.GRU, {"bias": False}), (nn.RNN, {})]
        for way, use in [("padded", {}), ("packed", {"use": _packed})]
    },
    "LSTM with a projection": _layer(partial(nn.LSTM, 3, 4, proj_size=2, batch_first=True), (2, 5, 3)),
    "RNN with relu": _layer(partial(nn.RNN, 3, 4, nonlinearity="relu"), (5, 3)),
    "RNN with relu, packed": _layer(partial(nn.RNN, 3, 4, nonlinearity="relu"), (5, 3, 3), use=_packed),
    **{kind.__name__: _layer(partial(kind, 3, 4), (2, 3)) for kind in (nn.LSTMCell, nn.GRUCell, nn.RNNCell)},
    "RNNCell with relu": _layer(partial(nn.RNNCell, 3, 4, nonlinearity="relu"), (3,)),
    "Transformer": _layer(partial(nn.Transformer, 8, 2, 1, 1, 12, 0.0), (5, 2, 8), (3, 2, 8)),
    "TransformerEncoder": _layer(
        lambda: nn.TransformerEncoder(_ENCODER(), 1).eval(),
        (2, 3, 8),
        use=lambda layer, x: layer(x, src_key_padding_mask=torch.tensor([[0, 0, 1], [0, 0, 0]]) == 1),
    ),
    "weight_norm": _layer(lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 3, 2)), (2, 5)),
    "attention with a learned mask": _of(_attend, (2, 3, 4, 5), (2, 3, 6, 5), (2, 3, 6, 2), (3, 4, 6)),
    "grouped causal attention": _of(
        partial(_attend, is_causal=True, enable_gqa=True), (2, 4, 7, 5), *[(2, 2, 7, 5)] * 2
    ),
    "grouped product": _of(_grouped, (24, 8), (3, 8, 16)),
    **{
        f"{kind.__name__} {form}": _of(
            partial(_steps, partial(kind, weight_decay=0.1, **more, **{form: True})), *[(19,)] * 4
        )
        for kind, more in [
            (torch.optim.Adam, {"amsgrad": True}),
            (torch.optim.AdamW, {}),
            (torch.optim.Adagrad, {"lr_decay": 0.1}),
            (torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
        ]
        for form in ("fused", "foreach")
    },
    "gradient scaler": _of(_scaler, (37,)),
    "foreach": _of(_each, (3, 11), (3, 11)),
    "memory": _of(_memory, (3, 2)),
    "complex numbers": _of(_complex, (19, 2), (19, 2)),
    "complex products": _of_complex(_complex_products, (3, 7), (5, 7)),
    "complex functions": _of_complex(_complex_functions, (3, 7), (3, 7)),
    "complex totals": _of_complex(_complex_totals, (3, 7)),
    "transforms": _of_complex(_transforms, (3, 34)),
    "kaiser window": _of(lambda x: x * torch.kaiser_window(19, True, 7.0, dtype=torch.float64).to(x.dtype), (19,)),
    **{
        f"{mode} to {size}{', antialiased' * antialias}": _of(
            partial(_resize, size=size, mode=mode, antialias=antialias), (2, 2, *[7, 9, 5][: len(size)])
        )
        for mode, size, antialias in [
            *((mode, [10, 4, 6][:rank], False) for mode in ("nearest", "nearest-exact") for rank in (1, 2, 3)),
            *((mode, [3, 13], True) for mode in ("bilinear", "bicubic", *["lanczos"] * _HAS_LANCZOS)),
        ]
    },
    **{
        f"{mode} padding of {rank}": _of(
            partial(F.pad, pad=[2, 1, 0, 2, 1, 1][: 2 * rank], mode=mode), [2, 3, 4, 3][: rank + 1]
        )
        for mode in ("reflect", "replicate")
        for rank in (1, 2, 3)
    },
    "grid_sample": _of(partial(F.grid_sample, align_corners=False), (2, 2, 4, 5), (2, 3, 3, 2)),
    "affine_grid": _of(partial(F.affine_grid, size=(2, 1, 3, 4), align_corners=False), (2, 2, 3)),
    "fold": _of(partial(F.fold, output_size=(4, 5), kernel_size=(2, 3), padding=1, stride=(1, 2)), (2, 12, 15)),
    "conv_tbc": _of(partial(torch.conv_tbc, pad=1), (5, 2, 3), (2, 3, 4), (4,)),
    "_convolution": _of(
        lambda x, w: torch._convolution(x, w, None, [1], [0], [1], False, [0], 1, *[False] * 4), (2, 3, 5), (4, 3, 2)
    ),
    "exported batch norm": _of(
        lambda x, w: [
            aten._native_batch_norm_legit(x, w, w, w.detach() * 0, w.detach() * 0, True, 0.1, 1e-5)[0],
            aten._native_batch_norm_legit_no_training(x, w, w, w.detach(), w.detach().abs() + 1, 0.1, 1e-5)[0],
        ],
        (5, 3),
        (3,),
    ),
    "embedding with a largest norm": _of(lambda w: F.embedding(IDS, w.detach().clone(), max_norm=1.0), (4, 9)),
    "embedding by frequency": _of(lambda w: F.embedding(IDS, w, 1, scale_grad_by_freq=True), (4, 9)),
    "weighted counts": _of(lambda w: IDS.bincount(w.detach()), (6,)),
    "repeated indices": _of(
        lambda x, y: [
            x.index_put((IDS,), y, accumulate=True),
            aten._unsafe_index_put(x, [IDS], y, True),
            aten._unsafe_index(x, [IDS]),
            aten._index_put_impl_(x.detach().clone(), [IDS], y.detach(), True),
            x.detach().scatter(0, IDS[:, None], y.detach(), reduce="add"),
            x.detach().scatter(0, IDS[:, None], 0.3, reduce="multiply"),
        ],
        (4, 9),
        (6, 9),
    ),
    "distinct values": _of(
        lambda x: (
            [
                f(x.detach().round(), **axis)
                for f in (torch.unique, torch.unique_consecutive)
                for axis in ({}, {"dim": 0})
            ]
            + [aten._unique(x.detach().round())[0], aten.unique_dim_consecutive(x.detach().round(), 0)[0]]
        ),
        (9, 2),
    ),
    "gamma's relatives": _of(lambda x: [(x * 3).digamma(), (x.detach() * 3).polygamma(1)], (19,)),
    "sum of powers": _of(lambda x: aten.linalg__powsum(x.detach(), 3, [1]), (3, 9)),
    "windows": _of(
        lambda x: (
            [
                make(19, dtype=x.dtype)
                for make in (torch.hann_window, torch.hamming_window, torch.blackman_window, torch.bartlett_window)
            ]
            + [torch.fft.fftfreq(9, 0.3, dtype=x.dtype), torch.fft.rfftfreq(9, 0.3, dtype=x.dtype)]
        ),
        (),
    ),
    "evenly spaced": _of(
        lambda x: [torch.arange(0.1, 40, 0.37).to(x.dtype), torch.range(0.1, 9, 0.37).to(x.dtype)], ()
    ),
    "other forms": _of(
        lambda x: [
            torch.ctc_loss(x.double().log_softmax(2), IDS[:2, None], [5, 4], [1, 1], 1).to(x.dtype),
            torch.embedding_bag(x[0], IDS % 2, IDS[[1, 3]])[0],
            x.unsafe_split_with_sizes([2, 3]),
        ],
        (5, 2, 4),
    ),
    "other distributions": _of(
        lambda x: [
            *(
                f(x.detach().float().abs() * 20)
                for f in (torch.poisson, torch._standard_gamma, torch._sample_dirichlet)
            ),
            *(x.new_empty(9).random_(*ends) for ends in ([], [7])),
            torch.normal(1, x.detach().abs()),
            aten.normal_functional(x.detach()),
            F.dropout(x.clone(), 0.3, inplace=True),
        ],
        (37,),
    ),
    "product of bytes": _of(
        lambda x, y: torch._int_mm(*((t.detach() * 127).to(torch.int8) for t in (x, y))), (5, 33), (33, 7)
    ),
    "lastbit's own": _of(lambda x: lb.sum(x, 0), (5, 3)),
}


def own(dtype):
    for name, make in OWN.items():
        torch.manual_seed(0)
        function, args = make(lambda *shape: (torch.rand(shape) * 2 - 1).to(dtype).requires_grad_())
        yield name, [Call(function, args, {})], None
