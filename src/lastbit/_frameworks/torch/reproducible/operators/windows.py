"""Sliding windows over the last axes of a tensor, for convolution and pooling."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor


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
        return cls(lengths, counts, kernel, stride, padding, dilation)

    def _padded_lengths(self) -> list[int]:
        return [max(n + p, (c - 1) * s + d * (k - 1) + 1) for n, c, k, s, p, d in zip(*self, strict=True)]

    def _view(self, padded: Tensor) -> Tensor:
        rank = len(self.kernel)
        lead, steps = padded.stride()[:-rank], padded.stride()[-rank:]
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

    def add_up(self, elements: Tensor) -> Tensor:
        """The reverse of `of`: each position gets the sum of its elements, in the kernel's order."""
        rank = len(self.kernel)
        padded = elements.new_zeros([*elements.shape[: -2 * rank], *self._padded_lengths()])
        places = self._view(padded)
        if all(s > d * (k - 1) for k, s, d in zip(self.kernel, self.stride, self.dilation, strict=True)):
            places.add_(elements)
        else:
            for offset in product(*map(range, self.kernel)):
                index = ..., *offset, *[slice(None)] * rank
                places[index].add_(elements[index])
        return padded[(..., *(slice(p, p + n) for p, n in zip(self.padding, self.lengths, strict=True)))]
