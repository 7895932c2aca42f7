"""A report with what it was made from, and when the runs that measure noise can be spared."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .capture import Capture, Taken
from .pairing import Pairing
from .report import LayerReport, ModelReport


class Judged(NamedTuple):
    """The report has a row for each of the pairs."""

    actual: Capture
    pairing: Pairing
    report: ModelReport

    def rows(self) -> list[LayerReport]:
        """In the order in which the actual model computes them."""
        order = np.argsort([pair.actual.index for pair in self.pairing.pairs], kind="stable")
        return [self.report.layers[k] for k in order]


def with_noise(judge: Callable[[], Judged], actual: Taken, expected: Taken, *, is_quantised: bool) -> Judged:
    """The result of `judge`, once both models' layers have their noise.

    A quantised layer is judged by what its format explains, and a 32-bit one beside it mostly agrees to within its own
    rounding. Noise could only widen that limit, so it is then measured only if such a layer does not agree.
    """
    may_be_spared = is_quantised and not (actual.in_16_bits or expected.in_16_bits)
    if may_be_spared and not _needs_noise(found := judge()):
        return found
    actual.measure_noise()
    expected.measure_noise()
    return judge()


def _needs_noise(judged: Judged) -> bool:
    rows = zip(judged.pairing.pairs, judged.report.layers, strict=True)
    floats = [row for pair, row in rows if not pair.expected.quantised]
    is_all_float = len(floats) == len(judged.report.layers)
    return is_all_float or any(row.status != "agrees" for row in floats)
