"""Other dense layouts of an array, in which a kernel that ignores strides reads the wrong elements."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ..._frameworks import framework_of, part

RANDOM_KERNEL = "Other layouts were not tried, since torch's random numbers follow the layout."
_STRIDES = "Heed its strides, make it contiguous first, or refuse it"
_OFFSET = "a view into a larger buffer. Look for an ignored offset, or a load without a mask"


class Layout(NamedTuple):
    """The same values elsewhere in memory. `words` complete "when x is …", and give advice."""

    words: str
    array: Any


def other_layouts(x: Any) -> Iterator[Layout]:
    """None has gaps, so a kernel that takes it for contiguous stays inside its memory."""
    storage = part(framework_of(x).name, "autodiff").STORAGE
    if (padded := storage.padded(x)) is not None:
        yield Layout(_OFFSET, padded)
    long_axes = sum(length > 1 for length in x.shape)
    if not storage.mutable or long_axes < 2 or 0 in x.shape:
        return
    axes = list(range(len(x.shape)))
    orders = {"transposed in memory": axes[::-1]}
    if long_axes > 2:  # many kernels ask only for a last axis of stride 1
        orders["transposed in memory, but for its last axis"] = [*axes[-2::-1], axes[-1]]
    if not storage.is_contiguous(x):
        orders["contiguous"] = axes
    for words, order in orders.items():
        yield Layout(f"{words}. {_STRIDES}", storage.laid_out(x, order))
