"""`scaled_dot_product_attention`, a block of scores at a time.

The result is softmax(q kᵀ × scale + mask) v, with each product and the softmax rounded once to float32. A key with no
weight adds nothing to any sum, so neither padding, nor a cache, nor the size of a block changes a bit. A query with no
keys gives 0.
"""

from . import entry  # noqa: F401
