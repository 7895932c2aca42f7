"""The checks of `split="any"` that each rank of a real group runs, and the ranks of its example."""

import copy
import os
import runpy
import sys
import traceback
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from oracles.bits import assert_same_bits
from scale.gradient_ranks import launch, same, start
from splits.common import fractions, gradients_for, nearest, spread
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import lastbit.torch as lt

CHECKS = {}
EXAMPLES = 8


def check(function):
    CHECKS[function.__name__] = function
    return function


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(6)
        self.up = nn.Linear(6, 10)
        self.down = nn.Linear(10, 6)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


class Model(nn.Module):
    def __init__(self, dtype=torch.bfloat16):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(7, 6)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(6, 7, bias=False)
        self.head.weight = self.table.weight
        self.to(dtype)
        self.ids = torch.randint(7, (EXAMPLES, 4))
        self.gradient = spread(EXAMPLES, 4, 7, dtype=torch.float32, binades=60)

    def forward(self, examples):
        return (self.head(self.blocks(self.table(self.ids[examples]))) * self.gradient[examples]).sum()


def in_one_pass(model):
    twin = copy.deepcopy(model)
    return gradients_for(twin, twin, [EXAMPLES])


def assert_gradients(model, expected):
    for name, x in model.named_parameters():
        same(x.grad, expected[name])


def own_examples(rank, ranks, passes=2):
    """Micro-batches of unequal sizes, as many on each rank."""
    return torch.arange(EXAMPLES).flip(0).tensor_split([1, 2, 5][: ranks * passes - 1])[rank::ranks]


@check
def by_hand_the_total_is_rounded_once(rank, ranks):
    """Some sums spill, and some ranks have no examples."""
    torch.manual_seed(0)
    for dtype, op, owners in ((torch.bfloat16, "mean", [0, 1, 1] * 3), (torch.float32, "sum", [1] * 9)):
        x, gradient = spread(2, 9, 5, dtype=dtype, binades=60)
        model = nn.Linear(5, 5, dtype=dtype)
        gradients = lt.exact_gradients(model.parameters(), split="any")
        for example in (number for number, owner in enumerate(owners) if owner == rank):
            model(x[example]).backward(gradient[example])
        gradients.all_reduce(op)
        divisor = ranks if op == "mean" else 1
        same(model.weight.grad, nearest(fractions(gradient).T @ fractions(x) / divisor, dtype))
        same(model.bias.grad, nearest(fractions(gradient).sum(0) / divisor, dtype))


@check
def ddp_gives_the_gradient_of_one_pass(rank, ranks):
    for as_view, synchronizes in ((False, False), (False, True), (True, False), (True, True)):
        model = Model()
        expected = in_one_pass(model)
        wrapped = DistributedDataParallel(model, gradient_as_bucket_view=as_view, find_unused_parameters=synchronizes)
        lt.exact_gradients(model.parameters(), split="any").attach(wrapped, op="sum")
        for to_none in (True, False, True):
            first, last = own_examples(rank, ranks)
            with nullcontext() if synchronizes else wrapped.no_sync():
                wrapped(first).backward()
            wrapped(last).backward()
            assert_gradients(model, expected)
            model.zero_grad(to_none)


def shard(model, mesh, **options):
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, **options)


def train_sharded(model, batches, expected, synchronizes=True):
    lt.exact_gradients(model.parameters(), split="any").attach(model, op="sum")
    for to_none in (False, True):
        for examples in batches:
            model.set_requires_gradient_sync(synchronizes or examples is batches[-1])
            model(examples).backward()
        assert_gradients(model, expected)
        model.zero_grad(to_none)


@check
def fsdp_gives_the_gradient_of_one_pass(rank, ranks):
    line = init_device_mesh("cpu", (ranks,))
    replicas = init_device_mesh("cpu", (ranks, 1), mesh_dim_names=("replicas", "shards"))
    by_columns = {"shard_placement_fn": lambda x: Shard(x.ndim - 1)}
    for mesh, synchronizes, options in ((line, True, {}), (line, False, by_columns), (replicas, True, {})):
        model = Model()
        expected = in_one_pass(model)
        shard(model, mesh, **options)
        train_sharded(model, own_examples(rank, ranks), expected, synchronizes)


@check
def parameters_may_be_replaced_after_sharding(rank, ranks):
    """transformers loads a checkpoint so."""
    model = Model()
    expected = in_one_pass(model)
    shard(model, init_device_mesh("cpu", (ranks,)))
    for block in model.blocks:
        block.up.weight = nn.Parameter(block.up.weight.detach().clone())
    train_sharded(model, own_examples(rank, ranks), expected)


@check
def with_mixed_precision_the_sum_is_rounded_to_the_shards_dtype(rank, ranks):
    torch.manual_seed(0)
    x, gradient = spread(2, EXAMPLES, 5, dtype=torch.bfloat16)
    model = nn.Linear(5, 5, bias=False)
    fully_shard(model, mesh=init_device_mesh("cpu", (ranks,)), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    lt.exact_gradients(model.parameters(), split="any").attach(model)
    for examples in own_examples(rank, ranks):
        model(x[examples]).backward(gradient[examples])
    same(model.weight.grad, nearest(fractions(gradient).T @ fractions(x) / ranks, torch.float32))


@check
def tensor_parallelism_gives_the_gradient_of_one_rank(rank, ranks):
    mesh = init_device_mesh("cpu", (ranks,))
    plain = {"blocks.*.up": ColwiseParallel(), "blocks.*.down": RowwiseParallel()}
    by_sequence = {
        "table": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "blocks.*.norm": SequenceParallel(),
        "blocks.*.up": ColwiseParallel(input_layouts=Shard(1)),
        "blocks.*.down": RowwiseParallel(output_layouts=Shard(1)),
        "head": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
    }
    for plan in (plain, by_sequence):
        model = Model()
        expected = in_one_pass(model)
        parallelize_module(model, mesh, plan)
        model.head.weight = model.table.weight
        lt.exact_gradients(model.parameters(), split="any")
        for examples in own_examples(0, 1, 3):
            model(examples).backward()
        assert_gradients(model, expected)


def small(kind, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, vocab_size=20, use_cache=False, **settings)
    make = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    return make.from_config(config, dtype=torch.bfloat16)


def loss_on_words(model, examples):
    words = torch.arange(EXAMPLES * 5).view(EXAMPLES, 5)[examples] % 19
    extra = {"decoder_input_ids": words.flip(1)} if model.config.is_encoder_decoder else {}
    return model(words, **extra).logits.square().sum()


@check
def a_bias_that_layers_share_passes_through_fsdp(rank, ranks):
    model = small("t5", d_model=8, d_kv=4, d_ff=8, num_layers=3, num_heads=2, dropout_rate=0.0)
    expected = gradients_for(model, partial(loss_on_words, model), [EXAMPLES])
    model.zero_grad()
    for module in (*model.encoder.block, *model.decoder.block, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (ranks,)))
    lt.exact_gradients(model.parameters(), split="any").attach(model, op="sum")
    for examples in own_examples(rank, ranks):
        loss_on_words(model, examples).backward()
    assert_gradients(model, expected)


@check
def transformers_own_plan_gives_the_gradient_of_one_rank(rank, ranks):
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4}
    model = small("qwen3", hidden_size=8, intermediate_size=8, num_hidden_layers=1, **heads)
    expected = gradients_for(model, partial(loss_on_words, model), [EXAMPLES])
    model.save_pretrained("qwen3")
    dist.barrier()
    parallel = transformers.DistributedConfig(tp_size=ranks)
    model = transformers.AutoModelForCausalLM.from_pretrained("qwen3", distributed_config=parallel)
    lt.exact_gradients(model.parameters(), split="any")
    for examples in own_examples(0, 1, 3):
        loss_on_words(model, examples).backward()
    assert_gradients(model, expected)


@check
def ranks_that_disagree_all_raise_and_keep_their_sums(rank, ranks):
    model = Model()
    expected = in_one_pass(model)
    gradients = lt.exact_gradients(model.parameters(), split="any" if rank else "fixed")
    model(slice(None)).backward()
    with pytest.raises(ValueError, match="split='any'"):
        gradients.all_reduce()
    if rank:
        assert_gradients(model, expected)


def run_checks(folder, ranks, rank):
    """Stop at the first failure, after which the ranks would be out of step."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
    os.chdir(folder)
    start(folder, "checks", ranks, rank)
    for name, function in CHECKS.items():
        try:
            with lt.reproducible():
                function(rank, ranks)
        except BaseException:
            print(f"rank {rank} failed {name}:\n{traceback.format_exc()}", flush=True)
            raise
        with open(f"passed-{rank}", "a") as passed:
            print(name, file=passed)
    dist.barrier()
    dist.destroy_process_group()


def lose_a_rank(folder, ranks, how, rank):
    """The last rank dies before its backward pass."""
    start(folder, how, ranks, rank)
    group = dist.new_group(timeout=timedelta(seconds=10))
    model = Model()
    if how == "ddp":
        model = DistributedDataParallel(model, process_group=group)
    elif how == "fsdp":
        shard(model, dist.DeviceMesh.from_group(group, "cpu"), reshard_after_forward=False)
    weights = [x.to_local() if how == "fsdp" else x for x in model.parameters()]
    before = [x.detach().clone() for x in weights]
    gradients = lt.exact_gradients(model.parameters(), split="any")
    optimizer = torch.optim.SGD(model.parameters(), 1)
    if how != "hand":
        gradients.attach(model)
    with lt.reproducible():
        loss = model(slice(None))
    dist.barrier()
    if rank == ranks - 1:
        os._exit(0)
    with pytest.raises(RuntimeError, match="a rank has died"):
        loss.backward()
        if how == "hand":
            gradients.all_reduce(group=group)
        optimizer.step()
    for now, then in zip(weights, before, strict=True):
        assert_same_bits(now, then)
    print(f"rank {rank} outlived another under {how}", flush=True)
    os._exit(0)


def example(folder, ranks, arguments, rank):
    """As torchrun would start it, but with a file in place of a listening store."""
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks))
    store = folder / f"example-{ranks}-{''.join(filter(str.isalnum, arguments))}"
    sys.argv[1:] = [*arguments.split(), f"--init-method={store.as_uri()}"]
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "torchrun_any_split.py"), run_name="__main__")


if __name__ == "__main__":
    # Forking, before any thread exists, saves each rank from importing these and starting Numba again.
    import lastbit as lb

    torch.set_num_threads(1)
    lb.sum([1.0])
    job, folder, *cases = sys.argv[1:]
    transformers.LlamaForCausalLM  # noqa: B018
    for case in cases:
        ranks, _, rest = case.partition(" ")
        function = example if job == "example" else lose_a_rank if rest else run_checks
        launch(function, Path(folder), int(ranks), *[rest] * bool(rest))
