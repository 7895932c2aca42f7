"""Ports microsoft/resnet-50 to Keras, checks the port against transformers, and then finds faults planted in it.

python examples/port_resnet50_to_keras.py [float32|bfloat16]
"""

import sys

import keras
import numpy as np
from keras import layers
from matplotlib.cbook import get_sample_data
from PIL import Image
from transformers import ResNetForImageClassification

import lastbit as lb

WRONG_BLOCK = "resnet.encoder.stages.2.layers.0"
# Each fault, with the layer of the original that it changes first.
FAULTS = {
    "BGR for RGB": "resnet.embedder.embedder.convolution",
    "max pooling with SAME padding": "resnet.embedder.pooler",
    "Keras's epsilon of 1e-3": "resnet.embedder.embedder.normalization",
    "ReLU capped at 1": f"{WRONG_BLOCK}.layer.0.activation",
    "SAME padding at stride 2": f"{WRONG_BLOCK}.layer.1.convolution",
    "kernel's rows and columns swapped": f"{WRONG_BLOCK}.layer.1.convolution",
    "shortcut's mean left out": f"{WRONG_BLOCK}.shortcut.normalization",
    "max pooling for the mean": "resnet.pooler",
}


def resnet50(weights, dtype, fault=None):
    """The port has its channels last, layers of its own for padding and sums, and its shortcuts first."""

    def convolve(x, name, stride=1, relu=True):
        here = fault if FAULTS.get(fault, "").startswith(f"{name}.") else None
        kernel = weights[f"{name}.convolution.weight"].transpose(2, 3, 1, 0)
        kernel = kernel.swapaxes(0, 1) if here == "kernel's rows and columns swapped" else kernel
        kernel = kernel[:, :, ::-1] if here == "BGR for RGB" else kernel
        padding = "same" if stride == 1 or here == "SAME padding at stride 2" else "valid"
        if padding == "valid" and len(kernel) > 1:
            x = layers.ZeroPadding2D(len(kernel) // 2, dtype=dtype)(x)
        options = {"use_bias": False, "kernel_initializer": "zeros", "dtype": dtype}
        convolution = layers.Conv2D(kernel.shape[3], len(kernel), stride, padding, **options)
        norm = layers.BatchNormalization(epsilon=1e-3 if fault == "Keras's epsilon of 1e-3" else 1e-5, dtype=dtype)
        x = norm(convolution(x))
        scale, bias, mean, variance = (
            weights[f"{name}.normalization.{kind}"] for kind in ("weight", "bias", "running_mean", "running_var")
        )
        convolution.set_weights([kernel])
        norm.set_weights([scale, bias, mean * (here != "shortcut's mean left out"), variance])
        return layers.ReLU(1.0 if here == "ReLU capped at 1" else None, dtype=dtype)(x) if relu else x

    image = keras.Input((3, 224, 224))
    x = convolve(layers.Permute((2, 3, 1), dtype=dtype)(image), "resnet.embedder.embedder", 2)
    if fault == "max pooling with SAME padding":
        x = layers.MaxPooling2D(3, 2, "same", dtype=dtype)(x)
    else:
        x = layers.MaxPooling2D(3, 2, dtype=dtype)(layers.ZeroPadding2D(1, dtype=dtype)(x))
    for stage, depth in enumerate((3, 4, 6, 3)):
        for block in range(depth):
            name, stride = f"resnet.encoder.stages.{stage}.layers.{block}", 2 if stage and not block else 1
            shortcut = x if block else convolve(x, f"{name}.shortcut", stride, relu=False)
            x = convolve(convolve(x, f"{name}.layer.0"), f"{name}.layer.1", stride)
            x = layers.Add(dtype=dtype)([shortcut, convolve(x, f"{name}.layer.2", relu=False)])
            x = layers.ReLU(dtype=dtype)(x)
    pool = layers.GlobalMaxPooling2D if fault == "max pooling for the mean" else layers.GlobalAveragePooling2D
    classifier = layers.Dense(1000, dtype=dtype)
    logits = classifier(pool(dtype=dtype)(x))
    classifier.set_weights([weights["classifier.1.weight"].T, weights["classifier.1.bias"]])
    return keras.Model(image, logits)


def load(dtype="float32"):
    """The original, a function that makes the port with a fault or without, and their inputs."""
    original = ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    weights = {name: x.numpy() for name, x in original.state_dict().items()}
    photo = np.asarray(Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)).resize((224, 224)))
    image = ((photo / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(2, 0, 1)[None]
    policy = "mixed_bfloat16" if dtype == "bfloat16" else dtype
    return original, lambda fault=None: resnet50(weights, policy, fault), (image.astype(np.float32),)


if __name__ == "__main__":
    original, port, inputs = load(*sys.argv[1:])
    expected = lb.capture(original, inputs)
    print(lb.compare_models(port(), expected, inputs), end="\n\n")
    for fault in FAULTS:
        report = lb.compare_models(port(fault), expected, inputs)
        print(f"{fault:36}{report.verdict:6}{report.first or '':60}{report.hint or ''}")
