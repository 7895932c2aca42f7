"""Takes the timing of threads out of transformers' `generate_batch`.

It starts its generating thread, and then queues the prompts one by one. That thread's first batch holds whichever have
arrived, and a sampled token depends on its place in a batch. So in the mode the thread waits for them all.
"""

import sys
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeVar

from .. import compat
from ..settings import Patch

T = TypeVar("T")


def _can_wait(manager: Any) -> bool:
    """A queue of limited size would never empty, and a model that is split over ranks must pause on each."""
    if not (hasattr(manager, "pause") and manager.is_running()):
        return False
    return bool(manager.input_queue.maxsize <= 0 and manager.distributed_helper.tp_size == 1)


def _adding(add: Callable[..., T]) -> Callable[..., T]:
    @wraps(add)
    def add_at_once(manager: Any, /, *args: Any, **kwargs: Any) -> T:
        if not (compat.current_block() and _can_wait(manager)):
            return add(manager, *args, **kwargs)
        with manager.pause():
            return add(manager, *args, **kwargs)

    return add_at_once


@cache
def _patch(manager_class: type) -> None:
    Patch(manager_class, "add_requests", _adding).make()


def prepare() -> None:
    """Call this as a thread starts, since transformers may be imported after the mode was entered."""
    module = sys.modules.get("transformers.generation.continuous_batching")
    if manager_class := getattr(module, "ContinuousBatchingManager", None):
        _patch(manager_class)
