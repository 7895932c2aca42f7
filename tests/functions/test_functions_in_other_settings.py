"""Derivatives, chunks, and an older processor."""

import os
import subprocess
import sys

import dask.array as da
import mpmath
import numpy as np
import pytest
import torch
from oracles import functions as oracle
from oracles.bits import assert_same_bits

import lastbit as lb


@pytest.mark.parametrize("name", oracle.NAMES)
def test_slopes_keep_their_digits_in_the_tails(name):
    points = [1e-9, 0.3, 1.7, 9.0, 25.0] + [-0.6] * (name not in ("log", "sqrt", "rsqrt"))
    x = torch.tensor(points, dtype=torch.float64, requires_grad=True)
    function = getattr(lb.math, name)
    (gradient,) = torch.autograd.grad(function(x).sum(), x)
    with mpmath.workprec(1200):
        expected = [float(mpmath.diff(oracle.EXACT[name], mpmath.mpf(point))) for point in points]
    np.testing.assert_allclose(gradient, expected, rtol=1e-14)
    assert_same_bits(torch.func.jvp(function, (x.detach(),), (torch.ones_like(x),))[1].numpy(), gradient.numpy())


def test_slopes_of_powers_at_zero_are_torchs():
    x, y = (t.flatten().requires_grad_() for t in torch.meshgrid(*[torch.tensor([0, 1, 2.5, 3])] * 2, indexing="ij"))
    for arguments in [(x, y), (x, 0), (x, 1), (x, 2.5), (0, y), (2, y)]:
        inputs = [t for t in arguments if isinstance(t, torch.Tensor)]
        ours, theirs = (torch.autograd.grad(f(*arguments).sum(), inputs) for f in (lb.math.pow, torch.pow))
        torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
def test_a_masked_element_changes_no_gradient(name):
    def gradient(x):
        y = getattr(lb, name)(x.requires_grad_(), -1).reshape(-1)
        return torch.autograd.grad(y[0], x)[0]

    x = torch.tensor([0.3, -2, 1.5])
    padded = gradient(torch.cat([x, torch.tensor([-torch.inf])]))
    assert padded.tolist() == [*gradient(x).tolist(), 0]


def test_dask_arrays_give_the_unsplit_bits_or_are_refused():
    x = np.random.default_rng(0).random((6, 9), np.float32)
    anyhow, rows = da.from_array(x, (4, 5)), da.from_array(x, (4, -1))
    assert_same_bits(lb.math.erf(anyhow).compute(), lb.math.erf(x))
    assert_same_bits(lb.math.pow(anyhow, rows[0]).compute(), lb.math.pow(x, x[0]))
    for function in (lb.softmax, lb.log_softmax, lb.logsumexp):
        assert_same_bits(function(rows, 1).compute(), function(x, 1))
        with pytest.raises(ValueError, match=f"{function.__name__}.*rechunk"):
            function(rows, 0)


def test_a_processor_with_no_fused_multiply_add_gives_the_stored_bits():
    code = """
import json
from promises.stored_results import FILE, RESULTS, digest
for name in ("sigmoid, float32", "log, float64", "softmax, float32"):
    assert digest(RESULTS[name]()) == json.loads(FILE.read_bytes())[name], name
"""
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True, timeout=300)
