"""A classifier with a teacher that averages it, and edits as in attention_script.py. The labels are model-labelled."""

SCRIPT = """\
import copy, math, random
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

random.seed(1)
np.random.seed(2)
torch.manual_seed(3)


class Signals(Dataset):
    def __init__(self, n):
        self.x = np.random.randn(n, 2, 12).astype("float32")
        self.y = np.random.randint(0, 3, n)

    def __len__(self):
        return len(self.y)

    def __getitem__(self, i):
        x = self.x[i] * np.float32(0.5)
        return torch.from_numpy(x), int(self.y[i])


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(2, 6, 3, padding=1)
        self.bn = nn.BatchNorm1d(6)
        self.mix = nn.Linear(6, 6)
        self.drop = nn.Dropout(0.2)
        self.head = nn.Linear(6, 3)

    def forward(self, x):
        h = self.conv(x)
        h = self.bn(h)
        h = F.gelu(h)
        h = h.transpose(1, 2)
        gate = torch.sigmoid(self.mix(h))
        h = h * gate + h
        h = h.mean(1)
        h = self.drop(h)
        return self.head(h)


def validate(net):
    net.eval()
    with torch.no_grad():
        score = net(held).argmax(-1).eq(0).float().mean().item()
    net.train()
    return score


data = Signals(16)
held = torch.linspace(-1, 1, 48).reshape(2, 2, 12)
net = Tagger()
teacher = copy.deepcopy(net).eval().requires_grad_(False)
opt = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9, weight_decay=1e-3)
sched = torch.optim.lr_scheduler.StepLR(opt, 2, 0.5)
loader = DataLoader(data, batch_size=4, shuffle=True, generator=torch.Generator().manual_seed(5))
weights = torch.tensor([1.0, 2.0, 0.5])
step = 0
for x, y in loader:
    # top
    lam = random.random()
    x = lam * x + (1 - lam) * x.flip(0)
    noise = torch.randn_like(x)
    x = x + 0.01 * noise
    logits = net(x)
    with torch.no_grad():
        target = teacher(x)
    ce = F.cross_entropy(logits, y, weight=weights)
    kd = F.mse_loss(logits, target)
    loss = ce + 0.3 * kd
    opt.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(net.parameters(), 0.25)
    opt.step()
    sched.step()
    step += 1
    with torch.no_grad():
        for t, s in zip(teacher.parameters(), net.parameters()):
            t.lerp_(s, 0.1)
    if step == 2:
        validate(net)
    # end
"""
_TOP = "    # top\n"
_END = "    # end\n"
_STEP = "    opt.step()"
_START = "step = 0\n"
_MIX = "        self.mix = nn.Linear(6, 6)\n"
_HEAD = "        self.drop = nn.Dropout(0.2)\n        self.head = nn.Linear(6, 3)\n"
_LOAD_TEACHER = "net.load_state_dict(teacher.state_dict())\n"
_PROBE = "c = copy.deepcopy(net).eval(); c(held).sum().backward(); torch.optim.SGD(c.parameters(), 0.1).step()\n"
PARTINGS = {
    "a fault after a copy's step": (
        _END,
        f"    if step == 1: {_PROBE}    if step == 3: torch.rand(2)\n",
        (3, "if step == 3", "program"),
    ),
    "an average skipped": ("t.lerp_(", "step == 2 or t.lerp_(", (2, "t.lerp_", "program")),
    "the last average skipped": ("t.lerp_(", "step == 4 or t.lerp_(", (4, "t.lerp_", "program")),
    "the teacher edited at the end": (_END, "teacher.head.weight.mul_(0.5)\n", (4, "teacher.head", "program")),
    "other weights loaded at the end": (_END, _LOAD_TEACHER, (4, "net.load_state_dict", "program")),
    "a row pruned at the end": (_END, "net.head.weight.data[0] = 0\n", (4, "net.head.weight", "program")),
    "a layer reset at the end": (_END, "net.head.reset_parameters()\n", (4, "net.head.reset", "program")),
    "a last pass in training mode": (_END, "net(held)\n", (4, "h = self.bn", "program")),
    "a step skipped": (_STEP, "    step == 1 or opt.step()", (1, "opt.step", "program")),
    "a step repeated": (_STEP, _STEP + "; step == 1 and opt.step()", (2, "opt.step", "program")),
    "a batch skipped": (
        _TOP,
        "    if step == 2 and 'skipped' not in globals():\n        skipped = True\n        continue\n",
        (2, "for x, y", "input"),
    ),
    "the head built first": (_MIX + _HEAD, _HEAD + _MIX, (0, "self.mix =", "program")),
    "one number assigned": (_TOP, "    if step == 2:\n        x[0, 0, 0] = math.nan\n", (2, "x[0, 0, 0]", "program")),
    "one row assigned": (_TOP, "    if step == 2:\n        x[0] = x[1]\n", (2, "x[0] =", "program")),
    "arithmetic moved to NumPy": (
        "x + 0.01 * noise",
        "torch.from_numpy((x.numpy() + 0.01 * noise.numpy().astype(float)).astype('f'))",
        (0, "h = self.conv", "input"),
    ),
    "NumPy's data scaled": ("torch.from_numpy(x),", "torch.from_numpy(x) / 3,", (0, "return torch.from", "program")),
}
HARMLESS = {
    "validated one by one": ("net(held)", "torch.cat([net(one[None]) for one in held])"),
    "a last loop with the same text": (_END, "net.eval()\nfor x, y in loader:\n    net(x)\n"),
    "a copy takes a step first": (_START, _START + _PROBE),
    "a copy takes a step once": (_END, f"    if step == 2: {_PROBE}"),
    "a copy takes a step each time": (_END, f"    {_PROBE}"),
    "the teacher swapped in and out": (
        _END,
        f"kept = copy.deepcopy(net.state_dict())\n{_LOAD_TEACHER}validate(net)\nnet.load_state_dict(kept)\n",
    ),
    "reloaded at the end": (_END, "net.load_state_dict(copy.deepcopy(net.state_dict()))\nopt.zero_grad(False)\n"),
    "a copy edited at the end": (_END, "copy.deepcopy(teacher).head.weight.mul_(2)\n"),
    "a last gradient": (_END, "net.eval()(held).sum().backward()\n"),
}
