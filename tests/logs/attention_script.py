"""A script, and edits to its text, as a user would make between two runs. The labels are model-labelled.

A label gives the step, the start of the line at which the runs part, and the cause.
"""

SCRIPT = """\
import copy, io, math, random
import numpy as np, torch, torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(12))
    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5) * self.gain

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.norm = nn.Linear(6, 12), Norm()
        self.q, self.k, self.v = (nn.Linear(12, 12, bias=False) for _ in range(3))
        self.out = nn.Linear(12, 4)
        self.register_buffer("waves", torch.tensor(np.cos(np.arange(12) / 3), dtype=torch.float32))
    def mix(self, x):
        q = self.q(x)
        k = self.k(x)
        scores = q @ k.transpose(-1, -2) / math.sqrt(12)
        weights = scores.softmax(-1)
        return F.dropout(weights @ self.v(x), 0.1, self.training)
    def forward(self, x):
        x = self.norm(self.inner(x) + self.waves)
        x = x + self.mix(x)
        return self.out(x.mean(1))

torch.manual_seed(0)
features, targets = torch.randn(32, 5, 6), torch.randint(4, (32,))
model = Net()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
loader = DataLoader(TensorDataset(features, targets), batch_size=4, shuffle=True)
for index, (x, y) in enumerate(loader):
    loss = F.cross_entropy(model(x), y) / 2
    loss.backward()
    if index % 2:
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
model.eval()
with torch.no_grad():
    score = (model(features).argmax(-1) == targets).float().mean().item()
"""
_END_OF_STEP = "        optimizer.zero_grad()\n"
_AT_STEP_2 = _END_OF_STEP + "        if index == 3:\n            "
_NORM, _LOSS, _LOOP = "return x * torch.rsqrt", "loss = F.cross", "for index, (x, y)"
# Each has the text to replace, its replacement, and the label.
PARTINGS = {
    "epsilon": ("+ 1e-5", "+ 1e-6", (0, _NORM, "program")),
    "epsilon outside the root": (
        "torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5)",
        "torch.rsqrt(x.pow(2).mean(-1, keepdim=True)).add(1e-5)",
        (0, _NORM, "program"),
    ),
    "softmax's axis": ("softmax(-1)", "softmax(-2)", (0, "weights =", "program")),
    "scores unscaled": (" / math.sqrt(12)", "", (0, "scores =", "program")),
    "keys for queries": ("q @ k.transpose", "k @ q.transpose", (0, "scores =", "program")),
    "dropout's rate": ("0.1, self.training", "0.2, self.training", (0, "return F.dropout", "program")),
    "dropout in evaluation": ("0.1, self.training", "0.1, True", (4, "return F.dropout", "program")),
    "last token for the mean": ("x.mean(1)", "x[:, -1]", (0, "return self.out", "program")),
    "NumPy in float32": ("np.arange(12) / 3", "np.arange(12, dtype=np.float32) / 3", (0, "x = self.norm", "input")),
    "no seed": ("torch.manual_seed(0)", "torch.seed()", (0, "features, targets", "input")),
    "sampler unseeded": ("loader = Data", "torch.seed()\nloader = Data", (0, _LOOP, "input")),
    "not shuffled": ("shuffle=True", "shuffle=False", (0, _LOOP, "program")),
    "loss not divided": ("y) / 2", "y)", (0, _LOSS, "program")),
    "loss divided by more": ("y) / 2", "y) / 4", (0, _LOSS, "program")),
    "rate": ("lr=1e-2", "lr=2e-2", (0, "optimizer.step", "program")),
    "AdamW": ("optim.Adam(", "optim.AdamW(", (0, "optimizer.step", "program")),
    "amsgrad and momentum": ("lr=1e-2", "lr=1e-2, betas=(0.8, 0.999), amsgrad=True", (0, "optimizer.step", "program")),
    "schedule": ("optimizer, 2, 0.5", "optimizer, 3, 0.5", (2, "optimizer.step", "program")),
    "layers built in another order": (
        "self.q, self.k, self.v =",
        "self.k, self.q, self.v =",
        (0, "q = self.q", "program"),
    ),
    "gradients clamped": (
        "        optimizer.step()",
        "        nn.utils.clip_grad_value_(model.parameters(), 0.01)\n        optimizer.step()",
        (0, "nn.utils.clip", "program"),
    ),
    "a frozen gain": (
        "optimizer = torch",
        "model.norm.gain.requires_grad_(False)\noptimizer = torch",
        (0, _NORM, "program"),
    ),
    "evaluation in training mode": (
        _END_OF_STEP,
        _AT_STEP_2 + "model(features[:3])\n",
        (2, "return F.dropout", "program"),
    ),
    "state cleared": (_END_OF_STEP, _AT_STEP_2 + "optimizer.state.clear()\n", (2, "optimizer.step", "input")),
    "weights through float16": (_END_OF_STEP, _AT_STEP_2 + "model.half().float()\n", (2, "model.half", "program")),
    "a break": (_END_OF_STEP, _AT_STEP_2 + "break\n", (2, _LOOP, "program")),
    "data edited through NumPy": (_END_OF_STEP, _AT_STEP_2 + "features.numpy()[:] *= 1.001\n", (2, _LOOP, "input")),
}
HARMLESS = {
    "lines moved down": ("class Norm", "\n\n# A comment\n\nclass Norm"),
    "keys first": (
        "        q = self.q(x)\n        k = self.k(x)\n",
        "        k, q = reversed((self.q(x), self.k(x)))\n",
    ),
    "variables renamed": ("weights", "attention"),
    "module renamed": ("self.inner", "self.stem"),
    "square": ("x.pow(2)", "x.square()"),
    "einsum's transposition": ("k.transpose(-1, -2)", "k.permute(0, 2, 1).contiguous()"),
    "checkpoint": ("self.mix(x)", "checkpoint(self.mix, x, use_reentrant=False)"),
    "halved by a product": ("y) / 2", "y) * 0.5"),
    "accuracy printed": ("    loss.backward()", "    loss.backward()\n    loss.item(), (y == 0).float().mean().item()"),
    "hooks that watch": (
        "optimizer = torch",
        "model.norm.register_forward_hook(lambda *a: a[2].std().item() and None)\noptimizer = torch",
    ),
    "a saved checkpoint": (
        _END_OF_STEP,
        _AT_STEP_2 + "torch.save([model.state_dict(), optimizer.state_dict()], io.BytesIO())\n",
    ),
    "an average of the weights": (
        _END_OF_STEP,
        _END_OF_STEP + "        kept = [x.detach().clone().lerp_(x.detach() * 2, 0.1) for x in model.parameters()]\n",
    ),
    "one worker": ("shuffle=True", "shuffle=True, num_workers=1"),
    "inference mode": ("torch.no_grad()", "torch.inference_mode()"),
    "evaluated in halves": ("model(features).argmax", "torch.cat([model(x) for x in features.chunk(2)]).argmax"),
    "a sample under fork_rng": (
        _END_OF_STEP,
        _AT_STEP_2 + "with torch.random.fork_rng(devices=[]): model(features[:3])\n",
    ),
}
