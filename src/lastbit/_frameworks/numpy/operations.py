"""Operations on autograd's tape."""

from collections.abc import Callable, Sequence
from typing import Any

import autograd.numpy as anp
import numpy as np
from autograd.builtins import tuple as boxed_tuple
from autograd.extend import defjvp_argnums, defvjp_argnums, notrace_primitive, primitive, vspace

from ..._operations.base import Operation, as_tuple, from_tuple
from . import compat  # noqa: F401  (tells autograd of the narrow floats)


def _run(operation: Operation, *arrays: Any) -> Any:
    return from_tuple([result[()] for result in as_tuple(operation(*map(np.asarray, arrays)))])


_traced, _untraced = primitive(_run), notrace_primitive(_run)


def on_tape(operation: Operation, *arrays: Any) -> Any:
    results, count = (_traced if operation.differentiable else _untraced)(operation, *arrays), len(operation.dtypes)
    return results if count == 1 else tuple(results[i] for i in range(count))


class _Math:
    apply = staticmethod(on_tape)
    where = staticmethod(anp.where)

    def dtype(self, x: Any) -> np.dtype:
        return vspace(x).dtype

    def astype(self, x: Any, dtype: str) -> Any:
        return x.astype(dtype) if hasattr(x, "astype") else np.asarray(x, dtype)

    def expand(self, x: Any, axis: int) -> Any:
        return anp.expand_dims(x, axis)

    def broadcast(self, x: Any, like: Any) -> Any:
        return x * np.ones(anp.shape(like), x.dtype)

    def flip(self, x: Any, axis: int) -> Any:
        return x[(..., slice(None, None, -1), *[slice(None)] * (-1 - axis))]

    def length(self, x: Any, axis: int, dtype: str) -> Any:
        return x.shape[axis]


def _vjp(places: Sequence[int], result: Any, arguments: Sequence[Any], options: Any) -> Callable[[Any], list[Any]]:
    def pull(cotangent: Any) -> list[Any]:
        count = len(arguments[0].dtypes)
        cotangents = [cotangent[i] for i in range(count)] if count > 1 else [cotangent]
        wanted = [i in places for i in range(1, len(arguments))]
        gradients = arguments[0].wanted_gradients(_Math(), arguments[1:], cotangents, wanted)
        return [vspace(arguments[i]).zeros() if gradients[i - 1] is None else gradients[i - 1] for i in places]

    return pull


def _jvp(places: Sequence[int], changes: Sequence[Any], result: Any, arguments: Sequence[Any], options: Any) -> Any:
    given = dict(zip(places, changes, strict=True))
    tangents = arguments[0].jvp(_Math(), arguments[1:], [given.get(i) for i in range(1, len(arguments))])
    return boxed_tuple(tangents) if isinstance(tangents, tuple) else tangents


defvjp_argnums(_traced, _vjp)
defjvp_argnums(_traced, _jvp)
