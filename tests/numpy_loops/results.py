"""Prints a hash of each ufunc's results, with NumPy's loops and with lastbit's. Some run in a fork, or at exit."""

import atexit
import gc
import hashlib
import json
import os
import sys

import numpy as np

from lastbit import _numpy


def digest(name, dtype):
    ufunc, rng = getattr(np, name), np.random.default_rng(0)
    x, y = (rng.integers(-(2**52), 2**52, (40, 80)) / 2.0**51 for _ in range(2))
    arguments = [(z.view(complex) if dtype in "FD" else z[:, :40]).astype(dtype) for z in (x, y)]
    with np.errstate(all="ignore"):
        return hashlib.sha256(ufunc(*arguments[: ufunc.nin]).tobytes()).hexdigest()[:12]


def digests():
    return {case: digest(*case.split(":")) for case in sys.argv[1:]}


def report(label):
    print(json.dumps([label, digests()]), flush=True)


class Last:
    def __del__(self, log=np.log, x=np.float32([2, 3]), write=os.write):  # noqa: B008
        write(1, b'["shutdown", %r]\n' % log(x).tolist())


if __name__ == "__main__":
    report("stock")
    _numpy.install()
    assert not {"numba", "llvmlite", "ml_dtypes", "torch"} & sys.modules.keys()
    if hasattr(os, "fork"):
        if not os.fork():
            report("fork")
            os._exit(0)
        os.wait()
    atexit.register(report, "exit")  # nothing is loaded until then
    atexit.unregister(gc.freeze)  # the tests' start-up file would skip the collection that ends `last`
    last = Last()
