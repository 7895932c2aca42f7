"""JAX's own operations, called as its users would, for the audit."""

import jax
import jax.numpy as jnp

VERSION = jax.__version__
REFUSALS = (jax.errors.JaxRuntimeError, NotImplementedError, TypeError)
OPERATIONS = {
    "sum": jnp.sum,
    "mean": jnp.mean,
    "var": jnp.var,
    "norm": jnp.linalg.norm,
    "dot": jnp.dot,
    "matmul": jnp.matmul,
    "cumsum": jnp.cumsum,
    "cast": lambda x, dtype: x.astype(dtype),
    **{f"math.{name}": getattr(jnp, name) for name in ("exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "sqrt")},
    "math.erf": jax.lax.erf,
    "math.sigmoid": jax.nn.sigmoid,
    "math.rsqrt": jax.lax.rsqrt,
    "softmax": jax.nn.softmax,
    "log_softmax": jax.nn.log_softmax,
    "logsumexp": jax.nn.logsumexp,
}
