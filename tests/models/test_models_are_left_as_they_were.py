import copy
import random
import threading

import flax.linen as linen
import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
import torch
from flax import nnx
from models.case import seeded
from torch import nn

import lastbit as lb

X = np.random.default_rng(0).normal(size=(8, 6)).astype(np.float32)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Dropout(0.5))
        self.calls, self.history, self.total, self.generator = 0, [], torch.zeros(6), torch.Generator()

    def forward(self, x):
        self.calls += 1
        self.history.append(x)
        self.total += x[0]
        return self.net(x) + torch.rand(6, generator=self.generator) + np.random.rand() + random.random()


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: lambda x, held=[model]: held[0](x)])
def test_a_torch_module_in_training_mode(wrap):
    model, x = seeded(Counting).train(), torch.tensor(X, requires_grad=True)
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    before, buffers = copy.deepcopy(model), list(model.buffers())
    generators = torch.get_rng_state(), np.random.get_state()[1].copy(), np.random.get_state()[2], random.getstate()
    with pytest.warns(RuntimeWarning, match="is in training mode") as caught:
        report = lb.compare_models(wrap(model), before, (x,))
    assert {warning.filename for warning in caught} == {__file__}
    assert report, report
    assert "In actual, it ran in training mode." in report.notes
    assert lb.fingerprint(model) == lb.fingerprint(before)
    assert all(old is new for old, new in zip(buffers, model.buffers(), strict=True))
    assert all(weight.grad.eq(1).all() for weight in model.parameters())
    assert (model.calls, model.history, model.total.any(), model.training) == (0, [], False, True)
    assert model.generator.get_state().equal(torch.Generator().get_state())
    assert not any(module._forward_hooks for module in model.modules())
    assert not nn.modules.module._global_forward_pre_hooks
    assert x.grad is None and np.array_equal(x.detach(), X)
    assert torch.get_rng_state().equal(generators[0]) and random.getstate() == generators[3]
    assert np.array_equal(np.random.get_state()[1], generators[1]) and np.random.get_state()[2] == generators[2]


def test_a_keras_model_in_training_mode():
    layers = keras.layers
    model = keras.Sequential(
        [keras.Input((6,)), layers.Dense(6, "relu"), layers.BatchNormalization(), layers.Dropout(0.5)]
    )
    before, call = [np.array(x) for x in model.variables], keras.Operation.__call__
    with pytest.warns(RuntimeWarning, match="training mode"):
        assert lb.compare_models(lambda x: model(x, training=True), lambda x: model(x, training=True), (X,))
    assert all(np.array_equal(old, new) for old, new in zip(before, model.variables, strict=True))
    assert keras.Operation.__call__ is call and model.layers[0].activation is keras.activations.relu


def test_an_nnx_module_in_training_mode():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.BatchNorm(6, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    call = nnx.Dropout.__call__
    with pytest.warns(RuntimeWarning, match=r"training mode \(layers.0, layers.1\)"):
        assert lb.compare_models(model, model, (X,))
    assert not model.layers[0].mean[...].any() and model.layers[1].rngs.count[...] == 0
    assert nnx.Dropout.__call__ is call


def test_a_bound_linen_module_in_training_mode():
    class Net(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.Dropout(0.5, deterministic=False)(linen.BatchNorm(False, use_bias=False, use_scale=False)(x))

    def bound():
        statistics = {"batch_stats": {"BatchNorm_0": {"mean": jnp.zeros(6), "var": jnp.ones(6)}}}
        return Net().bind(statistics, rngs={"dropout": jax.random.key(0)}, mutable=["batch_stats"])

    model = bound()
    with pytest.warns(RuntimeWarning, match="training mode"):
        assert lb.compare_models(model, bound(), (X,))
    assert not model.variables["batch_stats"]["BatchNorm_0"]["mean"].any()
    assert np.array_equal(model(X), bound()(X))


def test_a_cache_among_the_inputs():
    class Cache:
        def __init__(self):
            self.rows = [torch.ones(6)]

    def model(x, cache):
        cache.rows.append(x[0])
        return torch.stack(cache.rows)

    cache = Cache()
    assert lb.compare_models(model, model, (torch.tensor(X), cache))
    assert len(cache.rows) == 1


def test_a_model_that_raises_keeps_no_hook():
    model = seeded(lambda: nn.Sequential(nn.Linear(6, 4), nn.Linear(5, 4)))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        lb.capture(model, (X,))
    assert not any(module._forward_hooks for module in model.modules())
    assert torch.is_grad_enabled() and not jax.config.jax_disable_jit


def test_another_thread_is_neither_seen_nor_moved():
    other, results = seeded(lambda: nn.Sequential(nn.Linear(6, 6))), []

    def elsewhere():
        results.append(lb.tap("elsewhere", other(torch.tensor(X))))

    def model(x):
        thread = threading.Thread(target=elsewhere)
        thread.start()
        thread.join()
        return lb.tap("here", 2 * x)

    assert list(lb.capture(model, (X,)).activations) == ["here", "output"]
    assert all(result.equal(results[-1]) for result in results)


def test_a_tap_adds_nothing_to_a_graph():
    tap, x = lb.tap, torch.ones(3)
    assert tap("x", x) is x
    assert str(jax.make_jaxpr(lambda x: tap("x", x * 2))(X)) == str(jax.make_jaxpr(lambda x: x * 2)(X))
    graphs = []
    compiled = torch.compile(lambda x: tap("x", x * 2), fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    assert compiled(x).equal(2 * x)
    assert [node.op for node in graphs[0].graph.nodes] == ["placeholder", "call_function", "output"]
    assert list(lb.capture(compiled, (x,)).activations) == ["x", "output"]
    assert len(graphs) <= 2  # once more without gradients, and never with a hook inside
