"""torch's samples of every operator, on DTensors under random placements, beside the same calls on whole tensors."""

import random
from itertools import chain
from unittest import mock

import torch
from oracles.bits import assert_same_bits
from reproducible import calls
from reproducible.sweep import arguments, tensors
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.utils._pytree import tree_map_only

from lastbit.torch import reproducible

# gloo cannot gather int16, so `full_tensor` fails.
LEFT_OUT = ("short",)
# These need memory that no rank holds, through `set_`, `as_strided` of a view, or a pointer to the indices.
REFUSED = {"memory": "set_", "stft": "as_strided cannot take a view", "tensor_split": "not allocated"}


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def scattered(x, mesh, choose):
    """With a `Partial`, the first rank has the values, and the others have zeros."""
    kinds = [Replicate(), *[Shard(axis) for axis in range(x.ndim)] * 3]
    if x.is_floating_point() and not (x == 0).any():
        kinds.append(Partial())
    placements = [choose(kinds) for _ in range(mesh.ndim)]
    cuts = [Replicate() if placement.is_partial() else placement for placement in placements]
    part = distribute_tensor(x.detach().clone(), mesh, cuts, src_data_rank=None).to_local()
    if any(
        placement.is_partial() and place for placement, place in zip(placements, mesh.get_coordinate(), strict=True)
    ):
        part = torch.zeros_like(part)
    return DTensor.from_local(part, mesh, placements, shape=x.shape, stride=x.stride()).requires_grad_(x.requires_grad)


def outcome(call, convert, dtype, form):
    """The results, the gradients, the arguments as they are afterwards, and the generator's next number."""
    args, kwargs = tree_map_only(torch.Tensor, convert, arguments(call, dtype, dtype))
    given = tensors((args, kwargs))
    torch.default_generator.manual_seed(0)
    with torch.set_grad_enabled(form == "plain"):
        if form == "out":
            out = [convert(torch.zeros_like(whole(y))) for y in tensors(call.function(*args, **kwargs))]
            kwargs = {**kwargs, "out": tuple(out) if out[1:] else out[0]}
        returned = (call.in_place if form == "in place" else call.function)(*args, **kwargs)
    results = [torch.tensor(returned)] if isinstance(returned, bool | int | float) else tensors(returned)
    inputs = [x for x in given if x.requires_grad]
    outputs = [y for y in results if y.requires_grad and y.is_floating_point()]
    if inputs and outputs:
        weights = [((torch.arange(y.numel()) * 7 % 11 - 4.5) / 7).view(y.shape).to(y.dtype) for y in outputs]
        weights = [convert(w) if isinstance(y, DTensor) else w for w, y in zip(weights, outputs, strict=True)]
        results += [x for x in torch.autograd.grad(outputs, inputs, weights, allow_unused=True) if x is not None]
    return [whole(x.detach()) for x in [*results, *given, torch.rand(())]]


def faults(call, mesh, dtype, choose):
    chosen = []

    def scatter(x):
        chosen.append(scattered(x, mesh, choose))
        return chosen[-1]

    for form in ["plain", *["in place"] * bool(call.in_place), *["out"] * bool(call.takes_out)]:
        try:
            expected = outcome(call, lambda x: x, dtype, form)
        except Exception:  # a sample need not suit every form
            continue
        chosen.clear()
        try:
            with implicit_replication():  # some of torch's formulas make plain tensors
                found = outcome(call, scatter, dtype, form)
            for place, pair in enumerate(zip(found, expected, strict=True)):
                assert_same_bits(
                    *(x.cfloat() if x.dtype is torch.complex32 else x for x in pair), [place] * pair[0].numel()
                )
        except Exception as error:
            yield f"{form}, {[(tuple(x.shape), x.placements) for x in chosen]}: {error!r:.300}"


def sweep(mesh, dtype, samples, pick):
    """The problems, and the number of calls. `pick` takes a list of families, and returns those to run."""
    problems = []
    count = 0
    some = mock.patch.multiple(calls, op_db=pick(calls.op_db), OWN=dict(pick(list(calls.OWN.items()))))
    with some, reproducible():
        for name, family, _ in chain(calls.from_torch(dtype, samples), calls.own(dtype)):
            choose = random.Random(name).choice
            for call in family if name not in LEFT_OUT else ():
                found = faults(call, mesh, dtype, choose)
                problems += [f"{name}, {text}" for text in found if name not in REFUSED or REFUSED[name] not in text]
                count += 1
    return problems, count
