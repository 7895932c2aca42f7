"""The small models that the audit trains. They use no initialiser of torch's, since a later version may change one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from .case import Case
from .inputs import Inputs

Loss = Callable[[], Tensor]
_STEPS = 2  # the second meets the optimizer's state
_WORDS = 512
# A weight is below 2 to this power, which keeps activations near 1 at these widths.
_SMALL = -2
_ADAMW = partial(torch.optim.AdamW, lr=1e-3, fused=True)  # the mode has its own formula for the fused form
_SGD = partial(torch.optim.SGD, lr=1e-2, momentum=0.9)


def lstm(x: Inputs, features: int, width: int) -> Callable[[Tensor], Tensor]:
    """A layer that takes (time, batch, features)."""
    module = torch.nn.LSTM(features, width, dtype=x.dtype, device="meta").to_empty(device=x.device)
    for weight in module.parameters():
        weight.detach().copy_(x.fixed(*weight.shape, power=_SMALL))
        x.leaves.append(weight)
    return lambda sequences: module(sequences)[0]


def _linear(x: Inputs, inputs: int, outputs: int) -> Callable[[Tensor], Tensor]:
    return partial(F.linear, weight=x(outputs, inputs, power=_SMALL), bias=x(outputs, power=_SMALL))


def _transformer(x: Inputs) -> Loss:
    batch, length, heads, width = 2, 128, 4, 256
    tokens = x.integers(_WORDS, batch, length + 1)
    words, places = x(_WORDS, width, power=_SMALL), x(length, width, power=_SMALL)
    first_norm, second_norm = (partial(F.layer_norm, normalized_shape=[width], weight=x(width)) for _ in range(2))
    project, mix = _linear(x, width, 3 * width), _linear(x, width, width)
    up, down = _linear(x, width, 4 * width), _linear(x, 4 * width, width)

    def loss() -> Tensor:
        state = F.embedding(tokens[:, :-1], words) + places
        queries, keys, values = project(first_norm(state)).view(batch, length, 3, heads, -1).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        state = state + F.dropout(mix(attended.transpose(1, 2).flatten(2)), 0.1)
        state = state + down(F.gelu(up(second_norm(state))))
        return F.cross_entropy(F.linear(state, words).flatten(0, 1).float(), tokens[:, 1:].flatten())

    return loss


def _convolutional(x: Inputs) -> Loss:
    batch, channels, classes = 8, 32, 10
    images, labels = x.fixed(batch, 3, 32, 32), x.integers(classes, batch)
    first, second = x(channels, 3, 3, 3, power=_SMALL), x(channels, channels, 3, 3, power=_SMALL)
    scale, shift, head = x(channels), x(channels), _linear(x, channels, classes)

    def loss() -> Tensor:
        features = F.batch_norm(F.conv2d(images, first, padding=1), None, None, scale, shift, training=True).relu()
        features = F.max_pool2d(features, 2)
        features = features + F.conv2d(features, second, padding=1).relu()
        return F.cross_entropy(head(features.mean((2, 3))), labels)

    return loss


def _recurrent(x: Inputs) -> Loss:
    length, batch, width = 16, 16, 128
    sequences, targets = x.fixed(length, batch, width), x.fixed(length, batch, 1)
    layer, head = lstm(x, width, width), _linear(x, width, 1)
    return lambda: F.mse_loss(head(layer(sequences)), targets)


def _perceptron(x: Inputs) -> Loss:
    batch, width = 128, 256
    rows, targets = x.fixed(batch, width), x.fixed(batch, width)
    first, second = _linear(x, width, width), _linear(x, width, width)
    return lambda: F.mse_loss(second(F.gelu(first(rows))).float(), targets.float())


@dataclass(frozen=True)
class Model:
    name: str
    dtype: str
    build: Callable[[Inputs], Loss]
    optimizer: Callable[[list[Tensor]], torch.optim.Optimizer]

    @property
    def case(self) -> Case:
        return Case(f"{self.name} in {self.dtype}", self.name, self.dtype, self._train)

    def stepper(self, x: Inputs) -> Loss:
        """A function that takes one step of training."""
        loss_of = self.build(x)
        optimizer = self.optimizer(x.leaves)

        def step() -> Tensor:
            optimizer.zero_grad()
            loss = loss_of()
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step

    def _train(self, x: Inputs) -> list[Tensor]:
        """The losses, the weights and their last gradients, since a step may round a gradient's last bit away."""
        step = self.stepper(x)
        losses = [step() for _ in range(_STEPS)]
        gradients = [weight.grad for weight in x.leaves if weight.grad is not None]
        return [*losses, *(weight.detach() for weight in x.leaves), *gradients]


MODELS = [
    Model("a transformer", "float32", _transformer, _ADAMW),
    Model("a transformer", "bfloat16", _transformer, _ADAMW),
    Model("a convolutional net", "float32", _convolutional, _SGD),
    Model("an LSTM", "float32", _recurrent, _ADAMW),
    Model("a perceptron", "float16", _perceptron, _SGD),
]
