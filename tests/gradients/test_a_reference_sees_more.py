import copy

import autograd.numpy as anp
import jax
import numpy as np
import pytest
import tensorflow as tf
import torch
import torch.nn.functional as F
from gradients.corpus import RIGHT, inputs_of, locked
from outputs.backward import BACKWARD_KERNELS, mlp, with_gradient_times
from sampling import one_in

import lastbit as lb
from lastbit._frameworks import part

SILUS = {"torch": F.silu, "jax": jax.nn.silu, "tensorflow": tf.nn.silu, "numpy": lambda x: x / (1 + anp.exp(-x))}


def draw(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


@pytest.mark.parametrize("name", SILUS)
def test_a_bfloat16_gradient_that_is_seven_percent_off_fails(name):
    def check(factor):
        kernel = locked(with_gradient_times(F.silu, factor), "bfloat16")
        return lb.check_gradients(kernel, draw(8, 16), reference=SILUS[name])

    right, (failure,) = check(1), check(1.07).failures
    assert right.verdict == "pass" and right.resolution < 0.02 and "one by one" not in str(right)
    assert failure.pattern == "factor" and "1.07 times" in str(failure) and "random cotangent" in str(failure)


def test_kernels_of_each_framework(framework):
    math = part(framework.name, "autodiff").MATH
    x = framework.from_numpy(np.linspace(0.1, 2, 40, dtype=np.float16))
    assert lb.check_gradients(math.log, x, reference=torch.log).verdict == "pass"
    assert lb.check_gradients(math.log, x, grad=lambda u, x: 0.99 * u / x, reference=torch.log).verdict == "fail"


@pytest.mark.parametrize("name", BACKWARD_KERNELS)
def test_fused_backward_kernels(name):
    kernel, reference, shapes = BACKWARD_KERNELS[name]
    inputs = tuple(draw(i + 1, *shape)[i] for i, shape in enumerate(shapes))
    assert lb.check_gradients(locked(kernel, "bfloat16"), inputs, reference=reference).verdict == "pass"
    wrong = locked(with_gradient_times(kernel, 0.93), "bfloat16")
    assert [row.verdict for row in lb.check_gradients(wrong, inputs, reference=reference).inputs][:2] == [
        "fail",
        "pass",
    ]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_right_functions_never_fail(dtype):
    with torch.random.fork_rng():
        for name, (fn, *recipes) in one_in(12, RIGHT.items(), len(dtype)):
            report = lb.check_gradients(locked(fn, dtype), inputs_of(recipes, dtype), reference=fn)
            assert report.verdict in ("pass", "inconclusive"), (name, report)


def test_roundings_may_tip_many_relus_that_one_element_sums():
    generator = torch.Generator().manual_seed(1)
    shapes = {(256, 256): 1, (256, 512): 16, (512, 128): 22}
    inputs = tuple((torch.randn(shape, generator=generator) / scale).bfloat16() for shape, scale in shapes.items())
    assert lb.check_gradients(mlp, inputs, reference=mlp, seed=1).verdict == "pass"


def test_parameters_pair_by_name_or_order_and_keep_their_grad():
    torch.manual_seed(0)
    reference = torch.nn.Linear(16, 8)
    kernel, x = copy.deepcopy(reference).bfloat16(), draw(12, 16)
    for other in (reference, torch.nn.Sequential(reference), lambda x: x @ kernel.weight.T + kernel.bias):
        report = lb.check_gradients(kernel, x, reference=other)
        assert [(row.name, row.verdict) for row in report.inputs] == [
            (name, "pass") for name in ("input", "fn.weight", "fn.bias")
        ]
    assert reference.weight.grad is None and kernel.weight.grad is None
    with pytest.raises(AssertionError, match=r"Not checked: fn\.weight"):
        lb.testing.assert_gradients(kernel, x, reference=lambda x: reference(x))
    kernel.forward = lambda x: F.linear(x, kernel.weight, kernel.bias.detach())
    (failure,) = lb.check_gradients(kernel, x, reference=reference).failures
    assert (failure.input, failure.pattern) == ("fn.bias", "missing")


def test_the_outputs_must_agree_too():
    (failure,) = lb.check_gradients(lambda x: x.sin() + 1, draw(9), reference=torch.sin).failures
    assert failure.pattern == "outputs"


def test_a_straight_through_gradient_and_dropout_pass():
    def quantize(x):
        return F.dropout(x + (x.round() - x).detach(), 0.5) * x

    assert lb.check_gradients(quantize, draw(50, dtype=torch.float32), reference=quantize).verdict == "pass"


def test_complex_gradients_agree_across_conventions():
    z = draw(9, dtype=torch.float32) * (1 + 2j) + 1j
    assert lb.check_gradients(lambda z: z * z, z, reference=jax.numpy.square).verdict == "pass"
    assert lb.check_gradients(lambda z: z * z, z, grad=lambda u, z: 2 * u * z, reference=torch.square).verdict == "fail"


def test_the_assertion_takes_a_reference():
    lb.testing.assert_gradients(F.silu, draw(30), reference=F.silu)
    with pytest.raises(AssertionError, match=r"1\.0[67]\d* times"):
        lb.testing.assert_gradients(with_gradient_times(F.silu, 1.07), draw(30), reference=F.silu)
    with pytest.raises(ValueError, match="leave out one"):
        lb.testing.assert_gradients(F.silu, draw(3), reference=F.silu, atol=1)
    with pytest.raises(TypeError, match="reference must be a function"):
        lb.check_gradients(F.silu, draw(3), reference=draw(3))
    with pytest.raises(ValueError, match="return the same arrays"):
        lb.check_gradients(F.silu, draw(3), reference=lambda x: (x, x))
