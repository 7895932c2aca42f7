"""A parameter group's settings, checked, and the plans and coefficients that follow from them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from .._api.arguments import choice, name_of, seed_words
from .._arithmetic.formats import FLOATS
from .._arithmetic.optimizers.dialects import Settings, rule_for
from .._arithmetic.optimizers.optimizer_step import LOSS_SCALE, NARROW, Plan, Slot
from ._batch import FLOAT_NAMES

# torch's arguments that are settings of a rule, and those whose names differ there.
_SAME = (
    *("momentum", "dampening", "nesterov", "rho", "centered", "amsgrad", "weight_decay", "decoupled_weight_decay"),
    *("maximize", "lr_decay", "momentum_decay"),
)
_RENAMED = {"eps": "epsilon", "alpha": "rho", "initial_accumulator_value": "initial_accumulator"}


class Stage(NamedTuple):
    """One step of any parameter of one kind."""

    plan: Plan
    coefficients: tuple[float, ...]
    carried: dict[str, float]  # the scalar state after it
    state: list[tuple[str, Any]]  # the names and dtypes of the plan's other tensors


class Group:
    """Schedulers may change a group at any time, so it is read afresh at each step."""

    def __init__(
        self, optimizer: str, arguments: tuple[str, ...], group: Mapping[str, Any], loss_scale: float | None = None
    ) -> None:
        """`arguments` are the keys that this optimizer reads. Gradients are `loss_scale` times too large."""
        self.loss_scale = loss_scale
        self.rule = rule_for(group["dialect"], optimizer)
        self.lr = _rate(group["lr"])
        self.seed = tuple(seed_words(group["seed"]))
        self.kahan = choice("rounding", group["rounding"], ("stochastic", "kahan")) == "kahan"
        self.state_dtype = group["state_dtype"] and name_of(group["state_dtype"])
        if self.state_dtype not in (None, "bfloat16", "float32"):
            raise ValueError(
                f"state_dtype must be bfloat16 or float32, whose range state needs; got {self.state_dtype}"
            )
        for name in ("capturable", "differentiable"):
            if name in arguments and group.get(name):
                raise ValueError(f"{name}=True is not supported; leave it out, or use torch's own optimizer")

        given = {_RENAMED.get(name, name): group[name] for name in arguments if name in _SAME or name in _RENAMED}
        if "betas" in arguments:
            if len(group["betas"]) != 2:
                raise ValueError(f"betas must be two numbers, not {group['betas']!r}")
            given["beta1"], given["beta2"] = group["betas"]
        if given.get("momentum_decay") == Settings.momentum_decay:  # not for other dialects to refuse
            del given["momentum_decay"]
        self.settings = self.rule.settings(**given)
        self.filling = self.rule.initial_state(self.settings)
        self.scalars = self.rule.initial_carried(self.settings)
        # torch's SGD starts its buffer as a copy of the gradient, at whichever step it first has momentum.
        self.copies_first = (group["dialect"], optimizer) == ("torch", "sgd") and bool(self.filling)
        self._stages: dict[tuple[Any, ...], Stage] = {}

    @property
    def plain_values(self) -> dict[str, Any]:
        """The settings that take several forms, in one that any checkpoint format can hold."""
        return {"seed": self.seed[0] | self.seed[1] << 32, "state_dtype": self.state_dtype}

    @property
    def state_options(self) -> dict[str, str]:
        """The arguments that decide what the state holds, as a user writes them."""
        return {
            "dialect": f'"{self.rule.dialect}"',
            "rounding": '"kahan"' if self.kahan else '"stochastic"',
            "state_dtype": f"torch.{self.state_dtype}" if self.state_dtype else "None",
            **{name: repr(getattr(self.settings, name)) for name in ("amsgrad", "centered", "momentum")},
        }

    def state_dtypes(self, parameter: Any) -> dict[str, Any]:
        """The name and dtype of each tensor of a parameter's state."""
        return dict(self.stage(parameter.dtype, parameter.dtype, False, 1, *self.scalars.values()).state)

    def stage(self, dtype: Any, gradient: Any, single: bool, step: int, *carried: float) -> Stage:
        """The step numbered `step` of a parameter of `dtype`. `single` says that it has one element."""
        kind = dtype, gradient, single, step, carried
        stage = self._stages.get(kind)
        if stage is None:
            stage = self._stages[kind] = self._stage(*kind)
        return stage

    def _stage(self, dtype: Any, gradient: Any, single: bool, step: int, carried: tuple[float, ...]) -> Stage:
        if dtype not in FLOAT_NAMES:
            raise TypeError(f"a parameter has dtype {dtype}; convert it to one of {', '.join(FLOAT_NAMES.values())}")
        if gradient not in FLOAT_NAMES or (gradient == torch.float64) != (dtype == torch.float64):
            raise TypeError(f"a {dtype} parameter has a {gradient} gradient; give them one dtype")
        name = FLOAT_NAMES[dtype]
        working = FLOATS["float64" if name == "float64" else "float32"]
        scalars = dict(zip(self.scalars, carried, strict=True))
        named, scalars = self.rule.coefficients(self.settings, self.lr, step, scalars, working)
        if self.loss_scale is not None:
            named[LOSS_SCALE] = self.loss_scale
        stored = Slot("parameter", name), *(Slot(slot, self._state_dtype(name)) for slot in self.filling)
        options = self.rule.options(self.settings, 1 if single else None, working)
        plan = Plan(self.rule, options, tuple(named), FLOAT_NAMES[gradient], stored, self.kahan)
        state = [(slot.name, getattr(torch, slot.dtype)) for slot in plan.operands[2:]]
        return Stage(plan, tuple(named.values()), scalars, state)

    def _state_dtype(self, parameter: str) -> str:
        if parameter == "float64":
            return parameter
        # Centered RMSprop subtracts two close averages, and 8 bits of each could leave a negative variance.
        narrow = parameter in NARROW and not self.kahan and not self.settings.centered
        return self.state_dtype or ("bfloat16" if narrow else "float32")


def _rate(lr: Any) -> float:
    """Schedulers may overshoot zero by a rounding error, so the sign is checked only when a group is added."""
    if isinstance(lr, torch.Tensor) and lr.numel() != 1:
        raise ValueError(f"lr must be one number, not a tensor of shape {tuple(lr.shape)}")
    return float(lr.detach() if isinstance(lr, torch.Tensor) else lr)
