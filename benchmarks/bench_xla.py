"""Reductions under XLA on one CPU: both routes beside JAX's own, and what the device route costs."""

import os
import time

from harness import best_times, heading, record, row, use_threads, wanted

use_threads(1)
if hasattr(os, "sched_setaffinity"):  # XLA takes a thread for each core that it may use
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
import numpy as np  # noqa: E402
import tensorflow as tf  # noqa: E402

import lastbit as lb  # noqa: E402

rng = np.random.default_rng(0)
X = rng.standard_normal(1 << 24, np.float32)
IDS = rng.integers(0, 1024, 1 << 18, np.int32)
SPREAD = X * np.exp2(rng.integers(-120, 120, X.size)).astype(np.float32)


def along(axis):
    return lambda x: lb.sum(x, axis), lambda x: x.sum(axis)


JOBS = {
    "`sum`": (lb.sum, jnp.sum, X),
    "`sum`, bfloat16": (lb.sum, jnp.sum, X.astype(jnp.bfloat16)),
    "`sum`, 1,000 values": (lb.sum, jnp.sum, X[:1000]),
    "`sum`, values from 2⁻¹²⁰ to 2¹²⁰": (lb.sum, jnp.sum, SPREAD),
    "`sum`, rows of 4,096": (*along(1), X.reshape(4096, -1)),
    "`sum`, columns of 4,096": (*along(0), X.reshape(4096, -1)),
    "`sum`, columns of 4": (*along(0), X.reshape(4, -1)),
    "`norm`": (lb.norm, jnp.linalg.norm, X),
    "`var`": (lb.var, jnp.var, X),
    "`std`, columns of 4": (lambda x: lb.std(x, 0), lambda x: x.std(0), X.reshape(4, -1)),
    "`dot`": (lambda xs: lb.dot(*xs), lambda xs: jnp.dot(*xs), np.split(X, 2)),
    "`global_norm`, 128 arrays": (
        lb.global_norm,
        lambda xs: jnp.sqrt(sum(jnp.sum(x * x) for x in xs)),
        np.split(X, 128),
    ),
    "`segment_sum`, rows of 64": (
        lambda x: lb.segment_sum(x, IDS, 1024),
        lambda x: jax.ops.segment_sum(x, IDS, 1024),
        X.reshape(-1, 64),
    ),
}

heading("JAX", ("Job", "JAX's time", "Host route", "Device route", "Its memory", "Its compile time"))
for name, (ours, theirs, data) in JOBS.items():
    if not wanted(f"{name}, host route") and not wanted(f"{name}, device route"):
        continue
    x, start = jax.tree.map(jnp.asarray, data), time.perf_counter()
    device = jax.jit(jax.export.export(jax.jit(ours))(x).call).lower(x).compile()  # an export never calls back
    compiling, size = time.perf_counter() - start, sum(leaf.nbytes for leaf in jax.tree.leaves(x))
    runs = (lambda f=f, x=x: f(x).block_until_ready() for f in (jax.jit(theirs), jax.jit(ours), device))
    peer, *routes = best_times(*runs, rounds=5, calls=1 if size > 1 << 20 else 100)
    for route, seconds in zip(("host", "device"), routes, strict=True):
        record(f"{name}, {route} route", seconds, "JAX", peer)
    cells = [f"{peer * 1e3:.3g} ms", *(f"{seconds / peer:.1f}" for seconds in routes)]
    cells += [f"{device.memory_analysis().temp_size_in_bytes / size:.2f}", f"{compiling:.1f} s"]
    print("|", " | ".join([name, *cells]), "|", flush=True)

heading("TensorFlow: the sum of 2²⁴ float32")
x = tf.constant(X)
unknown = {"input_signature": [tf.TensorSpec([None])]}
for name, total in {
    "Eager": lb.sum,
    "`tf.function`": tf.function(lb.sum),
    "`tf.function`, unknown length": tf.function(lb.sum, **unknown),
    "`jit_compile=True`, unknown length": tf.function(lb.sum, jit_compile=True, **unknown),
}.items():
    row(name, lambda total=total: total(x), "tf.reduce_sum", lambda: tf.reduce_sum(x), rounds=3)
