"""What the optimizers share: reading their arguments, and torch's interface for steps and state."""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar, Literal, get_args

import torch

from .._api.arguments import choice, name_of, seed_words
from .._arithmetic.optimizers.dialects import rule_for
from .._arithmetic.optimizers.planner import EIGHT_BITS, Planner
from .._engines.cpu.float_mode import ieee_mode
from .._engines.cpu.interrupts import defer_signals
from .._frameworks.torch import gpu_queue, unseen
from .._frameworks.torch.optimizers import settings_of
from .._torch.optimizers.counts import Group
from .._torch.optimizers.state import check_complete, convert_blocks, has_codes, restore_state
from .._torch.optimizers.step import Stepper
from .._torch.tensors import FLOAT_NAMES

Rounding = Literal["stochastic", "kahan"]
EightBits = Literal["8bit"]

# These cover the layout of the state and the mapping from seeds to noise. A group is saved in the lowest that holds it.
_VERSION = 1
_VERSION_WITH_8_BITS = 2
# The entries of a group that decide no bit.
_NO_SETTINGS = "params", "param_names", "initial_lr", "capturable", "foreach", "fused", "lastbit_version"


class Optimizer(torch.optim.Optimizer):
    """Everything that a step depends on lives in `param_groups` and `state`, so `state_dict()` holds it all."""

    _name: ClassVar[str]
    _arguments: ClassVar[frozenset[str]]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "_name" in vars(cls):  # wrappers add keys of their own to `defaults` and to the groups
            cls._arguments = frozenset(inspect.signature(cls.__init__).parameters)

    def __init__(self, arguments: dict[str, Any], **fixed: Any) -> None:
        """`arguments` are the `locals()` of a subclass's constructor."""
        defaults = {name: x for name, x in arguments.items() if name not in ("self", "params", "__class__")}
        super().__init__(arguments["params"], {**defaults, **fixed, "lastbit_version": _VERSION})

    def _planner(self, group: dict[str, Any], loss_scale: float | None = None) -> Planner:
        """Schedulers may change a group at any time, so it is read afresh at each step."""
        given = {name: x for name, x in {**self.defaults, **group}.items() if name in self._arguments}
        rule = rule_for(given["dialect"], self._name)
        lr = given["lr"]
        if isinstance(lr, torch.Tensor) and lr.numel() != 1:
            raise ValueError(f"lr must be one number, not a tensor of shape {tuple(lr.shape)}")
        if given.get("differentiable"):
            raise ValueError("differentiable=True is not supported; leave it out, or use torch's own optimizer")
        if self._is_capturable(group) and rule.dialect != "torch":
            raise ValueError(
                f"capturable=True follows torch's dialect only, not {rule.dialect}'s; leave one of them out"
            )
        return Planner(
            rule,
            rule.settings(**settings_of(self._name, given)),
            float(lr.detach() if isinstance(lr, torch.Tensor) else lr),
            tuple(seed_words(given["seed"])),
            choice("rounding", given["rounding"], get_args(Rounding)) == "kahan",
            self._state_dtype(given["state_dtype"]),
            loss_scale,
        )

    def _state_dtype(self, given: Any) -> str | None:
        name = None if given is None else given if given == EIGHT_BITS else name_of(given)
        if name == EIGHT_BITS and self._name not in ("adam", "adamw", "sgd"):
            raise ValueError(
                f'state_dtype="8bit" is for Adam, AdamW and SGD; give {type(self).__name__} torch.bfloat16'
            )
        if name not in (None, "bfloat16", "float32", EIGHT_BITS):
            raise ValueError(f'state_dtype must be bfloat16 or float32, whose range state needs, or "8bit"; got {name}')
        return name

    def _is_capturable(self, group: dict[str, Any]) -> bool:
        return bool(group.get("capturable", self.defaults.get("capturable")))

    def _group(self, group: dict[str, Any], loss_scale: float | None) -> Group:
        lr = group.get("lr")
        capturable = self._is_capturable(group)
        if capturable and isinstance(lr, torch.Tensor) and lr.numel() == 1:
            if gpu_queue.available(lr.device.type) and lr.dtype in FLOAT_NAMES:  # reading it would stall the GPU
                return Group(self._planner({**group, "lr": 0.0}, loss_scale), group["params"], True, lr)
            for x in group["params"][:1]:
                gpu_queue.Queue(x.device).refuse_capture("reads lr on the host", "make lr a float tensor on the GPU")
        return Group(self._planner(group, loss_scale), group["params"], capturable)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Tells `GradScaler` to leave the unscaling to the step. It refuses to unscale float16 gradients itself."""
        fused = (group["params"] for group in self.param_groups if group.get("fused"))
        return any(x.dtype == torch.float16 for parameters in fused for x in parameters)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As in torch. A group with a bad setting is refused, and is not added."""
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        planner = self._planner(group)
        # Schedulers may overshoot zero by a rounding error, so the sign is checked only here.
        if not 0 <= planner.lr < math.inf:
            raise ValueError(f"lr must be a finite number, 0 or more, not {group['lr']!r}")
        if planner.settings.nesterov and (planner.settings.momentum == 0 or planner.settings.dampening != 0):
            raise ValueError("nesterov=True needs a momentum above 0 and no dampening")
        group.update(_plain_values(planner))
        _widen_for_amsgrad(group)
        self.param_groups.append(group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient. `closure` computes the gradients afresh and returns the loss."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._update()
        return loss

    def _calls(self) -> Iterator[unseen.Call]:
        """A step, as a log of operators shows it."""

        def state_of(x: torch.Tensor) -> list[Any]:
            return [value for _, value in sorted(self.state.get(x, {}).items())]

        name = f"lastbit.{type(self).__name__}"
        for group in self.param_groups:
            settings = {key: value for key, value in group.items() if key not in _NO_SETTINGS}
            tensors = [value for value in settings.values() if isinstance(value, torch.Tensor)]
            for x in group["params"]:
                if x.grad is not None:
                    reads = [x, x.grad, state_of(x), tensors]
                    numbers = {key: each for key, each in self.state.get(x, {}).items() if not torch.is_tensor(each)}
                    yield unseen.Call(name, reads, settings | numbers, partial(lambda x, _: [x, state_of(x)], x))

    @torch.compiler.disable
    def _update(self) -> None:
        unseen.as_operators(self._run_step, self._calls)

    def _run_step(self) -> None:
        # GradScaler sets these two attributes for the length of a step.
        if getattr(self, "found_inf", None):
            return
        scale = getattr(self, "grad_scale", None)
        for group in self.param_groups:
            if group.get("amsgrad") and not any("max_exp_avg_sq" in self.state.get(x, ()) for x in group["params"]):
                _widen_for_amsgrad(group)  # it may just have been switched on
        with _update_mode():
            groups = [self._group(group, None if scale is None else float(scale)) for group in self.param_groups]
            if "_stepper" not in vars(self):  # copies and pickles leave it behind
                self._stepper = Stepper()
            step = self._stepper.prepare(self.state, groups)
            with defer_signals():
                step.run()
                if scale is not None:
                    for gradient in step.gradients:
                        gradient.copy_(gradient.to(torch.promote_types(gradient.dtype, scale.dtype)) / float(scale))

    def _create_state(self) -> None:
        """Give each parameter the state that its first step would start from."""
        with _update_mode():
            for group in self.param_groups:
                planner = self._planner(group)
                for parameter in group["params"]:
                    if not self.state[parameter]:
                        self.state[parameter].update(restore_state(planner, parameter, None))

    def state_dict(self) -> dict[str, Any]:
        """As in torch. It also holds the seed and the counts, so a resumed run draws the same noise."""
        for group in self.param_groups:
            if "lastbit_version" not in group:  # it has been replaced by another optimizer's
                group.update({**self.defaults, **group, **_plain_values(self._planner(group))})
            states = [(x, state) for x in group["params"] if (state := self.state.get(x))]
            eight_bits = group.get("state_dtype") == EIGHT_BITS
            if eight_bits or any(has_codes(state) for _, state in states):  # `state_dtype` may just have been changed
                with _update_mode():
                    convert_blocks(self._planner(group), states)
            group["lastbit_version"] = _VERSION_WITH_8_BITS if eight_bits else _VERSION
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from this optimizer's `state_dict()`, or from that of its namesake in `torch.optim`.

        As in torch, the saved hyper-parameters replace this optimizer's. Those that were not saved stay as they are.
        So do `capturable` and `state_dtype="8bit"`, to which the state is converted.
        """
        restored: dict[torch.Tensor, dict[str, Any]] = {}

        # torch would cast all state to its parameter's dtype, so the state goes around it, inside the user's hooks.
        def take(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            if [len(group["params"]) for group in saved["param_groups"]] != [
                len(group["params"]) for group in self.param_groups
            ]:
                return saved  # for torch to refuse
            groups = []
            for own, theirs in zip(self.param_groups, saved["param_groups"], strict=True):
                groups.append(group := self._merge_group(own, theirs))
                torchs = "lastbit_version" not in theirs
                as_saved = self._planner(group)
                current = self._planner(own)
                if current.state_dtype == EIGHT_BITS:
                    group.update(state_dtype=EIGHT_BITS, lastbit_version=_VERSION_WITH_8_BITS)
                planner = self._planner(group)
                for parameter, key in zip(own["params"], group["params"], strict=True):
                    if saved["state"].get(key):
                        check_complete(as_saved, current, parameter, saved["state"][key], key, torchs)
                        restored[parameter] = restore_state(planner, parameter, saved["state"][key])
            return {**saved, "param_groups": groups, "state": {}}

        with (
            _update_mode(),
            self.register_load_state_dict_pre_hook(take),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(restored), prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _merge_group(self, own: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
        if saved.get("lastbit_version", _VERSION) not in (_VERSION, _VERSION_WITH_8_BITS):
            raise ValueError(
                f"this state has version {saved['lastbit_version']!r}, and this lastbit reads up to "
                f"{_VERSION_WITH_8_BITS}; upgrade lastbit to load it"
            )
        kept = {name: own[name] for name in self.defaults if name in own}
        merged = {**kept, **saved, **({"differentiable": False} if "differentiable" in saved else {})}
        if "capturable" in own or "capturable" in saved:
            merged["capturable"] = self._is_capturable(own)
        if "lastbit_version" not in saved:
            _widen_for_amsgrad(merged)
        return merged


def _widen_for_amsgrad(group: dict[str, Any]) -> None:
    """Unless the user has chosen a dtype. A running maximum keeps the peaks of rounding noise, and so runs high."""
    if group.get("amsgrad") and group.get("state_dtype") is None:
        group["state_dtype"] = "float32"


def _plain_values(planner: Planner) -> dict[str, Any]:
    """The version, and the arguments that take several forms, in one that any checkpoint format can hold."""
    seed = planner.seed[0] | planner.seed[1] << 32
    version = _VERSION_WITH_8_BITS if planner.state_dtype == EIGHT_BITS else _VERSION
    return {"seed": seed, "state_dtype": planner.state_dtype, "lastbit_version": version}


@contextmanager
def _update_mode() -> Iterator[None]:
    """State that was made in inference mode could not be written outside it."""
    with torch.inference_mode(False), torch.no_grad(), ieee_mode():
        yield
