"""The precision that a kernel is held to. It comes from the inputs or from the user, and never from a narrow output."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from ..._api.arguments import name_of
from ..._arithmetic.formats import FLOATS
from ..._frameworks.interception import Precision, is_inexact
from .roundings import unit_of

_SINGLE = np.dtype(np.float32)
_HALF = np.dtype(np.float16)
_BRAIN = np.dtype(ml_dtypes.bfloat16)
_EIGHT_BITS = [name for name in FLOATS if name.startswith(("float8_e4m3", "float8_e5m2"))]
_NAMES = ("float64", "float32", "tf32", "float16", "bfloat16", *_EIGHT_BITS)


@dataclass(frozen=True)
class KernelPrecision:
    """What a right kernel may round to.

    Attributes:
        unit: The largest relative error of one rounding in its arithmetic.
        finest_output: The same for its widest output.
        dtypes: The dtypes that are wide enough for an output.
        stated: Whether the user named it. It then holds for every input, whatever that input's dtype.
        input_unit: For an 8-bit format, the rounding of the inputs to it. Nobody computes in 8 bits.
    """

    unit: float
    finest_output: float
    dtypes: tuple[np.dtype, ...]
    stated: bool = False
    input_unit: float = 0.0

    def unit_of_input(self, dtype: np.dtype) -> float:
        return self.unit if self.stated or not _computes(dtype) else min(self.unit, unit_of(dtype))

    def dtypes_for(self, result: Precision | None) -> list[np.dtype]:
        """Those that are wide enough for one result. A narrow input excuses none that comes from wider inputs alone."""
        # Beside a wider output, even a sum with a narrow term takes the wider precision.
        is_traced = result is not None and result.varies and not self.stated and self.finest_output >= self.unit
        own = [dtype for dtype in self.dtypes if result and unit_of(dtype) <= result.unit]
        return own if is_traced and own else list(self.dtypes)


def precision_name(precision: object) -> str | None:
    """The user's `precision=`, which may be any framework's dtype."""
    if precision is None:
        return None
    name = name_of(precision)
    if name not in _NAMES:
        raise ValueError(f"precision must be one of {', '.join(_NAMES)}, not {precision!r}")
    return name


def kernel_precision(
    stated: str | None,
    inputs: Sequence[np.dtype],
    outputs: Sequence[np.dtype],
    weights: Callable[[], Iterable[str]],
) -> KernelPrecision:
    """`weights` names the dtypes of the arrays that the functions hold. They count if no input is a float."""
    given = [_real(dtype) for dtype in inputs if _computes(dtype)]
    widest_output = min((_real(dtype) for dtype in outputs if _computes(dtype)), key=unit_of, default=_SINGLE)
    finest = unit_of(widest_output)
    if stated == "tf32":
        return KernelPrecision(unit_of(_HALF), finest, (*given, _SINGLE), stated=True)
    if stated in _EIGHT_BITS:
        dtype = np.dtype(stated)
        return KernelPrecision(unit_of(_BRAIN), finest, (*given, dtype), stated=True, input_unit=unit_of(dtype))
    if stated is not None:
        dtype = np.dtype(stated)
        return KernelPrecision(unit_of(dtype), finest, (*given, dtype), stated=True)
    if any(is_inexact(dtype) and not _computes(dtype) for dtype in inputs):
        # An 8-bit input is coarser than any dtype that the kernel could work in.
        unit = max(map(unit_of, [*given, widest_output]))
        is_narrowed = unit > max(map(unit_of, given), default=0.0)
        return KernelPrecision(unit, finest, (*given, _HALF, _BRAIN), stated=is_narrowed)
    if not given:
        given = [widest_output if finest <= unit_of(_SINGLE) or widest_output.name in weights() else _SINGLE]
    return KernelPrecision(max(map(unit_of, given)), finest, tuple(given))


def grid_for(own: np.dtype, allowed: Sequence[np.dtype]) -> np.dtype:
    """The real dtype whose rounding an output is excused: its own, unless all the allowed ones are wider."""
    allowed = [_real(dtype) for dtype in allowed if is_inexact(dtype)]
    if is_inexact(own) and any(_holds(own, dtype) for dtype in allowed):
        return _real(own)
    return max(allowed, key=unit_of)


def _holds(wide: np.dtype, narrow: np.dtype) -> bool:
    ours = ml_dtypes.finfo(wide)
    theirs = ml_dtypes.finfo(narrow)
    return bool(ours.nmant >= theirs.nmant and ours.nexp >= theirs.nexp)


def _computes(dtype: np.dtype) -> bool:
    return is_inexact(dtype) and dtype.itemsize > 1


def _real(dtype: np.dtype) -> np.dtype:
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype
