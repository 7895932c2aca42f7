"""Where two traces' values part, and by how much."""

from typing import Any

import numpy as np

from ..compare import ulp_distance
from .report import Divergence
from .trace import Trace


def common_rows(a: Trace, b: Trace) -> tuple[np.ndarray, np.ndarray, int]:
    """The values of the steps that both traces have, and the number of the last of those."""
    last = min(a.steps, b.steps)
    if a.start.size != b.start.size or any(not t._stepwise and t.steps != last for t in (a, b)):
        return a._value_rows[:0], a._value_rows[:0], 0
    count = last if a._stepwise and b._stepwise else 1
    return a._value_rows[:last][-count:], b._value_rows[:last][-count:], last


def compare_values(a: np.ndarray, b: np.ndarray, last: int) -> dict[str, Any]:
    ulps, first = ulp_distance(a, b), last - len(a) + 1
    divergence = [Divergence(first + t, float(row.max()), int(np.count_nonzero(row))) for t, row in enumerate(ulps)]
    if not ulps.any():
        return {"step": None, "element": None, "values": None, "divergence": divergence}
    t, element = divmod(int(np.argmax(ulps > 0)), a.shape[1])
    values = _shortest_decimal(a[t, element]), _shortest_decimal(b[t, element])
    return {"step": first + t, "element": element, "values": values, "divergence": divergence}


def _shortest_decimal(x: Any) -> float:
    """The shortest decimal that is this value in its dtype."""
    return float(str(x) if x.dtype.name != "bfloat16" else x)
