"""Puts a table in the place of a function of one 16-bit input, and of as much of the formula around it as it can."""

from typing import NamedTuple

from .graph import BOOL, FLOAT32, NARROW, REDUCTIONS, Graph, Node, working


class Table(NamedTuple):
    """A graph of one output, to be found for each of the 65,536 codes of one input. It reads no other."""

    input: int
    graph: Graph


def with_tables(graph: Graph) -> tuple[Graph, list[Table]]:
    """The same results, from a graph that looks some of its values up."""
    reads: list[frozenset[int]] = []  # the inputs that each node is made from, and -1 for a reduction
    costly: list[bool] = []
    for node in graph.nodes:
        own = {node.detail} if node.step == "input" else {-1} if node.step in REDUCTIONS else set()
        reads.append(frozenset(own).union(*(reads[n] for n in node.operands)))  # type: ignore[arg-type]
        costly.append((node.step == "function" and node.detail != "sqrt") or any(costly[n] for n in node.operands))

    def suits(number: int) -> bool:
        dtype = graph.nodes[number].dtype
        one_input = len(reads[number]) == 1 and -1 not in reads[number]
        narrow = one_input and graph.inputs[min(reads[number])] in NARROW
        return narrow and costly[number] and dtype != BOOL and working(dtype) == FLOAT32

    nodes, tables = list(graph.nodes), list[Table]()
    wanted = set(graph.outputs)
    for number in reversed(range(len(nodes))):
        if number in wanted and suits(number):
            [source] = reads[number]
            nodes[number] = Node("lookup", nodes[number].dtype, detail=(source, len(tables)))
            tables.append(Table(source, graph._replace(outputs=(number,)).pruned()))
        elif number in wanted:
            wanted.update(nodes[number].operands)
    return graph._replace(nodes=tuple(nodes)).pruned(), tables
