"""Converts a model's floats, and counts what is lost.

The JSON of `lastbit cast` has the counts of `Losses` for each tensor, and the lists of `Report`.

A counter is copied, since an optimizer's step of 301 would become 300 in bfloat16 and never advance. It is a scalar or
vector of whole numbers whose name's last part has a word such as `step`, `count`, `epoch` or `iteration`. Tensors that
share memory under two names are converted and stored apart.

The output's name chooses its format:

- `.safetensors` is one file, even from shards. A torch file's other values, such as `epoch`, become metadata.
- `.npz` and `.npy` have no bfloat16, float8 or metadata.
- `.pt`, `.pth`, `.bin` and `.ckpt` keep the nesting and other values of a torch input.
- Any other name, if the input is a folder, gets the same files and subfolders, each set of weights in its own format.

One file takes only a folder's main weights, and the report names the other tensor files. If there are no main weights,
as in a diffusers pipeline, it takes every set under its full names. When a folder is written:

- A second format of the same weights, such as `pytorch_model.bin` beside `model.safetensors`, is left out if it holds
  the same bits, and converted otherwise. Hugging Face's `tf_model.h5`, `flax_model.msgpack` and `rust_model.ot` can't
  be converted and would be stale, so they are left out too. So are hidden files and broken links.
- Each index's `total_size` is updated. So is each `dtype` in each `config.json`, at any depth, if all the floats that
  it describes then share one dtype of 16 bits or more.
- The output may lie inside the input. An existing folder is replaced only if each file in it would be written anew, and
  what is replaced keeps its permissions.

In a quantized checkpoint:

- float8 weights with `weight_scale_inv` or `weight_scale`, for each tensor, row or block, go to 16 bits or more by
  rounding each exact product once. The output has neither the layers' scales nor `quantization_config`. To their own
  dtype, they are copied. Blocks are read from `config.json`, and without one they must divide the weight evenly into
  powers of two.
- A weight in float8 or float4 beside any other scale or zero point is refused, and the tensor in the way is named.
- It is refused to move a scaled weight to another float8 format, to convert a shard whose scales are in another, and to
  dequantize only part of what one config describes.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import lastbit as lb

from ..._arithmetic.formats import ALIASES, FLOATS
from ..progress import Progress
from ..wording import first_few
from .errors import UserError
from .folders import Model, TensorSet, open_folder, open_model
from .quantized import is_activation_scale
from .saving import holds, names_a_file, save_file
from .saving_folders import Conversion, FolderPlan
from .scaling_plan import ScalingPlan, plan_scaling
from .selection import FILTERED, Filter, Skipped
from .tensor import PIECE, Checkpoint, Tensor

TARGETS = (
    "float64",
    "float32",
    "float16",
    "bfloat16",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
)
# A word in the last part of a name, as in state.0.step, global_step or num_updates.
_COUNTER_WORDS = "steps?|counts?|counter|iters?|iterations?|epochs?|updates|tracked|averaged|seen"
_COUNTER = re.compile(rf"((^|[./_])({_COUNTER_WORDS})(_\w+)?|(^|[./])t)(\.\d+)?$", re.IGNORECASE)


@dataclass
class Losses:
    """Counts of one tensor's elements.

    Attributes:
        overflowed: Became infinite or NaN.
        clamped: Lay beyond the largest finite value, and became that.
        zeroed: Were not zero, and became zero.
    """

    name: str
    dtype: str
    size: int
    overflowed: int = 0
    clamped: int = 0
    zeroed: int = 0

    def add(self, before: np.ndarray, after: np.ndarray) -> None:
        target = FLOATS[after.dtype.name]
        with np.errstate(invalid="ignore"):
            size = np.abs(before.astype(np.float64 if before.itemsize == 8 else np.float32, copy=False))
            large = np.flatnonzero(size > min(target.max, float(np.finfo(size.dtype).max)))
            rounded = np.abs(after[large].astype(np.float64))
            self.clamped += int(np.count_nonzero(rounded == target.max))
            self.overflowed += int(np.count_nonzero(~np.isfinite(rounded) & (rounded != size[large])))
            small = np.flatnonzero(size < float(target._value(1)))
            self.zeroed += int(np.count_nonzero((size[small] != 0) & (after[small] == 0)))


def target_named(name: str, option: str, allowed: Sequence[str] = TARGETS) -> np.dtype:
    name = ALIASES.get(name.lower(), name.lower())
    if name not in allowed:
        raise UserError(f"{option} takes one of {', '.join(allowed)}; not {name!r}")
    return np.dtype(name)


def tensor_seed(seed: int, name: str) -> int:
    """A tensor's own seed, which depends on its name and not on its place in the file."""
    return int.from_bytes(hashlib.sha256(seed.to_bytes(8, "little") + name.encode()).digest()[:8], "little")


@dataclass(frozen=True)
class Rounding:
    """To nearest even, or stochastically if there is a seed."""

    dtype: np.dtype
    seed: int | None
    saturate: bool

    def pieces(self, key: str, tensor: Tensor, losses: Losses, progress: Progress) -> Iterator[np.ndarray]:
        progress.name(losses.name)
        seed = None if self.seed is None else tensor_seed(self.seed, key)
        for index, piece in enumerate(tensor.pieces()):
            if seed is None:
                result = lb.cast(piece, self.dtype, saturate=self.saturate)
            else:
                result = lb.stochastic_cast(
                    piece, self.dtype, seed, alg="philox", offset=index * PIECE, saturate=self.saturate
                )
            losses.add(piece, result)
            progress.advance(piece.size)
            yield result


@dataclass
class Report:
    """Every tensor that was written is in `converted` or `copied`.

    Attributes:
        counters: The floats that were copied because they count something.
        scales: The scales of converted float8 or float4 weights. They were multiplied in, and the output lacks them.
        quantized: The floats that were copied because they are scales or packed weights.
        unconverted: Files and tensors that were copied because they can't be read.
        left_out: Files that the output lacks.
    """

    converted: list[Losses] = field(default_factory=list)
    copied: list[str] = field(default_factory=list)
    counters: list[str] = field(default_factory=list)
    scales: list[str] = field(default_factory=list)
    quantized: list[str] = field(default_factory=list)
    unconverted: list[Skipped] = field(default_factory=list)
    left_out: list[Skipped] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def cast(source: Path, target: Path, rounding: Rounding, wanted: Filter, force: bool) -> Report:
    model, report = _open(source, target, wanted), Report()
    plan = None if names_a_file(target) or model.folders is None else FolderPlan(model)
    if plan:
        sets, report.left_out, report.unconverted = plan.sets, plan.left_out, plan.unconverted
    else:
        sets = [model.main] if model.main else model.sets
        report.left_out = list(_beyond_one_file(model, sets))
    choices = {group: _choose(model, group, wanted, rounding.dtype, report, plan is not None) for group in sets}
    chosen = {group: choice.tensors for group, choice in choices.items()}
    if not plan:
        _check_no_stale_config(choices.values(), target)
    if not (any(chosen.values()) or report.counters or report.quantized):
        filtered = " pass --include and --exclude; check the patterns" if wanted else " to convert"
        unconverted = "".join(f"; {item.name}: {item.reason}" for item in report.unconverted[:1])
        raise UserError(f"{source}: no floating-point tensors{filtered}{unconverted}")

    with Progress(sum(tensor.size for tensors in chosen.values() for tensor in tensors.values())) as progress:
        results = {}
        for group, tensors in chosen.items():
            stored, applied = group.checkpoint.tensors, choices[group].scaling.applied
            results[group] = replace(group.checkpoint, tensors={k: x for k, x in stored.items() if k not in applied})
            for key, tensor in tensors.items():
                report.converted.append(losses := Losses(model.name(group, key), stored[key].dtype.name, tensor.size))
                pieces = partial(rounding.pieces, key, tensor, losses, progress)
                results[group].tensors[key] = Tensor(rounding.dtype, tensor.shape, pieces)
        if plan:
            uniform = {
                group for group in sets if _is_uniform(group, results[group], rounding.dtype, choices[group].scaling)
            }
            changed = {group: result for group, result in results.items() if chosen[group]}
            dequantized = {group for group, choice in choices.items() if choice.scaling.config}
            report.notes = plan.save(target, Conversion(changed, rounding.dtype, uniform, dequantized), force)
        else:
            report.notes = save_file(results[model.main] if model.main else model.merge(results), target, force)

    report.converted.sort(key=lambda row: (-row.overflowed, -row.clamped, -row.zeroed, row.name))
    report.copied.sort()
    report.notes = [*_notes(report), *report.notes]
    return report


def _open(source: Path, target: Path, wanted: Filter) -> Model:
    if source.is_dir():
        return open_folder(source, wanted, without=target)
    if source.suffix.lower() == ".json" and source.is_file() and not names_a_file(target):
        return open_folder(source.parent, wanted, index=source.name, without=target)
    return open_model(source, wanted)


def _beyond_one_file(model: Model, kept: list[TensorSet]) -> Iterator[Skipped]:
    for group in model.sets:
        if group not in kept:
            yield Skipped("file", str(group.file), "one file takes the main weights alone; write a folder to keep all")
    for file, reason in model.unread_tensor_files.items():
        yield Skipped("file", str(file), reason)


class _Choice(NamedTuple):
    """The tensors of a set to convert, each times its scale if it has one, and what becomes of the scales."""

    tensors: dict[str, Tensor]
    scaling: ScalingPlan


def _choose(
    model: Model, group: TensorSet, wanted: Filter, dtype: np.dtype, report: Report, keep_format: bool
) -> _Choice:
    """The tensors that are not chosen go into the report."""
    selected, skipped = model.select(group, wanted)
    floats = {key: tensor for key, tensor in selected.items() if tensor.dtype.name in FLOATS}
    counters = [key for key, tensor in floats.items() if _is_counter(key, tensor)]
    fits = not keep_format or group is model.main or holds(group.checkpoint.format, dtype)
    if not fits and len(floats) > len(counters):
        skipped.append(Skipped("file", str(group.file), f"its format has no {dtype.name}"))
        selected, floats, counters = {}, {}, []
    scaling = plan_scaling(model, group, selected, dtype)
    unrounded = {*counters, *scaling.kept, *scaling.applied}
    chosen = {key: tensor for key, tensor in floats.items() if key not in unrounded} | scaling.products

    def names(keys: Iterable[str]) -> list[str]:
        return [model.name(group, key) for key in keys]

    keys = [*group.checkpoint.tensors, *group.checkpoint.unreadable]
    report.copied += names(key for key in keys if key not in chosen and key not in scaling.applied)
    report.counters += names(counters)
    report.scales += names(sorted(scaling.applied))
    report.quantized += names(sorted(scaling.kept & floats.keys()))
    report.unconverted += [item for item in skipped if item.reason != FILTERED]
    return _Choice(chosen, scaling)


def _check_no_stale_config(choices: Iterable[_Choice], target: Path) -> None:
    for choice in choices:
        if (config := choice.scaling.config) and config.parent.resolve() == target.parent.resolve():
            raise UserError(
                f"{target}: its weights would be dequantized, but {config} beside it would still call them "
                "quantized; cast the whole folder, or write the file elsewhere"
            )


def _is_counter(key: str, tensor: Tensor) -> bool:
    """Named as a count, and whole. A quantizer's step size is named so too, and is no counter."""
    if not _COUNTER.search(key) or not 0 < tensor.size <= PIECE or len(tensor.shape) > 1:
        return False
    values = tensor.read().astype(np.float64)
    return bool(np.isfinite(values).all() and (values == np.round(values)).all())


def _is_uniform(group: TensorSet, result: Checkpoint, dtype: np.dtype, scaling: ScalingPlan) -> bool:
    """Whether all of a set's floats, counters and activations' scales aside, have this dtype once it is converted."""
    kept = set(filter(is_activation_scale, scaling.kept))
    others = [key for key, t in result.tensors.items() if t.dtype.name in FLOATS and t.dtype != dtype]
    return all(key in kept or _is_counter(key, group.checkpoint.tensors[key]) for key in others)


def _notes(report: Report) -> Iterator[str]:
    if report.scales:
        yield f"Weights were multiplied by their scales, so the output has no {first_few(report.scales)}."
    if report.quantized:
        yield f"Copied unchanged, as scales or packed weights of a quantized model: {first_few(report.quantized)}."
    if report.counters:
        yield f"Copied unchanged, as counters that rounding would stall: {first_few(report.counters)}."
    for action, items in (("Copied unconverted", report.unconverted), ("Left out", report.left_out)):
        for reason in dict.fromkeys(item.reason for item in items):
            yield f"{action}: {first_few((item.name for item in items if item.reason == reason), 20)} ({reason})."
