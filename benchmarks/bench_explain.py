"""`explain` on 200 steps of 1000 elements, beside recording those steps once. The target is 5 s for each."""

import numpy as np
from harness import heading, row

from lastbit.optim import Adam, Nadam, Trace, explain, record

rng = np.random.default_rng(0)
start = rng.normal(size=1000).astype(np.float32)
gradients = (rng.normal(size=(200, 1000)) * np.logspace(-4, 0, 1000)).astype(np.float32)


def mislabelled(optimizer, scale=1):
    """A trace whose optimizer has other settings, or other gradients, than it states."""
    run = record(optimizer, start, gradients * np.float32(scale))
    return Trace(run.optimizer, {"learning_rate": 1e-3}, start, gradients, run.values)


torch, keras = (record(Adam(1e-3, dialect=name), start, gradients) for name in ("torch", "keras3"))
noise = rng.uniform(0.5, 2, gradients.shape)
cases = {
    "two dialects": (torch, keras),
    "a port with two unstated changes": (torch, mislabelled(Adam(1e-3, beta2=0.99, epsilon=1e-5))),
    "two runs that no rule fits": (mislabelled(Nadam(1e-3), noise), mislabelled(Nadam(1e-3), 1 / noise)),
}
heading("Explaining optimizers")
for name, traces in cases.items():
    row(name, lambda traces=traces: explain(*traces), "record", lambda: record(Adam(), start, gradients), rounds=1)
