"""The real libraries' optimizers, built from lastbit's names, and a comparison with lastbit's at every step.

Run this file to print the table of dtypes in docs/optimizers.md.
"""

import itertools
from collections import defaultdict

import numpy as np

from lastbit import optim
from lastbit._arithmetic.optimizers.dialects import DIALECTS
from lastbit._frameworks.recording import driver_of

CLASSES = {name.lower(): getattr(optim, name) for name in optim.__all__}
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
PAIRS = [
    (dialect, form)
    for dialect in ("tf1", "keras2", "keras3", "torch", "optax")
    for form, (name, options) in FORMS.items()
    if name in DIALECTS[dialect] and set(options) <= set(DIALECTS[dialect][name].defaults)
]
_OTHER = {"rho": 0.83, "beta1": 0.45, "beta2": 0.987, "epsilon": 3e-4, "weight_decay": 0.07, "initial_accumulator": 0.3}


def settings(dialect, form, other=False):
    """An optimizer's name and arguments: as few as the library needs, or else all of them away from the defaults."""
    name, given = FORMS[form]
    rule = DIALECTS[dialect][name]
    if not other:
        return name, given if rule.learning_rate else {**given, "learning_rate": 0.01}
    given = {**given, **{key: value for key, value in _OTHER.items() if key in rule.defaults}, "learning_rate": 0.0137}
    if name == "rmsprop" and dialect != "optax":
        del given["initial_accumulator"]
    return name, {**given, "momentum": 0.71} if "momentum" in given else given


def _renamed(given, **names):
    names = {"initial_accumulator": "initial_accumulator_value", **names}
    return {names.get(key, key): value for key, value in given.items()}


def _member(module, name):
    return next(getattr(module, key) for key in dir(module) if key.lower() == name and key[0].isupper())


def live(dialect, name, **given):
    """The library's own optimizer."""
    if dialect == "torch":
        import torch

        if "beta1" in given:
            given["betas"] = (given.pop("beta1"), given.pop("beta2"))
        given = _renamed(given, learning_rate="lr", epsilon="eps", rho="alpha" if name == "rmsprop" else "rho")
        return _member(torch.optim, name)([torch.zeros(1, requires_grad=True)], **given)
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


def run_live(optimizer, start, gradients):
    return list(driver_of(optimizer).run(optimizer, start, gradients, False))


def first_miss(ours, theirs, start, gradients):
    """Where a run of `ours` leaves the library's steps `theirs`, in values or state, or None if it never does."""
    values = start.copy()
    for number, (gradient, step) in enumerate(zip(gradients, theirs, strict=True), 1):
        ours.apply_gradients([(gradient, values)])
        slots = [bits(slot).tobytes() for slot in step.state if slot.shape == start.shape]
        for name, slot in ours.state_dict()["variables"][0]["state"].items():
            if bits(slot).tobytes() not in slots:
                return f"{name} at step {number}"
        if wrong := np.flatnonzero(bits(values) != bits(step.values)).tolist():
            return f"{len(wrong)} values from element {wrong[0]} at step {number}"
    return None


def _print_table(dtypes=("float16", "bfloat16", "float64"), steps=20, length=1003):
    import jax

    for dtype in dtypes:
        misses = defaultdict(list)
        for (dialect, form), other in itertools.product(PAIRS, (False, True)):
            name, given = settings(dialect, form, other)
            if dtype == "float16" and "epsilon" in DIALECTS[dialect][name].defaults:
                given = {"epsilon": 1e-4, **given}
            start, gradients = problem(length, steps, dtype)
            with jax.enable_x64(dtype == "float64"):
                try:
                    theirs = run_live(live(dialect, name, **given), start, gradients)
                except Exception as error:
                    misses[dialect, form].append(f"the library raises {type(error).__name__}")
                    continue
            for native in (False, True) if dtype == "float64" else (False,):
                miss = first_miss(CLASSES[name](dialect=dialect, native=native, **given), theirs, start, gradients)
                if miss is None:
                    break
                misses[dialect, form].append(f"{'other' if other else 'default'}{' native' * native}: {miss}")
        print(f"{dtype}, length {length}: {len(PAIRS) - len(misses)} of {len(PAIRS)} pairs are equal", flush=True)
        for pair, found in misses.items():
            print("   ", *pair, "; ".join(found), flush=True)


if __name__ == "__main__":
    _print_table()
    _print_table(("float16", "bfloat16"), length=1024)
