"""One check of the mode: a call, and the fingerprints of what it gives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

import lastbit as lb
from lastbit.torch import reproducible

from .inputs import Inputs

Call = Callable[[Inputs], Tensor | Sequence[Tensor]]
Results = dict[str, list[Tensor]]
"""A case's "result", and its "gradient" if it has one."""


@dataclass(frozen=True)
class Case:
    family: str
    operator: str
    dtype: str
    call: Call

    @property
    def name(self) -> str:
        return f"{self.operator} in {self.dtype}"

    def inputs(self, device: str) -> Inputs:
        return Inputs(self.name, self.dtype, device)

    def results(self, inputs: Inputs) -> Results:
        """In whatever mode the caller is in."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            returned = self.call(inputs)
        outputs = [returned] if isinstance(returned, Tensor) else list(returned)
        recorded = [output for output in outputs if output.requires_grad]
        if not recorded:
            return {"result": outputs}
        incoming = [inputs.fixed(*output.shape).to(output.dtype) for output in recorded]
        return {"result": outputs, "gradient": list(torch.autograd.grad(recorded, inputs.leaves, incoming))}

    def fingerprints(self, device: str) -> dict[str, str]:
        with reproducible():
            results = self.results(self.inputs(device))
        return {part: lb.fingerprint([x.detach().cpu() for x in tensors]) for part, tensors in results.items()}
