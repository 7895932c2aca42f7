"""Finds a checkpoint's quantized weights, and the scales without which their values mean nothing."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ..._arithmetic.formats import FLOATS
from .tensor import Tensor

# In a name's last part, these mark a scale, a zero point or a codebook, but only beside a quantized weight.
_SCALE_WORDS = re.compile(
    r"scale|absmax|amax|zero|quant_map|qmap|codebook|centroid|biases|^_shift$|^scb$", re.IGNORECASE
)
_LEARNED = re.compile(r"logit_scale|layer_scale|scale_shift")
# These are a weight's scale wherever they stand.
_WEIGHT_SCALE = re.compile(r"(weight_(global_)?scales?(_2)?|scale_inv|scale_weight|\.absmax)$")
# These are a quantizer's in a checkpoint that has quantized weights.
_ACTIVATION_SCALE = re.compile(r"(^|[./_])(input|output|activation|q|k|v|kv|prob|cache)_scale(_ub)?$")
# bitsandbytes may store its packed bytes in a float dtype. Only this neighbour tells.
_PACKED_MARK = ".absmax"


def split_name(key: str) -> tuple[str, str]:
    """A tensor's module, and its name in that."""
    cut = max(key.rfind("."), key.rfind("/"))
    return key[: max(cut, 0)], key[cut + 1 :]


def is_narrow_float(tensor: Tensor) -> bool:
    return tensor.dtype.name in FLOATS and tensor.dtype.itemsize == 1


def holds_codes(tensor: Tensor) -> bool:
    """Whether it is in a narrow float format for values. float8_e8m0fnu is for scales alone."""
    return is_narrow_float(tensor) and tensor.dtype.name != "float8_e8m0fnu"


def is_weight_scale(name: str) -> bool:
    return bool(_WEIGHT_SCALE.search(name))


def is_activation_scale(key: str) -> bool:
    return bool(_ACTIVATION_SCALE.search(key))


@dataclass(frozen=True)
class Quantized:
    """What a set of tensors holds of a quantizer's.

    Attributes:
        weights: Each weight that is stored as codes, with the scales that stand beside it.
        scales: All that must not be rounded: those scales, the activations', and any whose weights are elsewhere.
        packed: The weights whose bytes are no floats, whatever their dtype says.
    """

    weights: dict[str, list[str]]
    scales: set[str]
    packed: set[str]

    @property
    def paired(self) -> set[str]:
        """The scales that stand beside a weight."""
        return {key for scales in self.weights.values() for key in scales}


def find_quantized(tensors: Mapping[str, Tensor]) -> Quantized:
    by_owner = _scales_by_owner(key for key, tensor in tensors.items() if _may_be_a_scale(key, tensor))
    packed = {key for key in tensors if key + _PACKED_MARK in tensors}
    weights = {}
    for key, tensor in tensors.items():
        if key in packed or (_may_be_codes(key, tensor) and not _may_be_a_scale(key, tensor)):
            beside = [*by_owner.get(split_name(key)[0], []), *by_owner.get(key, [])]
            if beside:
                weights[key] = beside
    scales = {key for beside in weights.values() for key in beside}
    scales |= set(filter(is_weight_scale, tensors))
    if scales:
        scales |= set(filter(is_activation_scale, tensors))
    return Quantized(weights, scales, packed)


def _may_be_codes(key: str, tensor: Tensor) -> bool:
    """A narrow float, or an array of small integers. torch keeps indices and counts in 64 bits."""
    is_small_integer = tensor.dtype.kind in "iu" and tensor.dtype.itemsize <= 4 and bool(tensor.shape)
    return (is_narrow_float(tensor) or is_small_integer) and split_name(key)[1] != "bias"


def _may_be_a_scale(key: str, tensor: Tensor) -> bool:
    name = split_name(key)[1]
    if name == "scale" and holds_codes(tensor):
        return False  # a norm's gain, in a model that was cast whole
    return bool(_SCALE_WORDS.search(name)) and not _LEARNED.search(name)


def _scales_by_owner(scales: Iterable[str]) -> dict[str, list[str]]:
    """The scales of each module or tensor. One in a submodule such as `weight_quantizer` is its parent's."""
    found = defaultdict(list)
    for key in scales:
        owner = split_name(key)[0]
        parent, name = split_name(owner)
        found[parent if "quant" in name.lower() else owner].append(key)
    return found
