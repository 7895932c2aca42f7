"""An exact running sum."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np

from .._arithmetic.formats import FORMATS, INTEGERS
from .._arithmetic.summation.statistics import STATISTICS, UNIT, Total, finish
from .._engines.cpu.float_mode import ieee_mode
from .._frameworks import framework_named, to_numpy
from .._frameworks.tracing import eager
from .._operations.reductions import in_integer_dtype
from .arguments import source_name, stored_fields
from .reductions import result_dtype
from .types import ArrayLike, DType

_VERSION = 1


class Accumulator:
    """The exact sum of a stream of arrays. Any split and any order give the bits of `lastbit.sum` on them all.

    It takes any framework's arrays, eagerly, and gives NumPy scalars. It can be pickled, and its state stays
    under 2 kB. Use one for each thread or shard, and merge them.

    >>> first, second = Accumulator().add([1e100, 1.0]), Accumulator().add([-1e100])
    >>> float(first.merge(second).result()), first.count
    (1.0, 3)
    """

    def __init__(self) -> None:
        self._total, self._count = Total(), 0
        self._dtypes: frozenset[str] = frozenset()

    @property
    def count(self) -> int:
        """How many elements have been added."""
        return self._count

    @eager
    def add(self, array: ArrayLike) -> Self:
        """Add all the elements of an array, and return this accumulator."""
        from .._engines.cpu.partial_sums import total_rows

        x = to_numpy(array)
        source = source_name(x.dtype, "Accumulator.add")
        with ieee_mode():
            return self._include(
                total_rows("sum", [x], tuple(range(-x.ndim, 0)))[0], x.size, {source} if x.size else ()
            )

    def merge(self, other: "Accumulator") -> Self:
        """Add all that `other` holds, leaving it as it is, and return this accumulator."""
        if not isinstance(other, Accumulator):
            raise TypeError(f"merge takes an Accumulator, not {type(other).__name__}; use add for arrays")
        return self._include(other._total, other._count, other._dtypes)

    def _include(self, total: Total, count: int, dtypes: Iterable[str]) -> Self:
        self._total, self._count, self._dtypes = (
            self._total.merge(total),
            self._count + count,
            self._dtypes.union(dtypes),
        )
        return self

    def result(self, dtype: DType = None) -> np.number:
        """The sum so far, rounded once. The default dtype is what `lastbit.sum` would give."""
        return self._finish("sum", dtype)

    def mean(self, dtype: DType = None) -> np.floating:
        """The mean so far, rounded once."""
        return self._finish("mean", dtype)

    @eager
    def _finish(self, name: str, dtype: Any) -> Any:
        from .._engines.cpu.long_accumulator import round_exact

        sources = tuple(map(np.dtype, sorted(self._dtypes) or ["float64"]))
        dtype = result_dtype(framework_named("numpy"), name, sources, dtype)
        if dtype in INTEGERS:
            return in_integer_dtype(np.array(self._total.units >> UNIT, object), dtype)[()]
        return round_exact([finish(STATISTICS[name], [self._total], self._count)], np.dtype(dtype))[0]

    def state_dict(self) -> dict[str, Any]:
        """The whole state, as values that JSON can hold. Unless a flag marks a NaN or infinity, the sum is
        `int(units, 16) * 2**-2304`.

        In version 1, `flags` adds up 1 for a term other than −0, 2 for NaN, 4 for +∞ and 8 for −∞. `count` and `dtypes`
        say how many elements were added, and of which dtypes, which set the result's default.
        """
        units, flags = self._total
        return {
            "version": _VERSION,
            "units": hex(units),
            "flags": flags,
            "count": self._count,
            "dtypes": sorted(self._dtypes),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved state. A bad one changes nothing."""
        units, flags, count, dtypes = stored_fields(
            state, "Accumulator", _VERSION, units=str, flags=int, count=int, dtypes=list
        )
        if count < 0 or not 0 <= flags < 16 or not set(dtypes) <= set(FORMATS):
            raise ValueError(
                "this Accumulator state has an impossible count, flags or dtypes; restore it from a whole copy"
            )
        self._total, self._count, self._dtypes = Total(int(units, 16), flags), count, frozenset(dtypes)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (), self.state_dict()

    __setstate__ = load_state_dict

    def __repr__(self) -> str:
        return f"<Accumulator of {self._count} elements>"


# Pickles name the public path, so that they outlive any move of this module.
Accumulator.__module__ = "lastbit"
