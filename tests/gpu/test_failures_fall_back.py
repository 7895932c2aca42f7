"""What surrounds the kernels, with stand-ins for a Triton that fails and for a second GPU."""

import sys
from collections import defaultdict
from contextlib import contextmanager

import pytest
import torch

import lastbit as lb
import lastbit.torch as lt
from lastbit._engines.gpu.compiler import Kernel
from lastbit._frameworks.torch import gpu_queue
from lastbit._torch.mode.fusion import fused
from lastbit._torch.optimizers import engines


@pytest.fixture
def current(monkeypatch):
    """CPU tensors go to the GPU engine. Gives the stack of current devices."""
    stack = [0]

    @contextmanager
    def device(index):
        stack.append(index)
        yield
        stack.pop()

    caches = engines.engine_for, gpu_queue._load_kernel, gpu_queue._warn_of_triton, gpu_queue.available
    monkeypatch.setattr(torch.cuda, "device", device)
    for cache in caches:
        cache.cache_clear()
    yield stack
    for cache in caches:
        cache.cache_clear()


def stepped():
    weights = torch.linspace(1, 2, 21).bfloat16()  # one kernel for 16 of them, and another for the rest
    weights.grad = weights.clone()
    lt.SGD([weights], 0.1).step()
    return weights


@pytest.mark.filterwarnings("ignore:lastbit has no")
def test_a_kernel_that_does_not_compile_leaves_the_work_to_the_host(current, monkeypatch):
    expected, compiled, launches = stepped(), [], []

    def compile_one(kernel):
        compiled.append(kernel)
        if len(compiled) > 1:
            raise RuntimeError("Failed to find C compiler")
        return defaultdict(lambda: lambda *words: launches.append(words))

    monkeypatch.setattr(Kernel, "compile", compile_one)
    monkeypatch.setattr(gpu_queue.Queue, "upload", lambda queue, words: 0)
    monkeypatch.setattr(gpu_queue, "available", lambda device_type: True)
    engines.engine_for.cache_clear()
    with pytest.warns(UserWarning, match="Triton cannot build.*Failed to find C compiler") as caught:
        for _ in range(2):
            assert torch.equal(stepped(), expected)
            assert lb.sum(torch.tensor([1e8, 1, -1e8])) == 1
    assert (len(compiled), launches) == (3, [])
    assert sum("Triton cannot" in str(warning.message) for warning in caught) == 1


def test_counts_on_the_gpu_still_advance_when_no_kernel_compiles(current, monkeypatch):
    def trained(**options):
        weights = torch.linspace(1, 2, 64).view(2, 32).bfloat16()
        weights.grad = weights.clone()
        optimizer = lt.AdamW([weights], torch.tensor(0.1), state_dtype="8bit", **options)
        for _ in range(3):
            optimizer.step()
        return weights.tolist(), {name: x.tolist() for name, x in optimizer.state[weights].items()}

    expected = trained()
    monkeypatch.setattr(Kernel, "compile", lambda kernel: 1 / 0)
    monkeypatch.setattr(gpu_queue.Queue, "upload", lambda queue, words: 0)
    monkeypatch.setattr(gpu_queue, "available", lambda device_type: True)
    engines.engine_for.cache_clear()
    with pytest.warns(UserWarning, match="Triton cannot build"):
        assert trained(capturable=True) == expected


@pytest.mark.filterwarnings("ignore:lastbit has no")
def test_the_evaluator_serves_a_formula_that_does_not_compile(current, monkeypatch):
    monkeypatch.setattr(Kernel, "compile", lambda kernel: 1 / 0)
    monkeypatch.setattr(gpu_queue, "available", lambda device_type: True)
    with pytest.warns(UserWarning, match="Triton cannot build"):
        assert fused(lambda x: x.sum() + 2)(torch.tensor([1e8, 1, -1e8]), over=(-1,)).tolist() == [3]


def test_a_triton_that_does_not_import_is_passed_over(current, monkeypatch):
    monkeypatch.setitem(sys.modules, Kernel.__module__, None)
    with pytest.warns(UserWarning, match="Triton cannot build"):
        assert not gpu_queue.available("cuda")


def test_capture_is_asked_of_the_tensors_device(current, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: current[-1] == 1)
    with pytest.raises(RuntimeError, match="call it outside the graph"):
        gpu_queue.Queue(torch.device("cuda", 1)).refuse_capture("waits")
