"""How rounding its state changes the mean size of an optimizer's steps, late in a long run. The weights are float32."""

import torch

import lastbit.torch as lt

STEPS, SHAPE = 20_000, (16, 64)
RUNS = [
    ("SGD", {"momentum": 0.9}),
    ("Adam", {}),
    ("Adam", {"amsgrad": True}),
    *((name, {}) for name in ("Adamax", "NAdam", "Adagrad", "Adadelta", "RMSprop")),
    ("RMSprop", {"centered": True}),
]
# The mean of each gradient and its standard deviation, in units of its own size.
GRADIENTS = {"noisy": (0.0, 1.0), "steady": (1.0, 0.1)}


def changes(name: str, settings: dict[str, object], mean: float, deviation: float) -> dict[str, float]:
    """For each narrow dtype, as a share of the size with float32 state."""
    dtypes = ["float32", "bfloat16", *(["8bit"] if name in ("SGD", "Adam") else [])]
    weights = [torch.zeros(SHAPE) for _ in dtypes]
    groups = [{"params": [x], "state_dtype": dtype} for x, dtype in zip(weights, dtypes, strict=True)]
    optimizer = getattr(lt, name)(groups, **settings)
    torch.manual_seed(0)
    scales, sizes = 0.5 + 3 * torch.rand(SHAPE), torch.zeros(len(dtypes), dtype=torch.float64)
    for step in range(STEPS):
        gradient = scales * (mean + deviation * torch.randn(SHAPE))
        for x in weights:
            x.zero_().grad = gradient
        optimizer.step()
        if step >= 0.75 * STEPS:
            sizes += torch.stack(weights).abs().mean((1, 2))
    return dict(zip(dtypes[1:], (sizes[1:] / sizes[0] - 1).tolist(), strict=True))


if __name__ == "__main__":
    for name, settings in RUNS:
        for kind, moments in GRADIENTS.items():
            found = ", ".join(f"{dtype} {x:+.2%}" for dtype, x in changes(name, settings, *moments).items())
            print(f"{name} {settings}, {kind} gradients: {found}", flush=True)
