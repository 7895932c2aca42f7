"""A moving average of weights that keeps moving in 16 bits."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._api.arguments import name_of, seed_words, stored_fields
from .._arithmetic.optimizers.dialects import rule_for
from .._arithmetic.optimizers.optimizer_step import noise_key
from .._arithmetic.optimizers.planner import Planner, StateDtype
from .._engines.cpu.float_mode import ieee_mode
from .._engines.cpu.interrupts import defer_signals
from .._frameworks.torch import access
from .._torch.optimizers.batch import Batch
from .._torch.tensors import FLOAT_NAMES

Weights: TypeAlias = torch.nn.Module | Mapping[str, Tensor] | Iterable[Tensor] | Iterable[tuple[str, Tensor]]

# Covers the layout of the state and the mapping from seeds to noise.
_VERSION = 1


class ExponentialAverage:
    """An exponential moving average of a model's weights, stored by stochastic rounding if it has 16 bits.

    It starts from the weights as they are. Call `update` after each step of the optimizer.

    Args:
        model: A module, whose float parameters are averaged and whose buffers are not; or tensors, with or without
            names.
        decay: The share of the average that each update keeps. It may be changed between updates.
        seed: Decides the noise, which is independent of that of an optimizer with the same seed.
        dtype: bfloat16 or float32, in place of each parameter's own dtype.

    Attributes:
        averages: Each average, by its parameter's name.

    Under FSDP2, create it after `fully_shard`, and each rank keeps its shard. It reshards the model before it reads or
    writes the weights.

    >>> model = torch.nn.Linear(100, 100, bias=False).to(torch.bfloat16)
    >>> _ = torch.nn.init.ones_(model.weight)
    >>> average = ExponentialAverage(model, decay=0.999)
    >>> _ = torch.nn.init.constant_(model.weight, 2)
    >>> for _ in range(693):
    ...     average.update()
    >>> round(average.averages["weight"].float().mean().item(), 2)  # rounding to nearest leaves 1.0
    1.5
    """

    def __init__(
        self,
        model: Weights,
        decay: float = 0.999,
        *,
        seed: int | tuple[int, int] = 0,
        dtype: torch.dtype | StateDtype | None = None,
    ) -> None:
        name = None if dtype is None else name_of(dtype)
        if name not in (None, "bfloat16", "float32"):
            raise ValueError(f"dtype must be bfloat16 or float32, not {name}; leave it out for the parameters' own")
        self._module = model if isinstance(model, torch.nn.Module) else None
        self._weights = _named(model)
        self.decay = _checked_decay(decay)
        low, high = seed_words(seed)
        self._seed = low | high << 32
        self._count = 0
        self._applied = False
        with torch.inference_mode(False):
            self.averages = {
                key: x.detach().to(getattr(torch, name) if name else _dtype_like(x), copy=True)
                for key, x in self._weights.items()
            }

    @torch.compiler.disable
    def update(self, model: Weights | None = None) -> None:
        """Move each average toward its weights by `1 - decay` of the way. By default, the model is the first one."""
        if self._applied:
            raise RuntimeError("the model holds the averages now; call update() after the applied() block")
        weights = self._matching(model)
        rule = rule_for("torch", "sgd")
        # SGD that maximizes the weights, with a decay of 1, subtracts the rate times (average - weights).
        planner = Planner(rule, rule.settings(weight_decay=1.0, maximize=True), 1 - _checked_decay(self.decay))
        seed = noise_key(divmod(self._seed, 1 << 32)[::-1], 0, 0)  # no optimizer has a step 0
        with torch.no_grad(), ieee_mode():
            batch = Batch()
            plans = {}
            for number, (name, average) in enumerate(self.averages.items()):
                x = weights[name].detach().to(average.device)
                if average.dtype == torch.float64:
                    x = x.double()
                elif x.dtype == torch.float64 or x.dtype not in FLOAT_NAMES:
                    x = x.float()
                if (kind := (FLOAT_NAMES[average.dtype], FLOAT_NAMES[x.dtype])) not in plans:
                    plans[kind] = planner.plan(planner.layout(*kind), 1, {})
                plan, coefficients, _ = plans[kind]
                key = noise_key(seed, self._count + 1, number)
                batch.add(plan, [x, average], coefficients, key, f"the average of {name}")
            with defer_signals():
                batch.run()
                self._count += 1

    def copy_to(self, model: Weights | None = None) -> None:
        """Overwrite a model's weights with the averages. By default, the model is the first one."""
        for name, x in self._matching(model).items():
            access.write(x, self.averages[name])

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Give the model the averages for the length of a block, as to evaluate it. Its weights are copied."""
        saved = [(x, x.detach().clone()) for x in self._matching(None).values()]
        before = self._applied
        try:
            self._applied = True
            self.copy_to()
            yield
        finally:
            self._applied = before
            _reshard(self._module)
            for x, values in saved:
                access.write(x, values)

    def state_dict(self) -> dict[str, Any]:
        """The averages, which are not copied, and all that a resumed run needs to draw the same noise."""
        numbers = {"version": _VERSION, "decay": float(self.decay), "seed": self._seed, "count": self._count}
        return {**numbers, "averages": dict(self.averages)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from a `state_dict()`. The averages stay on their devices, and take the saved dtype."""
        kinds = {"decay": float, "seed": int, "count": int, "averages": dict}
        decay, seed, count, averages = stored_fields(state, "ExponentialAverage", _VERSION, **kinds)
        saved = self._matching(averages)
        loaded = {}
        with torch.inference_mode(False), torch.no_grad():
            for name, own in self.averages.items():
                loaded[name] = torch.empty_like(own, dtype=_dtype_like(saved[name])).copy_(saved[name])
        self.decay = _checked_decay(decay)
        self._seed = seed
        self._count = count
        self.averages = loaded

    def _matching(self, model: Weights | None) -> dict[str, Tensor]:
        """Its tensors, under this average's names. If any of those is missing, they are paired in order."""
        if model is None and self._module is not None:  # its parameters may have been replaced, as by `assign=True`
            _reshard(self._module)
            now = dict(self._module.named_parameters(remove_duplicate=False))
            self._weights = {name: now.get(name, x) for name, x in self._weights.items()}
        found = self._weights if model is None else _named(model)
        if not found.keys() >= self.averages.keys():
            if len(found) != len(self.averages):
                raise ValueError(
                    f"there are {len(found)} tensors for {len(self.averages)} averages; pass the same model"
                )
            found = dict(zip(self.averages, found.values(), strict=True))
        for name, average in self.averages.items():
            if found[name].shape != average.shape:
                raise ValueError(
                    f"the average of {name} has shape {tuple(average.shape)}, but its tensor has "
                    f"{tuple(found[name].shape)}; pass the same model"
                )
        return {name: found[name] for name in self.averages}


def _dtype_like(x: Tensor) -> torch.dtype:
    """Its own, unless that is too narrow for an average, as float8 is."""
    return x.dtype if x.dtype in FLOAT_NAMES else torch.float32


def _checked_decay(decay: float) -> float:
    if not 0 <= decay <= 1:
        raise ValueError(f"decay must be from 0 to 1, such as 0.999, not {decay!r}")
    return float(decay)


def _reshard(model: object) -> None:
    """After a forward pass with no backward pass, FSDP2 keeps gathered weights, and would not see its shards change."""
    sharded = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    for module in model.modules() if sharded and isinstance(model, torch.nn.Module) else ():
        if sharded and isinstance(module, sharded):
            module.reshard()


def _named(model: Weights) -> dict[str, Tensor]:
    """The float tensors. Those without names are numbered."""
    _reshard(model)
    items: Any = model.named_parameters() if isinstance(model, torch.nn.Module) else model
    items = [items] if isinstance(items, Tensor) else items.items() if isinstance(items, Mapping) else items
    found: dict[str, Tensor] = dict(x if isinstance(x, tuple) else (str(number), x) for number, x in enumerate(items))
    for name, x in found.items():
        if not isinstance(x, Tensor) or x.is_complex():
            raise TypeError(f"{name} is not a real tensor; pass a module, or its float parameters")
        access.check_storage(x, name)
    if not (found := {name: x for name, x in found.items() if x.is_floating_point()}):
        raise ValueError("there are no float tensors to average; if these came from a generator, it may be used up")
    return found
