"""Sliding windows over the last axes of a tensor, for convolution and pooling."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from types import EllipsisType
from typing import NamedTuple

import torch
from torch import Tensor


def on_last_axes(x: Tensor, places: Iterable[int | slice]) -> Tensor:
    """A view, with an index for each of the last axes."""
    index: tuple[EllipsisType | int | slice, ...] = ..., *places
    return x[index]


class Tap(NamedTuple):
    """Along one axis: a place in the kernel, and the windows that have a phase's positions at that place."""

    place: int
    windows: slice


class Phase(NamedTuple):
    """Positions that lie a stride apart, and so have the same taps. Each field has an entry for each spatial axis."""

    positions: tuple[slice, ...]
    taps: tuple[list[Tap], ...]


class Windows(NamedTuple):
    """Each field has an entry for each spatial axis. The padding is that before the first element."""

    lengths: Sequence[int]
    counts: Sequence[int]
    kernel: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]

    @classmethod
    def over(
        cls,
        lengths: Sequence[int],
        kernel: Sequence[int],
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
        ceil: bool = False,
    ) -> "Windows":
        """As many as fit. With `ceil`, a last one that only starts inside counts too."""
        counts = []
        for n, k, s, p, d in zip(lengths, kernel, stride, padding, dilation, strict=True):
            if min(k, s, d) < 1 or p < 0:
                raise ValueError("a kernel, stride, dilation or padding is out of range")
            count = (n + 2 * p - d * (k - 1) - 1 + (s - 1) * ceil) // s + 1
            counts.append(count - (ceil and (count - 1) * s >= n + p))
        if min(counts) < 1:
            raise ValueError(f"a kernel of {kernel} does not fit in {lengths}")
        return cls._make(map(tuple, (lengths, counts, kernel, stride, padding, dilation)))

    def _padded_lengths(self) -> list[int]:
        return [max(n + p, (c - 1) * s + d * (k - 1) + 1) for n, c, k, s, p, d in zip(*self, strict=True)]

    def _view(self, padded: Tensor) -> Tensor:
        rank = len(self.kernel)
        lead = padded.stride()[:-rank]
        steps = padded.stride()[-rank:]
        strides = [
            step * factor for each in (self.dilation, self.stride) for step, factor in zip(steps, each, strict=True)
        ]
        return padded.as_strided([*padded.shape[:-rank], *self.kernel, *self.counts], [*lead, *strides])

    def of(self, x: Tensor) -> Tensor:
        """Each window's elements, with zeros for padding: the leading axes, the kernel's, and then the windows'."""
        pads = [
            (p, total - n - p) for n, p, total in zip(self.lengths, self.padding, self._padded_lengths(), strict=True)
        ]
        flat = [pad for pair in reversed(pads) for pad in pair]
        return self._view(torch.constant_pad_nd(x, flat) if any(flat) else x)

    def _margins(self) -> list[tuple[int, int]]:
        """How many more windows it would take, before and after, for each position to be at each of its taps."""
        return [
            (max(-((p - d * (k - 1)) // s), 0), max((n - 1 + p) // s + 1 - c, 0))
            for n, c, k, s, p, d in zip(*self, strict=True)
        ]

    def with_margins(self, values: Tensor) -> Tensor:
        """A value for each window, with zeros for those that `phases` counts beyond the ends."""
        flat = [margin for pair in reversed(self._margins()) for margin in pair]
        return torch.constant_pad_nd(values, flat) if any(flat) else values

    def phases(self) -> Iterator[Phase]:
        def along_axis(axis: int) -> Iterator[tuple[slice, list[Tap]]]:
            stride = self.stride[axis]
            length = self.lengths[axis]
            margin, _ = self._margins()[axis]
            for first in range(min(stride, length)):
                count = len(range(first, length, stride))
                taps = []
                for place in range(self.kernel[axis]):
                    window, rest = divmod(first + self.padding[axis] - place * self.dilation[axis], stride)
                    if not rest:
                        taps.append(Tap(place, slice(margin + window, margin + window + count)))
                yield slice(first, None, stride), taps

        for axes in product(*map(along_axis, range(len(self.kernel)))):
            yield Phase(*zip(*axes, strict=True))

    def add_up(self, elements: Tensor) -> Tensor:
        """The reverse of `of`: each position gets the sum of its elements, in the kernel's order."""
        rank = len(self.kernel)
        padded = elements.new_zeros([*elements.shape[: -2 * rank], *self._padded_lengths()])
        places = self._view(padded)
        if all(s > d * (k - 1) for k, s, d in zip(self.kernel, self.stride, self.dilation, strict=True)):
            places.add_(elements)
        else:
            for offset in product(*map(range, self.kernel)):
                index: list[int | slice] = [*offset, *[slice(None)] * rank]
                on_last_axes(places, index).add_(on_last_axes(elements, index))
        return on_last_axes(padded, (slice(p, p + n) for p, n in zip(self.padding, self.lengths, strict=True)))
