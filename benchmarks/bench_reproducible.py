"""Whole models in reproducible(), beside stock torch. It downloads SmolLM2-135M. Pass "cuda" to time a GPU.

Other arguments choose the tables whose functions they name.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from functools import partial

from harness import heading, measured_row, row, use_threads

use_threads(1)

import torch  # noqa: E402
import transformers as hf  # noqa: E402

from lastbit.torch import reproducible  # noqa: E402

DEVICE = "cuda" if "cuda" in sys.argv else "cpu"
hf.logging.set_verbosity_error()
hf.logging.disable_progress_bar()
torch.manual_seed(0)


def language_model(dtype=torch.float32):
    return hf.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=dtype).to(DEVICE)


def tokens(count, batch=1):
    return torch.randint(40_000, (batch, count), device=DEVICE)


def forward(model, inputs):
    return torch.no_grad()(lambda: model(inputs).logits[0, 0].sum().item())


def next_token(model, batch=1):
    with torch.no_grad():
        cache, ids = model(tokens(64, batch)).past_key_values, tokens(1, batch)
    return torch.no_grad()(lambda: model(ids, past_key_values=cache).logits[0, 0, 0].item())


def training(model, inputs, labels):
    def step():
        model.zero_grad()
        model(inputs, labels=labels).loss.backward()
        next(model.parameters()).grad.view(-1)[0].item()

    return step


def compare(name, job, target=None, **timing):
    row(name, reproducible()(job), "stock torch", job, target, **timing)


JOBS = {
    "256 tokens": lambda model: forward(model, tokens(256)),
    "256 tokens, forward and backward": lambda model: training(model, *[tokens(256)] * 2),
    "2,048 tokens": lambda model: forward(model, tokens(2048)),
}


def peak_memory(job):
    """Of a whole process, in MB, with the allocator's usual settings. The mode's comes first."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")}
    commands = ([sys.executable, __file__, "--peak", job, side] for side in ("ours", "stock"))
    return [int(subprocess.check_output(command, env=environment)) for command in commands]


def memory():
    """It must come first, since a process starts with its parent's peak."""
    heading("Peak memory, SmolLM2-135M in float32")
    for name in JOBS:
        measured_row(name, "stock torch", partial(peak_memory, name), 1.5, "MB")


def float32():
    heading("SmolLM2-135M, one thread, float32")
    model = language_model()
    compare("256 tokens", JOBS["256 tokens"](model), rounds=3)
    compare("one token, after 64 or more", next_token(model), 1.25, rounds=15)
    compare("one token for each of 16 texts", next_token(model, 16))
    compare("256 tokens, forward and backward", JOBS["256 tokens, forward and backward"](model), rounds=2)
    compare("AdamW's step", torch.optim.AdamW(model.parameters(), 0).step, rounds=2)
    compare("2,048 tokens", JOBS["2,048 tokens"](model), rounds=1)
    compare("initialisation", lambda: hf.LlamaForCausalLM(model.config), rounds=1)


def bfloat16():
    heading("SmolLM2-135M, bfloat16")
    model = language_model(torch.bfloat16)
    compare("256 tokens", JOBS["256 tokens"](model), 1.8, rounds=4)
    compare("256 tokens, forward and backward", JOBS["256 tokens, forward and backward"](model), 1.8, rounds=2)
    compare("one token", next_token(model), 1.25, rounds=15)


def resnet():
    heading("ResNet-50, 4 images of 224 x 224")
    for dtype, target in ((torch.float32, None), (torch.bfloat16, 2.5)):
        model = hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000)).to(DEVICE, dtype)
        images, labels = torch.randn(4, 3, 224, 224).to(DEVICE, dtype), tokens(4)[0] % 1000
        compare(f"{dtype}, forward", forward(model.eval(), images), target, rounds=3)
        compare(f"{dtype}, forward and backward", training(model.train(), images, labels), target, rounds=2)


def tiny():
    heading("A transformer layer of width 64, 4 texts of 16 tokens; ten steps")
    for dtype in (torch.float32, torch.bfloat16):
        for name, dropout, stepping in (("forward and backward", 0, False), ("with dropout and AdamW", 0.1, True)):
            layer = torch.nn.TransformerEncoderLayer(64, 4, 128, dropout, batch_first=True).to(DEVICE, dtype)
            x, optimizer = torch.randn(4, 16, 64).to(DEVICE, dtype), torch.optim.AdamW(layer.parameters())

            def steps(layer=layer, x=x, optimizer=optimizer, stepping=stepping):
                for _ in range(10):
                    optimizer.zero_grad()
                    layer(x).square().mean().backward()
                    if stepping:
                        optimizer.step()

            compare(f"{dtype}, {name}", steps, 2.5, rounds=15)


def first_step():
    """In seconds, in a process that has imported everything."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    model, ids = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=256, **sizes)), tokens(16, 4) % 256
    optimizer, start = torch.optim.AdamW(model.parameters()), time.process_time()
    with reproducible():
        training(model, ids, ids)()
        optimizer.step()
    return time.process_time() - start


def first_steps():
    """With an empty cache of kernels, and then with what that left."""
    with tempfile.TemporaryDirectory() as cache:
        command, environment = [sys.executable, __file__, "--first"], os.environ | {"NUMBA_CACHE_DIR": cache}
        return [float(subprocess.check_output(command, env=environment)) for _ in range(2)]


def compiling():
    heading("Compiling")
    measured_row("A small Llama's first training step", "with cached kernels", first_steps)


def threads():
    heading("SmolLM2-135M, float32, two threads")
    model = language_model()
    use_threads(2)
    torch.set_num_threads(2)
    compare("256 tokens", JOBS["256 tokens"](model), rounds=4)
    compare("one token", next_token(model), rounds=15)
    compare("256 tokens, forward and backward", JOBS["256 tokens, forward and backward"](model), rounds=2)


if "--first" in sys.argv:
    sys.exit(print(first_step()))
if "--peak" in sys.argv:
    with reproducible() if sys.argv[-1] == "ours" else nullcontext():
        JOBS[sys.argv[-2]](language_model())()
    sys.exit(print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10))

TABLES = [float32, bfloat16, resnet, tiny]
if DEVICE == "cpu":
    TABLES = [memory, *TABLES, compiling, threads]
for table in [table for table in TABLES if table.__name__ in sys.argv] or TABLES:
    table()
