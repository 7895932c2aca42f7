"""The private names of autograd that interception needs. Importing this fails if one is gone."""

import numpy as np
from autograd.core import VSpace
from autograd.numpy.numpy_boxes import ArrayBox


def register_with_autograd(subclass: type) -> None:
    """Let autograd differentiate a subclass of array, as it does the plain one."""
    ArrayBox.register(subclass)
    VSpace.register(subclass, VSpace.mappings[np.ndarray])
