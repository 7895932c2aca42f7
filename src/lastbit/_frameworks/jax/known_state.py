"""Which of an optax transformation's state bears 16 bits: rounding it at random leaves the steps right on average.

Averages and sums of gradients, or of their squares, do. What is not listed here keeps float32: a state that is
subtracted from a close one, a running maximum of one, a copy of the weights, or anything that optax did not write.
"""

from collections.abc import Callable
from typing import Any

import jax

from .optax_compat import is_optaxs, own_stages

_MOMENTS = "ScaleByAdamState.mu", "ScaleByAdamState.nu"
# For each of optax's stages, these fields of its state.
_BEARS_16_BITS = {
    "ema": ("EmaState.ema",),
    "scale_by_adadelta": ("ScaleByAdaDeltaState.e_g", "ScaleByAdaDeltaState.e_x"),
    "scale_by_adam": _MOMENTS,
    "scale_by_adamax": _MOMENTS,
    "scale_by_adopt": _MOMENTS,
    "scale_by_factored_rms": ("FactoredState.v_row", "FactoredState.v_col", "FactoredState.v"),
    "scale_by_lion": ("ScaleByLionState.mu",),
    "scale_by_muon": ("MuonState.mu",),
    "scale_by_novograd": ("ScaleByNovogradState.mu",),
    "scale_by_radam": _MOMENTS,
    "scale_by_rms": ("ScaleByRmsState.nu", "ScaleByRmsWithCountState.nu"),
    "scale_by_rprop": ("ScaleByRpropState.step_sizes", "ScaleByRpropState.prev_updates"),
    "scale_by_rss": ("ScaleByRssState.sum_of_squares",),
    "scale_by_yogi": _MOMENTS,
    "trace": ("TraceState.trace",),
}


def narrow_known(transformation: Any, state: Any, narrow: Callable[[Any], Any]) -> Any:
    """The transformation's state, with `narrow` applied to each leaf that is known to bear it."""
    fields = {field for stage in own_stages(transformation) for field in _BEARS_16_BITS.get(stage, ())}

    def visit(node: Any) -> Any:
        if not (isinstance(node, tuple) and is_optaxs(type(node))):
            return node
        parts = {}
        for name, part in node._asdict().items():  # type: ignore[attr-defined]
            known = f"{type(node).__name__}.{name}" in fields
            parts[name] = jax.tree.map(narrow, part) if known else visit_each(part)
        return type(node)(**parts)

    def visit_each(tree: Any) -> Any:
        return jax.tree.map(visit, tree, is_leaf=lambda x: hasattr(x, "_asdict"))

    return visit_each(state)
