"""Finds what one run alone does to its weights, averages or statistics after its last step. No later pair shows it."""

from .files import Call, Tensor
from .keys import Flag
from .pairing import NONE, Side


def last_edit(side: Side) -> int | None:
    """A lone call that changes, for good, a tensor which both runs have been updating in place."""
    run = side.run
    editors, edited = run.links.editors, run.links.edited
    paired = side.partner != NONE
    updated = run.keys.having(Flag.OPTIMIZER)
    updated[editors] = True
    late = ~paired & ~side.only_split & (run.keys.step == run.steps)
    chosen = late[editors] & (paired & updated)[edited]
    if not chosen.any():
        return None
    lone = late[editors]
    following = dict(zip(edited[lone].tolist(), editors[lone].tolist(), strict=True))
    for number, source in zip(editors[chosen].tolist(), edited[chosen].tolist(), strict=True):
        if _is_an_edit(side, number, source) and _lasts(side, number, source, following):
            return int(number)
    return None


def _is_an_edit(side: Side, number: int, source: int) -> bool:
    """And neither a gradient's upkeep, nor a running loss, nor a buffer that takes new data."""
    call = side.run.call(number)
    shapes = [x.form.shape for x in side.run.call(source).writes]
    is_zeroed = all(not x.values and x.form.shape in shapes for x in call.writes)
    if call.place.phase == "backward" or is_zeroed:
        return False
    if side.run.keys.flags[source] & Flag.OPTIMIZER:
        return True
    is_new = not (side.known[number] or side.run.keys.flags[number] & Flag.TRIVIAL)
    return is_new and any(x.source == source for x in call.reads)


def _lasts(side: Side, number: int, source: int, following: dict[int, int]) -> bool:
    """Whether the tensor ends with other values than it had. It may be put back, as after an evaluation."""
    first = side.run.call(number)
    before = side.run.call(source).writes + _from(source, first.reads)
    while number in following:
        source, number = number, following[number]
    last = side.run.call(number)
    after = _from(source, last.writes)
    if _is_a_copy(last) and not any(x.form.shape == y.form.shape for x in before for y in after):
        return False  # the log does not say what this part held
    return not all(any(x.equals(y) for x in before) for y in after)


def _from(source: int, tensors: list[Tensor]) -> list[Tensor]:
    return [x for x in tensors if x.source == source]


def _is_a_copy(call: Call) -> bool:
    """Of more than a single number."""
    return call.operator.name == "aten.copy_" and any(x.form.shape for x in call.reads)
