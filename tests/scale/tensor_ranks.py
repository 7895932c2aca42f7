"""The checks of tensor parallelism in the reproducible mode that each rank of a real group runs.

Each rank also does the whole work alone, on plain tensors, and compares the two.
"""

import copy
import gc
import os
import sys
import traceback
import warnings
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from oracles.bits import assert_same_bits
from sampling import LONG, one_in
from scale import tensor_sweep
from scale.gradient_ranks import launch, start
from scale.tensor_sweep import whole
from torch import nn
from torch.distributed import tensor as dtensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)
from torch.utils.checkpoint import checkpoint

import lastbit.torch as lt
from lastbit._torch.mode.sharded import moves

CHECKS = {}
WORDS, WIDTH, HEAD = 37, 24, 4


def check(function):
    CHECKS[function.__name__] = function
    return function


def same(found, expected):
    for x, y in zip(found, expected, strict=True):
        assert_same_bits(whole(x), y)


def spread(x, mesh, *placements):
    """The last placement stands for any further dimensions of the mesh."""
    placements = [*placements, *placements[-1:] * mesh.ndim][: mesh.ndim]
    return distribute_tensor(x.detach().clone(), mesh, placements, src_data_rank=None).requires_grad_(x.requires_grad)


class Attention(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.q, self.out = nn.Linear(WIDTH, 12 * HEAD), nn.Linear(12 * HEAD, WIDTH)
        self.k, self.v = nn.Linear(WIDTH, 6 * HEAD), nn.Linear(WIDTH, 6 * HEAD, bias=False)
        self.dropout = dropout

    def forward(self, x):
        q, k, v = (layer(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout, is_causal=True, enable_gqa=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Gated(nn.Module):
    def __init__(self, hidden, dropout):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(WIDTH, hidden), nn.Linear(WIDTH, hidden), nn.Linear(hidden, WIDTH)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return self.down(self.dropout(F.silu(self.gate(x)) * self.up(x)))


class Model(nn.Module):
    """Its first norm uses its input twice, and feeds both branches. So the order of the gradients' sums shows."""

    def __init__(self, hidden=48, dropout=0.0, recomputes=False):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH, padding_idx=WORDS - 2)
        self.first, self.last = nn.RMSNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.attention, self.gated = Attention(dropout), Gated(hidden, dropout)
        self.head = nn.Linear(WIDTH, WORDS)
        self.recomputes = recomputes

    def block(self, x):
        normed = self.first(x)
        return x + self.attention(normed) + self.gated(normed)

    def forward(self, ids):
        x = self.embedding(ids)
        x = checkpoint(self.block, x, use_reentrant=False) if self.recomputes else self.block(x)
        return self.head(self.last(x))


def plan(sequence=False, local=True, classes_cut=False):
    between = Shard(1) if sequence else Replicate()
    columns = partial(ColwiseParallel, use_local_output=local)
    styles = {name: columns() for name in ("attention.q", "attention.k", "attention.v", "gated.gate", "gated.up")}
    styles |= {name: RowwiseParallel(output_layouts=between) for name in ("attention.out", "gated.down")}
    styles["embedding"] = RowwiseParallel(input_layouts=Replicate(), output_layouts=between)
    logits = Shard(-1) if classes_cut else Replicate()
    styles["head"] = ColwiseParallel(input_layouts=between, output_layouts=logits, use_local_output=not classes_cut)
    if sequence:
        styles |= {"first": SequenceParallel(), "last": SequenceParallel()}
        gathering = partial(PrepareModuleInput, input_layouts=Shard(1), desired_input_layouts=Replicate())
        styles |= {"attention": gathering(), "gated": gathering()}
    return styles


def train(model, optimizer, autocast=False, classes_cut=False):
    """It starts from fresh weights, and returns all that each step gave."""
    torch.manual_seed(1)
    for module in model.modules():
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
    steps = optimizer(model.parameters(), lr=0.01)
    found = []
    for _ in range(2):
        ids = torch.randint(WORDS, (3, 7))
        with loss_parallel() if classes_cut else nullcontext():
            with torch.autocast("cpu", enabled=autocast):
                logits = model(ids[:, :-1])
                loss = F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten(), ignore_index=3)
            loss.backward()
        found += [logits, loss, *(whole(x.grad).clone() for x in model.parameters())]
        found.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
        steps.step()
        steps.zero_grad()
    return [*found, *model.parameters()]


@check
def models_train_as_on_one_rank(mesh):
    """On a mesh of two dimensions FSDP2 has the first, and gives all its ranks the same data."""
    adamw, fused, momentum = torch.optim.AdamW, partial(torch.optim.Adam, fused=True), torch.optim.RMSprop
    cases = [
        (Model(), torch.float32, plan(), adamw, {}),
        (Model(), torch.float32, plan(sequence=True, classes_cut=True), fused, {"classes_cut": True}),
        (Model(recomputes=True), torch.bfloat16, plan(sequence=True), momentum, {}),
        (Model(dropout=0.25), torch.float32, plan(local=False), torch.optim.Adafactor, {"autocast": True}),
    ]
    if mesh.ndim == 1:  # FSDP2 takes no uneven or empty shards of tensor parallelism
        cases += [(Model(hidden), torch.float32, plan(local=False), adamw, {}) for hidden in (1, 7)]
    for model, dtype, styles, optimizer, options in cases:
        model.to(dtype)
        parallel = parallelize_module(copy.deepcopy(model), mesh["tp"], styles)
        if mesh.ndim > 1:
            for name in ("attention", "gated"):
                fully_shard(getattr(parallel, name), mesh=mesh["dp"])
        same(train(parallel, optimizer, **options), train(model, optimizer, options.get("autocast", False)))


@check
def every_operator_has_the_whole_tensors_bits(mesh):
    dtype = torch.bfloat16 if mesh.size() == 3 else torch.float32
    problems, count = tensor_sweep.sweep(mesh, dtype, 3 if LONG else 1, partial(one_in, 36, turn=mesh.size()))
    assert not problems, "\n".join(map(str, problems))
    assert count > 10


@check
def long_sums_and_few_rows_send_unrounded_sums(mesh):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(2, 150_001) * 100, torch.randn(150_001, 5), torch.randn(5)
    rows = spread(x, mesh, Shard(1))
    with mock.patch.object(moves, "_start_exchange", side_effect=AssertionError("the terms travelled")):
        found = [rows.sum(), rows.mean(1, True), rows.norm(), rows.bfloat16().sum(1, dtype=torch.float32)]
        found.append(torch.addmm(spread(bias, mesh, Replicate()), rows, spread(weight, mesh, Shard(0))))
    expected = [x.sum(), x.mean(1, True), x.norm(), x.bfloat16().sum(1, dtype=torch.float32)]
    same(found, [*expected, torch.addmm(bias, x, weight)])


@check
def a_large_product_is_shared_out(mesh):
    x, weight = torch.randn(131, 257).bfloat16(), torch.randn(257, 263).bfloat16()
    for rows, columns in [(x, weight), (weight.T, x.T)]:
        same([spread(rows, mesh, Shard(1)) @ spread(columns, mesh, Shard(0))], [rows @ columns])


@check
def cuts_stay_where_no_value_need_move(mesh):
    x, weight = spread(torch.randn(2, 12, 8), mesh, Shard(1)), spread(torch.randn(8, 8), mesh, Replicate())
    with mock.patch.object(moves, "_start_exchange", side_effect=AssertionError("values travelled")):
        results = [F.gelu(x) * 2, x.softmax(-1), x.sum(-1), F.linear(x, weight), F.dropout(x), torch.cat([x, x])]
    assert [y.placements for y in results] == [x.placements] * len(results)


@check
def random_numbers_are_the_first_ranks_for_the_whole(mesh):
    def fills(x):
        initializers = nn.init.normal_, nn.init.kaiming_uniform_, nn.init.trunc_normal_, nn.init.eye_
        return [fill(x).clone() for fill in initializers] + [torch.randn_like(x), x.abs().add(1).multinomial(2)]

    for shape, placements in [((5, 3), [Shard(0)]), ((3, 70001), [Shard(1)]), ((1, 3), [Replicate(), Shard(0)])]:
        torch.manual_seed(7)
        expected = [torch.randn(shape), torch.rand(shape), *fills(torch.empty(shape))]
        torch.manual_seed(7 + dist.get_rank())
        x = spread(torch.empty(shape), mesh, *placements)
        made = [make(shape, device_mesh=mesh, placements=x.placements) for make in (dtensor.randn, dtensor.rand)]
        same([*made, *fills(x)], expected)


@check
def views_across_a_cut_stay_views(mesh):
    def steps(x):
        row, part = x[3], x.t()[1:, 2:]
        x[1:4, 1] = 7
        part.mul_(3)
        seen = [whole(row).clone()]
        x.add_(1)
        row[1:].neg_()
        gc.collect()
        x.unsqueeze_(0).sub_(2)
        return [*seen, x, row, part]

    x = torch.randn(5, 4)
    same(steps(spread(x, mesh, Shard(0), Shard(1))), steps(x.clone()))

    def gradient(x):
        y = x.sin()
        y[1:3].mul_(x[2:4])
        return torch.autograd.grad(y.square().sum(), x)

    same(gradient(spread(x.requires_grad_(), mesh, Shard(0))), gradient(x))


@check
def a_partial_is_summed_before_it_is_used(mesh):
    line = mesh["tp"]
    terms = torch.randn(line.size(), 4, 3, generator=torch.Generator().manual_seed(0))
    x = DTensor.from_local(terms[line.get_local_rank()].clone(), line, [Partial()])
    total = terms.sum(0)
    same([x * 0.3, x.t().sum(1), x + x], [total * 0.3, total.t().sum(1), total + total])
    same([x.div_(3)], [total / 3])
    assert x.placements == (Partial(),)


@check
def a_gradient_scaler_sees_an_overflow_on_any_rank(mesh):
    weight = nn.Parameter(spread(torch.ones(4), mesh, Shard(0)))
    scaler, optimizer = torch.amp.GradScaler("cpu"), torch.optim.SGD([weight], lr=1)
    scaler.scale((weight * spread(torch.tensor([1e38, 1, 1, 1]), mesh, Shard(0))).sum()).backward()
    scaler.step(optimizer)
    same([weight], [torch.ones(4)])


@check
def what_cannot_be_right_is_refused(mesh):
    x = spread(torch.randn(4, 4, requires_grad=True), mesh, Shard(0))
    with pytest.raises(RuntimeError, match=r"mixed torch\.Tensor and DTensor"):
        x + torch.ones(4, 4)
    with pytest.raises(RuntimeError, match="If the shards are uneven"):
        parallelize_module(Model(hidden=7), mesh["tp"], plan()).gated(torch.randn(1, 2, WIDTH))
    with pytest.raises(IndexError):
        F.embedding(spread(torch.tensor([4]), mesh, Replicate()), x)
    model = parallelize_module(Model(dropout=0.5), mesh["tp"], plan())
    for layer in (model.attention, model.gated):
        with pytest.raises(NotImplementedError, match=r"dropout .* on one rank's shard.*use_local_output=False"):
            layer(torch.randn(1, 2, WIDTH))


def pretrained(kind, folder, **options):
    sizes = {"hidden_size": 24, "intermediate_size": 41, "num_attention_heads": 12, "num_key_value_heads": 6}
    config = transformers.AutoConfig.for_model(kind, vocab_size=48, num_hidden_layers=1, head_dim=4, **sizes, **options)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / kind)
    dist.barrier()
    return partial(transformers.AutoModelForCausalLM.from_pretrained, folder / kind)


def run_transformers(model):
    ids = torch.arange(14).view(2, 7) * 3
    for _ in range(2):
        loss = model(ids, labels=ids).loss
        loss.backward()
    with torch.inference_mode():
        logits = model(ids).logits
    tokens = model.generate(ids, max_new_tokens=2, do_sample=False, pad_token_id=1)
    return [loss, logits, tokens, *(x.grad for x in model.parameters())]


def transformers_plans_equal_one_rank(folder):
    """The models are loaded outside the mode."""
    parallel = transformers.DistributedConfig(tp_size=dist.get_world_size())
    for kind, options in [("llama", {"tie_word_embeddings": True, "attention_bias": True}), ("qwen3", {})]:
        load = pretrained(kind, folder, **options)
        model, expected = load(distributed_config=parallel), load()
        assert isinstance(model.model.layers[0].mlp.down_proj.weight, DTensor)
        with lt.reproducible():
            same(run_transformers(model), run_transformers(expected))

    styles = {"model.layers.*.mlp": "all_reduce"}
    model = load(distributed_config=transformers.DistributedConfig(tp_size=dist.get_world_size(), tp_plan=styles))
    with lt.reproducible(), pytest.raises(NotImplementedError, match='rounded part, under "all_reduce"'):
        run_transformers(model)


def lose_a_rank(mesh):
    model = parallelize_module(Model(), mesh["tp"], plan())
    with lt.reproducible():
        loss = model(torch.arange(6)[None]).sum()
        dist.barrier()
        if dist.get_rank() == 0:
            with pytest.raises(RuntimeError, match="a rank has died"):
                loss.backward()
            print("outlived the other rank", flush=True)
    os._exit(0)


def run(folder, ranks, rank):
    """Stop at the first failure, after which the ranks would be out of step."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
    start(folder, ranks, ranks, rank)
    names = ("dp", "tp") if ranks == 4 else ("tp",)
    mesh = init_device_mesh("cpu", (2, 2) if ranks == 4 else (ranks,), mesh_dim_names=names)
    for name, function in CHECKS.items():
        try:
            torch.manual_seed(0)
            with lt.reproducible():
                function(mesh)
        except BaseException:
            print(f"rank {rank} of {ranks} failed {name}:\n{traceback.format_exc()}", flush=True)
            raise
        with open(folder / f"passed-{ranks}-{rank}", "a") as passed:
            print(name, file=passed)
    if ranks == 2:
        transformers_plans_equal_one_rank(folder)
        lose_a_rank(mesh)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed = torch.default_generator.manual_seed  # torch's own formats the stack for each absent device
    transformers.LlamaForCausalLM, transformers.Qwen3ForCausalLM  # noqa: B018  (imported once, before the ranks fork)
    for size in sys.argv[2:]:
        launch(run, Path(sys.argv[1]), int(size))
