"""What each of a checkpoint's tensors would lose in narrower formats.

Each float tensor is rounded to nearest by `quantize`. The one with the largest error in any format comes first.

- `float8` is e4m3fn with no scale, as `lastbit cast` writes it. A value too large for it, or for float16, shows as
  `overflow`.
- `mxfp8` has e4m3 elements, and `nvfp4` has `tensor_scale="auto"`. A tensor is taken as its first axis by the rest, and
  blocks run along those rows.
- Tensors that are empty, hold no floats, or hold NaN or infinity are named below the table. Excluded ones are counted.
- In JSON, each of `sections.formats.rows` has keys such as "mxfp4 error", whose `value` is a fraction, not a
  percentage. An overflow is "Infinity".
"""

import math
from collections.abc import Iterator, Sequence
from statistics import median
from typing import NamedTuple

import numpy as np

import lastbit as lb

from ..checkpoints.tensor import PIECE
from ..wording import first_few
from .section import Audit, Cell, Finding, Plot, Section

FORMATS = {"float16": "float16", "float8": "float8_e4m3fn", "mxfp8": "mxfp8", "mxfp4": "mxfp4", "nvfp4": "nvfp4"}
_NOTE = (
    "For each tensor, rounded to nearest: its relative L2 error, and the share of its non-zero values that become zero."
    " The tensor with the largest error in any format comes first. float8 is e4m3fn with no scale, and nvfp4 has"
    ' tensor_scale="auto". A tensor is taken as its first axis by the rest, and blocks run along its rows.'
)
_MOST = 0.5


class Loss(NamedTuple):
    error: float  # infinite if a value overflows
    zeroed: float


def run(audit: Audit) -> Section | None:
    if audit.tensors is None:
        return None
    losses = {}
    for name, tensor in audit.tensors():
        audit.progress(name)
        losses[name] = _measure(tensor)
    names = sorted(losses, key=lambda name: (sorted(-loss.error for loss in losses[name].values()), name))
    columns = ["tensor", *(f"{format} {field}" for format in FORMATS for field in Loss._fields)]
    rows: list[list[str | Cell]] = [
        [name, *(cell for loss in losses[name].values() for cell in _cells(loss))] for name in names
    ]
    by_format = {format: {name: losses[name][format] for name in names} for format in FORMATS}
    plots = [_plot(by_format, "error", "Relative L2 error"), _plot(by_format, "zeroed", "Values that become zero")]
    return Section("Narrower formats", _NOTE, columns, rows, list(_findings(by_format)), plots, tall_headings=True)


def _pieces(tensor: np.ndarray) -> Iterator[np.ndarray]:
    """Whole blocks of the tensor as a matrix, in a dtype that adds no error of its own to a 16-bit tensor's."""
    matrix = tensor.reshape(len(tensor) if tensor.ndim > 1 else 1, -1)
    height = max(1, PIECE // matrix.shape[1])
    for top in range(0, len(matrix), height):
        for left in range(0, matrix.shape[1], PIECE):
            piece = matrix[top : top + height, left : left + PIECE]
            yield piece if piece.itemsize >= 4 else lb.cast(piece, "float32")


def _measure(tensor: np.ndarray) -> dict[str, Loss]:
    peaks = np.array([np.abs(piece).max() for piece in _pieces(tensor)])
    if not peaks.any():
        return dict.fromkeys(FORMATS, Loss(0.0, 0.0))
    outer = lb.quantize(peaks, "nvfp4", tensor_scale="auto", return_parts=True)[2]
    # Only the norm of a float64 tensor can leave float64's range.
    shift = -math.frexp(peaks.max())[1] if peaks.itemsize == 8 else 0

    def norm(x: np.ndarray) -> float:
        return float(lb.norm(np.ldexp(x, shift) if shift else x, dtype="float64"))

    size, count, errors, kept = 0.0, 0, dict.fromkeys(FORMATS, 0.0), dict.fromkeys(FORMATS, 0)
    for piece in _pieces(tensor):
        size, count = math.hypot(size, norm(piece)), count + int(np.count_nonzero(piece != 0))
        for format, name in FORMATS.items():
            rounded = lb.quantize(piece, name, tensor_scale=outer if name == "nvfp4" else None)
            kept[format] += int(np.count_nonzero(rounded != 0))
            error = norm(np.subtract(rounded, piece, out=rounded))
            errors[format] = math.hypot(errors[format], math.inf if math.isnan(error) else error)
    return {format: Loss(errors[format] / size, (count - kept[format]) / count) for format in FORMATS}


def _percent(share: float) -> str:
    if 0 < share < 1e-4:
        return "<0.01%"
    return "overflow" if math.isinf(share) else f"{share:.2%}" if share else "0"


def _cells(loss: Loss) -> list[Cell]:
    return [Cell(_percent(share), share, False if share > _MOST else None) for share in loss]


def _findings(by_format: dict[str, dict[str, Loss]]) -> Iterator[Finding]:
    medians = (f"{format} {_percent(median(x.error for x in own.values()))}" for format, own in by_format.items())
    yield Finding(f"The median tensor's error: {', '.join(medians)}.")
    for format, own in by_format.items():
        advice = "Keep such tensors in a wider format" + (", or scale them first." if "float" in format else ".")
        for what, names in (
            ("overflows", [name for name, loss in own.items() if math.isinf(loss.error)]),
            ("zeroes most values", [name for name, loss in own.items() if loss.zeroed > _MOST]),
        ):
            if names:
                yield Finding(f"{format} {what} in {len(names):,} of {len(own):,} tensors: {first_few(names)}.", advice)


def _plot(by_format: dict[str, dict[str, Loss]], field: str, title: str) -> Plot:
    series: dict[str, Sequence[float]] = {
        format: sorted((100 * getattr(loss, field) for loss in own.values()), reverse=True)
        for format, own in by_format.items()
    }
    return Plot(title, "tensors, worst first in each format", "percent", range(1, len(series["float16"]) + 1), series)
