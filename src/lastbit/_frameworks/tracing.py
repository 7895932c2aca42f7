"""Keeps the frameworks' compilers from rewriting lastbit's own Python."""

import sys
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

from . import NAMES, framework_named
from .versions import too_old

P = ParamSpec("P")
R = TypeVar("R")


def compiling() -> bool:
    """Whether any framework is tracing the calling code."""
    return _in_dynamo() or any(
        framework_named(name).compiling() for name in NAMES[1:] if sys.modules.get(name) and _usable(name)
    )


@cache
def _usable(name: str) -> bool:
    return hasattr(sys.modules[name], "__version__") and not too_old(name)


def _in_dynamo() -> bool:
    # This and `_watched_by_dynamo` run for NumPy's arrays too, beside a torch of any age.
    compiler = getattr(sys.modules.get("torch"), "compiler", None)
    return compiler is not None and hasattr(compiler, "is_dynamo_compiling") and compiler.is_dynamo_compiling()


def _watched_by_dynamo() -> bool:
    """Whether Dynamo, having left this frame alone after a graph break, would still rewrite those that it calls."""
    hooks = sys.modules.get("torch._C._dynamo.eval_frame")
    return hooks is not None and hasattr(hooks, "get_eval_frame_callback") and bool(hooks.get_eval_frame_callback())


ENTRIES: dict[str, Callable[..., Any]] = {}


def entry(function: Callable[P, R]) -> Callable[P, R]:
    """Mark a public function of arrays, so that `torch.compile` and `tf.function` call it instead of rewriting it."""
    name = function.__name__
    ENTRIES[name] = function
    untouched = eager(function)

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if _in_dynamo():
            from .torch.dynamo import record_call

            return record_call(name, args, kwargs)
        return (untouched if _watched_by_dynamo() else function)(*args, **kwargs)

    vars(call)["autograph_info__"] = None  # what tf.autograph.experimental.do_not_convert sets
    return call


def eager(function: Callable[P, R]) -> Callable[P, R]:
    """Mark a public function that reads values, so that `torch.compile` does not rewrite its NumPy calls as torch's."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if _in_dynamo() or _watched_by_dynamo():
            from .torch.dynamo import call_eagerly

            return call_eagerly(function, args, kwargs)
        return function(*args, **kwargs)

    return call
