"""The real libraries' optimizers, built from lastbit's names, and each stepped as its own manual says.

Nothing here comes from lastbit.
"""

import numpy as np

FORMS = {
    "sgd": ("sgd", {}),
    "momentum": ("sgd", {"momentum": 0.9}),
    "nesterov": ("sgd", {"momentum": 0.9, "nesterov": True}),
    "adagrad": ("adagrad", {}),
    "rmsprop": ("rmsprop", {}),
    "rmsprop-centered": ("rmsprop", {"centered": True}),
    "rmsprop-momentum": ("rmsprop", {"momentum": 0.9}),
    "rmsprop-centered-momentum": ("rmsprop", {"centered": True, "momentum": 0.9}),
    "adadelta": ("adadelta", {}),
    "adam": ("adam", {}),
    "amsgrad": ("adam", {"amsgrad": True}),
    "adamw": ("adamw", {}),
    "adamax": ("adamax", {}),
    "nadam": ("nadam", {}),
}
_MISSING = {"tf1": ("amsgrad", "adamw", "adamax", "nadam"), "keras2": ("adamw",)}
PAIRS = [
    (dialect, form)
    for dialect in ("tf1", "keras2", "keras3", "torch", "optax")
    for form in FORMS
    if form not in _MISSING.get(dialect, ())
]
_OTHER = {"rho": 0.83, "beta1": 0.45, "beta2": 0.987, "epsilon": 3e-4, "weight_decay": 0.07, "initial_accumulator": 0.3}


def arguments(dialect, name):
    """Which of `_OTHER` the library's optimizer takes."""
    adam = name in ("adam", "adamw", "adamax", "nadam")
    takes = {
        "rho": name in ("rmsprop", "adadelta"),
        "beta1": adam,
        "beta2": adam,
        "epsilon": name != "sgd" and (dialect, name) != ("tf1", "adagrad"),
        "weight_decay": dialect in ("torch", "keras3")
        or (dialect == "optax" and name in ("adadelta", "adamw", "nadam")),
        "initial_accumulator": name == "adagrad" or (dialect, name) == ("optax", "rmsprop"),
    }
    return [key for key, taken in takes.items() if taken]


def settings(dialect, form, other=False):
    """An optimizer's name and arguments: as few as the library needs, or else all of them away from the defaults."""
    name, given = FORMS[form]
    if not other:
        needs_rate = dialect == "optax" or (dialect == "tf1" and name in ("sgd", "adagrad", "rmsprop"))
        return name, {**given, "learning_rate": 0.01} if needs_rate else dict(given)
    given = {**given, **{key: _OTHER[key] for key in arguments(dialect, name)}, "learning_rate": 0.0137}
    return name, {**given, "momentum": 0.71} if "momentum" in given else given


def _renamed(given, **names):
    names = {"initial_accumulator": "initial_accumulator_value", **names}
    return {names.get(key, key): value for key, value in given.items()}


def _member(module, name):
    return next(getattr(module, key) for key in dir(module) if key.lower() == name and key[0].isupper())


def live(dialect, name, parameter=None, **given):
    """The library's own optimizer. torch's needs its parameter at once."""
    if dialect == "torch":
        import torch

        if "beta1" in given:
            given["betas"] = (given.pop("beta1"), given.pop("beta2"))
        given = _renamed(given, learning_rate="lr", epsilon="eps", rho="alpha" if name == "rmsprop" else "rho")
        return _member(torch.optim, name)([torch.zeros(1) if parameter is None else parameter], **given)
    if dialect == "optax":
        import optax

        names = {"rho": "decay", "initial_accumulator": "initial_scale"} if name == "rmsprop" else {}
        name = "amsgrad" if given.pop("amsgrad", False) else name
        name = "nadamw" if name == "nadam" and "weight_decay" in given else name
        return getattr(optax, name)(**_renamed(given, epsilon="eps", beta1="b1", beta2="b2", **names))
    if dialect == "tf1":
        import tensorflow as tf

        name = ("momentum" if "momentum" in given else "gradientdescent") if name == "sgd" else name
        given = _renamed(given, nesterov="use_nesterov", rho="decay" if name == "rmsprop" else "rho")
        return _member(tf.compat.v1.train, f"{name}optimizer")(**given)
    if dialect == "keras3":
        from keras import optimizers
    else:
        from tf_keras.optimizers import legacy as optimizers
    return _member(optimizers, name)(**_renamed(given, beta1="beta_1", beta2="beta_2"))


def problem(length, steps=200, dtype="float32", scale=1.0, seed=0):
    """A start and gradients whose elements span four decades."""
    rng = np.random.default_rng(seed)
    start = rng.normal(size=length) * 10 ** rng.uniform(-3, 0, length)
    gradients = scale * rng.normal(size=(steps, length)) * 10 ** rng.uniform(-3, 1, length)
    return start.astype(dtype), gradients.astype(dtype)


def bits(array):
    array = np.asarray(array)
    return np.where(array != array, 1, array.view(f"u{array.itemsize}"))


def run_live(dialect, name, given, start, gradients):
    """After each step, the values and the library's state tensors."""
    run = {"torch": _run_torch, "optax": _run_optax}.get(dialect, _run_tensorflow)
    return [(np.array(x), [np.array(y) for y in state]) for x, state in run(dialect, name, given, start, gradients)]


def _run_torch(dialect, name, given, start, gradients):
    import torch

    words, dtype = f"i{start.itemsize}", getattr(torch, start.dtype.name)

    def array(x):
        return x.view(getattr(torch, np.dtype(words).name)).numpy().view(start.dtype)

    parameter = torch.tensor(start.view(words)).view(dtype)
    optimizer = live(dialect, name, parameter, **given)
    for gradient in gradients:
        parameter.grad = torch.tensor(gradient.view(words)).view(dtype)
        optimizer.step()
        yield array(parameter), [array(x) for x in optimizer.state[parameter].values() if x is not None and x.ndim]


def _run_optax(dialect, name, given, start, gradients):
    import jax
    import optax

    optimizer, values = live(dialect, name, **given), jax.numpy.array(start)
    state = optimizer.init(values)
    for gradient in gradients:
        updates, state = optimizer.update(jax.numpy.array(gradient), state, values)
        values = optax.apply_updates(values, updates)
        yield values, jax.tree.leaves(state)


def _run_tensorflow(dialect, name, given, start, gradients):
    import keras
    import tensorflow as tf

    optimizer = live(dialect, name, **given)
    variable = keras.Variable(tf.constant(start), dtype=start.dtype.name) if dialect == "keras3" else tf.Variable(start)
    for gradient in gradients:
        optimizer.apply_gradients([(tf.constant(gradient), variable)])
        state = optimizer.variables if dialect == "keras3" else optimizer.variables()
        yield variable.numpy(), [x.numpy() for x in state]


def first_miss(ours, theirs, start, gradients):
    """Where a run of `ours` leaves the library's steps `theirs`, in values or state, or None if it never does."""
    values = start.copy()
    for number, (gradient, (expected, state)) in enumerate(zip(gradients, theirs, strict=True), 1):
        ours.apply_gradients([(gradient, values)])
        slots = [bits(slot).tobytes() for slot in state if slot.shape == start.shape]
        for name, slot in ours.state_dict()["variables"][0]["state"].items():
            if bits(slot).tobytes() not in slots:
                return f"{name} at step {number}"
        if wrong := np.flatnonzero(bits(values) != bits(expected)).tolist():
            return f"{len(wrong)} values from element {wrong[0]} at step {number}"
    return None
