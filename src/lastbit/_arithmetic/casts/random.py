"""The random stream: counter-based generators, and the digits that each element draws from them."""

from typing import NamedTuple

from ..ops import Word, WordOps

DIGIT_BITS = 16
INDEX_LIMIT = 1 << 56
# How many elements share one output block, as a power of two.
BLOCK_SHIFT = {"philox": 3, "threefry": 2}

Key = tuple[Word, Word]


def check_indices(offset: int, size: int) -> None:
    if not 0 <= offset <= INDEX_LIMIT - size:
        raise ValueError(
            f"offset {offset} with {size} elements leaves the stream's indices, 0 to 2**56; "
            "use a smaller offset, with another seed if need be"
        )


def philox(ops: WordOps, counter: tuple[Word, Word, Word, Word], key: Key) -> tuple[Word, ...]:
    """Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011)."""
    c0, c1, c2, c3 = counter
    k0, k1 = key
    for _ in range(10):
        high0, low0 = ops.multiply_wide(c0, 0xD2511F53)
        high2, low2 = ops.multiply_wide(c2, 0xCD9E8D57)
        c0, c1, c2, c3 = high2 ^ (c1 ^ k0), low2, high0 ^ (c3 ^ k1), low0
        k0, k1 = k0 + 0x9E3779B9, k1 + 0xBB67AE85
    return c0, c1, c2, c3


def threefry(counter: tuple[Word, Word], key: Key) -> tuple[Word, ...]:
    """Threefry2x32-20 (the same paper)."""
    schedule = (*key, key[0] ^ key[1] ^ 0x1BD11BDA)
    x0, x1 = counter[0] + key[0], counter[1] + key[1]
    for group in range(1, 6):
        for turn in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            x0 = x0 + x1
            x1 = ((x1 << turn) | (x1 >> (32 - turn))) ^ x0
        x0, x1 = x0 + schedule[group % 3], x1 + (schedule[(group + 1) % 3] + group)
    return x0, x1


def block(ops: WordOps, alg: str, key: Key, low: Word, high: Word, k: Word) -> tuple[Word, ...]:
    """The output words that hold digit `k` for the elements of block number `high * 2**32 + low`."""
    if alg == "philox":
        return philox(ops, (low, high, k, 0), key)
    return threefry((low, high + (k << 24)), key)


class Stream(NamedTuple):
    """The uniform numbers of some elements, whose indices are `high * 2**32 + low`. All words have 32 bits."""

    alg: str
    key: Key
    low: Word
    high: Word

    def digit(self, ops: WordOps, k: Word) -> Word:
        """Digit `k`, in base 65536, of each element's uniform number."""
        shift = BLOCK_SHIFT[self.alg]
        number = (self.low >> shift) | (self.high << (32 - shift)), self.high >> shift
        words = block(ops, self.alg, self.key, *number, (self.low & 0) + k)
        place = 2
        while len(words) > 1:
            odd = (self.low & place) != 0
            words = tuple(ops.select(odd, b, a) for a, b in zip(words[::2], words[1::2], strict=True))
            place *= 2
        return (words[0] >> ((self.low & 1) << 4)) & 0xFFFF
