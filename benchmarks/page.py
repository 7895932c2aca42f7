"""Measures the rows of docs/performance.md, and rewrites its tables, its machine and the README's headline figures.

Run it on an idle machine. A row that fails is named, and shows as failed; the others are kept. To measure some scripts
again, name them, as in `page.py layers logs`: the other rows then come from the last run, in build/bench-page/.
"""

import argparse
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import textwrap
import time
from importlib.metadata import version
from pathlib import Path

from harness import Request, Result, amount
from llvmlite import binding
from page_rows import TABLES

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
RESULTS = ROOT / "build" / "bench-page"
ROWS = [row for table in TABLES.values() for row in table]
LIBRARIES = "torch", "transformers", "numpy", "numba", "jax", "tensorflow"
# glibc keeps freed memory, so that page faults, which cost both sides alike, do not hide the work.
KEEP_MEMORY = dict.fromkeys(("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"), "4000000000")


def rows_of(command):
    return [row for row in ROWS if row.command == command]


def file_of(command, suffix):
    return RESULTS / (command.replace(" ", "_") + suffix)


def measure(command, quick):
    """Run one script in a process of its own, for the page's rows alone."""
    script, *arguments = command.split()
    results = file_of(command, ".jsonl")
    results.write_text("")
    request = Request([(row.name, row.heading, row.peer) for row in rows_of(command)], str(results), quick)
    environment = os.environ | KEEP_MEMORY | {"BENCH_REQUEST": json.dumps(request._asdict())}
    start, before = time.perf_counter(), os.times()
    with file_of(command, ".log").open("w") as log:
        line = [sys.executable, HERE / f"bench_{script}.py", *arguments]
        status = subprocess.run(line, env=environment, stdout=log, stderr=log, check=False).returncode
    after = os.times()
    busy = after.children_user + after.children_system - before.children_user - before.children_system
    ending = f", and exit status {status}" if status else ""
    print(f"{command}: {time.perf_counter() - start:.0f} s, {busy:.0f} s of processor time{ending}", flush=True)


def result_of(row):
    """Its measurement beside its fastest peer, or None."""
    path = file_of(row.command, ".jsonl")
    lines = path.read_text("utf-8").splitlines() if path.exists() else []
    results = [Result(**json.loads(line)) for line in lines]
    place = rows_of(row.command).index(row)
    return min((result for result in results if result.row == place), key=lambda result: result.theirs, default=None)


def ratio(result):
    value = result.ours / result.theirs
    return f"{value:.0f}" if value >= 10 else f"{value:.1f}" if value >= 1 else f"{value:.2f}"


def table(rows):
    """The peers get a column, unless all the rows share one."""
    results = [result_of(row) for row in rows]
    peers = {result.peer for result in results if result}
    shared = len(peers) == 1
    lines = [["Job", "lastbit", f"Over {peers.pop()}"] if shared else ["Job", "lastbit", "Ratio", "Peer"]]
    for row, result in zip(rows, results, strict=True):
        cells = [amount(result.ours, result.unit), ratio(result), result.peer] if result else ["failed", "", ""]
        lines.append([row.label, *cells][: len(lines[0])])
    return markdown(lines)


def headlines():
    lines = [["Job", "Time"]]
    for row in ROWS:
        if row.headline:
            result = result_of(row)
            lines.append([row.headline, f"{ratio(result)} × {result.peer}" if result else "failed"])
    return markdown(lines)


def markdown(lines):
    header, *body = (f"| {' | '.join(cells)} |" for cells in lines)
    return "\n".join([header, "|---" * len(lines[0]) + "|", *body])


def processor():
    brand = platform.processor()
    if sys.platform == "linux" and (named := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())):
        brand = named[1]
    return f"{brand} ({binding.get_host_cpu_name()})"


def rewrite(path, blocks):
    """Each block's text replaces what is between its comments, as from `<!--models-->` to `<!--end-->`."""
    text = path.read_text("utf-8")
    for name, block in blocks.items():
        before, start, rest = text.partition(f"<!--{name}-->")
        _, end, after = rest.partition("<!--end-->")
        if not end:
            sys.exit(f"{path} has no place for {name}: put back <!--{name}--> and <!--end-->.")
        text = f"{before}{start}\n\n{block}\n\n{end}{after}"
    path.write_text(text, "utf-8")


def write_pages(quick):
    libraries = ", ".join(f"{name} {version(name).partition('+')[0]}" for name in LIBRARIES)
    caution = "**These are rough: one timing each, from `--quick`.** " * quick
    machine = f"{caution}The machine is {processor()}, with {os.cpu_count()} cores, {platform.system()}, {libraries}."
    tables = {name: table(rows) for name, rows in TABLES.items()}
    rewrite(ROOT / "docs" / "performance.md", {"machine": textwrap.fill(machine, 120), **tables})
    rewrite(ROOT / "README.md", {"headlines": f"{caution}On one thread of {processor()}:\n\n{headlines()}"})


def main():
    commands = list(dict.fromkeys(row.command for row in ROWS))
    scripts = list(dict.fromkeys(command.split()[0] for command in commands))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scripts", nargs="*", metavar="SCRIPT", help=", ".join(scripts))
    parser.add_argument("--quick", action="store_true", help="one round of each row, to see that all of them work")
    parser.add_argument("--no-run", action="store_true", help="only write the pages, from the last run")
    options = parser.parse_args()
    if unknown := set(options.scripts) - set(scripts):
        parser.error(f"the page has no rows from {', '.join(sorted(unknown))}; choose among {', '.join(scripts)}")

    if not options.scripts and not options.no_run:
        shutil.rmtree(RESULTS, ignore_errors=True)
    RESULTS.mkdir(parents=True, exist_ok=True)
    rough = RESULTS / "quick"  # it stays until a whole run replaces every row
    if options.quick:
        rough.touch()
    for command in () if options.no_run else commands:
        if command.split()[0] in (options.scripts or scripts):
            measure(command, options.quick)

    if not any(map(result_of, ROWS)):
        sys.exit(f"Nothing was measured, so the pages are as they were. The scripts' output is in {RESULTS}.")
    write_pages(rough.exists())
    failed = [f"  {row.label}: see {file_of(row.command, '.log')}" for row in ROWS if not result_of(row)]
    if failed:
        sys.exit("\n".join(["These rows have no result:", *failed]))


if __name__ == "__main__":
    main()
