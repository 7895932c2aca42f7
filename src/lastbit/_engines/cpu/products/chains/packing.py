"""The kernel that copies an operand's lines into words, and measures them on the way."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

from ....._arithmetic.ops import Word
from ....._arithmetic.products import short_chains
from ....._arithmetic.symbolic import Value
from ...compiler import kernel
from ...llvm_ops import F32, U16, U32, LlvmOps
from ...records import taking
from ..vectors import VECTOR, prefetch_far
from .instructions import WORDS, Instructions, float32_multiply_add

BLOCK = 32  # the words that share a norm
STEP = 16  # the words that are packed at once: a cache line of each line
_CODE = 2  # bytes
CACHE_LINE = 4 * STEP


def whole(count: Word, multiple: int) -> Word:
    """Rounded up to a multiple, which is a power of two."""
    return (count + (multiple - 1)) & -multiple


def divided(count: Word, divisor: int) -> Word:
    """By a power of two."""
    return count >> (divisor.bit_length() - 1)


class Packed(NamedTuple):
    """The addresses of a packed operand's parts. Each item's lines are padded to whole strips, of WORDS lines.

    Attributes:
        words: The length of a line.
        lines: For each strip and each STEP words, a cache line for each line.
        strips: For each strip, a vector for each word. Only the columns have these.
        norms: For each strip, a vector of float32s for each block.
        squares: For each line, the sum of the squares of its blocks' norms, as a float32.
        keys: For each line, its least `size_key`, in 32 bits.
    """

    words: Word
    lines: Word
    strips: Word
    norms: Word
    squares: Word
    keys: Word

    @classmethod
    @lru_cache(1024)
    def at(cls, address: int, words: int, count: int, with_strips: bool) -> "Packed":
        """Room for a whole number of strips, which ends at `keys + 4 * count`."""
        sizes = cls(words, 0, 0, 0, 0, 0)
        strips = address + sizes.line(count, 0)
        norms = strips + sizes.strip(count) * with_strips
        squares = norms + sizes.norm(count, 0)
        return cls(words, address, strips, norms, squares, squares + 4 * count)

    @property
    def strip_size(self) -> Word:
        """The spare line keeps neighbouring strips in different sets of the cache."""
        return self.words * VECTOR + CACHE_LINE

    def line(self, number: Word, word: Word) -> Word:
        """Of a line's word that starts a step."""
        return self.lines + divided(number, WORDS) * self.strip_size + word * VECTOR + (number & WORDS - 1) * CACHE_LINE

    def strip(self, number: Word) -> Word:
        """Of the strip that starts with a line."""
        return self.strips + divided(number, WORDS) * self.strip_size

    def norm(self, number: Word, word: Word) -> Word:
        """Of a line, in the block that starts with a word."""
        blocks = divided(whole(self.words, BLOCK), BLOCK)
        return self.norms + (divided(number, WORDS) * blocks + divided(word, BLOCK)) * VECTOR + (number & WORDS - 1) * 4


class Piece(NamedTuple):
    """Some consecutive elements of each line of an operand.

    Attributes:
        stride: Of the axis, along or across the lines, on which elements are not adjacent.
        first: The word at which they go, which starts a block.
        words: How many words they fill, with padding.
        extra_weight: Roundings to allow for, beyond those of a chain.
    """

    address: Word
    items: Word
    lines: Word
    length: Word
    item_stride: Word
    stride: Word
    first: Word
    words: Word
    extra_weight: Word


class Packing(NamedTuple):
    """What shapes a packing kernel."""

    instructions: Instructions
    along: bool  # whether adjacent elements lie along a line, or across the lines
    columns: bool

    @property
    def padding(self) -> int:
        """The code after a line's end. A row's times a column's is −0, which changes no sum."""
        return 0 if self.columns else 0x8000


class _Squares:
    """Reads squares of WORDS lines by WORDS words. Lines past the last are made of anything."""

    def __init__(self, ops: LlvmOps, spec: Packing, piece: Piece, item: Value) -> None:
        self._ops, self._spec, self._piece = ops, spec, piece
        self._start = piece.address + item * piece.item_stride
        self._per_word = spec.instructions.per_word

    def by_line(self, line: Value, word: Value) -> list[Value]:
        """A vector for each line, if elements lie along them."""
        ops, piece, lanes = self._ops, self._piece, WORDS * self._per_word
        step = ops.minimum(word * self._per_word, piece.length)
        left = piece.length - step
        places = [
            self._start + ops.minimum(line + i, piece.lines - 1) * piece.stride + step * _CODE for i in range(WORDS)
        ]
        for place in places:
            prefetch_far(ops, place + piece.stride * WORDS)
        codes = ops.branch(
            left < lanes,
            lambda: [ops.load_padded(place, U16, lanes, left, self._spec.padding) for place in places],
            lambda: [ops.load(place, U16, lanes) for place in places],
        )
        return [ops.regroup(own, 32) if self._per_word == 2 else ops.resize(own, 32) << 16 for own in codes]

    def by_word(self, line: Value, word: Value) -> list[Value]:
        """A vector for each word, if elements lie across the lines."""
        ops, piece, count = self._ops, self._piece, WORDS * self._per_word
        first = word * self._per_word
        corner = self._start + first * piece.stride + line * _CODE

        def whole_square() -> list[Value]:
            for i in range(count):
                prefetch_far(ops, corner + (i + BLOCK * self._per_word) * piece.stride)
            return words_of([ops.load(corner + i * piece.stride, U16, WORDS) for i in range(count)])

        def at_an_edge() -> list[Value]:
            copy = ops.scratch(count * WORDS * _CODE)

            def one(i: Value) -> None:
                lanes = ops.select(first + i < piece.length, piece.lines - line, 0)
                codes = ops.load_padded(corner + i * piece.stride, U16, WORDS, lanes, self._spec.padding)
                ops.store(copy + i * (WORDS * _CODE), codes)

            ops.count(0, ops.constant(count, line.raw.type), one)
            return words_of([ops.load(copy + i * WORDS * _CODE, U16, WORDS) for i in range(count)])

        def words_of(codes: list[Value]) -> list[Value]:
            groups = (codes[i : i + self._per_word] for i in range(0, count, self._per_word))
            return [self._spec.instructions.words_of(ops, group) for group in groups]

        return ops.branch((first + count > piece.length) | (line + WORDS > piece.lines), at_an_edge, whole_square)


def _measure(
    ops: LlvmOps, spec: Packing, piece: Piece, first: int, by_word: Sequence[Value], squares: Value, key: Value
) -> list[Value]:
    """The lines' squares and least keys, after some words from the `first` of a step. A row's squares have weights.
    Each half of a word has its own key."""
    instructions = spec.instructions
    for words in by_word:
        key = ops.minimum(key, short_chains.size_key(ops.regroup(words, 16)))
    period = min(instructions.chain, WORDS)
    for word in range(period):
        plain = ops.constant(0, F32, WORDS)
        for words in by_word[word::period]:
            plain = instructions.multiply_add(ops, words, words, plain)
        if spec.columns:
            squares = squares + plain
        else:
            steps = [instructions.chain_step(row, first + word) for row in range(WORDS)]
            weights = [short_chains.weight(step, instructions.chain, instructions.per_word) for step in steps]
            weight = ops.constant(weights, F32) + ops.to_float(piece.extra_weight, F32, signed=True)
            squares = float32_multiply_add(ops, plain, weight * weight, squares)
    return [squares, key]


@kernel
def packer(spec: Packing) -> Callable[..., int]:
    """Pack a piece. One that does not start its lines adds to their measures."""

    @taking(Piece, Packed)
    def pack(ops: LlvmOps, piece: Piece, packed: Packed) -> None:
        def one_block(item: Value, line: Value, start: Value) -> None:
            number, source = item * whole(piece.lines, WORDS) + line, _Squares(ops, spec, piece, item)

            def one_step(word: Value, *measures: Value) -> Sequence[Value]:
                for first in range(0, STEP, WORDS):
                    measures = tuple(one_square(word + first, first, *measures))
                return measures

            def one_square(word: Value, first: int, *measures: Value) -> list[Value]:
                place = piece.first + word
                read = (source.by_line if spec.along else source.by_word)(line, word)

                def store_lines(vectors: Sequence[Value]) -> None:
                    for i, words in enumerate(vectors):
                        ops.store(packed.line(number, place - first) + (i * CACHE_LINE + first * 4), words)

                def store_strip(vectors: Sequence[Value]) -> list[Value]:
                    for i, words in enumerate(vectors if spec.columns else ()):
                        ops.store(packed.strip(number) + (place + i) * VECTOR, words)
                    return _measure(ops, spec, piece, first, vectors, *measures)

                if spec.along:
                    store_lines(read)
                    return store_strip(ops.transpose(read))
                measured = store_strip(read)
                store_lines(ops.transpose(read))
                return measured

            nothing = ops.constant(0, F32, WORDS), ops.constant(short_chains.NO_ELEMENTS, U16, 2 * WORDS)
            squares, halves = ops.loop(start, ops.minimum(start + BLOCK, piece.words), STEP, one_step, *nothing)
            halves = ops.regroup(halves, 32)
            key = ops.minimum(halves >> 16, halves & 0xFFFF)
            norm = short_chains.block_norm(ops, squares, key)
            ops.store(packed.norm(number, piece.first + start), norm)

            fresh = piece.first + start == 0
            old_squares = ops.select(fresh, 0, ops.load(packed.squares + number * 4, F32, WORDS))
            old_key = ops.select(fresh, key, ops.load(packed.keys + number * 4, U32, WORDS))
            ops.store(packed.squares + number * 4, float32_multiply_add(ops, norm, norm, old_squares))
            ops.store(packed.keys + number * 4, ops.minimum(key, old_key))

        def each_strip(body: Callable[[Value], object]) -> None:
            ops.loop(0, piece.lines, WORDS, body)

        def each_block(body: Callable[[Value], object]) -> None:
            ops.loop(0, piece.words, BLOCK, body)

        def one_item(item: Value) -> None:
            """In the order of the operand's memory."""
            if spec.along:
                each_strip(lambda line: each_block(lambda start: one_block(item, line, start)))
            else:
                each_block(lambda start: each_strip(lambda line: one_block(item, line, start)))

        ops.count(0, piece.items, one_item)

    return pack
