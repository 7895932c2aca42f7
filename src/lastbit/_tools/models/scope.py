"""What a comparison looked at, in words, and whether that is too little for a pass."""

from collections.abc import Iterator, Sequence

from ..wording import first_few
from .blame import Blame
from .pairing import Pairing
from .positions import Lineup
from .resemblance import role
from .tokens import Tokens

_EXCUSES = {
    "shape": "Not compared, since their shapes differ and what follows them agrees",
    "permutation": "These have the same values in another order, which the layers after them undo",
    "shifted": "Padding gives the tokens other position numbers. That changes these, but nothing after them",
    None: "Taken for other forms of the same layers, since what follows them agrees",
    "cache": "The returned cache keeps that form, so it would not serve the other model",
}


def _counted(count: int, total: int, noun: str) -> str:
    return (f"{count:,} of " if count < total else "") + f"{total:,} {noun}{'s' * (total != 1)}"


def scope(pairing: Pairing, judged: Sequence[int], precision: str) -> str:
    """How many of the expected model's layers and outputs are in the `judged` pairs, and at how many positions."""
    everything = [pair.expected for pair in pairing.pairs] + pairing.expected
    parts = []
    for noun, is_output in (("layer", False), ("output", True)):
        if total := sum(layer.is_output == is_output for layer in everything):
            parts.append(_counted(sum(pairing.pairs[k].expected.is_output == is_output for k in judged), total, noun))
    overlaps = pairing.lineup.overlaps
    shared = sum(len(found.actual.call) for found in overlaps)
    positions = _counted(shared, sum(max(x.actual.total, x.expected.total) for x in overlaps), "position")
    is_uneven = not pairing.lineup.is_throughout
    return " and ".join(parts) + ("" if is_uneven or not overlaps else f", at {positions},") + f" in {precision}"


def _size(side: str, tokens: Tokens) -> str:
    return f"{tokens.total:,} in {side}" + (f"'s {len(tokens.grids):,} calls" if len(tokens.grids) > 1 else "")


def lined_up(pairing: Pairing) -> Iterator[str]:
    lineup = pairing.lineup
    for found in lineup.overlaps:
        shared = _counted(count := len(found.actual.call), count, "position")
        how = " by their tokens" if lineup.is_throughout else f" at the end of {pairing.pairs[-1].expected.name}"
        yield f"Lined up {shared}{how}, of {_size('actual', found.actual)} and {_size('expected', found.expected)}."
        if found.skipped:
            skipped = _counted(found.skipped, found.skipped, "position")
            yield f"Not compared: {skipped} where a sequence starts by repeating a token, as padding on the left does."
    paired = {pair.expected.label for pair in pairing.pairs}
    for count in sorted({count for label, count in lineup.partial.items() if label in paired}):
        names = first_few(label for label in lineup.partial if label in paired and lineup.partial[label] == count)
        yield f"Compared at only {_counted(count, count, 'position')}: {names}."


def too_little(lineup: Lineup) -> Iterator[str]:
    for found in lineup.overlaps:
        steps = found.actual.grids[1:]
        if found.diverges:
            yield "Each run has tokens that the other lacks, and those were not compared. Give both the same tokens."
        elif steps and all(grid.length == 1 for grid in steps) and not found.actual.call.any():
            yield "No decoding step was compared. Give expected the prompt with the generated tokens."


def excused(blame: Blame) -> Iterator[str]:
    """The pairs that differ to no effect. One of each role is looked at."""
    reasons: dict[str, str | None] = {}
    names: dict[str | None, list[str]] = {reason: [] for reason in _EXCUSES}
    for k in sorted(blame.undone):
        pair = blame.pairs[k]
        if (own := role(pair.expected)) not in reasons:
            hint, otherwise = blame.hint(k), "shifted" if pair.is_shifted else None
            reasons[own] = hint.pattern if hint and hint.pattern in _EXCUSES else otherwise
        names["cache" if pair.expected.is_output else reasons[own]].append(pair.expected.name)
    yield from (f"{_EXCUSES[reason]}: {first_few(dict.fromkeys(own))}." for reason, own in names.items() if own)
