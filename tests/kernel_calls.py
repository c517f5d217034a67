"""Calling any row kernel on arrays of a test's own."""

import numpy as np

from fluidc._kernels.dispatch import ROW_KERNELS
from fluidc.runtime.tracing import launch


def row_kernel(name, operands, scalars=()):
    """The outputs and then the inputs, each `[rows, lines, cols]`. Sizes of 1 broadcast."""
    shapes = [operands[0].shape] if name.endswith("matmul") else [x.shape for x in operands]
    integers = ROW_KERNELS[name], *np.broadcast_shapes(*shapes), len(operands)
    assert launch("lines", operands, [None], integers, (*scalars, 0, 0, 0, 0))
