"""What a check of outputs returns, and how it prints."""

from dataclasses import dataclass

from ..checks.verdicts import Verdict
from ..checks.wording import amount, digits_to_show, element_name
from ..wording import printable


@dataclass(frozen=True)
class OutputResult:
    """The check of one output.

    Attributes:
        pattern: "zeros", "zero_tail", "nan", "factor", "sign", "row_factors", "bias", "isolated", "slices",
            "tile_edges", "edges", "triangle", "permuted", "noise", "truncated", "shape", "dtype", "layout", "state",
            "unwritten" or "overwrites". None if it has no such form.
        detail: The pattern in words.
        index, actual, expected, allowance: The element that is furthest off for its allowance, its two values, and
            the error that rounding explains there. They are None if no element could be compared.
        beyond: How many elements are off by more than their allowance, of `size`.
        resolution: The smallest relative error in the whole output's scale that could not have passed.
        element_resolution: The same for one element, as a part of itself: the median over the elements that aren't 0.
    """

    name: str
    verdict: Verdict
    pattern: str | None = None
    detail: str = ""
    index: tuple[int, ...] | None = None
    actual: float | complex | None = None
    expected: float | complex | None = None
    allowance: float | None = None
    beyond: int = 0
    size: int = 0
    resolution: float = float("inf")
    element_resolution: float = float("inf")
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        remarks = [self._coverage()] * (self.verdict == "pass") + list(self.notes)
        if self.beyond:
            remarks.insert(0, f"{self.beyond:,} of {self.size:,} elements are off by more than rounding explains")
        lines = [f"{printable(self.name)}  {self.verdict}" + (f": {'; '.join(remarks)}" if remarks else "")]
        if self.verdict != "pass" and self.actual is not None and self.expected is not None:
            digits = digits_to_show(self.actual, self.expected)
            lines += [
                f"  worst at {printable(element_name(self.name, self.index))}",
                f"    actual    {self.actual: .{digits}g}",
                f"    expected  {self.expected: .{digits}g}" + (f" ± {self.allowance:.1g}" if self.allowance else ""),
            ]
        return "\n".join(lines + [f"  {self.detail}."] * bool(self.detail))

    def _coverage(self) -> str:
        if not self.size:
            return "it is empty"
        if not self.element_resolution:
            return "would have seen any wrong element"
        if self.resolution >= 1:
            return "it is zero, or too small beside rounding to measure its scale"
        seen = f"would have seen an error of {amount(self.resolution)} in scale"
        if self.element_resolution >= 1:
            return f"{seen}, but one wrong element could pass"
        return f"{seen}, or a typical element off by {amount(self.element_resolution)}"


@dataclass(frozen=True, repr=False)
class OutputReport:
    """The result of `check_outputs`. It is true only if the verdict is "pass".

    Attributes:
        verdict: "pass", "fail", "imprecise" (a little noisier than the dtype need be) or "inconclusive".
        outputs: A row for each output, with `name`, `verdict`, `pattern`, `detail`, the worst element's `index`,
            `actual`, `expected` and `allowance`, `beyond`, `size`, `resolution`, `element_resolution` and `notes`.
        notes: Remarks on the check as a whole, which name whatever it left out.
        calls: How many times the reference was run.

    In a row, `index` is the element that is furthest off for its allowance, and `beyond` counts those past theirs.
    `resolution` is the smallest relative error in the whole output's scale that could not have passed, and
    `element_resolution` the same for a typical element. The `pattern`, unless it is None, says that the output:

    - "zeros", "zero_tail": is zero wherever it is wrong, or from some element on.
    - "factor", "sign", "bias": is a constant multiple of the right one, or has a constant added.
    - "row_factors": has rows or columns that are each off by a factor, as from a wrong denominator.
    - "slices", "tile_edges": is wrong only in certain rows, columns or other indices, or at the same place in each
      tile.
    - "edges", "triangle": is wrong only at the border of its last two axes, or on one side of their diagonal.
    - "isolated", "permuted": has up to three wrong elements, or has the right values in the wrong places.
    - "noise", "truncated": has small errors throughout, or is rounded toward zero.
    - "nan", "shape", "dtype": differs in NaN or infinities, differs in shape, or has too narrow a dtype.
    - "layout", "state": is wrong when an input lies otherwise in memory, or at a second call.
    - "unwritten", "overwrites": is an input that only the reference writes, or only the kernel.
    """

    verdict: Verdict
    outputs: tuple[OutputResult, ...]
    notes: tuple[str, ...]
    framework: str
    dtype: str
    calls: int

    @property
    def failures(self) -> tuple[OutputResult, ...]:
        """The rows of the outputs that fail."""
        return tuple(row for row in self.outputs if row.verdict == "fail")

    @property
    def resolution(self) -> float:
        """The coarsest resolution among the outputs that have one, or infinity if none does."""
        return max((row.resolution for row in self.outputs if row.resolution < float("inf")), default=float("inf"))

    def __bool__(self) -> bool:
        return self.verdict == "pass"

    def __repr__(self) -> str:
        lines = [line for row in self.outputs for line in str(row).splitlines()] + [*map(printable, self.notes)]
        head = f"Output check: {self.verdict} ({self.framework}, {self.dtype}, {self.calls} runs of the reference)"
        return "\n  ".join([head, *lines])


# Pickles name the public path, so that they outlive any move of this module.
OutputReport.__module__ = "lastbit"
