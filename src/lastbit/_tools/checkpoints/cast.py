"""Converts a checkpoint's floats, and counts what is lost."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

import lastbit as lb

from ..._arithmetic.formats import ALIASES, FLOATS
from .errors import UserError
from .formats import open_checkpoint
from .progress import Meter, Progress
from .saving import save
from .tensor import PIECE, Tensor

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


def cast(
    source: Path,
    target: Path,
    dtype: np.dtype,
    seed: int | None,
    saturate: bool,
    include: Sequence[str],
    exclude: Sequence[str],
    force: bool,
    progress: Progress,
) -> tuple[list[Losses], list[str], list[str]]:
    checkpoint = open_checkpoint(source)
    tensors = checkpoint.select()
    chosen = {name: t for name, t in checkpoint.select(include, exclude).items() if t.dtype.name in FLOATS}
    if not chosen:
        filtered = " pass --include and --exclude; check the patterns" if include or exclude else " to convert"
        raise UserError(f"{source}: no floating-point tensors{filtered}")
    losses = {name: Losses(name, tensor.dtype.name, tensor.size) for name, tensor in chosen.items()}

    def converted(name: str, meter: Meter) -> Iterator[np.ndarray]:
        meter.name(name)
        key = None if seed is None else tensor_seed(seed, name)
        for index, piece in enumerate(chosen[name].pieces()):
            if key is None:
                result = lb.cast(piece, dtype, saturate=saturate)
            else:
                result = lb.stochastic_cast(piece, dtype, key, alg="philox", offset=index * PIECE, saturate=saturate)
            losses[name].add(piece, result)
            meter.advance(piece.size)
            yield result

    with progress(sum(tensor.size for tensor in chosen.values())) as meter:
        tensors |= {name: Tensor(dtype, t.shape, partial(converted, name, meter)) for name, t in chosen.items()}
        # Loaders round every weight to the dtype in config.json, so it changes only when all of them did.
        whole = dtype.itemsize > 1 and all(t.dtype == dtype for t in tensors.values() if t.dtype.name in FLOATS)
        notes = save(replace(checkpoint, tensors=tensors), target, force=force, dtype=dtype.name if whole else None)

    rows = sorted(losses.values(), key=lambda row: (-row.overflowed, -row.clamped, -row.zeroed, row.name))
    copied = sorted(tensors.keys() - chosen.keys())
    return rows, copied, notes
