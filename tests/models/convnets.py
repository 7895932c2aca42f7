"""A small residual network, with ports in torch, Keras and Flax linen."""

from functools import cache, partial

import flax.linen as linen
import jax
import jax.numpy as jnp
import keras
import numpy as np
import torch
from models.case import Case, copy_in, seeded, weights_of
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

IMAGES = np.random.default_rng(0).normal(size=(2, 3, 16, 16)).astype(np.float32)


class Net(nn.Module):
    """One in-place ReLU serves throughout."""

    def __init__(self):
        super().__init__()
        sizes = {"stem": (3, 8, 3, 1), "first": (8, 12, 3, 2), "second": (12, 12, 3, 1), "skip": (8, 12, 1, 2)}
        for name, (before, after, kernel, stride) in sizes.items():
            setattr(self, name, nn.Conv2d(before, after, kernel, stride, kernel // 2, bias=False))
            setattr(self, f"{name}_norm", nn.BatchNorm2d(after))
        self.relu, self.smooth = nn.ReLU(inplace=True), nn.AvgPool2d(3, 1, 1)
        self.grow, self.pool = nn.Upsample(scale_factor=2, mode="bilinear"), nn.MaxPool2d(4)
        self.flatten, self.hidden, self.act, self.out = nn.Flatten(), nn.Linear(192, 40), nn.GELU(), nn.Linear(40, 10)

    def forward(self, x):
        x = self.relu(self.stem_norm(self.stem(x)))
        y = self.second_norm(self.second(self.relu(self.first_norm(self.first(x)))))
        y += self.skip_norm(self.skip(x))
        return self.out(self.act(self.hidden(self.flatten(self.pool(self.grow(self.smooth(self.relu(y))))))))


@cache
def original():
    return seeded(Net)


def in_torch(dtype, fold=False, **layers):
    model = copy_in(original(), "float32")
    for name, change in layers.items():
        setattr(model, name, change(getattr(model, name)) or getattr(model, name))
    for name in ("stem", "first", "second", "skip") if fold else ():
        setattr(model, name, fuse_conv_bn_eval(getattr(model, name), getattr(model, f"{name}_norm")))
        setattr(model, f"{name}_norm", nn.Identity().eval())
    return copy_in(model, dtype), original(), (IMAGES,)


def _head(weights, fault):
    """The first dense kernel, with its rows in the order of a flattened channels-last image."""
    kernel = weights["hidden.weight"].T
    return kernel if fault == "rows not reordered" else kernel.reshape(12, 16, 40).swapaxes(0, 1).reshape(192, 40)


def _statistics(weights, name):
    return [weights[f"{name}_norm.{kind}"] for kind in ("weight", "bias", "running_mean", "running_var")]


def in_keras(dtype, fault=None, fold=False):
    weights, policy, layers = weights_of(original()), dtype.replace("bf", "mixed_bf"), keras.layers

    def convolve(x, name, stride=1, activation=None):
        kernel, here = weights[f"{name}.weight"].transpose(2, 3, 1, 0), fault if name == "first" else None
        kernel = kernel[::-1, ::-1] if here == "kernel flipped" else kernel
        padding = "same" if stride == 1 or here == "SAME padding at stride 2" else "valid"
        x = layers.ZeroPadding2D(len(kernel) // 2, dtype=policy)(x) if padding == "valid" else x
        options = {"use_bias": fold, "activation": activation if fold else None, "dtype": policy}
        x = (layer := layers.Conv2D(kernel.shape[3], len(kernel), stride, padding, **options))(x)
        scale, bias, mean, variance = _statistics(weights, name)
        epsilon = 1e-3 if here == "Keras's epsilon" else 1e-5
        if fold:
            scale = scale / np.sqrt(variance + epsilon)
            layer.set_weights([kernel * scale, bias - mean * scale * (here != "mean left out")])
            return x
        layer.set_weights([kernel])
        x = (norm := layers.BatchNormalization(epsilon=epsilon, dtype=policy))(x)
        norm.set_weights([scale, bias, mean, variance])
        slope = 0.1 if here == "leaky ReLU" else 0
        return layers.ReLU(negative_slope=slope, dtype=policy)(x) if activation and here != "ReLU left out" else x

    image = keras.Input((16, 16, 3))
    x = convolve(image, "stem", activation="relu")
    x = keras.ops.relu(convolve(x, "skip", 2) + convolve(convolve(x, "first", 2, "relu"), "second"))
    if fault == "mean without the padding":
        x = layers.AveragePooling2D(3, 1, "same", dtype=policy)(x)
    else:
        x = layers.AveragePooling2D(3, 1, dtype=policy)(layers.ZeroPadding2D(1, dtype=policy)(x))
    x = layers.UpSampling2D(2, interpolation="nearest" if fault == "nearest" else "bilinear", dtype=policy)(x)
    x = layers.Flatten(dtype=policy)(layers.MaxPooling2D(4, dtype=policy)(x))
    hidden = layers.Dense(40, "gelu", dtype=policy)
    out = layers.Dense(10, "softmax" if fault == "softmax at the end" else None, dtype=policy)
    model = keras.Model(image, out(hidden(x)))
    hidden.set_weights([_head(weights, fault), weights["hidden.bias"]])
    out.set_weights([weights["out.weight"].T, weights["out.bias"]])
    return lambda x: model(x.transpose(0, 2, 3, 1)), original(), (IMAGES,)


class LinenNet(linen.Module):
    dtype: str
    fault: str | None

    @linen.compact
    def __call__(self, x):
        def convolve(x, width, kernel, stride):
            padding = "SAME" if self.fault == "SAME padding" else kernel // 2
            x = linen.Conv(width, (kernel, kernel), stride, padding, use_bias=False, dtype=self.dtype)(x)
            return linen.BatchNorm(self.fault != "batch statistics", dtype=self.dtype)(x)

        x = linen.relu(convolve(x.transpose(0, 2, 3, 1), 8, 3, 1))
        x = linen.relu(convolve(linen.relu(convolve(x, 12, 3, 2)), 12, 3, 1) + convolve(x, 12, 1, 2))
        x = linen.avg_pool(x, (3, 3), (1, 1), "SAME")
        x = linen.max_pool(jax.image.resize(x, (2, 16, 16, 12), "bilinear"), (4, 4), (4, 4))
        x = linen.Dense(40, dtype=self.dtype)(x.reshape(2, -1))
        return linen.Dense(10, dtype=self.dtype)(linen.gelu(x, approximate=self.fault == "GELU by tanh"))


def in_linen(dtype, fault=None):
    weights, params, statistics = weights_of(original()), {}, {}
    for k, name in enumerate(("stem", "first", "second", "skip")):
        scale, bias, mean, variance = map(jnp.asarray, _statistics(weights, name))
        params[f"Conv_{k}"] = {"kernel": weights[f"{name}.weight"].transpose(2, 3, 1, 0)}
        params[f"BatchNorm_{k}"] = {"scale": scale, "bias": bias}
        statistics[f"BatchNorm_{k}"] = {"mean": mean, "var": variance}
    params["Dense_0"] = {"kernel": _head(weights, fault), "bias": weights["hidden.bias"]}
    params["Dense_1"] = {"kernel": weights["out.weight"].T, "bias": weights["out.bias"]}
    variables = {"params": params, "batch_stats": statistics}
    return LinenNet(dtype, fault).bind(variables, mutable=["batch_stats"]), original(), (IMAGES,)


def _zero_one(layer):
    layer.weight.data[5] = 0


def _channels_last(dtype):
    return copy_in(original(), dtype).to(memory_format=torch.channels_last), original(), (IMAGES,)


def _traced(dtype):
    model, x = copy_in(original(), dtype), torch.from_numpy(IMAGES).to(getattr(torch, dtype))
    return torch.jit.trace(model, x), original(), (IMAGES,)


_FIRST = ("first", "first_norm")
_KERAS_FAULTS = {
    "kernel flipped": ("first",),
    "SAME padding at stride 2": ("first",),
    "Keras's epsilon": ("first_norm",),
    "leaky ReLU": ("relu#2",),
    "ReLU left out": ("relu#2", "second"),
    "mean without the padding": ("smooth",),
    "nearest": ("grow",),
    "rows not reordered": ("flatten", "hidden"),
    "softmax at the end": ("out", "output"),
}
_TORCH_FAULTS = {
    "corners aligned": ("grow", lambda _: nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True)),
    "padding not counted": ("smooth", lambda _: nn.AvgPool2d(3, 1, 1, count_include_pad=False)),
    "reflected padding": ("second", lambda layer: setattr(layer, "padding_mode", "reflect")),
    "one channel lost": ("second", _zero_one),
    "no activation": ("act", lambda _: nn.Identity()),
    "batch statistics": ("skip_norm", lambda layer: layer.train()),
}
_LINEN_FAULTS = {"SAME padding": ("first",), "batch statistics": ("stem_norm",), "GELU by tanh": ("out",)}
CASES = [
    Case("convnet: a copy", in_torch),
    Case("convnet: folded", partial(in_torch, fold=True)),
    Case("convnet: ReLU not in place", partial(in_torch, relu=lambda _: nn.ReLU())),
    Case("convnet: channels last", _channels_last),
    Case("convnet: TorchScript", _traced),
    Case("convnet: Keras", in_keras),
    Case("convnet: Keras, folded", partial(in_keras, fold=True)),
    Case("convnet: Keras as the original", lambda d: (copy_in(original(), d), in_keras("float32")[0], (IMAGES,))),
    Case("convnet: linen", in_linen),
    Case("convnet: linen against Keras", lambda d: (in_linen(d)[0], in_keras("float32", fold=True)[0], (IMAGES,))),
    *(Case(f"convnet: Keras, {fault}", partial(in_keras, fault=fault), at) for fault, at in _KERAS_FAULTS.items()),
    *(
        Case(f"convnet: Keras, folded, {fault}", partial(in_keras, fault=fault, fold=True), _FIRST)
        for fault in ("mean left out", "kernel flipped", "Keras's epsilon")
    ),
    *(Case(f"convnet: {fault}", partial(in_torch, **{at: f}), (at,)) for fault, (at, f) in _TORCH_FAULTS.items()),
    Case(
        "convnet: folded, one channel lost", partial(in_torch, fold=True, second=_zero_one), ("second", "second_norm")
    ),
    *(Case(f"convnet: linen, {fault}", partial(in_linen, fault=fault), at) for fault, at in _LINEN_FAULTS.items()),
]
