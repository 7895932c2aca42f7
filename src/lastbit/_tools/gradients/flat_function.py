"""The user's function at one precision, as a map between float64 vectors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from ..._frameworks import to_numpy
from .thresholds import FINER_THAN_16_BITS, FINER_THAN_SINGLE
from .user_function import MalformedGradient, UserFunction

_MOST_GROUPS = 4
"""Each group of outputs costs a gradient for every probe."""
_SCALE_PER_MEDIAN = 1.5
"""The deviation of normal values is about this many times their median size."""


@dataclass(frozen=True)
class Slot:
    """One array's place in a vector. A complex element takes two places."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    span: slice

    @property
    def size(self) -> int:
        return self.span.stop - self.span.start

    @property
    def limits(self) -> Any:
        return ml_dtypes.finfo(self.dtype)

    @property
    def smallest(self) -> float:
        """The magnitude below which a value may have been flushed to zero."""
        return float(self.limits.smallest_subnormal if self.dtype == np.float16 else self.limits.smallest_normal)

    def array(self, vector: np.ndarray) -> np.ndarray:
        """This slot's own values, rounded to its dtype and shaped."""
        if self.dtype.kind == "c":
            vector = np.ascontiguousarray(vector).view(np.complex128)
        return vector.astype(self.dtype).reshape(self.shape)

    def index(self, place: int) -> tuple[int, ...]:
        """The element at a place in the whole vector."""
        flat = (place - self.span.start) // (2 if self.dtype.kind == "c" else 1)
        return tuple(map(int, np.unravel_index(flat, self.shape)))

    def element(self, vector: np.ndarray, place: int) -> float | complex:
        """The whole element to which a place in the whole vector belongs."""
        if self.dtype.kind != "c":
            return float(vector[place]) + 0.0
        start = place - (place - self.span.start) % 2
        return complex(*vector[start : start + 2])

    def part(self, place: int) -> str:
        """Which part of a complex element a place holds, as Python writes it."""
        return (".real", ".imag")[(place - self.span.start) % 2] if self.dtype.kind == "c" else ""


@dataclass(frozen=True)
class Direction:
    """A displacement of the inputs, which is zero outside a span of whole slots."""

    span: slice
    v: np.ndarray
    keeps_ties: bool = False

    def only(self, places: np.ndarray | list[int]) -> "Direction":
        """The same displacement at some places of the span, and none elsewhere."""
        v = np.zeros_like(self.v)
        v[places] = self.v[places]
        return Direction(self.span, v)


def as_vector(array: np.ndarray) -> np.ndarray:
    return np.asarray(array, np.complex128 if np.iscomplexobj(array) else np.float64).ravel().view(np.float64)


def _slots(names: Sequence[str], arrays: Sequence[np.ndarray]) -> list[Slot]:
    slots, start = [], 0
    for name, array in zip(names, arrays, strict=True):
        stop = start + array.size * (2 if array.dtype.kind == "c" else 1)
        slots.append(Slot(name, array.shape, array.dtype, slice(start, stop)))
        start = stop
    return slots


def slot_at(slots: Sequence[Slot], place: int) -> Slot:
    return next(slot for slot in slots if place < slot.span.stop)


def output_groups(outputs: Sequence[Slot]) -> list[list[Slot]]:
    """A few runs of outputs, to be probed apart so that large ones don't hide small ones."""
    return [[outputs[i] for i in run] for run in np.array_split(range(len(outputs)), min(len(outputs), _MOST_GROUPS))]


def entry(function: "FlatFunction", place: int, output: int | None = None) -> dict[str, Any]:
    """The fields of a `Failure` that say which entry of the Jacobian it is."""
    slot = slot_at(function.inputs, place)
    fields = {"index": slot.index(place), "at": slot.element(function.x, place), "part": slot.part(place)}
    if output is None:
        return fields
    out = slot_at(function.outputs, output)
    return fields | {"output": out.name, "output_index": out.index(output), "output_part": out.part(output)}


def norm(values: np.ndarray) -> float:
    """The 2-norm, at any scale."""
    top = float(np.abs(values).max(initial=0.0))
    return top * float(np.sqrt(np.square(values / top).sum())) if 0 < top < np.inf else top


def typical(values: np.ndarray, default: float = 1.0) -> float:
    """The median magnitude, leaving out zeros and what isn't finite."""
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    return float(np.partition(sizes, sizes.size // 2)[sizes.size // 2]) if sizes.size else default


class FlatFunction:
    """The function under test, with its floating-point inputs widened to `wider` if that is given.

    Attributes:
        x, y: The checked inputs and the outputs there.
        eps: The spacing at 1 of the coarsest dtype. The search raises it if the function rounds more coarsely inside.
        forward: Whether `terms` takes forward mode, not reverse.
        missing: The inputs for which reverse mode gave no gradient at all.
    """

    def __init__(self, user_fn: UserFunction, wider: np.dtype | None = None) -> None:
        self.user_fn = user_fn
        self.calls = 0
        self.forward = False
        self.missing: set[str] = set()
        arrays = [
            a.values if wider is None else a.values.astype(np.promote_types(wider, a.values.dtype))
            for a in user_fn.arguments
        ]
        self._checked = [i for i, a in enumerate(user_fn.arguments) if a.checked]
        self._base = [self._wrap(i, array.copy()) for i, array in enumerate(arrays)]
        self.inputs = _slots([user_fn.arguments[i].name for i in self._checked], [arrays[i] for i in self._checked])
        self.x = np.concatenate([as_vector(arrays[i]) for i in self._checked])
        self.results = user_fn.call(self._base)
        outputs = [to_numpy(y) for y in self.results]
        self.outputs = _slots(user_fn.output_names, outputs)
        self.y = np.concatenate([as_vector(y) for y in outputs])
        self.eps = max(float(slot.limits.eps) for slot in (*self.inputs, *self.outputs))
        self.smallest = max(slot.smallest for slot in (*self.inputs, *self.outputs))
        self.whole = slice(0, self.x.size)
        self.scales = {
            slot.name: _SCALE_PER_MEDIAN * typical(self.x[slot.span], 1 / _SCALE_PER_MEDIAN) for slot in self.inputs
        }

    @property
    def is_16_bit(self) -> bool:
        return self.eps >= FINER_THAN_16_BITS

    @property
    def is_float64(self) -> bool:
        return self.eps <= FINER_THAN_SINGLE

    def in_wider_dtypes(self) -> Iterator["FlatFunction"]:
        """The same function in each wider dtype that it accepts and returns. Call it where float64 is allowed."""
        for dtype in (np.dtype(np.float64), np.dtype(np.float32)):
            if np.finfo(dtype).eps < self.eps:
                try:
                    wide = FlatFunction(self.user_fn, dtype)
                except Exception:
                    continue
                if wide.eps < self.eps and [s.span for s in wide.outputs] == [s.span for s in self.outputs]:
                    wide.forward = self.forward
                    yield wide

    def _wrap(self, argument: int, array: np.ndarray) -> Any:
        user_fn = self.user_fn
        x = user_fn.framework.from_numpy(array, user_fn.arguments[argument].original)
        return user_fn.storage.track(x) if user_fn.arguments[argument].checked and not user_fn.by_hand else x

    def _arrays(self, move: Direction | None, t: float) -> list[Any]:
        self.calls += 1
        arrays = list(self._base)
        if move is not None:
            point, start = self.x[move.span] + t * move.v, move.span.start
            for i, slot in zip(self._checked, self.inputs, strict=True):
                if start <= slot.span.start < move.span.stop:
                    arrays[i] = self._wrap(i, slot.array(point[slot.span.start - start : slot.span.stop - start]))
        return arrays

    def value(self, move: Direction | None = None, t: float = 1.0) -> np.ndarray:
        """The outputs at `x + t·v`. They are NaN if the function refuses that point, or changes shape there."""
        try:
            parts = [as_vector(to_numpy(y)) for y in self.user_fn.call(self._arrays(move, t))]
        except Exception:
            parts = []
        y = np.concatenate(parts) if parts else np.empty(0)
        return y if y.size == self.y.size else np.full(self.y.size, np.nan)

    def round_cotangent(self, u: np.ndarray) -> np.ndarray:
        """A cotangent as the outputs' dtypes hold it."""
        return np.concatenate([as_vector(slot.array(u[slot.span])) for slot in self.outputs])

    def _conjugate(self, array: np.ndarray) -> np.ndarray:
        conjugates = self.user_fn.autodiff.CONJUGATES and not self.user_fn.by_hand
        return np.asarray(array.conj()) if array.dtype.kind == "c" and conjugates else array

    def cotangent(self, output: int, array: np.ndarray) -> Any:
        """An array as the framework's cotangent for an output."""
        like = self.results[output]
        return self.user_fn.framework.from_numpy(self._conjugate(array), like if hasattr(like, "device") else None)

    def cotangents(self, u: np.ndarray) -> list[Any]:
        return [self.cotangent(i, slot.array(u[slot.span])) for i, slot in enumerate(self.outputs)]

    def pull(self, cotangents: Sequence[Any], move: Direction | None = None) -> np.ndarray:
        """The gradient for cotangents that are already the framework's."""
        g = np.zeros(self.x.size)
        for slot, gradient in zip(self.inputs, self.user_fn.pull(self._arrays(move, 1.0), cotangents), strict=True):
            if gradient is None:
                self.missing.add(slot.name)
                continue
            array = self._conjugate(to_numpy(gradient))
            if array.shape != slot.shape:
                raise MalformedGradient(slot.name, f"The gradient has shape {array.shape}, not {slot.shape}")
            g[slot.span] = as_vector(array.astype(complex) if slot.dtype.kind == "c" else array.real)
        return g

    def gradient(self, u: np.ndarray, move: Direction | None = None) -> np.ndarray:
        """`uᵀJ` at `x + move`. Away from `x` it is NaN if the function refuses the point."""
        try:
            return self.pull(self.cotangents(u), move)
        except Exception:
            if move is None:
                raise
            return np.full(self.x.size, np.nan)

    def terms(self, u: np.ndarray, direction: Direction, move: Direction | None = None) -> np.ndarray:
        """Numbers that add up to the framework's `uᵀJv` at `x + move`."""
        if not self.forward:
            return product(direction.v, self.gradient(u, move)[direction.span])
        v, user_fn = np.zeros(self.x.size), self.user_fn
        v[direction.span] = direction.v
        likes = [user_fn.arguments[i].original for i in self._checked]
        tangents = [
            user_fn.framework.from_numpy(s.array(v[s.span]), x) for s, x in zip(self.inputs, likes, strict=True)
        ]
        try:
            pushed = zip(self.outputs, user_fn.push(self._arrays(move, 1.0), tangents), strict=True)
            return product(
                u, np.concatenate([np.zeros(s.size) if t is None else as_vector(to_numpy(t)) for s, t in pushed])
            )
        except Exception:
            if move is None:
                raise
            return np.full(self.y.size, np.nan)

    def sizes(self) -> np.ndarray:
        """Each input's magnitude: its array's for a zero, and zero for what can't be moved."""
        sizes = np.where(np.isfinite(self.x), np.abs(self.x), 0.0)
        for slot in self.inputs:
            sizes[slot.span][self.x[slot.span] == 0] = self.scales[slot.name]
        return sizes

    def is_extreme(self, size: float) -> bool:
        """Whether the cube of this magnitude, as a derivative's formula may need, is out of range."""
        return abs(np.log2(size)) * 3 > -np.log2(self.smallest)


def product(weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    """`weights * values`, in which a weight of zero hides even NaN."""
    return np.where(weights == 0, 0.0, weights * values)
