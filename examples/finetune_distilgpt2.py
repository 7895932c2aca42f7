"""Fine-tunes distilgpt2 with Hugging Face's Trainer in float32, plain bfloat16, and bfloat16 with lastbit.

    pip install ".[torch]" transformers accelerate matplotlib
    python examples/finetune_distilgpt2.py --plot losses.png

The text is the language reference that ships with Python. All three runs start from the same bfloat16 values and see
the same batches, once each and without dropout, so a training loss is also a loss on unseen text.
"""

import argparse
import statistics
import tempfile
import time
from pydoc_data.topics import topics

import torch
from matplotlib.figure import Figure
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

import lastbit.torch

MODEL = "distilbert/distilgpt2"
RUNS = {
    "float32": (torch.float32, torch.optim.AdamW),
    "bfloat16": (torch.bfloat16, torch.optim.AdamW),
    "bfloat16, lastbit": (torch.bfloat16, lastbit.torch.AdamW),
}


class WideProducts(TorchDispatchMode):
    """Most CPUs multiply bfloat16 matrices very slowly. This sums in float32 and rounds once, as a GPU does."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm):
            return operation(*(x.float() for x in args), **kwargs or {}).to(args[0].dtype)
        return operation(*args, **kwargs or {})


class CpuTrainer(Trainer):
    def training_step(self, *args, **kwargs):
        with WideProducts():
            return super().training_step(*args, **kwargs)


class StepTimer(TrainerCallback):
    """Times the optimizer's step alone, in CPU seconds."""

    def __init__(self):
        self.seconds = []

    def on_pre_optimizer_step(self, *args, **kwargs):
        self.start = time.process_time()

    def on_optimizer_step(self, *args, **kwargs):
        self.seconds.append(time.process_time() - self.start)


def passages(length):
    text = " ".join(" ".join(topics.values()).split())
    sentences = ". ".join(dict.fromkeys(text.split(". ")))  # topics repeat each other
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(sentences, verbose=False).input_ids)
    return [{"input_ids": row, "labels": row} for row in tokens.unfold(0, length, length)]


def finetune(dtype, optimizer_class, data, options):
    """The loss of each step, the bytes of optimizer state, and the median time of the optimizer's step."""
    settings = {"attn_implementation": "eager", "attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16, **settings).to(dtype)
    optimizer = optimizer_class(model.parameters(), lr=options.lr, fused=True)
    timer = StepTimer()
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=options.steps,
            per_device_train_batch_size=options.batch,
            lr_scheduler_type="constant",
            max_grad_norm=0,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            use_cpu=True,
        )
        trainer = CpuTrainer(model, arguments, train_dataset=data, optimizers=(optimizer, None), callbacks=[timer])
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    size = sum(x.nbytes for state in optimizer.state.values() for x in state.values())
    return losses, size, statistics.median(timer.seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--length", type=int, default=32, help="tokens in a passage")
    parser.add_argument("--lr", type=float, default=2e-5)
    parser.add_argument("--plot", default="losses.png")
    options = parser.parse_args()

    data, window = passages(options.length), max(1, options.steps // 4)
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    print(f"| Run | Loss, last {window} steps | Optimizer state | Optimizer step |\n|---|---|---|---|")
    for (name, run), style in zip(RUNS.items(), ("-", "-", "--"), strict=True):
        losses, size, seconds = finetune(*run, data, options)
        means = torch.tensor(losses).unfold(0, window, 1).mean(1)
        print(f"| {name} | {means[-1]:.3f} | {size / 1e6:.0f} MB | {seconds * 1e3:.0f} ms |", flush=True)
        axes.plot(range(window, len(losses) + 1), means, style, label=name)
    axes.set(title=f"distilgpt2, AdamW, learning rate {options.lr:g}", xlabel="step")
    axes.set_ylabel(f"loss, mean of the last {window} steps")
    axes.legend(frameon=False)
    figure.savefig(options.plot, dpi=110)


if __name__ == "__main__":
    main()
