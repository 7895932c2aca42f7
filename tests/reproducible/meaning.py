"""Makes the calls of torch's own test suite in the mode and in stock torch, and prints how they differ, as JSON.

python -m reproducible.meaning COUNT [PREFIX...]

For each operator and module whose name has one of the prefixes, it takes COUNT variations of torch's samples, and all
its wrong calls. sweep.py judges accuracy. This judges the rest: errors, shapes, dtypes, strides, version counts, which
tensors share memory, and values that are further apart than rounding explains.
"""

import copy
import json
import random
import re
import sys
import warnings
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import chain, islice

import torch
from reproducible import calls
from torch.testing._internal import common_methods_invocations as databases
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from lastbit._torch.mode.operators import random as words
from lastbit.torch import reproducible

DTYPES = [torch.float32] * 3 + [torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.bool, torch.complex64]
FOREACH = [
    info for name, infos in vars(databases).items() if name.startswith("foreach_") and "_db" in name for info in infos
]
MOST_SAMPLES = 150
# Each list of exceptions is a regular expression for names.
# The mode refuses the first. torch's fast path zeroes the padding of the second, and wants aligned rows for the third.
# Its product of bytes is wrong on some processors.
LEFT_OUT = re.compile("LinearCrossEntropyLoss|^TransformerEncoder|grouped product|product of bytes")
# torch's kernels crash on some wrong arguments of these, or accept them on one backend and not on the next.
UNCHECKED = re.compile(
    "(?i)conv|lstm|gru|rnn|batch.?norm|instance_?norm|weight_norm|_aa$|^tri[lu]$|embedding_bag|ctc|other forms|addmv|"
    "multi.*margin|backward|dropout|multi_?head|grid_sampler|vecdot|solve_triangular|median|group_norm|pdist|transformer|space"
    "|lu_unpack|lstsq" + "|grouped causal" * (torch.__version__ < "2.13")
)
# The mode leaves out terms with a weight of zero, and has no ∞ − ∞ on its way, so it has fewer NaNs than torch.
FEWER_NANS = re.compile("(?i)_mean|interpolate|upsample|group_?norm")
# torch's own results are wrong or odd for some `out=` or in place: they have other values, shapes or versions.
ODD_WHEN_WRITING = re.compile("gelu|avg_pool3d|functional.linear$|kron|nanmean|addbmm|functional.threshold")
# torch's strides depend on its backend, or on einsum's path. lstsq's solution is a slice of its workspace.
BACKENDS_STRIDES = re.compile("(?i)conv.*3d|max_?pool1d|lstsq|complex products")
# torch's derivative formulas for these differ under any dispatch mode, or the mode lets autograd derive one.
OTHER_GRADIENT_STRIDES = re.compile(
    "(?i)masked_select|no_dim|_foreach_max|prod|margin|grid_sample|ctc|lstm|gru|rnn|attention|transformer|dist|dot|median"
    "|ormqr"
)
# With huge or infinite inputs, the results of these depend on the order of their steps.
ILL_CONDITIONED = re.compile(
    "(?i)ctc|other forms|soft_?margin|grid_sample|transformer|attention|antialiased|multi_dot|space"
    "|fft|stft|^transforms|complex (products|functions|totals)"
)
# For a singular matrix, or one with huge or infinite elements, the results of these are rounding errors.
FACTORISING = re.compile(
    r"^(linalg\.(?!cross|vec|multi_dot|diag)|chol|geqrf|lu|qr|svd|ormqr|pca|pinv|logdet|matrix_exp)|triangular_solve|nuc"
)
# torch may return the first in any order, and its trigamma has no poles. In the third, a rounding can switch a ReLU.
OTHER_VALUES = re.compile("topk|gamma|nn.Transformer")
DRAWS = []


@dataclass(frozen=True)
class Case:
    """A call. `changes` each take its tensors' position and value, and give another tensor."""

    function: Callable
    args: tuple
    kwargs: dict
    notes: tuple[str, ...] = ()
    changes: tuple[Callable, ...] = ()
    inference: bool = False
    gradients: bool = False
    same_words: bool = False

    def but(self, note, change=None, **fields):
        return replace(self, notes=(*self.notes, note), changes=(*self.changes, *filter(None, [change])), **fields)


def tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


# Variations


def reversed_axes(x):
    order = list(range(x.ndim))[::-1]
    return x.permute(order).contiguous().permute(order)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if x.ndim > 2 else reversed_axes(x)


def with_gaps(x):
    return torch.stack([x, x], -1)[..., 0]


def reversed_with_gaps(x):
    order = list(range(x.ndim))[::-1]
    return with_gaps(x.permute(order)).permute(order)


def expanded(x):
    return x[:1].expand_as(x) if x.ndim and x.is_floating_point() else x


def with_special_values(seed, x):
    if x.is_complex():
        return torch.view_as_complex(with_special_values(seed, torch.view_as_real(x.resolve_conj())))
    if not x.is_floating_point() or not x.numel():
        return x
    chance = random.Random(seed)
    limits = torch.finfo(x.dtype)
    kinds = [
        [0.0],
        [torch.nan],
        [torch.inf],
        [-torch.inf],
        [min(4 * limits.max**0.5, 1e20), 0.0],
        [limits.tiny],
        [1.0, -1.0],
    ]
    kind = chance.choice([*kinds, list(chain(*kinds))])
    values = x.flatten().clone()
    for place in chance.sample(range(len(values)), 1 + min(len(values) // 4, 5)):
        values[place] = chance.choice(kind)
    return values.view(x.shape)


def shortened(axis, x):
    return x.narrow(axis % x.ndim, 0, x.shape[axis % x.ndim] - 1) if x.ndim and x.numel() else x


def emptied(length, x):
    """With nothing along each axis of this length."""
    return x[tuple(slice(0 if own == length else None) for own in x.shape)]


def with_other_number(case, chance):
    leaves, structure = tree_flatten((case.args, case.kwargs))
    places = [place for place, x in enumerate(leaves) if type(x) in (int, float, bool)]
    if not places:
        return case
    place = chance.choice(places)
    old = leaves[place]
    others = {bool: [not old], int: [-1, 0, 1, 2, old + 1], float: [-1.0, 0.0, 0.3, 1.0, 5.0, 1e6, torch.inf]}
    leaves[place] = chance.choice(others[type(old)])
    args, kwargs = tree_unflatten(leaves, structure)
    return case.but(f"{leaves[place]} for {old}", args=args, kwargs=kwargs)


def of_dtype(dtype, x):
    return x.to(dtype) if x.is_floating_point() else x


def only(chosen, change):
    return lambda position, x: change(x) if chosen in (None, position) else x


def with_out(case, chance):
    """With an `out=` that is empty, or of the result's shape in some layout, and perhaps of another dtype."""
    with suppress(Exception):
        args, kwargs = arguments(case)
        results = case.function(*args, **kwargs)
        make = chance.choice([lambda y: y.new_empty(0), torch.Tensor.contiguous, reversed_axes, with_gaps])
        dtype = chance.choice([None] * 5 + [torch.float64, torch.bfloat16, torch.int64])
        outs = [make(torch.zeros_like(y, dtype=dtype if y.is_floating_point() else None)) for y in tensors(results)]
        out = outs[0] if isinstance(results, torch.Tensor) else tuple(outs)
        return case.but(f"out={make.__name__} {dtype}", kwargs=case.kwargs | {"out": out})
    return case


def varied(name, case, chance, in_place=None, takes_out=False, differentiable=False):
    count = max(len(tensors((case.args, case.kwargs))), 1)
    checked = not UNCHECKED.search(name)
    writes = checked and not ODD_WHEN_WRITING.search(name)
    if chance.random() < 0.2 and not (ILL_CONDITIONED.search(name) or FACTORISING.search(name)):
        case = case.but("special values", only(chance.randrange(count), partial(with_special_values, chance.random())))
    elif checked and chance.random() < 0.25 and all(x.numel() for x in tensors(case.args)):
        dtype, chosen = chance.choice(DTYPES[2:7]), chance.randrange(count)
        case = case.but(f"tensor {chosen} in {dtype}", only(chosen, partial(of_dtype, dtype)))
    elif checked and chance.random() < 0.1:
        chosen = chance.randrange(count)
        case = case.but(f"tensor {chosen} shortened", only(chosen, partial(shortened, chance.randrange(6))))
    elif checked and chance.random() < 0.1:
        lengths = [length for x in tensors(case.args) for length in x.shape]
        length = chance.choice(lengths or [0])
        case = case.but(f"0 for each length of {length}", only(None, partial(emptied, length)))
    elif checked and chance.random() < 0.4:
        case = with_other_number(case, chance)
    if chance.random() < 0.7:
        layout = chance.choice([reversed_axes, channels_last] * 2 + [with_gaps, reversed_with_gaps, expanded] * checked)
        layout = with_gaps if layout is expanded and FACTORISING.search(name) else layout
        chosen = chance.choice([None, chance.randrange(count)])
        case = case.but(f"tensor {chosen} {layout.__name__}", only(chosen, layout))
    form = chance.randrange(5)
    if form == 0 and in_place and writes:
        case = case.but("in place", function=in_place)
    elif form == 1 and takes_out and writes:
        case = with_out(case, chance)
    elif form == 2 and differentiable:
        return case.but("gradients", gradients=True)
    return case.but("inference", inference=True) if chance.random() < 0.3 else case


# Running a case


def arguments(case):
    """Fresh copies, which share memory where the case's own do."""
    leaves, memo = tensors((case.args, case.kwargs)), {}
    fresh = {id(x): copy.deepcopy(x.detach(), memo) for x in leaves}
    for position, x in enumerate(leaves):
        if all(x is not out for out in tensors(case.kwargs.get("out"))):
            for change in case.changes:
                fresh[id(x)] = change(position, fresh[id(x)])
        if case.gradients and x.requires_grad and fresh[id(x)].is_floating_point():
            fresh[id(x)] = fresh[id(x)].detach().requires_grad_()
    return tree_map(lambda x: fresh.get(id(x), x), (case.args, case.kwargs))


@dataclass
class Outcome:
    error: Exception | None = None
    results: list | None = None
    gradients: list | None = None
    inputs: list | None = None
    versions: list | None = None
    drew: bool = False


def note_draws():
    """torch's samples restore the generator after they have drawn from it, so its state does not tell."""
    words.run = lambda *args, run=words.run: (DRAWS.append(args), run(*args))[1]


def observe(case, mode):
    args, kwargs = arguments(case)
    inputs = tensors((args, kwargs))
    before = [x._version for x in inputs]
    torch.manual_seed(0)
    DRAWS.clear()
    gradients = []
    try:
        with mode(), torch.inference_mode() if case.inference else nullcontext():
            results = tensors(case.function(*args, **kwargs))
            outputs = [y for y in results if y.requires_grad and y.is_floating_point()]
            if case.gradients and outputs:
                weights = [(torch.arange(y.numel()) * 7 % 11 - 4).view(y.shape).to(y.dtype) for y in outputs]
                wanted = [x for x in inputs if x.requires_grad]
                gradients = torch.autograd.grad(outputs, wanted, weights, materialize_grads=True)
    except Exception as error:
        return Outcome(error)
    versions = [x._version - old for x, old in zip(inputs, before, strict=True)]
    return Outcome(None, results, list(gradients), inputs, versions, bool(DRAWS))


# Judging it


def strides(x):
    """Those that matter."""
    return [stride for stride, length in zip(x.stride(), x.shape, strict=True) if length > 1 and x.numel()]


def sharing(y, inputs):
    return [y.numel() > 0 and y.untyped_storage().data_ptr() == x.untyped_storage().data_ptr() for x in inputs]


def apart(x, y, eps):
    """Where two results differ by far more than rounding."""
    if not (x.is_floating_point() or x.is_complex()):
        return x != y
    x, y = (t.detach().to(torch.complex128 if x.is_complex() else torch.float64) for t in (x, y))
    scale = y.abs().nan_to_num(0, 0).max().clamp(min=1)
    parts = [(x.real, y.real), (x.imag, y.imag)] if x.is_complex() else [(x, y)]
    gaps = [(own - other).abs().masked_fill(own == other, 0) for own, other in parts]  # equal infinities have none
    return ~((reduce(torch.hypot, gaps) <= eps**0.5 * scale) | (x.isnan() & y.isnan()))


def widened(case):
    return case.but("", only(None, lambda x: x.to(torch.complex128) if x.is_complex() else of_dtype(torch.float64, x)))


def differences(name, case):
    stock = observe(case, nullcontext)
    if re.search("not implemented for '(Half|BFloat16)'|linalg.inv: Low precision", str(stock.error)):
        return  # the mode has 16-bit forms that torch lacks on this device
    if "MKL FFT error" in str(stock.error):
        return  # the mode transforms an empty batch too
    ours = observe(case, reproducible)
    if "does not cover" in str(ours.error) and (stock.error or "complex" in str(ours.error)):
        return
    if stock.error and case.gradients:
        return  # some of torch's backward kernels refuse what their forward ones took
    if stock.error or ours.error:
        if type(ours.error) is not type(stock.error) or (case.same_words and str(ours.error) != str(stock.error)):
            yield f"error: {ours.error!r:.150}, for {stock.error!r:.150}"
        return
    # Under any dispatch mode, torch's matmul counts a second write for resizing its `out=`.
    count = bool if "out" in case.kwargs else int
    if list(map(count, ours.versions)) != list(map(count, stock.versions)):
        yield f"versions: {ours.versions}, for {stock.versions}"
    if len(ours.results) != len(stock.results):
        yield f"count: {len(ours.results)} results, for {len(stock.results)}"
        return
    floats = [x for x in stock.inputs + stock.results if x.is_floating_point() or x.is_complex()]
    eps = max(torch.finfo(dtype).eps for dtype in [torch.float32, *(x.dtype for x in floats)])
    for part in ("results", "gradients", "inputs"):
        for index, (x, y) in enumerate(zip(getattr(ours, part), getattr(stock, part), strict=True)):
            statistic = part == "results" and index and name in calls.WIDE_STATISTICS
            if x.shape != y.shape or (x.dtype != y.dtype and not statistic):
                yield f"form: {part}[{index}] is {x.dtype} {x.shape}, for {y.dtype} {y.shape}"
                continue
            free = BACKENDS_STRIDES.search(name) or (part == "gradients" and OTHER_GRADIENT_STRIDES.search(name))
            if strides(x) != strides(y) and not free:
                yield f"strides: {part}[{index}] of {x.shape} has {x.stride()}, for {y.stride()}"
            if part == "results" and sharing(x, ours.inputs) != sharing(y, stock.inputs):
                yield f"memory: {part}[{index}] shares {sharing(x, ours.inputs)}, for {sharing(y, stock.inputs)}"
            tied = name in calls.TIED and (part == "gradients" or not x.is_floating_point())
            tied = tied or name in calls.SIGNED
            if x.numel() and not (ours.drew or tied or OTHER_VALUES.search(name)) and (wrong := apart(x, y, eps)).any():
                truth = observe(widened(case), nullcontext)
                if not truth.error and (exact := getattr(truth, part)[index]).shape == x.shape:
                    wrong &= apart(x, exact.to(x.dtype), eps)
                if FEWER_NANS.search(name) or any(t.isinf().any() for t in tensors(arguments(case))):
                    wrong &= ~y.isnan()
                if wrong.any():
                    yield f"values: {part}[{index}] has {x[wrong][:3].tolist()}, for {y[wrong][:3].tolist()}"


# The samples


def _case(function, sample):
    return Case(function, (sample.input, *sample.args), sample.kwargs)


def of_operator(info, count, chance):
    samples = {}
    for _ in range(count):
        dtype = chance.choice(DTYPES)
        dtype = dtype if dtype in info.dtypes else torch.float32
        if dtype not in info.dtypes:
            continue
        if dtype not in samples:
            torch.manual_seed(0)
            wanted = info.supports_autograd and dtype.is_floating_point
            samples[dtype] = list(islice(info.sample_inputs("cpu", dtype, requires_grad=wanted), MOST_SAMPLES))
        if samples[dtype]:
            index = chance.randrange(len(samples[dtype]))
            case = _case(info.op or info.method_variant, samples[dtype][index]).but(f"{dtype} sample {index}")
            yield varied(info.full_name, case, chance, info.inplace_variant, info.supports_out, info.supports_autograd)
    for index, wrong in enumerate(info.error_inputs("cpu") if info.error_inputs_func else ()):
        yield _case(info.op or info.method_variant, wrong.sample_input).but(
            f"wrong call {index}", inference=index % 2, same_words=True
        )


def _as_function(info, sample, dtype, training):
    """A module as a function of its inputs, parameters and buffers."""
    module = (
        info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs).to(dtype).train(training)
    )
    state = dict(module.named_parameters()) | dict(module.named_buffers())
    call = sample.forward_input
    return Case(
        lambda args, kwargs, state: torch.func.functional_call(module, state, args, kwargs),
        (call.args, call.kwargs, state),
        {},
    )


def of_module(info, count, chance):
    samples = {}
    for _ in range(count):
        dtype, training = settings = chance.choice(DTYPES[:4]), chance.random() < 0.5
        torch.manual_seed(0)
        if settings not in samples:
            samples[settings] = info.module_inputs_func(info, "cpu", dtype, requires_grad=True, training=training)
        index = chance.randrange(len(samples[settings]))
        if samples[settings][index].forward_input:
            case = _as_function(info, samples[settings][index], dtype, training)
            yield varied(
                info.name, case.but(f"{dtype} sample {index}, training={training}"), chance, differentiable=True
            )


def of_own(name, make, count, chance):
    for _ in range(count):
        torch.manual_seed(0)
        dtype = chance.choice(DTYPES[:4])
        function, args = make(lambda *shape, dtype=dtype: (torch.rand(shape) * 2 - 1).to(dtype).requires_grad_())
        yield varied(name, Case(function, tuple(args), {}).but(str(dtype)), chance, differentiable=True)


def families():
    for info in databases.op_db + FOREACH:
        if calls.is_covered(info.full_name):
            yield info.full_name, partial(of_operator, info)
    yield from ((info.name, partial(of_module, info)) for info in module_db if not info.is_lazy)
    yield from ((name, partial(of_own, name, make)) for name, make in calls.OWN.items())


def compare(count, prefixes):
    problems, made = [], 0
    for name, cases in families():
        if name.startswith(prefixes) and not LEFT_OUT.search(name):
            for case in cases(count, random.Random(name)):
                made += 1
                problems += [f"{name} ({'; '.join(case.notes)}) {text}" for text in differences(name, case)]
    return {"cases": made, "problems": problems}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.manual_seed = torch.default_generator.manual_seed  # torch's own formats the stack for each absent device
    note_draws()
    print(json.dumps(compare(int(sys.argv[1]), tuple(sys.argv[2:]) or "")))
