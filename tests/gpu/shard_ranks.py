"""What each rank checks: that the GPU engine gives the CPU's unsharded bits, and the host reads nothing."""

import sys
from contextlib import contextmanager
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist
from gpu.conftest import Gpu
from gpu.samples import cancelling, normal
from sampling import LONG
from scale.processes import no_pickling
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh

import lastbit as lb
import lastbit.torch as lt
from lastbit._frameworks.torch import gpu_queue, memory, ranks

SIZE = 4 if LONG else 2


@contextmanager
def no_reading(*allowed):
    refuse = mock.Mock(side_effect=AssertionError("a tensor was read back"))
    names = {"item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__"} - set(allowed)
    methods = dict.fromkeys(names, refuse)
    with mock.patch.multiple(torch.Tensor, **methods), mock.patch.multiple(memory, to_numpy=refuse, borrow=refuse):
        yield


class Rank:
    def __init__(self):
        self.gpu = Gpu()
        self.line, self.grid = (init_device_mesh(self.gpu.device, shape) for shape in ((SIZE,), (SIZE // 2, 2)))

    def agrees(self, function, *inputs, reads=()):
        """Each input is a tensor and its placements, of which the grid has two."""
        expected = function(*(x.clone() for x, *_ in inputs))
        sharded = [
            distribute_tensor(x.to(self.gpu.device), [self.line, self.grid][len(how) - 1], how, src_data_rank=None)
            for x, *how in inputs
        ]
        with self.gpu.engine(), no_pickling():
            with mock.patch.object(gpu_queue.Queue, "launch"):  # the ranks agree on their route in the first call
                function(*(x.clone() for x in sharded))
            with no_reading(*reads):
                actual = function(*sharded)
        assert isinstance(actual, DTensor)
        self.gpu.same(actual.full_tensor(), expected)


def reductions(rank):
    x, y = normal((5, 40)) + 3, normal((5, 40), torch.bfloat16, 1)  # five rows are dealt unevenly
    rank.agrees(lambda x: lb.var(x, correction=1), (x, Shard(0)))
    rank.agrees(
        lambda x, y: lb.vecdot(x, y, axis=0, keepdims=True),
        (x[:, :3], Shard(0), Shard(1)),
        (y[:, :3], Shard(0), Shard(1)),
    )
    rank.agrees(lambda x, mask: lb.mean(x, where=mask), (x, Shard(1), Shard(0)), (y > 0, Shard(1), Shard(0)))
    for rows in (0, 1):  # some ranks hold nothing
        rank.agrees(lambda x: lb.mean(x, 0), (x[:rows, :2], Shard(0)))
    for function in (lb.sum, lb.mean, lb.var, lb.std, lb.norm) if LONG else ():
        for dtype in (torch.float64, torch.float16, torch.float8_e5m2):
            rank.agrees(lambda x, function=function: function(x, 0), (x.to(dtype), Shard(0)))


def close_calls(rank):
    special = torch.full((3, 19), -0.0)
    special[1, 0], special[2, [0, -1]] = torch.inf, torch.tensor([torch.inf, -torch.inf])
    rank.agrees(lambda x: lb.sum(x, 1), (torch.cat([cancelling(3, 8, torch.float32), special]), Shard(1)))
    rank.agrees(lb.std, (2.0**23 + torch.tensor([0.0, 1, 1, 3, 7]), Shard(0)))
    # The norm of the first two is 257, which lies halfway between bfloat16 values. The second is on every rank.
    legs = [torch.tensor([x], dtype=torch.bfloat16) for x in (255, 32, 2.0**-100)]
    inputs = [(legs[0], Shard(0)), (legs[1], Replicate()), (legs[2], Replicate(), Shard(0))]
    for count in (2, 3):
        rank.agrees(lambda *xs: lb.global_norm(xs), *inputs[:count])


def clipping(rank):
    def clipped(*gradients):
        weights = [torch.zeros_like(x) for x in gradients]
        for x, gradient in zip(weights, gradients, strict=True):
            x.grad = gradient
        lt.clip_grad_norm_(weights, 0.5)
        return weights[0].grad

    inputs = (normal((5, 8), torch.bfloat16), Shard(0)), (normal(3, torch.float64), Shard(0))
    rank.agrees(clipped, *inputs, reads=[] if rank.gpu.real else ["__bool__"])  # on a CPU, it skips a factor of 1


def elements_in_place_of_sums(rank):
    x, y = normal((5, 6)), normal((6, 3), seed=1)
    rank.agrees(lb.matmul, (x, Shard(1)), (y, Shard(0)))
    ids = torch.tensor([2, 0, 2, 2, 0])
    # As on one GPU, the host checks and counts the ids.
    rank.agrees(
        lambda x, ids: lb.segment_sum(x, ids, 3),
        (x, Shard(0), Shard(1)),
        (ids, Shard(0), Replicate()),
        reads=["__int__", "__bool__"],
    )
    rank.agrees(lambda x: lb.quantize(x, "nvfp4", tensor_scale="auto"), (normal((5, 16)), Shard(0)))
    with mock.patch("lastbit._engines.gpu.shards._MANY_RESULTS", 6), mock.patch.object(ranks.Ranks, "add", None):
        rank.agrees(lambda x: lb.sum(x, 0), (x, Shard(0), Shard(0)))


def one_rank_without_triton(rank):
    ranks._agree_on_kernels.cache_clear()
    x = distribute_tensor(
        torch.tensor([1e8, 1, -1e8], device=rank.gpu.device), rank.line, [Shard(0)], src_data_rank=None
    )
    with rank.gpu.engine(warns="ignore"), mock.patch.object(gpu_queue, "can_compile", lambda _: dist.get_rank() != 1):
        assert lb.sum(x).to_local().item() == 1


def run(number, folder, backend):
    torch.set_num_threads(1)
    store = dist.FileStore(f"{folder}/store", SIZE)
    if backend == "nccl":
        torch.cuda.set_device(number)
    dist.init_process_group(backend, store=store, world_size=SIZE, rank=number, timeout=timedelta(seconds=300))
    rank = Rank()
    for check in (reductions, close_calls, clipping, elements_in_place_of_sums, one_rank_without_triton):
        check(rank)
    dist.barrier()
    print(f"rank {number} passed every check", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    # Forking, before any thread exists, saves each rank from importing torch and Triton and starting Numba again.
    import triton.runtime.interpreter  # noqa: F401

    lb.sum([1.0])
    torch.multiprocessing.start_processes(run, tuple(sys.argv[1:]), nprocs=SIZE, start_method="fork")
