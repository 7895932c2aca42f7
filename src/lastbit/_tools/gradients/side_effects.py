"""Checks that need no differences: is the function repeatable, does it keep its inputs, and does it heed strides?"""

from collections.abc import Iterator

import numpy as np

from ..._frameworks import to_numpy
from ..checks.layouts import other_layouts
from .flat_function import FlatFunction, Slot, as_vector, entry, norm, slot_at
from .report import Failure
from .shared_gradients import SharedGradients
from .thresholds import NOISE_MARGIN, SINGLE_EPS
from .user_function import UserFunction

MOST_VARIATION = 8
"""How many roundings a repeatable function's outputs may vary by."""
_REPEATS = 4
"""A race may not show at the first repeat."""
_LEAST_LAYOUT_ERROR = 1e-3
"""A gradient that ignores strides is off by far more than this part of its norm."""
_VISIBLE_ULPS = 64
"""Another layout may take a scalar loop, whose `1 - y` differs from the vector loop's by an ULP of 1."""
_GROSS_LAYOUT_ERROR = 0.5
"""A gradient that is off by this part of its norm has probably read other elements."""


def make_repeatable(function: FlatFunction) -> tuple[FlatFunction, float]:
    """The function with its randomness replayed, and how much its outputs still vary, as a part of their size."""
    if not _variation(function):
        return function, 0.0
    function.user_fn.thorough = True
    function = FlatFunction(function.user_fn)
    return function, _variation(function)


def _variation(function: FlatFunction) -> float:
    worst = 0.0
    for _ in range(_REPEATS):
        y = function.value()
        differs = (y != function.y) & ~(np.isnan(y) & np.isnan(function.y))
        if differs.any():
            change = norm((y - function.y)[differs]) / (norm(function.y[np.isfinite(function.y)]) or 1.0)
            worst = max(worst, change if np.isfinite(change) else np.inf)
    return worst


def overwritten_inputs(user_fn: UserFunction, checked: bool = True) -> Iterator[tuple[str, bool]]:
    """Each checked input, or each held one, that the latest call changed, and whether the tape knows of the write."""
    storage = user_fn.storage
    for argument, (handed, history) in zip(user_fn.arguments, user_fn.handed, strict=True):
        if storage.mutable and argument.checked == checked:
            values = to_numpy(storage.contents(handed))
            if values.tobytes() != argument.values.tobytes():
                yield argument.name, storage.history(handed) is not history


def overwritten_by_backward(function: FlatFunction, shared: SharedGradients) -> Failure | None:
    """A write to an incoming gradient, an output or a held input. The caller may still need any of them."""
    user_fn = function.user_fn
    if not user_fn.storage.mutable:
        return None
    function.value()
    written_by_forward = dict(overwritten_inputs(user_fn, checked=False))
    cotangents = function.cotangents(shared.u)
    function.pull(cotangents)
    victims = [
        f"its input {name}" for name, _ in overwritten_inputs(user_fn, checked=False) if name not in written_by_forward
    ]
    originals = function.cotangents(shared.u)
    for out, cotangent, original, y in zip(function.outputs, cotangents, originals, user_fn.returned, strict=True):
        if to_numpy(cotangent).tobytes() != to_numpy(original).tobytes():
            victims.append(f"the incoming gradient of {out.name}, which other operations may share")
        finite = np.isfinite(function.y[out.span])
        change = (as_vector(to_numpy(user_fn.storage.contents(y))) - function.y[out.span])[finite]
        if not norm(change) <= 2 * MOST_VARIATION * function.eps * norm(function.y[np.isfinite(function.y)]):
            victims.append(f"its {out.name}")
    if not victims:
        return None
    return Failure(function.inputs[0].name, "overwrites", f"The backward pass overwrites {victims[0]}")


def input_layout_failure(function: FlatFunction, shared: SharedGradients) -> Failure | None:
    """Pass each input in other layouts, and compare the gradients. The function may refuse them."""
    user_fn = function.user_fn
    for name, x in user_fn.own_arrays().items():
        for layout in other_layouts(x):
            try:
                with user_fn.laid_out_as(name, layout.array), user_fn.storage.without_recompiling():
                    g = function.gradient(shared.u)
            except Exception:
                continue
            place = _worst_difference(function, shared, g, shared.g)
            if place is not None:
                return Failure(
                    slot_at(function.inputs, place).name,
                    "layout",
                    f"The gradient changes when {name} is {layout.words}",
                    **entry(function, place),
                    analytic=float(g[place]),
                    numerical=float(shared.g[place]),
                )
    return None


def _layouts(shape: tuple[int, ...]) -> Iterator[tuple[str, list[int]]]:
    """Strides that a cotangent has after a slice, a transpose, a sum, and a sum over one axis."""
    packed = [int(np.prod(shape[axis + 1 :])) for axis in range(len(shape))]
    yield "strided", [2 * stride for stride in packed]
    yield "broadcast (stride 0)", [0] * len(shape)
    if sum(size > 1 for size in shape) > 1:
        yield "transposed", [int(np.prod(shape[:axis])) for axis in range(len(shape))]
        yield "broadcast (stride 0) along its first axis", [0, *packed[1:]]
        yield "broadcast (stride 0) along its last axis", [*(stride // shape[-1] for stride in packed[:-1]), 0]


def layout_failure(function: FlatFunction, shared: SharedGradients, rng: np.random.Generator) -> Failure | None:
    """Send the same cotangent packed and in other layouts, and compare the gradients."""
    storage = function.user_fn.storage
    for i, out in enumerate(function.outputs):
        count = int(np.prod(out.shape))
        if count < 2 or not storage.mutable or not np.isfinite(function.y[out.span]).all():
            continue
        for name, strides in _layouts(out.shape):
            # The buffer is long enough for a kernel that reads it as packed.
            buffer = (rng.uniform(0.5, 1, 2 * count) * rng.choice([-1, 1], 2 * count)).astype(out.dtype)
            values = np.lib.stride_tricks.as_strided(
                buffer.view(f"V{buffer.itemsize}"), out.shape, np.multiply(strides, buffer.itemsize)
            )
            cotangents = function.cotangents(shared.u)
            cotangents[i] = function.cotangent(i, values.copy().view(out.dtype))
            expected = function.pull(cotangents)
            cotangents = function.cotangents(shared.u)
            cotangents[i] = storage.strided_view(function.cotangent(i, buffer), out.shape, strides)
            try:
                g = function.pull(cotangents)
            except Exception as error:
                detail = f"The backward pass raises when the incoming gradient of {out.name} is {name}: {error}"
                return Failure(function.inputs[0].name, "layout", detail.rstrip("."), output=out.name)
            place = _worst_difference(function, shared, g, expected)
            if place is not None:
                slot = slot_at(function.inputs, place)
                return Failure(
                    slot.name,
                    "layout",
                    f"The gradient changes when the incoming gradient is {name}. Make it contiguous first",
                    **entry(function, place),
                    output=out.name,
                    analytic=float(g[place]),
                    numerical=float(expected[place]),
                )
    return None


def _worst_difference(
    function: FlatFunction, shared: SharedGradients, g: np.ndarray, expected: np.ndarray
) -> int | None:
    """Where two gradients differ most, if by more than a different order of summation explains."""
    usable = np.isfinite(expected) & np.isfinite(shared.g)
    difference = np.where(usable, np.nan_to_num(np.abs(g - expected), nan=np.inf, posinf=np.inf), 0.0)
    for slot in function.inputs:
        size = max(norm(a[slot.span][usable[slot.span]]) for a in (expected, shared.g))
        # Equal terms, as a broadcast cotangent gives, round the same way, so a long narrow sum can be far off.
        tolerance = max(2 * np.sqrt(function.eps), _LEAST_LAYOUT_ERROR, NOISE_MARGIN * shared.noise(slot))
        is_gross = norm(difference[slot.span]) > _GROSS_LAYOUT_ERROR * size
        unit = min(_natural_slope(function, slot), 1.0) if is_gross else 1.0
        visible = difference[slot.span].max(initial=0.0) > _VISIBLE_ULPS * min(function.eps, SINGLE_EPS) * unit
        if visible and norm(difference[slot.span]) > tolerance * size:
            return slot.span.start + int(difference[slot.span].argmax())
    return None


def _natural_slope(function: FlatFunction, slot: Slot) -> float:
    """The size of a gradient in which nothing cancels. It is far under 1 for a mean, or for small outputs."""
    outputs = np.abs(function.y[np.isfinite(function.y)]).sum()
    x = function.x[slot.span]
    return float(outputs / (np.abs(x[np.isfinite(x)]).sum() or 1.0))
