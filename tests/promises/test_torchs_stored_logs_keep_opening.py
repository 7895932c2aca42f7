"""Never write the stored log again to make this pass: users hold logs like it."""

from pathlib import Path

import numpy as np
import torch
from logs import labels

STORED = Path(__file__).with_name("v1") / "log"


def train(rate=0.5, last=3.0):
    """Each step is exact, so no version of torch can change it."""
    for dtype in (torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.bool):
        torch.arange(6).view(2, 3).T.to(dtype).flip(0)
    layer = torch.nn.Linear(3, 2, bias=False)
    layer.load_state_dict({"weight": torch.arange(6.0).view(2, 3)})
    optimizer = torch.optim.SGD(torch.nn.Sequential(layer).parameters(), rate)
    for x in np.float32([[[1, 0, 2]], [[-1, 2, last]]]):
        layer(torch.from_numpy(x)).square().sum().backward()
        optimizer.step()


def test_version_1(tmp_path):
    def diff(name, *args):
        torch.manual_seed(0)
        return labels.diff(STORED, labels.logged(tmp_path / name, train, *args))

    same = diff("same")
    assert (same["first"], same["only_in_a"], same["ranks"][0]["differing"]) == (None, [], 0)
    assert same["ranks"][0]["steps"] == [2, 2]
    assert diff("rate", 0.25)["first"]["a"]["settings"] == {"alpha": "-0.5"}
    first = diff("data", 0.5, 4.0)["first"]
    assert (first["cause"], first["rounding"]) == ("input", False)
    assert [first["a"][key] for key in ("operator", "line", "module", "step")] == [
        "aten.mm",
        "train.py:20",
        "Linear",
        1,
    ]
