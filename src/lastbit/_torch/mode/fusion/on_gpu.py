"""Runs a graph on GPU tensors of some layouts. The kernel settles its own doubts, so the host never waits."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...._arithmetic.formulas.graph import Graph
from ...._arithmetic.formulas.walks import Layout, walk
from ...._frameworks.torch import gpu_queue


def gpu_of(tensors: Sequence[Tensor]) -> torch.device | None:
    """The one that holds the tensors, if the engine can serve it. A CPU tensor with no axes may stand among them."""
    device = next((x.device for x in tensors if not x.is_cpu), tensors[0].device)
    together = all(x.device == device or (x.is_cpu and not x.ndim) for x in tensors)
    return device if together and gpu_queue.available(device.type) else None


class OnGpu:
    """For tensors that are not empty, and whose memory may be read. `otherwise` serves where no kernel can."""

    def __init__(
        self,
        graph: Graph,
        layouts: Sequence[Layout],
        summed: tuple[int, ...],
        device: torch.device,
        otherwise: Callable[[list[Tensor], Sequence[float]], list[Tensor]],
    ) -> None:
        from ...._engines.gpu.formulas.launch import Launch

        self._device = device
        self._otherwise = otherwise
        found = walk(graph, layouts, summed)
        self._launch = Launch(graph, found)
        dtypes = (getattr(torch, graph.nodes[n].dtype) for n in graph.outputs)
        self._outputs = list(zip(found.outputs, dtypes, strict=True))

    def _beside_the_others(self, x: Tensor) -> Tensor:
        """A copy from the host would wait for the GPU, so a CPU tensor's one value goes as a number."""
        return x if x.device == self._device else torch.full((), x.item(), dtype=x.dtype, device=self._device)

    def __call__(self, tensors: list[Tensor], numbers: Sequence[float]) -> list[Tensor]:
        if not self._launch.fits:
            return self._otherwise(tensors, numbers)
        inputs = [x if x.is_cuda else self._beside_the_others(x) for x in tensors]
        outputs = [torch.empty_strided(*layout, dtype=dtype, device=self._device) for layout, dtype in self._outputs]
        try:
            self._launch(gpu_queue.Queue(self._device), [x.data_ptr() for x in (*inputs, *outputs)], numbers)
        except gpu_queue.CompileError:
            del outputs
            return self._otherwise(tensors, numbers)
        return outputs
