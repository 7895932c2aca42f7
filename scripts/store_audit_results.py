"""Stores the results of new cases for `lastbit audit --section mode`, and drops those of cases that are gone.

    python scripts/store_audit_results.py

A stored result never changes, since the mode's bits do not. If one differs, nothing is written. To change a case, give
it another name. tests/commands/test_audit_of_the_mode.py checks the results against oracles and stock torch.
"""

import sys

from lastbit._tools.audit.mode import stored
from lastbit._tools.audit.mode.report import CASES


def main() -> None:
    old = stored.read() if stored.FILE.exists() else {}
    new = {case.name: case.fingerprints("cpu") for case in CASES}
    if changed := [name for name in new if old.get(name, new[name]) != new[name]]:
        sys.exit(f"these differ from their stored results, so nothing was written: {'; '.join(changed)}")
    stored.write(new)
    print(f"{len(new.keys() - old)} added, {len(old.keys() - new)} dropped, {len(new)} in all")


if __name__ == "__main__":
    main()
