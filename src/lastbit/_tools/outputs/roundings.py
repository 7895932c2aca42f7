"""Monte Carlo arithmetic: each operation runs in float64, and moves by a random rounding of the kernel's dtype.

The moves stand for any right kernel, and not only for the reference as written. So a sum's terms move too, as they
would if the kernel scaled or split them first.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from ..._frameworks.interception import Operation, Precision, Value, holds_floats, is_inexact, widen
from ..checks.patterns import TINY

GAIN = 4.0
"""Moves are this many times a rounding, so that a few runs tip every comparison that a kernel's rounding might."""

SINGLE_UNIT = 2.0**-24
"""One rounding of float32, and so of any accumulator."""
FINER_THAN_SINGLE = 2.0**-40
"""Only float64's unit is below this."""

# One rounding of float16, as a part of a normal value, and as an amount for a subnormal one.
_HALF_UNIT = 2.0**-11
_HALF_SUBNORMAL_ERROR = 2.0**-25

_DOUBLE_UNIT = 2.0**-50
"""This is raised above a rounding of float64, to cover the reference's own."""
_SAFE_SQUARES = (1e-200, 1e200)
"""A sum of squares between these has lost nothing to overflow or underflow."""
_LARGEST_MOVE = 0.9
"""A move by less than the whole of a value keeps its sign."""
_ACCUMULATION = 16
"""A longer chain of additions is a sum, which a kernel should keep in its accumulator's dtype."""
_AFTER_A_SUM = 2
"""The `roundings` of a sum's result."""
_CONSTANT_SHARE = 1 / 4
"""The least part of a rounding by which a kernel's constant is taken to be off."""
_NEGLIGIBLE = 64
"""An accumulator's errors need no walk along the axis if the terms' own are this many times larger."""
_LAST_PLACES = {"quotient": 2, "function": 3}
"""A GPU's results are good to so many of float32's roundings."""
_BIAS_SHARE = 1 / 8
"""Long sums of one sign are biased, by this part of their error."""
_FUSED_SUMS = 3
"""A fused operation may hold so many sums, whose terms cancel out of sight."""
_REACH_OF_ONE = 3
"""A function that is computed beside 1 errs as a value this many times its typical one does, up to 1."""
_AFTER_A_MAXIMUM = 1.2
"""The roundings in a value less its row's maximum: its own, and a little for the maximum's."""
_BESIDE_ONE = ("elu", "expm1", "log1p", "selu", "softplus")
_OFTEN_BY_EXP = ("cos", "erf", "erfc", "sin", "tanh", *_BESIDE_ONE)
_SIGMOIDS = ("expit", "logistic", "sigmoid")
_DIVISIONS = ("floordiv", "floordivide", "floormod", "fmod", "mod", "rem", "remainder")
_COMPARISONS = frozenset("eq equal ge greater greaterequal gt le less lessequal lt ne notequal".split())  # noqa: SIM905


@cache
def unit_of(dtype: np.dtype) -> float:
    """The largest relative error of a rounding."""
    return max(float(ml_dtypes.finfo(dtype).eps) / 2, _DOUBLE_UNIT)


def round_to(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The nearest values of a dtype, as float64."""
    return widen(x.astype(dtype))


def is_mask(x: np.ndarray) -> bool:
    return bool(((x == 0) | (x == 1)).all())


def root_mean_square(x: np.ndarray, axis: int | None = None) -> Any:
    """Of the finite magnitudes, at any scale. An axis is kept."""
    if axis is None and _SAFE_SQUARES[0] < (squares := np.vdot(x, x).real) < _SAFE_SQUARES[1]:
        return np.sqrt(squares / x.size)
    sizes = np.nan_to_num(np.abs(x), posinf=0.0)
    top = sizes.max(axis, initial=np.finfo(np.float64).tiny, keepdims=axis is not None)
    count = max(sizes.size if axis is None else sizes.shape[axis], 1)
    return top * np.sqrt(np.square(sizes / top).sum(axis, keepdims=axis is not None) / count)


class RandomRoundings:
    """An `Arithmetic` for one run. With no generator it moves nothing, and so gives the true result.

    Attributes:
        has_steps: Whether a rounded value met a comparison or the like, so that a result may jump.
        has_ranking: Whether values were ranked, so that an index may be any of several.
        has_factors: Whether a whole array was scaled by a number that a kernel might round.
        escaped: Whether some of the work was out of sight.
    """

    def __init__(self, working: float, finest_output: float, rng: np.random.Generator | None = None) -> None:
        """`working` is the unit of the kernel's coarsest dtype."""
        self.working = working
        self._finest_output = finest_output
        self._rng = rng
        self.accumulator = min(working, SINGLE_UNIT)
        self.has_steps = self.has_ranking = self.has_factors = self.escaped = False

    def escape(self) -> None:
        self.escaped = True

    def held(self, rank: int, floating: bool) -> Precision:
        """Matrices are weights, which a kernel may round. Vectors may be such things as RoPE's frequencies."""
        return Precision(self.working, True) if floating and rank >= 2 else Precision(self.accumulator, False)

    def join(self, precisions: Sequence[Precision], dtype: np.dtype | None = None) -> Precision:
        if not precisions:
            own = unit_of(dtype) if dtype is not None and is_inexact(dtype) and dtype.itemsize > 1 else 0.0
            return Precision(max(own, self.accumulator), False)
        varying = [p for p in precisions if p.varies]
        unit = max(p.unit for p in varying or precisions)
        return Precision(unit, bool(varying), max(p.roundings for p in precisions))

    def cast(self, value: Value, dtype: np.dtype) -> Value:
        """A cast to a dtype narrower than the kernel's is part of the function, and is really made."""
        data, precision = value.data, value.precision or self.join([])
        data = data.astype(np.complex128 if dtype.kind == "c" else np.float64, copy=False)
        if unit_of(dtype) <= precision.unit:
            return Value(data, precision)
        self.has_steps |= precision.roundings > 0
        unit = unit_of(dtype) if dtype.itemsize > 1 else precision.unit  # nobody computes in 8 bits
        return Value(round_to(data, dtype), Precision(unit, precision.varies))

    def apply(self, operation: Operation, operands: Sequence[Value], call: Callable[[list[Any]], Any]) -> list[Value]:
        data = [x.data for x in operands]
        places = [i for i, x in enumerate(data) if holds_floats(x)]
        floats = [p for i in places if (p := operands[i].precision)]
        known = [x.precision for x in operands if x.precision]
        precision = self.join(floats if any(p.varies for p in floats) or not known else floats or known)
        kind = operation.kind
        if kind == "add" and precision.varies and not precision.roundings and all(map(is_mask, data)):
            kind = "exact"  # as in `(1 - mask) * -1e9`
        if kind == "add" and precision.varies and floats:
            # A sum of mixed dtypes is promoted, as a float32 weight plus a bfloat16 update is.
            finest = min(p.unit for p in floats if p.varies)
            precision = precision._replace(unit=min(precision.unit, max(finest, self._finest_output)))
        if kind == "sum" and operation.terms is None:
            operation = operation._replace(terms=max((n for i in places for n in data[i].shape), default=1))
        if self._rng is not None and kind != "exact":
            for i in places:
                data[i] = self._operand(operation, i, operands[i], precision)
        results = call(data)
        discrete = kind in ("step", "ranking") or not all(map(holds_floats, results))
        self.has_steps |= discrete and any(p.roundings for p in floats) and not operation.name.startswith("is")
        self.has_ranking |= kind == "ranking" or (discrete and operation.name.startswith(("arg", "max", "min")))
        if not floats and not precision.varies:
            made = [self.join([], y.dtype) for y in results if holds_floats(y)]
            precision = self.join([precision, *made])
        results = [widen(y) for y in results]
        if kind not in ("exact", "step", "ranking") and (places or kind != "fused"):
            if self._rng is not None:
                results = [
                    self._result(operation, operands, y, precision) if holds_floats(y) and y.size else y
                    for y in results
                ]
            chain = precision.roundings + 1 if kind == "add" else _AFTER_A_SUM if kind == "sum" else 1
            precision = precision._replace(roundings=chain)
        return [Value(y, precision) for y in results]

    def draw(self, shape: tuple[int, ...], scale: Any, complex_too: bool = False) -> np.ndarray:
        """Uniform numbers within `GAIN * scale` of zero."""
        assert self._rng is not None
        count = math.prod(shape)
        # Each random word gives 8 bytes. Odd ones lie evenly around zero, within 128 of it.
        odd = self._rng.bit_generator.random_raw(count // 8 + 1).view(np.int8)[:count] | np.int8(1)
        moves = odd.reshape(shape) * (scale * (GAIN / 128))
        return moves + 1j * self.draw(shape, scale) if complex_too else moves

    def move(self, x: np.ndarray, relative: Any) -> np.ndarray:
        """`x`, with each element moved by a part of itself."""
        moves = np.asarray(self.draw(x.shape, relative, x.dtype.kind == "c"))
        moves += 1
        moves *= x
        return moves

    def shift(self, x: np.ndarray, absolute: Any) -> np.ndarray:
        """`x`, with each element moved by an amount, where that is finite."""
        moves = self.draw(x.shape, absolute, x.dtype.kind == "c")
        moves = np.asarray(moves) if np.isfinite(moves).all() else np.nan_to_num(moves, posinf=0.0, neginf=0.0)
        moves += x
        return np.asarray(moves)

    def _operand(self, operation: Operation, place: int, operand: Value, precision: Precision) -> np.ndarray:
        x = operand.data
        own = operand.precision or precision
        kind = operation.kind
        unit = precision.unit
        if not x.size:
            return x
        if kind == "ranking":  # a kernel may break ties in any order
            return self.shift(x, np.abs(x) * _DOUBLE_UNIT + TINY)
        if operation.name in _DIVISIONS and place == 0 and not _is_whole(x):  # they round the quotient first
            self.has_steps = True
            return self.move(x, unit)
        if x.size == 1 and kind in ("multiply", "quotient", "step"):
            return self._scalar(operation, x, own, precision)
        if kind == "sum":
            return self._terms(operation, place, x, unit) if precision.varies or not _is_whole(x) else x
        if operation.name == "exp" and unit <= SINGLE_UNIT:  # it may be exp2, with log2(e) rounded
            x = x * (1 + self.draw((), unit * _CONSTANT_SHARE))
        if operation.name in ("sin", "cos"):  # a kernel reduces the angle in float32 at least
            unit = min(unit, self.accumulator)
        if (kind == "fused" and not is_mask(x)) or (kind == "function" and not own.roundings):
            return self.move(x, unit) if own.varies or not _is_whole(x) else x
        return x

    def _scalar(self, operation: Operation, x: np.ndarray, own: Precision, precision: Precision) -> np.ndarray:
        """A kernel may round a factor or a threshold to its dtype, and then all elements err the same way."""
        unit = precision.unit
        name = operation.name
        if operation.kind == "step":
            inexact = name in _COMPARISONS and not own.varies and _rounding_error(x, unit) > 0
            self.has_steps |= inexact
            return self.move(x, unit) if inexact else x
        is_a_count = precision.roundings == _AFTER_A_SUM and "div" in name and _is_whole(x)  # as in a mean
        is_held_exactly = _is_power_of_two(x) or (unit <= own.unit and not own.varies and _is_whole(x))
        if "pow" in name or is_a_count or is_held_exactly:
            return x
        self.has_factors = True
        as_reciprocal = _rounding_error(1 / x, unit) if "div" in name else 0.0
        return self.move(x, max(unit * _CONSTANT_SHARE, _rounding_error(x, unit), as_reciprocal))

    def _terms(self, operation: Operation, place: int, x: np.ndarray, unit: float) -> np.ndarray:
        """A running sum's error is each term times the roundings that come after it: a random walk along the axis."""
        terms = operation.terms or 1
        axis = operation.axis
        if axis is not None and place != operation.operand:
            return self.move(x, unit / 2)
        if axis is None or unit > _NEGLIGIBLE * self.accumulator * np.sqrt(terms):
            return self.move(x, np.hypot(unit, self.accumulator * np.sqrt(terms / 2)))
        steps = self.draw(x.shape, self.accumulator * np.sqrt(terms / x.shape[axis]))
        moves = self.draw(x.shape, unit, x.dtype.kind == "c")
        moves += np.flip(np.cumsum(steps, axis, out=steps), axis)
        moves += 1
        moves *= x
        return moves

    def _result(self, operation: Operation, operands: Sequence[Value], y: np.ndarray, precision: Precision) -> Any:
        if not precision.varies and _is_whole(y):  # positions and indices
            return y
        kind = operation.kind
        unit = precision.unit
        fine = min(self.accumulator, unit)
        arrays = [x for x in operands if holds_floats(x.data)]
        if kind == "add":
            return self.shift(y, self._addends(operation, arrays, y, unit))
        if kind == "multiply" and any(_is_power_of_two(x.data) for x in arrays):
            return y
        relative: Any = unit
        if kind in _LAST_PLACES:
            relative = np.hypot(unit, _LAST_PLACES[kind] * fine)
        elif kind in ("sum", "product", "fused"):
            sizes = [length for x in arrays for length in (*x.data.shape, x.data.size // y.size)]
            terms = operation.terms or max(sizes, default=1)
            if any(word in operation.name for word in ("upsample", "resize", "gridsampler")):
                terms **= 2  # a coordinate's rounding grows with the axis
            long = fine * np.sqrt(terms if kind == "product" else terms / 3)
            axis = operation.axis if kind == "sum" else None
            walked = axis is not None and operands[operation.operand].data.shape[axis] == terms
            relative = unit if walked else np.hypot(unit, long)
            is_steady = kind == "sum" and _has_equal_terms(operation, operands)
            y = y * (1 + self.draw((), (fine * terms if is_steady else long) * _BIAS_SHARE))
            if kind == "fused":
                y = self.shift(y, np.hypot(unit / 2, _FUSED_SUMS * long) * root_mean_square(y, -1 if y.ndim else None))
        if operation.name in _OFTEN_BY_EXP or operation.name in _SIGMOIDS:
            # Kernels compute tanh as 2σ(2x) - 1, and so on. That is accurate beside the typical result only.
            typical = root_mean_square(y)
            typical = min(_REACH_OF_ONE * typical, 1.0) if operation.name in _BESIDE_ONE else typical
            y = self.shift(y, (fine if operation.name in _SIGMOIDS else unit) * typical * (y != 0))
        if unit == _HALF_UNIT:  # float16's subnormals are common, and have fewer digits
            relative = np.clip(_HALF_SUBNORMAL_ERROR / np.abs(y), relative, _LARGEST_MOVE / GAIN)
        return self.move(y, relative)

    def _addends(self, operation: Operation, arrays: Sequence[Value], y: np.ndarray, unit: float) -> Any:
        """The size of an addition's error. A kernel may group the terms otherwise, so each counts in full."""
        fine = min(self.accumulator, unit)
        sizes = [np.abs(x.data) for x in arrays]
        if operation.name.startswith("sub") and len(sizes) == 2 and 1 < sizes[0].size > sizes[1].size:
            # Any kernel removes a maximum or a mean first. It may remove a rounded logsumexp instead.
            size = np.maximum(np.abs(y), np.minimum(sizes[1], root_mean_square(y)))
            size *= _AFTER_A_MAXIMUM * unit + fine
            size += 2 * fine * sizes[1]
            return size
        long = [x.precision is not None and x.precision.roundings > _ACCUMULATION for x in arrays]
        return sum(size * (fine if is_long else unit) for size, is_long in zip(sizes, long, strict=True))


def _is_whole(x: Any) -> bool:
    return bool((np.rint(x) == x).all())


def _is_power_of_two(x: np.ndarray) -> bool:
    return x.size == 1 and bool(np.frexp(np.abs(x))[0] == 0.5)


def _rounding_error(x: np.ndarray, unit: float) -> float:
    """The relative error of holding one number at this precision."""
    steps = np.frexp(np.abs(x))[0].item() / unit
    return abs(round(steps) / steps - 1) if 0 < steps < np.inf else 0.0


def _has_equal_terms(operation: Operation, operands: Sequence[Value]) -> bool:
    """Whether a sum seems to add one inexact number over and over, so that its roundings all go the same way."""
    x = operands[operation.operand].data
    if operation.axis is None or not holds_floats(x) or x.shape[operation.axis] < _ACCUMULATION:
        return False
    ends = x.take([0, 1, -1], operation.axis)
    same = (ends == ends.take([0], operation.axis)).all() and ends.any()
    return bool(same) and not all(_is_whole(other.data) for other in operands if holds_floats(other.data))
