"""Carries the mode beyond the thread that entered it. Importing this makes the mode ready to enter."""

from .. import process, routes, sharded
from ..builds import derivatives, detours, initializers
from . import backward, threads, workers

process.WHILE_ON.extend([*backward.WHILE_ON, *threads.WHILE_ON, *workers.WHILE_ON])
process.WHILE_ON.extend([*detours.WHILE_ON, *initializers.WHILE_ON])
process.WHILE_ON.extend(sharded.WHILE_ON)
process.WHILE_VISITED.extend(threads.WHILE_VISITED)
process.FOR_GOOD.extend([*backward.FOR_GOOD, *workers.FOR_GOOD])
routes.register()
derivatives.register()
