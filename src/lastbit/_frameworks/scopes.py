"""Finds the results of modules in a flat graph, whose nodes remember the modules that they came from."""

from collections import defaultdict
from typing import NamedTuple

from .layers import Site


class Module(NamedTuple):
    """A module's name and class. `call` tells its calls apart, if the graph does."""

    name: str
    kind: str
    call: str = ""


class Result(NamedTuple):
    """One value of a graph.

    Attributes:
        value: Its name in the graph.
        within: The modules that it is made in, from the outermost.
        uses: The same for each node that reads it. An output of the graph is read in no module.
        alone: What to call it if it is made in no module. None if it is then no layer.
    """

    value: str
    within: tuple[Module, ...]
    uses: list[tuple[Module, ...]]
    alone: Site | None


def sites_of(results: list[Result]) -> dict[str, list[Site]]:
    """The values that leave a module, in their order, each with the modules that return it, from the innermost."""
    leaving: dict[tuple[Module, ...], list[Result]] = defaultdict(list)
    for result in results:
        for depth in reversed(range(1, len(result.within) + 1)):
            if any(use[:depth] != result.within[:depth] for use in result.uses):
                leaving[result.within[:depth]].append(result)
    owners = {within[:depth] for within in leaving for depth in range(len(within))}
    sites = {result.value: [result.alone] if result.alone and not result.within else [] for result in results}
    for within in sorted(leaving, key=len, reverse=True):
        site, found = Site(within[-1].name, within[-1].kind), leaving[within]
        if within in owners:
            found = found[-1:]  # the earlier ones are a cache, or a mask that an optimiser shares between modules
        for place, result in enumerate(found):
            is_another_call = within not in owners and not within[-1].call
            sites[result.value].append(site._replace(part=f"[{place}]") if place and not is_another_call else site)
    return {value: found for value, found in sites.items() if found}
