"""Whole models in reproducible(), beside stock torch. It downloads SmolLM2-135M. Pass "cuda" to time a GPU."""

import resource
import subprocess
import sys
from contextlib import nullcontext

from harness import heading, row, use_threads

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


def compare(name, job, target=None, stock=None, **timing):
    row(name, reproducible()(job), "stock" if stock is None else "stock float32", stock or job, target, **timing)


JOBS = {
    "256 tokens": lambda model: forward(model, tokens(256)),
    "256 tokens, forward and backward": lambda model: training(model, *[tokens(256)] * 2),
    "2,048 tokens": lambda model: forward(model, tokens(2048)),
}


def peak_memory(job, side):
    """Of a whole process, in MB."""
    return int(subprocess.check_output([sys.executable, __file__, "--peak", job, side], stderr=subprocess.DEVNULL))


if "--peak" in sys.argv:
    with reproducible() if sys.argv[-1] == "ours" else nullcontext():
        JOBS[sys.argv[-2]](language_model())()
    sys.exit(print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10))

if DEVICE == "cpu":  # first, since a process starts with its parent's peak
    heading("Peak memory, SmolLM2-135M in float32")
    for name in JOBS:
        ours, stock = (peak_memory(name, side) for side in ("ours", "stock"))
        print(f"| {name} | {ours} MB | stock {stock} MB | {ours / stock:.2f} | 1.50 |", flush=True)

heading("SmolLM2-135M, float32")
model = language_model()
compare("256 tokens", JOBS["256 tokens"](model), 3, rounds=4)
compare("one token, after 64 or more", next_token(model), 2.5, rounds=15)
compare("one token for each of 16 texts", next_token(model, 16))
compare("256 tokens, forward and backward", JOBS["256 tokens, forward and backward"](model), 3.5, rounds=2)
compare("AdamW's step", torch.optim.AdamW(model.parameters(), 0).step, rounds=2)
compare("2,048 tokens", JOBS["2,048 tokens"](model), rounds=1)
compare("initialisation", lambda: hf.LlamaForCausalLM(model.config), rounds=1)

heading("SmolLM2-135M, bfloat16")
narrow = language_model(torch.bfloat16)
for name, make in (("256 tokens", JOBS["256 tokens"]), ("one token", next_token)):
    compare(name, make(narrow), rounds=4)
    compare(name, make(narrow), stock=make(model), rounds=4)

heading("ResNet-50, 4 images of 224 x 224")
resnet, images = (
    hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000)).to(DEVICE),
    torch.randn(4, 3, 224, 224),
)
compare("forward", forward(resnet.eval(), images.to(DEVICE)), rounds=3)
compare("forward and backward", training(resnet.train(), images.to(DEVICE), tokens(4)[0] % 1000), rounds=2)

if DEVICE == "cpu":
    heading("SmolLM2-135M, float32, two threads")
    use_threads(2)
    torch.set_num_threads(2)
    compare("256 tokens", JOBS["256 tokens"](model), rounds=4)
    compare("one token", next_token(model), rounds=15)
    compare("256 tokens, forward and backward", JOBS["256 tokens, forward and backward"](model), rounds=2)
