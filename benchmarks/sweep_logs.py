"""How often `lastbit diff` is right, on edits to a small GAN that were not used to build it. Do not tune on them.

The labels are model-labelled. Each gives the step, the start of the line at which the runs part, and the cause.
"""

import runpy
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from logs import labels

SCRIPT = """\
import copy, math, os
import numpy as np, torch, torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

class Maker(nn.Module):
    def __init__(self):
        super().__init__()
        self.classes = nn.Embedding(3, 6)
        self.layer = nn.TransformerEncoderLayer(6, 2, 12, batch_first=True)
        self.last = nn.Linear(6, 4)
    def forward(self, noise, kinds):
        h = noise + self.classes(kinds)[:, None]
        h = self.layer(h)
        return torch.tanh(self.last(h)).flatten(1)

torch.manual_seed(7)
rng = np.random.default_rng(7)
rows = [(np.tanh(rng.normal(size=12)).astype("f"), k % 3) for k in range(12)]
maker = Maker()
judge = nn.Sequential(nn.Linear(12, 8), nn.BatchNorm1d(8), nn.LeakyReLU(0.2), nn.Linear(8, 1))
for_maker = torch.optim.AdamW(maker.parameters(), 1e-3)
for_judge = torch.optim.RMSprop(judge.parameters(), 1e-3)
for number, (real, kinds) in enumerate(DataLoader(rows, 4)):
    noise = torch.randn(4, 3, 6)
    fake = maker(noise, kinds)
    scores = judge(torch.cat([real, fake.detach()]))
    wanted = torch.tensor([[0.9]] * 4 + [[0.0]] * 4)
    judged = F.binary_cross_entropy_with_logits(scores, wanted)
    for_judge.zero_grad()
    judged.backward()
    for_judge.step()
    made = F.softplus(-judge(fake)).mean()
    for_maker.zero_grad()
    made.backward()
    torch.nn.utils.clip_grad_norm_(maker.parameters(), 0.1)
    for_maker.param_groups[0]["lr"] = 1e-3 * math.cos(number / 4)
    for_maker.step()
    pass
"""
END, ONCE = "    pass\n", "    if number == 0:\n        "
RELOAD = "for_maker.load_state_dict(copy.deepcopy(for_maker.state_dict()))\n"
PARTINGS = {
    "torch's seed": ("manual_seed(7)", "manual_seed(8)", (0, "self.classes =", "input")),
    "NumPy's seed": ("default_rng(7)", "default_rng(8)", (0, "for number", "input")),
    "NumPy in float32": ("size=12))", 'size=12).astype("f"))', (0, "for number", "input")),
    "rows reversed": ("DataLoader(rows,", "DataLoader(rows[::-1],", (0, "for number", "input")),
    "last row changed": ("maker = Maker()", "rows[-1][0][0] += 1e-3\nmaker = Maker()", (4, "for number", "input")),
    "heads": ("Layer(6, 2,", "Layer(6, 3,", (0, "h = self.layer", "program")),
    "norm first": ("batch_first=True", "batch_first=True, norm_first=True", (0, "h = self.layer", "program")),
    "norm's epsilon": ("12, batch_first", "12, layer_norm_eps=1e-6, batch_first", (0, "h = self.layer", "program")),
    "no dropout": ("12, batch_first", "12, 0.0, batch_first", (0, "h = self.layer", "program")),
    "sigmoid": ("torch.tanh(", "torch.sigmoid(", (0, "return torch.", "program")),
    "slope": ("LeakyReLU(0.2)", "LeakyReLU(0.1)", (0, "scores =", "program")),
    "halves swapped": ("[real, fake.detach()]", "[fake.detach(), real]", (0, "scores =", "program")),
    "no smoothing": ("[[0.9]]", "[[1.0]]", (0, "judged =", "input")),
    "sign": ("(-judge(fake))", "(judge(fake))", (1, "made =", "program")),
    "loss doubled": ("made.backward()", "(2 * made).backward()", (1, "(2 * made)", "program")),
    "stale gradients": ("    for_judge.zero_grad()\n", "", (2, "judged.backward", "program")),
    "clip": ("parameters(), 0.1)", "parameters(), 0.05)", (1, "torch.nn.utils.clip", "program")),
    "schedule": ("number / 4", "number / 5", (3, "for_maker.step", "program")),
    "alpha": ("judge.parameters(), 1e-3", "judge.parameters(), 1e-3, 0.9", (0, "for_judge.step", "program")),
    "judge left in eval": (END, ONCE + "judge.eval()\n", (2, "scores =", "program")),
    "state lost": (END, ONCE + "for_judge.state.clear()\n", (2, "for_judge.step", "input")),
    "reseeded": (END, ONCE + "torch.manual_seed(7)\n", (2, "noise =", "input")),
    "a sample drawn": (END, ONCE + "torch.randn(2, 3, 6)\n", (2, "torch.randn", "program")),
    "stops": (END, ONCE + "break\n", (2, "for number", "program")),
}
HARMLESS = {
    "comments": ("class Maker", "# The generator\n\n\nclass Maker"),
    "renamed": ("self.last", "self.to_pixels"),
    "checkpoint": ("self.layer(h)", "checkpoint(self.layer, h, use_reentrant=False)"),
    "unsqueeze": ("(kinds)[:, None]", "(kinds).unsqueeze(1).expand_as(noise)"),
    "vstack": ("torch.cat(", "torch.vstack("),
    "targets by operators": ("tensor([[0.9]] * 4 + [[0.0]] * 4)", "cat([torch.full((4, 1), 0.9), torch.zeros(4, 1)])"),
    "prints": (END, "    judged.item(), made.item(), fake.std().item(), scores.sigmoid().mean().item()\n"),
    "in place": ("LeakyReLU(0.2)", "LeakyReLU(0.2, True)"),
    "two workers": ("DataLoader(rows, 4)", "DataLoader(rows, 4, num_workers=2)"),
    "reloaded": (END, ONCE + RELOAD),
    "samples a copy": (END, ONCE + "copy.deepcopy(maker).eval()(noise, kinds).mean().item()\n"),
    "to the CPU": ("maker(noise, kinds)", 'maker(noise.to("cpu", copy=True), kinds.clone())'),
}


def logged(text):
    folder = Path(tempfile.mkdtemp(dir=scratch))
    (folder / "train.py").write_text(text)
    return labels.logged(folder / "log", runpy.run_path, str(folder / "train.py"))


with tempfile.TemporaryDirectory() as scratch:
    base = logged(SCRIPT)
    for kind, edits in (("pairs that part", PARTINGS), ("harmless edits", HARMLESS)):
        right = 0
        for name, (old, new, *label) in edits.items():
            assert old in SCRIPT
            report = labels.diff(base, logged(SCRIPT.replace(old, new)))
            found, wanted = labels.found_by_text(report, *label or [None])
            right += found == wanted
            if found != wanted:
                print(f"{name}: labelled {wanted}, found {found}")
        print(f"{right} of {len(edits)} {kind} are right")
