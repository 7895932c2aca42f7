"""The exact sum of one parameter's terms.

A product's operands are an exact form of it that costs no arithmetic. So they are held for as long as memory allows,
and then one correctly rounded product serves all the micro-batches. All else is added to `Sums` of float64.
"""

import mmap
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from ...._frameworks.torch import access, dispatch
from ..sums import Sums
from .parts import Part, Region
from .pieces import pieces_of
from .terms import Product, scattering

# Bytes for each weight: all that the totals of one model may take together, and what `Sums` of float64 take.
_ALLOWED = 26
_SUMS = 16
# About the most results of a product that are worked out at a time, exactly or rounded.
_EXACT_BLOCK = 1 << 20
_ROUNDED_BLOCK = 1 << 22
_LEAST_MAPPED = 1 << 17  # bytes


class Budget:
    """The memory that some totals share. A narrow layer's operands are large for its size, and a wide one's small."""

    def __init__(self) -> None:
        self.weights = 0
        self.taken = 0  # bytes
        self._lock = threading.RLock()

    @property
    def is_exceeded(self) -> bool:
        return self.taken > _ALLOWED * self.weights

    def change(self, weights: int, taken: int) -> None:
        with self._lock:
            self.weights += weights
            self.taken += taken


class Total:
    """A vector of exact sums, in the order of a parameter's memory. Use it only inside `plain_work`."""

    def __init__(self, size: int, device: torch.device, budget: Budget, sums: Sums | None = None) -> None:
        self._size = size
        self._device = device
        self._budget = budget
        self._sums = sums
        self._products: dict[Region, list[Product]] = defaultdict(list)
        self._scatters: list[Part] = []
        self._held = 0  # bytes
        self._taken = 0  # of the budget
        self._is_changing = False
        self._was_rounded = False
        budget.change(size, 0)
        self._account()

    def __del__(self) -> None:
        self._budget.change(-self._size, -self._taken)

    def _account(self) -> None:
        taken = self._held + (self._sums.nbytes if self._sums else 0)
        self._budget.change(0, taken - self._taken)
        self._taken = taken

    def add(self, part: Part) -> None:
        if 0 in part.region.shape:
            return
        if part.product:
            self._products[part.region].append(Product(*map(self._hold, part.product)))
        elif part.rows is not None and isinstance(part.source, Tensor):
            self._scatters.append(part._replace(source=self._hold(part.source)))
        else:
            self._add_exactly(part)
        self._account()
        if self._budget.is_exceeded and self._held > (_ALLOWED - _SUMS) * self._size:
            self.sums()

    def _hold(self, x: Tensor) -> Tensor:
        """A copy, since its owner may write to it."""
        self._held += x.nbytes
        return _room_for(x).copy_(access.readable(x))

    def sums(self) -> Sums:
        """All of it."""
        self._check_whole()
        self._is_changing = True
        sums = self._own_sums()
        while self._products:
            region, held = self._products.popitem()
            for product, block in _blocks(held, region, _EXACT_BLOCK):
                self._add_exactly(Part(product, (), block))
        while self._scatters:
            self._add_exactly(self._scatters.pop())
        self._held = 0
        self._is_changing = False
        self._account()
        return sums

    def _check_whole(self) -> None:
        if self._is_changing:
            raise RuntimeError("an interrupt or an error cut short the sum of a gradient; clear .grad, and start again")

    def _own_sums(self) -> Sums:
        self._sums = self._sums or Sums(torch.zeros(self._size, dtype=torch.float64, device=self._device))
        return self._sums

    def _add_exactly(self, part: Part) -> None:
        source, steps, region, rows = part
        if rows is not None:
            rows, among_them = rows.unique(return_inverse=True)
            steps = [*steps, scattering(among_them, len(rows))]
            rows = rows.to(self._device)
        pieces = (piece.to(self._device).reshape(-1).contiguous() for piece in pieces_of(source, steps))
        self._own_sums().add_at(region.places(self._device, rows), pieces)

    def round_into(self, out: Tensor) -> None:
        """Write each sum, rounded once, into a vector."""
        self._check_whole()
        if self._was_rounded or not self._can_multiply_at_once():  # or each read would repeat all the earlier work
            self.sums().round_into(out, 1)
        else:
            self._multiply_into(out)
        self._was_rounded = True

    def _multiply_into(self, out: Tensor) -> None:
        if sum(region.view().numel() for region in self._products) < self._size:
            out.zero_()
        for region, held in self._products.items():
            for product, block in _blocks(held, region, _ROUNDED_BLOCK):
                block.of(out).copy_(dispatch.run(product.operation(out.dtype), product))
        if self._scatters:
            self._round_scattered_rows(out)
        out.add_(0)  # which turns −0 into +0

    def _can_multiply_at_once(self) -> bool:
        """Whether no element takes in more than one region's products, apart from the rows that scatters add to."""
        if self._sums:
            return False
        if self._scatters:
            return len({*self._products, *(part.region for part in self._scatters)}) == 1
        regions = sorted(self._products, key=lambda region: region.offset)
        return all(first.end <= second.offset for first, second in pairwise(regions))

    def _round_scattered_rows(self, out: Tensor) -> None:
        """An embedding touches few of its rows. If it is tied, only those need their products worked out exactly."""
        region = self._scatters[0].region
        every_row = [part.rows for part in self._scatters if part.rows is not None]
        touched = torch.cat(every_row).unique()
        values = out.new_empty(len(touched), region.shape[1])
        compact = Region.like(values)
        total = Total(values.numel(), self._device, Budget())
        for part, rows in zip(self._scatters, every_row, strict=True):
            total._scatters.append(part._replace(region=compact, rows=torch.searchsorted(touched, rows)))
        for x, y in self._products.get(region, ()):
            total._products[compact].append(Product(x[:, touched.to(x.device)], y))
        if values.numel():
            total.sums().round_into(values.view(-1), 1)
        region.of(out)[touched.to(out.device)] = values


def _room_for(x: Tensor) -> Tensor:
    """On the host, pages of its own. `malloc` would keep them after use, in pieces too small for the sums."""
    if not x.is_cpu or x.nbytes < _LEAST_MAPPED:
        return x.new_empty(x.shape)
    return torch.frombuffer(mmap.mmap(-1, x.nbytes, access=mmap.ACCESS_COPY), dtype=x.dtype).view(x.shape)


def _blocks(held: Sequence[Product], region: Region, size: int) -> Iterator[tuple[Product, Region]]:
    """The sum of some products as one, for about `size` of its results at a time."""
    y = torch.cat([y for _, y in held], -2)
    view = region.view()
    count = view.shape[-2]
    step = max(size * count // view.numel(), 1)
    for start in range(0, count, step):
        rows = slice(start, start + step)
        yield Product(torch.cat([x[..., rows] for x, _ in held], -2), y), Region.like(view[..., rows, :])
