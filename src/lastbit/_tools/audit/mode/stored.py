"""The fingerprints that every machine must give. scripts/store_audit_results.py adds to them."""

import json
from pathlib import Path

FILE = Path(__file__).with_name("stored.json")
# Of the file's form, and of how inputs.py and case.py turn a case into its fingerprints.
VERSION = 1

Stored = dict[str, dict[str, str]]
"""For each case's name, the fingerprint of each part of its results."""


def read() -> Stored:
    contents = json.loads(FILE.read_bytes())
    if contents["version"] != VERSION:
        raise ValueError(f"{FILE} has version {contents['version']}, and not {VERSION}; install lastbit again")
    return contents["results"]


def write(results: Stored) -> None:
    """With a line for each case."""
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(parts)}" for name, parts in results.items())
    FILE.write_text(f'{{"version": {VERSION}, "results": {{\n{lines}\n}}}}\n', "utf-8", newline="\n")
