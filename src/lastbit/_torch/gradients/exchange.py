"""Joins the ranks' unrounded sums. Each rank collects one slice from all the others, and adds them up."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from hashlib import blake2b
from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from ..distributed.link import Link
from ..distributed.rounds import Round, cut, one_ahead, share
from .accumulator import Accumulator
from .sums import LIMB_ROWS, LOW_DTYPES, Spill, Sums

# Elements that all the ranks together sum at a time, and the fewest that one does.
_ROUND = 1 << 21
_LEAST_SLICE = 1 << 16

Slices = Sequence[Sequence[Sums]]
"""The sums in each piece of a `Round`."""


class Agreement(NamedTuple):
    """What all the ranks know before any gradient is sent."""

    present: list[bool]  # whether any rank has each sum
    lows: list[bool]  # whether each rank sends rests
    spills: bool


class _Report(NamedTuple):
    """What a rank tells the others first."""

    description: int  # a digest
    present: int  # another
    lows: int
    spills: int


class _Kind(NamedTuple):
    """What the vectors that travel together share: two dtypes and a device."""

    sums: torch.dtype
    results: torch.dtype
    device: torch.device


def _digest(text: str) -> int:
    return int.from_bytes(blake2b(text.encode(), digest_size=7).digest())


def agree(link: Link, description: Sequence[str], sums: Sequence[Sums | None]) -> Agreement:
    """Raise on every rank unless all give one description. gloo would end a process that got too long a message."""
    present = [x is not None for x in sums]
    own = _Report(
        description=_digest("\n".join(description)),
        present=_digest(repr(present)),
        lows=any(x and x.low is not None for x in sums),
        spills=any(x and x.spill for x in sums),
    )
    reports = [_Report(*words) for words in link.gather(own)]
    for peer in link.peers:
        if reports[peer].description != own.description:
            raise _disagreement(link, peer, description)
    if any(report.present != own.present for report in reports):
        present = [any(column) for column in zip(*link.gather(present), strict=True)]
    return Agreement(present, [bool(report.lows) for report in reports], any(report.spills for report in reports))


def _disagreement(link: Link, peer: int, description: Sequence[str]) -> ValueError:
    """All the ranks swap their descriptions, so that each can name its first difference from one peer."""
    compressed = zlib.compress("\n".join(description).encode())
    own = torch.tensor(list(compressed), dtype=torch.uint8)
    received = link.swap(dict.fromkeys(link.peers, own))[peer]
    theirs = zlib.decompress(bytes(received.tolist())).decode().split("\n")
    pairs = zip_longest(description, theirs, fillvalue="nothing more")
    here, there = next(pair for pair in pairs if pair[0] != pair[1])
    return ValueError(
        f"rank {link.rank} brings {here}, but rank {peer} brings {there}; "
        "every rank must pass the same op and split, and the same parameters in the same order"
    )


def _swap_spills(link: Link, rounds: Sequence[Slices]) -> dict[int, Spill]:
    """Each peer's spilled sums, by their positions in this rank's slices laid end to end."""
    model = rounds[0][0][0].high
    none = model.new_empty(0, dtype=torch.int64)
    outgoing = {}
    for peer in link.peers:
        spill = Spill.of([piece for slices in rounds for piece in slices[peer]])
        outgoing[peer] = torch.cat([spill.places, spill.limbs.view(-1)]) if spill else none
    tables = {peer: x.view(1 + LIMB_ROWS[model.dtype], -1) for peer, x in link.swap(outgoing).items() if len(x)}
    return {peer: Spill(table[0], table[1:]) for peer, table in tables.items()}


def _messages(sums: Sums) -> list[Tensor]:
    return [sums.high] if sums.low is None else [sums.high, sums.low]


def _sendable(pieces: Sequence[Sums], with_low: bool) -> Sums:
    """A slice as one vector in memory of its full size, without its spills."""
    first = pieces[0]
    if len(pieces) == 1 and first.high.stride(0) == 1 and (first.low is not None) == with_low:
        return first
    return Sums.joined([Sums(piece.high, piece.low) for piece in pieces], with_low)


def _start(link: Link, agreement: Agreement, slices: Slices) -> Callable[[], dict[int, Sums]]:
    """Start a round. The function that is returned waits for this rank's slice of each rank's sums, in new memory."""
    model = slices[0][0].high
    size = sum(piece.size for piece in slices[link.rank])
    outgoing = {peer: _messages(_sendable(slices[peer], agreement.lows[link.rank])) for peer in link.peers}
    parts = {}
    for peer in link.peers:
        low = model.new_empty(size, dtype=LOW_DTYPES[model.dtype]) if agreement.lows[peer] else None
        parts[peer] = Sums(model.new_empty(size), low)
    wait = link.start(outgoing, {peer: _messages(part) for peer, part in parts.items()})
    parts[link.rank] = Sums.joined(slices[link.rank])

    def arrived() -> dict[int, Sums]:
        wait()
        return parts

    return arrived


def collect(link: Link, agreement: Agreement, rounds: Sequence[Slices], keep_rest: bool) -> Iterator[Sums]:
    """The total of this rank's slice in each round, in new memory. All the pieces have one dtype and device."""
    spills = _swap_spills(link, rounds) if agreement.spills else {}
    done = 0
    for parts in one_ahead(_start(link, agreement, slices) for slices in rounds):
        total = parts[link.rank]
        for peer in link.peers:
            part = parts.pop(peer)
            if peer in spills:
                part.spill = spills[peer].between(done, done + total.size)
            total.add(part, keep_rest or peer != link.peers[-1])
        done += total.size
        yield total


def all_reduce(
    link: Link,
    agreement: Agreement,
    accumulators: Sequence[Accumulator],
    sums: Sequence[Sums | None],
    outs: Sequence[Tensor | None],
    divisor: int,
) -> None:
    """Write each total over the divisor into its vector, which may be the sum's `high`. Nothing else is changed."""
    kinds: dict[_Kind, dict[int, Tensor]] = defaultdict(dict)
    for number, out in enumerate(outs):
        if out is not None and agreement.present[number] and len(out):
            kinds[_Kind(accumulators[number].sum_dtype, out.dtype, out.device)][number] = out
    for kind, vectors in kinds.items():
        own = {
            number: sums[number] or Sums.of_nothing(len(out), kind.sums, kind.device) for number, out in vectors.items()
        }
        rounds = cut(vectors, link.ranks, max(_ROUND, _LEAST_SLICE * link.ranks))
        keep_rest = divisor > 1 or kind.results is not kind.sums
        totals = collect(link, agreement, [_slices_of(own, each) for each in rounds], keep_rest)
        share(link, rounds, (_rounded(total, kind.results, divisor) for total in totals), vectors)


def _rounded(total: Sums, dtype: torch.dtype, divisor: int) -> Tensor:
    out = total.high if dtype is total.high.dtype else torch.empty_like(total.high, dtype=dtype)
    total.round_into(out, divisor)
    return out


def _slices_of(sums: Mapping[int, Sums], places: Round) -> Slices:
    return [[sums[piece.number].between(piece.start, piece.stop) for piece in pieces] for pieces in places]
