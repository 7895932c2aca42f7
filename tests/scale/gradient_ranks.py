"""The checks of `exact_gradients`, and of collectives in the reproducible mode, that each rank of a real group runs."""

import copy
import os
import runpy
import sys
import threading
import time
import traceback
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from itertools import product
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from oracles.bits import assert_same_bits
from sampling import LONG, one_in
from scale.terms import DTYPES, awkward_terms, exactly, feed
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import lastbit.torch as lt
from lastbit._torch.gradients import exchange
from lastbit._torch.mode import dispatcher
from lastbit._torch.mode.builds.compat import IS_OLDER
from lastbit._torch.mode.table import TABLE
from lastbit._torch.mode.variants import name_of

CHECKS = {}
SHAPES = (7, 38), (1,), (6, 12)


def check(function):
    CHECKS[function.__name__] = function
    return function


def same(actual, expected):
    assert_same_bits(actual.full_tensor() if hasattr(actual, "full_tensor") else actual, expected)


class Scale(nn.Module):
    """Its gradient is its input."""

    def __init__(self, shape, dtype):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(shape, dtype=dtype))

    def forward(self, term):
        return (self.weight * term).sum()


class Model(nn.Module):
    def __init__(self, dtype=torch.bfloat16):
        super().__init__()
        self.parts = nn.ModuleList(Scale(shape, dtype) for shape in SHAPES)

    def forward(self, terms):
        return sum(part(term) for part, term in zip(self.parts, terms, strict=True) if term is not None)


def terms_of(count, dtype=torch.bfloat16, seed=0):
    """For each parameter of the model, a stack of gradients."""
    sizes = [torch.Size(shape).numel() for shape in SHAPES]
    return [awkward_terms(count, n, dtype, seed + n).view(-1, *shape) for n, shape in zip(sizes, SHAPES, strict=True)]


def assert_totals(model, terms, divisor=1):
    for weights, stack in zip(model.parameters(), terms, strict=True):
        same(weights.grad, exactly(stack, divisor))


@check
def any_deal_of_micro_batches_gives_the_total(rank, ranks):
    """With few elements in a round, slices cross from one parameter to the next."""
    deals = [range(7), [0] * 7, [1, 1, 1, 1, 1, 1, 0], range(ranks)]
    with mock.patch.object(exchange, "_ROUND", 100), mock.patch.object(exchange, "_LEAST_SLICE", 1):
        for deal, op in product(deals, ("sum", "mean")):
            terms = [x for dtype in DTYPES for x in terms_of(len(deal), dtype)]
            model = nn.ModuleList(Model(dtype) for dtype in DTYPES)
            unused, empty = torch.zeros(3, requires_grad=True), torch.zeros(0, requires_grad=True)
            gradients = lt.exact_gradients([unused, empty, *model.parameters()])
            for number in (number for number, owner in enumerate(deal) if owner % ranks == rank):
                for weights, stack in zip([empty, *model.parameters()], [torch.zeros(7, 0), *terms], strict=True):
                    feed(weights, stack[number])
            gradients.all_reduce(op)
            assert_totals(model, terms, ranks if op == "mean" else 1)
            assert unused.grad is None and empty.grad.shape == (0,)


@check
def layouts_complex_numbers_and_subgroups(rank, ranks):
    members = sorted({0, ranks - 1})
    group, terms = dist.new_group(members), awkward_terms(4, 96, torch.float32, 1).view(4, 2, 3, 4, 4)
    last = torch.zeros(2, 3, 4, 4).to(memory_format=torch.channels_last).requires_grad_()
    pairs = torch.zeros(2, 3, 4, 2, dtype=torch.complex64, requires_grad=True)
    gradients = lt.exact_gradients([last, pairs])
    if rank not in members:
        with pytest.raises(ValueError, match="not in the group"):
            gradients.all_reduce(group=group)
        return
    last.grad = torch.full(last.shape, -0.0)
    for term in terms[members.index(rank) :: len(members)]:
        feed(last, term)
        feed(pairs, term.view(torch.complex64))
    gradients.all_reduce(group=group)
    same(last.grad, exactly(terms))
    same(pairs.grad.view(torch.float32), exactly(terms))


@check
def traffic_is_at_most_twice_a_rings(rank, ranks):
    for passes, multiple in ((1, 1), (3, 2)):
        weights = torch.zeros(12_000, dtype=torch.bfloat16, requires_grad=True)
        gradients = lt.exact_gradients([weights])
        for _ in range(passes):
            feed(weights, torch.ones_like(weights))
        with mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as spy:
            gradients.all_reduce()
        sent = sum(each.tensor.nbytes for call in spy.mock_calls for each in call.args[0] if each.op is dist.isend)
        assert sent == (ranks - 1) * (multiple * 2 * weights.nbytes // ranks + 32)


@check
def other_shapes_raise_on_every_rank_and_change_nothing(rank, ranks):
    odd = rank == ranks - 1
    for shape, extra, op in (((3, 2), 0, "sum"), ((2, 3), 1, "sum"), ((2, 3), 0, "mean")) if ranks > 1 else ():
        weights = torch.zeros(shape if odd else (2, 3), dtype=torch.bfloat16, requires_grad=True)
        gradients = lt.exact_gradients([weights, *[torch.zeros(1)] * (extra * odd)])
        for value in (256, 1):
            feed(weights, torch.full_like(weights, value))
        with pytest.raises(ValueError, match=f"rank {rank} brings .* but rank . brings"):
            gradients.all_reduce(op if odd else "sum")
        feed(weights, torch.ones_like(weights))
        assert (weights.grad == 258).all()


@check
def ddp_gives_the_total_with_or_without_no_sync(rank, ranks):
    for op, views, always in product(("sum", "mean"), (False, True), (False, True)):
        model, count = Model(), 2 * ranks if always else 2 * ranks + 1
        wrapped = DistributedDataParallel(model, gradient_as_bucket_view=views, bucket_cap_mb=1e-4)
        lt.exact_gradients(model.parameters()).attach(wrapped, op)
        for step in range(3):
            terms, numbers = terms_of(count, seed=step), range(rank, count, ranks)
            model.zero_grad(set_to_none=step == 1)
            for number in numbers:
                with nullcontext() if always or number == numbers[-1] else wrapped.no_sync():
                    wrapped([stack[number] for stack in terms]).backward()
            terms = [torch.cat([x, torch.zeros_like(x[:1])]) if step == 2 else x for x in terms]
            assert_totals(model, terms, ranks if op == "mean" else 1)


@check
def ddp_is_exact_without_attach(rank, ranks):
    """Whichever comes first, and again when the model is wrapped anew, or the sums are removed and asked for anew."""
    terms = terms_of(3 * ranks)

    def assert_exact(wrapped, divisor=ranks):
        wrapped.zero_grad()
        for turn in range(3):
            with wrapped.no_sync() if turn == 0 else nullcontext():
                wrapped([stack[rank + turn * ranks] for stack in terms]).backward()
        assert_totals(wrapped, terms, divisor)

    for options in ({}, {"gradient_as_bucket_view": True}, {"find_unused_parameters": True}):
        model = Model()
        gradients = lt.exact_gradients(model.parameters())
        assert_exact(DistributedDataParallel(model, **options))
        assert_exact(wrapped := DistributedDataParallel(model, **options))
        gradients.remove()
        gradients = lt.exact_gradients(model.parameters())
        assert_exact(wrapped)
        gradients.attach(wrapped, "sum")
        assert_exact(wrapped, 1)
        assert len(list(copy.deepcopy(wrapped).parameters())) == len(SHAPES)

    wrapped = DistributedDataParallel(Model())
    lt.exact_gradients(wrapped.parameters())
    with Join([wrapped]):  # in which the first rank has no data at all
        if rank:
            wrapped([stack[rank] for stack in terms]).backward()
            assert_totals(wrapped, [stack[1:ranks] for stack in terms], ranks)


@check
def what_would_round_in_silence_raises(rank, ranks):
    terms = [stack[0] for stack in terms_of(1)]
    lt.exact_gradients((model := Model()).parts[0].parameters())
    with pytest.raises(ValueError, match=r"parts\.1\.weight; pass all"):
        DistributedDataParallel(model)(terms)

    lt.exact_gradients((wrapped := DistributedDataParallel(Model())).parameters())
    wrapped.register_comm_hook(None, lt.all_reduce_hook)
    with wrapped.no_sync():
        wrapped(terms).backward()
    with pytest.raises(RuntimeError, match="has a communication hook"):
        wrapped(terms)

    lt.exact_gradients((model := Model()).parameters())
    named = list(model.named_parameters())
    delayed = {"delay_all_reduce_named_params": named[:1], "param_to_hook_all_reduce": named[1][1]}
    with pytest.raises(ValueError, match="leave out delay_all_reduce"):
        DistributedDataParallel(model, **delayed)(terms)

    lt.exact_gradients((model := Model()).parameters())
    with pytest.raises(RuntimeError, match="after any fully_shard"):
        fully_shard(model, mesh=meshes(ranks)[0])(terms).backward()

    flatten = partial(FullyShardedDataParallel, device_id=torch.device("cpu"), use_orig_params=True)
    with pytest.raises(TypeError, match="use fully_shard"):
        lt.exact_gradients(flatten(Model()).parameters())
    lt.exact_gradients((model := Model()).parameters())
    with pytest.raises(TypeError, match="use fully_shard"):
        flatten(model)


@check
def ddp_takes_unused_parameters_and_ranks_that_run_out(rank, ranks):
    model, terms = Model(), terms_of(2 * ranks)
    wrapped = DistributedDataParallel(model, find_unused_parameters=True)
    gradients = lt.exact_gradients(model.parameters())
    gradients.attach(wrapped, "sum")
    for number in (rank, rank + ranks):
        wrapped([terms[0][number], None, terms[2][0] if number == 0 else None]).backward()
    same(model.parts[0].weight.grad, exactly(terms[0]))
    same(model.parts[2].weight.grad, terms[2][0])
    assert model.parts[1].weight.grad is None
    with Join([wrapped]):
        for step in range(rank + 1):
            model.zero_grad()
            wrapped([stack[rank] for stack in terms]).backward()
            assert_totals(model, [stack[step:ranks] for stack in terms])
    gradients.remove()
    model.zero_grad()
    wrapped([stack[rank] for stack in terms]).backward()
    assert_totals(model, [stack[:ranks] for stack in terms])


@check
def ddp_exchanges_while_the_backward_pass_goes_on(rank, ranks):
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3)))
    wrapped = DistributedDataParallel(model, bucket_cap_mb=1e-4)
    lt.exact_gradients(model.parameters()).attach(wrapped)
    wrapped(torch.ones(8)).sum().backward()  # after which DDP makes its buckets
    began, reached, agree = threading.Event(), threading.Event(), exchange.agree

    def held_up(*arguments):
        began.set()
        assert reached.wait(60)
        return agree(*arguments)

    model[0].weight.register_hook(lambda _: reached.set() if began.wait(60) else None)
    with mock.patch.object(exchange, "agree", held_up):
        wrapped(torch.ones(8)).sum().backward()
    assert model[2].bias.grad.tolist() == [2] * 8


@check
def ddp_keeps_its_messages_apart_from_others(rank, ranks):
    """One rank's first exchange is late. Meanwhile come a second wrapper's, and a collective of the backward pass."""
    first, second = nn.Linear(2, 3, bias=False), nn.Linear(3, 1, bias=False)
    nn.init.ones_(first.weight)
    nn.init.ones_(second.weight)
    model = nn.Sequential(DistributedDataParallel(first), DistributedDataParallel(second))
    lt.exact_gradients(model.parameters())
    largest = torch.full((5,), float(rank))
    delays = iter([0.2 * (rank == 0)])
    agree = exchange.agree

    def late(*arguments):
        time.sleep(next(delays, 0))
        return agree(*arguments)

    def collective(_):
        time.sleep(0.1)
        with lt.reproducible():
            dist.all_reduce(largest, dist.ReduceOp.MAX)

    first.weight.register_hook(collective)
    with mock.patch.object(exchange, "agree", late):
        model(torch.full((2,), 2.0 * rank)).sum().backward()
    assert largest.tolist() == [ranks - 1] * 5
    assert first.weight.grad.tolist() == [[ranks - 1] * 2] * 3
    assert second.weight.grad.tolist() == [[2 * (ranks - 1)] * 3]


def sharded(mesh, dtype=torch.bfloat16, **options):
    model = Model(dtype)
    fully_shard(model.parts[0], mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, shard_placement_fn=lambda x: Shard(x.ndim - 1), **options)


def meshes(ranks):
    shapes = [(2, 2)] if ranks == 4 else [(ranks, 1)]
    named = {"mesh_dim_names": ("replicas", "shards")}
    return [init_device_mesh("cpu", (ranks,)), *(init_device_mesh("cpu", shape, **named) for shape in shapes)]


@check
def fsdp_gives_the_total_and_shards_the_sums(rank, ranks):
    mixed = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)}
    kinds = [(torch.bfloat16, torch.bfloat16, {}), (torch.float32, torch.bfloat16, mixed)]
    kinds += [(torch.float16, torch.float16, {})] * LONG
    for mesh, op, always, (dtype, computed, options) in product(meshes(ranks), ("sum", "mean"), (True, False), kinds):
        model = sharded(mesh, dtype, **options)
        gradients = lt.exact_gradients(model.parameters())
        gradients.attach(model, op)
        for step in range(2):
            terms = terms_of(3 * ranks, computed, step)
            model.zero_grad(set_to_none=False)
            for turn in range(3):
                model.set_requires_gradient_sync(always or turn == 2)
                model([stack[rank + turn * ranks] for stack in terms]).backward()
            terms = [torch.cat([x, torch.zeros_like(x[:step])]).to(dtype) for x in terms]
            assert_totals(model, terms, ranks if op == "mean" else 1)
        for each in gradients._accumulators.values():
            assert each._kept is None or each._kept.low.numel() == each.parameter.to_local().numel()


@check
def fsdp_takes_a_parameter_that_one_rank_uses_and_can_be_left(rank, ranks):
    model, terms = sharded(meshes(ranks)[0]), terms_of(ranks)
    gradients = lt.exact_gradients(model.parameters())
    gradients.attach(model, "sum")
    model([terms[0][rank], terms[1][0] if rank == 0 else None, terms[2][rank]]).backward()
    assert_totals(model, [terms[0], terms[1][:1], terms[2]])
    gradients.remove()
    model.zero_grad()
    model([torch.full(shape, 3.0).bfloat16() for shape in SHAPES]).backward()
    assert all((x.grad.full_tensor() == 3).all() for x in model.parameters())


@check
def a_total_that_was_written_counts_once(rank, ranks):
    ones = [torch.ones(shape).bfloat16() for shape in SHAPES]
    for op, mesh in product(("sum", "mean"), [None, *meshes(ranks)]):
        model = sharded(mesh) if mesh else DistributedDataParallel(Model())
        lt.exact_gradients(model.parameters()).attach(model, op)
        model(ones).backward()
        for weights in model.parameters():
            weights.grad.mul_(5)
        model(ones).backward()
        assert_totals(model, [x[None] * (6 * ranks if op == "sum" else 6) for x in ones])


@check
def any_optimizer_and_an_average_take_shards(rank, ranks):
    """RAdam is element-wise, so it has the bits of one process. Muon's products are summed in another order."""
    mesh = init_device_mesh("cpu", (ranks,))
    for kind in (torch.optim.RAdam, torch.optim.Muon):
        runs = []
        for model in (Model(), sharded(mesh)):
            trained = [x for x in model.parameters() if x.ndim == 2 or kind is torch.optim.RAdam]
            optimizer = lt.low_precision(kind(trained, lr=0.01), seed=3)
            average = lt.ExponentialAverage(model, 0.9)
            for step in range(3):
                torch.manual_seed(step)
                for x in model.parameters():
                    whole = torch.randn(x.shape).bfloat16()
                    x.grad = distribute_tensor(whole, mesh, x.placements, src_data_rank=None) if runs else whole
                optimizer.step()
                average.update()
                if runs and step == 1:
                    saved = get_optimizer_state_dict(model, optimizer)
                    optimizer = lt.low_precision(kind(trained))
                    model.zero_grad()
                    set_optimizer_state_dict(model, optimizer, saved)
            runs.append([*model.parameters(), *average.averages.values()])
        for expected, actual in zip(*runs, strict=True):
            if kind is torch.optim.RAdam:
                same(actual.detach(), expected.detach())
            else:
                torch.testing.assert_close(actual.full_tensor(), expected, atol=1e-3, rtol=0)


@check
def state_may_be_a_sum_over_shards(rank, ranks):
    class Columns(torch.optim.SGD):
        def step(self):
            for x in (x for x in self.param_groups[0]["params"] if x.grad is not None):
                self.state[x]["columns"] = x.grad.sum(0)

    mesh, whole = init_device_mesh("cpu", (ranks,)), torch.arange(18.0).view(6, 3).bfloat16()
    weights = distribute_tensor(whole, mesh, [Shard(0)], src_data_rank=None)
    weights.grad = weights.clone()
    for state_dtype, dtype in ((None, torch.float32), ("bfloat16", torch.bfloat16)):
        optimizer = lt.low_precision(Columns([weights]), state_dtype=state_dtype)
        for _ in range(2):
            optimizer.step()
            same(optimizer.state[weights]["columns"].to_local(), whole.sum(0, dtype=dtype))


@check
def an_average_reaches_the_weights_that_fsdp_has_gathered(rank, ranks):
    model = fully_shard(torch.nn.Linear(1, 4, bias=False), mesh=init_device_mesh("cpu", (ranks,)))
    torch.nn.init.ones_(model.weight)
    average, x = lt.ExponentialAverage(model), torch.ones(1)
    torch.nn.init.constant_(model.weight, 2)
    with torch.no_grad():  # so the weights stay gathered after each pass
        for _ in range(2):
            assert model(x).tolist() == [2] * 4
            with average.applied():
                assert model(x).tolist() == [1] * 4
        model(x)
        average.copy_to(model)
        assert model(x).tolist() == [1] * 4


@check
def dtensors_accumulate_where_they_lie(rank, ranks):
    mesh, terms = meshes(ranks)[0], terms_of(4)[0]
    spread = partial(distribute_tensor, device_mesh=mesh, src_data_rank=None)
    placements = [Shard(0), Shard(0), Replicate(), Shard(1)]
    for order in (placements, placements[::-1], placements[2:] + placements[:2]):
        weights = nn.Parameter(spread(terms[0].clone(), placements=[Shard(0)]))
        lt.exact_gradients([weights])
        for term, placement in zip(terms, order, strict=True):
            weights.backward(spread(term.clone(), placements=[placement]))
            assert weights.grad.placements == weights.placements
        same(weights.grad, exactly(terms))


@check
def wrong_uses_are_refused(rank, ranks):
    model, mesh = Model(), meshes(ranks)[0]
    gradients = lt.exact_gradients(model.parameters())
    with pytest.raises(TypeError, match="pass the wrapped model"):
        gradients.attach(model)
    with pytest.raises(ValueError, match="after any fully_shard"):
        gradients.attach(fully_shard(model, mesh=mesh))
    gradients = lt.exact_gradients(model.parameters())
    with pytest.raises(RuntimeError, match=r"call gradients.attach\(model\)"):
        model([stack[0] for stack in terms_of(1)]).backward()
    gradients = lt.exact_gradients((model := sharded(mesh)).parameters())
    model.set_gradient_divide_factor(2.0)
    with pytest.raises(ValueError, match="divide factor"):
        gradients.attach(model)
    model.set_gradient_divide_factor(None)
    gradients.attach(model)
    with pytest.raises(ValueError, match="attach once"):
        gradients.attach(model)
    with pytest.raises(ValueError, match="leave out the call"):
        gradients.all_reduce()


def reductions(rank, ranks):
    world, operators = dist.group.WORLD, torch.ops._c10d_functional
    for dtype, (op, name, divisor) in product(
        one_in(2, DTYPES), [(dist.ReduceOp.SUM, "sum", 1), (dist.ReduceOp.AVG, "avg", ranks)]
    ):
        every = awkward_terms(ranks, 264, dtype)
        total, mine, group = exactly(every, divisor), every[rank].clone, world.group_name
        part = total.chunk(ranks)[rank]
        dist.all_reduce(x := mine(), op)
        dist.all_reduce(y := mine(), op, async_op=True).wait()
        dist.all_reduce_coalesced([z := mine()], op)
        dist.reduce(w := mine(), ranks - 1, op)
        same(w, total if rank == ranks - 1 else mine())
        wholes = [x, y, z, operators.all_reduce(mine(), name, group), operators.all_reduce_(mine(), name, group)]
        wholes += operators.all_reduce_coalesced([mine()], name, group)
        wholes += operators.all_reduce_coalesced_([mine()], name, group)
        dist.reduce_scatter(x := torch.empty_like(part), list(mine().chunk(ranks)), op)
        dist.reduce_scatter_tensor(y := torch.empty_like(part), mine(), op)
        parts = [x, y, operators.reduce_scatter_tensor(mine(), name, ranks, group)]
        parts += [operators.reduce_scatter_tensor_out(mine(), name, ranks, group, out=torch.empty_like(part))]
        parts += operators.reduce_scatter_tensor_coalesced([mine()], name, ranks, group)
        for results, expected in ((wholes, total), (parts, part)):
            for result in results:
                same(operators.wait_tensor(result), expected)
    for op, expected in ((dist.ReduceOp.MAX, ranks - 1.0), (dist.ReduceOp.MIN, 0.0)):
        dist.all_reduce(x := torch.tensor([rank, -0.0 if rank else 0.0]), op)
        same(x, torch.tensor([expected, 0.0]))
    dist.all_reduce(x := torch.tensor(2), dist.ReduceOp.PRODUCT)
    assert x == 2**ranks
    with pytest.raises(NotImplementedError, match=r"ReduceOp\.PRODUCT"):
        dist.all_reduce(torch.ones(1), dist.ReduceOp.PRODUCT)


def moves(rank, ranks):
    every, group = torch.arange(ranks * ranks, dtype=torch.float32).view(ranks, ranks), dist.group.WORLD.group_name
    mine, new, operators = every[rank].clone, partial(torch.empty, ranks, ranks), torch.ops._c10d_functional
    after, before, wait = (rank + 1) % ranks, (rank - 1) % ranks, operators.wait_tensor
    dist.all_gather(list(a := new()), mine())
    dist.all_gather_into_tensor((b := new()).view(-1), mine())
    c = new()
    dist.all_gather_coalesced([[row] for row in c], [mine()])
    dist.group.WORLD.allgather_into_tensor_coalesced([(d := new()).view(-1)], [mine()]).wait()
    dist.gather(mine(), list(e := new()) if rank == 0 else None)
    gathered = [a, b, c, d, e if rank == 0 else every, functional.all_gather_tensor(mine(), 0, group) + 0]
    gathered += [operators.all_gather_into_tensor_out(mine(), ranks, group, out=new().view(-1))]
    for x in gathered + operators.all_gather_into_tensor_coalesced([mine()], ranks, group):
        same(wait(x).view(ranks, ranks), every)
    dist.broadcast(a := mine(), 0)
    for x in (a, operators.broadcast(mine(), 0, group), operators.broadcast_(mine(), 0, group)):
        same(wait(x), every[0])
    dist.scatter(a := torch.empty(ranks), list(every) if rank == 0 else None)
    same(a, mine())
    dist.all_to_all_single(a := mine(), mine())
    splits = [1] * ranks
    for x in (a, operators.all_to_all_single(mine(), splits, splits, group)):
        same(wait(x), every[:, rank])
    same(wait(torch.ops._dtensor.shard_dim_alltoall(mine()[None], 0, 1, group)), every[:, rank : rank + 1])
    sending = [dist.isend(mine(), after, tag=tag) for tag in (1, 2)]
    dist.recv(a := mine(), before, tag=1)
    dist.recv(b := mine(), tag=2)
    for each in sending:
        each.wait()
    for x in (a, b):
        same(x, every[before])
    if not IS_OLDER:  # torch 2.11 lacks these, or its gloo does
        dist.all_to_all(list((b := mine()).split(1)), list(mine().split(1)))
        same(b, every[:, rank])
        pending = [operators.isend(mine(), after, 3, group), operators.irecv(c := mine(), before, 3, group)]
        pending += operators.batch_p2p_ops(["isend", "irecv"], [after, before], [4, 4], [mine(), d := mine()], group)
        for each in pending:
            wait(each)
        for x in (c, d):
            same(x, every[before])
    torch.ops.fsdp.copy_(a, mine())
    same(a, mine())
    dist.barrier()
    dist.monitored_barrier()


def wrappers(rank, ranks):
    """Left to themselves, they round each rank's gradient and then the mean, or for DDP each rank's share of it."""
    terms, mesh = terms_of(ranks), meshes(ranks)[0]
    model = sharded(mesh)
    model([stack[rank] for stack in terms]).backward()
    assert_totals(model, terms, ranks)
    model = DistributedDataParallel(Model())
    model([stack[rank] for stack in terms]).backward()
    assert_totals(model, [stack * (1 / ranks) for stack in terms])
    partial_sums = torch.distributed.tensor.DTensor.from_local(terms[0][rank], mesh, [Partial()])
    same(partial_sums, exactly(terms[0]))


def is_installed_collective(name):
    """The table also lists other libraries' operators, and those of other releases of torch."""
    space, _, operator = name.rpartition("::")
    return space not in ("", "lastbit", "transformers") and hasattr(getattr(torch.ops, space), operator)


@check
def the_modes_collectives_are_correctly_rounded(rank, ranks):
    called, dispatch = set(), dispatcher.Dispatcher.__torch_dispatch__

    def noting(mode, operator, *arguments, **options):
        called.add(name_of(operator))
        return dispatch(mode, operator, *arguments, **options)

    with mock.patch.object(dispatcher.Dispatcher, "__torch_dispatch__", noting), lt.reproducible():
        for part in (reductions, moves, wrappers) if ranks > 1 else (reductions,):
            part(rank, ranks)
    # Which of these FSDP2 calls depends on torch's release and on the dtypes.
    optional = {"fsdp::chunk_cat", "fsdp::_all_gather_copy_out_", "fsdp::record_grad_output_stream"}
    optional |= {"c10d::alltoall_"} if IS_OLDER else set()
    listed = {name for name in TABLE if is_installed_collective(name)} - optional
    assert ranks == 1 or not listed - called, listed - called


def start(folder, name, ranks, rank, seconds=120):
    store = dist.FileStore(str(folder / f"store-{name}"), ranks)
    dist.init_process_group("gloo", store=store, world_size=ranks, rank=rank, timeout=timedelta(seconds=seconds))


def run(folder, ranks, rank):
    """Stop at the first failure, after which the ranks would be out of step."""
    start(folder, ranks, ranks, rank)
    for name, function in CHECKS.items():
        try:
            function(rank, ranks)
        except BaseException:
            print(f"rank {rank} of {ranks} failed {name}:\n{traceback.format_exc()}", flush=True)
            raise
        with open(folder / f"passed-{ranks}-{rank}", "a") as passed:
            print(name, file=passed)
    dist.barrier()
    dist.destroy_process_group()


def lose_a_rank(folder, ranks, how, fate, rank):
    """The last rank dies or stalls before the second step's exchange."""
    start(folder, how, ranks, rank)
    group = dist.new_group(timeout=timedelta(seconds=10))
    model = Model()
    if how == "ddp":
        model = DistributedDataParallel(model, process_group=group)
    elif how == "fsdp":
        model = sharded(dist.DeviceMesh.from_group(group, "cpu"), reshard_after_forward=False)
    gradients, optimizer = lt.exact_gradients(model.parameters()), torch.optim.SGD(model.parameters(), 1)
    if how != "hand":
        gradients.attach(model)
    loss = model([torch.ones(shape).bfloat16() for shape in SHAPES])
    dist.barrier()
    if rank == ranks - 1:
        if fate == "stalls":
            dist.barrier()
        os._exit(0)
    began = time.monotonic()
    with pytest.raises(RuntimeError, match="a rank has died"):
        loss.backward()
        if how == "hand":
            gradients.all_reduce(group=group)
        optimizer.step()
    assert time.monotonic() - began < 25
    assert not any((x.to_local() if hasattr(x, "to_local") else x).any() for x in model.parameters())
    print(f"rank {rank} outlived one that {fate} under {how}", flush=True)
    if fate == "stalls":
        dist.barrier()
    os._exit(0)


def example(folder, ranks, arguments, rank):
    """As torchrun would start it, but with a file in place of a listening store."""
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks))
    store = folder / f"example-{ranks}-{''.join(filter(str.isalnum, arguments))}"
    sys.argv[1:] = [*arguments.split(), f"--init-method={store.as_uri()}"]
    os.chdir(folder)
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "torchrun_exact.py"), run_name="__main__")


def launch(function, folder, ranks, *arguments):
    torch.multiprocessing.start_processes(
        partial(function, folder, ranks, *arguments), nprocs=ranks, start_method="fork"
    )


if __name__ == "__main__":
    # Forking, before any thread exists, saves each rank from importing torch and starting Numba again.
    import torch._dynamo
    import torch.distributed.checkpoint

    import lastbit as lb

    torch.set_num_threads(1)
    lb.sum([1.0])
    job, folder, *cases = sys.argv[1:]
    for case in cases:
        ranks, _, rest = case.partition(" ")
        arguments = {"checks": [], "losses": rest.split(), "example": [rest]}[job]
        launch({"checks": run, "losses": lose_a_rank, "example": example}[job], Path(folder), int(ranks), *arguments)
