"""Calls each framework's own operations, and lastbit's, in one way."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter

import numpy as np

import lastbit as lb

from ..._frameworks import framework_named, part, to_numpy
from ..wording import join_with_and
from .section import OURS, Audit, Cell, Finding

DTYPES = ("float64", "float32", "float16", "bfloat16")
UNSUPPORTED = Cell("n/a")
# The most elements that a framework is handed. Its temporaries can be two float64 copies of a 16-bit tensor.
BLOCK = 1 << 22


def compute(name: str, operation: str, arrays: Sequence[np.ndarray], **options: int | str) -> np.ndarray | None:
    """An implementation's result, or None where a framework has no such operation for the dtype."""
    if name == OURS:
        return np.asarray(attrgetter(operation)(lb)(*arrays, **options))
    ops, allow_float64 = part(name, "audit_ops"), part(name, "autodiff").allow_float64
    if operation not in ops.OPERATIONS:
        return None
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"), allow_float64():
        operands = [framework_named(name).from_numpy(array) for array in arrays]
        try:
            return np.asarray(to_numpy(ops.OPERATIONS[operation](*operands, **options)))
        except ops.REFUSALS:
            return None


def as_float64(result: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return result.astype(np.float64).reshape(-1)


def matrices(audit: Audit) -> Iterator[tuple[str, np.ndarray]]:
    """The user's tensors as vectors and matrices (first axis by the rest), or else one seeded matrix in each dtype."""
    if audit.tensors is None:
        # Positive, so that no error is blown up by cancellation, and small, so that every result fits in float16.
        values = np.random.default_rng(0).random((1024, 256)) / 4
        for dtype in DTYPES:
            audit.progress(dtype)
            yield dtype, values.astype(dtype)
        return
    for count, (name, tensor) in enumerate(audit.tensors(), 1):
        tensor = np.squeeze(tensor)
        for place, block in _blocks(tensor.reshape(len(tensor), -1) if tensor.ndim > 1 else tensor.reshape(-1)):
            audit.progress(f"tensor {count}, {name}{place}")
            yield name + place, block


def _blocks(x: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Equal cuts across the longer axis, each with its index in words."""
    if x.size <= BLOCK:
        yield "", x
        return
    axis = int(np.argmax(x.shape))
    longest, start = max(BLOCK * x.shape[axis] // x.size, 1), 0
    for block in np.array_split(x, -(-x.shape[axis] // longest), axis):
        yield f"[{':, ' * axis}{start}:{(start := start + block.shape[axis])}]", np.ascontiguousarray(block)


def source(audit: Audit) -> str:
    return "the file's tensors" if audit.tensors else "a 1024 x 256 matrix of uniform values in [0, 0.25)"


def our_fault(what: str) -> Finding:
    return Finding(f"lastbit itself is wrong here: {what}.", "Please report this, with the output of --json.")


def misses(error: float) -> bool:
    """Whether an error prints as more than 0.50 ULP. A near tie that went the other way is no reason to switch."""
    return round(error, 2) > 0.5


def advice(function: str, wrong: Mapping[tuple[str, str], bool]) -> str:
    """What to call, and where not to. `wrong` has an entry for each framework and dtype that was measured."""
    right: dict[str, list[str]] = {}
    for (name, dtype), is_wrong in wrong.items():
        right.setdefault(name, []).extend([dtype] * (not is_wrong))
    names: dict[str, list[str]] = {}
    for name, dtypes in right.items():
        if dtypes:
            names.setdefault(join_with_and(dtypes), []).append(name)
    places = "; ".join(f"{join_with_and(who)} in {dtypes}" for dtypes, who in names.items())
    return f"Call lastbit.{function} instead." + f" These tests show no need for {places}." * bool(places)


def ulps(error: float) -> str:
    return f"{error:.2f}" if error < 10 else f"{error:,.0f}" if error < 1e6 else f"{error:.1e}"
