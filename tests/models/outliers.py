"""A small model that is as hard to quantise as a trained one."""

import torch
from models.case import seeded
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mix = nn.LayerNorm(128), nn.Linear(128, 128)
        self.up, self.act, self.down = nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 128)

    def forward(self, x):
        return x + self.down(self.act(self.up(self.mix(self.norm(x)))))


def build():
    """As in a trained model, the weights have heavy tails and rows of several sizes, and one channel is an outlier."""
    model = nn.Sequential(nn.Embedding(50, 128), Block(), Block(), Block())
    for name, x in model.named_parameters():
        if x.ndim == 2:
            x *= (0.4 * torch.randn_like(x)).exp() * (0.3 * torch.randn(len(x), 1)).exp()
        elif name.endswith("norm.weight"):
            x[7] = 8
    return model


MODEL = seeded(build)
IDS = (torch.arange(40).reshape(2, 20),)
