"""Runs a module as if there were a GPU. It needs a CUDA build of torch, and a C compiler.

    python -m gpu.no_card pytest tests/gpu/test_the_mode_matches_cpu.py

no_card.c takes the place of CUDA's runtime, and each of torch's CUDA kernels is replaced by the CPU's. All that lies
above them is real: torch's composite operators and derivatives, and lastbit's entries, take their branches for CUDA.
Triton is hidden, so lastbit's kernels go by way of the host. This shows nothing of what a real kernel computes.
"""

import ctypes
import os
import runpy
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from importlib.metadata import distribution, files
from pathlib import Path


def load_runtime():
    """Before torch is imported, so that its libraries find these functions first."""
    types = next(file for file in files("nvidia-cuda-runtime") if file.name == "driver_types.h")
    # That header includes some of the CUDA compiler's, of which Triton has a copy.
    folders = types.locate().parent, distribution("triton").locate_file("triton/backends/nvidia/include")
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "libcuda.so.1")
        flags = ["-shared", "-fPIC", f"-Wl,-soname,{library.name}", *(f"-I{each}" for each in folders)]
        subprocess.run(["cc", *flags, "-o", library, Path(__file__).with_suffix(".c")], check=True)
        ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
    sys.modules["triton"] = None
    os.environ["NUMBA_DISABLE_CUDA"] = "1"  # torch's samples ask Numba, which needs more of the driver


load_runtime()

import torch  # noqa: E402
from torch.utils._pytree import tree_leaves, tree_map  # noqa: E402

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
# These only allocate, copy bytes or make views, so torch's own code for CUDA runs.
KEPT = {"empty", "empty_strided", "resize_", "set_", "is_set_to", "record_stream", "_local_scalar_dense"}
KEPT |= {"_efficientzerotensor"}
# These have one definition for all devices, which launches a kernel or calls cuDNN itself.
LAUNCHING = {"copy_", "ldexp", "ldexp_", "kaiser_window", "convolution", "_convolution", "lstm_cell", "gru_cell"}
LAUNCHING |= {"lstm", "gru", "rnn_tanh", "rnn_relu"}
# The CPU has no such kernels.
CUDNN = {
    "cudnn_batch_norm": lambda *args: (*torch.native_batch_norm(*args), torch.empty(0, dtype=torch.uint8)),
    "_use_cudnn_ctc_loss": lambda *_: False,
    "_use_miopen_ctc_loss": lambda *_: False,
    "_cudnn_rnn_flatten_weight": lambda *_: torch.empty(0),
}
# These take tensors with axes from both devices.
MIXING = {"copy_", "index", "_index_put_impl_", "_ctc_loss", "_ctc_loss_backward", "_use_cudnn_ctc_loss"}
MIXING |= {"_use_miopen_ctc_loss", "lstm", "gru", "rnn_tanh", "rnn_relu"}


def on_cpu(x):
    """A tensor keeps its memory."""
    if isinstance(x, torch.device):
        return CPU
    if isinstance(x, torch.Generator) and x.device.type == "cuda":
        return torch.Generator().manual_seed(x.initial_seed())
    if not (isinstance(x, torch.Tensor) and x.is_cuda):
        return x
    storage = x.untyped_storage()
    same = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    twin = torch.empty(0, dtype=x.dtype, device=CPU).set_(same, x.storage_offset(), x.shape, x.stride())
    torch._C._set_conj(twin, x.is_conj())
    torch._C._set_neg(twin, x.is_neg())
    return twin


def on_cuda(x):
    if not isinstance(x, torch.Tensor):
        return x
    copy = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=CUDA)
    on_cpu(copy).copy_(x)
    return copy


def divide_as_cuda_does(name, args, kwargs):
    """By a number, or a CPU tensor with no axes, its kernel multiplies with the reciprocal."""
    x, y = args[:2]
    if not (x.is_floating_point() and not getattr(y, "is_cuda", False) and kwargs.get("rounding_mode") is None):
        return None
    inverse = torch.as_tensor(y, dtype=torch.promote_types(x.dtype, torch.float32), device=CPU).reciprocal()
    if name == "div_":
        return x.mul_(inverse)
    return torch.mul(x, inverse, out=kwargs["out"]) if "out" in kwargs else (x * inverse).to(torch.result_type(x, y))


def run_on_cpu(operator, *args, **kwargs):
    schema = operator._schema
    name = schema.name.removeprefix("aten::")
    if name in ("div", "div_") and (quotient := divide_as_cuda_does(name, args, kwargs)) is not None:
        return quotient
    if name == "histc" and not args[0].is_floating_point():  # only CUDA's kernel takes integers
        return run_on_cpu(operator, args[0].double(), *args[1:], **kwargs).to(args[0].dtype)
    given = dict(zip((x.name for x in schema.arguments), args, strict=False)) | kwargs
    tensors = [x for x in tree_leaves(given) if isinstance(x, torch.Tensor)]
    if name not in MIXING and any(x.is_cpu and x.ndim for x in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {operator}")
    moved = tree_map(on_cpu, given)
    if not torch._C._should_allow_numbers_as_tensors(name):  # torch has handed its own tensors over as numbers
        for x in schema.arguments:
            if str(x.type) == "Tensor" and isinstance(number := given[x.name], int | float | complex):
                moved[x.name] = torch.tensor(number, dtype=torch.result_type(tensors[0], number), device=CPU)
    # The CPU's kernel may need to resize these, which it cannot do with borrowed memory.
    outs = [x.name for x in schema.arguments if x.is_out and isinstance(given[x.name], torch.Tensor)]
    moved |= {out: moved[out].clone() for out in outs}
    results = CUDNN.get(name, operator)(*list(moved.values())[: len(args)], **{key: moved[key] for key in kwargs})
    for out in outs:
        if given[out].shape != moved[out].shape:
            given[out].set_(on_cuda(moved[out]))
        on_cpu(given[out]).copy_(moved[out])
    originals = {id(moved[key]): given[key] for key in given if schema.is_mutable}
    return tree_map(lambda y: originals[id(y)] if id(y) in originals and y is not None else on_cuda(y), results)


def kernel(operator, *args, **kwargs):
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowAutograd():
        return run_on_cpu(operator, *args, **kwargs)


def replace_kernels():
    library = torch.library.Library("aten", "IMPL")
    for full_name in torch._C._dispatch_get_all_op_names():
        space, _, rest = full_name.partition("::")
        name, _, overload = rest.partition(".")
        has_own = torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CUDA")
        if space == "aten" and name not in KEPT and (has_own or name in LAUNCHING):
            operator = getattr(getattr(torch.ops.aten, name), overload or "default")
            if not operator.is_view:
                with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
                    library.impl(operator, partial(kernel, operator), "CUDA", allow_override=True)
    return library


if __name__ == "__main__":
    kernels = replace_kernels()
    assert torch.ones(1, device="cuda").is_cuda
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
