"""A vector of exact sums, in tensors. `_arithmetic/summation/elementwise_sums.py` describes its parts."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..._arithmetic.formats import FLOATS
from ..._arithmetic.summation.elementwise_sums import SPILLED, Job, limbs_of, low_bits
from ..._frameworks.torch.memory import new_tensor
from ..tensors import FLOAT_NAMES
from . import kernels

LOW_DTYPES = {dtype: getattr(torch, f"int{low_bits(FLOATS[name])}") for dtype, name in FLOAT_NAMES.items()}
LIMB_ROWS = {dtype: 1 + len(limbs_of(FLOATS[name])) for dtype, name in FLOAT_NAMES.items()}


class Spill(NamedTuple):
    """The sums that need more room: their positions, in order, and a column of limbs for each."""

    places: Tensor
    limbs: Tensor

    def between(self, start: int, stop: int) -> "Spill | None":
        first, last = torch.searchsorted(self.places, self.places.new_tensor([start, stop])).tolist()
        return Spill(self.places[first:last] - start, self.limbs[:, first:last]) if first < last else None

    def over(self, older: "Spill | None") -> "Spill":
        """These, in order, and the older ones at any other positions."""
        layers = [older, self] if older else [self]
        places = torch.cat([each.places for each in layers]).unique()
        limbs = self.limbs.new_empty(len(self.limbs), len(places))
        for each in layers:
            limbs.index_copy_(1, torch.searchsorted(places, each.places), each.limbs)
        return Spill(places, limbs)

    @staticmethod
    def of(pieces: Sequence["Sums"]) -> "Spill | None":
        """A copy of those of some vectors that are laid end to end."""
        start = 0
        found = []
        for piece in pieces:
            if piece.spill:
                found.append((piece.spill.places + start, piece.spill.limbs))
            start += piece.size
        return Spill(*(torch.cat(parts, -1) for parts in zip(*found, strict=True))) if found else None


@dataclass(slots=True)
class Sums:
    """`high` holds each sum's nearest value. `low` holds the codes of the rests, and is None if all are zero."""

    high: Tensor
    low: Tensor | None = None
    spill: Spill | None = None

    @staticmethod
    def of_nothing(size: int, dtype: torch.dtype, device: torch.device) -> "Sums":
        """−0, which changes no sum, in no memory. It must be copied before a kernel sees it."""
        return Sums(torch.full((1,), -0.0, dtype=dtype, device=device).expand(size))

    @staticmethod
    def joined(pieces: Sequence["Sums"], with_low: bool = False) -> "Sums":
        """A copy of some vectors, laid end to end."""
        high = torch.cat([piece.high for piece in pieces])
        low = None
        if with_low or any(piece.low is not None for piece in pieces):
            zero = torch.zeros(1, dtype=LOW_DTYPES[high.dtype], device=high.device)
            low = torch.cat([zero.expand(piece.size) if piece.low is None else piece.low for piece in pieces])
        return Sums(high, low, Spill.of(pieces))

    @property
    def size(self) -> int:
        return self.high.numel()

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self.high, self.low, *(self.spill or ())) if part is not None)

    def to(self, device: torch.device) -> "Sums":
        if device == self.high.device:
            return self
        spill = self.spill and Spill(*(part.to(device) for part in self.spill))
        return Sums(self.high.to(device), None if self.low is None else self.low.to(device), spill)

    def between(self, start: int, stop: int) -> "Sums":
        """A view."""
        if stop - start == self.size:
            return self
        low = None if self.low is None else self.low[start:stop]
        return Sums(self.high[start:stop], low, self.spill and self.spill.between(start, stop))

    def add(self, other: "Sums", keep_rest: bool = True) -> int | None:
        """Add a vector of the same size, dtype and device. Without `keep_rest`, only `high` is of use afterwards.

        Returns the checksum of `high`, if that came at no cost.
        """
        low = self.low
        if keep_rest and low is None:
            self.low = new_tensor((self.size,), LOW_DTYPES[self.high.dtype], self.high.device)
        job = Job("add", FLOAT_NAMES[self.high.dtype], other.low is not None)
        places, checksum = kernels.run(job, self.high, low, self.low, other.high, other.low)
        if places is None:
            return checksum
        self.spill = self._settle(places, other, self.high, 1)
        if self.low is not None:
            self.low.index_fill_(0, places, SPILLED)
        return None

    def at(self, places: Tensor) -> "Sums":
        """A copy of those at some positions."""
        low = None if self.low is None else self.low[places]
        spill = None
        if self.spill and low is not None and len(own := (low == SPILLED).nonzero().squeeze(1)):
            spill = Spill(own, self.spill.limbs[:, torch.searchsorted(self.spill.places, places[own])])
        return Sums(self.high[places], low, spill)

    def add_at(self, places: slice | Tensor, terms: Iterable[Tensor]) -> None:
        """Add some vectors to the sums in a range, or at some distinct positions."""
        if self.low is None:
            self.low = torch.zeros_like(self.high, dtype=LOW_DTYPES[self.high.dtype])
        part = self.between(places.start, places.stop) if isinstance(places, slice) else self.at(places)
        for term in terms:
            part.add(Sums(term))
        if isinstance(places, Tensor):
            assert part.low is not None
            self.high[places] = part.high
            self.low[places] = part.low
        if part.spill and part is not self:
            own = part.spill.places
            positions = own + places.start if isinstance(places, slice) else places[own]
            self.spill = Spill(positions, part.spill.limbs).over(self.spill)

    def round_into(self, out: Tensor, divisor: int) -> None:
        """Write each sum over the divisor, rounded once. If `out` is `high`, these sums are of no more use.

        For sums of float64, `out` may be narrower, and its zeros are then all +0.
        """
        if divisor == 1 and out.dtype is self.high.dtype:
            if out is not self.high:
                out.copy_(self.high)
            return
        places, _ = kernels.run(self._job("divide", out), self.high, self.low, out, divisor=divisor)
        if places is not None:
            self._settle(places, None, out, divisor)
        if out.dtype is not self.high.dtype:
            out.add_(0)

    def _job(self, rule: str, out: Tensor, option: bool = False) -> Job:
        narrowed = None if out.dtype is self.high.dtype else FLOAT_NAMES[out.dtype]
        return Job(rule, FLOAT_NAMES[self.high.dtype], option, narrowed)

    def _settle(self, places: Tensor, other: "Sums | None", out: Tensor, divisor: int) -> Spill:
        """Work out some elements in limbs, and write them. They include all that either vector has spilled."""
        if self.spill and len(self.spill.places) == len(places):
            limbs = self.spill.limbs.contiguous()
        else:
            limbs = places.new_zeros(LIMB_ROWS[self.high.dtype], len(places))
            if self.spill:
                limbs.index_copy_(1, torch.searchsorted(places, self.spill.places), self.spill.limbs)
        if other and other.spill:
            columns = torch.searchsorted(places, other.spill.places)
            limbs[0, columns] |= other.spill.limbs[0]
            limbs[1:].index_add_(1, columns, other.spill.limbs[1:])
        parts = [self.high, self.low] + ([other.high, other.low] if other else [None, None])
        terms = [None if part is None else part.index_select(0, places) for part in parts]
        results = out.new_empty(len(places))
        kernels.run(self._job("settle", out, divisor > 1), *terms, limbs, results, divisor=divisor)
        out.index_copy_(0, places, results)
        return Spill(places, limbs)
