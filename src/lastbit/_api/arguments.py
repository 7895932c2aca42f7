"""Checks the arguments that public functions share."""

import operator
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, Literal

import numpy as np

from .._arithmetic.casts.random import BLOCK_SHIFT, check_indices
from .._arithmetic.formats import ALIASES, FLOATS, FORMATS
from .._frameworks import Framework, framework_of
from .types import Axes

COMPLEX = ("complex64", "complex128")


def choice(name: str, value: object, allowed: Iterable[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(allowed)}; got {value!r}")
    return value


def name_of(dtype: Any) -> str:
    """The name of a dtype, given as a name or as any framework's object. It may be one that lastbit lacks."""
    if dtype is None:
        return "None"
    if isinstance(dtype, str):
        dtype = ALIASES.get(dtype.lower(), dtype)
    try:
        return np.dtype(dtype).name
    except TypeError:
        return getattr(dtype, "name", None) or str(dtype).removeprefix("torch.")


def dtype_name(dtype: Any, extra: Iterable[str] = ()) -> str:
    """The name of a float or integer dtype, or of one in `extra`."""
    name = name_of(dtype)
    known = [*(name for name in FORMATS if name != "bool" and name in np.sctypeDict), *extra]
    if name not in known:
        raise TypeError(f"dtype {name} is not one of {', '.join(known)}; for other grids use lastbit.quantize")
    return name


@cache
def source_name(dtype: np.dtype, function: str, takes_complex: bool = False) -> str:
    """The name of an input's dtype."""
    if dtype.name in FORMATS or (takes_complex and dtype.name in COMPLEX):
        return dtype.name
    if dtype.name in COMPLEX:
        raise TypeError(f"{function} does not take {dtype}; pass the real and imaginary parts as real arrays")
    raise TypeError(f"{function} takes floats and integers of up to 64 bits, not {dtype}; convert the array first")


def from_end(axis: Any, rank: int) -> int:
    """An axis counted from the end."""
    axis = operator.index(axis)
    if not -rank <= axis < rank:
        raise np.exceptions.AxisError(axis, rank)
    return axis % rank - rank


def axes_from_end(axis: Axes, rank: int) -> tuple[int, ...]:
    if axis is None:
        return tuple(range(-rank, 0))
    if type(axis) is int and rank:
        return (from_end(axis, rank),)
    # As in torch, a scalar counts as having an axis 0.
    axes = sorted(from_end(one, max(rank, 1)) for one in (axis if isinstance(axis, tuple | list) else [axis]))
    if len(set(axes)) < len(axes):
        raise ValueError(f"axis={axis} names an axis twice; list each once")
    return tuple(axes) if rank else ()


def float_result(framework: Framework, function: str, *dtypes: np.dtype) -> str:
    """The dtype of a function's result: that of its floats, or one that holds them all; or float64 for integers."""
    floats = {name for dtype in dtypes if (name := source_name(dtype, function)) in FLOATS}
    if len(floats) == 1:
        return floats.pop()
    wide = "float64" in floats or (not floats and framework.has_dtype(np.dtype(np.float64)))
    return "float64" if wide else "float32"


def companion(framework: Framework, x: Any, other: Any, dtype: Any = None) -> Any:
    """A second argument as an array of x's framework."""
    if framework_of(other) is framework and (dtype is None or hasattr(other, "dtype")):
        return framework.accept(other)
    return framework.constant(np.asarray(framework_of(other).to_numpy(other), dtype), x)


def broadcast_to(framework: Framework, other: Any, x: Any, name: str) -> Any:
    """A second argument in the shape of `x`."""
    shape, given = framework.shape(x), framework.shape(other)
    pairs = zip(shape[::-1], given[::-1], strict=False)
    if len(given) > len(shape) or any(n is not None and m not in (None, 1, n) for n, m in pairs):
        raise ValueError(f"{name} of shape {given} does not broadcast to x's shape {shape}")
    return framework.broadcast_arrays(other, x)[0]


def algorithm(alg: object) -> Literal["philox", "threefry"]:
    alg = choice("alg", alg.lower() if isinstance(alg, str) else alg, ("auto_select", *BLOCK_SHIFT))
    return "threefry" if alg == "threefry" else "philox"


def _words(value: Any, what: str, pair_allowed: bool) -> list[Any]:
    """The two 32-bit words of an integer or a pair. They are symbolic if it is."""
    if isinstance(value, int | np.integer) and not isinstance(value, bool):
        if not 0 <= value < 1 << 64:
            raise ValueError(f"{what} must be from 0 to 2**64 - 1, not {value}")
        return [int(value) & 0xFFFFFFFF, int(value) >> 32]
    if isinstance(value, list | tuple):
        if pair_allowed and len(value) == 2:
            return [_low_word(half, what) for half in value]
    elif value is not None:
        framework = framework_of(value)
        value = framework.seed_data(value)
        shape = framework.shape(value) if framework.is_symbolic(value) else framework.to_numpy(value).shape
        if framework.dtype(value).kind in "iu":
            if shape == (2,) and pair_allowed:
                value = value if framework.is_symbolic(value) else framework.to_numpy(value)
                return [_low_word(value[i], what) for i in range(2)]
            if shape == () and framework.is_symbolic(value):
                return list(framework.split_words(value))
            if shape == ():
                return _words(framework.to_numpy(value).item(), what, False)
    wanted = "an integer, a pair of integers or a JAX key" if pair_allowed else "an integer"
    raise TypeError(f"{what} must be {wanted}, not {value!r}")


def _low_word(half: Any, what: str) -> Any:
    framework = framework_of(half)
    if framework.name != "numpy" and not framework.is_symbolic(half):
        half = framework.to_numpy(half)[()]
    if isinstance(half, int | np.integer):
        half = int(half) % (1 << 32)
    return _words(half, f"each half of the {what}", False)[0]


def seed_words(seed: Any) -> list[Any]:
    return _words(seed, "seed", True)


def packed_key(framework: Framework, x: Any, seed: Any, offset: Any) -> Any:
    """The seed and the offset as one vector of four words."""
    words = [*seed_words(seed), *_words(offset, "offset", False)]
    for word in words:
        if not isinstance(word, int) and framework_of(word) is not framework:
            other = framework_of(word).name
            raise TypeError(f"the seed or offset is traced by {other}, but x is not; convert x to a {other} array")
    shape = framework.shape(x)
    if all(isinstance(n, int) for n in (*words[2:], *shape)):
        check_indices(words[2] + (words[3] << 32), int(np.prod(shape, dtype=object)))
    return framework.pack_words(words)


def stored_fields(state: Any, owner: str, version: int, **kinds: Any) -> list[Any]:
    """The named fields of a saved state, checked against their types."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise ValueError(f"this is not the state of a {owner}; pass what its state_dict() returned")
    if state["version"] != version:
        raise ValueError(
            f"this {owner} state has version {state['version']!r}, not {version}; upgrade lastbit to open it"
        )
    for name, kind in kinds.items():
        if not isinstance(state.get(name), kind):
            raise ValueError(
                f"field {name!r} of this {owner} state is missing or damaged; restore it from a whole copy"
            )
    return [state[name] for name in kinds]
