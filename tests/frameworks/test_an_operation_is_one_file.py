"""An operation that lastbit has never heard of, with two inputs and two results, works in every framework and mode."""

import io
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

from lastbit._frameworks import common_framework, to_numpy
from lastbit._frameworks.tracing import entry
from lastbit._operations.base import Operation, kernel
from lastbit._operations.splitting import Split


@dataclass(frozen=True)
class RowSums:
    x: np.ndarray
    y: np.ndarray

    def merge(self, other):
        return RowSums(self.x + other.x, self.y + other.y)


@dataclass(frozen=True)
class Pairs(Operation, stored_name="toy_pairs"):
    """For each row of x and each of y: the sum of both, and that of x less `weight` times that of y."""

    weight: int
    seen = []  # noqa: RUF012  (the strides of each call's inputs)
    linear = True

    @property
    def dtypes(self):
        return self.dtype, self.dtype

    def shapes(self, x, y):
        return [(*x[:-1], y[-2])] * 2

    @kernel("cpu")
    def run(self, x, y):
        self.seen.append((x.strides, y.strides))
        return self.finish(self.partial(x, y))

    def split(self, rank, _):
        batch = range(rank - 2)
        return Split([[*batch, "i", "k"], [*batch, "j", "k"]], [[*batch, "i", "j"]] * 2)

    def partial(self, x, y, rough=False):
        return RowSums(x.sum(-1)[..., :, None], y.sum(-1)[..., None, :])

    def finish(self, sums):
        return sums.x + sums.y, sums.x - self.weight * sums.y

    def jvp(self, xp, inputs, tangents):
        return xp.apply(self, *(x * 0 if t is None else t for x, t in zip(inputs, tangents, strict=True)))

    def vjp(self, xp, inputs, cotangents):
        def total(u, axis):
            from lastbit._operations.reductions import Reduce

            return xp.expand(xp.apply(Reduce(self.dtype, "sum", (axis,)), u), -1)

        u, v = cotangents
        return [xp.broadcast(total(u + v, -1), inputs[0]), xp.broadcast(total(u - self.weight * v, -2), inputs[1])]


@dataclass(frozen=True)
class Undeclared(Pairs, stored_name="toy_undeclared"):
    run = kernel("cpu")(lambda self, x, y: Pairs.run(self, x, y))

    def split(self, *ranks):
        return None


@entry
def toy_pairs(x, y):
    return common_framework([x, y]).apply(Pairs("float32", 3), x, y)


def plain(x, y):
    a, b = x.sum(-1)[..., :, None], y.sum(-1)[..., None, :]
    return a + b, a - 3 * b


# Whole numbers, so that every order of addition is exact.
_rng = np.random.default_rng(0)
X, Y, DX, DY, U, V = (_rng.integers(-9, 9, s).astype(np.float32) for s in [(4, 6), (5, 6)] * 2 + [(4, 5)] * 2)
XS = np.stack([X, DX, X + 1])
GRADIENTS = torch.func.vjp(plain, torch.tensor(X), torch.tensor(Y))[1]((torch.tensor(U), torch.tensor(V)))


def same(actual, expected):
    assert [to_numpy(x).tolist() for x in actual] == [to_numpy(x).tolist() for x in expected]


def test_eager(framework):
    same(toy_pairs(framework.from_numpy(X), framework.from_numpy(Y)), plain(X, Y))


def test_autograd():
    import autograd

    def loss(x, y):
        total, difference = toy_pairs(x, y)
        return (total * U + difference * V).sum()

    same(autograd.grad(loss, (0, 1))(X, Y), GRADIENTS)
    same([autograd.make_jvp(lambda y: toy_pairs(X, y)[1])(Y)(DY)[1]], plain(0 * X, DY)[1:])


def test_torch():
    x, y, dx, dy, u, v, xs = map(torch.tensor, (X, Y, DX, DY, U, V, XS))
    same(torch.func.vjp(toy_pairs, x, y)[1]((u, v)), GRADIENTS)
    same(torch.func.jvp(toy_pairs, (x, y), (dx, dy))[1], plain(DX, DY))
    same(torch.vmap(toy_pairs, (0, None))(xs, y), plain(XS, Y))
    assert Pairs.seen[-1][1][0] == 0, "an input that is not mapped must not be copied"

    class Module(torch.nn.Module):
        def forward(self, x, y):
            return toy_pairs(x, y)

    torch.export.save(torch.export.export(Module(), (x, y)), file := io.BytesIO())
    for function in (torch.compile(Module(), fullgraph=True, backend="aot_eager"), torch.export.load(file).module()):
        results = function(x.requires_grad_(), y.requires_grad_())
        same(results, plain(X, Y))
        same(torch.autograd.grad(results, (x, y), (u, v)), GRADIENTS)


def test_jax():
    import jax

    for mode in (jax.jit, lambda function: function):
        same(mode(lambda x, y: jax.vjp(toy_pairs, x, y)[1]((U, V)))(X, Y), GRADIENTS)
        same(mode(lambda x, y: jax.jvp(toy_pairs, (x, y), (DX, DY))[1])(X, Y), plain(DX, DY))
        mapped = mode(jax.vmap(toy_pairs, (0, None)))
        same(mapped(jax.numpy.array(XS), jax.numpy.array(Y)), plain(XS, Y))
        assert Pairs.seen[-1][1][0] == 0, "an input that is not mapped must not be copied"
    cotangents = np.stack([U] * 3), np.stack([V] * 3)
    same(jax.vjp(mapped, XS, Y)[1](cotangents), [np.stack([GRADIENTS[0]] * 3), 3 * GRADIENTS[1]])
    same(jax.vjp(lambda y: toy_pairs(jax.numpy.array(X), y), Y)[1]((U, V)), GRADIENTS[1:])
    each_with_each = jax.vmap(jax.vmap(toy_pairs, (None, 0)), (0, None))
    same(jax.jit(each_with_each)(XS, np.stack([Y, DY])), plain(XS[:, None], np.stack([Y, DY])))


def test_tensorflow():
    import tensorflow as tf

    def everything(x, y):
        forward = tf.autodiff.ForwardAccumulator([x, y], [tf.constant(DX), tf.constant(DY)])
        with forward, tf.GradientTape() as tape:
            tape.watch([x, y])
            results = toy_pairs(x, y)
        return *results, *tape.gradient(results, [x, y], [tf.constant(U), tf.constant(V)]), *forward.jvp(results)

    for function in (everything, tf.function(everything, autograph=False)):
        same(function(tf.constant(X), tf.constant(Y)), [*plain(X, Y), *GRADIENTS, *plain(DX, DY)])
    same(tf.vectorized_map(lambda x: toy_pairs(x, tf.constant(Y)), tf.constant(XS), warn=False), plain(XS, Y))


@pytest.mark.parametrize("chunks", [(-1, -1), ((2, -1), (3, -1)), ((3, 4), (2, 5))])
def test_dask(chunks):
    import dask.array as da

    x, y = map(da.from_array, (X, Y), chunks)
    results = toy_pairs(x, y)
    assert [result.shape for result in results] == [(4, 5)] * 2
    same(da.compute(*results), plain(X, Y))
    with pytest.raises(TypeError, match=r"toy_undeclared does not take Dask arrays; pass x.compute\(\)"):
        common_framework([x]).apply(Undeclared("float32", 3), x, y)


def one_rank(rank, store):
    import torch.distributed as dist
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    dist.init_process_group("gloo", store=dist.FileStore(store, 2), world_size=2, rank=rank)
    mesh, each = init_device_mesh("cpu", (2,)), [Replicate(), Shard(0), Shard(1)]
    for placements in ((a, b) for a in each for b in each):
        x, y = (
            distribute_tensor(torch.tensor(a), mesh, [p]).requires_grad_()
            for a, p in zip((X, Y), placements, strict=True)
        )
        results = toy_pairs(x, y)
        same([result.full_tensor() for result in results], plain(X, Y))
        cotangents = [distribute_tensor(torch.tensor(a), mesh, results[0].placements) for a in (U, V)]
        same([g.full_tensor() for g in torch.autograd.grad(results, (x, y), cotangents)], GRADIENTS)
    with pytest.raises(TypeError, match="toy_undeclared does not take DTensors"):
        common_framework([x]).apply(Undeclared("float32", 3), x, y)
    dist.destroy_process_group()
    print("rank passed", flush=True)


def test_dtensor(tmp_path):
    from scale.processes import run_python

    status, output = run_python(Path(__file__), tmp_path / "store")
    assert (status, output.count("rank passed")) == (0, 2), output


if __name__ == "__main__":
    torch.multiprocessing.start_processes(one_rank, (sys.argv[1],), nprocs=2, start_method="fork")
