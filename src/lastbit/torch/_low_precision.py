"""The wrapper that lets any torch optimizer train in 16 bits."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .. import _tree
from .._api.arguments import name_of, seed_words
from .._arithmetic.optimizers.planner import StateDtype, check_state_dtype
from .._engines.cpu.interrupts import defer_signals
from .._torch.low_precision import compat
from .._torch.low_precision.copies import COUNT
from .._torch.low_precision.known import traits_of
from .._torch.low_precision.references import check_not_held, parameters_of
from .._torch.low_precision.step import Step
from ._optimizer import Optimizer

# Covers the keys that are added to the groups and the state, and the mapping from seeds to noise.
_VERSION = 1
# The wrapper's own attributes, with those that GradScaler sets.
_OWN = "optimizer", "whole", "grad_scale", "found_inf"
# In `defaults` this is None unless the user has chosen. A group gets a dtype when it is first used or saved.
_STATE_DTYPE = "low_precision_state_dtype"


def low_precision(
    optimizer: torch.optim.Optimizer,
    *,
    seed: int | tuple[int, int] = 0,
    state_dtype: torch.dtype | StateDtype | None = None,
    whole: bool | None = None,
) -> "LowPrecision":
    """Make any torch optimizer step in float32, and store 16-bit weights by stochastic rounding.

    Use the result in its place. Parameters of other dtypes step as they did.
    [Training](../training.md#any-other-optimizer) lists the classes that are known to need less memory.

    Args:
        optimizer: Any `torch.optim.Optimizer` that holds its parameters only in `param_groups`.
        seed: Decides the noise. Replicas of a model must share it.
        state_dtype: bfloat16 or float32. By default it is float32, unless the optimizer's state is known to bear
            bfloat16. State of one element always keeps its precision.
        whole: Whether a step copies all the parameters to float32 at once, or only a few at a time. By default it
            copies all, unless the optimizer is known to step each parameter alone.

    `whole=False` is right if a parameter's step depends on no other parameter, and skips one with no gradient. A limit
    on the gradients' joint norm rules it out.

    - A step leaves `.grad` as it is, even if the optimizer writes to its copy. A closure sees the 16-bit weights.
    - A schedule-free optimizer's `train()` and `eval()` run on float32 copies of all parameters, and round the weights
      to nearest. Any other method sees the 16-bit tensors.
    - Under FSDP2 the optimizer itself must work on DTensors. torch 2.13's Adafactor does not, nor its Muon at every
      shape.
    - An optimizer is refused if it also holds its parameters, or views of them, outside its groups' `params`, as one
      that wraps another does, or if it keeps their copies from one step to the next. So are one whose `step` was
      replaced on the instance, `differentiable=True`, and a step in a CUDA graph.

    >>> weights = torch.ones(10_000, dtype=torch.bfloat16)
    >>> weights.grad = torch.ones_like(weights)
    >>> optimizer = low_precision(torch.optim.RAdam([weights], lr=1e-3))
    >>> for _ in range(5):
    ...     optimizer.step()
    >>> round(weights.float().mean().item(), 3)  # torch's own step leaves 1.0
    0.995
    """
    return LowPrecision(optimizer, seed=seed, state_dtype=state_dtype, whole=whole)


class LowPrecision(torch.optim.Optimizer):
    """What `low_precision` returns. Its groups, state, defaults and hooks are those of the optimizer inside.

    Attributes:
        optimizer: That optimizer. Its other public attributes can be read and set through this one too.
        whole: Whether a step copies all the parameters at once. It may be changed between steps.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        *,
        seed: int | tuple[int, int] = 0,
        state_dtype: torch.dtype | StateDtype | None = None,
        whole: bool | None = None,
    ) -> None:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(
                f"low_precision takes an optimizer, not a {type(optimizer).__name__}; "
                "create it first, as in low_precision(torch.optim.RAdam(model.parameters()))"
            )
        if isinstance(optimizer, Optimizer | LowPrecision):
            raise TypeError(f"lastbit's {type(optimizer).__name__} steps in float32 already; use it as it is")
        dtype = None if state_dtype is None else check_state_dtype(name_of(state_dtype))
        if whole not in (None, True, False):
            raise ValueError(f"whole must be True, False or None, not {whole!r}")
        if any(group.get("differentiable") for group in optimizer.param_groups):
            raise ValueError("a step on copies cannot be differentiated; leave out differentiable=True")
        if compat.has_replaced_step(optimizer):
            raise TypeError(
                "this optimizer's step has been replaced, and low_precision would run its class's instead; "
                "replace the step of the result, or use a subclass or a hook"
            )
        check_not_held(optimizer, parameters_of(optimizer))
        low, high = seed_words(seed)
        added = {"version": _VERSION, "seed": low | high << 32, "state_dtype": dtype}
        whole = not traits_of(optimizer).separable if whole is None else bool(whole)
        self.__setstate__({"optimizer": optimizer, "whole": whole})
        for settings in (self.defaults, *self.param_groups):
            settings.update({f"low_precision_{name}": x for name, x in added.items()})

    def __getstate__(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer, "whole": self.whole}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.optimizer: torch.optim.Optimizer = state["optimizer"]
        self.whole: bool = state["whole"]
        super().__setstate__(compat.hooks(self.optimizer))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "optimizer":
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        found = getattr(self.optimizer, name)
        return partial(self._switch_mode, found) if name in ("train", "eval") and callable(found) else found

    def __setattr__(self, name: str, value: Any) -> None:
        own = name.startswith("_") or name in _OWN or hasattr(type(self), name)
        if own or not hasattr(self.optimizer, name):
            super().__setattr__(name, value)
        else:
            setattr(self.optimizer, name, value)

    def _choose_state_dtypes(self) -> None:
        for group in self.param_groups:
            if group[_STATE_DTYPE] is None:
                group[_STATE_DTYPE] = traits_of(self.optimizer).state_dtype(group)

    @torch.compiler.disable
    def _switch_mode(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._choose_state_dtypes()
        with torch.inference_mode(False), torch.no_grad():
            return Step(self.optimizer, None, defer_signals).switch_mode(partial(method, *args, **kwargs))

    def __repr__(self) -> str:
        return f"low_precision({self.optimizer!r})"

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Tells `GradScaler` to leave the unscaling to the step. It refuses to unscale float16 gradients itself."""
        return any(x.dtype == torch.float16 for group in self.param_groups for x in group["params"])

    def step(self, closure: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Update each parameter as the optimizer would in float32. `closure` sees the 16-bit weights.

        Any other argument goes to the optimizer's `step`, which then gets all the parameters at once.
        """
        return self._step(closure, *args, **kwargs)

    @torch.compiler.disable
    def _step(self, closure: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a CUDA graph would replay this step's noise; step outside the graph")
        compat.note_step(self.optimizer)
        # GradScaler sets these two attributes for the length of a step.
        if vars(self).get("found_inf"):
            return None
        self._choose_state_dtypes()
        # State that was made in inference mode could not be written outside it.
        recording = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(recording):
            step = Step(self.optimizer, vars(self).get("grad_scale"), defer_signals)
            if self.whole or args or kwargs or not (closure is None or callable(closure)):
                return step.whole(closure, *args, **kwargs)
            return step.in_pieces(closure)

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        """The optimizer's own."""
        self.optimizer.zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """The optimizer's own."""
        self.optimizer.add_param_group(param_group)
        check_not_held(self.optimizer, parameters_of(self.optimizer))

    def state_dict(self) -> dict[str, Any]:
        """The optimizer's own. It also holds the seed and the counts, so a resumed run draws the same noise."""
        self._choose_state_dtypes()
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from this optimizer's `state_dict()`, or from that of the same optimizer without the wrapper."""
        restored: dict[torch.Tensor, Any] = {}

        # torch would cast all state to its parameter's dtype, so the state goes around it, inside the user's hooks.
        def take(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            groups = saved["param_groups"]
            state = dict(saved["state"])
            if [len(x["params"]) for x in groups] != [len(x["params"]) for x in self.param_groups]:
                return saved  # for torch to refuse
            merged = []
            for own, theirs in zip(self.param_groups, groups, strict=True):
                if (version := theirs.get("low_precision_version", _VERSION)) != _VERSION:
                    raise ValueError(f"this state has version {version!r}, not {_VERSION}; upgrade lastbit to load it")
                added = {name: x for name, x in own.items() if name.startswith("low_precision_")}
                added[_STATE_DTYPE] = self.defaults[_STATE_DTYPE]  # the saved settings may call for another
                merged.append(added | theirs)
                for parameter, key in zip(own["params"], theirs["params"], strict=True):
                    if key in state and parameter.dtype in (torch.bfloat16, torch.float16):
                        restored[parameter] = _placed(state.pop(key), parameter, theirs)
            return {**saved, "param_groups": merged, "state": state}

        with (
            self.optimizer.register_load_state_dict_pre_hook(take),
            self.optimizer.register_load_state_dict_post_hook(lambda _: self.state.update(restored), prepend=True),
        ):
            self.optimizer.load_state_dict(state_dict)


def _placed(state: dict[Any, Any], parameter: torch.Tensor, group: dict[str, Any]) -> dict[Any, Any]:
    """A copy of a parameter's state, with each tensor in its own dtype, on the device where torch would put it."""
    on_host = {COUNT} if group.get("fused") or group.get("capturable") else {COUNT, "step"}

    def place(name: Any, x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return x
        return x.detach().to("cpu" if name in on_host else parameter.device, copy=True)

    with torch.inference_mode(False):
        return {name: _tree.map_leaves(partial(place, name), value) for name, value in state.items()}
