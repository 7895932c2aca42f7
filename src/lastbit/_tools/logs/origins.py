"""Chooses one rank's first difference, and passes over those that do not matter."""

from .blame import Tracer
from .differences import Differences, Pair
from .endings import beyond_end, made_otherwise
from .keys import Flag
from .last_edits import last_edit
from .reasons import Origin, Reason


def first_origin(differences: Differences) -> tuple[Origin, Pair | None] | None:
    """And the pair from which it was traced, if there is one."""
    tracer = Tracer(differences)
    for pair in differences.in_order():
        if _is_a_tally(differences, tracer, pair) or differences.is_thrown_away(pair):
            continue
        return tracer.origin_of(pair), pair
    a, b = differences.pairing
    found = _in_one_run("ends early", beyond_end(a, b), beyond_end(b, a))
    if found := found or _in_one_run("extra", last_edit(a), last_edit(b)):
        return found, None
    if calls := made_otherwise(differences.pairing):
        return Origin("replaced", *calls, None), None
    return None


def _in_one_run(reason: Reason, a: int | None, b: int | None) -> Origin | None:
    if b is not None:
        return Origin(reason, None, b, None)
    return None if a is None else Origin(reason, a, None, None)


def _is_a_tally(differences: Differences, tracer: Tracer, pair: Pair) -> bool:
    """Whether it is a single number in a training, such as a running loss, which one run has set to zero to print it.

    If it goes on to change anything else, that is a difference of its own.
    """
    a, b = differences.pairing
    if not (a.run.steps and a.run.keys.flags[pair.a] & Flag.TRIVIAL):
        return False
    origin = tracer.origin_of(pair)
    if origin.tensors:
        return any(x.hashed and not x.values and x.form.shape in ([], [1]) for x in origin.tensors)
    side, number = (a, origin.a) if origin.b is None else (b, origin.b)
    if origin.reason != "extra" or number is None:
        return False
    return not side.run.keys.values[number] and side.run.call(number).place.phase == "forward"
