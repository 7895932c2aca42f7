"""What `explain` returns."""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

Verdict = Literal["identical", "rounding", "formula", "inputs"]

_PAIR = {
    "identical": "the two runs have the same values",
    "rounding": "the two runs are one algorithm, rounded differently",
    "formula": "the two runs are different algorithms",
    "inputs": "the two runs were not given the same problem",
}
_ALONE = {
    "identical": "the run is reproduced by {matches}",
    "rounding": "no dialect reproduces the run, but it is {nearest}'s algorithm, rounded differently",
    "formula": "no dialect reproduces the run; the nearest is {nearest}",
    "inputs": "the run is not what its trace says; the nearest dialect is {nearest}",
}


class Divergence(NamedTuple):
    """After one step: the largest distance in ULPs, and how many elements differ."""

    step: int
    max_ulps: float
    differing: int


@dataclass(frozen=True)
class Explanation:
    """Why two runs differ, or how one run differs from the nearest dialect's.

    Attributes:
        verdict: "identical", "rounding", "formula" or "inputs".
        causes: What differs, in sentences, most important first.
        step: The first step, from 1, whose values differ; the last step if a trace has only final values. Else None.
        element: The first element that differs there, counted in C order.
        values: The two values of that element.
        matches: The dialects that reproduce the trace, or both traces, bit for bit.
        nearest: For one trace, the dialect that comes closest. None for two.
        divergence: An entry for each step that both runs have.
    """

    verdict: Verdict
    causes: list[str]
    step: int | None
    element: int | None
    values: tuple[float, float] | None
    matches: list[str]
    nearest: str | None
    divergence: list[Divergence]

    def to_dict(self) -> dict[str, Any]:
        """The attributes as plain JSON data. A number that isn't finite becomes a string."""
        return {
            "version": 1,
            **vars(self),
            "values": self.values and [_plain(x) for x in self.values],
            "divergence": [{**step._asdict(), "max_ulps": _plain(step.max_ulps)} for step in self.divergence],
        }

    def __str__(self) -> str:
        summary = (_ALONE if self.nearest else _PAIR)[self.verdict]
        lines = [f"{self.verdict}: {summary.format(matches=', '.join(self.matches), nearest=self.nearest)}"]
        if self.values is not None:
            last, (x, y) = self.divergence[-1], self.values
            lines += [
                f"first difference: step {self.step}, element {self.element}: {x} against {y}",
                f"after step {last.step}: elements that differ: {last.differing}; most ULPs: {last.max_ulps:.0f}",
            ]
        return "\n".join(lines + [f"- {cause}" for cause in self.causes])


def _plain(x: float) -> float | str:
    return x if math.isfinite(x) else "NaN" if x != x else "Infinity" if x > 0 else "-Infinity"
