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
}
