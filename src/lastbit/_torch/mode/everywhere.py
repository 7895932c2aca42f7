"""The block of `enable()`, which every thread is in, beneath any blocks of its own."""

from functools import partial

from . import process, scope, summons
from .blocks import Block, Visit


def enable(strict: bool) -> None:
    """Begin the block, or change its strictness. If this is cut short, `disable` is still right."""
    if scope.PROCESS.block is None:
        scope.PROCESS.block = Block(strict)
    scope.PROCESS.block.strict = strict
    _follow_process()
    scope.on_other_threads(_follow_process)


def disable() -> None:
    if block := scope.PROCESS.block:
        scope.end(block)
        scope.PROCESS.block = None
    process.LEAVING_GUARD.undo()
    _follow_process()
    scope.on_other_threads(_follow_process)


def _follow_process() -> None:
    """Bring this thread up to date: out of the blocks that have ended, and into that of the process."""
    scope.leave_ended_blocks()
    block = scope.PROCESS.block
    mode = scope.thread_mode()
    if block and not block.ended and not (mode and block in mode.visits.blocks()):
        visit = Visit(block, host=True, outermost=True)
        # Otherwise torch would drop the mode after the thread's end, when Python may be gone.
        summons.at_thread_end(__name__, partial(scope.leave, visit))
        process.prepare_for_inference_mode()
        scope.enter(visit)
