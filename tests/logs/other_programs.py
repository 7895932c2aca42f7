"""Other kinds of program, each with its own changes: images through a DataLoader, a recurrent network under lastbit's
own optimizers, generation with no optimizer, and gradient descent by hand. The labels are model-labelled."""

import math
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import torch.nn.functional as F
from logs.labels import Label
from torch import nn
from torch.utils.data import DataLoader, Dataset

import lastbit.torch

PARTINGS = {
    "images: shuffled with another seed": Label(0, "batches", "input"),
    "images: NumPy's noise unseeded": Label(0, "normalize", "input"),
    "images: the workers' seeds": Label(0, "flip", "input"),
    "images: another mean": Label(0, "normalize", "program"),
    "images: batch norm's momentum": Label(0, "classify", "program", "1"),
    "images: padding mode": Label(0, "classify", "program", "0"),
    "images: another batch size": Label(0, "batches", "program"),
    "images: Nesterov": Label(0, "sgd", "program"),
    "images: a validation loader draws a seed": Label(1, "validate", "program"),
    "recurrent: state carried over": Label(1, "recur", "program"),
    "recurrent: the optimizer's seed": Label(0, "update", "program"),
    "recurrent: the optimizer's rate": Label(1, "update", "program"),
    "recurrent: the average's decay": Label(1, "average", "program"),
    "recurrent: a sequence reversed": Label(1, "widen", "input"),
    "recurrent: the mean over micro-batches": Label(0, "share", "program"),
    "generation: temperature": Label(0, "temperature", "program"),
    "generation: the sampler's seed": Label(0, "sample", "input"),
    "generation: another prompt": Label(0, "look_up", "input"),
    "generation: prompts in another order": Label(0, "look_up", "input"),
    "generation: fewer prompts": Label(0, "look_up", "program"),
    "generation: the cache's place": Label(0, "attend", "program"),
    "by hand: a transposition forgotten": Label(0, "predict", "program"),
    "by hand: a rate from a loss": Label(0, "descend", "program"),
    "by hand: one ULP of data": Label(0, "error", "input"),
    "by hand: only the last line": Label(0, "last", "program"),
    "by hand: a NaN": Label(0, "error", "input"),
}
HARMLESS = [
    "images: two workers",
    "images: channels last",
    "images: loaded over other first weights",
    "images: a histogram",
    "recurrent: batch first",
    "recurrent: parameters in another order",
    "recurrent: prints with lastbit's norm",
    "generation: inference mode",
    "generation: other rubbish in the cache",
    "generation: on a pool of threads",
    "generation: prints probabilities",
    "by hand: a function extracted",
    "by hand: a product transposed",
    "by hand: prints other things",
    "by hand: doubles by adding",
]


class Images(Dataset):
    def __init__(self, change):
        self.change = change
        self.pixels = np.random.default_rng(1).random((12, 2, 6, 6), np.float32)

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, index):
        noise = np.random.default_rng([index, self.change == "NumPy's noise unseeded"]).random((), np.float32)
        x = torch.from_numpy(self.pixels[index] + noise)
        x = (x - (0.45 if self.change == "another mean" else 0.5)) / 0.25  # @normalize
        generator = torch.Generator().manual_seed(index + (self.change == "the workers' seeds"))
        return x + torch.rand(6, generator=generator), index % 3  # @flip


def _images(change):
    def build():
        padding = "reflect" if change == "padding mode" else "zeros"
        momentum = 0.01 if change == "batch norm's momentum" else 0.1
        layers = nn.Conv2d(2, 4, 3, padding=1, padding_mode=padding), nn.BatchNorm2d(4, momentum=momentum), nn.ReLU()
        return nn.Sequential(*layers, nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(0.2), nn.Linear(36, 3))

    torch.manual_seed(0)
    saved = build().state_dict()
    torch.manual_seed(1 + (change == "loaded over other first weights"))
    model = build()
    nn.init.trunc_normal_(model[0].weight)
    model.load_state_dict(saved)
    torch.manual_seed(3)
    if change == "channels last":
        model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, nesterov=change == "Nesterov")
    generator = torch.Generator().manual_seed(int(change == "shuffled with another seed"))
    size = 6 if change == "another batch size" else 4
    loader = DataLoader(Images(change), size, True, generator=generator, num_workers=2 * (change == "two workers"))
    for step, (x, y) in enumerate(loader):  # @batches
        if step == 1 and change == "a validation loader draws a seed":
            iter(DataLoader(Images(change)))  # @validate
        F.cross_entropy(model(x), y).backward()  # @classify
        if change == "a histogram":
            model[0].weight.grad.histc(5).tolist()
        optimizer.step()  # @sgd
        optimizer.zero_grad()


def _recurrent(change):
    torch.manual_seed(0)
    model = nn.ModuleList([nn.LSTM(3, 8, batch_first=change == "batch first"), nn.Linear(8, 1)]).bfloat16()
    lstm, head = model
    optimizer = lastbit.torch.AdamW(lstm.parameters(), lr=0.01, seed=int(change == "the optimizer's seed"))
    others = list(head.parameters())
    plain = torch.optim.RMSprop(others[::-1] if change == "parameters in another order" else others)
    average = lastbit.torch.ExponentialAverage(model, 0.8 if change == "the average's decay" else 0.9)
    lastbit.torch.exact_gradients(model.parameters())
    data = np.random.default_rng(2).standard_normal((2, 2, 5, 4, 3), np.float32)
    if change == "a sequence reversed":
        data[1, 0, :, 2] = data[1, 0, ::-1, 2].copy()
    state = None
    for step in range(2):
        for part in data[step]:
            x = torch.from_numpy(part).bfloat16()  # @widen
            start = state if step and change == "state carried over" else None
            out, state = lstm(x.transpose(0, 1) if lstm.batch_first else x, start)  # @recur
            state = tuple(each.detach() for each in state)
            loss = head(out[:, -1] if lstm.batch_first else out[-1]).float().square().mean()
            (loss / (1 if change == "the mean over micro-batches" else 2)).backward()  # @share
        if change == "prints with lastbit's norm":
            lastbit.global_norm([x.grad for x in model.parameters()]).item()
        if step and change == "the optimizer's rate":
            optimizer.param_groups[0]["lr"] = 0.02
        average.update()  # @average
        optimizer.step()  # @update
        model.zero_grad() if step else None
    plain.step()


def _generation(change):
    torch.manual_seed(0)
    embed, mix = nn.Embedding(40, 8), nn.Linear(8, 40)

    def generate(prompt):
        generator = torch.Generator().manual_seed(prompt[0] + (change == "the sampler's seed"))
        cache = torch.empty(8, 8)
        cache.numpy()[:] = np.nan if change == "other rubbish in the cache" else 7
        tokens = torch.tensor(prompt)
        with torch.inference_mode() if change == "inference mode" else torch.no_grad():
            for place in range(3):
                cache[2 * place : 2 * place + 2] = embed(tokens)  # @look_up
                kept = cache.clone()[change == "the cache's place" : 2 * place + 2]
                logits = mix(kept.sum(0))  # @attend
                chances = (logits / (0.7 if change == "temperature" else 0.9)).softmax(-1)  # @temperature
                if change == "prints probabilities":
                    chances.topk(3).values.log().tolist()
                tokens = torch.multinomial(chances, 2, generator=generator)  # @sample

    prompts = [[1, 2], [3, 4 + (change == "another prompt")], [5, 6]]
    if change == "prompts in another order":
        random.Random(4).shuffle(prompts)
    if change == "on a pool of threads":
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(generate, prompts))
    else:
        for prompt in prompts[: -1 if change == "fewer prompts" else None]:
            generate(prompt)


def _error_of(y, wanted):
    difference = y - wanted
    return difference


def _by_hand(change):
    rng = np.random.default_rng(3)
    x, wanted = rng.standard_normal((2, 7, 5), np.float32)
    if change == "one ULP of data":
        wanted[3, 3] = np.nextafter(wanted[3, 3], np.float32(9))
    if change == "a NaN":
        wanted[0, 0] = math.nan
    x, wanted = torch.from_numpy(x), torch.from_numpy(wanted)
    torch.manual_seed(0)
    w = torch.randn(5, 5) / 100
    for _ in range(3):
        matrix = w if change == "a transposition forgotten" else w.T
        y = (w @ x.T).T if change == "a product transposed" else x @ matrix  # @predict
        error = _error_of(y, wanted) if change == "a function extracted" else y - wanted  # @error
        if change == "prints other things":
            y.norm().item()
        else:
            error.norm().item()
        rate = 0.01 / (error.abs().max().item() if change == "a rate from a loss" else 1)
        twice = error + error if change == "doubles by adding" else 2 * error
        w = w - rate * (twice.T @ x)  # @descend
    w.clamp(max=0.01 if change == "only the last line" else 0.02)  # @last


PROGRAMS = {"images": _images, "recurrent": _recurrent, "generation": _generation, "by hand": _by_hand}


def train(change):
    program, _, own = change.partition(": ")
    PROGRAMS[program](own)
