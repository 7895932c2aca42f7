"""`make test` takes a fixed sample of each long sweep. `make test-long` sets LONG_RUNS=1, and takes all of it."""

import os

LONG = bool(os.environ.get("LONG_RUNS"))


def one_in(step, cases, turn=0):
    """Every case in a long run, and else one in `step`. Callers with successive turns cover them all between them."""
    return list(cases) if LONG else list(cases)[turn % step :: step]
