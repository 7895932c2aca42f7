"""Every private name of autograd that lastbit uses. Importing this fails if one is gone, and a test checks each."""

import numpy as np
from autograd.numpy.numpy_boxes import ArrayBox
from autograd.numpy.numpy_vspaces import ArrayVSpace
from autograd.tracer import box_type_mappings, getval, isbox  # noqa: F401

from ..._arithmetic.formats import FLOATS

# A reduction can return a scalar of one of ml_dtypes' types, which autograd does not know.
for _scalar in (np.dtype(name).type for name in FLOATS if name in np.sctypeDict):
    if _scalar not in box_type_mappings:
        ArrayBox.register(_scalar)
        ArrayVSpace.register(_scalar)
