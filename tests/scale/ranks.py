"""The checks that each rank of a real process group runs. Each compares with one process working on whole tensors."""

import os
import runpy
import sys
import traceback
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from oracles.bits import assert_same_bits
from products import samples as products
from scale.processes import no_pickling
from scale.samples import awkward, rational
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.float8.fsdp_utils import WeightWithDynamicFloat8CastTensor

import lastbit as lb
import lastbit.torch as lt
from lastbit._frameworks import to_numpy
from lastbit._torch.optimizers.batch import Batch

CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


def same(actual, expected):
    assert_same_bits(to_numpy(actual.full_tensor() if isinstance(actual, DTensor) else actual), to_numpy(expected))


def sample(shape, seed=0, dtype=torch.float32):
    return torch.from_numpy(awkward(shape, "float64" if dtype == torch.float64 else "float32", seed)).to(dtype)


def spread(x, mesh, placements):
    return distribute_tensor(x.detach().clone(), mesh, placements, src_data_rank=None)


def layouts(world):
    """Meshes and placements for a tensor of three dimensions."""
    line = world.mesh
    yield from ((line, [placement]) for placement in (Shard(0), Shard(1), Shard(2), Replicate()))
    for grid in world.grids:
        yield from ((grid, pair) for pair in ([Shard(0), Shard(2)], [Replicate(), Shard(1)], [Shard(1), Shard(1)]))
        yield grid, [_StridedShard(1, split_factor=grid.size(1)), Shard(1)]


@check
def all_reduce_is_correctly_rounded(world):
    every = sample((world.size, 101), 1, torch.float64)
    for op, divisor in (("sum", 1), ("mean", world.size)):
        expected = [float(sum(map(rational, column)) / divisor) for column in every.T]
        for order in (every, every.flip(0), every.roll(1, 0)):
            own = order[world.rank].clone()
            assert lt.all_reduce(own, op) is own
            assert own.tolist() == expected


@check
def all_reduce_takes_any_shape_and_dtype(world):
    with mock.patch("lastbit._torch.distributed.all_reduce._SLICE", 16):
        for dtype in (torch.float32, torch.bfloat16):
            for shape in ((), (0,), (2,), (6,), (17, 19)):
                for op in ("sum", "mean"):
                    every = sample((world.size, *shape), 3, dtype)
                    expected = getattr(lb, op)(every, 0)
                    same(lt.all_reduce(every[world.rank].clone().requires_grad_(), op), expected)
                    same(lt.all_reduce(every[world.rank].clone().t(), op), expected.t())
    every = sample((world.size, 14), 1).view(torch.complex64)
    same(lt.all_reduce(every[world.rank].clone()), lb.sum(every, 0))


@check
def all_reduce_overflows_on_every_rank_or_none(world):
    assert lt.all_reduce(torch.tensor([1, world.rank])).tolist() == [world.size, sum(range(world.size))]
    if world.size > 1:
        own = torch.tensor([100, 1, 1, 1, 1], dtype=torch.int8)
        with pytest.raises(OverflowError, match="wider dtype"):
            lt.all_reduce(own)
        assert own.tolist() == [100, 1, 1, 1, 1]


@check
def all_reduce_keeps_to_its_group(world):
    members = sorted({0, world.size - 1})
    group, own = dist.new_group(members), torch.full((3,), world.rank + 1.0)
    if world.rank in members:
        assert lt.all_reduce(own, group=group).tolist() == [sum(members) + len(members)] * 3
    else:
        with pytest.raises(ValueError, match="not in the group"):
            lt.all_reduce(own, group=group)


@check
def all_reduce_sends_what_a_ring_does(world):
    with mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as spy:
        lt.all_reduce(torch.ones(1200))
    sent = [message.tensor.nbytes for call in spy.mock_calls for message in call.args[0] if message.op is dist.isend]
    assert sum(sent) == 2 * 4800 * (world.size - 1) // world.size


@check
def ddp_hook_gives_the_exact_mean(world):
    def gradients(model, rank):
        model.zero_grad()
        model(sample((4, 7), 4 * rank)).square().sum().backward()
        return [x.grad.clone() for x in model.parameters()]

    alone = network(torch.float32)
    every = zip(*(gradients(alone, rank) for rank in range(world.size)), strict=True)
    expected = [lb.mean(torch.stack(each), 0) for each in every]
    model = torch.nn.parallel.DistributedDataParallel(network(torch.float32), bucket_cap_mb=1e-4)
    model.register_comm_hook(None, lt.all_reduce_hook)
    for _ in range(3):  # it rebuilds its buckets after the first step
        for pair in zip(gradients(model, world.rank), expected, strict=True):
            same(*pair)


@check
@no_pickling()
def reductions_give_the_unsharded_bits(world):
    for seed, (mesh, placements) in enumerate(layouts(world)):
        x = sample((2, 20, 37), seed)
        for function in (lb.sum, lb.mean, lb.var, lb.norm):
            for axis, keepdims in ((None, False), (0, False), ((1, 2), True), (2, False)):
                same(
                    function(spread(x, mesh, placements), axis, keepdims=keepdims), function(x, axis, keepdims=keepdims)
                )
        mask = sample(x.shape[1:], 9) > 0
        for function, axis in ((lb.sum, None), (lb.mean, 0), (lb.var, 2)):
            where = spread(mask.expand(x.shape).contiguous(), mesh, placements)
            same(function(spread(x, mesh, placements), axis, where=where), function(x, axis, where=mask))
    x, y = sample((7, 5), 0), sample((7, 5), 1)
    same(lb.vecdot(spread(x, world.mesh, [Shard(1)]), spread(y, world.mesh, [Shard(0)])), lb.vecdot(x, y))
    same(lb.cumsum(spread(x, world.mesh, [Shard(0)]), 1), lb.cumsum(x, 1))


@check
@no_pickling()
def segment_sums_give_the_unsharded_bits(world):
    ids = torch.arange(45) % 3
    for seed, (mesh, placements) in enumerate(layouts(world)):
        x = sample((45, 4, 3), seed).requires_grad_()
        sharded = spread(x, mesh, placements).requires_grad_()
        result, expected = (
            lb.segment_sum(sharded, spread(ids, mesh, [Replicate()] * mesh.ndim), 4),
            lb.segment_sum(x, ids, 4),
        )
        same(result, expected)
        same(*(torch.autograd.grad(y, given, y.detach())[0] for y, given in ((result, sharded), (expected, x))))
    # The wrong id lies on one rank, and the others must not be left waiting for it.
    x, ids = (spread(whole, world.mesh, [Shard(0)]) for whole in (torch.ones(8), torch.arange(8)))
    with pytest.raises(ValueError, match="but 7 is among them"):
        lb.segment_sum(x, ids, 7)


@check
@no_pickling()
def products_and_their_gradients_give_the_unsharded_bits(world):
    kinds = [products.near_ties, products.special, products.cancelling, products.signed_zeros]
    for seed, (mesh, placements) in enumerate(layouts(world)):
        x, y = map(torch.from_numpy, products.operands(kinds[seed % 4], 2 * 20, 13, 9, seed=seed))
        x, y = x.view(2, 20, 13).requires_grad_(), y.requires_grad_()
        expected = lb.matmul(x, y)
        cotangent = sample(expected.shape, 1)
        gradients = torch.autograd.grad(expected, (x, y), cotangent)
        for weight in (Replicate(), Shard(0), Shard(1)):
            pair = spread(x, mesh, placements).requires_grad_(), spread(y, mesh, [weight] * mesh.ndim).requires_grad_()
            result = lb.matmul(*pair)
            same(result, expected)
            own = torch.autograd.grad(result, pair, spread(cotangent, mesh, [Replicate()] * mesh.ndim))
            for actual, whole in zip(own, gradients, strict=True):
                same(actual, whole)
    # Some ranks hold no part of this summed axis.
    x = sample((5, 2), 1)
    same(lb.matmul(spread(x, world.mesh, [Shard(1)]), spread(x.T, world.mesh, [Shard(0)])), lb.matmul(x, x.T))


@check
def functions_give_the_unsharded_bits_or_are_refused(world):
    x = sample((7, 5), 4)
    rows, columns = (spread(x, world.mesh, [Shard(axis)]) for axis in (0, 1))
    same(lb.math.tanh(columns), lb.math.tanh(x))
    same(lb.math.pow(rows.abs(), columns), lb.math.pow(x.abs(), x))
    for function in (lb.softmax, lb.log_softmax, lb.logsumexp):
        same(function(rows, 1), function(x, 1))
        if world.size > 1:
            with pytest.raises(ValueError, match=function.__name__):
                function(rows, 0)


@check
@no_pickling()
def sums_of_any_size_travel(world):
    x = sample((7, 70), 5, torch.float64) * torch.logspace(-140, 140, 7, dtype=torch.float64)[:, None]
    for function in (lb.sum, lb.std):
        same(function(spread(x, world.mesh, [Shard(0)]), 0), function(x, 0))
    x = sample((5, 16), 1)
    same(*(lb.quantize(y, "nvfp4", tensor_scale="auto") for y in (spread(x, world.mesh, [Shard(0)]), x)))
    whole = torch.tensor([2**62, -(2**63), 2**62 + 1, 2**62])
    same(lb.sum(spread(whole, world.mesh, [Shard(0)])), torch.tensor(2**62 + 1))


@check
@no_pickling()
def close_calls_are_settled_exactly(world):
    assert lb.sum(spread(torch.tensor([1e30, 1, 2.0**-24, 1e-30, -1e30]), world.mesh, [Shard(0)])).item() == 1 + 2**-23
    # The first two have a norm of 2**24 + 1 exactly, which is a tie.
    legs = torch.tensor([2.0**24 - 1, 2.0**13, 1e-20])
    assert lb.global_norm([spread(legs, world.mesh, [Shard(0)])]).item() == 2**24 + 2
    assert lb.global_norm([spread(legs[:2], world.mesh, [Shard(0)])]).item() == 2**24


@check
@no_pickling()
def global_norm_counts_each_element_once(world):
    whole = [sample((2, 8, 5), 4 * seed) for seed, _ in enumerate(layouts(world))]
    parts = [spread(x, *layout) for x, layout in zip(whole, layouts(world), strict=True)]
    plain = sample((3,))
    same(lb.global_norm([plain, *parts]), lb.global_norm([plain, *whole]))


@check
@no_pickling()
def gradients_are_the_unsharded_ones(world):
    def losses(x):
        yield from (lb.sum(function(x, 1)) for function in (lb.sum, lb.mean, lb.std, lb.norm))
        yield lb.global_norm([x, lb.stochastic_cast(x, "bfloat16", 0)])

    x = sample((4, 5)).requires_grad_()
    for placement in (Shard(0), Shard(1)):
        sharded = spread(x, world.mesh, [placement]).requires_grad_()
        for loss, expected in zip(losses(sharded), losses(x), strict=True):
            [gradient] = torch.autograd.grad(loss, sharded)
            assert gradient.placements == (placement,)
            same(gradient, torch.autograd.grad(expected, x)[0])
    mixed, plain = (torch.autograd.grad(lb.global_norm([first, x]), x)[0] for first in (sharded, x.detach()))
    same(mixed, plain)


@check
def noise_follows_global_position(world):
    x = sample((2, 20, 37))
    for mesh, placements in [*layouts(world), (world.mesh, [_StridedShard(2, split_factor=2)])]:
        whole = x[..., :36] if isinstance(placements[0], _StridedShard) else x
        for options in ({}, {"alg": "threefry", "offset": 2**32 - 99}):
            result = lb.stochastic_cast(spread(whole, mesh, placements), "bfloat16", 5, **options)
            assert result.placements == tuple(placements)
            same(
                result.to_local(),
                spread(lb.stochastic_cast(whole, "bfloat16", 5, **options), mesh, placements).to_local(),
            )
    sharded, target = spread(x, world.mesh, [Shard(1)]), x.bfloat16()
    same(lb.cast(sharded, "bfloat16"), target)
    same(lb.quantize(sharded, "mxfp4"), lb.quantize(x, "mxfp4"))
    for function in (lt.stochastic_copy_, lt.stochastic_add_):
        same(function(spread(target, world.mesh, [Shard(1)]), sharded, 1), function(target.clone(), x, 1))


@check
def compiled_callers_get_the_same_bits(world):
    def function(x):
        return lb.global_norm([lb.stochastic_cast(x * 2, "bfloat16", 0)]) * 2

    x = sample((5, 3))
    if world.size == 3:  # compiling is slow
        same(torch.compile(function, backend="aot_eager")(spread(x, world.mesh, [Shard(1)])), function(x))


@check
def refusals_name_the_next_step(world):
    x = spread(sample((6, 6)), world.mesh, [Shard(0)])
    refusals = [
        (lambda: lb.sum(DTensor.from_local(torch.ones(2), world.mesh, [Partial()])), "redistribute it first"),
        (lambda: lb.compare(x, x), "full_tensor"),
        (lambda: lb.vecdot(x, torch.ones(6, 6)), "distribute_tensor"),
        (lambda: lt.all_reduce(x), "to_local"),
        (lambda: lt.all_reduce(torch.ones(2), "max"), "one of sum, mean"),
        (lambda: lt.all_reduce(torch.ones(2).int(), "mean"), "float dtype"),
        (lambda: lt.all_reduce(torch.ones(1).expand(4)), "clone"),
    ]
    if world.size > 1:
        refusals += [(lambda: lb.cumsum(x, 0), "axis 0 is sharded")]
    for call, advice in refusals:
        with pytest.raises((TypeError, ValueError), match=advice):
            call()


def network(dtype=torch.bfloat16):
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(7, 20), torch.nn.Tanh(), torch.nn.Linear(20, 2)).to(dtype)


def train(parameters, optimizer, steps):
    """Steps on gradients that are the same however the parameters are sharded."""
    for step in steps:
        for number, x in enumerate(parameters):
            gradient = sample(x.shape, 4 * (10 * step + number), x.dtype)
            x.grad = spread(gradient, x.device_mesh, x.placements) if isinstance(x, DTensor) else gradient
        norm = lt.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
    return norm


@check
def optimizers_give_the_unsharded_weights(world):
    for kind, options in ((lt.AdamW, {}), (lt.AdamW, {"rounding": "kahan"}), (lt.SGD, {"momentum": 0.9})):
        whole = [sample((2, 20, 37), 0, torch.bfloat16) for _ in layouts(world)]
        parts = [spread(x, *layout) for x, layout in zip(whole, layouts(world), strict=True)]
        norms = [train(group, kind(group, lr=0.01, seed=3, **options), range(2)) for group in (parts, whole)]
        same(*norms)
        for pair in zip(parts, whole, strict=True):
            same(*pair)


@check
def eight_bit_state_is_the_unsharded_one_or_is_refused(world):
    def trained(weights):
        optimizer = lt.AdamW(weights, 0.01)
        train(weights, optimizer, range(1))
        optimizer.param_groups[0]["state_dtype"] = "8bit"
        train(weights, optimizer, range(1, 3))
        with mock.patch.object(Batch, "place", side_effect=AssertionError("the plan was not kept")):
            train(weights, optimizer, range(3, 4))
        return [y for x in weights for y in (x, *(y for _, y in sorted(optimizer.state[x].items())))]

    cases = [((2, 4, 32 * world.size), *layout) for layout in layouts(world)]
    cases += [((5, 3, 11), world.mesh, [Shard(0)]), ((2, 3 * world.size, 32), world.mesh, [Shard(1)])]
    cases += [((2, 8 * world.size, 4), world.mesh, [Shard(1)])]
    whole = [sample(shape, 0, torch.bfloat16) for shape, *_ in cases]
    parts = [spread(x, *layout) for x, (_, *layout) in zip(whole, cases, strict=True)]
    for pair in zip(trained(parts), trained(whole), strict=True):
        same(*pair)
    for shape, axis in (((4, 32), 1), ((4, 32 * world.size + 1), 1), ((4, 4, 8), 2)):
        x = sample(shape, 0, torch.bfloat16)
        weights = spread(x, world.mesh, [Shard(axis)])
        with pytest.raises(ValueError, match="would cut the blocks") if world.size > 1 else nullcontext():
            train([weights], lt.AdamW([weights], state_dtype="8bit"), range(1))


@check
def a_kept_plan_notices_another_sharding(world):
    weights = spread(sample((12, 12), 0, torch.bfloat16), world.mesh, [Shard(0)])
    optimizer = lt.AdamW([weights])
    train([weights], optimizer, range(2))
    local = weights.grad.to_local()
    weights.grad = DTensor.from_local(local, world.mesh, [Partial()], shape=weights.shape, stride=weights.stride())
    with pytest.raises(ValueError, match="redistribute"):
        optimizer.step()


def sharded_network(world, **options):
    model = fully_shard(network(), mesh=world.mesh)
    return model, lt.AdamW(model.parameters(), lr=0.01, seed=3, **options)


@check
@no_pickling()
def fsdp_steps_on_its_own_gradients(world):
    model, optimizer = sharded_network(world)
    alone = network()
    twin = lt.AdamW(alone.parameters(), lr=0.01, seed=3)
    for step in range(2):
        model.zero_grad()
        model(sample((4, 7), 4 * (step + world.rank), torch.bfloat16)).square().sum().backward()
        for x, shard in zip(alone.parameters(), model.parameters(), strict=True):
            x.grad = shard.grad.full_tensor().clone()
        same(lt.clip_grad_norm_(model.parameters(), 0.1), lt.clip_grad_norm_(alone.parameters(), 0.1))
        optimizer.step()
        twin.step()
    for pair in zip(model.parameters(), alone.parameters(), strict=True):
        same(*pair)


@check
def fsdp_steps_float8_wrappers_through_their_own_operations(world):
    model = torch.nn.Sequential(torch.nn.Linear(16, 48, bias=False))
    model[0].weight.data = torch.linspace(-1, 1, 48 * 16).view(48, 16).bfloat16()
    alone = model[0].weight.detach().clone()
    convert_to_float8_training(model, config=Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True))
    (weights,) = fully_shard(model, mesh=world.mesh).parameters()
    assert type(weights.to_local()) is WeightWithDynamicFloat8CastTensor
    optimizer, twin = lt.AdamW([weights], 0.01), lt.AdamW([alone], 0.01)
    for step in range(2):  # gloo cannot gather float8, so there is no forward pass
        same(train([weights], optimizer, [step]), train([alone], twin, [step]))
        optimizer.load_state_dict(optimizer.state_dict())
    same(weights, alone)
    with torch.no_grad():
        same(lb.sum(weights), lb.sum(alone))


@check
def checkpoints_resume_at_another_world_size(world):
    resume(world, "checkpoint")
    resume(world, "8bit", state_dtype="8bit")


def resume(world, name, **options):
    """Each world goes on from the checkpoint of the one before it."""
    model, optimizer = sharded_network(world, **options)
    earlier = sorted(world.folder.glob(f"{name}-*"))
    dist.barrier()
    assert bool(earlier) == (world.size > 1)
    done = 2 * int(earlier[-1].name.removeprefix(f"{name}-")) if earlier else 0
    if earlier:
        optimizer.param_groups[0]["seed"] = 99
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.load(state, checkpoint_id=earlier[-1])
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    train(list(model.parameters()), optimizer, range(done, 2 * world.size))
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.save(state, checkpoint_id=world.folder / f"{name}-{world.size}")

    alone = list(network().parameters())
    twin = lt.AdamW(alone, lr=0.01, seed=3, **options)
    train(alone, twin, range(2 * world.size))
    for shard, x in zip(model.parameters(), alone, strict=True):
        same(shard, x)
        for key, expected in twin.state[x].items():
            same(optimizer.state[shard][key], expected)
    assert any("exp_avg_codes" in state for state in optimizer.state.values()) == bool(options)


class World:
    def __init__(self, folder, size, rank):
        self.folder, self.size, self.rank = folder, size, rank
        store = dist.FileStore(str(folder / f"store-{size}"), size)
        dist.init_process_group("gloo", store=store, world_size=size, rank=rank, timeout=timedelta(seconds=120))
        self.mesh = init_device_mesh("cpu", (size,))
        self.grids = [init_device_mesh("cpu", (2, 2))] if size == 4 else []


def run(folder, size, rank):
    """Stop at the first failure, after which the ranks would be out of step."""
    torch.set_num_threads(1)
    world = World(folder, size, rank)
    for name, function in CHECKS.items():
        try:
            function(world)
        except BaseException:
            print(f"rank {rank} of {size} failed {name}:\n{traceback.format_exc()}", flush=True)
            raise
        with open(folder / f"passed-{size}-{rank}", "a") as passed:
            print(name, file=passed)
    dist.barrier()
    dist.destroy_process_group()


def example(folder, size, steps, name, rank):
    """As torchrun would start it, but with a file in place of a listening store."""
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
    sys.argv[1:] = ["--whole-batch", f"--steps={steps}", f"--checkpoint={folder / name}"]
    sys.argv.append(f"--init-method={(folder / f'example-store-{size}').as_uri()}")
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "torchrun_fsdp.py"), run_name="__main__")


def launch(function, folder, size, *arguments):
    torch.multiprocessing.start_processes(partial(function, folder, size, *arguments), nprocs=size, start_method="fork")


if __name__ == "__main__":
    # Forking, before any thread exists, saves each rank from importing torch and starting Numba again.
    import torch._dynamo

    lb.sum([1.0])
    folder = Path(sys.argv[1])
    for size in map(int, sys.argv[2:]):
        launch(run, folder, size)
    for size, steps, name in ((1, 10, "alone"), (2, 4, "resumed"), (3, 10, "resumed")):
        launch(example, folder, size, steps, name)
