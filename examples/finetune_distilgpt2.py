"""Fine-tunes distilgpt2 with Hugging Face's Trainer in float32, plain bfloat16, and bfloat16 with lastbit.

    pip install ".[torch]" transformers accelerate matplotlib
    python examples/finetune_distilgpt2.py --plot losses.png
    python examples/finetune_distilgpt2.py --optimizer Muon --steps 60

The text is the language reference that ships with Python. All the runs start from the same bfloat16 values and see
the same batches, once each and without dropout, so a training loss is also a loss on unseen text.
"""

import argparse
import statistics
import tempfile
import time
from functools import partial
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


def muon(model, arguments):
    """Muon takes only matrices, so this trains those of the layers, and leaves the rest as they are."""
    for name, weights in model.named_parameters():
        weights.requires_grad_(weights.ndim == 2 and ".h." in name)
    matrices = [weights for weights in model.parameters() if weights.requires_grad]
    return torch.optim.Muon(matrices, arguments.learning_rate, adjust_lr_fn="match_rms_adamw")


# Each run's dtype, and what makes its optimizer. Given None, Trainer makes torch's fused AdamW.
RUNS = {
    "AdamW": {
        "float32": (torch.float32, lambda model, arguments: None),
        "bfloat16": (torch.bfloat16, lambda model, arguments: None),
        "bfloat16, lastbit": (torch.bfloat16, lastbit.torch.trainer_optimizer),
        "bfloat16, lastbit, 8-bit state": (
            torch.bfloat16,
            partial(lastbit.torch.trainer_optimizer, state_dtype="8bit"),
        ),
    },
    "Muon": {
        "float32": (torch.float32, muon),
        "bfloat16": (torch.bfloat16, muon),
        "bfloat16, lastbit": (torch.bfloat16, lambda *given: lastbit.torch.low_precision(muon(*given))),
    },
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


def finetune(dtype, make_optimizer, data, options):
    """The loss of each step, the bytes of optimizer state, and the median time of the optimizer's step."""
    settings = {"attn_implementation": "eager", "attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16, **settings).to(dtype)
    timer = StepTimer()
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            learning_rate=options.lr,
            weight_decay=0.01,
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
        optimizer = make_optimizer(model, arguments)
        trainer = CpuTrainer(model, arguments, train_dataset=data, optimizers=(optimizer, None), callbacks=[timer])
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    size = sum(x.nbytes for state in trainer.optimizer.state.values() for x in state.values())
    return losses, size, statistics.median(timer.seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--optimizer", choices=RUNS, default="AdamW")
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
    for (name, run), style in zip(RUNS[options.optimizer].items(), ("-", "-", "--", ":"), strict=False):
        losses, size, seconds = finetune(*run, data, options)
        means = torch.tensor(losses).unfold(0, window, 1).mean(1)
        print(f"| {name} | {means[-1]:.3f} | {size / 1e6:.0f} MB | {seconds * 1e3:.0f} ms |", flush=True)
        axes.plot(range(window, len(losses) + 1), means, style, label=name)
    axes.set(title=f"distilgpt2, {options.optimizer}, learning rate {options.lr:g}", xlabel="step")
    axes.set_ylabel(f"loss, mean of the last {window} steps")
    axes.legend(frameon=False)
    figure.savefig(options.plot, dpi=110)


if __name__ == "__main__":
    main()
