"""Tells a wrong formula from rounding, by setting a gradient beside the same one in a wider dtype."""

from dataclasses import replace

import numpy as np

from .flat_function import Slot, norm, typical
from .search import Search, SearchResult
from .shared_gradients import SharedGradients
from .thresholds import BFLOAT16_EPS, HALF_THE_DIGITS

_ALIKE_ROUNDINGS = 6
"""Gradients in two dtypes are alike within so many roundings of their norm, and twice that in any element."""
_GARBAGE_DRIFT = 0.5
"""Outputs in a wider dtype that differ by more than this part are those of another function."""
_LOSS_PER_DRIFT = 8
"""A gradient that departs this many times further than the outputs do has code of its own for the dtype."""
_LOST = 10
"""A gradient that is off by this many times its norm has no digits left."""


def reconcile(
    shared: SharedGradients, wide_shared: SharedGradients, slot: Slot, formal: SearchResult, rng: np.random.Generator
) -> SearchResult:
    """Given the verdict on the formula in a wide dtype, judge the gradient that the user's dtype gives."""
    own = shared.function
    wide = wide_shared.function
    dtype = slot.dtype.name
    wider = wide.outputs[0].dtype.name
    actual = shared.g[slot.span]
    exact = wide_shared.g[slot.span]
    known = np.isfinite(exact) & np.isfinite(own.x[slot.span])
    deviations = np.where(known, np.nan_to_num(np.abs(actual - exact), nan=np.inf, posinf=np.inf), 0.0)
    furthest = int(deviations.argmax())
    size = norm(exact[known])
    loss = norm(deviations) / size if size else np.inf if deviations.any() else 0.0
    rounding = _ALIKE_ROUNDINGS * own.eps
    alike = loss <= rounding and deviations[furthest] <= 2 * rounding * np.abs(exact[known]).max(initial=0.0)
    alike &= np.array_equal(np.isfinite(actual), np.isfinite(exact)) and not own.forward
    # A pass rests on comparing the two gradients too, and that is only as fine as they are close.
    element = max(formal.element_resolution, deviations[furthest] / typical(exact))
    carried = replace(formal, resolution=max(formal.resolution, loss), element_resolution=element)
    if alike and formal.verdict in ("pass", "fail"):
        return carried
    direct = Search(shared, slot, rng).run(furthest)
    finite = np.isfinite(own.y - wide.y)
    drift = norm((own.y - wide.y)[finite]) / (norm(wide.y[finite]) or 1.0)
    if formal.verdict == "fail":
        # The wide dtype may take a path of its own, or be read as garbage. Then its error isn't the user's.
        passes_as_given = direct.verdict == "pass" and (direct.resolution < loss or not known.all())
        return formal if drift <= _GARBAGE_DRIFT and not passes_as_given and not direct.failure else direct
    if direct.failure:
        # Only a gradient that departs from the wide one, while the outputs don't, points to code of its own.
        offset = int(np.ravel_multi_index(direct.failure.index or (), slot.shape)) if slot.shape else 0
        departs = own.forward or slot.dtype.kind == "c" or deviations[offset] > rounding * abs(exact[offset])
        extreme = any(map(own.is_extreme, [*own.scales.values(), typical(own.y), typical(exact)]))
        outputs_agree = drift < max(loss / _LOSS_PER_DRIFT, 2 * own.eps)
        if departs and outputs_agree and direct.failure.pattern != "nan" and not extreme:
            if formal.verdict == "pass":
                direct.notes.append(f"it is right in {wider}, so look at the code for {dtype}")
            return direct
    if formal.verdict != "pass":
        return direct if direct.verdict == "pass" else formal
    if np.isfinite(deviations[furthest]):
        # Half the digits may go, of those that the outputs themselves have, as under autocast.
        if formal.unused or loss <= HALF_THE_DIGITS * np.sqrt(max(own.eps, min(drift, BFLOAT16_EPS))):
            return carried
        if direct.verdict == "pass" and direct.resolution < loss / 2:
            return direct  # the function itself depends on the dtype
    worst_place = slot.span.start + furthest
    place, part = ", ".join(map(str, slot.index(worst_place))), slot.part(worst_place)
    note = (
        f"right in {wider}, but " + (f"off by {loss:.2g} of its norm" if loss < _LOST else "lost") + f" in {dtype}; "
        f"for a random cotangent, at {slot.name}[{place}] = {slot.element(own.x, worst_place):.6g} "
        f"{f'its {part[1:]} part' if part else 'it'} is {actual[furthest]:.4g}, not {exact[furthest]:.4g}"
    )
    return SearchResult("imprecise", notes=[note])
