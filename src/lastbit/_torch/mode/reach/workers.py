"""A DataLoader's workers are in the mode if its pass starts there, however they are started."""

from collections.abc import Callable
from functools import partial, wraps
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar
from weakref import WeakSet

from torch.utils.data import DataLoader

from .. import compat, reach_compat, scope
from ..blocks import Block, Visit
from ..settings import Patch

T = TypeVar("T")
_IN_MODE: WeakSet[BaseProcess] = WeakSet()


def _work(block: Block, loop: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    scope.run_in([Visit(block.again(), host=True, last=True)], partial(loop, *args, **kwargs))


def _starting(start: Callable[[BaseProcess], None]) -> Callable[[BaseProcess], None]:
    @wraps(start)
    def start_in_mode(process: BaseProcess) -> None:
        if (block := scope.governing_block()) and reach_compat.is_loader_worker(process):
            settings = Block(block.strict, enabled=block.enabled)
            reach_compat.set_target(process, partial(_work, settings, reach_compat.target_of(process)))
            if block.enabled:
                _IN_MODE.add(process)
        return start(process)

    return start_in_mode


def _iterating(iterate: Callable[[DataLoader[Any]], T]) -> Callable[[DataLoader[Any]], T]:
    """Persistent workers that were started on the other side of the mode are replaced."""

    @wraps(iterate)
    def iterate_in_mode(loader: DataLoader[Any]) -> T:
        if reach_compat.kept_iterator(loader) is not None:
            inside = compat.current_block() is not None
            workers = reach_compat.workers_of(reach_compat.kept_iterator(loader))
            if any((worker in _IN_MODE) != inside for worker in workers):
                reach_compat.drop_kept_iterator(loader)
        return iterate(loader)

    reach_compat.never_compile(iterate_in_mode)
    return iterate_in_mode


def _taking(take: Callable[[object], T]) -> Callable[[object], T]:
    """Workers that were started outside have made the next batches already."""

    @wraps(take)
    def take_in_mode(iterator: object) -> T:
        if compat.current_block() and any(worker not in _IN_MODE for worker in reach_compat.workers_of(iterator)):
            name = "a DataLoader whose workers were started outside it"
            compat.current_mode().visits.report(name, "create the loader and call iter(loader) inside the mode")
        return take(iterator)

    return take_in_mode


WHILE_ON = [Patch(BaseProcess, "start", _starting), Patch(*reach_compat.NEXT_BATCH, _taking)]
FOR_GOOD = [Patch(DataLoader, "__iter__", _iterating)]
