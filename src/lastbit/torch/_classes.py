"""The optimizers, with the signatures of their namesakes in torch.optim."""

import torch
from torch.optim.optimizer import ParamsT

from .._arithmetic.optimizers.dialects import Dialect
from .._arithmetic.optimizers.planner import StateDtype
from ._optimizer import EightBits, Optimizer, Rounding


class AdamW(Optimizer):
    """`torch.optim.AdamW` in one fused pass, computed in float32 and stored without bias.

    It takes torch's arguments. `foreach` and `fused` change no bit; `capturable` lets a CUDA graph hold the step, and
    `differentiable` is refused. NaN and infinities spread as they do in torch. Each of the following can also be set
    for one parameter group.

    Args:
        seed: With the step, the parameter's number and the element's index, this decides the rounding noise.
            Replicas of a model must share it.
        dialect: Whose update rule to follow, as in `lastbit.optim`. The defaults stay torch's.
        rounding: "stochastic", or "kahan", which draws no noise and keeps what each weight's rounding left over.
        state_dtype: bfloat16 or float32. By default, 16-bit weights have bfloat16 state, or float32 with "kahan",
            `amsgrad` or `centered`. Adam, AdamW and SGD also take "8bit": a byte for each element, and one more for
            each block of 32.

    >>> import torch
    >>> weights = torch.ones(10_000, dtype=torch.bfloat16)
    >>> weights.grad = torch.zeros_like(weights)
    >>> optimizer = AdamW([weights], lr=1e-3, weight_decay=0.1)
    >>> for _ in range(1000):
    ...     optimizer.step()
    >>> round(weights.float().mean().item(), 2)
    0.9
    """

    _name = "adamw"

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float | torch.Tensor, float | torch.Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        seed: int | tuple[int, int] = 0,
        dialect: Dialect = "torch",
        rounding: Rounding = "stochastic",
        state_dtype: torch.dtype | StateDtype | EightBits | None = None,
    ) -> None:
        super().__init__(locals(), decoupled_weight_decay=True)


class Adam(Optimizer):
    """`torch.optim.Adam`, computed in float32 and stored without bias. `AdamW` describes the added arguments."""

    _name = "adam"

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float | torch.Tensor, float | torch.Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        seed: int | tuple[int, int] = 0,
        dialect: Dialect = "torch",
        rounding: Rounding = "stochastic",
        state_dtype: torch.dtype | StateDtype | EightBits | None = None,
    ) -> None:
        super().__init__(locals())


class SGD(Optimizer):
    """`torch.optim.SGD`, computed in float32 and stored without bias. `AdamW` describes the added arguments."""

    _name = "sgd"

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        seed: int | tuple[int, int] = 0,
        dialect: Dialect = "torch",
        rounding: Rounding = "stochastic",
        state_dtype: torch.dtype | StateDtype | EightBits | None = None,
    ) -> None:
        super().__init__(locals())


class RMSprop(Optimizer):
    """`torch.optim.RMSprop`, computed in float32 and stored without bias. `AdamW` describes the added arguments."""

    _name = "rmsprop"

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        *,
        seed: int | tuple[int, int] = 0,
        dialect: Dialect = "torch",
        rounding: Rounding = "stochastic",
        state_dtype: torch.dtype | StateDtype | None = None,
    ) -> None:
        super().__init__(locals())


class Adagrad(Optimizer):
    """`torch.optim.Adagrad`, computed in float32 and stored without bias. `AdamW` describes the added arguments."""

    _name = "adagrad"

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        seed: int | tuple[int, int] = 0,
        dialect: Dialect = "torch",
        rounding: Rounding = "stochastic",
        state_dtype: torch.dtype | StateDtype | None = None,
    ) -> None:
        super().__init__(locals())

    def share_memory(self) -> None:
        """Move the sums of squares to shared memory, so that several processes can train one model."""
        self._create_state()
        for state in self.state.values():
            for name, x in state.items():
                if name != "step":
                    x.share_memory_()


class Adadelta(Optimizer):
    """`torch.optim.Adadelta`, computed in float32 and stored without bias. `AdamW` describes the added arguments."""

    _name = "adadelta"

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
        seed: int | tuple[int, int] = 0,
        dialect: Dialect = "torch",
        rounding: Rounding = "stochastic",
        state_dtype: torch.dtype | StateDtype | None = None,
    ) -> None:
        super().__init__(locals())


class Adamax(Optimizer):
    """`torch.optim.Adamax`, computed in float32 and stored without bias. `AdamW` describes the added arguments."""

    _name = "adamax"

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 2e-3,
        betas: tuple[float | torch.Tensor, float | torch.Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        seed: int | tuple[int, int] = 0,
        dialect: Dialect = "torch",
        rounding: Rounding = "stochastic",
        state_dtype: torch.dtype | StateDtype | None = None,
    ) -> None:
        super().__init__(locals())


class NAdam(Optimizer):
    """`torch.optim.NAdam`, computed in float32 and stored without bias. `AdamW` describes the added arguments."""

    _name = "nadam"

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 2e-3,
        betas: tuple[float | torch.Tensor, float | torch.Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        seed: int | tuple[int, int] = 0,
        dialect: Dialect = "torch",
        rounding: Rounding = "stochastic",
        state_dtype: torch.dtype | StateDtype | None = None,
    ) -> None:
        super().__init__(locals())


# Pickles name the public path, so that they outlive any move of this module.
for _class in Optimizer.__subclasses__():
    _class.__module__ = "lastbit.torch"
