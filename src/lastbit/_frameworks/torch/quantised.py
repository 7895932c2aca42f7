"""How the weights of a quantised torch module say that they are, as torchao and torch.ao store them."""

from collections.abc import Iterator
from typing import Any

from ..layers import Scales

_MX_ELEMENTS = {"torch.float8_e4m3fn": "mxfp8_e4m3", "torch.float8_e5m2": "mxfp8_e5m2"}


def is_converted(module: Any) -> bool:
    """Whether torch.ao made it. Such a module says that it is training, but has no such mode."""
    return type(module).__module__.startswith(("torch.ao.nn.quantized", "torch.ao.nn.intrinsic.quantized"))


def scales_of(module: Any) -> Iterator[Scales]:
    """Those of the module's own weights."""
    is_table = hasattr(module, "num_embeddings")
    if is_converted(module):
        is_static = ".dynamic" not in type(module).__module__ and hasattr(module, "zero_point")
        inputs: Any = "calibrated" if is_static else "tensor"
        yield Scales("int8", None, inputs, everywhere=is_static, is_table=is_table, spare_input_bit=True)
    for weight in module.parameters(recurse=False):
        if hasattr(weight, "qdata") and hasattr(weight, "scale"):
            group = weight.numel() // weight.scale.numel() if weight.scale.numel() > 1 else None
            spare_bit = bool(getattr(weight, "reduce_range", False))
            yield Scales(_format(weight), group, _inputs(weight), spare_bit, is_table=is_table)


def _format(weight: Any) -> str:
    kind = type(weight).__name__
    if kind == "MXTensor":
        return _MX_ELEMENTS.get(str(weight.elem_dtype), "mxfp4_e2m1")
    if kind.startswith(("NVFP4", "Int4")):
        return "int4" if kind.startswith("Int4") else "nvfp4"
    return str(getattr(weight, "target_dtype", weight.qdata.dtype)).removeprefix("torch.")


def _inputs(weight: Any) -> Any:
    if getattr(weight, "act_quant_scale", None) is not None:
        return "calibrated"
    if settings := getattr(weight, "act_quant_kwargs", None):
        return "rows" if type(getattr(settings, "granularity", None)).__name__ == "PerRow" else "tensor"
    is_float8 = "float8" in str(getattr(weight, "activation_dtype", ""))
    return "tensor" if is_float8 else "rows" if getattr(weight, "activation_quantization", None) else "float"
