"""Makes a trace by running an optimizer."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ..._frameworks.recording import Steps, driver_of
from ..._optimizers.host_optimizer import Optimizer
from .trace import Trace, dtype_for, numbers, step_count


def record(
    optimizer: Any,
    start: Any,
    gradients: Any,
    steps: int | None = None,
    *,
    compile: bool = False,
    group: int | None = None,
) -> Trace:
    """Run a fresh copy of an optimizer from `start`. The optimizer, its state and its variables are left untouched.

    Args:
        optimizer: One of ours, any `torch.optim.Optimizer`, or one from Keras, tf_keras, tf.compat.v1 or optax.
        start: The first values. Their dtype is the run's; a list counts as float32.
        gradients: A row for each step, or one constant gradient.
        steps: The number of steps, for a constant gradient.
        compile: Run another library's step under its compiler: `jax.jit`, XLA or `torch.compile`.
        group: Which of a torch optimizer's parameter groups to take the settings from, if they differ.

    A torch optimizer may have been used, and may wrap another. Its schedulers and hooks are not copied. One that needs
    a closure, as L-BFGS does, gets the linear loss that has the given gradient, and Muon needs a 2-D `start`. One whose
    constructor needs the whole model is refused: run it yourself, and build a `Trace`. XLA cannot compile keras2's
    AMSGrad.

    >>> from lastbit.optim import SGD
    >>> record(SGD(0.5), [0], [[1], [2]]).values.tolist()
    [[-0.5], [-1.5]]
    """
    dtype = dtype_for(None, start, gradients)
    start, gradients = numbers("start", start, dtype), numbers("gradients", gradients, dtype)
    count = step_count(start, steps, gradients=gradients)
    rows = map(np.asarray, np.broadcast_to(gradients, (count, *start.shape)))
    if group is not None and not hasattr(optimizer, "param_groups"):
        raise ValueError(f"a {type(optimizer).__name__} has no parameter groups, as torch's have; leave group out")
    if isinstance(optimizer, Optimizer):
        if compile:
            raise ValueError("lastbit's optimizers have no compiled mode; leave compile=False")
        name, hyperparameters, run = optimizer._name, optimizer.hyperparameters, _run(optimizer, start, rows)
    else:
        driver, options = driver_of(optimizer), {} if group is None else {"group": group}
        name, hyperparameters = driver.describe(optimizer, **options)
        run = driver.run(optimizer, start, rows, compile, **options)
    values, rates = zip(*run, strict=True)
    stated = None if None in rates else rates
    return Trace(name, {"learning_rate": stated, **hyperparameters}, start, gradients, np.stack(values))


def _run(optimizer: Optimizer, start: np.ndarray, gradients: Iterable[np.ndarray]) -> Steps:
    fresh, values = optimizer._fresh_copy(), start.copy()
    for count, gradient in enumerate(gradients):
        rate = fresh.learning_rate = optimizer._rate(count)
        fresh.apply_gradients([(gradient, values)])
        yield values.copy(), rate
