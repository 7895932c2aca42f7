"""The time and memory of `compare_models` on real weights, beside the models' forward passes and activations."""

import runpy
import tempfile
import time
import tracemalloc
from functools import partial
from pathlib import Path

from harness import use_threads

use_threads(1)

import jax  # noqa: E402
import onnxruntime as ort  # noqa: E402
import tensorflow as tf  # noqa: E402
import torch  # noqa: E402

import lastbit as lb  # noqa: E402

EXAMPLES = Path(__file__).parents[1] / "examples"
JOBS = {
    "distilgpt2, 128 tokens": ("port_distilgpt2_to_jax.py", "float32", None),
    "The same, isolated": ("port_distilgpt2_to_jax.py", "float32", True),
    "The same, in bfloat16": ("port_distilgpt2_to_jax.py", "bfloat16", None),
    "ResNet-50, one image": ("port_resnet50_to_keras.py", "float32", None),
}


def activation_bytes(model, inputs):
    arrays = lb.capture(model, inputs).activations.values()
    return sum({x.ctypes.data: x.nbytes for x in arrays}.values())


def cpu_time(job):
    """Of all threads, since JAX's can't be capped."""
    start = time.process_time()
    job()
    return time.process_time() - start


def peak_bytes(job):
    """What NumPy and Python allocate, which is all that lastbit does. A model's own work space is not counted."""
    tracemalloc.start()
    job()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def measure_port(name, example, dtype, isolate):
    original, make_port, inputs = runpy.run_path(str(EXAMPLES / example))["load"](dtype)
    port, tensors = make_port(), [torch.from_numpy(x) for x in inputs]
    forward = torch.no_grad()(lambda: original(*tensors)), lambda: jax.block_until_ready(port(*inputs))
    measure(name, port, original, inputs, forward, isolate=isolate)


def measure_graphs(folder):
    example = runpy.run_path(str(EXAMPLES / "port_minilm_to_onnx.py"))
    original, public, inputs = example["load"]()
    feeds = {name: x.numpy() for name, x in inputs.items()}
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    for form, path in example["forms"](original, public, inputs, folder).items():
        session, precision = ort.InferenceSession(path, options), example["PRECISIONS"][form]
        forward = torch.no_grad()(lambda: original(**inputs)), partial(session.run, None, feeds)
        measure(f"MiniLM's {form}, 2 x 128 tokens", session, original, inputs, forward, precision=precision)
        if form == "public port":
            measure("The same, by its path", path, original, inputs, forward)
            measure("The same, isolated", session, original, inputs, forward, isolate=True)


def measure(name, port, original, inputs, forward, **options):
    def compare():
        assert lb.compare_models(port, original, inputs, **options)

    ours, *passes = map(min, zip(*([cpu_time(job) for job in (compare, *forward)] for _ in range(5)), strict=True))
    size, peak = sum(activation_bytes(model, inputs) for model in (original, port)), peak_bytes(compare)
    times = " | ".join(f"{seconds:.2f} s" for seconds in (*passes, ours))
    memory = f"{size / 1e6:.0f} MB | {peak / 1e6:.0f} MB | {peak / size:.2f}"
    print(f"| {name} | {times} | {2 * ours / sum(passes):.1f} | {memory} |", flush=True)


if __name__ == "__main__":
    tf.config.threading.set_intra_op_parallelism_threads(1)
    print("\n### compare_models. The target is at most about 15 forward passes, of the two models' mean.\n")
    print("| Model | Original | Port | compare_models | In passes | Activations of both | Peak memory | Ratio |")
    print("|---" * 8 + "|")
    for name, job in JOBS.items():
        measure_port(name, *job)
    with tempfile.TemporaryDirectory() as folder:
        measure_graphs(Path(folder))
