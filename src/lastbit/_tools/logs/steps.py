"""Lines up the steps of two runs by the values that their optimizers write."""

import numpy as np

from .keys import Flag
from .runs import Run
from .search import is_among, match


def resumes_at(whole: Run, resumed: Run) -> int:
    """The step of one run at which another starts: that which it repeats first, or else that whose weights it has."""
    updates = np.setdiff1d(resumed.weights.updated[resumed.weights.steps == 0], resumed.weights.first)
    found = match(whole.weights.updated, updates, only_once=True)[0]
    if len(found) == len(updates) > 0:
        return int(whole.weights.steps[found].max())
    new = np.setdiff1d(resumed.weights.first, whole.weights.first)
    found = match(whole.weights.updated, new, only_once=True)[0]
    return int(whole.weights.steps[found].max(initial=-1)) + 1


def merge_lone_steps(a: Run, b: Run) -> None:
    """Stop counting the steps that one run alone takes between two that both do, such as those of a probe."""
    if len(a.leaders) != 1 or len(b.leaders) != 1:
        return
    places = match(a.weights.updated, b.weights.updated, only_once=True)
    shared = np.unique(np.stack([a.weights.steps[places[0]], b.weights.steps[places[1]]]), axis=1)
    if shared.shape[1] < 2 or (np.diff(shared) <= 0).any():
        return
    excess = np.diff(shared[0] - shared[1])
    one_has_ended = any(steps[-1] + 1 == run.finished_steps for run, steps in zip((a, b), shared, strict=True))
    for run, steps, counts in ((a, shared[0], excess), (b, shared[1], -excess)):
        lone = [step for end, count in zip(steps[1:], counts, strict=True) for step in range(end - count, end)]
        last = list(range(steps[-1] + 1, run.steps))
        if lone and one_has_ended and _are_alike(run, last, lone):
            lone += last
        if lone:
            run.merge_steps(np.array(lone))


def _are_alike(run: Run, steps: list[int], lone: list[int]) -> bool:
    """Whether some steps are taken at lines that otherwise take only lone ones."""
    in_optimizer = run.keys.having(Flag.OPTIMIZER)
    paths, their_steps = run.keys.path[in_optimizer], run.keys.step[in_optimizer]
    own = paths[np.isin(their_steps, steps)]
    return not is_among(own, paths[~np.isin(their_steps, steps + lone)]).any()
