"""The plan of every all-reduce: each rank collects one slice from all the others, reduces it, and shares the result.

It goes in rounds. That bounds the buffers, and lets one slice travel while another is summed.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from torch import Tensor

from .link import Link

T = TypeVar("T")


class Piece(NamedTuple):
    """Some consecutive elements of the vector with this number."""

    number: int
    start: int
    stop: int

    def of(self, vectors: Mapping[int, Tensor]) -> Tensor:
        return vectors[self.number][self.start : self.stop]


Round = Sequence[Sequence[Piece]]
"""For each rank, the pieces that make up its slice. There is at least one, which may be empty."""


def cut(vectors: Mapping[int, Tensor], ranks: int, most: int) -> list[Round]:
    """Cut some vectors, laid end to end, into rounds of at most `most` elements. Slices differ by one at most."""
    total = sum(x.numel() for x in vectors.values())
    count = ranks * -(-total // most)
    waiting = (Piece(number, 0, x.numel()) for number, x in vectors.items())
    rest = next(waiting)
    slices = []
    for index in range(count):
        wanted = total * (index + 1) // count - total * index // count
        pieces = []
        while wanted:
            if rest.start == rest.stop:
                rest = next(waiting)
            stop = min(rest.stop, rest.start + wanted)
            pieces.append(Piece(rest.number, rest.start, stop))
            wanted -= stop - rest.start
            rest = Piece(rest.number, stop, rest.stop)
        slices.append(pieces or [Piece(rest.number, 0, 0)])
    return [slices[first : first + ranks] for first in range(0, count, ranks)]


def one_ahead(arrivals: Iterator[Callable[[], T]]) -> Iterator[T]:
    """What arrives in each round, while the next one's messages are under way.

    Each step of `arrivals` starts a round's messages, and gives the function that waits for them.
    """
    coming = next(arrivals, None)
    while coming is not None:
        arrived = coming()
        coming = next(arrivals, None)
        yield arrived


def share(link: Link, rounds: Sequence[Round], results: Iterable[Tensor], vectors: Mapping[int, Tensor]) -> None:
    """Write all the ranks' results into the vectors. `results` works out this rank's, a round at a time."""
    finish = None
    for slices, result in zip(rounds, results, strict=True):
        if finish:
            finish()
        finish = _start_sharing(link, result, [[piece.of(vectors) for piece in pieces] for pieces in slices])
    if finish:
        finish()


def _start_sharing(link: Link, result: Tensor, targets: list[list[Tensor]]) -> Callable[[], None]:
    """Start to send this rank's result to all, and return what waits until each rank's is in its targets."""
    _spread(result, targets[link.rank])
    # A slice of several pieces travels as one vector, apart from them.
    vectors = {rank: pieces[0] for rank, pieces in enumerate(targets) if len(pieces) == 1}
    apart = [peer for peer in link.peers if peer not in vectors]
    for peer in apart:
        vectors[peer] = result.new_empty(sum(piece.numel() for piece in targets[peer]))
    own = vectors.get(link.rank, result)
    wait = link.start({peer: [own] for peer in link.peers}, {peer: [vectors[peer]] for peer in link.peers})

    def finish() -> None:
        wait()
        for peer in apart:
            _spread(vectors[peer], targets[peer])

    return finish


def _spread(vector: Tensor, pieces: list[Tensor]) -> None:
    parts = [vector] if len(pieces) == 1 else vector.split([piece.numel() for piece in pieces])
    for piece, part in zip(pieces, parts, strict=True):
        piece.copy_(part)
