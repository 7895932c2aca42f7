"""Trains a tiny transformer to predict the next byte of a text, and prints a hash of its weights. It needs only torch.

It does not mention lastbit. Under `lastbit run` it prints the same hash on any machine.

`--evaluate` should leave that hash alone, and does not. `lastbit diff` shows why: each pass over a DataLoader draws a
seed for its workers, from the generator that dropout uses. `--own-generator` is the cure.
"""

import argparse
import hashlib

import torch
from torch import nn
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--evaluate", action="store_true", help="measure the loss on held-out text, halfway through")
parser.add_argument("--own-generator", action="store_true", help="give the evaluation's DataLoader its own generator")
options = parser.parse_args()

torch.manual_seed(0)
text = " ".join(f"The square of {n} is {n * n}." for n in range(200)).encode()
lines = torch.tensor(list(text)).unfold(0, 33, 32)
held_out = DataLoader(lines[:16], batch_size=8, generator=torch.Generator() if options.own_generator else None)
embedding, head = nn.Embedding(256, 64), nn.Linear(64, 256)
layer = nn.TransformerEncoderLayer(64, 4, 128, dropout=0.1, batch_first=True)
model = nn.ModuleList([embedding, layer, head])
optimizer = torch.optim.AdamW(model.parameters())
causal = nn.Transformer.generate_square_subsequent_mask(32)


def loss_on(batch):
    logits = head(layer(embedding(batch[:, :-1]), causal))
    return nn.functional.cross_entropy(logits.mT, batch[:, 1:])


for step, batch in enumerate(lines[16:96].split(8)):
    if options.evaluate and step == 5:
        model.eval()
        with torch.no_grad():
            held_out_losses = [loss_on(each).item() for each in held_out]
        model.train()
    optimizer.zero_grad()
    loss_on(batch).backward()
    optimizer.step()

weights = b"".join(x.detach().numpy().tobytes() for x in model.parameters())
print("weights:", hashlib.sha256(weights).hexdigest()[:16])
