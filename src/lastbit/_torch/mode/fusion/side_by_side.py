"""An element-wise formula whose terms lie side by side in a few matrices, as a recurrent cell's gates do.

On a CPU its kernel reads and writes them where they lie. To cut and join them would take longer than the kernel.
"""

from collections.abc import Callable, Hashable, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ...._arithmetic.formulas.terms import Term
from ...._arithmetic.formulas.walks import Axis, Layout, Walk
from ...._frameworks.torch import access, gpu_queue
from ...._frameworks.torch.plans import Plans
from .formula import Formula

if TYPE_CHECKING:
    from ...._engines.cpu.formulas.launch import Launch

T = TypeVar("T")
Matrices = Sequence[Tensor | None]

_CPU = torch.device("cpu")


class _Plan(NamedTuple):
    """
    Attributes:
        outputs: The shape and the dtype of each, or None.
        places: For each term that is read or written, its matrix's number among those that exist, and its offset.
    """

    launch: "Launch"
    extents: list[int]
    outputs: list[tuple[tuple[int, int], torch.dtype] | None]
    places: list[tuple[int, int]]

    def new_outputs(self) -> list[Tensor | None]:
        return [each and torch.empty(each[0], dtype=each[1], device=_CPU) for each in self.outputs]


def _groups(items: Sequence[T | None]) -> list[list[T]]:
    """A None ends each."""
    groups: list[list[T]] = [[]]
    for x in items:
        if x is None:
            groups.append([])
        else:
            groups[-1].append(x)
    return groups[:-1]


class SideBySide:
    """The function takes some options, and then a list of terms for each matrix. It returns such lists too.

    An empty list stands for a matrix that is None. All matrices have the same rows, and none is empty.
    """

    def __init__(self, function: Callable[..., Sequence[Sequence[Term]]]) -> None:
        def flat(options: tuple[Hashable, ...], counts: tuple[int, ...], *terms: Term) -> list[Term | None]:
            rest = iter(terms)
            results = function(*options, *[list(islice(rest, count)) for count in counts])
            return [x for group in results for x in (*group, None)]

        self._formula = Formula(flat)
        self._plans: Plans[_Plan | None] = Plans()

    def __call__(self, options: tuple[Hashable, ...], width: int, matrices: Matrices) -> list[Any]:
        """With the dispatch modes off. Each term has `width` columns."""
        given = [x for x in matrices if x is not None]
        if given[0].is_cpu and not gpu_queue.available("cpu"):
            key = options, width, *[x if x is None else (x.dtype, x.shape, x.stride(), x.is_cpu) for x in matrices]
            if key not in self._plans:
                self._plans.keep(key, self._plan(options, width, matrices))
            if (plan := self._plans.get(key)) and (starts := access.addresses(given, plan.extents)):
                outputs = plan.new_outputs()
                starts += [x.data_ptr() for x in outputs if x is not None]
                doubts = plan.launch([starts[number] + offset for number, offset in plan.places], ())
                if doubts is not None and not doubts:
                    return outputs
        results = self._formula(*self._arguments(options, width, matrices))
        return [torch.cat(group, 1) if group else None for group in _groups(results)]

    @staticmethod
    def _arguments(options: tuple[Hashable, ...], width: int, matrices: Matrices) -> list[Any]:
        parts = [() if x is None else x.split(width, 1) for x in matrices]
        return [options, tuple(map(len, parts)), *(x for each in parts for x in each)]

    def _plan(self, options: tuple[Hashable, ...], width: int, matrices: Matrices) -> _Plan | None:
        from ...._engines.cpu.formulas.launch import Launch

        given = [x for x in matrices if x is not None]
        graph, present = self._formula.traced(self._arguments(options, width, matrices))
        if not graph.compiles or not all(x.is_cpu and x.stride(1) <= 1 for x in given):
            return None
        rows = len(given[0])
        dtypes = iter(getattr(torch, graph.nodes[n].dtype) for n in graph.outputs)
        groups = _groups([next(dtypes) if flag else None for flag in present])
        outputs = [((rows, width * len(group)), group[0]) if group else None for group in groups]

        every = given + [torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in filter(None, outputs)]
        terms = [(number, x, column) for number, x in enumerate(every) for column in range(0, x.shape[1], width)]
        places = [(number, column * x.stride(1) * x.itemsize) for number, x, column in terms]
        numbering = Layout((rows, width), (width, 1))
        strides = [*(x.stride() for _, x, _ in terms), numbering.strides]
        axes = [Axis(numbering.shape[axis], False, tuple(own[axis] for own in strides)) for axis in (0, 1)]
        launch = Launch(graph, Walk(numbering.shape, (0, 1), axes, [], numbering))
        return _Plan(launch, [access.extent(x) for x in given], outputs, places)
