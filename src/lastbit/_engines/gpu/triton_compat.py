"""Every private name of Triton that lastbit uses. The tests compile each kernel and read its instructions."""

from collections.abc import Callable, Sequence
from typing import Any

import triton
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction

# Triton's defaults would fuse products into sums, and flush subnormals in division and roots.
_STRICT = {"enable_fp_fusion": False, "enable_reflect_ftz": False}


def compile_function(function: Callable[..., None], parameters: Sequence[str], target: Any, warps: int) -> Any:
    """A function of 64-bit words, compiled with no specialization on their values."""
    source = ASTSource(JITFunction(function), dict.fromkeys(parameters, "u64"))
    compiled = triton.compile(source, target, {"num_warps": warps, **_STRICT})
    if ignored := [name for name, value in _STRICT.items() if getattr(compiled.metadata, name, None) is not value]:
        raise RuntimeError(f"Triton {triton.__version__} ignores {', '.join(ignored)}, which would change results")
    return compiled
