"""Joins the ranks' unrounded sums. Each rank collects one slice from all the others, and adds them up."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from hashlib import blake2b
from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from ..distributed.link import Link
from .sums import LIMB_ROWS, LOW_DTYPES, Spill, Sums

# Elements that all the ranks together sum at a time, and the fewest that one does. This bounds the buffers, and lets
# one slice travel while another is summed.
_ROUND, _LEAST_SLICE = 1 << 21, 1 << 16

Round = Sequence[Sequence[Sums]]
"""For each rank, the pieces that make up its slice. There is at least one, which may be empty."""


class Agreement(NamedTuple):
    """What all the ranks know before any gradient is sent."""

    present: list[bool]  # whether any rank has each sum
    lows: list[bool]  # whether each rank sends rests
    spills: bool


def _digest(text: str) -> int:
    return int.from_bytes(blake2b(text.encode(), digest_size=7).digest())


def agree(link: Link, description: Sequence[str], sums: Sequence[Sums | None]) -> Agreement:
    """Raise on every rank unless all give one description. gloo would end a process that got too long a message."""
    present, text = [x is not None for x in sums], "\n".join(description)
    lows, spills = any(x and x.low is not None for x in sums), any(x and x.spill for x in sums)
    texts, patterns, all_lows, all_spills = zip(
        *link.gather([_digest(text), _digest(repr(present)), lows, spills]), strict=True
    )
    if len(set(texts)) > 1:
        own = torch.tensor(list(zlib.compress(text.encode())), dtype=torch.uint8)
        peer = next(peer for peer in link.peers if texts[peer] != texts[link.rank])
        theirs = zlib.decompress(bytes(link.swap(dict.fromkeys(link.peers, own))[peer].tolist())).decode()
        pairs = zip_longest(description, theirs.split("\n"), fillvalue="nothing more")
        here, there = next(pair for pair in pairs if pair[0] != pair[1])
        raise ValueError(
            f"rank {link.rank} brings {here}, but rank {peer} brings {there}; "
            "every rank must pass the same op, and the same parameters in the same order"
        )
    if len(set(patterns)) > 1:
        present = [any(column) for column in zip(*link.gather(present), strict=True)]
    return Agreement(present, [bool(low) for low in all_lows], any(all_spills))


def _swap_spills(link: Link, rounds: Sequence[Round]) -> dict[int, Spill]:
    """Each peer's spilled sums, by their positions in this rank's slices laid end to end."""
    model, outgoing = rounds[0][0][0].high, {}
    for peer in link.peers:
        spill = Spill.of([piece for slices in rounds for piece in slices[peer]])
        none = model.new_empty(0, dtype=torch.int64)
        outgoing[peer] = torch.cat([spill.places, spill.limbs.view(-1)]) if spill else none
    tables = {peer: x.view(1 + LIMB_ROWS[model.dtype], -1) for peer, x in link.swap(outgoing).items() if len(x)}
    return {peer: Spill(table[0], table[1:]) for peer, table in tables.items()}


def collect(link: Link, agreement: Agreement, rounds: Sequence[Round], keep_rest: bool) -> Iterator[Sums]:
    """The total of this rank's slice in each round, in new memory. All the pieces have one dtype and device."""
    spills = _swap_spills(link, rounds) if agreement.spills else {}

    def start(slices: Round) -> tuple[Sums, dict[int, list[Tensor]], Callable[[], None]]:
        outgoing, incoming, with_low = {}, {}, agreement.lows[link.rank]
        size, model = sum(piece.size for piece in slices[link.rank]), slices[0][0].high
        for peer in link.peers:
            first, *others = slices[peer]
            if others or first.high.stride(0) != 1 or (with_low and first.low is None):
                first = Sums.joined([Sums(piece.high, piece.low) for piece in slices[peer]], with_low)
            outgoing[peer] = [first.high, first.low] if with_low else [first.high]
            dtypes = [model.dtype, LOW_DTYPES[model.dtype]][: 1 + agreement.lows[peer]]
            incoming[peer] = [model.new_empty(size, dtype=dtype) for dtype in dtypes]
        wait = link.start(outgoing, incoming)
        return Sums.joined(slices[link.rank]), incoming, wait

    coming, done = start(rounds[0]), 0
    for index in range(len(rounds)):
        total, incoming, wait = coming
        wait()
        if index + 1 < len(rounds):
            coming = start(rounds[index + 1])
        for peer in link.peers:
            high, low = (*incoming[peer], None)[:2]
            spill = spills[peer].between(done, done + total.size) if peer in spills else None
            total.add(Sums(high, low, spill), keep_rest or peer != link.peers[-1])
        done += total.size
        yield total


class _Piece(NamedTuple):
    number: int
    start: int
    stop: int


def _cut(sizes: dict[int, int], ranks: int) -> list[list[list[_Piece]]]:
    """Cut some vectors, laid end to end, into rounds of a slice for each rank. Slices differ by one element at most."""
    total = sum(sizes.values())
    count = ranks * -(-total // max(_ROUND, _LEAST_SLICE * ranks))
    vectors, slices = iter(sizes.items()), []
    (number, size), at = next(vectors), 0
    for index in range(count):
        wanted, pieces = total * (index + 1) // count - total * index // count, []
        while wanted:
            if at == size:
                (number, size), at = next(vectors), 0
            pieces.append(_Piece(number, at, stop := min(size, at + wanted)))
            wanted, at = wanted - (stop - at), stop
        slices.append(pieces or [_Piece(number, 0, 0)])
    return [slices[first : first + ranks] for first in range(0, count, ranks)]


def all_reduce(
    link: Link, agreement: Agreement, sums: Sequence[Sums | None], outs: Sequence[Tensor | None], divisor: int
) -> None:
    """Write each total over the divisor into its vector, which may be the sum's `high`. Nothing else is changed."""
    kinds: dict[tuple[torch.dtype, torch.device], dict[int, Tensor]] = defaultdict(dict)
    for number, out in enumerate(outs):
        if out is not None and agreement.present[number] and len(out):
            kinds[out.dtype, out.device][number] = out
    for kind, vectors in kinds.items():
        plan = _cut({number: len(out) for number, out in vectors.items()}, link.ranks)
        parts = {number: sums[number] or Sums.of_nothing(len(out), *kind) for number, out in vectors.items()}
        rounds = [[[parts[n].between(a, b) for n, a, b in pieces] for pieces in slices] for slices in plan]
        finish: Callable[[], object] = tuple
        for slices, total in zip(plan, collect(link, agreement, rounds, divisor > 1), strict=True):
            total.round_into(total.high, divisor)
            finish()
            finish = _share(link, total.high, [[vectors[n][a:b] for n, a, b in pieces] for pieces in slices])
        finish()


def _share(link: Link, result: Tensor, targets: list[list[Tensor]]) -> Callable[[], None]:
    """Start to send this rank's result to all, and return what waits until each rank's is in its targets."""
    results = {link.rank: result}
    for peer in link.peers:
        results[peer] = result.new_empty(sum(map(len, targets[peer]))) if targets[peer][1:] else targets[peer][0]
    wait = link.start({peer: [result] for peer in link.peers}, {peer: [results[peer]] for peer in link.peers})

    def finish() -> None:
        wait()
        for rank, vector in results.items():
            if vector is not targets[rank][0]:
                for target, part in zip(targets[rank], vector.split([len(x) for x in targets[rank]]), strict=True):
                    target.copy_(part)

    return finish
