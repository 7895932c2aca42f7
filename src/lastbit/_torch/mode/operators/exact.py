"""Operators that move, compare or choose values, or whose one operation has an exact result. Views need no entry."""

from typing import Any

from torch import Tensor

from .. import compat
from ..compat import Operator
from ..table import enter, exact
from . import narrowing
from .common import composite, positive_zeros
from .narrowing import converting

# Memory and constants
exact(
    "empty empty_like empty_strided empty_permuted new_empty new_empty_strided zeros zeros_like new_zeros ones "
    "ones_like new_ones eye zero_ _efficientzerotensor "
    "_new_zeros_with_same_feature_meta clone _unsafe_view _reshape_copy lift_fresh_copy "
    "_local_scalar_dense _pin_memory is_pinned record_stream is_same_size is_set_to _has_same_storage_numel "
    "_assert_async _assert_tensor_metadata set_ resize_ resize_as_"
)
converting("full full_like new_full scalar_tensor fill", narrowing.written)
exact("_cudnn_rnn_flatten_weight")  # which only copies a recurrent layer's weights into one buffer
# Rearranging
exact(
    "unsafe_split unsafe_split_with_sizes repeat roll flip rot90 tril triu diag_embed block_diag reflection_pad1d "
    "reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d pixel_shuffle "
    "pixel_unshuffle channel_shuffle im2col _pack_padded_sequence complex _conj_physical conj_physical slice_backward "
    "select_backward diagonal_backward"
)
converting("cat stack _chunk_cat", narrowing.of_out)
converting("constant_pad_nd as_strided_scatter slice_scatter select_scatter diagonal_scatter", narrowing.written)
# Choosing
exact(
    "index _unsafe_index index_select gather take embedding masked_select masked_scatter masked_scatter_backward "
    "nonzero nonzero_static argmax argmin cummax cummin max_pool2d_with_indices max_pool3d_with_indices "
    "adaptive_max_pool2d adaptive_max_pool3d"
)
converting("masked_fill index_fill scatter.value nan_to_num", narrowing.written)
converting("where", narrowing.common)
# Comparing
exact("isnan isinf isposinf isneginf all any count_nonzero logical_not heaviside")
converting("eq ne lt le gt ge equal isin logical_and logical_or logical_xor searchsorted bucketize", narrowing.common)
# Signs, whole parts and neighbours
exact("round.default neg sign signbit floor ceil trunc frac frexp")
converting("copysign", narrowing.of_out)
converting("nextafter", narrowing.common)
# A gradient scaler's one multiplication, and its count
exact("_amp_foreach_non_finite_check_and_unscale_ _amp_update_scale_")
# lastbit's own operations
exact("lastbit::apply")

composite("allclose _unsafe_masked_index _unsafe_masked_index_put_accumulate")


@enter(
    "clamp clamp_min clamp_max maximum minimum fmax fmin amax amin aminmax max min",
    "formula",
    takes_operator=True,
    every_form=True,
)
def _extreme(operator: Operator, *args: Any, **kwargs: Any) -> Any:
    """torch's result, but +0 for either zero."""
    if narrowing.exceed_float32(args):
        destination = narrowing.written(args, kwargs) if compat.schema(operator).is_mutable else None
        if {destination, narrowing.common(args, kwargs)} & narrowing.NARROW:
            args = tuple(map(narrowing.to_float32, args))
    results = operator(*args, **kwargs)
    return positive_zeros(results) if isinstance(results, Tensor) else tuple(map(positive_zeros, results))
