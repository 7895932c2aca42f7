"""The loop around the rules for element-wise sums, in the tiles of `elementwise`, and the checksum of a tensor."""

from collections.abc import Callable, Sequence

from ..._arithmetic.summation.elementwise_sums import CHECKSUM_STEP, OPERANDS, Float16, Job, checksum_term
from ..._arithmetic.symbolic import Value
from .compiler import Device, Tensor, ceiling, kernel
from .elementwise import Tile, grouped_part, tile_size
from .triton_ops import U64, TritonOps

_CHECKSUM_TILE, _CHECKSUM_STEPS = 1024, 16


class _Elements:
    """One tile of each operand. A row of limbs has `length` elements."""

    def __init__(self, ops: TritonOps, tile: Tile, present: Sequence[bool], words: Sequence[Value]) -> None:
        self.float16: Float16 | None = None
        self._ops, self._tile, self._present = ops, tile, present
        self._length, self.divisor, self._flags, *self._operands = words

    def _address(self, operand: int, bits: int, row: Value | None) -> Value:
        return self._operands[operand] if row is None else self._operands[operand] + row * self._length * (bits // 8)

    def load(self, operand: int, bits: int, row: Value | None = None) -> Value:
        if not self._present[operand]:
            return self._ops.constant(0, f"uint{bits}", self._tile.shape)
        return self._tile.load(self._address(operand, bits, row), bits, bits)

    def store(self, operand: int, bits: int, codes: Value, row: Value | None = None) -> None:
        if self._present[operand]:
            self._tile.store(self._address(operand, bits, row), bits, codes)

    def report(self, mask: Value) -> None:
        self._tile.store(self._flags, 8, self._ops.resize(mask, 8))


@kernel
def _elementwise_sums(job: Job, present: tuple[bool, ...], grouped: bool) -> Callable[..., None]:
    def body(
        ops: TritonOps, size: Value, length: Value, divisor: Value, flags: Value,
        a: Value, b: Value, c: Value, d: Value, e: Value, f: Value,
    ) -> None:  # fmt: skip
        tile = Tile(ops, grouped, ops.program(), size)
        job.run(ops, _Elements(ops, tile, present, (length, divisor, flags, a, b, c, d, e, f)))

    return body


def run(device: Device, job: Job, size: int, operands: Sequence[Tensor | None], divisor: int, flags: Tensor) -> None:
    """Run a job in place, and set the bytes of `flags`, which start as zeros, that it reports."""
    tensors, present = [flags, *operands], tuple(x is not None for x in operands)
    assert len(operands) == OPERANDS
    part = grouped_part(size, [x.data_ptr() for x in tensors if x is not None], job.rule != "settle")
    for grouped, start, count in ((True, 0, part), (False, part, size - part)):
        if count:
            places = [0 if x is None else x.data_ptr() + start * x.itemsize for x in tensors]
            programs = ceiling(count, tile_size(grouped))
            device.launch(_elementwise_sums(job, present, grouped), programs, count, size, divisor, *places)


@kernel
def _checksum(bits: int) -> Callable[..., None]:
    def body(ops: TritonOps, x: Value, size: Value, out: Value) -> None:
        (row, columns), codes = ops.iota(1, _CHECKSUM_TILE), ops.array(x, f"uint{bits}")

        def step(number: Value, total: Value) -> list[Value]:
            positions = number * _CHECKSUM_TILE + columns
            words = ops.resize(ops.load(codes, positions, positions < size), 64)
            return [total + checksum_term(words, (positions + 1) * CHECKSUM_STEP)]

        first, tiles = ops.program() * _CHECKSUM_STEPS, (size + (_CHECKSUM_TILE - 1)) / _CHECKSUM_TILE
        total = ops.count(first, ops.minimum(first + _CHECKSUM_STEPS, tiles), step, columns & 0)[0]
        ops.add_atomically(ops.array(out, U64), row, ops.row_sums(total), row == 0)

    return body


def checksum(device: Device, x: Tensor, out: Tensor) -> None:
    """Add the checksum of a contiguous tensor to one 64-bit word."""
    programs = ceiling(x.numel(), _CHECKSUM_TILE * _CHECKSUM_STEPS)
    device.launch(_checksum(8 * x.itemsize), programs, x.data_ptr(), x.numel(), out.data_ptr())
