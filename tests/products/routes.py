"""Each route for bfloat16 that this CPU can run, whether or not it would choose it."""

from contextlib import contextmanager

import pytest

from lastbit._engines.cpu.compiler import has_feature
from lastbit._engines.cpu.products import by_float32
from lastbit._engines.cpu.products.chains import instructions, route
from lastbit._engines.cpu.products.chains.instructions import DOT, Instructions
from lastbit._frameworks.torch import dispatch
from lastbit._operations import products

CHAINS = {"short FMA chains": Instructions(1, 8), "long FMA chains": Instructions(1, 16)}
if has_feature("avx512bf16"):
    CHAINS["dot chains"] = DOT
# The usual choice gives up on hard operands.
# The others have credit to go on, unless nearly all of a large group is in doubt.
ROUTES = ["the usual choice", "float64", *CHAINS]


def _forget_plans():
    products._prepare.cache_clear()
    dispatch._PLANS.clear()
    by_float32._route.cache_clear()


@contextmanager
def taking(name):
    with pytest.MonkeyPatch.context() as patch:
        if name == "float64":
            patch.setattr(route, "_MOST_PADDED", 0)
        elif name in CHAINS:
            patch.setattr(instructions, "FASTEST", CHAINS[name])
            patch.setattr(route, "_MOST_PADDED", 64)
            patch.setattr(route, "_FEWEST_COLUMNS", 1)
            patch.setattr(route, "_ADVANCE", 100)
        _forget_plans()
        try:
            yield
        finally:
            _forget_plans()


def each_dtype(*names):
    """Run a test for these dtypes, and for bfloat16 by each route."""
    return pytest.mark.parametrize("dtype", [*names, *(f"bfloat16 by {name}" for name in ROUTES)], indirect=True)
