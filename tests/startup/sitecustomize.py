"""Runs first in each Python process that a test starts, and in the tests' own.

At Python's usual pace, looking for garbage takes a third of the time of importing a framework and exiting.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
