"""Judges the weights that the terms of a step's loss got, over all its micro-batches."""

from collections.abc import Sequence
from typing import NamedTuple

import torch


class Part(NamedTuple):
    """One sum in a micro-batch's loss.

    Attributes:
        weight: The gradient that each of its terms got.
        labels: How many terms it has, if they were weighted as though the step had one for each example.
        is_diluted: Whether it is no mean, but was divided by the number of micro-batches as though it were.
        other: If it is no sum at all, the name of the function that made one number of many.
    """

    weight: float
    labels: float | None = None
    is_diluted: bool = False
    other: str | None = None


def correction(micro_batches: Sequence[Sequence[Part]], examples: int) -> float:
    """What the gradients of a whole step must still be multiplied by. It raises if they depend on the split."""
    way_out = 'divide a sum by a count for the whole step, such as num_items_in_batch; or pass split="fixed"'
    if not all(micro_batches):
        raise ValueError(f"the loss ends in no sum or mean of torch's, so it may depend on the split; {way_out}")
    every_part = [part for parts in micro_batches for part in parts]
    if other := next((part.other for part in every_part if part.other), None):
        raise ValueError(
            f"a term of the loss ends in no sum or mean but in {other}, which takes in a whole micro-batch, so it "
            f"depends on the split; {way_out}"
        )
    of_a_mean = torch.tensor(1 / examples, dtype=torch.float32).item()  # as in `losses.sum() / len(losses)`
    if any(part.is_diluted and part.weight != of_a_mean for part in every_part):
        raise ValueError(
            f"the loss is a sum that is averaged over the micro-batches, so it depends on the split; {way_out}"
        )
    weights = list(dict.fromkeys(tuple(part.weight for part in parts) for parts in micro_batches))
    if weights[1:]:
        raise ValueError(
            f"the loss gives its terms the weights {weights[0]} in one micro-batch and {weights[1]} in another, as a "
            f"mean of the micro-batches' means does, so it depends on the split; {way_out}"
        )
    counts = {
        examples if parts[0].labels is None else sum(part.labels or 0 for part in parts)
        for parts in zip(*micro_batches, strict=True)
    }
    if len(counts) > 1:
        raise ValueError(f"the loss adds a mean over labels to another term, so it depends on the split; {way_out}")
    return examples / (counts.pop() or examples)
