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

    **As in torch.** `.grad` is only read. `GradScaler` takes float16 weights only with `fused=True`; the step then
    unscales their gradients in float32, and leaves them unscaled in `.grad`. Each parameter counts its own steps.
    float32 and float64 weights have state of their own dtype, and the bits of `lastbit.optim`. With "kahan", a weight
    and its compensation (16 bits for bfloat16, 32 for float16) hold a float32 value exactly. A step makes no temporary,
    unless a parameter's memory has gaps or its gradient is laid out differently.

    **Unusual tensors.** A step that is refused changes no weight. Ctrl-C waits for the end of a step, so weights, state
    and counts agree.

    - Parameters that share memory, or one that is listed twice, are updated in order.
    - A subclass that wraps a tensor, such as torchao's float8 weights under FSDP2, has its values copied out and back
      in. One that would round what is copied in, such as a quantized weight, is refused.
    - Sparse gradients, complex parameters, storage that was freed or is too short, and a weight or state whose elements
      share memory are refused.
    - A meta or fake parameter gets its state, and counts the step.

    **The noise.** This mapping will not change. Each stored tensor is `lastbit.stochastic_cast(x, dtype, key)` of its
    float32 result `x`, so an element's noise follows its position in C order in the whole parameter. Let `a` and `b` be
    the first two words that Philox4x32-10 gives at the counter `(0, 0, 0, 1)`, with the seed as its key. Then `key = (a
    + number, b + step)`, each mod 2³².

    | For | `number`, from 0 | `step` |
    |---|---|---|
    | These optimizers and `low_precision` | the parameter's position across all groups | the parameter's own, from 1 |
    | `ExponentialAverage`, whose seed is first replaced by `(a, b)` | the tensor's position | the updates, from 1 |
    | `lastbit.keras` | the variable's position in `build` | `iterations + 1` |
    | `lastbit.jax.low_precision` | the leaf's position in the inner state | `count` after the update |
    | `lastbit.jax.apply_updates` | the leaf's position in `params` | 0 |

    In PyTorch and Keras, a weight and its state share one random number, so a step draws 16 bits a weight. Each is
    still rounded exactly without bias. Their errors in one step move together, but none feeds another: each is computed
    from unrounded values, and the next step draws afresh. What remains is of the size of one rounding error times
    another, as is the effect of independent noise.

    **The 8-bit format.** This is version 2 of the state, and it will not change. Only a group with 8-bit state is saved
    with `lastbit_version` 2, so other checkpoints still load in earlier releases. A parameter's row is all that shares
    its first index, and each row is cut into blocks of 32 in C order. A short last block brings Adam's state to at most
    2.25 bytes a weight. Vectors and rows of fewer than 8 keep bfloat16 state, and float64 weights keep float64. With
    "kahan", 8-bit state still draws noise.

    Each tensor `NAME` of torch's state becomes two of `uint8`, and an element's value is that of its code times
    2**(scale − 127).

    - `NAME_codes` has the parameter's shape. For `exp_avg` and `momentum_buffer` it holds `float8_e4m3fn`, whose
      largest is 448, with `0x7F` (NaN) for what is not finite.
    - For `exp_avg_sq` and `max_exp_avg_sq`, a code has no sign, 5 exponent bits with a bias of 15, 3 mantissa bits, and
      subnormals. The largest is 114,688, and `0xFF` (infinity) stands for what is not finite.
    - `NAME_scales` has a byte for each block, in C order: the least, from 40 up, with which no finite element exceeds
      the largest code. Its last axis stands for the fewest last axes of the parameter that hold a multiple of 32
      elements, or else for all but the first.
    - Rounding is that of `stochastic_cast`, with the step's key and the element's position. A conversion uses the key
      of parameter 0 at step 0.
    - A second moment above zero gets a code of at least 1. Where `exp_avg_sq` is infinite, `exp_avg` is stored as zero.
      So a gradient whose square overflows float32 stops that weight alone, as in torch, and a NaN reaches no other
      weight.

    **With `capturable=True`**, the step counts live on the GPU, and a kernel derives each step's noise and bias
    corrections from them. The GPU holds a table of each bias correction, up to the step from which it stops changing:
    300 kB for a beta of 0.999. Betas above 0.99999 may be refused, as are Adagrad's `lr_decay` and any dialect but
    "torch". On the CPU, it changes nothing.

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
