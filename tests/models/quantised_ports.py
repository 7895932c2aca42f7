"""Right quantisations by torchao, and the faults that can be planted in them."""

import copy
from collections.abc import Callable
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import nn
from torchao import quantization as ao
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale


class Port(NamedTuple):
    precision: str
    change: Callable[[nn.Module], None]

    def of(self, model):
        port = copy.deepcopy(model)
        self.change(port)
        return port


def linears(model):
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear)}


def configured(config):
    return lambda model: ao.quantize_(model, config)


def imitated(rounded):
    """Rounds each product's operands but keeps them in floats, as torchao's block formats must on a CPU."""

    def round_input(_, args):
        return rounded(args[0].flatten(0, -2).contiguous()).reshape(args[0].shape)

    def change(model):
        for layer in linears(model).values():
            layer.weight = nn.Parameter(rounded(layer.weight.data))
            layer.register_forward_pre_hook(round_input)

    return change


def per_tensor(x):
    scale = x.abs().max() / 127
    return (x / scale).round() * scale


def mx(element):
    return lambda x: MXTensor.to_mx(x, element, 32).dequantize(x.dtype)


def nvfp4(x):
    return NVFP4Tensor.to_nvfp4(x, per_tensor_scale=per_tensor_amax_to_scale(x.abs().max())).dequantize(x.dtype)


GROUPS = ao.PerGroup(32)
PORTS = {
    "int8 weights": Port("int8", configured(ao.Int8WeightOnlyConfig())),
    "int8 dynamic": Port("int8", configured(ao.Int8DynamicActivationInt8WeightConfig())),
    "int8 per tensor": Port("int8", imitated(per_tensor)),
    "int4 groups": Port("int4", configured(ao.IntxWeightOnlyConfig(torch.int4, GROUPS))),
    "int4 rows": Port("int4", configured(ao.IntxWeightOnlyConfig(torch.int4, mapping_type=ao.MappingType.ASYMMETRIC))),
    "int4 dynamic": Port("int4", configured(ao.Int8DynamicActivationIntxWeightConfig(torch.int4, GROUPS))),
    "float8 weights": Port("float8_e4m3fn", configured(ao.Float8WeightOnlyConfig())),
    "mxfp8": Port("mxfp8", imitated(mx(torch.float8_e4m3fn))),
    "mxfp6": Port("mxfp6", imitated(mx("fp6_e2m3"))),
    "mxfp4": Port("mxfp4", imitated(mx(torch.float4_e2m1fn_x2))),
    "nvfp4": Port("nvfp4", imitated(nvfp4)),
}


def faults_for(weight):
    """Each fault that such a weight can have: the tensor that it changes, and a function for the wrong values."""
    scale = getattr(weight, "scale", weight.data)
    found = {"twice the scale": (scale, lambda x: x * 2), "a scale 10% off": (scale, lambda x: x * 1.1)}
    if not hasattr(weight, "qdata"):
        return found
    found["another row's scale"] = scale, lambda x: x.roll(1, 0)
    if scale.shape[1] > 1:
        found["groups transposed"] = scale, lambda x: x.T.reshape(x.shape)
        found["groups reversed"] = scale, lambda x: x.flip(1)
    elif weight.shape[0] == weight.shape[1] and weight.qdata.dtype == torch.int8:
        found["scales on the other axis"] = weight.qdata, lambda x: (x * scale.T / scale).round().clamp(-127, 127)
    if getattr(weight, "target_dtype", None) == torch.int4:
        found["zero point 1 off"] = weight.qdata, lambda x: x + 1
        found["nibbles exchanged"] = weight.qdata, lambda x: x.reshape(-1, 2).flip(1).reshape(x.shape)
    elif weight.qdata.dtype == torch.int8:
        found["zero point 4 off"] = weight.qdata, lambda x: x.clamp(max=123) + 4
        found["128 for 127"] = scale, lambda x: x * (127 / 128)
    return found


@contextmanager
def planted(layer, fault):
    tensor, wrong = faults_for(layer.weight)[fault]
    right = tensor.clone()
    tensor.copy_(wrong(right))
    try:
        yield
    finally:
        tensor.copy_(right)
