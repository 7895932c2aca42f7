"""Makes this folder's files of the formats that commit 9bce100 added, and reads them back.

`make()` was run once, with the source of that commit on the path. Never run it with later code: users hold files like
these. Each reader opens its files, goes on from each, and yields the results, which `expected.json` holds as that
commit gave them. State is loaded into objects that were made with the defaults of the day, and must bring its own.
"""

import dataclasses
import json
import pickle
from pathlib import Path

import numpy as np
import torch
from promises.v1.fixtures import AFTER, BEFORE, GRADIENTS, START, digest, keras_steps, torch_digest, torch_steps

import lastbit as lb
import lastbit.torch as lt

HERE = Path(__file__).parent


def save(name, thing):
    (HERE / f"{name}.pickle").write_bytes(pickle.dumps(thing, 4))


def load(name):
    return pickle.loads((HERE / f"{name}.pickle").read_bytes())


def parameters():
    return [torch.nn.Parameter(torch.tensor(START, dtype=x)) for x in (torch.bfloat16, torch.float16, torch.float32)]


class EveryOperation(torch.nn.Module):
    def forward(self, x, ids):
        return (
            *(reduce(x, 1) for reduce in (lb.sum, lb.mean, lb.norm, lb.cumsum)),
            *(function(x, 1) for function in (lb.softmax, lb.log_softmax, lb.logsumexp)),
            lb.var(x, 0, correction=1),
            lb.mean(x, 1, where=x > 0),
            lb.vecdot(x, x),
            lb.matmul(x, x.T),
            lb.segment_sum(x, ids, 4),
            lb.normalize(x.abs()),
            lb.global_norm([x, x[0]]),
            lb.math.exp(x),
            lb.math.pow(x.abs(), x),
            lb.cast(x, "float16", rounding="toward_zero", saturate=True),
            lb.stochastic_cast(x, "bfloat16", 5, offset=9),
            lb.quantize(x, lb.Format(4, 2, specials="fn")),
            *lb.quantize(x, "mxfp8", axis=0, return_parts=True),
            lb.quantize(x, "nvfp4", tensor_scale="auto"),
        )


def graph_inputs():
    return torch.from_numpy(GRADIENTS), torch.tensor([2, 0, 2, 3, 0])


def make_graph():
    program = torch.export.export(EveryOperation(), graph_inputs())
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # paths of the machine that made it
    torch.export.save(program, HERE / "every_operation.pt2")


def read_graph():
    results = torch.export.load(HERE / "every_operation.pt2").module()(*graph_inputs())
    yield "results", [torch_digest(x) for x in results]


class Signum(torch.optim.Optimizer):
    """A class that lastbit does not know."""

    def __init__(self, params, lr=0.01):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for x in group["params"]:
                average = self.state[x].setdefault("average", torch.zeros_like(x))
                average.mul_(0.875).add_(x.grad)
                x.sub_(group["lr"] * average.sign())


def wrapped(kind, **options):
    return lambda weights: lt.low_precision(kind(weights, lr=0.01, **options), seed=3)


OPTIMIZERS = {
    "low_precision AdamW": wrapped(torch.optim.AdamW),
    "low_precision amsgrad": wrapped(torch.optim.Adam, amsgrad=True),
    "low_precision centered RMSprop": wrapped(torch.optim.RMSprop, centered=True, momentum=0.5),
    "low_precision Adamax": wrapped(torch.optim.Adamax),
    "low_precision Rprop": wrapped(torch.optim.Rprop),
    "low_precision unknown class": wrapped(Signum),
    "low_precision float32 state": lambda x: lt.low_precision(torch.optim.RAdam(x), state_dtype=torch.float32),
    "amsgrad": lambda x: lt.Adam(x, 0.01, amsgrad=True, seed=3),
    "centered RMSprop": lambda x: lt.RMSprop(x, 0.01, centered=True, seed=3),
    "Adamax": lambda x: lt.Adamax(x, 0.01, seed=3),
    "8 bits": lambda x: lt.AdamW(x, 0.01, state_dtype="8bit", seed=3),
}


def steps(optimizer, gradients):
    """In the mode, since the bits of torch's own optimizers depend on the processor."""
    with lt.reproducible():
        return torch_steps(optimizer, gradients)


def make_optimizers():
    runs = {name: make(parameters()) for name, make in OPTIMIZERS.items()}
    for optimizer in runs.values():
        steps(optimizer, BEFORE)
    save("optimizers", runs)
    states = {name: (x.param_groups[0]["params"], x.state_dict()) for name, x in runs.items()}
    torch.save(states, HERE / "optimizer_state_dicts.pt")


def read_optimizers():
    for name, optimizer in load("optimizers").items():
        yield name, steps(optimizer, AFTER)
    for name, (weights, state) in torch.load(HERE / "optimizer_state_dicts.pt").items():
        fresh = OPTIMIZERS[name](weights)
        fresh.load_state_dict(state)
        yield f"{name}, state", steps(fresh, AFTER)


def averaged(average, moves):
    for move in moves:
        average.update([x.detach() + torch.from_numpy(move).to(x.dtype) for x in parameters()])
    return torch_digest(*average.averages.values())


def make_averages():
    averages = {
        "default": lt.ExponentialAverage(parameters(), 0.9, seed=3),
        "float32": lt.ExponentialAverage(parameters(), 0.9, dtype=torch.float32),
    }
    for average in averages.values():
        averaged(average, BEFORE)
    save("averages", averages)
    torch.save({name: x.state_dict() for name, x in averages.items()}, HERE / "average_state_dicts.pt")


def read_averages():
    for name, average in load("averages").items():
        yield name, averaged(average, AFTER)
    for name, state in torch.load(HERE / "average_state_dicts.pt").items():
        fresh = lt.ExponentialAverage(parameters())
        fresh.load_state_dict(state)
        yield f"{name}, state", averaged(fresh, AFTER)


def small_model(fault=1.0):
    model = torch.nn.Sequential(torch.nn.Linear(24, 5, bias=False), torch.nn.Tanh(), torch.nn.Linear(5, 24, bias=False))
    model[0].weight.data = torch.tensor(GRADIENTS)
    model[2].weight.data = torch.tensor(GRADIENTS.T * np.float32(fault))
    return model.eval()


MODEL_INPUTS = (torch.tensor(GRADIENTS + START),)


def make_captures():
    capture = lb.capture(small_model(), MODEL_INPUTS)
    capture.save(HERE / "capture.safetensors")
    kernel = lb.check_outputs(lambda x: 3 * x, [START], reference=lambda x: 2 * x)
    save("reports", (capture, lb.compare_models(small_model(1.01), capture, MODEL_INPUTS), kernel))


def read_captures():
    pickled, models, kernel = load("reports")
    yield "activations", [list(pickled.activations), digest(*pickled.activations.values())]
    for name, capture in (("file", HERE / "capture.safetensors"), ("pickle", pickled)):
        reports = [lb.compare_models(small_model(fault), capture, MODEL_INPUTS) for fault in (1.0, 1.01)]
        yield name, [[report.verdict, report.first] for report in reports]
    for report in (models, kernel):
        yield type(report).__name__, [report.verdict, "fail" in str(report), bool(dataclasses.asdict(report))]


def transformations():
    """Their products are exact or stand alone, so that no result depends on whether the CPU fuses them."""
    import optax

    return {
        "adam": optax.adam(2**-4, 0.5, 0.75),
        "amsgrad": optax.amsgrad(2**-4, 0.5, 0.75),
        "centered rmsprop": optax.rmsprop(2**-4, 0.75, eps=2**-4, eps_in_sqrt=False, centered=True),
        "MultiSteps": optax.MultiSteps(optax.sgd(2**-4, 0.5), 4, use_grad_mean=False).gradient_transformation(),
    }


def optax_steps(inner, weights, state, gradients):
    import lastbit.jax

    optimizer = lastbit.jax.low_precision(inner, seed=3)
    state = optimizer.init(weights) if state is None else state
    for gradient in gradients:
        updates, state = optimizer.update(gradient, state, weights)
        weights = lastbit.jax.apply_updates(weights, updates, state.count)
    return weights, state


def make_optax():
    import jax.numpy as jnp

    start = jnp.asarray(START, jnp.bfloat16)
    save("optax", {name: optax_steps(inner, start, None, BEFORE) for name, inner in transformations().items()})


def read_optax():
    import jax

    for name, (weights, state) in load("optax").items():
        yield name, digest(*jax.tree.leaves(optax_steps(transformations()[name], weights, state, AFTER)))


KERAS_OPTIONS = {"amsgrad": {"amsgrad": True}, "accumulating": {"gradient_accumulation_steps": 4}}


def make_keras():
    import keras

    import lastbit.keras

    for name, options in KERAS_OPTIONS.items():
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(6, use_bias=False, dtype="bfloat16")])
        model.weights[0].assign(START.reshape(4, 6))
        model.compile(lastbit.keras.AdamW(0.01, beta_1=0.5, beta_2=0.75, seed=3, **options), "mse")
        keras_steps(model.optimizer, model.weights, BEFORE)
        model.save(HERE / f"{name}.keras")


def read_keras():
    import keras

    import lastbit.keras  # noqa: F401

    for name in KERAS_OPTIONS:
        model = keras.saving.load_model(HERE / f"{name}.keras")
        yield f"{name}, as loaded", digest(*(x.numpy().astype("float64") for x in model.optimizer.variables))
        yield name, keras_steps(model.optimizer, model.weights, AFTER)


GROUPS = {
    "graph": (make_graph, read_graph),
    "optimizers": (make_optimizers, read_optimizers),
    "averages": (make_averages, read_averages),
    "captures": (make_captures, read_captures),
    "optax": (make_optax, read_optax),
    "keras": (make_keras, read_keras),
}


def make():
    for write, _ in GROUPS.values():
        write()
    expected = {group: dict(read()) for group, (_, read) in GROUPS.items()}
    (HERE / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
