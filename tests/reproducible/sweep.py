"""Runs every call in calls.py in the mode, forward and backward, and prints a report as JSON.

python -m reproducible.sweep --check   # compares each result with torch's float64 one, too
python -m reproducible.sweep --layout  # gives each tensor another layout first
python -m reproducible.sweep --cuda    # makes each call on a GPU

With --many it takes far more samples, and float64 too. Under torch 2.13, operators.json is the report's
"fingerprints", and samples.json its "samples".
"""

import json
import sys
import warnings
from contextlib import nullcontext
from dataclasses import replace
from itertools import chain
from pathlib import Path

import torch
from reproducible import calls
from torch.utils._pytree import tree_leaves, tree_map

import lastbit as lb
from lastbit._torch.mode import dispatcher, variants
from lastbit._torch.mode.operators import random
from lastbit._torch.mode.table import TABLE
from lastbit.torch import reproducible

SAMPLES = {torch.float32: 5, torch.bfloat16: 2, torch.float16: 1}
if "--many" in sys.argv:
    SAMPLES = dict.fromkeys([*SAMPLES, torch.float64], 60)
STORED = Path(__file__).with_name("operators.json"), Path(__file__).with_name("samples.json")
DEVICE = "cuda" if "--cuda" in sys.argv else "cpu"
# Their results are places in memory, or depend on its layout.
BY_STRIDES = (
    "as_strided",
    "view",
    "memory",
    "contiguous",
    "complex numbers",
    "grouped product",
    "to",
    "_unsafe_view",
    "take_along_dim",
    "native_group_norm",  # torch refuses other layouts, which `group_norm` copies first
    "conv_tbc",
)
# Their samples' gradients cancel to almost nothing, which leaves the float32 roundings of terms of up to 9.
CANCELLING = ("cov", "corrcoef", "native_layer_norm", "nn.functional.layer_norm", "grid_sampler_2d")
CANCELLING += ("torch.ops.aten._safe_softmax.default", "ormqr", "linalg.householder_product")
# On a GPU, torch itself refuses their samples, or has another default driver.
CPU_ALONE = ("tensor_split", "lanczos", "linalg.lstsq")
# The stored results of these include gradients, which older releases of torch lack.
NEWLY_DIFFERENTIABLE = {"aminmax", "narrow_copy", "nextafter"}
# Newer releases share a tie's gradient between the operands. The mode keeps the bits that it has always given.
OTHER_AT_TIES = ("clamp_max", "clamp_min", "fmax", "fmin") * (torch.__version__ >= "2.14")
# In float64 the only oracle is torch itself. These may be further from it than a few roundings.
FLOAT64_GAPS = {
    "digamma": 1e-9,  # torch's trigamma has nine digits
    "gamma's relatives": 1e-9,
    "nn.functional.hardsigmoid": 1e-7,  # torch's gradient is float32's 1/6
    "evenly spaced": 1e-7,  # these are made in float32
    "logcumsumexp": 1e-11,  # the gradient takes differences of inputs near 10,000
    "nn.functional.ctc_loss": 1e-12,
}
# In float64, a step of torch's overflows and gives NaN for some finite arguments of these.
TORCH_OVERFLOWS = ("fmod", "remainder", "__rmod__", "sinc")
USED = set()


def note_the_entries_used():
    class Noting(dict):
        def __getitem__(self, key):
            USED.update(names.get(key, ()))
            return super().__getitem__(key)

    def entry_for(operator):
        def listed(name, overload):
            names[id(operator)] += [key for key in (f"{name}.{overload or 'default'}", name) if key in TABLE][:1]
            return find(name, overload)

        names[id(operator)], find, variants._listed = [], variants._listed, listed
        entry, variants._listed = variants.entry_for(operator), find
        USED.update(names[id(operator)])
        return entry

    def noting(name, run):
        return lambda *args, **kwargs: (USED.add(name), run(*args, **kwargs))[1]

    names = {}
    dispatcher.entry_for, dispatcher._ENTRIES = entry_for, Noting()
    TABLE.update({name: replace(entry, run=noting(name, entry.run)) for name, entry in TABLE.items() if entry.route})


def other_layout(x):
    """Its axes reversed in memory, or with gaps if it has only one."""
    if x.ndim > 1:
        order = list(range(x.ndim))[::-1]
        return x.permute(order).contiguous().permute(order)
    return torch.stack([x, x], -1)[..., 0]


def arguments(call, old, new, layout=False):
    def convert(x):
        if not isinstance(x, torch.Tensor):
            return new if x is old else DEVICE if isinstance(x, str | torch.device) and str(x) == "cpu" else x
        copy = x.detach().to(DEVICE, new if x.dtype is old else x.dtype, copy=True)
        return (other_layout(copy) if layout and x.is_floating_point() else copy).requires_grad_(x.requires_grad)

    return tree_map(convert, (call.args, call.kwargs))


def tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def run(call, args, kwargs):
    """The results, and then the gradients."""
    torch.manual_seed(0)
    with nullcontext() if DEVICE == "cpu" else torch.device(DEVICE):
        results = tensors(call.function(*args, **kwargs))
    inputs = [x for x in tensors((args, kwargs)) if x.requires_grad]
    outputs = [y for y in results if y.requires_grad and y.is_floating_point()]
    if inputs and outputs:
        weights = [((torch.arange(y.numel()) * 7 % 11 - 4) / 8).view(y.shape).to(y) for y in outputs]
        results += torch.autograd.grad(outputs, inputs, weights, materialize_grads=True)
    return [y.detach().to(torch.complex64 if y.dtype is torch.complex32 else y.dtype, copy=True) for y in results]


def error(x, truth):
    x, truth = (torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in (x, truth))
    gaps = (x.double() - truth.double()).abs().nan_to_num(torch.inf, torch.inf)
    return gaps.masked_fill((x == truth) | ((x != x) & (truth != truth)), 0)


def faults(name, call, dtype, ours, drew, special):
    """How the results differ from torch's, in form, or by more than torch's own error and a few roundings."""
    stock = run(call, *arguments(call, dtype, dtype))
    if name in OTHER_AT_TIES:
        ours, stock = ours[:1], stock[:1]
    drew = drew or name in calls.SIGNED  # so that only the forms are compared
    if len(ours) != len(stock):
        yield f"{len(ours)} results for {len(stock)}"
    truths = stock if drew else run(call, *arguments(call, dtype, torch.float64))
    for index, (x, theirs, truth) in enumerate(zip(ours, stock, truths, strict=False)):
        if x.shape != theirs.shape or (x.dtype != theirs.dtype and not (index and name in calls.WIDE_STATISTICS)):
            yield f"result {index} is {x.dtype} {x.shape}, and not {theirs.dtype} {theirs.shape}"
        elif (
            x.numel() and x.shape == truth.shape and not (drew or (name in calls.TIED and (index or name == "argsort")))
        ):
            inexact = x.is_floating_point() or x.is_complex()
            steps = torch.finfo(x.dtype).eps * (500 if dtype is torch.float64 else 4) if inexact else 0
            sizes = error(torch.zeros_like(truth), truth).nan_to_num(0, 0)
            cancelled = 9 * min(steps, 4 * torch.finfo(torch.float32).eps) if index and name in CANCELLING else 0
            if dtype is torch.float64 and inexact:
                steps = max(steps, FLOAT64_GAPS.get(name, 0))
                cancelled = max(cancelled, steps) if index else 0  # torch's own error shows no cancellation here
            if special:  # element by element
                least = steps if name == "sinc" and dtype is torch.float64 else 0  # torch's has no exact zeros
                wrong = error(x, truth) > 2 * error(theirs, truth) + steps * sizes + torch.finfo(dtype).tiny + least
                if dtype is torch.float64 and name in TORCH_OVERFLOWS:
                    is_defined = torch.stack([t.isfinite() & (t != 0) for t in tensors(call.args)]).all(0)
                    wrong &= ~(truth.isnan() & is_defined & x.isfinite())
                if (wrong := wrong & (error(x, theirs) > 0)).any():
                    place = wrong.flatten().nonzero()[0].item()
                    yield f"{[t[place].item() for t in tensors(call.args)]} gives {x[place].item()}, not {truth[place]}"
            elif error(x, truth).max() > 2 * error(theirs, truth).max() + steps * sizes.max() + cancelled:
                yield f"result {index} errs by {error(x, truth).max():.3g}, not {error(theirs, truth).max():.3g}"


def other_forms(call, dtype, ours):
    """Whether the in-place and `out=` forms have the plain one's bits."""
    with torch.no_grad():
        args, kwargs = arguments(call, dtype, dtype)
        count = len(tensors(call.function(*args, **kwargs)))
        if call.takes_out and count:
            out = [x.new_empty(0) for x in ours[:count]]
            call.function(*args, **kwargs, out=tuple(out) if count > 1 else out[0])
            if lb.fingerprint(out) != lb.fingerprint(ours[:count]):
                yield "its out= form differs"
        args, kwargs = arguments(call, dtype, dtype)
        x = args[0]
        fits = count == 1 and isinstance(x, torch.Tensor) and (x.shape, x.dtype) == (ours[0].shape, ours[0].dtype)
        if call.in_place and fits:
            changed = call.in_place(x.detach(), *args[1:], **kwargs)
            yield from ["its in-place form differs"] * (lb.fingerprint(changed) != lb.fingerprint(ours[0]))


def describe(some_calls):
    """A fingerprint of their tensors, numbers and words."""
    leaves = tree_leaves([(call.args, call.kwargs) for call in some_calls])
    return lb.fingerprint([tensors(leaves), repr([x for x in leaves if isinstance(x, int | float | complex | str)])])


def sweep(check, layout):
    digests, samples, problems, draws = {}, {}, [], []
    random.run = lambda *args, run=random.run: (draws.append(args), run(*args))[1]
    for dtype, most in SAMPLES.items():
        families = chain(calls.from_torch(dtype, most), calls.own(dtype))
        while True:
            with reproducible():  # so that the samples are the same everywhere too
                name, ordinary, special = next(families, (None, [], None))
            if name is None:
                break
            if DEVICE != "cpu" and name.startswith(CPU_ALONE):
                continue
            found = []
            samples.setdefault(name, []).append(describe(ordinary))
            for call in [*ordinary, *[special] * bool(special)]:
                draws.clear()
                try:
                    with reproducible():
                        ours = run(call, *arguments(call, dtype, dtype, layout and not name.startswith(BY_STRIDES)))
                        seen = list(other_forms(call, dtype, ours)) if check and not draws else []
                    seen += faults(name, call, dtype, ours, bool(draws), call is special) if check else []
                except Exception as failure:
                    ours, seen = [], [repr(failure)[:300]]
                problems += [f"{name}, {dtype}: {text}" for text in seen]
                found.append(ours)
            digests.setdefault(name, []).append(lb.fingerprint(found))
    return {
        "fingerprints": {name: lb.fingerprint(each) for name, each in digests.items()},
        "samples": {name: lb.fingerprint(each) for name, each in samples.items() if name not in calls.OWN},
        "problems": problems,
    }


def differing(report):
    """The names whose results lack their stored bits. Another torch has other samples for some, which don't count."""
    stored, samples = (json.loads(path.read_bytes()) for path in STORED)
    found = report["fingerprints"]
    names = stored.keys() | found.keys()
    if not torch.__version__.startswith("2.13."):
        names = {name for name in stored.keys() & found.keys() if report["samples"].get(name) == samples.get(name)}
        assert len(names) > 0.8 * len(stored)
    if torch.__version__ < "2.13":
        names -= NEWLY_DIFFERENTIABLE
    elif torch.__version__ >= "2.14":
        names -= {"rand_like"}  # torch's suite used to call randn_like for it
    names = {name for name in names if DEVICE == "cpu" or not name.startswith(CPU_ALONE)}
    return sorted(name for name in names if found.get(name) != stored.get(name))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.manual_seed = torch.default_generator.manual_seed  # torch's own formats the stack for each absent device
    calls.IDS, calls.ENDS = calls.IDS.to(DEVICE), calls.ENDS.to(DEVICE)
    note_the_entries_used()
    report = sweep("--check" in sys.argv, "--layout" in sys.argv)
    print(json.dumps(report | {"differing": differing(report), "unused": sorted(TABLE.keys() - USED)}))
