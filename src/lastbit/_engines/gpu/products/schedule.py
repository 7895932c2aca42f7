"""A product's launches, kept for later calls with the same layouts, since planning takes longer than a small product.

An address in a schedule is an offset from one of four bases, whose number is in its top byte. Other words are smaller.
"""

from typing import NamedTuple

from ..compiler import Device, Kernel, ceiling

BASE_SHIFT = 56
X, Y, OUT, WORKSPACE = (number << BASE_SHIFT for number in range(1, 5))
# Each part of the workspace starts on a line of the GPU's cache.
_LINE = 128


class Launch(NamedTuple):
    kernel: Kernel
    programs: int
    words: tuple[int, ...]


class Schedule:
    def __init__(self, generation: int) -> None:
        self.generation = generation
        self.workspace_bytes = 0
        self.launches: list[Launch] = []

    def scratch(self, size: int) -> int:
        """The address of `size` bytes, which hold anything."""
        start = self.workspace_bytes
        self.workspace_bytes += ceiling(size, _LINE) * _LINE
        return WORKSPACE + start

    def launch(self, kernel: Kernel, programs: int, *words: int) -> None:
        self.launches.append(Launch(kernel, programs, words))

    def run(self, device: Device, x: int, y: int, out: int) -> None:
        """Queue the launches, with these bases."""
        moves = 0, x - X, y - Y, out - OUT, device.scratch(self.workspace_bytes) - WORKSPACE
        for kernel, programs, words in self.launches:
            device.launch(kernel, programs, *[word + moves[word >> BASE_SHIFT] for word in words])
