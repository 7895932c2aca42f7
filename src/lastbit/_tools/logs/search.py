"""Looks up one array of keys in another."""

import numpy as np


def is_among(keys: np.ndarray, others: np.ndarray) -> np.ndarray:
    order = np.argsort(keys)  # a search for sorted keys stays in the cache
    ordered, others = keys[order], np.sort(others)
    found = np.zeros(len(keys), bool)
    if len(others):
        found[order] = others[np.minimum(others.searchsorted(ordered), len(others) - 1)] == ordered
    return found


def match(first: np.ndarray, second: np.ndarray, only_once: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """The places of equal keys: the nth in one array with the nth in the other, or only the first with the first."""
    if not (len(first) and len(second)):
        return np.zeros(0, np.int32), np.zeros(0, np.int32)
    order, other_order = (np.argsort(keys, kind="stable").astype(np.int32) for keys in (first, second))
    first, second = first[order], second[other_order]
    earlier = np.arange(len(first), dtype=np.int32) - first.searchsorted(first).astype(np.int32)
    places = second.searchsorted(first).astype(np.int32) + earlier
    found = (places < len(second)) & (second[np.minimum(places, len(second) - 1)] == first)
    if only_once:
        found &= earlier == 0
    by_first = np.argsort(order[found])
    return order[found][by_first], other_order[places[found]][by_first]
