"""Ways to tell whether the mode is on. A DataLoader's spawned workers import this, so it imports little."""

import torch
import torch.nn.functional as F
from torch.optim import optimizer

X = torch.tensor([1e8, 1, -1e8])  # its sum is 1 in the mode, and 0 outside


def inside():
    """Whether the table is in force; the routes must be too, or not."""
    with torch.inference_mode(False), torch.enable_grad():
        routed = "NativeDropout" in F.dropout(torch.ones(1, requires_grad=True)).grad_fn.name()
    assert routed == bool(X.sum())
    return routed


def bare():
    """Whether this thread has nothing of the mode, not even an idle dispatcher."""
    keys = str(torch._C._dispatch_tls_local_include_set())
    return not (torch._C._len_torch_dispatch_stack() or "Python" in keys or "GenericMode" in keys or inside())


def restored():
    hooked = optimizer._global_optimizer_pre_hooks.get(-1) or optimizer._global_optimizer_post_hooks.get(-1)
    compiling = torch._dynamo.eval_frame._stance.stance == "default"
    return bare() and torch.backends.mha.get_fastpath_enabled() and compiling and not hooked


class Probes(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return inside()
