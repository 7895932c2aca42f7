"""What a cast must do about a set's scales, so that each weight times its scale is kept."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from .dequantize import ELSEWHERE, Scheme, own_scale, scheme_of, times_scale
from .errors import UserError
from .folders import Model, TensorSet, is_index
from .formats.opening import read_json
from .quantized import Quantized, find_quantized, holds_codes, is_narrow_float, is_weight_scale, split_name
from .tensor import Tensor

_SHARD = re.compile(r"-\d+-of-0*(?!0*1\.)\d+\.")
# A dict or a file of scales, which are a quantizer's if there are narrow floats nearby.
_IN_SCALES = re.compile(r"(^|[./_])scales[./:]")
# The scales of packed weights, which a shard may hold apart from those weights.
_PACKED_SCALE = re.compile(r"\.(scales|SCB|(nested_)?(quant_map|absmax))$")
_WHOLE = "cast the whole folder"


@dataclass(frozen=True)
class ScalingPlan:
    """The floats in none of these are rounded as they stand.

    Attributes:
        kept: Scales and packed weights, which are copied.
        products: The weights that are converted together with their scales, each times its scale.
        applied: The scales of those weights and of their inputs, which the output lacks.
        config: The config.json whose account of the quantization no longer holds.
    """

    kept: set[str]
    products: dict[str, Tensor] = field(default_factory=dict)
    applied: set[str] = field(default_factory=set)
    config: Path | None = None


def plan_scaling(model: Model, group: TensorSet, selected: dict[str, Tensor], dtype: np.dtype) -> ScalingPlan:
    """Raises if converting the `selected` tensors would part a weight from its scale."""
    checkpoint = group.checkpoint
    quantized = find_quantized(checkpoint.tensors)
    kept = quantized.scales | quantized.packed | _scales_kept_apart(model, group)
    changing = [key for key, x in selected.items() if is_narrow_float(x) and x.dtype != dtype and key not in kept]
    if not changing:
        return ScalingPlan(kept)

    scheme = scheme_of(checkpoint)
    _check_whole(group, changing)
    scaled = [key for key in changing if key in quantized.weights]
    if bare := [key for key in changing if key not in quantized.weights]:
        _check_no_stray_scale(model, group, bare[0])
    if scaled and dtype.itemsize == 1:
        raise UserError(
            f"{checkpoint.path}: the scale of {scaled[0]!r} was chosen for {selected[scaled[0]].dtype.name}, not for "
            f"{dtype.name}; cast it to a wider dtype, or leave it as it is with --exclude"
        )

    modules = defaultdict(list)
    for key in checkpoint.tensors:
        modules[split_name(key)[0]].append(key)
    products = {key: times_scale(key, checkpoint, quantized, scheme, modules[split_name(key)[0]]) for key in scaled}
    for key in scaled:
        if (scale := own_scale(key, quantized)) not in selected:
            raise UserError(
                f"{checkpoint.path}: {key!r} means nothing without {scale!r}; "
                "make --include and --exclude take both, or neither"
            )
    remaining = [key for key in quantized.weights if key not in products]
    _check_config(scheme, changing[0], scaled, remaining)
    applied = _scales_used_up(quantized, scaled, remaining)
    return ScalingPlan(kept - applied, products, applied, scheme.config)


def _neighbours(model: Model, group: TensorSet) -> list[TensorSet]:
    return [other for other in model.sets if other.file.parent == group.file.parent]


def _scales_kept_apart(model: Model, group: TensorSet) -> set[str]:
    """The scales whose weights are in another dict or file."""
    tensors = group.checkpoint.tensors
    found = set(filter(_PACKED_SCALE.search, tensors)) if _SHARD.search(group.file.name) else set()
    nearby = (x for other in _neighbours(model, group) for x in other.checkpoint.tensors.values())
    if any(map(is_narrow_float, nearby)):
        found |= {key for key, x in tensors.items() if _IN_SCALES.search(model.name(group, key)) and not holds_codes(x)}
    return found


def _scales_used_up(quantized: Quantized, scaled: list[str], remaining: list[str]) -> set[str]:
    """The scales beside the converted weights, but for those that a weight in the same module may still need."""
    own = {own_scale(key, quantized) for key in scaled}
    needed = {name for key in remaining for name in quantized.weights[key] if name not in own}
    return {name for key in scaled for name in quantized.weights[key]} - needed


def _check_config(scheme: Scheme, example: str, scaled: list[str], remaining: list[str]) -> None:
    """A config calls the whole model quantized or not, so all its weights are dequantized or none is."""
    if scheme.config and not scaled:
        raise UserError(f"{scheme.config}: calls the model quantized, but {example!r} has no scale; {ELSEWHERE}")
    if scheme.config and remaining:
        raise UserError(
            f"{scheme.config}: could not describe the result, in which {scaled[0]!r} is dequantized and "
            f"{remaining[0]!r} is not; take all the quantized weights, or leave them all out with --exclude"
        )


def _check_whole(group: TensorSet, changing: list[str]) -> None:
    """One shard may hold a weight, and the next its scale."""
    path = group.checkpoint.path
    if group.checkpoint.shards:
        return
    for index in sorted(file for file in path.parent.glob("*.json") if is_index(file.name)):
        document = read_json(index)
        places = document.get("weight_map") if isinstance(document, dict) else None
        if isinstance(places, dict) and path.name in places.values():
            modules = {split_name(key)[0] for key in changing} | set(changing)
            for key, file in places.items():
                if file != path.name and "scale" in key.lower() and split_name(key)[0] in modules:
                    raise UserError(f"{path}: one of its weights needs {key!r}, which is in {file}; {_WHOLE}")
            return
    if _SHARD.search(path.name):
        raise UserError(f"{path}: a shard with no index, so {changing[0]!r} may have a scale in another; {_WHOLE}")


def _check_no_stray_scale(model: Model, group: TensorSet, key: str) -> None:
    """A narrow float with no scale beside it is taken as it stands, unless a scale nearby has no weight."""
    for other in _neighbours(model, group):
        tensors = other.checkpoint.tensors
        scales = {*filter(is_weight_scale, [*tensors, *other.checkpoint.metadata]), *_scales_kept_apart(model, other)}
        if stray := scales - find_quantized(tensors).paired:
            name = model.name(other, min(stray))
            raise UserError(
                f"{group.checkpoint.path}: can't tell whether {name!r} is the scale of {key!r}; {ELSEWHERE}"
            )
