"""The private names of torch behind the paths that its Python code takes on some devices or builds alone."""

import torch

# Than torch 2.13, whose results the mode keeps.
IS_OLDER, IS_NEWER = torch.__version__ < "2.13.0a0", torch.__version__ >= "2.14.0a0"

try:
    from torch._C._nn import (
        max_pool3d_with_indices,  # noqa: F401
        pad,  # noqa: F401
        upsample_bicubic2d,  # noqa: F401
        upsample_bilinear2d,  # noqa: F401
        upsample_trilinear3d,  # noqa: F401
    )
    from torch._decomp import decompositions  # noqa: F401
    from torch.overrides import _get_current_function_mode_stack as function_modes  # noqa: F401
    from torch.overrides import _pop_mode as pop_function_mode  # noqa: F401
    from torch.overrides import _push_mode as push_function_mode  # noqa: F401

    without_function_modes = torch._C.DisableTorchFunction
    # The names in `decompositions` that torch looks up at each call.
    LINEAR_RESIZE = "_upsample_linear_vec"
    CUBIC_RESIZE = "upsample_bicubic2d_vec"
    REPLICATE = "_replication_pad"
    MAX_POOL = "max_pool3d_with_indices"
    # The name in `torch.nn.init` that `trunc_normal_` looks up.
    TRUNCATED_NORMAL = "_no_grad_trunc_normal_"
except (AttributeError, ImportError) as error:
    raise ImportError(
        f"torch {torch.__version__} lacks a name that lastbit needs ({error}); upgrade lastbit, or use torch 2.13"
    ) from error
