import numpy as np
import pytest

from lastbit._frameworks import part, to_numpy


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_both_modes_and_second_order_give_known_derivatives(framework, dtype):
    autodiff = part(framework.name, "autodiff")
    x, unused, u = (framework.from_numpy(np.array(v, dtype)) for v in ([1, 2], [5], [1, 3]))

    def cube(xs):
        return [xs[0] * xs[0] * xs[0]]

    def slope(xs):
        return autodiff.vjp(cube, xs, differentiable=True)[1]([u])

    (y,), pullback = autodiff.vjp(cube, [x, unused])
    gradient, missing = pullback([u])
    assert to_numpy(y).tolist() == [1, 8]
    assert to_numpy(gradient).tolist() == [3, 36]
    assert missing is None or not to_numpy(missing).any()
    assert to_numpy(autodiff.jvp(cube, [x], [u])[0]).tolist() == [3, 36]
    assert to_numpy(autodiff.vjp(slope, [x])[1]([u])[0]).tolist() == [6, 108]
