"""The mode's settings that torch keeps for the whole process. They hold while any thread is in the mode."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from . import compat, routes


@contextmanager
def _no_fused_transformers() -> Iterator[None]:
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


@contextmanager
def _one_form_of_optimizers() -> Iterator[None]:
    """torch's optimizers take their `foreach` form on CUDA alone, and some then arrange their arithmetic otherwise."""
    changed: dict[int, list[tuple[dict[str, Any], Any]]] = {}

    def restore(key: int) -> None:
        for group, setting in changed.pop(key, ()):
            group["foreach"] = setting

    def before_step(optimizer: Any, *_: Any) -> None:
        if compat.current_mode():
            groups = [group for group in optimizer.param_groups if group.get("foreach", False) is not False]
            changed.setdefault(id(optimizer), []).extend((group, group["foreach"]) for group in groups)
            for group in groups:
                group["foreach"] = False

    with (
        register_optimizer_step_pre_hook(before_step),
        register_optimizer_step_post_hook(lambda optimizer, *_: restore(id(optimizer))),
    ):
        try:
            yield
        finally:
            for key in list(changed):  # of steps that raised
                restore(key)


_LOCK, _SETTINGS = threading.Lock(), ExitStack()
_users = 0


@contextmanager
def settings() -> Iterator[None]:
    global _users
    with _LOCK:
        if not _users:
            routes.register()
            _SETTINGS.enter_context(torch.compiler.set_stance("force_eager"))
            _SETTINGS.enter_context(_no_fused_transformers())
            _SETTINGS.enter_context(_one_form_of_optimizers())
        _users += 1
    try:
        yield
    finally:
        with _LOCK:
            _users -= 1
            if not _users:
                _SETTINGS.close()
