"""The kernels that work along a line of a tensor, or across its lines."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fluidc._kernels.dispatch import ROW_KERNELS
from fluidc.runtime import arrays
from fluidc.runtime.dimensions import Shape
from fluidc.runtime.tracing import launch

_NO_SCALARS = (0.0,) * 4


def _check_real(x: Any) -> None:
    if not arrays.is_real(x):
        raise ValueError(f"it computes in float32 or float64, but got {x.dtype}")


def _launch(
    kernel: str,
    outputs: Sequence[Any],
    inputs: Sequence[Any],
    grid: Shape,
    scalars: Sequence[float],
    work: int,
    limit: Any = None,
) -> None:
    _check_real(outputs[0])
    integers = ROW_KERNELS[kernel], *grid, work
    launch("lines", outputs, [*inputs, limit], integers, (*scalars, *_NO_SCALARS))


def along_lines(
    kernel: str,
    outputs: Sequence[Any],
    inputs: Sequence[Any],
    scalars: Sequence[float] = (),
    limit: Any = None,
) -> None:
    """Run a row kernel on matrices, whose sizes of 1 broadcast. The outputs have dense lines.

    Labels and keys have 64 bits and one column. With a `limit`, only that many rows are computed.
    """
    inputs = [arrays.with_dense_lines(x) for x in inputs]
    for x in inputs:
        is_column = x.dtype.kind in "iu" and x.itemsize == 8 and x.shape[1] == 1
        if x.dtype != outputs[0].dtype and not is_column:
            raise ValueError(f"expected {outputs[0].dtype}, but got {x.dtype}")
    rows, cols = arrays.broadcast_shapes(*(x.shape for x in (*outputs, *inputs)))
    outputs, inputs = ([x[:, None] for x in group] for group in (outputs, inputs))
    _launch(kernel, outputs, inputs, (rows, 1, cols), scalars, len(outputs) + len(inputs), limit)


def small_products(out: Any, a: Any, b: Any, scale: float = 1.0) -> None:
    """`out[i] = scale * a[i] @ b[i]`, for factors of any strides whose shapes are known to fit."""
    depth = a.shape[2]
    _launch("matmul", [out], [a, b], out.shape, (depth, scale), depth)


def reduce_middle(kind: str, x: Any, limit: Any = None) -> Any:
    """The `sum`, `prod`, `max` or `min` over axis 1 of `[rows, lines, cols]`.

    Only a sum may be of no terms. It may have a `limit`: how many of the lines count.
    """
    _check_real(x)
    rows, _, cols = x.shape
    out = arrays.empty((rows, 1, cols), x.dtype)
    if x.strides[2] not in (x.itemsize, 0):
        x = arrays.with_dense_lines(x)
    kernels = ROW_KERNELS[kind + "_lines"], ROW_KERNELS[kind + "_cols"]
    launch("reduce", [out], [x, limit], kernels)
    return out[:, 0]


def sum_middle(x: Any, limit: Any = None) -> Any:
    return reduce_middle("sum", x, limit)


def sum_of_squares(
    *operands: Any, kernel: str = "sum_squares", scalars: Sequence[float] = ()
) -> Any:
    """One float64. Another `kernel` sums the squares of what it makes of operands of one shape."""
    _check_real(operands[0])
    out = arrays.empty((1,), np.float64)
    inputs = list(map(arrays.contiguous, operands))
    launch("sum_squares", [out], inputs, (ROW_KERNELS[kernel],), (*scalars, *_NO_SCALARS))
    return out


def norm(tensors: Sequence[Any]) -> Any:
    """The square root of the sum of the squares of all elements, as one float64."""
    sums = arrays.concatenate([sum_of_squares(x) for x in tensors] or [np.zeros(1)], 0)
    return np.sqrt(sum_middle(sums.reshape((1, sums.shape[0], 1)))[0])
