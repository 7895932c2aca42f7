"""A seed and a position in its stream."""

import math
import threading
from collections.abc import Mapping
from typing import Any, overload

from numpy.typing import NDArray

from .._arithmetic.casts.random import check_indices
from .._frameworks import framework_of
from .._frameworks.tracing import compiling
from .arguments import algorithm, seed_words, stored_fields
from .casts import stochastic_cast
from .types import Algorithm, ArrayT, DType, NumPyLike, Seed

_VERSION = 1


class Generator:
    """Stochastic rounding with fresh noise at each call.

    Each call takes the next `x.size` indices of the seed's stream, so its result is that of `stochastic_cast` with
    `offset` at the count of elements rounded so far. It can be pickled and copied, and shared between threads.

    >>> noise = Generator(7)
    >>> saved = noise.state_dict()
    >>> first = noise.stochastic_cast([0.5] * 64, "int8").tolist()
    >>> first == noise.stochastic_cast([0.5] * 64, "int8").tolist()
    False
    >>> noise.load_state_dict(saved)
    >>> first == noise.stochastic_cast([0.5] * 64, "int8").tolist()
    True
    """

    def __init__(self, seed: Seed, *, alg: Algorithm = "auto_select") -> None:
        words = seed_words(seed)
        if not all(isinstance(word, int) for word in words):
            raise TypeError("a Generator cannot hold a traced seed; call lastbit.stochastic_cast(x, dtype, seed)")
        self._key, self._alg, self._offset = tuple(words), algorithm(alg), 0
        self._lock = threading.Lock()

    @overload
    def stochastic_cast(self, x: NumPyLike, dtype: DType, *, saturate: bool = ...) -> NDArray[Any]: ...
    @overload
    def stochastic_cast(self, x: ArrayT, dtype: DType, *, saturate: bool = ...) -> ArrayT: ...
    def stochastic_cast(self, x: Any, dtype: DType, *, saturate: bool = False) -> Any:
        """As `lastbit.stochastic_cast`. It refuses to be compiled or captured, which would freeze its noise."""
        if compiling() or framework_of(x).capturing():
            raise RuntimeError(
                "a Generator cannot advance inside a compiled function or a CUDA graph, so its noise would repeat; "
                "pass a seed that changes, such as the step, to lastbit.stochastic_cast(x, dtype, seed)"
            )
        framework = framework_of(x)
        x = framework.accept(x)
        with self._lock:
            result = stochastic_cast(x, dtype, self._key, alg=self._alg, offset=self._offset, saturate=saturate)
            self._offset += math.prod(framework.shape(x))
        return result

    def state_dict(self) -> dict[str, Any]:
        """The whole state, as values that JSON can hold.

        Version 1 is like `{"version": 1, "alg": "philox", "key": [7, 0], "offset": 200000}`.
        """
        with self._lock:
            return {"version": _VERSION, "alg": self._alg, "key": list(self._key), "offset": self._offset}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved state. A bad one changes nothing."""
        alg, key, offset = stored_fields(state, "Generator", _VERSION, alg=str, key=list | tuple, offset=int)
        check_indices(offset, 0)
        restored = tuple(seed_words(key)), algorithm(alg), offset
        with self._lock:
            self._key, self._alg, self._offset = restored

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (0,), self.state_dict()

    __setstate__ = load_state_dict

    def __repr__(self) -> str:
        return f"<Generator {self._alg} key={self._key} offset={self._offset}>"


# Pickles name the public path, so that they outlive any move of this module.
Generator.__module__ = "lastbit"
