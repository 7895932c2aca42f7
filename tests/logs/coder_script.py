"""An autoencoder with experts, and edits to its text, as in attention_script.py. The labels are model-labelled."""

SCRIPT = """\
import io, math, random, time
import numpy as np, torch, torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint_sequential

class Clip(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()
    @staticmethod
    def backward(ctx, g):
        return g.clamp(-0.01, 0.01)

class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Conv1d(2, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.SiLU())
        self.rnn = nn.GRU(4, 4, batch_first=True)
        self.experts = nn.ModuleList(nn.Linear(4, 2) for _ in range(3))
        self.router = nn.Linear(4, 3)
    def forward(self, x):
        h = self.encoder(x).transpose(1, 2)
        h = self.rnn(h)[0].reshape(-1, 4)
        h = h + 0.1 * torch.randn_like(h)
        h = Clip.apply(h * 8) / 8
        choice = self.router(h).argmax(-1)
        out = torch.empty(len(h), 2)
        for number, expert in enumerate(self.experts):
            rows = (choice == number).nonzero()[:, 0]
            out[rows] = expert(h[rows])
        return out.view(len(x), -1, 2).transpose(1, 2)

random.seed(0); np.random.seed(0); torch.manual_seed(0)
signals = np.random.rand(16, 2, 7)
model = Coder()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
shadow = [p.detach().clone() for p in model.parameters()]
order = list(range(16))
for epoch in range(2):
    random.shuffle(order)
    for start in (0, 8):
        batch = np.log1p(signals[order[start : start + 8]])
        x = torch.as_tensor(batch, dtype=torch.float32)
        loss = F.mse_loss(model(x), x)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        with torch.no_grad():
            for kept, p in zip(shadow, model.parameters()):
                kept.mul_(0.99).add_(p, alpha=0.01)
    pass
"""
_END_OF_EPOCH = "    pass\n"
_AFTER_ONE = "    if epoch == 0:\n        "
_BATCH = "x = torch.as_t"
_ZERO = "        optimizer.zero_grad()\n"
_STEP = "        scaler.scale(loss).backward()\n        scaler.step(optimizer)\n"
PARTINGS = {
    "python seed": ("random.seed(0); np", "random.seed(1); np", (0, _BATCH, "input")),
    "numpy seed": ("np.random.seed(0)", "np.random.seed(1)", (0, _BATCH, "input")),
    "torch seed": ("torch.manual_seed(0)", "torch.manual_seed(1)", (0, "self.encoder =", "input")),
    "reshuffle lost": (_END_OF_EPOCH, _AFTER_ONE + "random.seed(5)\n", (2, _BATCH, "input")),
    "log": (
        "np.log1p(signals[order[start : start + 8]])",
        "np.log(1 + signals[order[start : start + 8]].astype(np.float32)).astype(float)",
        (0, _BATCH, "input"),
    ),
    "groups": ("GroupNorm(2, 4)", "GroupNorm(1, 4)", (0, "h = self.encoder", "program")),
    "gn eps": ("GroupNorm(2, 4)", "GroupNorm(2, 4, eps=1e-6)", (0, "h = self.encoder", "program")),
    "mish": ("nn.SiLU()", "nn.Mish()", (0, "h = self.encoder", "program")),
    "reshape for transpose": (
        "self.encoder(x).transpose(1, 2)",
        "self.encoder(x).reshape(8, 7, 4)",
        (0, "h = self.rnn", "program"),
    ),
    "noise scale": ("0.1 * torch", "0.2 * torch", (0, "h = h +", "program")),
    "uniform noise": ("randn_like", "rand_like", (0, "h = h +", "program")),
    "clip bound": ("-0.01, 0.01", "-0.001, 0.001", (0, "return g.clamp", "program")),
    "floor": ("x.round()", "x.floor()", (0, "return x.", "program")),
    "l1": ("mse_loss", "l1_loss", (0, "loss =", "program")),
    "sum": ("model(x), x)", "model(x), x, reduction='sum')", (0, "loss =", "program")),
    "target flipped": ("model(x), x)", "model(x), x.flip(0))", (0, "loss =", "program")),
    "momentum": ("momentum=0.9", "momentum=0.8", (1, "scaler.step", "program")),
    "decay": ("momentum=0.9", "momentum=0.9, weight_decay=0.01", (0, "scaler.step", "program")),
    "ema": ("0.99).add_(p, alpha=0.01", "0.9).add_(p, alpha=0.1", (1, "kept.mul_", "program")),
    "momentum lost": (
        _END_OF_EPOCH,
        _AFTER_ONE + "optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)\n",
        (2, "scaler.step", "input"),
    ),
    "rng lost": (_END_OF_EPOCH, _AFTER_ONE + "torch.manual_seed(0)\n", (2, "h = h +", "input")),
    "extra draw": (_END_OF_EPOCH, _AFTER_ONE + "torch.randint(5, (2,))\n", (2, "torch.randint", "program")),
    "one epoch": ("range(2):", "range(1):", (2, _BATCH, "program")),
    "no zero": ("        optimizer.zero_grad()\n", "", (1, "scaler.scale", "program")),
}
HARMLESS = {
    "timing": (_END_OF_EPOCH, "    torch.tensor(time.time()).sqrt().item()\n"),
    "checkpointed encoder": ("self.encoder(x)", "checkpoint_sequential(self.encoder, 2, x, use_reentrant=False)"),
    "zeros": ("torch.empty(len(h), 2)", "torch.zeros(len(h), 2)"),
    "mask": ("(choice == number).nonzero()[:, 0]", "torch.where(choice == number)[0]"),
    "commuted": ("h + 0.1 * torch.randn_like(h)", "torch.randn_like(h) * 0.1 + h"),
    "from_numpy": ("torch.as_tensor(batch, dtype=torch.float32)", "torch.from_numpy(batch.astype(np.float32))"),
    "fortran": (
        "np.log1p(signals[order[start : start + 8]])",
        "np.asfortranarray(np.log1p(signals[order[start : start + 8]]))",
    ),
    "renamed": ("self.router", "self.gate"),
    "zero later": (_ZERO + _STEP, _STEP + _ZERO),
    "reload": (
        _END_OF_EPOCH,
        "    f = io.BytesIO(); torch.save([model.state_dict(), optimizer.state_dict()], f); f.seek(0)\n"
        "    a, b = torch.load(f); model.load_state_dict(a); optimizer.load_state_dict(b)\n",
    ),
    "printing": (_END_OF_EPOCH, "    str(x), str(model.router.weight), f'{loss:.3f}'\n"),
    "no ema": ("kept.mul_(0.99).add_(p, alpha=0.01)", "pass"),
    "permute": (".transpose(1, 2)", ".permute(0, 2, 1)"),
    "hooks": (
        "order = list",
        "[p.register_hook(lambda g: [g.norm().item()] and None) for p in model.parameters()]\norder = list",
    ),
}
