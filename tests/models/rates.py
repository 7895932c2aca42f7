"""Prints how a corpus fares: python tests/models/rates.py [corpus|held_out|held_out_later]"""

import sys
from collections import Counter
from importlib import import_module
from pathlib import Path

sys.path[0] = str(Path(__file__).parents[1])

if __name__ == "__main__":
    cases = import_module(f"models.{sys.argv[1] if sys.argv[1:] else 'corpus'}").CASES
    for dtype in ("float32", "bfloat16"):
        tally = Counter()
        for case in cases:
            report = case.run(dtype)
            if case.at is None:
                outcome = "right, passed" if report else "right, but did not pass"
            elif report.verdict not in ("fail", "imprecise"):
                outcome = "wrong, missed"
            else:
                outcome = "wrong, caught at its layer" if report.first in case.at else "wrong, caught elsewhere"
            tally[outcome] += 1
            if outcome not in ("right, passed", "wrong, caught at its layer"):
                print(f"  {dtype}: {case.name}: {outcome} ({report.verdict}, {report.first})", flush=True)
        print(dtype, dict(sorted(tally.items())), flush=True)
