"""The public optimizers. `Optimizer` has their methods and common arguments, and the dialects their arithmetic."""

from .._arithmetic.optimizers.dialects import Dialect
from .._optimizers.host_optimizer import LearningRate, Optimizer


class SGD(Optimizer):
    """Gradient descent, with optional momentum: m = momentum·m + g, then p −= lr·m.

    >>> import numpy as np
    >>> weights = np.array([1.0, 2.0])
    >>> SGD(0.5).apply_gradients([(np.array([1.0, -1.0]), weights)])
    >>> weights
    array([0.5, 2.5])
    """

    _name = "sgd"

    def __init__(
        self,
        learning_rate: LearningRate | None = None,
        *,
        dialect: Dialect = "torch",
        momentum: float | None = None,
        nesterov: bool = False,
        weight_decay: float | None = None,
        native: bool = False,
    ) -> None:
        super().__init__(locals())


class Adagrad(Optimizer):
    """Divides each step by the root of the summed squared gradients (Duchi, Hazan and Singer, 2011)."""

    _name = "adagrad"

    def __init__(
        self,
        learning_rate: LearningRate | None = None,
        *,
        dialect: Dialect = "torch",
        epsilon: float | None = None,
        initial_accumulator: float | None = None,
        weight_decay: float | None = None,
        native: bool = False,
    ) -> None:
        super().__init__(locals())


class RMSprop(Optimizer):
    """Divides each step by the root of an average of squared gradients, or of their variance if `centered`."""

    _name = "rmsprop"

    def __init__(
        self,
        learning_rate: LearningRate | None = None,
        *,
        dialect: Dialect = "torch",
        rho: float | None = None,
        momentum: float | None = None,
        centered: bool = False,
        epsilon: float | None = None,
        initial_accumulator: float | None = None,
        weight_decay: float | None = None,
        native: bool = False,
    ) -> None:
        super().__init__(locals())


class Adadelta(Optimizer):
    """Scales the gradient by the ratio of the root mean squares of past steps and gradients (Zeiler, 2012)."""

    _name = "adadelta"

    def __init__(
        self,
        learning_rate: LearningRate | None = None,
        *,
        dialect: Dialect = "torch",
        rho: float | None = None,
        epsilon: float | None = None,
        weight_decay: float | None = None,
        native: bool = False,
    ) -> None:
        super().__init__(locals())


class _TakesAmsgrad(Optimizer):
    def __init__(
        self,
        learning_rate: LearningRate | None = None,
        *,
        dialect: Dialect = "torch",
        beta1: float | None = None,
        beta2: float | None = None,
        epsilon: float | None = None,
        amsgrad: bool = False,
        weight_decay: float | None = None,
        native: bool = False,
    ) -> None:
        super().__init__(locals())


class Adam(_TakesAmsgrad):
    """p −= lr·m / (√v + ε), for bias-corrected averages m of g and v of g² (Kingma and Ba, 2015)."""

    _name = "adam"


class AdamW(_TakesAmsgrad):
    """Adam with weight decay that bypasses the averages (Loshchilov and Hutter, 2019)."""

    _name = "adamw"


class _TakesBetas(Optimizer):
    def __init__(
        self,
        learning_rate: LearningRate | None = None,
        *,
        dialect: Dialect = "torch",
        beta1: float | None = None,
        beta2: float | None = None,
        epsilon: float | None = None,
        weight_decay: float | None = None,
        native: bool = False,
    ) -> None:
        super().__init__(locals())


class Adamax(_TakesBetas):
    """Adam with a decaying maximum of |g| in place of √v (Kingma and Ba, 2015)."""

    _name = "adamax"


class Nadam(_TakesBetas):
    """Adam with Nesterov momentum (Dozat, 2016). The dialects differ in how the momentum warms up."""

    _name = "nadam"


class GradientDescentOptimizer(SGD):
    """TensorFlow 1's plain gradient descent: `SGD(learning_rate, dialect="tf1")`."""

    def __init__(self, learning_rate: LearningRate) -> None:
        super().__init__(learning_rate, dialect="tf1")

    def __repr__(self) -> str:
        return f"GradientDescentOptimizer({self.learning_rate!r})"
