"""The loop around an element-wise rule in two words, and the rounding of its results.

Rules read and write planes of float64, so each compiles once for all dtypes, and each dtype's rounding once for all.
"""

from collections.abc import Callable, Sequence

import numpy as np

from ..._arithmetic.formats import FLOATS, Format, storage_bits
from ..._arithmetic.functions import softmax
from ..._arithmetic.functions.estimates import Estimate, round_ball, to_ball
from ..._arithmetic.functions.multiword import Multiword
from ..._arithmetic.functions.rules import RULES
from ..._arithmetic.symbolic import Value
from .compiler import kernel
from .doubts import list_doubts, new_list
from .llvm_ops import F64, U64, LlvmOps, traced
from .memory import address

LANES = 8
BLOCK = 1 << 13
"""About as many elements as keep their planes in the cache."""


@kernel
def _evaluator(name: str, arguments: int) -> Callable[..., int]:
    rule = (RULES | softmax.RULES)[name]

    @traced
    def run(ops: LlvmOps, planes: Value, size: Value) -> None:
        def step(at: Value) -> None:
            found = rule(Multiword(ops, 2), *(ops.load(planes + size * k + at, F64, LANES) for k in range(arguments)))
            for k, field in enumerate(to_ball(ops, found) if isinstance(found, Estimate) else found):
                ops.store(planes + size * k + at, field)

        ops.loop(0, size, 8 * LANES, step)

    return lambda planes, size: run(planes, size)


@kernel
def _rounder(target: Format) -> Callable[..., int]:
    width = storage_bits(target) // 8

    @traced
    def run(ops: LlvmOps, planes: Value, size: Value, count: Value, out: Value, doubts: Value) -> Value:
        def step(i: Value, end: Value) -> list[Value]:
            fields = (ops.load(planes + size * k + i * 8, U64 if k == 3 else F64, LANES) for k in range(4))
            code, doubt = round_ball(ops, target, *fields)
            ops.store(out + i * width, code, count=count - i)
            return [list_doubts(ops, end, doubt, i, count - i)]

        return (ops.loop(0, count, LANES, step, doubts)[0] - doubts) >> 3

    return lambda planes, size, count, out, doubts: run(planes, size, count, out, doubts)


def as_float64(x: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # a signalling NaN
        return np.ascontiguousarray(x, np.float64)


def evaluate(name: str, shape: tuple[int, ...], arguments: Sequence[np.ndarray | float]) -> np.ndarray:
    """The planes that a rule gives, each in C order and padded, for arguments that broadcast to a shape."""
    size = int(np.prod(shape))
    planes = np.empty((max(len(arguments), 4), -(-size // LANES) * LANES))
    planes[:, size:] = 1
    with np.errstate(invalid="ignore"):  # a signalling NaN
        for plane, x in zip(planes, arguments, strict=False):
            plane[:size].reshape(shape)[...] = x
    _evaluator(name, len(arguments))(address(planes), planes.strides[0])
    return planes


def round_planes(planes: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Round the estimates that `evaluate` gave into a contiguous array. Returns the flat positions left in doubt."""
    doubts = new_list(out.size)
    run = _rounder(FLOATS[out.dtype.name])
    return doubts[: run(address(planes), planes.strides[0], out.size, address(out), address(doubts))]
