"""`gradient_of`: a function's gradient, by the autodiff of whichever framework its arguments belong to."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..._frameworks import framework_of, part
from ..._tree import leaves, refill, replace_leaves
from ..checks.arguments import as_arguments, framework_among
from ..checks.arrays import is_differentiable


def gradient_of(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Turn `fn` into a function that returns the gradient of its summed outputs, in the framework of its arguments.

    With one argument the result is arranged as that is; with several it is a tuple. What isn't a floating-point array
    gets None, and an array that the outputs don't depend on gets zeros. Keyword arguments pass through to `fn`.

    >>> import numpy as np
    >>> gradient_of(lambda x, y: x * y)(np.array([1.0, 2.0]), np.array([3.0, 4.0]))
    (array([3., 4.]), array([1., 2.]))
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, not {type(fn).__name__}")

    def gradients(*inputs: Any, **options: Any) -> Any:
        inputs = as_arguments(inputs)
        given = [leaf for _, leaf in leaves(inputs)]
        framework = framework_among(given)
        autodiff = part(framework.name, "autodiff")

        def has_gradient(x: Any) -> bool:
            return is_differentiable(autodiff.STORAGE.contents(x)) and framework_of(x) is framework

        def flat(arrays: list[Any]) -> list[Any]:
            outputs = [
                y for _, y in leaves(fn(*replace_leaves(inputs, has_gradient, arrays), **options)) if has_gradient(y)
            ]
            if not outputs:
                raise ValueError(f"fn returned no floating-point {framework.name} array, so it has no gradient")
            return outputs

        def full_like(x: Any, value: int) -> Any:
            x = autodiff.STORAGE.contents(x)
            return framework.from_numpy(np.full(x.shape, value, framework.dtype(x)), x)

        primals = [autodiff.STORAGE.alias(x) for x in given if has_gradient(x)]
        if not primals:
            raise ValueError("there is nothing to differentiate: pass a floating-point array, by position")
        # The result stays on a tape only if an input is on one already.
        nested = any(has_gradient(x) and autodiff.STORAGE.is_marked(x) for x in given)
        outputs, pullback = autodiff.vjp(flat, primals, differentiable=nested)
        found = zip(primals, pullback([full_like(y, 1) for y in outputs]), strict=True)
        dense = (full_like(x, 0) if g is None else g for x, g in found)
        result = refill(inputs, [next(dense) if has_gradient(x) else None for x in given])
        return result[0] if len(inputs) == 1 else result

    return gradients
