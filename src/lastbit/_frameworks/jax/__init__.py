"""All that lastbit knows of JAX."""
