"""What a gradient check returns, and how it prints."""

from dataclasses import dataclass
from typing import Literal

from ..checks.verdicts import Verdict
from ..checks.wording import amount, digits_to_show, element_name

Mode = Literal["reverse", "forward", "second order"]


@dataclass(frozen=True)
class Failure:
    """A proven error, as one entry of the Jacobian or of a gradient. Fields that don't apply to its kind are None.

    Attributes:
        input, index, at: The input's name, the element, and its value.
        output, output_index: The output's name and the element.
        analytic, numerical, error: The gradient's value, the differences' value, and the latter's error estimate.
        part, output_part: For a complex element, ".real" or ".imag".
        pattern: "factor", "sign", "zero", "missing", "zero_tail", "nan", "isolated", "kink", "tie",
            "ignores_cotangent", "nonlinear", "layout", "shape" or "overwrites". None if it has none of these forms.
            With `reference=`, also "outputs" and the patterns of `check_outputs`.
        detail: The pattern in words.
    """

    input: str
    pattern: str | None
    detail: str
    index: tuple[int, ...] | None = None
    at: float | complex | None = None
    output: str | None = None
    output_index: tuple[int, ...] | None = None
    analytic: float | None = None
    numerical: float | None = None
    error: float | None = None
    part: str = ""
    output_part: str = ""

    def __str__(self) -> str:
        lines = []
        if self.analytic is not None and self.numerical is not None:
            element = element_name(self.input, self.index)
            output = element_name(self.output, self.output_index) + self.output_part
            derivative = f"d {output} / d {element}{self.part}"
            if self.output is None:
                derivative = f"the gradient of {element}{self.part} for a random cotangent"
            digits = digits_to_show(self.analytic, self.numerical)
            lines = [
                f"{derivative}, at {element} = {self.at:.7g}",
                f"  gradient  {self.analytic: .{digits}g}",
                f"  expected  {self.numerical: .{digits}g}" + (f" ± {self.error:.1g}" if self.error else ""),
            ]
        return "\n".join(lines + [f"{self.detail}."] * bool(self.detail))


@dataclass(frozen=True)
class InputReport:
    """The check of one input in one mode.

    Attributes:
        resolution: The smallest relative error in the gradient's scale that could not have passed.
        element_resolution: The same for an error in one element, as a part of the largest element. A much smaller
            element may be wholly wrong. Both are infinite where the gradient is zero.
    """

    name: str
    mode: Mode
    verdict: Verdict
    resolution: float
    element_resolution: float
    failure: Failure | None
    notes: tuple[str, ...]


@dataclass(frozen=True, repr=False)
class GradientReport:
    """The result of `check_gradients`. It is true only if the verdict is "pass".

    Attributes:
        verdict: "pass", "fail", "imprecise" (right in form, but the dtype loses it) or "inconclusive".
        inputs: A report for each input and mode.
        notes: Remarks on the function as a whole, which name whatever was held constant or not checked.
        calls: How many times the function was run, with or without its gradient.

    Each of `inputs` has `name`, `mode`, `verdict`, `resolution`, `element_resolution`, `failure` and `notes`. Each of
    `failures` has `input`, `index`, `at`, `output`, `output_index`, `analytic`, `numerical`, `error`, `detail`, and for
    complex elements `part` and `output_part`. Its `pattern`, unless it is None, says that the gradient:

    - "factor", "sign": is a constant multiple of the right one.
    - "missing", "zero", "zero_tail": is None, is all zero, or is zero from some element on.
    - "nan": is NaN or infinite where the slope is finite on both sides.
    - "isolated": is right nearby, and wrong at exactly this point.
    - "kink", "tie": is wrong where the slope changes at once, or where `max` or the like has equal candidates. Any
      slope between those on either side passes.
    - "ignores_cotangent", "layout": ignores the incoming gradient, or strides.
    - "nonlinear": is not linear in the incoming gradient, as when that is clipped or its sign is dropped.
    - "shape", "overwrites": has the wrong shape, or comes with a write to the caller's arrays.
    """

    verdict: Verdict
    inputs: tuple[InputReport, ...]
    notes: tuple[str, ...]
    framework: str
    dtype: str
    calls: int

    @property
    def failures(self) -> tuple[Failure, ...]:
        """One failure for each input and mode that has any."""
        return tuple(row.failure for row in self.inputs if row.failure)

    @property
    def resolution(self) -> float:
        """The coarsest resolution among the inputs that have one, or infinity if none does."""
        return max((row.resolution for row in self.inputs if row.resolution < float("inf")), default=float("inf"))

    def __bool__(self) -> bool:
        return self.verdict == "pass"

    def __repr__(self) -> str:
        lines = [f"Gradient check: {self.verdict} ({self.framework}, {self.dtype}, {self.calls} calls)"]
        labels = [row.name + (f" ({row.mode})" if row.mode != "reverse" else "") for row in self.inputs]
        width = max(map(len, labels), default=0)
        for label, row in zip(labels, self.inputs, strict=True):
            remarks = list(row.notes)
            if row.verdict == "pass" and row.resolution < float("inf"):
                remarks.insert(0, _coverage(row))
            lines.append(f"  {label:{width}}  {row.verdict}" + (f": {'; '.join(remarks)}" if remarks else ""))
            lines += [f"    {line}" for line in str(row.failure or "").splitlines()]
        return "\n".join([*lines, *(f"  {note}" for note in self.notes)])


def _coverage(row: InputReport) -> str:
    if row.resolution >= 1:
        return "the gradient is too small beside rounding to measure its scale"
    seen = f"would have seen an error of {amount(row.resolution)} in scale"
    if row.element_resolution >= 1:
        return f"{seen}, but one wrong element could pass"
    return f"{seen}, or one element off by {amount(row.element_resolution)} of the largest element"


# Pickles name the public path, so that they outlive any move of this module.
GradientReport.__module__ = "lastbit"
