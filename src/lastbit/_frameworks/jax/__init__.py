"""All that lastbit knows of JAX."""

from ..versions import require

require("jax")
