"""Operators that move, compare or choose values, or whose one operation has an exact result. Views need no entry."""

from typing import Any

import torch
from torch import Tensor

from ..compat import Operator
from ..table import enter, exact
from .common import composite, positive_zeros

# Memory and constants
exact(
    "empty empty_like empty_strided empty_permuted new_empty new_empty_strided zeros zeros_like new_zeros ones "
    "ones_like new_ones full full_like new_full scalar_tensor eye fill zero_ _efficientzerotensor "
    "_new_zeros_with_same_feature_meta clone _unsafe_view _reshape_copy lift_fresh_copy "
    "_local_scalar_dense _pin_memory is_pinned record_stream is_same_size is_set_to _has_same_storage_numel "
    "_assert_async _assert_tensor_metadata set_ resize_ resize_as_"
)
exact("_cudnn_rnn_flatten_weight")  # which only copies a recurrent layer's weights into one buffer
# Rearranging
exact(
    "as_strided_scatter cat stack _chunk_cat unsafe_split unsafe_split_with_sizes repeat roll flip rot90 tril triu "
    "diag_embed block_diag constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d "
    "replication_pad2d replication_pad3d pixel_shuffle pixel_unshuffle channel_shuffle im2col _pack_padded_sequence "
    "complex _conj_physical conj_physical slice_scatter select_scatter diagonal_scatter slice_backward select_backward "
    "diagonal_backward"
)
# Choosing
exact(
    "index _unsafe_index index_select gather take embedding masked_select masked_fill masked_scatter "
    "masked_scatter_backward index_fill scatter.value where nan_to_num nonzero nonzero_static argmax argmin cummax "
    "cummin max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d"
)
# Comparing
exact(
    "eq ne lt le gt ge equal isnan isinf isposinf isneginf isin all any count_nonzero logical_and logical_or "
    "logical_not logical_xor searchsorted bucketize heaviside"
)
# Signs, whole parts and neighbours
exact("round.default neg sign signbit copysign floor ceil trunc frac frexp nextafter")
# A gradient scaler's one multiplication, and its count
exact("_amp_foreach_non_finite_check_and_unscale_ _amp_update_scale_")
# lastbit's own operations
exact("lastbit::apply")

composite("allclose _unsafe_masked_index _unsafe_masked_index_put_accumulate")


@enter(
    "relu hardtanh clamp clamp_min clamp_max maximum minimum fmax fmin amax amin aminmax max min",
    "formula",
    takes_operator=True,
    every_form=True,
)
def _extreme(operator: Operator, *args: Any, **kwargs: Any) -> Any:
    """torch's result, but +0 for either zero."""
    results = operator(*args, **kwargs)
    return positive_zeros(results) if isinstance(results, Tensor) else tuple(map(positive_zeros, results))


# From float64 to float16, torch rounds by way of float32 on most processors, but not on all.


def _converts_alike(x: Tensor, dtype: torch.dtype | None = None, **_: Any) -> bool:
    return dtype is not torch.float16 or not (isinstance(x, Tensor) and x.dtype is torch.float64)


@enter("_to_copy", "exact", exact_if=_converts_alike)
def _convert(x: Tensor, **options: Any) -> Tensor:
    return torch.ops.aten._to_copy(x.float(), **options)


@enter("copy_", "exact", exact_if=lambda target, x, *_: _converts_alike(x, target.dtype))
def _copy(target: Tensor, x: Tensor, non_blocking: bool = False) -> Tensor:
    return target.copy_(x.float(), non_blocking)
