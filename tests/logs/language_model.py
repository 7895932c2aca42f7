"""A small language model's training, with changes that make it part from itself, and refactorings that do not.

The labels are model-labelled.
"""

import copy
import io
import random
from contextlib import nullcontext

import numpy as np
import torch
import torch.nn.functional as F
from logs.labels import Label
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH, WORDS, LENGTH, BATCH, STEPS = 16, 23, 6, 4, 3
PARTINGS = {
    "another seed": Label(0, "build_embedding", "input"),
    "seeded too late for dropout": Label(1, "dropout", "input", "blocks.0.drop"),
    "an extra draw": Label(1, "extra_draw", "program"),
    "data order": Label(0, "embed", "input", "embed"),
    "one token": Label(2, "embed", "input", "embed"),
    "labels not shifted": Label(0, "loss", "input"),
    "norm's epsilon": Label(0, "norm", "program", "blocks.1.norm"),
    "Adam's epsilon": Label(0, "step", "program"),
    "Adam's beta": Label(0, "step", "program"),
    "weight decay": Label(0, "step", "program"),
    "schedule off by one": Label(1, "step", "program"),
    "NumPy's arithmetic": Label(0, "positions", "input"),
    "Python's arithmetic": Label(0, "scale", "program"),
    "loss scaled": Label(0, "scale_loss", "program"),
    "loss summed": Label(0, "loss", "program"),
    "label smoothing": Label(0, "loss", "program"),
    "another activation": Label(0, "activation", "program", "blocks.0"),
    "gelu's approximation": Label(0, "activation", "program", "blocks.0"),
    "no causal mask": Label(0, "attention", "program", "blocks.0"),
    "residual from the wrong tensor": Label(0, "residual", "program", "blocks.0"),
    "heads split wrongly": Label(0, "attention", "program", "blocks.0"),
    "no zero_grad": Label(1, "backward", "program"),
    "clipping": Label(0, "clip", "program"),
    "left in eval mode": Label(1, "dropout", "program", "blocks.0.drop"),
    "a detach": Label(0, "backward", "program"),
    "a gradient hook": Label(0, "hook", "program"),
    "autocast": Label(0, "projection", "program", "blocks.0.qkv"),
    "a weight edited through NumPy": Label(2, "head", "input", "head"),
    "a weight edited through .data": Label(2, "edit", "program"),
    "a resume that loses the optimizer": Label(2, "step", "input"),
    "a resume that loses the generator": Label(2, "dropout", "input", "blocks.0.drop"),
    "a resume from rounded weights": Label(2, "embed", "input"),
    "ends early": Label(2, "embed", "program"),
}
HARMLESS = [
    "nothing",
    "prints norms",
    "prints the loss seldom",
    "evaluates between steps",
    "evaluates at the end",
    "renamed modules",
    "moved lines",
    "checkpointing",
    "reentrant checkpointing",
    "contiguous copies",
    "transposed weights",
    "flattened batch",
    "sequence first",
    "in place",
    "zero_grad keeps tensors",
    "a faithful resume",
    "a copy of the model",
    "two optimizers",
    "a draw of its own",
    "int32 tokens",
]


class Block(nn.Module):
    def __init__(self, change, number):
        super().__init__()
        self.change = change
        self.norm = nn.LayerNorm(WIDTH, eps=1e-6 if change == "norm's epsilon" and number else 1e-5)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.up = nn.Linear(WIDTH, 2 * WIDTH)
        self.down = nn.Linear(2 * WIDTH, WIDTH)
        self.drop = nn.Dropout(0.1)

    def forward(self, x):
        change = self.change
        normal = self.norm(x)  # @norm
        parts = self.qkv(normal).chunk(3, -1)  # @projection
        if change == "heads split wrongly":
            q, k, v = (part.view(BATCH, LENGTH, -1, 2).permute(0, 3, 1, 2) for part in parts)
        else:
            q, k, v = (part.view(BATCH, LENGTH, 2, -1).transpose(1, 2) for part in parts)
        if change == "contiguous copies":
            q, k, v = q.contiguous(), k.clone(), v.contiguous()
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=change != "no causal mask")  # @attention
        mixed = self.drop(mixed.transpose(1, 2).reshape(x.shape))  # @dropout
        x = mixed + (normal if change == "residual from the wrong tensor" else x)  # @residual
        h = x.detach() if change == "a detach" else x
        h = h.flatten(0, 1) if change == "flattened batch" else h
        h = self.up(h.transpose(0, 1).contiguous() if change == "sequence first" else h)
        form = "tanh" if change == "gelu's approximation" else "none"
        h = F.silu(h) if change == "another activation" else F.gelu(h, approximate=form)  # @activation
        h = self.down(h)
        h = h.transpose(0, 1) if change == "sequence first" else h.view(x.shape)
        return h.add_(x) if change == "in place" else h + x


class Model(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.change = change
        self.embed = nn.Embedding(WORDS, WIDTH)  # @build_embedding
        self.add_module(
            "layers" if change == "renamed modules" else "blocks", nn.ModuleList(Block(change, k) for k in range(2))
        )
        self.head = nn.Linear(WIDTH, WORDS)
        angles = np.arange(LENGTH)[:, None] / 100 ** (np.arange(WIDTH) / WIDTH)
        table = np.sin(angles.astype(np.float32)) if change == "NumPy's arithmetic" else np.sin(angles)
        self.positions = torch.from_numpy(table.astype(np.float32))

    def forward(self, tokens):
        change = self.change
        factor = 0.1 + 0.2 + 1e-7 * (change == "Python's arithmetic")
        if change == "moved lines":
            place = self.positions * 2
            x = self.embed(tokens) * factor
        else:
            x = self.embed(tokens)  # @embed
            x = x * factor  # @scale
            place = self.positions * 2  # @positions
        x = x + place
        for block in list(self.children())[1]:
            if change.endswith("checkpointing"):
                x = checkpoint(block, x, use_reentrant=change.startswith("reentrant"))
            else:
                x = block(x)
        return self.head(x)  # @head


def _optimizers(change, model):
    parameters = list(model.parameters())
    settings = {
        "lr": 0.01,
        "eps": 1e-6 if change == "Adam's epsilon" else 1e-8,
        "betas": (0.9, 0.99 if change == "Adam's beta" else 0.999),
        "weight_decay": 0.1 if change == "weight decay" else 0.01,
    }
    groups = [parameters[:5], parameters[5:]] if change == "two optimizers" else [parameters]
    return [torch.optim.AdamW(group, **settings) for group in groups]


def _resumed(change, model, optimizer):
    weights = {name: x.numpy().copy() for name, x in model.state_dict().items()}
    if change == "a resume from rounded weights":
        weights = {name: x.astype(np.float16).astype(np.float32) for name, x in weights.items()}
    torch.save({"optimizer": optimizer.state_dict(), "generator": torch.get_rng_state()}, file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()))
    torch.manual_seed(5)
    model = Model(change)
    model.load_state_dict({name: torch.from_numpy(x) for name, x in weights.items()})
    [optimizer] = _optimizers(change, model)
    if change != "a resume that loses the optimizer":
        optimizer.load_state_dict(saved["optimizer"])
    if change != "a resume that loses the generator":
        torch.set_rng_state(saved["generator"])
    return model, [optimizer]


def _evaluate(model, tokens):
    model.eval()
    with torch.no_grad():
        (model(tokens).argmax(-1) == tokens).float().mean().item()
    model.train()


def train(change):
    torch.manual_seed(change == "another seed")
    model = Model(change)
    model = copy.deepcopy(model) if change == "a copy of the model" else model
    if change == "transposed weights":
        for x in model.parameters():
            x.data = x.data.t().contiguous().t()
    if change == "a gradient hook":
        model.head.bias.register_hook(lambda gradient: gradient * 0.5)  # @hook
    optimizers = _optimizers(change, model)
    data = np.random.default_rng(0).integers(WORDS, size=(STEPS, BATCH, LENGTH + 1))
    if change == "data order":
        data = np.roll(data, 1, 0)
    data[2, 1, 3] = (data[2, 1, 3] + (change == "one token")) % WORDS
    for step in range(STEPS - (change == "ends early")):
        if step == 1 and change == "seeded too late for dropout":
            torch.manual_seed(random.Random(1).getrandbits(32))
        if step == 1 and change in ("an extra draw", "a draw of its own"):
            torch.rand(3, generator=torch.Generator() if change == "a draw of its own" else None)  # @extra_draw
        if step == 1 and change == "left in eval mode":
            model.eval()
        if step == 2 and "resume" in change:
            model, optimizers = _resumed(change, model, *optimizers)
        if step == 2 and change == "a weight edited through NumPy":
            model.head.weight.detach().numpy()[0, 0] += 1e-3
        if step == 2 and change == "a weight edited through .data":
            model.head.weight.data.mul_(0.999)  # @edit
        batch = torch.from_numpy(data[step])
        tokens, labels = batch[:, :-1], batch[:, :-1] if change == "labels not shifted" else batch[:, 1:]
        with torch.autocast("cpu") if change == "autocast" else nullcontext():
            logits = model(tokens.int() if change == "int32 tokens" else tokens).flatten(0, 1)
        options = {"reduction": "sum"} if change == "loss summed" else {}
        smoothing = 0.1 if change == "label smoothing" else 0.0
        loss = F.cross_entropy(logits, labels.flatten(), label_smoothing=smoothing, **options)  # @loss
        if change == "loss scaled":
            loss = loss / 2  # @scale_loss
        loss.backward()  # @backward
        if change == "prints norms":
            [(x.grad.norm().item(), x.abs().max().item()) for x in model.parameters()]
        if change != "prints the loss seldom" or step == 0:
            loss.detach().exp().item()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01 if change == "clipping" else 100.0)  # @clip
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = 0.01 / (1 + step * (1 + (change == "schedule off by one")))
            optimizer.step()  # @step
            if change != "no zero_grad":
                optimizer.zero_grad(set_to_none=change != "zero_grad keeps tensors")
        if change == "evaluates between steps" or (change == "evaluates at the end" and step == STEPS - 1):
            _evaluate(model, tokens)
