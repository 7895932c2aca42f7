"""Makes the files in this folder, and reads them back.

`python fixtures.py make` was run once, with the source of commit 6e233e1 on the path. Never run it with later code:
users hold files like these. `python fixtures.py GROUP` opens a group's files, goes on from each, and prints the
results, which `expected.json` holds as that commit gave them. Only public names are used, and imports are left as late
as a user might leave them.
"""

import dataclasses
import hashlib
import json
import pickle
import sys
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
START = ((np.arange(24) * 7 % 23 - 11) / 8).astype(np.float32)
GRADIENTS = ((np.arange(5 * 24) * 13 % 31 - 15) / 97).astype(np.float32).reshape(5, 24)
BEFORE, AFTER = GRADIENTS[:2], GRADIENTS[2:]
DIALECTS = ("torch", "tf1", "keras2", "keras3", "optax", "swift")
HOST_OPTIONS = {
    "SGD": {"momentum": 0.9},
    "RMSprop": {"momentum": 0.5, "centered": True},
    **{name: {} for name in ("Adagrad", "Adadelta", "Adam", "AdamW", "Adamax", "Nadam", "GradientDescentOptimizer")},
}
TORCH_OPTIONS = {
    "SGD": {"momentum": 0.9},
    "AdamW": {"amsgrad": True},
    "RMSprop": {"momentum": 0.5, "centered": True},
    **{name: {} for name in ("Adam", "Adagrad", "Adadelta", "Adamax", "NAdam")},
}


def save(name, thing):
    (HERE / f"{name}.pickle").write_bytes(pickle.dumps(thing, 4))


def load(name):
    return pickle.loads((HERE / f"{name}.pickle").read_bytes())


def digest(*arrays):
    """Stands for the dtypes, shapes and bits of NumPy arrays."""
    parts = [(x.dtype.name, x.shape, x.tobytes()) for x in map(np.asarray, arrays)]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def stored_fields(report, *later):
    """A report's fields, less those that its class gained after version 1."""
    return repr(dataclasses.asdict(report, dict_factory=lambda items: {k: v for k, v in items if k not in later}))


def make_numpy():
    import lastbit as lb

    noise = lb.Generator(7, alg="threefry")
    noise.stochastic_cast(START, "int8")
    total = lb.Accumulator().add(GRADIENTS).add(np.float32([2**60, -(2**60)]))
    trace = lb.optim.record(lb.optim.Adam(0.01), START[:3], GRADIENTS[:, :3])
    trace.save(HERE / "trace.json")
    other = lb.optim.record(lb.optim.Adam(0.01, dialect="tf1"), START[:3], GRADIENTS[:, :3])
    save("format", lb.Format(4, 2, specials="fn", name="e4m2"))
    save("generator", (noise, noise.state_dict()))
    save("accumulator", (total, total.state_dict()))
    save("comparison", lb.compare({"w": [START + 1], "b": START}, {"w": [START], "b": START[:2]}))
    save("gradient_report", lb.check_gradients(lambda x: x * x, [START[:3]], grad=lambda g, x: 3 * x * g))
    save("numerical_gradient", lb.numerical_gradient(lambda x: x * x, START[:3]))
    save("trace", trace)
    save("explanation", lb.optim.explain(trace, other))
    runs = {}
    for name, options in HOST_OPTIONS.items():
        for dialect in DIALECTS:
            try:
                optimizer = getattr(lb.optim, name)(0.01, dialect=dialect, **options)
            except (TypeError, ValueError):
                try:
                    optimizer = getattr(lb.optim, name)(0.01, dialect=dialect)
                except (TypeError, ValueError):
                    continue  # the dialect has no such optimizer
                given = {}
            else:
                given = options
            weights = START.copy()
            for gradient in BEFORE:
                optimizer.apply_gradients([(gradient, weights)])
            runs[name, dialect] = optimizer, weights, given, optimizer.state_dict()
    plain, weights = lb.optim.GradientDescentOptimizer(0.01), START.copy()
    plain.apply_gradients([(BEFORE[0], weights)])
    save("optim", {key: run[:2] for key, run in runs.items()} | {("GradientDescentOptimizer", ""): (plain, weights)})
    save("optim_state_dicts", {key: run[1:] for key, run in runs.items()})


def read_numpy():
    # Nothing of lastbit is imported yet.
    names = ("comparison", "gradient_report", "explanation", "trace", "format", "generator", "accumulator", "optim")
    comparison, report, explanation, trace, format_, (noise, position), (total, sums), runs = map(load, names)

    import lastbit as lb

    def go_on(optimizer, weights):
        for gradient in AFTER:
            optimizer.apply_gradients([(gradient, weights)])
        return [repr(optimizer), digest(weights, *optimizer.variables())]

    def resume(fresh, state):
        fresh.load_state_dict(state)
        return fresh

    fields = stored_fields(report, "part", "output_part")
    yield "gradient_report", [isinstance(report, lb.GradientReport), bool(report), fields]
    fields = stored_fields(comparison, "notes", "_doubts", "leaves", "suggestions")
    yield "comparison", [isinstance(comparison, type(lb.compare(1, 1))), bool(comparison), fields]
    numerical = load("numerical_gradient")
    yield "numerical_gradient", [type(numerical).__name__, digest(numerical.gradient, numerical.error)]
    yield "printed reports", [len(report.failures), "w" in str(comparison), "fail" in str(report)]
    yield "explanation", [isinstance(explanation, lb.optim.Explanation), explanation.to_dict()]
    for name, run in (("trace", trace), ("trace.json", lb.optim.Trace.load(HERE / "trace.json"))):
        yield name, [repr(run), digest(run.start, run.gradients, run.values), lb.optim.explain(run).matches]
    yield "format", [format_ == lb.Format(4, 2, specials="fn"), format_.name, digest(lb.quantize(GRADIENTS, format_))]
    for name, source in (("generator", noise), ("generator state", resume(lb.Generator(0), position))):
        yield name, [digest(source.stochastic_cast(GRADIENTS, "bfloat16")), source.state_dict()]
    for name, partial in (("accumulator", total), ("accumulator state", resume(lb.Accumulator(), sums))):
        yield name, [digest(partial.add(START).result("float64"), partial.mean()), partial.count]
    for (name, dialect), (optimizer, weights) in runs.items():
        yield f"{name} {dialect}", [type(optimizer) is getattr(lb.optim, name), *go_on(optimizer, weights)]
    for (name, dialect), (weights, options, state) in load("optim_state_dicts").items():
        fresh = getattr(lb.optim, name)(0.01, dialect=dialect, **options)
        yield f"{name} {dialect} state", go_on(resume(fresh, state), weights)


def torch_steps(optimizer, gradients):
    import torch

    parameters = optimizer.param_groups[0]["params"]
    for gradient in gradients:
        for x in parameters:
            x.grad = torch.from_numpy(gradient).to(x.dtype)
        optimizer.step()
    optimizer.zero_grad()
    state = [value for x in parameters for _, value in sorted(optimizer.state[x].items())]
    return torch_digest(*parameters, *state)


def torch_digest(*tensors):
    import torch

    arrays = [x.detach().contiguous().reshape(-1).view(torch.uint8).numpy() for x in tensors]
    return digest(np.array([f"{x.dtype} {tuple(x.shape)}" for x in tensors], "S"), *arrays)


def make_torch():
    import torch

    import lastbit as lb
    import lastbit.torch

    runs, states = {}, {}
    for name, options in TORCH_OPTIONS.items():
        parameters = [torch.nn.Parameter(torch.tensor(START, dtype=dtype)) for dtype in (torch.bfloat16, torch.float32)]
        runs[name] = getattr(lastbit.torch, name)(parameters, lr=0.01, seed=3, **options)
        torch_steps(runs[name], BEFORE)
        states[name] = parameters, runs[name].state_dict()
    save("torch", runs)
    torch.save(states, HERE / "torch_state_dicts.pt")

    class EveryOperation(torch.nn.Module):
        def forward(self, x, noise):
            return (
                *(reduce(x, 1) for reduce in (lb.sum, lb.mean, lb.norm, lb.cumsum)),
                lb.var(x, 0, correction=1),
                lb.std(x, dtype="float64", keepdims=True),
                lb.vecdot(x, x),
                lb.dot(x[0], x[1]),
                lb.normalize(x.abs()),
                lb.global_norm([x, x[0]]),
                lb.cast(x, "float16", rounding="toward_zero", saturate=True),
                lb.stochastic_cast(x, "bfloat16", 5, offset=9),
                lb.stochastic_cast(x, "bfloat16", 5, alg="threefry"),
                lb.quantize(x, lb.Format(4, 2, specials="fn")),
                lb.quantize(x, "tf32", rounding="stochastic", random_bits=4, noise=noise),
                lb.quantize(x, "mxfp4", rounding="stochastic", seed=1),
                *lb.quantize(x, "mxfp8", axis=0, return_parts=True),
                lb.quantize(x, "nvfp4", tensor_scale=0.5),
                *lb.quantize(x, "nvfp4", return_parts=True),
            )

    program = torch.export.export(EveryOperation(), graph_inputs())
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # paths of the machine that made it
    torch.export.save(program, HERE / "every_operation.pt2")


def graph_inputs():
    import torch

    return torch.from_numpy(GRADIENTS), torch.arange(24, dtype=torch.int32) % 16


def read_torch():
    runs = load("torch")

    import torch

    import lastbit.torch

    results = torch.export.load(HERE / "every_operation.pt2").module()(*graph_inputs())
    yield "exported graph", [torch_digest(x) for x in results]
    for name, optimizer in runs.items():
        yield name, [type(optimizer) is getattr(lastbit.torch, name), torch_steps(optimizer, AFTER)]
    for name, (parameters, state) in torch.load(HERE / "torch_state_dicts.pt").items():
        fresh = getattr(lastbit.torch, name)(parameters)
        fresh.load_state_dict(state)
        yield f"{name} state", torch_steps(fresh, AFTER)


def jax_steps(weights, state, gradients):
    import optax

    import lastbit.jax

    # Powers of two, so that no product rounds, and so none depends on whether the CPU fuses it.
    optimizer = lastbit.jax.low_precision(optax.sgd(2**-4, momentum=0.5), seed=3)
    state = optimizer.init(weights) if state is None else state
    for gradient in gradients:
        updates, state = optimizer.update(gradient, state, weights)
        weights = lastbit.jax.apply_updates(weights, updates, state.count)
    return weights, state


def make_jax():
    import jax.numpy as jnp

    save("low_precision_state", jax_steps(jnp.asarray(START, jnp.bfloat16), None, BEFORE))


def read_jax():
    weights, state = load("low_precision_state")

    import jax

    import lastbit.jax

    yield "type", type(state) is lastbit.jax.LowPrecisionState
    yield "steps", digest(*jax.tree.leaves(jax_steps(weights, state, AFTER)))


def keras_steps(optimizer, variables, gradients):
    import keras

    for gradient in gradients:
        optimizer.apply([keras.ops.cast(gradient.reshape(x.shape), x.dtype) for x in variables], variables)
    return digest(*(x.numpy() for x in (*variables, *optimizer.variables)))


def make_keras():
    import keras

    import lastbit.keras

    optimizers = {"AdamW": lastbit.keras.AdamW(0.01, seed=3), "SGD": lastbit.keras.SGD(0.01, momentum=0.5, seed=3)}
    for name, optimizer in optimizers.items():
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(6, use_bias=False, dtype="bfloat16")])
        model.weights[0].assign(START.reshape(4, 6))
        model.compile(optimizer, "mse")
        keras_steps(optimizer, model.weights, BEFORE)
        model.save(HERE / f"{name}.keras")
    save("keras", optimizers)


def read_keras():
    import keras

    import lastbit.keras

    for name, optimizer in load("keras").items():
        model = keras.saving.load_model(HERE / f"{name}.keras")
        kinds = [type(x) is getattr(lastbit.keras, name) for x in (optimizer, model.optimizer)]
        yield f"{name}.keras", [*kinds, keras_steps(model.optimizer, model.weights, AFTER)]
        # Keras pickles an optimizer's settings and count of steps, but not its moments.
        yield name, [optimizer.seed, keras_steps(optimizer, [keras.Variable(START, dtype="bfloat16")], AFTER)]


GROUPS = {
    "numpy": (make_numpy, read_numpy),
    "torch": (make_torch, read_torch),
    "jax": (make_jax, read_jax),
    "keras": (make_keras, read_keras),
}

if __name__ == "__main__":
    if sys.argv[1] == "make":
        for make, _ in GROUPS.values():
            make()
        expected = {group: dict(read()) for group, (_, read) in GROUPS.items()}
        (HERE / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    else:
        print(json.dumps(dict(GROUPS[sys.argv[1]][1]())))
