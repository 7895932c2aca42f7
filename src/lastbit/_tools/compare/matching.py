"""Finds and applies a prefix that keeps names apart, or a transposition, for `compare` and `lastbit diff` alike."""

import glob
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import islice, product

import numpy as np

from .norms import relative_l2

Shape = tuple[int, ...]

_SEPARATORS = "./"
_DEEPEST, _TRIED = 4, 12
# A square matrix this near to its partner is not worth trying the other way round.
NEAR = 0.01


def strip_prefixes(name: str, prefixes: Sequence[str]) -> str:
    """`name` without any of the prefixes, in any order and however often, nor the separator after one."""
    for prefix in sorted(filter(None, prefixes), key=len, reverse=True):
        if name.startswith(prefix) and (rest := name.removeprefix(prefix).lstrip(_SEPARATORS)):
            return strip_prefixes(rest, prefixes)
    return name


def clash(names: Iterable[str], prefixes: Sequence[str]) -> tuple[str, str] | None:
    """Two names that would become one, if there are such."""
    seen: dict[str, str] = {}
    for name in names:
        if (other := seen.setdefault(strip_prefixes(name, prefixes), name)) != name:
            return other, name
    return None


def suggest_prefixes(a: Mapping[str, Shape], b: Mapping[str, Shape]) -> tuple[list[str], int]:
    """The one or two prefixes whose removal would pair most of the unpaired names, and how many pairs that adds."""
    lone = [{name: shape for name, shape in one.items() if name not in other} for one, other in ((a, b), (b, a))]
    if not all(lone):
        return [], 0
    shared = {(p, q): len(x & y) for (p, x), (q, y) in product(*(_endings(names).items() for names in lone))}
    for pair in sorted(shared, key=lambda pair: (-shared[pair], len("".join(pair)))):
        prefixes = [prefix for prefix in dict.fromkeys(pair) if prefix]
        # Any two layers have a `weight`, so one such pair shows nothing.
        if shared[pair] < max(len(prefixes), min(map(len, lone)) / 2):
            continue
        if not (clash(a, prefixes) or clash(b, prefixes)):
            first, second = ({strip_prefixes(name, prefixes) for name in names} for names in (a, b))
            if (gain := len(first & second) - len(a.keys() & b.keys())) > 0:
                return prefixes, gain
    return [], 0


def _endings(names: Mapping[str, Shape]) -> dict[str, set[tuple[str, Shape]]]:
    """For no prefix and for the commonest ones, what follows it, with a shape that ignores the order of the axes."""
    counts = Counter(
        name[: found.end()] for name in names for found in islice(re.finditer(f"[{_SEPARATORS}]", name), _DEEPEST)
    )
    return {
        prefix: {
            (name[len(prefix) :], tuple(sorted(shape))) for name, shape in names.items() if name.startswith(prefix)
        }
        for prefix in ("", *(prefix for prefix, _ in counts.most_common(_TRIED)))
    }


def transposable(shape: Shape, target: Shape) -> bool:
    """Whether swapping the last two axes of `shape` gives `target`."""
    return len(shape) >= 2 and (*shape[:-2], shape[-1], shape[-2]) == target


def is_named(name: str, patterns: Iterable[str]) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


def looks_transposed(head: np.ndarray, target_head: np.ndarray, target: Shape) -> bool:
    """Whether an array of a `transposable` shape would be nearer to its target with its last two axes swapped.

    It goes by the corner that the heads hold: the first elements of each array in C order, as many of one as the other.
    """
    rows, columns = target[-2:]
    if not head.size:
        return rows != columns
    x, y = _corner(head, columns, rows), _corner(target_head, rows, columns)
    x, y = x[:, : y.shape[2], : y.shape[1]], y[:, : x.shape[2], : x.shape[1]]
    swapped = relative_l2(x.swapaxes(1, 2), y)
    if rows == columns:
        return swapped < 0.25 and swapped < relative_l2(x, y) / 2
    # Here the shapes speak for it, unless the values show a reshape.
    return not relative_l2(head, target_head) < min(swapped / 2, 0.25)


def _corner(head: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """The whole matrices in `head`, or else its whole rows, or else the start of a row."""
    columns = min(columns, head.size)
    rows = min(rows, head.size // columns)
    return head[: head.size - head.size % (rows * columns)].reshape(-1, rows, columns)


def patterns_for(names: Iterable[str], others: Collection[str]) -> list[str]:
    """A few short patterns that match all of `names`, and none of `others`."""
    if not others:
        return ["*"]

    def endings(name: str) -> list[str]:
        return [name[found.start() :] for found in re.finditer(f"[{_SEPARATORS}]", name)][::-1]

    taken = {ending for name in others for ending in endings(name)}
    found = (next((f"*{glob.escape(x)}" for x in endings(name) if x not in taken), glob.escape(name)) for name in names)
    return list(dict.fromkeys(found))
