"""Switches off the flush-to-zero mode that JAX, TensorFlow and `torch.set_flush_denormal` leave on a thread."""

import platform
from collections.abc import Callable
from typing import Any

_TINY = 5e-324


class ieee_mode:
    """Within this context, the calling thread keeps subnormals and rounds to nearest."""

    __slots__ = ("_saved",)

    def __enter__(self) -> None:
        # Python's own floats obey the mode, so the usual case needs no compiled code.
        usual = _TINY + _TINY > 0.0 and 1.0 + _TINY == 1.0 == 1.0 - _TINY
        self._saved = None if usual else _exchange()(-1)

    def __exit__(self, *exception: object) -> None:
        if self._saved is not None:
            _exchange()(self._saved)


def _exchange() -> Callable[[int], int]:
    from .control_register import exchange

    machine = platform.machine().lower()
    if machine not in ("x86_64", "amd64", "aarch64", "arm64"):
        raise RuntimeError(f"this thread flushes subnormals, which lastbit cannot undo on {machine}; switch that off")
    return exchange(machine in ("x86_64", "amd64"))


def in_ieee_mode(function: Callable[..., Any], *arguments: Any) -> Any:
    with ieee_mode():
        return function(*arguments)
