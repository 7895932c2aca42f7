"""`split="any"` with real gloo processes on loopback. The checks are in ranks.py."""

import re
from pathlib import Path

from sampling import LONG
from scale.processes import run_python

CHECKS = re.findall(r"@check\ndef (\w+)", Path(__file__).with_name("ranks.py").read_text(encoding="utf-8"))
# Never edit these to make a test pass: users hold fingerprints like them.
STEPS, FINGERPRINT = (20, "21d5cddbf9506523") if LONG else (3, "431c6c927139722b")
WAYS = [
    "1 --sizes 1",
    "1 --sizes 12",
    "1 --sizes 5 4 3",
    "3 --parallel ddp",
    "2 --parallel fsdp",
    "2 --tensor-ranks 2 --sizes 6",
    "4 --tensor-ranks 2 --parallel fsdp --sizes 7 5",
]


def run(job, folder, *cases):
    status, output = run_python("-m", "splits.ranks", job, folder, *cases)
    assert status == 0, output
    return output


def test_each_check_on_two_ranks_and_the_loss_of_one(tmp_path):
    output = run("checks", tmp_path, "2", "2 hand", "2 ddp", "2 fsdp")
    for rank in range(2):
        assert (tmp_path / f"passed-{rank}").read_text().split() == CHECKS, output
    assert output.count("outlived") == 3


def test_the_example_has_one_fingerprint_unless_it_takes_a_mean_of_means(tmp_path):
    mistaken = [f"{way} --mean-of-means" for way in WAYS[1:3]]
    output = run("example", tmp_path, *(f"{way} --steps {STEPS}" for way in WAYS + mistaken))
    *found, in_one_pass, in_three = re.findall(rf"fingerprint after step {STEPS}: (\w+)", output)
    assert found == [FINGERPRINT] * len(WAYS)
    assert in_one_pass == FINGERPRINT != in_three
