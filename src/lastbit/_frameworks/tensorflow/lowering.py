"""The integer rules in TensorFlow's own operations."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import tensorflow as tf

from ..._arithmetic.symbolic import Value
from ..._engines.array.word_ops import ArrayOps

_OPERATORS = {
    "+": tf.add,
    "-": tf.subtract,
    "*": tf.multiply,
    "&": tf.bitwise.bitwise_and,
    "|": tf.bitwise.bitwise_or,
    "^": tf.bitwise.bitwise_xor,
    "<<": tf.bitwise.left_shift,
    ">>": tf.bitwise.right_shift,
    "<": tf.less,
    "<=": tf.less_equal,
    ">": tf.greater,
    ">=": tf.greater_equal,
    "==": tf.equal,
    "!=": tf.not_equal,
}
_LOGICAL = {"&": tf.logical_and, "|": tf.logical_or}
_CARRIERS = {"float8_e4m3fn": "float32", "float8_e5m2": "float32", "bool": "int32"}


def can_convert(dtype: Any) -> bool:
    """Whether TensorFlow has kernels for this dtype; some it can only hold, and under XLA it garbles int4."""
    return dtype.name in _CARRIERS or dtype.size > 1 or dtype in (tf.int8, tf.uint8)


class TensorFlowOps(ArrayOps):
    xp = SimpleNamespace(where=tf.where, maximum=tf.maximum, any=tf.reduce_any, asarray=tf.constant)

    def bits(self, x: Value) -> int:
        return 8 * x.raw.dtype.size

    def binary(self, symbol: str, a: Any, b: Any) -> Value:
        raws = [tf.convert_to_tensor(raw) for raw in self._raw_operands(a, b)]
        return Value(self, (_LOGICAL if raws[0].dtype == tf.bool else _OPERATORS)[symbol](*raws))

    def while_loop(self, test: Callable[[Any], Any], body: Callable[[Any], Any], state: tuple[Any, ...]) -> Any:
        def step(*raws: Any) -> list[Any]:
            return [tf.ensure_shape(new, old.shape) for new, old in zip(body(raws), state, strict=True)]

        return tf.while_loop(lambda *raws: test(raws), step, list(state))

    def fused(self, function: Callable[..., Value], arrays: Sequence[Any]) -> Value:
        """By XLA, if the arrays are large enough to repay compiling. An unknown shape may be new at each call, so it
        must be larger. TensorFlow's own kernels take only so many axes, and its `cond` no float8."""
        sizes, deep = [x.shape.num_elements() for x in arrays], any(x.shape.rank > 6 for x in arrays)
        if None not in sizes and sum(sizes) < 1 << 16 and not deep:
            return function(*arrays)
        plain = tf.function(lambda *raws: function(*raws).raw, autograph=False).get_concrete_function(*arrays)
        compiled = tf.function(lambda *raws: plain(*raws), autograph=False, jit_compile=True)
        if None not in sizes or deep:
            return Value(self, compiled(*arrays))
        if any("float8" in x.dtype.name for x in (*plain.inputs, *plain.outputs)):
            return Value(self, plain(*arrays))
        large = tf.add_n([tf.size(x, tf.int64) for x in arrays]) >= 1 << 20
        return Value(self, tf.cond(large, lambda: compiled(*arrays), lambda: plain(*arrays)))

    def astype(self, raw: Any, dtype: str) -> Any:
        return tf.cast(raw, dtype)

    def carrier(self, dtype: str) -> str:
        return _CARRIERS.get(dtype, dtype)

    def bitcast(self, raw: Any, dtype: str) -> Any:
        return tf.bitcast(raw, dtype)

    def positions(self, x: Value, batch: int) -> tuple[Value, Value]:
        shape = tf.shape(x.raw, tf.int64)[batch:]
        index = tf.ensure_shape(tf.reshape(tf.range(tf.reduce_prod(shape)), shape), x.raw.shape[batch:])
        wide = self.resize(Value(self, index), 64)
        return self.resize(wide, 32), self.resize(wide >> 32, 32)

    def block_maximum(self, x: Value, axis: int, size: int) -> Value:
        axis += x.raw.shape.rank
        shape = tf.shape(x.raw)
        padding = [[0, -shape[axis] % size if i == axis else 0] for i in range(x.raw.shape.rank)]
        blocks = tf.concat([shape[:axis], [(shape[axis] + size - 1) // size, size], shape[axis + 1 :]], 0)
        return Value(self, tf.reduce_max(tf.reshape(tf.pad(x.raw, padding), blocks), axis + 1))

    def spread(self, blocks: Value, axis: int, size: int, like: Value) -> Value:
        gathered = tf.gather(blocks.raw, tf.range(tf.shape(like.raw)[axis]) // size, axis=axis + like.raw.shape.rank)
        shape = blocks.raw.shape.as_list()
        shape[axis] = like.raw.shape[axis]
        return Value(self, tf.ensure_shape(gathered, shape))
