"""What the modules of a framework's folder hold. A module stands for `self`. The last lines have mypy check each."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from types import ModuleType
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from .autodiff import Flat, Generators, Pullback, Storage
from .interception import Runner

if TYPE_CHECKING:
    from .recording import Steps


class Autodiff(Protocol):
    """`autodiff.py`: derivatives of the framework's functions. A gradient or a tangent may be None where it is zero."""

    MATH: ModuleType  # where the differentiable elementary functions are
    CONJUGATES: bool  # whether a complex gradient is the conjugate of `∂/∂re + i·∂/∂im`
    STORAGE: Storage

    def vjp(self, fn: Flat, primals: Sequence[Any], *, differentiable: bool = False) -> tuple[list[Any], Pullback]:
        """`fn(primals)` and its pullback, which an enclosing `vjp` can see through if it is `differentiable`."""

    def jvp(self, fn: Flat, primals: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
        """The tangent of each output, by forward mode."""

    def compile_function(self, fn: Callable[..., Any]) -> Callable[..., Any]: ...
    def allow_float64(self) -> AbstractContextManager[object]: ...
    def RandomState(self, seed: int) -> Generators: ...


class Interception(Protocol):
    """`interception.py`: runs a function of the framework's arrays one operation at a time, in float64."""

    def copies(self, arrays: Sequence[Any], values: Sequence[Any] | None = None) -> list[Any]:
        """Arrays like these, which a function may overwrite. `values` are new arrays to stand in their place."""

    def intercept(self, fn: Flat, examples: Sequence[Any]) -> Runner:
        """`fn`, for arrays of these shapes and devices. It, or the runner, raises if `fn` cannot be run so."""


class AuditOps(Protocol):
    """`audit_ops.py`: the framework's own operations, by lastbit's names, and its errors for a dtype it lacks."""

    VERSION: str

    @property
    def OPERATIONS(self) -> Mapping[str, Callable[..., Any]]: ...
    @property
    def REFUSALS(self) -> tuple[type[Exception], ...]: ...


class Gradients(Protocol):
    """`variables.py`, as far as JAX has it, whose arrays can be an optimizer's gradients but not its variables."""

    def check_variable(self, x: Any, name: str) -> None:
        """Raise unless `x` can be updated in place."""

    def check_dense(self, x: Any, name: str) -> None:
        """Raise unless every element of `x` can be read."""


class Variables(Gradients, Protocol):
    """`variables.py`: the framework's arrays as an optimizer's variables, once `check_variable` has passed them."""

    def location(self, x: Any) -> Hashable:
        """Equal for two views of the same elements."""

    def assign(self, x: Any, values: np.ndarray) -> None: ...

    def is_traced(self, x: Any) -> bool:
        """Whether the result of a loss may depend on the variables."""


class Optimizers(Protocol):
    """`optimizers.py`: drives a library's optimizers. It may also have `sqrt`, `rsqrt`, `fma` or `power`."""

    def describe(self, optimizer: Any) -> tuple[str, dict[str, Any]]:
        """Its name and hyper-parameters, in lastbit's names and without the learning rate."""

    def run(self, optimizer: Any, start: np.ndarray, gradients: Iterable[np.ndarray], compile: bool) -> "Steps":
        """Step a fresh copy of it."""


if TYPE_CHECKING:
    from .jax import audit_ops as jax_ops, autodiff as jax_ad, optimizers as jax_optim, variables as jax_vars  # noqa: I001
    from .numpy import audit_ops as np_ops, autodiff as np_ad, variables as np_vars
    from .tensorflow import audit_ops as tf_ops, autodiff as tf_ad, optimizers as tf_optim, variables as tf_vars
    from .tensorflow import interception as tf_steps, keras_optimizers
    from .jax import interception as jax_steps
    from .numpy import interception as np_steps
    from .torch import interception as torch_steps
    from .torch import audit_ops as torch_ops, autodiff as torch_ad, optimizers as torch_optim, variables as torch_vars

    _autodiff: list[Autodiff] = [np_ad, torch_ad, jax_ad, tf_ad]
    _interception: list[Interception] = [np_steps, torch_steps, jax_steps, tf_steps]
    _audit_ops: list[AuditOps] = [np_ops, torch_ops, jax_ops, tf_ops]
    _variables: tuple[Gradients, list[Variables]] = jax_vars, [np_vars, torch_vars, tf_vars]
    _optimizers: list[Optimizers] = [torch_optim, jax_optim, tf_optim, keras_optimizers]
