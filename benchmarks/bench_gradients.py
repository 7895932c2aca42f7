"""The gradient checker beside those of PyTorch, JAX and TensorFlow, on a right function."""

from contextlib import suppress

from harness import best_times, heading, row, use_threads, wanted

use_threads(1)

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
import numpy as np  # noqa: E402
import tensorflow as tf  # noqa: E402
import torch  # noqa: E402
from jax.test_util import check_grads  # noqa: E402

import lastbit as lb  # noqa: E402


def values(count, dtype):
    return np.random.default_rng(0).standard_normal((count // 8, 8)).astype(dtype)


def passing(fn, x):
    def job():
        assert lb.check_gradients(fn, (x,))

    return job


def torch_fn(x):
    return x.softmax(-1) * x.tanh()


def jax_fn(x):
    return jax.nn.softmax(x) * jnp.tanh(x)


def tf_fn(x):
    return tf.nn.softmax(x) * tf.tanh(x)


def jax_check(x):
    with suppress(AssertionError):  # its false alarms take as long as its passes
        check_grads(jax_fn, (x,), order=1, modes=["rev"])


def beside_peers():
    heading("Gradient checks")
    for count, target, rounds in ((64, None, 5), (4000, 0.1, 1)):
        x = torch.from_numpy(values(count, "float64")).requires_grad_()
        name, ours = f"torch, {count:,} float64", passing(torch_fn, x)
        row(name, ours, "gradcheck", lambda x=x: torch.autograd.gradcheck(torch_fn, x), target, rounds=rounds)
        row(name, ours, "fast_mode", lambda x=x: torch.autograd.gradcheck(torch_fn, x, fast_mode=True), rounds=5)
    j, t = jnp.asarray(values(64, "float32")), tf.constant(values(64, "float32"))
    row("JAX, 64 float32", passing(jax_fn, j), "check_grads", lambda: jax_check(j), rounds=5)
    row(
        "TensorFlow, 64 float32",
        passing(tf_fn, t),
        "compute_gradient",
        lambda: tf.test.compute_gradient(tf_fn, [t]),
        rounds=3,
    )


def by_size():
    """Targets: 0.3 s for a small case, and 5 s for 200,000 elements."""
    print("\n| torch | Right | Wrong | Right, one dtype only | Wrong, one dtype only |\n|---|---|---|---|---|")
    for count in (64, 200_000):
        for dtype in (torch.float32, torch.bfloat16):
            x, cells = torch.from_numpy(values(count, "float32")).to(dtype), []
            for locked, wrong in ((False, False), (False, True), (True, False), (True, True)):

                def fn(x, dtype=dtype, locked=locked, wrong=wrong):
                    assert not locked or x.dtype == dtype
                    return x.softmax(-1) * (x.detach() if wrong else x).tanh()

                def job(fn=fn, x=x, wrong=wrong):
                    assert lb.check_gradients(fn, (x,)).verdict == ("fail" if wrong else "pass")

                cells.append(f"{best_times(job, rounds=1)[0]:.2f} s")
            print(f"| {count:,} {str(dtype).removeprefix('torch.')} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    beside_peers()
    if wanted("by size"):
        by_size()
