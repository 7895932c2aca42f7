"""Right quantisations by ONNX Runtime's own tools, and the faults that can be planted in them."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper
from onnxruntime import quantization as tools
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer


class Quantiser(NamedTuple):
    """`write` takes the float graph's path, the new one's, and the feeds to calibrate on."""

    precision: str
    write: Callable[..., None]


class Batches(tools.CalibrationDataReader):
    def __init__(self, feeds):
        self.feeds = iter(feeds)

    def get_next(self):
        return next(self.feeds, None)


def dynamic(source, target, feeds, **options):
    tools.quantize_dynamic(source, target, **options)


def static(source, target, feeds, **options):
    tools.quantize_static(source, target, Batches(feeds), **options)


def in_blocks(source, target, feeds, **options):
    quantiser = MatMulNBitsQuantizer(onnx.load(source), **options)
    quantiser.process()
    quantiser.model.save_model_to_file(target)


PRODUCTS = ["MatMul", "Gemm", "Conv"]
UNSIGNED, OPERATORS = tools.QuantType.QUInt8, tools.QuantFormat.QOperator
QUANTISERS = {
    "dynamic": Quantiser("int8", dynamic),
    "dynamic channels": Quantiser("int8", partial(dynamic, per_channel=True, reduce_range=True)),
    "dynamic unsigned": Quantiser("int8", partial(dynamic, weight_type=UNSIGNED)),
    "static": Quantiser("int8", static),
    "static products": Quantiser("int8", partial(static, op_types_to_quantize=PRODUCTS)),
    "static channels": Quantiser("int8", partial(static, op_types_to_quantize=PRODUCTS, per_channel=True)),
    "static operators": Quantiser(
        "int8", partial(static, op_types_to_quantize=PRODUCTS, quant_format=OPERATORS, activation_type=UNSIGNED)
    ),
    "4 bits": Quantiser("int4", partial(in_blocks, block_size=32, is_symmetric=True)),
    "4 bits with zero points": Quantiser("int4", partial(in_blocks, block_size=128, accuracy_level=4)),
    "4 bits in QDQ": Quantiser("int4", partial(in_blocks, block_size=32, quant_format=tools.QuantFormat.QDQ)),
    "8 bits": Quantiser("int8", partial(in_blocks, bits=8, block_size=32)),
}


def _parts(model, weight):
    """The codes, scales and zero points that stand for a float graph's weight."""
    tensors = {x.name.lower(): x for x in model.graph.initializer}
    endings = (
        ("quantized", "q4", "q8", "dq_q4"),
        ("scale", "scales", "dq_scales"),
        ("zero_point", "zero_points", "dq_zero_points"),
    )
    names = ([f"{weight}_{ending}".lower() for ending in some] for some in endings)
    return [next((tensors[name] for name in some if name in tensors), None) for some in names]


def faults_for(model, weight):
    """Each fault that such a weight can have: the tensor that it changes, and a function for the wrong values."""
    codes, scale, zero = _parts(model, weight)
    if scale is None:
        return {}
    found = {"twice the scale": (scale, lambda x: x * 2), "a scale 10% off": (scale, lambda x: x * 1.1)}
    scales = numpy_helper.to_array(scale)
    if scales.size > 1:
        found["another channel's scale"] = scale, lambda x: np.roll(x, x.size // 2 + 1)
    if scales.ndim == 1 and list(codes.dims) == [scales.size] * 2:
        other = scales[:, None] / scales
        found["scales on the other axis"] = codes, lambda x: np.rint(x * other).clip(-127, 127)
    if zero is not None:
        step = 4 if codes.name.endswith(("quantized", "Q8")) else 1
        found["a wrong zero point"] = zero, lambda x: x.astype(int) + step
    return found


def changed(model, tensor, wrong):
    """A copy of the model with `wrong` applied to one of its tensors."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    right = numpy_helper.to_array(tensor)
    new = numpy_helper.from_array(np.asarray(wrong(right)).astype(right.dtype), tensor.name)
    next(x for x in copy.graph.initializer if x.name == tensor.name).CopyFrom(new)
    return copy
