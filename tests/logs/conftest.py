from itertools import count

import pytest
from logs import labels

from lastbit._tools.logs.runs import Run, by_rank


@pytest.fixture
def log(tmp_path):
    """Runs a function under a log of its own, and returns the folder."""
    numbers = count()
    return lambda program, *args, mode=False: labels.logged(tmp_path / f"log{next(numbers)}", program, *args, mode=mode)


@pytest.fixture
def first(log):
    """Where a function's runs with two arguments part, as the JSON has it."""
    return lambda program, a, b, mode=False: labels.diff(log(program, a, mode=mode), log(program, b, mode=mode))[
        "first"
    ]


@pytest.fixture
def calls_in():
    def read(folder):
        run = Run(by_rank(folder)[0], lambda _: None)
        return [run.call(number) for number in range(len(run))]

    return read
