"""Times a job beside its peer in one run, and prints the ratio."""

import os
import time


def use_threads(count):
    """Cap lastbit and its peers. The peers read this at import, so call it before importing them."""
    for name in ("LASTBIT_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        os.environ[name] = str(count)


def best_times(*jobs, rounds=7, calls=1):
    """The best time of each job in seconds. Jobs alternate, so that a busy moment costs them alike."""
    best = [float("inf")] * len(jobs)
    for job in jobs:
        job()
    for _ in range(rounds):
        for index, job in enumerate(jobs):
            start = time.perf_counter()
            for _ in range(calls):
                job()
            best[index] = min(best[index], (time.perf_counter() - start) / calls)
    return best


def heading(title):
    print(f"\n### {title}\n\n| Job | lastbit | Peer | Ratio | Target |\n|---|---|---|---|---|")


def row(name, ours, peer_name, peer, target=None, **timing):
    """Print one row of a Markdown table."""
    mine, theirs = best_times(ours, peer, **timing)
    verdict = "" if target is None else f"{target:.2f}" + (" MISSED" if mine / theirs > target else "")
    print(f"| {name} | {_time(mine)} | {peer_name} {_time(theirs)} | {mine / theirs:.2f} | {verdict} |", flush=True)


def _time(seconds):
    return f"{seconds * 1e6:.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.1f} ms"
