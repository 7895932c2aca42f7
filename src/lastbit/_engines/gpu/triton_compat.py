"""Every private name of Triton that lastbit uses. The tests compile each kernel and read its instructions."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import triton
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction

# Triton's defaults would fuse products into sums, and flush subnormals in division and roots.
_STRICT = {"enable_fp_fusion": False, "enable_reflect_ftz": False}
# It drops assertions unless it is debugging, and then it would add its own against words that are meant to wrap.
_ASSERTING = {"debug": True, "sanitize_overflow": False}


class Settings(NamedTuple):
    warps: int
    most_registers: int | None
    asserts: bool


def compile_function(function: Callable[..., None], parameters: Sequence[str], target: Any, settings: Settings) -> Any:
    """A function of 64-bit words, compiled with no specialization on their values."""
    source = ASTSource(JITFunction(function), dict.fromkeys(parameters, "u64"))
    options = _STRICT | _ASSERTING if settings.asserts else _STRICT
    compiled = triton.compile(
        source, target, {"num_warps": settings.warps, "maxnreg": settings.most_registers, **options}
    )
    if ignored := [name for name, value in options.items() if getattr(compiled.metadata, name, None) is not value]:
        raise RuntimeError(f"Triton {triton.__version__} ignores {', '.join(ignored)}, which would change results")
    return compiled
