import pytest
import torch
from torch import linalg

from lastbit.torch import reproducible

FUNCTIONS = {
    "inv": linalg.inv,
    "det": linalg.det,
    "triangular": lambda x: linalg.solve_triangular(x, x.mT, upper=True),
    "cholesky": lambda x: linalg.cholesky(x @ x.mT + torch.eye(3, device=x.device)),
    "svdvals": linalg.svdvals,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_and_its_gradient_have_the_cpus_bits(gpu, name):
    @reproducible()
    def with_gradient(x):
        x = x.detach().requires_grad_()
        y = FUNCTIONS[name](x)
        return torch.cat([y.detach().flatten(), *torch.autograd.grad(y.sum(), x)[0].flatten(1)])

    gpu.agrees(with_gradient, torch.randn(2, 3, 3, generator=torch.Generator().manual_seed(0)))
