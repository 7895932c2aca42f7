"""Each test compares the GPU engine with the CPU's: on a GPU if there is one, and else in Triton's interpreter."""

import ctypes
import dataclasses
import warnings
from contextlib import contextmanager, nullcontext
from functools import cache

import numpy as np
import pytest
import torch
from oracles.bits import assert_same_bits
from torch.utils._python_dispatch import TorchDispatchMode

_READS = {"aten::_local_scalar_dense", "aten::nonzero", "aten::equal", "aten::masked_select"}


class Gpu:
    """Runs a function of tensors both ways."""

    def __init__(self):
        self.real = torch.cuda.is_available()
        self.device = "cuda" if self.real else "cpu"
        self.launches = []

    def size(self, interpreted, real):
        return real if self.real else interpreted

    def move(self, x):
        """A copy with the same strides and the same offset in its storage."""
        storage = x.untyped_storage().cuda() if self.real else x.untyped_storage().clone()
        return torch.empty(0, dtype=x.dtype, device=self.device).set_(storage, x.storage_offset(), x.shape, x.stride())

    @contextmanager
    def engine(self, warns="error"):
        """Send this device's tensors to the GPU engine, note its launches, and refuse to go by way of the host."""
        from lastbit._frameworks.torch import gpu_queue

        launch = gpu_queue.Queue.launch

        def noted(queue, kernel, programs, *words):
            self.launches.append(kernel)
            (launch if self.real else _interpret)(queue, kernel, programs, *words)

        gpu_queue.warn_of_host.cache_clear()
        with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
            warnings.filterwarnings(warns, "lastbit has no")
            patch.setattr(gpu_queue.Queue, "launch", noted)
            with nullcontext() if self.real else _cpu_as_gpu(patch):
                yield

    def capture(self, function):
        """Inside `engine`: what replays the function's work, none of which runs now.

        With no GPU, that is its launches with their arguments, as in a CUDA graph. So torch may only allocate, and
        take views.
        """
        from lastbit._frameworks.torch import gpu_queue

        if self.real:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                function()
            return graph.replay
        launches = []
        empty = gpu_queue.Queue.empty

        def kept_as_by_a_graph(queue, shape, dtype):
            queue.keep([x := empty(queue, shape, dtype)])
            return x

        with pytest.MonkeyPatch.context() as patch, _OnlyAllocation():
            patch.setattr(gpu_queue.Queue, "empty", kept_as_by_a_graph)
            patch.setattr(gpu_queue.Queue, "capturing", lambda queue: True)
            patch.setattr(gpu_queue.Queue, "launch", lambda *launch: launches.append(launch))
            function()
        return lambda: [_interpret(*launch) for launch in launches]

    @contextmanager
    def never_waiting(self):
        """Fail if the host reads a tensor's values. With no GPU, torch's profiler shows that."""
        if self.real:
            torch.cuda.set_sync_debug_mode("error")
            try:
                yield
            finally:
                torch.cuda.set_sync_debug_mode("default")
            return
        with torch.autograd.profiler.profile() as profile:
            yield
        reads = [event for event in profile.function_events if event.name in _READS]
        assert not reads, [(event.name, event.cpu_parent and event.cpu_parent.name) for event in reads]

    def agrees(self, function, *tensors):
        expected = function(*tensors)
        moved, before = [self.move(x) for x in tensors], len(self.launches)
        with self.engine():
            actual = function(*moved)
        assert len(self.launches) > before or not actual.numel()
        assert actual.device.type == self.device
        self.same(actual, expected)
        for x, original in zip(moved, tensors, strict=True):
            self.same(x, original)
        return actual.cpu()

    same = staticmethod(assert_same_bits)


class _OnlyAllocation(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator.namespace != "aten" or operator.is_view or operator.__name__.startswith("empty"), operator
        return operator(*args, **kwargs or {})


@contextmanager
def _cpu_as_gpu(patch):
    from lastbit._frameworks.torch import gpu_queue
    from lastbit._torch.optimizers import engines

    patch.setattr(gpu_queue.Queue, "_copy_in", lambda queue, table: table.clone())
    patch.setattr(gpu_queue.Queue, "generation", lambda queue: 8)
    patch.setattr(gpu_queue, "available", lambda device_type: True)
    engines.engine_for.cache_clear()
    try:
        yield
    finally:
        engines.engine_for.cache_clear()


def _fma(builder, *operands):
    """A GPU's fma rounds once, as C's does. That of the interpreter rounds twice before Triton 3.9."""
    from triton.runtime.interpreter import TensorHandle

    dtype = operands[2].data.dtype
    real = np.ctypeslib.as_ctypes_type(dtype)
    fma = ctypes.CFUNCTYPE(real, real, real, real)(("fma" if dtype == np.float64 else "fmaf", ctypes.CDLL("libm.so.6")))
    return TensorHandle(
        np.vectorize(lambda *xs: fma(*xs), [dtype])(*(x.data for x in operands)), operands[2].dtype.scalar
    )


def _interpret(queue, kernel, programs, *words):
    """TRITON_INTERPRET would change Triton for the whole process, so call the interpreter directly."""
    import triton.language as tl
    from triton.runtime import interpreter

    def add(x, axis):
        data = x.handle.data
        start = {"initial": -0.0} if data.dtype.kind == "f" else {}
        return interpreter.ReduceOps(axis, None, False).to_tensor(data.sum(axis, **start), x.dtype)

    def running_sums(x, axis):
        data = x.handle.data
        return interpreter.ScanOps(axis, None, False).to_tensor(data.cumsum(axis, data.dtype), x.dtype)

    with pytest.MonkeyPatch.context() as patch, np.errstate(all="ignore"):
        # Without that variable, these three are functions that only the compiler can call.
        patch.setattr(tl, "sum", add)
        patch.setattr(tl, "cumsum", running_sums)
        patch.setattr(tl, "max", lambda x, axis: tl.reduce(x, axis, tl.standard._elementwise_max))
        # With NumPy 2.4, that of Triton 3.6 cannot read a loop's bound.
        patch.setitem(kernel.function.__globals__, "range", lambda stop: range(stop.handle.data.item()))
        # Its checks for overflow take a third of the time, and words are meant to wrap. Our assertions need `debug`.
        builder = interpreter.interpreter_builder
        patch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False, debug=True))
        if not hasattr(interpreter._interpreter, "fma_fp64"):
            patch.setattr(interpreter.InterpreterBuilder, "create_fma", _fma)
        interpreter.GridExecutor(kernel.function, kernel.parameters, (programs,))(*words)


@pytest.fixture
def gpu():
    from lastbit._engines.gpu.products.jobs import schedule_for

    schedule_for.cache_clear()  # an earlier test may have changed how products are planned
    return Gpu()


@pytest.fixture
def no_kept_launches(monkeypatch):
    from lastbit._operations import reductions

    monkeypatch.setattr(reductions, "_gpu_reducer", reductions._gpu_reducer.__wrapped__)


@pytest.fixture
def all_in_doubt(monkeypatch, no_kept_launches):
    """Make the fast pass certify nothing but zeros, and leave a wrong code, so that the exact pass must answer."""
    from lastbit._engines.gpu import passes

    certify = passes.certify

    def doubt(ops, ball, target):
        code, certain = certify(ops, ball, target)
        zero = certain & (ball.high == 0)
        return ops.select(zero, code, 1), zero

    monkeypatch.setattr(passes, "certify", doubt)
    for name in ("fast", "both", "merge"):
        monkeypatch.setattr(passes, name, cache(getattr(passes, name).__wrapped__))


@pytest.fixture
def short_segments(monkeypatch, no_kept_launches):
    """Cut rows into several segments even if they are short enough for the interpreter."""
    from lastbit._engines.gpu import tiling

    monkeypatch.setattr(tiling, "FEWEST_TURNS", 1)
    monkeypatch.setattr(tiling, "_cut", tiling._cut.__wrapped__)


@pytest.fixture
def take_route(monkeypatch):
    """Send every product along one route. Only "expansions" can take a float64 operand or result."""
    from lastbit._engines.gpu.products import by_expansions, by_float64, by_residues, by_streaming, multiply

    routes = {
        "int8": by_residues.ResidueRoute,
        "float64": by_float64.Float64Route,
        "stream": by_streaming.StreamRoute,
        "expansions": by_expansions.ExpansionRoute,
    }
    return lambda name: monkeypatch.setattr(multiply, "route_for", lambda device, whole: routes[name])


@pytest.fixture(params=["int8", "float64", "stream", "expansions"])
def route(request, take_route):
    take_route(request.param)
    return request.param
