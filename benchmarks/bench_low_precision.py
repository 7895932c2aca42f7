"""`low_precision` on bfloat16 weights beside the same optimizer in float32, and `ExponentialAverage`. One thread."""

from functools import partial

from harness import heading, row, use_threads, wanted

use_threads(1)

import torch  # noqa: E402

import lastbit.torch as lt  # noqa: E402

LAYER = [(768, 2304), (768, 768), (768, 3072), (3072, 768)]
MODELS = {
    "distilgpt2's layers": 6 * [*LAYER, *((columns,) for _, columns in LAYER), *[(768,)] * 4],
    "one tensor of 2^24": [(4096, 4096)],
    "1,000 tensors of 64": [(8, 8)] * 1000,
}


class Lion(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 1e-4})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for x in group["params"]:
                if not (state := self.state[x]):
                    state["momentum"] = torch.zeros_like(x)
                x.mul_(1 - group["lr"] / 10).sub_(state["momentum"].lerp(x.grad, 0.1).sign_(), alpha=group["lr"])
                state["momentum"].lerp_(x.grad, 0.01)


def weights_of(shapes, dtype):
    weights = [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]
    for x in weights:
        x.grad = torch.randn_like(x)
    return weights


def compare(name, kind, shapes, target=1.5, rounds=5):
    if not wanted(name):
        return
    ours = lt.low_precision(kind(weights_of(shapes, torch.bfloat16)), state_dtype=torch.bfloat16, whole=False)
    theirs = kind(weights_of(shapes, torch.float32))
    for _ in range(5 * (kind is torch.optim.RAdam)):  # its first steps are plain ones with momentum
        ours.step(), theirs.step()
    row(name, ours.step, "float32", theirs.step, target, rounds=rounds)


if __name__ == "__main__":
    heading("low_precision")
    compare("Muon, 16 matrices of 256 x 512", torch.optim.Muon, [(256, 512)] * 16)
    for kind in (torch.optim.RAdam, torch.optim.Adafactor, Lion):
        for model, shapes in MODELS.items():
            compare(f"{kind.__name__}, {model}", kind, shapes)
    layers = MODELS["distilgpt2's layers"]
    compare("SGD with momentum, distilgpt2's layers", partial(torch.optim.SGD, momentum=0.9), layers)
    heading("ExponentialAverage")
    for model, shapes in MODELS.items():
        if not wanted(model):
            continue
        average = lt.ExponentialAverage(weights_of(shapes, torch.bfloat16))
        pair = [[x.detach() for x in weights_of(shapes, torch.float32)] for _ in range(2)]
        row(model, average.update, "float32 _foreach_lerp_", partial(torch._foreach_lerp_, *pair, 0.001))
