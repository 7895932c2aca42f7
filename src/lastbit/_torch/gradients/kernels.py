"""Runs the rules for element-wise sums on each type of device. All the tensors are plain and contiguous."""

from contextlib import suppress

import torch
from torch import Tensor

from ..._arithmetic.summation.elementwise_sums import OPERANDS, Job
from ..._engines.cpu import elementwise_sums as cpu
from ..._frameworks.torch import gpu_queue


def run(job: Job, *operands: Tensor | None, divisor: int = 1) -> tuple[Tensor | None, int | None]:
    """Run a job in place on all the elements of its first operand.

    Returns the positions that it reports, and that operand's `checksum` if the engine took it on the way.
    """
    operands += (None,) * (OPERANDS - len(operands))
    first = operands[0]
    assert first is not None
    size = first.numel()
    device = first.device
    if not size:
        return None, None
    if gpu_queue.available(kind := device.type):
        from ..._engines.gpu import elementwise_sums as gpu

        queue = gpu_queue.Queue(device, deferred=True)
        queue.refuse_capture("asks the GPU whether any sum needs more room, as exact_gradients does")
        flags = torch.zeros(size, dtype=torch.uint8, device=device)
        with suppress(gpu_queue.CompileError):  # nothing has been written
            gpu.run(queue, job, size, operands, divisor, flags)
            queue.flush()
            if job.rule == "settle":  # which reports nothing, so the host need not wait
                return None, None
            places = flags.nonzero()[:, 0]
            return places if len(places) else None, None
    if kind == "cpu":
        found, total = cpu.run(job, size, [0 if x is None else x.data_ptr() for x in operands], divisor)
        return None if found is None else torch.from_numpy(found), total
    gpu_queue.warn_of_host("sum of gradients", first.dtype, kind)
    originals = {id(x): x for x in operands if x is not None}
    copies = {key: x.cpu() for key, x in originals.items()}
    found, _ = cpu.run(job, size, [0 if x is None else copies[id(x)].data_ptr() for x in operands], divisor)
    for key, x in originals.items():
        x.data.copy_(copies[key])
    return None if found is None else torch.from_numpy(found).to(device), None


def checksum(x: Tensor) -> int:
    """A number that changes with the tensor's bits."""
    if not x.numel():
        return 0
    if gpu_queue.available(x.device.type):
        from ..._engines.gpu import elementwise_sums as gpu

        queue = gpu_queue.Queue(x.device)
        out = torch.zeros(1, dtype=torch.int64, device=x.device)
        queue.refuse_capture("asks the GPU whether a gradient was written, as exact_gradients does")
        with suppress(gpu_queue.CompileError):
            gpu.checksum(queue, x, out)
            return int(out)
    host = x if x.is_cpu else x.cpu()
    return cpu.checksum(host.data_ptr(), host.nbytes)
