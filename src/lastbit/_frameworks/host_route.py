"""Tells users of JAX and TensorFlow when a call leaves their device or their graph."""

import warnings
from functools import cache


@cache
def warn_of_callback(name: str, dtype: str, framework: str) -> None:
    warnings.warn(
        f"lastbit cannot write this {name} of {dtype} in {framework}'s own operations, so compiled code calls back to "
        "the host. That gives the same bits, but makes an accelerator wait, gathers shards, and cannot be exported",
        stacklevel=2,
    )


@cache
def warn_of_copy(name: str, dtype: str, advice: str = "") -> None:
    warnings.warn(
        f"each call of lastbit's {name} copies these {dtype} arrays to the host and back, which is slower but gives "
        f"the same bits{advice}",
        stacklevel=2,
    )
