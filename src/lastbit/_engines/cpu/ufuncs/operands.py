"""The operands of an element-wise loop."""

from collections.abc import Sequence

from ...._arithmetic.symbolic import Value
from ..llvm_ops import LlvmOps, word_type


class Operand:
    """Moves vectors to and from memory with any step. Lanes beyond the count repeat the first."""

    def __init__(self, ops: LlvmOps, start: Value, step: Value, bits: int, parts: int, lanes: int) -> None:
        self.ops = ops
        self.start = start
        self.step = step
        self._bits = bits
        self._parts = parts
        self._lanes = lanes
        self._size = parts * bits // 8
        self._staging = ops.scratch(lanes * self._size)

    def _is_ragged(self, count: Value) -> Value:
        return (count != self._lanes) | (self.step != self._size)

    def _copy(self, source: Value, target: Value) -> None:
        self.ops.store(target, self.ops.load(source, word_type(8 * self._size)))

    def read(self, index: Value, count: Value) -> list[Value]:
        """The codes of each part."""
        ops, first = self.ops, self.start + index * self.step
        word, length = word_type(self._bits), self._lanes * self._parts

        def staged() -> list[Value]:
            repeated = ops.shuffle(ops.load(first, word, self._parts), [*range(self._parts)] * self._lanes)

            def gathered() -> list[Value]:
                ops.store(self._staging, repeated)
                ops.count(1, count, lambda k: self._copy(first + k * self.step, self._staging + k * self._size))
                return [ops.load(self._staging, word, length)]

            return ops.branch((count != 1) & (self.step != 0), gathered, lambda: [repeated])

        def adjacent() -> list[Value]:
            for line in range(0, self._lanes * self._size, 64):
                ops.prefetch(first + (1024 + line))
            return [ops.load(first, word, length)]

        (codes,) = ops.branch(self._is_ragged(count), staged, adjacent)
        return [ops.shuffle(codes, range(part, length, self._parts)) for part in range(self._parts)]

    def write(self, index: Value, count: Value, parts: Sequence[Value]) -> None:
        ops, first = self.ops, self.start + index * self.step
        order = [lane + part * self._lanes for lane in range(self._lanes) for part in range(self._parts)]
        codes = ops.shuffle(parts[0], order, parts[-1])

        def staged() -> None:
            ops.store(self._staging, codes)
            ops.count(0, count, lambda k: self._copy(self._staging + k * self._size, first + k * self.step))

        ops.branch(self._is_ragged(count), staged, lambda: ops.store(first, codes))
