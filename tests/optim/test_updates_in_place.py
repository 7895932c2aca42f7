import pickle

import numpy as np
import pytest
from oracles.live_optimizers import PAIRS, problem, settings

from lastbit import optim
from lastbit._frameworks import framework_named, to_numpy

CLASSES = {name.lower(): getattr(optim, name) for name in optim.__all__}

TOLERANCE = {"float16": 1e-3, "bfloat16": 1e-2, "float32": 1e-6, "float64": 1e-6}


@pytest.fixture(params=["numpy", "torch", "tensorflow"])
def variable(request):
    def make(values, dtype):
        array = framework_named(request.param).from_numpy(np.array(values, dtype))
        return pytest.importorskip("tensorflow").Variable(array) if request.param == "tensorflow" else array

    return make


def close(x, expected, dtype):
    np.testing.assert_allclose(to_numpy(x).astype(float), expected, rtol=TOLERANCE[dtype], atol=TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_gradient_descent(variable, dtype):
    for rate in (3.0, variable(3, "float32"), lambda step: 3 + step):
        a, b, step = variable([1, 2], dtype), variable([3, 4], dtype), variable(0, "int64")
        optimizer = optim.GradientDescentOptimizer(rate)
        optimizer.apply_gradients([(variable([0.1] * 2, dtype), a), (variable([0.01] * 2, dtype), b)], step)
        close(a, [0.7, 1.7], dtype)
        close(b, [2.97, 3.97], dtype)
        assert (to_numpy(step), optimizer.variables()) == (1, [])
    for gradient, _ in optimizer.compute_gradients(lambda a, b: a + b, [a, b]):
        assert to_numpy(gradient).tolist() == [1, 1]


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize(("rate", "weights", "bias"), [(3, [[-407, -508]], [-99]), (1, [[-135, -168]], [-31])])
def test_minimize(variable, dtype, rate, weights, bias):
    w, b, x = variable([[1, 2]], dtype), variable([3], dtype), variable([[4], [5]], dtype)
    optim.GradientDescentOptimizer(rate).minimize(lambda w, b: (w @ x + b) ** 2, [w, b])
    assert (to_numpy(w).tolist(), to_numpy(b).tolist()) == (weights, bias)


def test_errors_change_nothing_and_none_is_skipped(variable):
    a, b, optimizer, ones = variable([1, 2], "float32"), variable([3], "float32"), optim.Adam(), np.ones(2, "float32")
    for bad, message in (((ones, b), "shape"), ((np.ones(1), b), "dtype"), ((ones, a), "the same")):
        with pytest.raises((TypeError, ValueError), match=message):
            optimizer.apply_gradients([(ones, a), bad])
    with pytest.raises(ValueError, match="does not depend"):
        optimizer.minimize(lambda a: 1.0, [a])
    assert (to_numpy(a).tolist(), optimizer.state_dict()["step"], optimizer.variables()) == ([1, 2], 0, [])
    optimizer.apply_gradients([(ones, a), (None, b)])
    assert (to_numpy(b).tolist(), len(optimizer.variables())) == ([3], 2)


@pytest.mark.parametrize(("dialect", "form"), PAIRS)
def test_resuming_is_exact(dialect, form):
    name, given = settings(dialect, form)
    values, gradients = problem(4, 4)
    expected = optim.record(CLASSES[name](dialect=dialect, **given), values, gradients).values[-1]
    saved = CLASSES[name](dialect=dialect, **given).state_dict()
    for gradient in gradients:
        optimizer, values = CLASSES[name](dialect=dialect, **given), values.copy()
        optimizer.load_state_dict(saved)
        optimizer.apply_gradients([(gradient, values)])
        saved = pickle.loads(pickle.dumps(optimizer.state_dict()))
    assert values.tobytes() == expected.tobytes()


def test_state_of_version_1_loads():
    optimizer, values = optim.SGD(1, momentum=0.5), np.zeros(1)
    entry = {"step": 1, "scalars": {}, "state": {"momentum_buffer": np.array([4.0])}}
    saved = {"version": 1, "optimizer": "sgd", "dialect": "torch", "step": 1, "scalars": {}, "variables": [entry]}
    optimizer.load_state_dict(saved)
    optimizer.apply_gradients([([1], values)])
    assert values == -3


def test_the_hosts_flush_mode_changes_nothing():
    import torch

    inputs = problem(8, 3, scale=1e-39)[1]
    expected = optim.record(optim.SGD(0.5), inputs[0], inputs).values
    torch.set_flush_denormal(True)
    try:
        flushed = optim.record(optim.SGD(0.5), inputs[0], inputs).values
    finally:
        torch.set_flush_denormal(False)
    assert expected.any() and flushed.tobytes() == expected.tobytes()


def test_an_embeddings_gradient_gets_a_next_step():
    import tensorflow as tf

    from lastbit.optim import SGD

    gradient = tf.IndexedSlices(tf.ones(1), tf.constant([0]), tf.constant([2]))
    with pytest.raises(TypeError, match="convert_to_tensor"):
        SGD(0.1).apply_gradients([(gradient, tf.Variable([1.0, 2.0]))])
