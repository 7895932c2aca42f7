"""The mode's changes to the whole process. `reach/` adds more of them."""

from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

import torch

from . import compat, reach_compat
from .blocks import THREAD
from .settings import Changes, Patch, Setting


class _ByThread:
    """Stands for a setting of the whole process. A thread that has stepped out sees it as it was."""

    def __init__(self, setting: Setting[Any]) -> None:
        self._setting = setting

    def _seen(self) -> object:
        return self._setting.value if THREAD.hidden_mode is None else self._setting.before

    def __bool__(self) -> bool:
        return bool(self._seen())

    def __getattr__(self, name: str) -> object:
        return getattr(self._seen(), name)


class _Switched(NamedTuple):
    group: dict[str, Any]
    foreach: bool | None


class _OneFormOfOptimizers:
    """torch's optimizers take their `foreach` form on CUDA alone, and some then arrange their arithmetic otherwise."""

    _KEY = -1  # torch numbers other hooks from 0

    def __init__(self) -> None:
        self._switched: dict[int, list[_Switched]] = {}

    def _before_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if compat.current_block():
            for group in optimizer.param_groups:
                if group.get("foreach", False) is not False:
                    self._switched.setdefault(id(optimizer), []).append(_Switched(group, group["foreach"]))
                    group["foreach"] = False

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self._restore(id(optimizer))

    def _restore(self, key: int) -> None:
        for group, foreach in self._switched.get(key, ()):
            group["foreach"] = foreach
        self._switched.pop(key, None)

    def make(self) -> None:
        reach_compat.STEP_PRE_HOOKS[self._KEY] = self._before_step
        reach_compat.STEP_POST_HOOKS[self._KEY] = self._after_step

    def undo(self) -> None:
        reach_compat.STEP_PRE_HOOKS.pop(self._KEY, None)
        reach_compat.STEP_POST_HOOKS.pop(self._KEY, None)
        for key in self._switched.copy():  # of steps that raised
            self._restore(key)


def _leaving_inference(leave: Callable[..., None]) -> Callable[..., None]:
    """`inference_mode` puts back all the dispatch keys that it found, though a block may have begun or ended since."""

    @wraps(leave)
    def leave_but_keep_keys(*args: object) -> None:
        routing = compat.is_routing()
        leave(*args)
        if compat.is_routing() != routing:
            compat.restore_keys(routing)

    reach_compat.never_compile(leave_but_keep_keys)
    return leave_but_keep_keys


LEAVING_GUARD = Patch(reach_compat.INFERENCE_GUARD, "__exit__", _leaving_inference)


def prepare_for_inference_mode() -> None:
    """A `with inference_mode():` that is older than the patch of its `__exit__` needs one of what that calls."""
    if torch.is_inference_mode_enabled():
        LEAVING_GUARD.make()


_SETTINGS: list[Setting[Any]] = [
    Setting(reach_compat.stance, reach_compat.set_stance, reach_compat.EAGER),
    Setting(torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled, False),
]
# While any thread is in the mode.
WHILE_ON = Changes([*_SETTINGS, _OneFormOfOptimizers()])
# While, on top of that, any has stepped out.
WHILE_MIXED = Changes(Setting(each.read, each.write, _ByThread(each)) for each in _SETTINGS)
# While any thread has a dispatcher, even an idle one.
WHILE_VISITED = Changes()
# From the first block on, since graphs and workers outlive the block that made them.
FOR_GOOD = Changes([Patch(torch.inference_mode, "__exit__", _leaving_inference)])
