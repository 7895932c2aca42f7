"""Runs a graph on CPU tensors of some layouts, and has the evaluator redo the rows that the kernel leaves in doubt."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from ...._arithmetic.formulas.graph import Graph
from ...._arithmetic.formulas.tables import Table, with_tables
from ...._arithmetic.formulas.walks import Layout, Walk, dense, walk
from ...._engines.cpu.formulas.launch import Launch, strided_inputs
from ...._engines.cpu.formulas.loops import CHUNK
from ...._frameworks.torch.memory import maker
from .evaluator import evaluate

_CPU = torch.device("cpu")
_WIDE_GROUP = 32  # channels that fill a vector


@lru_cache(1024)
def _for_the_kernel(graph: Graph) -> tuple[Graph, list[Table]]:
    looking_up, tables = with_tables(graph)
    return looking_up.without_rare(), tables


@lru_cache(64)
def _table(table: Table, numbers: tuple[str, ...]) -> Tensor:
    """Numbers come as their `float.hex`, which tells the two zeros apart."""
    codes = torch.arange(1 << 16, dtype=torch.int32, device=_CPU).to(torch.int16)
    every_value = codes.view(getattr(torch, table.graph.inputs[table.input]))
    return evaluate(table.graph, {table.input: every_value}, [float.fromhex(x) for x in numbers], ())[0].float()


class _TableOf:
    """One of a graph's tables, which depends on any numbers that it uses."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._fixed = None
        if not any(node.step == "number" for node in table.graph.nodes):
            self._fixed = _table(table, ())

    def __call__(self, numbers: Sequence[float]) -> Tensor:
        if self._fixed is not None:
            return self._fixed
        return _table(self._table, tuple(float(x).hex() for x in numbers))


class OnCpu:
    """For tensors that are not empty, and whose memory may be read."""

    def __init__(self, graph: Graph, layouts: Sequence[Layout], summed: tuple[int, ...]) -> None:
        self._graph, self._summed = graph, summed
        self._copies: dict[int, Layout] = {}
        self._walk = self._walk_with_copies(list(layouts))
        self._team_axis = self._spread_over_teams(list(layouts))
        team = 1 if self._team_axis is None else self._walk.shape[self._team_axis]
        looking_up, tables = _for_the_kernel(graph)
        self._tables = [_TableOf(table) for table in tables]
        self._launch = Launch(looking_up, self._walk, team)
        dtypes = (getattr(torch, graph.nodes[n].dtype) for n in graph.outputs)
        self._outputs = [maker(*layout, dtype) for layout, dtype in zip(self._walk.outputs, dtypes, strict=True)]
        # A result in doubt is found again from the inputs.
        never_doubts = not (graph.reduces or any(node.step in ("function", "unless") for node in looking_up.nodes))
        same_dtype = [graph.nodes[n].dtype for n in graph.outputs] == [graph.inputs[0]]
        self.can_overwrite = never_doubts and same_dtype and not self._copies and self._walk.outputs == [layouts[0]]

    def _walk_with_copies(self, layouts: list[Layout]) -> Walk:
        """A strided input is copied into the order of the outputs."""
        found = walk(self._graph, layouts, self._summed)
        while strided := strided_inputs(self._graph, found):
            for n in strided:
                missing = len(found.shape) - len(layouts[n].shape)
                order = [axis - missing for axis in found.order if axis >= missing]
                layouts[n] = self._copies[n] = dense(layouts[n].shape, order)
            found = walk(self._graph, layouts, self._summed, found.order)
        return found

    def _spread_over_teams(self, layouts: list[Layout]) -> int | None:
        """A group of channels in a channels-last image would fill few of a vector's lanes. So the walk takes each
        channel as a row, and the kernel joins their sums. Returns the axis within a group, if there is one."""
        shape, order = self._walk.shape, self._walk.order
        axes = [axis - len(shape) for axis in order if shape[axis] > 1]
        if self._copies or len(axes) < 3:
            return None
        *outer, groups, within = axes
        fits = shape[within] < _WIDE_GROUP and shape[groups] * shape[within] <= CHUNK
        if not (fits and within in self._summed and groups not in self._summed and outer[-1] in self._summed):
            return None
        copies = {}
        for n, x in enumerate(layouts):
            lengths = [1] * (len(shape) - len(x.shape)) + list(x.shape)
            if lengths[groups] != lengths[within] and 1 in (lengths[groups], lengths[within]):
                lengths[groups], lengths[within] = shape[groups], shape[within]
                layouts[n] = copies[n] = dense(tuple(lengths), order)
        found = walk(self._graph, layouts, [axis for axis in self._summed if axis != within], order)
        if found.axes[-1].size != shape[groups] * shape[within] or strided_inputs(self._graph, found):
            return None
        self._walk = found
        self._copies = copies
        return within

    def _one_of_each_team(self, outputs: list[Tensor], axis: int) -> list[Tensor]:
        by_element = self._graph.by_element()
        pairs = zip(self._graph.outputs, outputs, strict=True)
        return [x if by_element[n] else x.narrow(axis, 0, 1).clone() for n, x in pairs]

    def __call__(self, tensors: list[Tensor], numbers: Sequence[float]) -> list[Tensor]:
        for n, (shape, strides) in self._copies.items():
            tensors[n] = tensors[n].new_empty_strided(shape, strides).copy_(tensors[n])
        outputs = [make() for make in self._outputs]
        arrays = tensors + outputs
        for table in self._tables:
            arrays.append(table(numbers))
        doubts = self._launch(map(Tensor.data_ptr, arrays), numbers)
        if doubts is None:
            del outputs
            return evaluate(self._graph, dict(enumerate(tensors)), numbers, self._summed)
        if self._team_axis is not None:
            outputs = self._one_of_each_team(outputs, self._team_axis)
        if doubts:
            self._redo(sorted(set(doubts)), tensors, numbers, outputs)
        return outputs

    def overwrite(self, tensors: list[Tensor], numbers: Sequence[float]) -> list[Tensor]:
        """Put the one output in the place of the first input, which no other may overlap."""
        arrays = [*tensors, tensors[0], *[table(numbers) for table in self._tables]]
        self._launch(map(Tensor.data_ptr, arrays), numbers)
        return tensors[:1]

    def _redo(self, rows: list[int], tensors: list[Tensor], numbers: Sequence[float], outputs: list[Tensor]) -> None:
        shape, layout = self._walk.shape, self._walk.rows
        kept = [axis for axis in range(-len(shape), 0) if axis not in self._summed]
        places = [[row // layout.strides[axis] % shape[axis] for row in rows] for axis in kept]
        index = tuple(torch.tensor([[0] * len(rows), *places], device=_CPU))

        def rows_first(x: Tensor) -> Tensor:
            """The first axis stands in for the rows where all the others are summed."""
            return x.permute([*kept, *self._summed]).unsqueeze(0)

        chosen = {n: rows_first(x.expand(shape))[index] for n, x in enumerate(tensors)}
        found = evaluate(self._graph, chosen, numbers, tuple(range(-len(self._summed), 0)))
        for out, values in zip(outputs, found, strict=True):
            rows_first(out)[index] = values
