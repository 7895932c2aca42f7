"""Times a job beside its peer in one run, and prints the ratio.

page.py runs the same scripts for a few of their rows. It names those in BENCH_REQUEST, and collects their results.
"""

import json
import os
import time
import traceback
from typing import NamedTuple


class Request(NamedTuple):
    """What page.py wants of a script."""

    rows: list  # each is a row's name, a part of its table's heading, and a part of its peer's name
    results: str  # the file to append them to
    quick: bool  # one round, in processor time: enough to see on a busy machine that every row works


class Result(NamedTuple):
    row: int  # its place in the request
    ours: float
    peer: str
    theirs: float
    unit: str


REQUEST = Request(**json.loads(os.environ["BENCH_REQUEST"])) if "BENCH_REQUEST" in os.environ else None
QUICK = bool(REQUEST and REQUEST.quick)
clock = time.process_time if QUICK else time.perf_counter
_title = ""


def use_threads(count):
    """Cap lastbit and its peers. The peers read this at import, so call it before importing them."""
    for name in ("LASTBIT_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        os.environ[name] = str(count)


def best_times(*jobs, rounds=7, calls=1):
    """The best time of each job in seconds. Jobs alternate, so that a busy moment costs them alike."""
    best = [float("inf")] * len(jobs)
    for job in jobs:
        job()
    for _ in range(1 if QUICK else rounds):
        for index, job in enumerate(jobs):
            start = clock()
            for _ in range(calls):
                job()
            best[index] = min(best[index], (clock() - start) / calls)
    return best


def heading(title, columns=("Job", "lastbit", "Peer", "Ratio", "Target")):
    global _title
    _title = title
    print(f"\n### {title}\n\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|", flush=True)


def _requests_for(name):
    """The peer's name that each request for this row asks for, by the request's place."""
    rows = enumerate(REQUEST.rows)
    return {index: peer for index, (asked, title, peer) in rows if asked == name and title in _title}


def wanted(name):
    """Whether to measure this row of the current table. It lets a script skip a slow set-up."""
    return not REQUEST or bool(_requests_for(name))


def record(name, ours, peer_name, theirs, unit="s"):
    """Hand a measurement to page.py, if it asked for it."""
    for index, peer in _requests_for(name).items() if REQUEST else ():
        if peer in peer_name:
            with open(REQUEST.results, "a", encoding="utf-8") as file:
                print(json.dumps(Result(index, ours, peer_name, theirs, unit)._asdict()), file=file)


def measured_row(name, peer_name, measure, target=None, unit="s"):
    """Print one row of a Markdown table, and return its ratio. `measure` gives lastbit's figure and the peer's."""
    if REQUEST and not any(peer in peer_name for peer in _requests_for(name).values()):
        return None
    try:
        ours, theirs = measure()
    except Exception:
        if not REQUEST:
            raise
        traceback.print_exc()  # page.py names the row, and the others go on
        return None
    record(name, ours, peer_name, theirs, unit)
    ratio = ours / theirs
    verdict = "" if target is None else f"{target:.2f}" + (" MISSED" if ratio > target else "")
    figures = f"{amount(ours, unit)} | {peer_name} {amount(theirs, unit)} | {ratio:.2f}"
    print(f"| {name} | {figures} | {verdict} |", flush=True)
    return ratio


def row(name, ours, peer_name, peer, target=None, **timing):
    """Time two jobs, and print their row."""
    return measured_row(name, peer_name, lambda: best_times(ours, peer, **timing), target)


def amount(value, unit="s"):
    """With three digits, or all that a large value has."""
    if unit == "s" and value < 1:
        value, unit = (value * 1e6, "µs") if value < 1e-3 else (value * 1e3, "ms")
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"
