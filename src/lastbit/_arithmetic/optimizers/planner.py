"""From the settings of a group of parameters to each one's plan and coefficients."""

from typing import Literal, NamedTuple

from ..formats import FLOAT32, FLOAT64, FLOATS
from .block_state import format_for
from .optimizer_step import LOSS_SCALE, NARROW, Plan, Slot
from .rule import Numbers, Rule, Settings

StateDtype = Literal["bfloat16", "float32"]
EIGHT_BITS = "8bit"


def check_state_dtype(name: str) -> str:
    if name not in ("bfloat16", "float32"):
        raise ValueError(f"state_dtype must be bfloat16 or float32, whose range state needs; got {name}")
    return name


class Planner(NamedTuple):
    """A parameter group's arguments, checked."""

    rule: Rule
    settings: Settings
    lr: float
    seed: tuple[int, ...] = (0, 0)
    kahan: bool = False
    state_dtype: str | None = None
    loss_scale: float | None = None  # how many times too large the gradients are

    @property
    def initial_state(self) -> Numbers:
        return self.rule.initial_state(self.settings)

    @property
    def initial_carried(self) -> Numbers:
        return self.rule.initial_carried(self.settings)

    def layout(self, dtype: str, gradient: str, size: int | None = None, blocks: bool = False) -> Plan:
        """The plan for a parameter of `dtype`, without its coefficients. `blocks` is `has_blocks` of its shape."""
        state = (Slot(name, self._state_dtype(dtype, name, blocks)) for name in self.initial_state)
        stored = Slot("parameter", dtype), *state
        options = self.rule.options(self.settings, size, FLOAT64 if dtype == "float64" else FLOAT32)
        return Plan(self.rule, options, (), gradient, stored, self.kahan)

    def plan(self, layout: Plan, step: int, carried: Numbers) -> tuple[Plan, tuple[float, ...], Numbers]:
        """For the step numbered `step`: the whole plan, its coefficients, and the scalar state after it."""
        named, carried = self.rule.coefficients(self.settings, self.lr, step, carried, FLOATS[layout.working])
        if self.loss_scale is not None:
            named[LOSS_SCALE] = self.loss_scale
        return layout._replace(coefficients=tuple(named)), tuple(named.values()), carried

    def _state_dtype(self, parameter: str, name: str, blocks: bool) -> str:
        if parameter == "float64":
            return parameter
        if self.state_dtype == EIGHT_BITS:
            return format_for(name) if blocks else "bfloat16"
        # Centered RMSprop subtracts two close averages, and 8 bits of each could leave a negative variance.
        narrow = parameter in NARROW and not self.kahan and not self.settings.centered
        return self.state_dtype or ("bfloat16" if narrow else "float32")
