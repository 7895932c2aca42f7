"""Converts a model's floats, and counts what is lost."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

import lastbit as lb

from ..._arithmetic.formats import ALIASES, FLOATS
from ..progress import Progress
from ..wording import first_few
from .errors import UserError
from .folders import Model, TensorSet, open_folder, open_model
from .saving import holds, names_a_file, save_file
from .saving_folders import FolderPlan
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
        scales: The scales that belong to converted float8 or float4 tensors, and were not applied.
        unconverted: Files and tensors that were copied because they can't be read.
        left_out: Files that the output lacks.
    """

    converted: list[Losses] = field(default_factory=list)
    copied: list[str] = field(default_factory=list)
    counters: list[str] = field(default_factory=list)
    scales: list[str] = field(default_factory=list)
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
    chosen = {group: _choose(model, group, wanted, rounding.dtype, report, plan is not None) for group in sets}
    if not any(chosen.values()) and not report.counters:
        filtered = " pass --include and --exclude; check the patterns" if wanted else " to convert"
        unconverted = "".join(f"; {item.name}: {item.reason}" for item in report.unconverted[:1])
        raise UserError(f"{source}: no floating-point tensors{filtered}{unconverted}")

    with Progress(sum(tensor.size for tensors in chosen.values() for tensor in tensors.values())) as progress:
        results = {}
        for group, tensors in chosen.items():
            results[group] = replace(group.checkpoint, tensors=dict(group.checkpoint.tensors))
            for key, tensor in tensors.items():
                report.converted.append(losses := Losses(model.name(group, key), tensor.dtype.name, tensor.size))
                pieces = partial(rounding.pieces, key, tensor, losses, progress)
                results[group].tensors[key] = Tensor(rounding.dtype, tensor.shape, pieces)
        if plan:
            uniform = {group for group, result in results.items() if _is_uniform(group, result, rounding.dtype)}
            changed = {group: result for group, result in results.items() if chosen[group]}
            report.notes = plan.save(target, changed, rounding.dtype, uniform, force)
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


def _choose(
    model: Model, group: TensorSet, wanted: Filter, dtype: np.dtype, report: Report, keep_format: bool
) -> dict[str, Tensor]:
    """The tensors of a set to convert. The others go into the report."""
    selected, skipped = model.select(group, wanted)
    floats = {key: tensor for key, tensor in selected.items() if tensor.dtype.name in FLOATS}
    chosen = {key: tensor for key, tensor in floats.items() if not _is_counter(key, tensor)}
    if chosen and keep_format and group is not model.main and not holds(group.checkpoint.format, dtype):
        skipped.append(Skipped("file", str(group.file), f"its format has no {dtype.name}"))
        floats = chosen = {}
    keys = [*group.checkpoint.tensors, *group.checkpoint.unreadable]
    report.copied += [model.name(group, key) for key in keys if key not in chosen]
    report.counters += [model.name(group, key) for key in floats if key not in chosen]
    report.scales += [model.name(group, key) for key in _unapplied_scales(keys, chosen, dtype)]
    report.unconverted += [item for item in skipped if item.reason != FILTERED]
    return chosen


def _is_counter(key: str, tensor: Tensor) -> bool:
    """Named as a count, and whole. A quantizer's step size is named so too, and is no counter."""
    if not _COUNTER.search(key) or not 0 < tensor.size <= PIECE or len(tensor.shape) > 1:
        return False
    values = tensor.read().astype(np.float64)
    return bool(np.isfinite(values).all() and (values == np.round(values)).all())


def _unapplied_scales(keys: list[str], chosen: dict[str, Tensor], dtype: np.dtype) -> list[str]:
    """The scales in the modules of converted narrow floats, or else any scales in the file."""
    scales = dict.fromkeys(key for key in keys if "scale" in key.lower())
    narrow = [key for key, t in chosen.items() if t.dtype.itemsize == 1 and t.dtype != dtype and key not in scales]
    owners = {*narrow, *(key.rpartition(".")[0] for key in narrow)}
    return [key for key in scales if key.rpartition(".")[0] in owners] or (list(scales) if narrow else [])


def _is_uniform(group: TensorSet, result: Checkpoint, dtype: np.dtype) -> bool:
    """Whether all of a set's floats, counters aside, have this dtype once it is converted."""
    others = [key for key, t in result.tensors.items() if t.dtype.name in FLOATS and t.dtype != dtype]
    return all(_is_counter(key, group.checkpoint.tensors[key]) for key in others)


def _notes(report: Report) -> Iterator[str]:
    if report.scales:
        yield (
            f"Warning: float8 or float4 tensors were converted without their scales: {first_few(report.scales, 6)}."
            " A loader that does not apply those gets wrong weights. Dequantize with the library that wrote them."
        )
    if report.counters:
        yield f"Copied unchanged, as counters that rounding would stall: {first_few(report.counters)}."
    for action, items in (("Copied unconverted", report.unconverted), ("Left out", report.left_out)):
        for reason in dict.fromkeys(item.reason for item in items):
            yield f"{action}: {first_few((item.name for item in items if item.reason == reason), 20)} ({reason})."
