"""Train in bfloat16 with float32's results, with any optax transformation."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from ._api.arguments import name_of, seed_words
from ._api.casts import cast, stochastic_cast
from ._arithmetic.optimizers.optimizer_step import first_key, noise_key
from ._arithmetic.optimizers.planner import StateDtype, check_state_dtype
from ._arithmetic.symbolic import Value
from ._frameworks.jax.known_state import narrow_known
from ._frameworks.jax.lowering import JaxOps
from ._frameworks.versions import require

require("optax")

__all__ = ["LowPrecisionState", "apply_updates", "low_precision"]

# Covers the layout of the state and the mapping from seeds to noise.
_VERSION = 1


class LowPrecisionState(NamedTuple):
    """The state of `low_precision`. `count`, the number of updates so far, makes a good seed for `apply_updates`."""

    version: jax.Array
    count: jax.Array
    key: jax.Array
    inner_state: optax.OptState


def _is_narrow(x: Any) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4


def _widen(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.astype(jnp.float32) if _is_narrow(x) else x, tree)


def _first_key(seed: Any) -> Any:
    words = seed_words(seed)
    if all(isinstance(word, int) for word in words):
        return jnp.array(noise_key(tuple(words), 0, 0), jnp.uint32)
    ops = JaxOps()
    low, high, zero = (Value(ops, jnp.asarray(word, jnp.uint32)) for word in (*words, 0))
    return jnp.stack([word.raw for word in first_key(ops, (low, high), zero)])


def _round_like(tree: Any, like: Any, key: Any, step: Any) -> Any:
    """Each leaf rounded to the dtype of its counterpart, if that is narrow, with noise of its own."""
    olds, structure = jax.tree.flatten(like)
    return structure.unflatten(
        stochastic_cast(x, old.dtype, (key[0] + number, key[1] + step)) if _is_narrow(old) else x
        for number, (x, old) in enumerate(zip(structure.flatten_up_to(tree), olds, strict=True))
    )


def apply_updates(params: optax.Params, updates: optax.Updates, seed: Any) -> optax.Params:
    """`optax.apply_updates`, with parameters narrower than float32 summed in float32 and rounded stochastically.

    Args:
        params: A tree of arrays.
        updates: A tree like `params`. None leaves a parameter as it is.
        seed: An integer, a pair of integers or a JAX key, which may be traced. It must be new at each step: a
            repeated seed loses the same small updates every time.

    >>> params = {"w": jnp.ones(10_000, jnp.bfloat16)}
    >>> params = apply_updates(params, {"w": jnp.full(10_000, 1e-3)}, seed=0)
    >>> round(float(params["w"].astype(jnp.float32).mean()), 3)
    1.001
    """

    def add(x: Any, update: Any) -> Any:
        if x is None or update is None:
            return x
        if jnp.broadcast_shapes(jnp.shape(x), jnp.shape(update)) != jnp.shape(x):
            raise ValueError(f"an update has shape {jnp.shape(update)}, but its parameter {jnp.shape(x)}; reshape it")
        x = jnp.asarray(x)
        return _widen(x) + _widen(update) if _is_narrow(x) else (x + update).astype(x.dtype)

    return _round_like(jax.tree.map(add, params, updates, is_leaf=lambda x: x is None), params, _first_key(seed), 0)


def low_precision(
    inner: optax.GradientTransformation, seed: Any = 0, *, state_dtype: StateDtype | type | jnp.dtype | None = None
) -> optax.GradientTransformationExtraArgs:
    """Run an optax transformation in float32, and keep its state in low precision by stochastic rounding.

    Its updates are float32: give them to `lastbit.jax.apply_updates`, since optax's would round small ones away.
    State of one element, such as a count or an injected hyper-parameter, keeps its precision.
    Put optax's wrappers inside, as in `low_precision(optax.apply_if_finite(optax.adamw(1e-4), 3))`: those that may
    skip a step need the updates to have the gradients' dtype.

    Args:
        inner: Any `optax.GradientTransformation`. Leave its own `mu_dtype` and the like unset.
        seed: An integer, a pair of integers or a JAX key. It is kept in the state.
        state_dtype: bfloat16 to round all the state, or float32 to round none. By default, only the state that is
            [known to bear it](../training.md#which-state-bears-16-bits) has bfloat16.

    The state that is known to bear it is momentum, `ema`, and the moments of Adam, Adamax, Nadam, RAdam, LAMB, Yogi,
    ADOPT, Adadelta, Adafactor, Adagrad, Lion, Muon, NovoGrad, Rprop and uncentered RMSprop. Any other, such as that of
    AMSGrad, L-BFGS, `MultiSteps` or your own transformation, stays in float32. A line search, as in `optax.lbfgs`,
    calls `value_fn` with float32 parameters.
    """
    inner = optax.with_extra_args_support(inner)
    dtype = "bfloat16" if state_dtype is None else check_state_dtype(name_of(state_dtype))

    def narrow_state(x: Any) -> Any:
        return cast(x, dtype) if isinstance(x, jax.Array) and x.dtype == jnp.float32 and x.size > 1 else x

    def init(params: Any) -> LowPrecisionState:
        state = inner.init(_widen(params))
        state = narrow_known(inner, state, narrow_state) if state_dtype is None else jax.tree.map(narrow_state, state)
        return LowPrecisionState(jnp.uint32(_VERSION), jnp.uint32(0), _first_key(seed), state)

    def update(updates: Any, state: LowPrecisionState, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        if not isinstance(state.version, jax.core.Tracer) and state.version != _VERSION:
            raise ValueError(
                f"this state has version {state.version}, not {_VERSION}; upgrade lastbit to go on from it"
            )
        # A line search takes the loss and its gradient by name. Any other argument is the caller's own.
        extra |= {name: _widen(extra[name]) for name in ("value", "grad") if name in extra and "value_fn" in extra}
        updates, new = inner.update(*_widen((updates, state.inner_state, params)), **extra)
        count = state.count + 1
        return updates, state._replace(count=count, inner_state=_round_like(new, state.inner_state, state.key, count))

    return optax.GradientTransformationExtraArgs(init, update)
