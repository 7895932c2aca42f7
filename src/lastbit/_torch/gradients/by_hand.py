"""`ExactGradients.all_reduce`."""

from collections.abc import Sequence

import torch

from ..distributed.link import Link
from . import exchange
from .accumulator import Accumulator
from .tensors import local, plain_work


def settings(accumulators: Sequence[Accumulator], op: str) -> str:
    is_any = any(each.split == "any" for each in accumulators)
    return f"op={op!r}" + " with split='any'" * is_any


def describe(accumulators: Sequence[Accumulator], op: str) -> list[str]:
    """All on which the ranks must agree."""
    devices: dict[torch.device, int] = {}
    lines = [settings(accumulators, op)]
    for each in accumulators:
        own = local(each.parameter)
        layout = f" with its axes stored in the order {each.order}" if each.order else ""
        place = f" on its device {turn + 1}" if (turn := devices.setdefault(own.device, len(devices))) else ""
        lines.append(f"{each.name} as {each.dtype} of shape {tuple(own.shape)}{layout}{place}")
    return lines


def all_reduce(accumulators: Sequence[Accumulator], op: str, group: "torch.distributed.ProcessGroup | None") -> None:
    link = Link(group, accumulators[0].parameter.device)
    description = describe(accumulators, op)
    with plain_work():
        vectors = [None if each.held is None else each.vector() for each in accumulators]
        sums = [None if x is None else each.take(x) for each, x in zip(accumulators, vectors, strict=True)]
        try:
            agreement = exchange.agree(link, description, sums)
        except (RuntimeError, ValueError):
            for each, own, vector in zip(accumulators, sums, vectors, strict=True):
                if own and vector is not None:
                    each.put_back(own, vector)
            raise
    for number, each in enumerate(accumulators):
        if agreement.present[number] and vectors[number] is None:
            each.parameter.grad = torch.zeros_like(each.parameter, dtype=each.dtype)
            vectors[number] = each.vector()
    with plain_work():
        exchange.all_reduce(link, agreement, accumulators, sums, vectors, link.ranks if op == "mean" else 1)
        for each, vector in zip(accumulators, vectors, strict=True):
            each.forget()
            if vector is not None:
                each.show(vector)
