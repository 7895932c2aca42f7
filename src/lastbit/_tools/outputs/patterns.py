"""Says where an output is wrong, and in what way."""

import numpy as np

from ..gradients.report import amount
from ..wording import first_few, join_with_and

_TILES = (1024, 512, 256, 128, 64, 32, 16, 8, 4, 2)


def shared(form: str, error: float, blur: float) -> tuple[str, str]:
    """An error in every element, which is relative unless it is a bias. `blur` is its uncertainty."""
    blur = min(3 * blur * (1 if form == "bias" else abs(1 + error)), abs(error) / 8) + abs(error) * 1e-3
    if form == "bias":
        return "bias", f"It is too {'high' if error > 0 else 'low'} by {_shortest(abs(error), blur)} throughout"
    ratio = _shortest(1 + error, blur)
    if form == "before a bias":
        return "factor", f"Each channel's distance from its mean is {ratio} times what it should be"
    return ("sign", "The sign is wrong") if ratio == "-1" else ("factor", f"It is {ratio} times what it should be")


def noise(size: float, multiple: float) -> str:
    times = f"{multiple:.1f}" if multiple < 10 else f"{float(f'{multiple:.2g}'):,.0f}"
    return (
        f"The errors are spread throughout: {amount(size)} of the norm, or {times} times what rounding gives. "
        "Look for a lost term, a narrow accumulator, a cast or TF32. If that is meant, pass precision="
    )


def smooth(size: float) -> str:
    return f"The errors, {amount(size)} of the norm, follow the values. Look for another formula or constant"


def _shortest(value: float, blur: float) -> str:
    text = next(text for n in range(1, 18) if abs(float(text := f"{value:.{n}g}") - value) <= blur)
    return f"{float(text):.12g}"


def not_finite(actual: np.ndarray, truth: np.ndarray, wrong: np.ndarray) -> str:
    if (~np.isfinite(actual) & np.isfinite(truth)).any():
        detail = "It is NaN or infinite where the reference is finite"
    else:
        detail = "It lacks the reference's NaN or infinity"
    places = _places(wrong, np.ones_like(wrong))
    return detail + (f", only in {places[1]}" if places else "")


def describe(wrong: np.ndarray, actual: np.ndarray, truth: np.ndarray, allowance: np.ndarray) -> tuple[str | None, str]:
    """The pattern of the `wrong` elements, and its words."""
    count, zeroed = int(wrong.sum()), not actual[wrong].any()
    if wrong.size == 1:
        return None, ""
    if zeroed:
        tail = wrong.size - 1 - int(np.flatnonzero(actual)[-1])
        if count > 1 and not wrong.ravel()[: wrong.size - tail].any():
            places = _places(wrong, truth != 0) if wrong.ndim > 1 else None
            where = f", in {places[1]}" if places else ""
            return "zero_tail", f"It is zero in the last {tail:,} of {wrong.size:,} elements{where}"
    if count > 1 and (order := _reordering(wrong, actual, truth, allowance)):
        return "permuted", order
    state = "zero" if zeroed else "wrong"
    if count <= 3 and wrong.size >= 8 * count:
        return "isolated", f"Only {('one element is', 'two elements are', 'three elements are')[count - 1]} {state}"
    if not zeroed and (factors := _factors(wrong, actual, truth, allowance)):
        return "row_factors", factors
    if places := _places(wrong, truth != 0 if zeroed else np.ones_like(wrong)):
        return places[0], f"It is {state} only in {places[1]}"
    if wrong.ndim >= 2 and min(wrong.shape[-2:]) >= 4 and count >= 8:
        rows, columns = np.nonzero(wrong)[-2:]
        height, width = wrong.shape[-2:]
        i, j = np.ogrid[:height, :width]
        edge = np.minimum(np.minimum(i, height - 1 - i), np.minimum(j, width - 1 - j))
        regions = {
            ("triangle", "on the diagonal of its last two axes, so look at the mask"): i == j,
            ("triangle", "above the diagonal of its last two axes, so look at the mask"): i < j,
            ("triangle", "below the diagonal of its last two axes, so look at the mask"): i > j,
            ("edges", "at the edges of its last two axes, so look at the padding"): edge < 3,
            ("edges", "on the outermost rows and columns, so look at the padding"): edge < 1,
        }
        for (pattern, words), region in sorted(regions.items(), key=lambda item: item[1].sum()):
            if region[rows, columns].all() and region.mean() < 0.7 and region.mean() ** count < 1e-4:
                return pattern, f"It is {state} only {words}"
    if zeroed:
        return "zeros", f"The wrong elements are all zero. The largest should be {np.abs(truth[wrong]).max():.3g}"
    if count >= 16 and (sizes := np.abs(truth[wrong])).min() > np.quantile(np.abs(truth), 0.75):
        return None, f"Only large elements are wrong, from {sizes.min():.3g} up"
    if (np.abs(actual - truth)[wrong] == 1).all():
        return None, "Each wrong element is off by 1"
    return None, ""


def _factors(wrong: np.ndarray, actual: np.ndarray, truth: np.ndarray, allowance: np.ndarray) -> str:
    """Words for rows, or columns, that are each a multiple of the right one."""
    for axis, noun in ((-1, "row"), (-2, "column"))[: 2 * (wrong.ndim >= 2)]:
        weights = np.nan_to_num(truth / allowance, posinf=0.0, neginf=0.0)
        ratios = (weights * np.nan_to_num(actual / allowance)).sum(axis, keepdims=True)
        ratios /= np.square(weights).sum(axis, keepdims=True)
        remaining = np.abs(actual - ratios * truth) > allowance * np.maximum(np.abs(ratios), 1)
        hit = wrong.any(axis, keepdims=True)
        if wrong.sum() >= 4 * hit.sum() and remaining.sum() <= wrong.sum() / 100 and np.isfinite(ratios[hit]).all():
            low, high = (_shortest(float(r), abs(r - 1) / 20) for r in (ratios[hit].min(), ratios[hit].max()))
            places = _places(np.broadcast_to(hit, wrong.shape), np.ones_like(wrong))
            where = f", only in {places[1]}" if places else ""
            if low == high:
                return f"It is {low} times what it should be{where}"
            return f"Each {noun} is off by a factor of its own, from {low} to {high}{where}"
    return ""


def _reordering(wrong: np.ndarray, actual: np.ndarray, truth: np.ndarray, allowance: np.ndarray) -> str:
    square = actual.ndim >= 2 and actual.shape[-1] == actual.shape[-2]
    if square and (np.abs(actual.swapaxes(-1, -2) - truth) <= allowance).all():
        return "Its last two axes are swapped"
    order = np.argsort(truth, axis=None)
    apart = np.abs(np.sort(actual, axis=None) - truth.ravel()[order])
    # Sorted values are close by chance when there are many, so the errors must be far larger than the gaps.
    moved = np.abs(actual - truth)[wrong].sum() > 20 * apart.sum()
    if moved and (apart <= allowance.ravel()[order]).mean() > 0.999 and np.unique(truth[wrong]).size > 1:
        return "It has the right values in the wrong places"
    return ""


def _places(wrong: np.ndarray, possible: np.ndarray) -> tuple[str, str] | None:
    """The indices along each axis to which the wrong elements keep, unless chance could explain that."""
    pattern, phrases, count = "slices", [], int(wrong.sum())
    for axis, length in enumerate(wrong.shape):
        others = tuple(i for i in range(wrong.ndim) if i != axis)
        hit = np.flatnonzero(wrong.any(others))
        if hit.size == length or np.array_equal(hit, np.flatnonzero(possible.any(others))):
            continue
        noun = {1: "column", 2: "row"}.get(wrong.ndim - axis, "") if wrong.ndim > 1 else "element"
        suffix = "" if noun else f" of axis {axis}"
        span, plural = int(hit[-1] - hit[0]) + 1, f"{noun}s" if noun else "indices"
        dense = count > 0.6 * hit.size * possible.sum() / length
        if (tile := _period(hit, length)) is not None:
            pattern = "tile_edges"
            offsets = join_with_and([str(offset) for offset in np.unique(hit % tile)])
            phrases.append(f"{plural}{suffix} that are {offsets} modulo {tile}")
        elif hit.size == 1 and count > 3:
            phrases.append(f"{noun or 'index'} {hit[0]}{suffix}{_partial_tile(int(hit[0]), int(hit[0]), length)}")
        elif hit.size > 0.6 * span and (dense or span <= 0.6 * length) and (span / length) ** count < 1e-4:
            phrases.append(f"{plural} {hit[0]} to {hit[-1]}{suffix}{_partial_tile(int(hit[0]), int(hit[-1]), length)}")
        elif hit.size <= length / 2 and count >= 4 * hit.size and count >= 0.3 * hit.size * wrong.size / length:
            phrases.append(f"{plural} {first_few(map(str, hit), 6)}{suffix}")
    return (pattern, join_with_and(phrases)) if phrases else None


def _period(hit: np.ndarray, length: int) -> int | None:
    """A tile's size, if the indices keep to one or two places in most tiles."""
    for tile in _TILES:
        offsets, tiles = np.unique(hit % tile).size, np.unique(hit // tile).size
        regular = tiles >= max(3, 0.7 * (length // tile)) and hit.size >= 0.7 * offsets * tiles
        if regular and (offsets == 1 or (offsets == 2 < tile and np.unique(hit % (tile // 2)).size == 2)):
            return tile
    return None


def _partial_tile(first: int, last: int, length: int) -> str:
    tile = next((tile for tile in _TILES[:-2] if length % tile and first == length - length % tile > 0), None)
    return f" (past the last whole tile of {tile})" if tile and last == length - 1 else ""
