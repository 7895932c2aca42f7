"""The operations that every framework can run, batch, compile, split and differentiate: a file for each family."""

# Defining an operation registers it, and a stored graph may name any of them.
from . import (  # noqa: F401
    blocks,
    functions,
    joint_norm,
    masked_reductions,
    normalize,
    prefix_sums,
    products,
    reductions,
    rounding,
    segments,
    softmax,
)
