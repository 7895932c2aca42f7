"""NumPy's own answers, and the floating-point errors of a call."""

import numpy as np

from lastbit import _numpy


def stock(function, *arguments, **options):
    before = _numpy.step_out(True)
    try:
        return function(*arguments, **options)
    finally:
        _numpy.step_out(before)


def errors_of(function, *arguments, **options):
    seen = set()
    with np.errstate(all="call", call=lambda kind, _: seen.add(kind)):
        function(*arguments, **options)
    return seen


def specials(dtype):
    info = np.finfo(dtype)
    sizes = [0, 0.5, 1, 2, 3, 11.1, 89.3, 710.4, 1100, 1 + info.eps, 1 - info.epsneg, np.inf, np.nan]
    sizes += [info.max, info.smallest_normal, info.smallest_normal / 2, info.smallest_subnormal]
    return np.array([*sizes, *(-size for size in sizes)], dtype)
